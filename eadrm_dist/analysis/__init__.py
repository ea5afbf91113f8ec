"""Analyses of a fitted screen: derived values, hit lists, comparisons and associations."""
