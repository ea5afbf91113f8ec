"""Selection of curves by label, and reshaping of a screen along its labels."""

import difflib
import math
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from eadrm_dist.core.blockwise import get_curve_sizes
from eadrm_dist.core.labels import factorise_label, get_label_variable
from eadrm_dist.core.points import IntArray
from eadrm_dist.core.screen import Screen
from eadrm_dist.core.variables import Status
from eadrm_dist.errors import InputError, SettingsError

MAX_SUGGESTION_CANDIDATES = 20_000  # label values that are searched for a close match
# A grid is refused if it exceeds both of these limits.
MAX_SPARSE_GRID_CELLS = 10**7
MAX_GRID_CELLS_PER_CURVE = 10
FILL_VALUES_BY_DTYPE_KIND = frozendict(b=False, i=0, u=0, U="", O="", T="")


def select(fitted: xr.Dataset, /, **labels: object) -> xr.Dataset:
    """Select the curves that match all of `labels`. Only the labels are loaded.

    Parameters
    ----------
    **labels
        A value, or a list of values, of any variable over the curve dimensions; or indices along a dimension that has
        no labels. A single value of a dimension's coordinate drops that dimension, as with `sel`.

    Returns
    -------
    Dataset

    Examples
    --------
    >>> fitted.eadrm.select(compound="X", cell_line=["A", "B"], condition="control").curve.values.tolist()
    ['X|A|control', 'X|B|control']
    """
    for name, requested in labels.items():
        label = get_curve_label(fitted, name)
        indices = _find_label_indices(name, label, requested)
        if label.ndim > 1:
            mask = xr.Variable(label.dims, np.isin(np.arange(label.size), indices).reshape(label.shape))
            fitted = select_curves_by_index(fitted, np.flatnonzero(mask.set_dims(_get_sizes(fitted))))
        elif label.ndim:
            drops_dim = label.dims == (name,) and np.asarray(requested, object).ndim == 0 and len(indices) == 1
            indexer = xr.Variable((), indices[0]) if drops_dim else xr.Variable(label.dims, indices)
            fitted = _index_with_labels(fitted, {label.dims[0]: indexer})
    return fitted


def reshape(fitted: xr.Dataset, *labels: str) -> xr.Dataset:
    """Reshape the screen so that `labels` are its curve dimensions. Only the labels are loaded.

    Parameters
    ----------
    *labels
        The new dimensions. If several curves have the same labels, a further dimension `repeat` distinguishes them.

    Returns
    -------
    Dataset
        A combination that was not tested is a curve without points, whose status is `too_few_points`.

    Examples
    --------
    >>> dict(fitted.eadrm.reshape("compound", "cell_line")["auc"].sizes)
    {'compound': 3, 'cell_line': 8, 'repeat': 2}
    """
    if not labels or len(set(labels)) < len(labels):
        raise SettingsError('Name each new dimension once, as in reshape("compound", "cell_line").')
    codes = {}
    coords = {}
    for name in labels:
        codes[name], values = factorise_curve_label(fitted, name)
        coords[name] = xr.Variable(name, values, get_curve_label(fitted, name).attrs)
    repeat_index = pd.DataFrame(codes).groupby(list(labels)).cumcount().to_numpy()
    if repeat_index.any():
        codes["repeat"] = repeat_index
    sizes = {name: int(code.max(initial=-1)) + 1 for name, code in codes.items()}
    check_grid_size(sizes, len(repeat_index))
    rows = np.full(tuple(sizes.values()), -1)
    rows[tuple(codes.values())] = np.arange(len(repeat_index))

    unlabelled = fitted.drop_vars(labels, errors="ignore").drop_indexes(get_curve_sizes(fitted), errors="ignore")
    grid = arrange_curves(unlabelled, xr.Variable(list(sizes), np.maximum(rows, 0))).assign_coords(coords)
    return grid if rows.min(initial=0) >= 0 else _fill_untested_cells(grid, xr.Variable(list(sizes), rows >= 0))


def check_grid_size(sizes: Mapping[str, int], curve_count: int) -> None:
    """Raise `InputError` if a dense grid with `sizes` would be large and nearly empty with `curve_count` curves."""
    if (cell_count := math.prod(sizes.values())) > max(MAX_SPARSE_GRID_CELLS, MAX_GRID_CELLS_PER_CURVE * curve_count):
        raise InputError(
            f"{' × '.join(sizes)} has {cell_count:,} cells for {curve_count:,} curves, so nearly all would be empty. "
            "Select a part of the screen first, or use fewer labels."
        )


