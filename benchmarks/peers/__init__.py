"""eadrm_dist beside other curve fitters: speed, and the fraction of curves at the optimum."""
