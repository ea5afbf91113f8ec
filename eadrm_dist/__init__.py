"""Dose-response curves for whole screens."""

from types import ModuleType

import wrapt

# The numerical stack takes a second to import, which `eadrm --help` must not wait for.
lazy from xarray import Dataset

from eadrm_dist.errors import EadrmError, InputError
from eadrm_dist.version import __version__
lazy from eadrm_dist.accessor import Accessor
lazy from eadrm_dist.api import fit, fit_curve
lazy from eadrm_dist.curation import exclude, exclusions
lazy from eadrm_dist.custom import custom_model
lazy from eadrm_dist.settings import Settings
lazy from eadrm_dist.simulation import simulate
lazy from eadrm_dist.store import open_fit
lazy from eadrm_dist.store_api import fit_store, fit_table
lazy from eadrm_dist.tables import import_table, read_table

__all__ = [
    "Accessor",
    "EadrmError",
    "InputError",
    "Settings",
    "__version__",
    "custom_model",
    "exclude",
    "exclusions",
    "fit",
    "fit_curve",
    "fit_store",
    "fit_table",
    "import_table",
    "open_fit",
    "read_table",
    "simulate",
]


@wrapt.when_imported("xarray")
def _register_accessor(xarray: ModuleType) -> None:
    @xarray.register_dataset_accessor("eadrm")
    def create_accessor(dataset: Dataset) -> Accessor:
        return Accessor(dataset)
