"""The versions of the package and of the stores that it writes."""

__version__ = "0.3.0"
FORMAT_VERSION = 3
