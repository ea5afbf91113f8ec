"""Data structures that every layer shares: screens, points, result variables, labels, units and scales."""
