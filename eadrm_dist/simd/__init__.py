"""Compiles NumPy-style arithmetic to SIMD instructions inside Numba kernels, with one curve per lane."""
