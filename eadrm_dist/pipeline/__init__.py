"""The stages of a fit, and the sources, sinks and runners that execute them in memory or as a Dask graph."""
