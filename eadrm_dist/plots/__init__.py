"""Matplotlib plots. Matplotlib is an optional extra and slow to import, so it is imported when a plot is drawn."""

# The kinds that `eadrm plot` offers. They are listed here so that its help need not import the plot functions.
PLOT_KINDS = (
    *("curve", "grid", "overlay", "candidates", "history", "screen", "potency", "volcano", "models"),
    *("heatmap", "groups", "plates", "z_prime", "prior"),
)
