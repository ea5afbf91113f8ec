"""Screens and their results in Zarr stores. The format is specified in docs/store.md."""

import os

# In-memory fits import `legacy_formats` and `StoreLocation` from this package, and must not wait for Zarr and Dask.
lazy from zarr.abc.store import Store

lazy from eadrm_dist.store.creation import check_store_target, create_store
lazy from eadrm_dist.store.reader import open_fit, open_screen
lazy from eadrm_dist.store.status import get_fit_status, get_result_state

type StoreLocation = str | os.PathLike[str] | Store

__all__ = [
    "StoreLocation",
    "check_store_target",
    "create_store",
    "get_fit_status",
    "get_result_state",
    "open_fit",
    "open_screen",
]
