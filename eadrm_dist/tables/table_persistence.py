"""Importing tables for `eadrm fit TABLE --store`, without destroying anything else in the store."""

from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from eadrm_dist.core.packed_labels import unpack_labels
from eadrm_dist.core.response_scale import CONTROL_ATTRIBUTE
from eadrm_dist.core.screen import EXCLUSION_COUNT_VARIABLE
from eadrm_dist.core.temporary_directories import create_temporary_directory
from eadrm_dist.errors import StoreError
from eadrm_dist.simulation import TRUE_PARAMETER_NAMES
from eadrm_dist.store.storage import GROUP_METADATA_FILES, ZARR_JSON, Storage
from eadrm_dist.store.stored_fit import StoredFit
from eadrm_dist.tables.building.assembly import is_imported_variable
from eadrm_dist.tables.formats import FilePath
from eadrm_dist.tables.reading import import_table

SIMULATION_TRUTH_VARIABLES = frozenset(f"true_{name}" for name in (*TRUE_PARAMETER_NAMES, "active"))
COMPARED_ATTRIBUTES = ("units", "long_name", CONTROL_ATTRIBUTE)


def persist_tables(
    sources: Sequence[FilePath], store: FilePath, table_options: Mapping[str, Any], name: str | None, overwrite: bool
) -> None:
    """Import `sources` into `store`, unless it holds exactly these tables, so that the same command resumes its fit.

    `overwrite` allows replacing other tables and the fit `name`, and nothing else.
    """
    storage = Storage.from_location(store)
    has_response = storage.has_any_key(f"response/{ZARR_JSON}", "response/.zarray")
    if has_response and storage.has_any_key(*GROUP_METADATA_FILES):
        with create_temporary_directory() as directory:
            import_table(sources, directory / "imported.zarr", **table_options)
            root = StoredFit.from_location(store)
            if _has_same_tables(root, StoredFit.from_location(directory / "imported.zarr").open_inputs()):
                return
        if other_contents := _describe_other_contents(root, name):
            raise StoreError(
                f"{storage} holds other data than these tables, and replacing it would destroy "
                f"{', '.join(other_contents)}. Choose another store, or add the tables to this one with "
                "`eadrm import --append`."
            )
        if not overwrite:
            raise StoreError(
                f"{storage} holds other data than these tables. Choose another store, add the tables with "
                "`eadrm import --append`, or replace the data and its fit with --overwrite."
            )
    import_table(sources, store, overwrite=overwrite, **table_options)


def _has_same_tables(root: StoredFit, imported: xr.Dataset) -> bool:
    """Return whether the store's imported variables equal those of `imported`, apart from the effects of exclusions."""
    stored = unpack_labels(root.open_inputs()).variables
    imported = unpack_labels(imported)
    is_renormalised = "control_raw" in imported.variables and bool(root.list_active_exclusion_numbers())
    for name, variable in imported.variables.items():
        if name not in stored or any(
            stored[name].attrs.get(key) != variable.attrs.get(key) for key in COMPARED_ATTRIBUTES
        ):
            return False
        depends_on_controls = name in ("response", "control_weight") or str(name).startswith("plate_")
        if not (is_renormalised and depends_on_controls) and not stored[name].equals(variable):
            return False
    return not any(
        is_imported_variable(str(name), stored[name].attrs) for name in stored.keys() - imported.variables.keys()
    )


def _describe_other_contents(root: StoredFit, replaced_fit_name: str | None) -> list[str]:
    """Describe everything in the store but its imported tables and the fit that is to be replaced."""
    fit_names = root.list_named_fits()
    result_names = root.list_result_names()
    generated_names = {*fit_names, *result_names, *SIMULATION_TRUTH_VARIABLES, EXCLUSION_COUNT_VARIABLE}
    descriptions = ["the unnamed fit"] if replaced_fit_name and result_names else []
    descriptions += [f"the fit {name!r}" for name in fit_names if name != replaced_fit_name]
    descriptions += [
        f"your {name!r}"
        for name, attributes in root.snapshot.get_members().items()
        if name not in generated_names and not is_imported_variable(name, attributes)
    ]
    if root.list_active_exclusion_numbers():
        descriptions.append("the record of exclusions")
    return descriptions
