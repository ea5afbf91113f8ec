"""The Numba kernels. They operate on plain, unitless arrays whose last axis is the curve."""
