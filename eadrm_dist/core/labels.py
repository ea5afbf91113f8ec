"""Labels, the variables that describe curves: lookup, factorisation, and renaming on a name collision."""

import json
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from eadrm_dist.core.packed_labels import unpack_labels
from eadrm_dist.core.points import IntArray
from eadrm_dist.option_types import make_unknown_name_error

INPUT_SUFFIX = "_input"  # appended to the name of a user's variable that collides with a result's


def get_label_variable(
    dataset: xr.Dataset, name: str, curve_dims: Collection[Hashable], description: str = "label"
) -> xr.Variable:
    """Return the label `name`: a variable along `curve_dims`, or the indices of such a dimension without coordinate.

    Raises a SettingsError, which calls `name` an unknown `description`, if `dataset` has no such label.
    """
    dataset = unpack_labels(dataset, [name])
    variable_names = [key for key, variable in dataset.variables.items() if set(variable.dims) <= set(curve_dims)]
    if name in variable_names:
        return dataset.variables[name].to_base_variable()
    if name in curve_dims:
        return xr.Variable(name, np.arange(dataset.sizes[name]))
    for variable in (dataset.variables[key] for key in variable_names):
        if variable.attrs.get("long_name") == name:  # an import stores the heading "cell line" as `cell_line`
            return variable.to_base_variable()
    raise make_unknown_name_error(description, name, map(str, dict.fromkeys([*curve_dims, *variable_names])))


def factorise_label(
    label: xr.Variable, curve_sizes: Mapping[Hashable, int], *, skip_missing: bool = False
) -> tuple[IntArray, np.ndarray]:
    """Return each curve's index into the sorted distinct values of `label`, in C order, and those values.

    With `skip_missing`, a missing or empty value has the index −1. Otherwise it is a value like any other.
    """
    values = label.to_numpy().ravel()
    if skip_missing and values.dtype.kind in "OUT":
        values = pd.Series(values, dtype=object).replace("", None).to_numpy()
    codes, distinct_values = pd.factorize(values, sort=True, use_na_sentinel=skip_missing)
    return broadcast_to_curves(xr.Variable(label.dims, codes.reshape(label.shape)), curve_sizes), distinct_values


def factorise_combinations(label_codes: Sequence[np.ndarray]) -> tuple[IntArray, IntArray]:
    """Number the distinct combinations of the equally long `label_codes`, in order of first appearance.

    Returns each row's combination index, and the first row of each combination.
    """
    frame = pd.DataFrame(dict(enumerate(label_codes)))
    indices = frame.groupby(list(frame), sort=False).ngroup()
    return indices.to_numpy(), indices.drop_duplicates().index.to_numpy()


def format_group_name(label_values: Sequence[object]) -> str:
    """Join the values of a group's labels with commas, quoting any that would make two groups' names equal."""
    texts = list(map(str, label_values))
    if len(texts) > 1:
        texts = [
            json.dumps(text, ensure_ascii=False) if ", " in text or text.startswith('"') else text for text in texts
        ]
    return ", ".join(texts)


def broadcast_to_curves(variable: xr.Variable, curve_sizes: Mapping[Hashable, int]) -> np.ndarray:
    """Return one value of `variable` per curve, flat in C order over `curve_sizes`."""
    return variable.set_dims(curve_sizes).to_numpy().ravel()


def add_input_suffix(name: str, is_taken: Callable[[str], bool]) -> str:
    """Append `INPUT_SUFFIX` to `name` until `is_taken` is false for it. A free `name` is returned unchanged."""
    while is_taken(name):
        name += INPUT_SUFFIX
    return name
