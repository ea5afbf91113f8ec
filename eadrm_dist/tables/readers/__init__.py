"""Conversion of plate readers' exports and a plate layout to one long table of wells."""
