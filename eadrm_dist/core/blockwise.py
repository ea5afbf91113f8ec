"""Iteration over a screen in blocks, so that memory use does not grow with the size of the screen."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
lazy import dask
lazy from dask.array.core import slices_from_chunks

from eadrm_dist.core.points import IntArray
from eadrm_dist.core.variables import RESULT_VARIABLES
from eadrm_dist.errors import InputError

MAX_BLOCK_ELEMENTS = 2**19

type DimensionSlices = dict[Hashable, slice]


class VariableBlock(NamedTuple):
    """The flattened `values` of some variables within `region` of an array of shape `full_shape`."""

    values: dict[str, np.ndarray]
    region: tuple[slice, ...]
    full_shape: tuple[int, ...]

    def get_flat_indices(self) -> IntArray:
        """Return the C-order index of each value in the full array."""
        return np.ravel(np.ravel_multi_index(tuple(np.ogrid[self.region]), self.full_shape))


def iter_regions(
    sizes: Mapping[Hashable, int],
    max_elements: int = MAX_BLOCK_ELEMENTS,
    chunks: Mapping[Hashable, tuple[int, ...]] = frozendict(),
) -> Iterator[DimensionSlices]:
    """Partition an array with `sizes` into regions of at most `max_elements` that are consecutive in C order.

    A region has a slice for every dimension, and an empty array has one region. Regions hold whole `chunks` where
    those fit, because a chunk that spans two regions is computed twice.
    """
    if math.prod(sizes.values()) <= max_elements:
        yield {dim: slice(0, size) for dim, size in sizes.items()}
        return
    (outer_dim, outer_size), *inner_sizes = sizes.items()
    step = max(1, max_elements // math.prod(size for _, size in inner_sizes))
    chunk_size = chunks.get(outer_dim, (1,))[0]
    step = step // chunk_size * chunk_size or step
    for start in range(0, outer_size, step):
        for inner_region in iter_regions(dict(inner_sizes), max_elements, chunks):
            yield {outer_dim: slice(start, min(start + step, outer_size)), **inner_region}


def iter_flat_values(variable: xr.Variable) -> Iterator[np.ndarray]:
    """Load `variable` one block at a time, and yield its flattened values in C order."""
    variable = variable.to_base_variable()
    for region in iter_regions(variable.sizes, chunks=variable.chunksizes):
        yield variable.isel(region).to_numpy().ravel()


def scan_blocks[T](fitted: xr.Dataset, names: Iterable[str], function: Callable[[VariableBlock], T]) -> list[T]:
    """Apply `function` to each block of the variables `names`, broadcast against the curve dimensions of `fitted`."""
    sizes = get_curve_sizes(fitted)
    variables = {name: require_variable(fitted, name) for name in names}
    for variable in variables.values():
        sizes |= variable.sizes
    return scan_variables(
        {name: variable.set_dims(sizes or {"curve": 1}) for name, variable in variables.items()}, function
    )


def scan_variables[T](variables: Mapping[str, xr.Variable], function: Callable[[VariableBlock], T]) -> list[T]:
    """Apply `function` to each block of `variables`, which have identical dimensions, and return the results.

    If any variable is Dask-backed, the blocks are its chunks and `function` runs in Dask tasks.
    """
    sizes = next(iter(variables.values())).sizes
    full_shape = tuple(sizes.values())

    def apply_function(arrays: dict[str, np.ndarray], region: tuple[slice, ...]) -> T:
        values = {name: restore_declared_dtype(name, np.ravel(array)) for name, array in arrays.items()}
        return function(VariableBlock(values, region, full_shape))

    if not (math.prod(full_shape) and any(variable.chunks for variable in variables.values())):
        return [
            apply_function(
                {name: variable.isel(region).to_numpy() for name, variable in variables.items()}, tuple(region.values())
            )
            for region in iter_regions(sizes)
        ]

    dataset = xr.Dataset(variables).unify_chunks()
    # Optimising each graph separately would duplicate shared tasks, such as a store's staleness check of a block.
    blocks = {name: dataset[name].data.to_delayed(optimize_graph=False).ravel() for name in variables}
    regions = slices_from_chunks(tuple(dataset.chunksizes[dim] for dim in sizes))
    delayed_function = dask.delayed(apply_function, name="scan-curves", pure=False)
    tasks = (
        delayed_function({name: blocks[name][index] for name in variables}, region)
        for index, region in enumerate(regions)
    )
    return list(dask.compute(*tasks))


def get_curve_sizes(fitted: xr.Dataset) -> dict[Hashable, int]:
    """Return the sizes of the dimensions that index curves, in the order that defines flat curve indices."""
    if "status" not in fitted.variables:
        raise InputError("The screen has no results. Fit it first, with `fit` or `eadrm fit`.")
    return dict(fitted.variables["status"].sizes)


def count_curves(fitted: xr.Dataset) -> int:
    """Return the number of curves in `fitted`."""
    return math.prod(get_curve_sizes(fitted).values())


def require_variable(fitted: xr.Dataset, name: str) -> xr.Variable:
    """Return the variable `name` of `fitted` without its index, or raise `InputError` if it is missing."""
    if name not in fitted.variables:
        raise InputError(f"This needs `{name}`, which the Dataset lacks. Use the whole fitted screen.")
    return fitted.variables[name].to_base_variable()


def restore_declared_dtype(name: str, values: np.ndarray) -> np.ndarray:
    """Cast `values` to the declared dtype of the result `name`.

    `Dataset.where` puts NaN into string, integer and Boolean results. It becomes "", 0 and False.
    """
    if name not in RESULT_VARIABLES or values.dtype.kind == (dtype := RESULT_VARIABLES[name].dtype).kind:
        return values
    return np.where(pd.isna(values), dtype.type(), values).astype(dtype.type)