def select_curves_by_index(fitted: xr.Dataset, rows: IntArray) -> xr.Dataset:
    """Return the curves at the flat indices `rows`, in that order, along one dimension `curve`."""
    return arrange_curves(fitted, xr.Variable("curve", rows))


def arrange_curves(fitted: xr.Dataset, rows: xr.Variable) -> xr.Dataset:
    """Return the curves at the flat indices `rows`, with the dimensions of `rows`."""
    if not (sizes := _get_sizes(fitted)):
        return fitted.expand_dims("curve").isel(curve=rows)
    indices = np.unravel_index(rows.to_numpy(), tuple(sizes.values()))
    indexers = {dim: xr.Variable(rows.dims, index) for dim, index in zip(sizes, indices, strict=True)}
    return _index_with_labels(fitted, indexers)


def get_curve_label(fitted: xr.Dataset, name: str) -> xr.Variable:
    """Return the variable `name` over the curve dimensions, or the indices of an unlabelled dimension `name`."""
    return get_label_variable(fitted, name, _get_sizes(fitted))


def factorise_curve_label(fitted: xr.Dataset, name: str, *, skip_missing: bool = False) -> tuple[IntArray, np.ndarray]:
    """Apply `factorise_label` to the label `name` of `fitted`."""
    return factorise_label(get_curve_label(fitted, name), get_curve_sizes(fitted), skip_missing=skip_missing)


def _get_sizes(fitted: xr.Dataset) -> dict[Hashable, int]:
    """Return the curve dimensions' sizes, also for a screen without results.

    The order of the results takes precedence, because `Dataset.where` can transpose the responses.
    """
    dims = fitted.variables["status"].dims if "status" in fitted else Screen.from_dataset(fitted).curve_dims
    return {dim: fitted.sizes[dim] for dim in dims}


def _index_with_labels(fitted: xr.Dataset, indexers: dict[Hashable, xr.Variable]) -> xr.Dataset:
    """Apply `isel`, and keep the original indices as the labels of any dimension that has none."""
    index_labels = {dim: indexer for dim, indexer in indexers.items() if dim not in fitted.variables}
    return fitted.isel(indexers).assign_coords(index_labels)


def _find_label_indices(name: str, label: xr.Variable, requested: object) -> IntArray:
    """Return the flat indices at which `label` has one of the `requested` values, in the order of those values."""
    values = pd.Series(label.to_numpy().ravel(), dtype=object if label.dtype.kind in "OT" else None, copy=False)
    requested_values = (
        list(requested) if isinstance(requested, set) else np.ravel(np.asarray(requested, object)).tolist()
    )
    keys = pd.Index([_cast_label_value(value, values.dtype) for value in requested_values]).unique()
    matches = values[values.isin(keys)]
    if len(missing := keys[~keys.isin(matches)]):
        candidates = [str(value) for value in values[:MAX_SUGGESTION_CANDIDATES].unique()]
        suggestions = difflib.get_close_matches(str(missing[0]), candidates) or candidates[:3]
        raise InputError(f"No curve has {name} {missing.tolist()[0]!r}. Its values include: {', '.join(suggestions)}.")
    return matches.index.to_numpy()[np.argsort(keys.get_indexer(matches), kind="stable")]


def _cast_label_value(value: object, dtype: np.dtype) -> object:
    """Cast `value` to `dtype` if possible. The command line passes numbers as text, and tables store IDs as text."""
    if dtype.kind in "OU":
        return str(value)
    if dtype.kind == "b":
        return {"true": True, "false": False}.get(str(value).lower(), value)
    try:
        return dtype.type(value) if isinstance(value, str | float) and dtype.kind != "i" else pd.to_numeric(value)
    except TypeError, ValueError:
        return value


def _fill_untested_cells(grid: xr.Dataset, is_tested: xr.Variable) -> xr.Dataset:
    """Replace the values of untested cells by fill values. Unlike `Dataset.where`, this preserves each dtype."""

    def fill_variable(name: Hashable, variable: xr.Variable) -> xr.Variable:
        fill_value = (
            Status.TOO_FEW_POINTS.value if name == "status" else FILL_VALUES_BY_DTYPE_KIND.get(variable.dtype.kind)
        )
        if fill_value is None:
            return variable.where(is_tested)
        return variable.where(is_tested, np.array(fill_value, variable.dtype))

    return grid.assign(
        {
            name: fill_variable(name, variable)
            for name, variable in grid.variables.items()
            if set(is_tested.dims) <= set(variable.dims)
        }
    )
