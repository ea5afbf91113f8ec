"""Growing a store's arrays. Existing values are rewritten only if their dtype, dimensions or chunks must change."""

import math
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
import zarr

from eadrm_dist.core.schema import COMPLETE_ATTRIBUTE
from eadrm_dist.core.screen import POINT_DIMS
from eadrm_dist.pipeline.blocks import MAX_BLOCK_CURVES, MAX_BLOCK_POINTS, BlockGrid
from eadrm_dist.store.metadata import get_index_chunk_size
from eadrm_dist.store.snapshot import Snapshot
from eadrm_dist.store.stored_fit import StoredFit

# An array is rechunked when it grows past MAX_UNDERSIZED_CHUNKS chunks, if those of a new array would be at least
# UNDERSIZED_CHUNK_FACTOR times as large.
MAX_UNDERSIZED_CHUNKS = 64
UNDERSIZED_CHUNK_FACTOR = 8
MAX_EXACT_FLOAT_INTEGER = 2**53
TEXT_DTYPE = np.dtype(object)


@dataclass(frozen=True)
class ArrayResizer:
    """Stages the growth of the arrays in `snapshot` to `new_sizes`."""

    snapshot: Snapshot
    original_dataset: xr.Dataset  # read through another snapshot, so that arrays stay readable after being replaced
    new_sizes: Mapping[Hashable, int]  # of the dimensions that grow

    def extend_array(
        self,
        name: str,
        append_dim: Hashable,
        appended: xr.Variable | None,
        *,
        fill_value: object = None,
        is_label: bool = False,
    ) -> None:
        """Write `appended` after the old values of the array `name`. Either of the two may be absent.

        Gaps get `fill_value`, or else NaN or an empty string. Integers with gaps become text if `is_label`, as in an
        import, and otherwise floats.
        """
        original_sizes = self.original_dataset.sizes
        stored = self.original_dataset.variables.get(name)
        original = None if stored is None else stored.to_base_variable()
        parts = [part for part in (original, appended) if part is not None]
        dims_source = max(parts, key=lambda part: part.ndim)
        sizes = {dim: self.new_sizes.get(dim, size) for dim, size in dims_source.sizes.items()}
        has_gaps = fill_value is None and sum(math.prod(part.shape) for part in parts) < math.prod(sizes.values())
        if parts[0].ndim < dims_source.ndim:  # the old curves, or their points, share a value
            parts[0] = original = parts[0].compute().set_dims({dim: original_sizes[dim] for dim in sizes})
            has_gaps = False
        dtype = _choose_lossless_dtype(parts, has_gaps, is_label)
        if fill_value is None:
            fill_value = "" if dtype == TEXT_DTYPE else np.array(None if has_gaps else 0, dtype)
        fill_values = np.broadcast_to(np.array(fill_value, dtype), tuple(sizes.values()))
        template = xr.Variable(tuple(sizes), fill_values, parts[0].attrs)
        offset = original_sizes[append_dim] if append_dim in sizes else 0

        if original is not None and self.snapshot.has_node(name) and self._can_resize_in_place(name, template):
            array = self.snapshot.resize_array(name, template.shape)
            for axis, size in enumerate(original.shape):
                if template.dims[axis] != append_dim and not _has_fill_value(array, fill_value):
                    padding = [
                        *(slice(0, extent) for extent in original.shape[:axis]),
                        slice(size, template.shape[axis]),
                    ]
                    _write_region(array, padding, template, None)
        else:
            recreated = template.copy(deep=False)
            if coordinates := self.snapshot.get_attributes(name).get("coordinates"):
                recreated.attrs["coordinates"] = coordinates
            array = self.snapshot.create_array(name, recreated, _choose_chunks(name, template))
            old_region = [slice(0, offset if dim == append_dim and offset else size) for dim, size in sizes.items()]
            _write_region(array, old_region, template, original)
        if append_dim in sizes:
            new_region = [slice(offset if dim == append_dim else 0, size) for dim, size in sizes.items()]
            _write_region(array, new_region, template, appended)

    def extend_results(self, append_dim: Hashable) -> None:
        """Extend every fit's results with pending curves, since xarray opens no store whose sizes conflict."""
        for fit_name in (None, *StoredFit(self.snapshot).list_named_fits()):
            fit = StoredFit(self.snapshot, fit_name)
            if not fit.read_manifest():  # only the length of its results shows that such a fit is out of date
                continue
            for name, result in fit.open_results().variables.items():
                if append_dim in result.dims:
                    sizes = dict(result.sizes) | {append_dim: self.new_sizes[append_dim]}
                    self.snapshot.resize_array(fit.open_array(str(name)).path, tuple(sizes.values()))
            fit.set_attributes({key: value for key, value in fit.get_attributes().items() if key != COMPLETE_ATTRIBUTE})

    def _can_resize_in_place(self, name: str, template: xr.Variable) -> bool:
        array = self.snapshot.open_array(name)
        original = self.original_dataset.variables[name]
        is_packed = {"scale_factor", "add_offset"} & original.encoding.keys()
        has_same_dtype = array.dtype.kind in "OT" if template.dtype == TEXT_DTYPE else array.dtype == template.dtype
        if is_packed or not has_same_dtype or original.dims != template.dims:
            return False
        if index_chunk_size := get_index_chunk_size(name, template):
            return bool(array.chunks[0] >= index_chunk_size)
        old_count, new_count = (
            len(BlockGrid(shape, array.shards or array.chunks)) for shape in (array.shape, template.shape)
        )
        is_undersized = UNDERSIZED_CHUNK_FACTOR * math.prod(array.chunks) <= math.prod(_choose_chunks(name, template))
        return not (is_undersized and old_count <= MAX_UNDERSIZED_CHUNKS < new_count)


