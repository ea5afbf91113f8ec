"""The method of Ma, Bair and Motsinger-Reif (2020), as published. benchmarks/paper/README.md lists its gaps."""
