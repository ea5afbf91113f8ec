"""Per-curve fitting on NumPy arrays: optimisation, model selection, model averaging and intervals."""