def _choose_lossless_dtype(parts: list[xr.Variable], has_gaps: bool, is_label: bool) -> np.dtype:
    """Return a dtype that represents all values of `parts`, and missing values if `has_gaps`."""
    kinds = {part.dtype.kind for part in parts}
    has_text = kinds & set("OTUS")
    has_incompatible_kinds = len(kinds) > 1 and kinds & set("Mmb")
    if has_text or has_incompatible_kinds or (is_label and has_gaps and kinds <= set("iub")):
        stored_dtype = parts[0].dtype
        if len(parts) == 2 and stored_dtype.kind in "iuf":
            with suppress(ValueError, TypeError, OverflowError):  # a text file gives the store's numbers as text
                if (_cast_variable(_cast_variable(parts[1], stored_dtype), TEXT_DTYPE) == parts[1]).all():
                    return stored_dtype
        return TEXT_DTYPE
    dtype = np.result_type(*(part.dtype for part in parts))
    if has_gaps and dtype.kind in "iub":
        dtype = np.dtype(float)
    integer_parts = (part for part in parts if part.dtype.kind in "iu" and part.size)
    if dtype.kind == "f" and any(abs(part).max() > MAX_EXACT_FLOAT_INTEGER for part in integer_parts):
        return TEXT_DTYPE
    return dtype


def _cast_variable(variable: xr.Variable, dtype: np.dtype) -> xr.Variable:
    """Load `variable` as `dtype`. As text, missing values become empty strings."""
    values = variable.to_numpy()
    if dtype == TEXT_DTYPE and values.dtype.kind not in "OT":
        values = np.where(pd.isna(values), "", values.astype(str))
    return xr.Variable(variable.dims, values.astype(dtype))


def _choose_chunks(name: str, template: xr.Variable) -> tuple[int, ...]:
    if index_chunk_size := get_index_chunk_size(name, template):
        return (index_chunk_size,)
    points_per_curve = math.prod(size for dim, size in template.sizes.items() if dim in POINT_DIMS)
    max_curves = max(1, min(MAX_BLOCK_CURVES, MAX_BLOCK_POINTS // points_per_curve))
    return tuple(size if dim in POINT_DIMS else min(size, max_curves) for dim, size in template.sizes.items())


def _has_fill_value(array: zarr.Array, fill_value: object) -> bool:
    if array.fill_value is None:
        return False
    return bool(array.fill_value == fill_value or pd.isna([array.fill_value, fill_value]).all())


def _write_region(array: zarr.Array, region: list[slice], template: xr.Variable, values: xr.Variable | None) -> None:
    """Write `values` at the origin of `region`, and fill the rest from `template`, one row of chunks at a time."""
    outer_rows = region[0]
    inner_region = [*region[1:], *(slice(0, size) for size in template.shape[len(region) :])]
    step = (array.shards or array.chunks)[0]
    for chunk_start in range(outer_rows.start - outer_rows.start % step, outer_rows.stop, step):
        rows = slice(max(chunk_start, outer_rows.start), min(chunk_start + step, outer_rows.stop))
        buffer = np.array(template.data[(rows, *inner_region)])
        if values is not None:
            source_rows = {template.dims[0]: slice(rows.start - outer_rows.start, rows.stop - outer_rows.start)}
            source = _cast_variable(values.isel(source_rows), template.dtype).transpose(*template.dims).to_numpy()
            buffer[tuple(map(slice, source.shape))] = source
        if buffer.size:
            array[(rows, *inner_region)] = buffer
