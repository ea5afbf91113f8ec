"""The surplus text labels of a very wide table, packed into one coordinate.

Every variable costs files in a store and tasks in a Dask graph, however empty it is. A packed label costs one separator
for each curve.
"""

import json
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
lazy import pyarrow as pa
lazy from pyarrow import compute as pc

PACKED_LABELS_VARIABLE = "packed_labels"
PACKED_LABELS_ATTRIBUTE = "label_attributes"  # JSON: the attributes of each packed label, by name and in order
FIELD_SEPARATOR = "\x1f"  # the ASCII unit separator

type LabelAttributes = Mapping[str, Mapping[str, str]]


def pack_labels(columns: Iterable[pa.Array], attributes: LabelAttributes) -> xr.Variable:
    """Join the large-string `columns`, one for each key of `attributes`, into a variable along `curve`."""
    fields = (pc.replace_substring(column, FIELD_SEPARATOR, " ") for column in columns)
    packed = pc.binary_join_element_wise(*fields, pa.scalar(FIELD_SEPARATOR, pa.large_string()))
    return xr.Variable(
        "curve",
        packed.to_numpy(zero_copy_only=False),
        {"long_name": "further columns of the table", PACKED_LABELS_ATTRIBUTE: json.dumps(attributes)},
    )


def parse_packed_label_attributes(variable_attributes: Mapping[Any, Any]) -> LabelAttributes:
    """Return the attributes of each label that is packed in the variable with `variable_attributes`, by name."""
    return json.loads(variable_attributes.get(PACKED_LABELS_ATTRIBUTE, "{}"))


def get_packed_label_attributes(screen: xr.Dataset) -> LabelAttributes:
    """Return the attributes of each packed label of `screen`, by name. Most screens have none."""
    variable = screen.variables.get(PACKED_LABELS_VARIABLE)
    return {} if variable is None else parse_packed_label_attributes(variable.attrs)


def unpack_labels(screen: xr.Dataset, names: Iterable[Hashable] | None = None) -> xr.Dataset:
    """Return `screen` with packed labels as ordinary coordinates, which are lazy if the packed one is.

    Parameters
    ----------
    screen : xarray.Dataset
        A screen. Labels are packed only if its table had over 100 columns of text.
    names : str or list of str, optional
        The names or table headings of the labels. Any that is not packed is ignored. The default is all labels.

    Returns
    -------
    xarray.Dataset

    Examples
    --------
    >>> notes = {f"note_{index}": "text" for index in range(101)}
    >>> packed = ed.read_table(pd.DataFrame({"drug": "A", "dose": [1, 10], "response": [90, 10], **notes}))
    >>> packed.eadrm.unpack_labels(["note_100"]).note_100.item()
    'text'
    """
    if not (attributes := get_packed_label_attributes(screen)):
        return screen
    requested = set(attributes if names is None else [names] if isinstance(names, str) else names)
    field_indices = {
        name: index
        for index, (name, label_attributes) in enumerate(attributes.items())
        if requested & {name, *label_attributes.values()} and name not in screen.variables
    }
    packed = screen.variables[PACKED_LABELS_VARIABLE].to_base_variable()
    if names is None:
        screen = screen.drop_vars(PACKED_LABELS_VARIABLE)
    if not field_indices:
        return screen
    fields = xr.apply_ufunc(
        _extract_fields,
        packed,
        kwargs={"indices": list(field_indices.values()), "field_count": len(attributes)},
        output_core_dims=[["field"]],
        dask="parallelized",
        output_dtypes=[object],
        dask_gufunc_kwargs={"output_sizes": {"field": len(field_indices)}},
    )
    labels = {
        name: xr.Variable(packed.dims, fields.data[..., index], attributes[name])
        for index, name in enumerate(field_indices)
    }
    return screen.assign_coords(labels)


def _extract_fields(packed: np.ndarray, indices: list[int], field_count: int) -> np.ndarray:
    """Split each string of `packed`, and return the fields at `indices` along a new last axis."""
    fields = np.full((packed.size, len(indices)), "", object)
    for row, text in zip(fields, packed.ravel().tolist(), strict=True):
        # A curve that `reindex` or `concat` added has no fields.
        if len(values := str(text).split(FIELD_SEPARATOR)) == field_count:
            row[:] = [values[index] for index in indices]
    return fields.reshape(*packed.shape, len(indices))
