"""One web page for a fitted screen: served from its store (the viewer), or written as an offline file (the report).

Python computes every value and text. The page's script requests them, from the server or from data embedded in the
file, and draws them as HTML and SVG.
"""

DEFAULT_MAX_REPORT_CURVES = 5_000
