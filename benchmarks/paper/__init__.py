"""The experiments of Ma, Bair and Motsinger-Reif (2020), rerun with both methods. See benchmarks/paper/README.md."""
