"""The input variables of a screen: their validation, and their conversion to NumPy arrays."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr

from eadrm_dist.core.labels import factorise_combinations, factorise_label, format_group_name, get_label_variable
from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, Points, check_doses, check_weights, weight_by_trials
from eadrm_dist.errors import InputError

POINT_DIMS = ("dose", "replicate", "point")
MAX_POINTS_PER_CURVE = 100_000
EXCLUSION_COUNT_VARIABLE = "eadrm_excluded"  # a coordinate: the number of a store's exclusions that mask each point
GROUP_LABEL_PREFIX = "group:"  # marks the labels in `Screen.variables` that split the screen into groups
RUN_VARIABLE = "point_run"  # the run of each point, as any label
WELL_PLATE_VARIABLE = "well_plate"  # each point's plate index
Z_PRIME_VARIABLE = "plate_z_prime"  # each plate's Z′ factor
PLATE_VARIABLES = (WELL_PLATE_VARIABLE, Z_PRIME_VARIABLE)
MIN_PASSING_Z_PRIME = 0.0  # below it, a plate's negative and positive controls overlap

Region = tuple[slice, ...]  # one slice for each curve dimension


@dataclass(frozen=True)
class Screen:
    """The validated input variables of a fit. No values are loaded until `read_points` is called."""

    variables: Mapping[str, xr.Variable]

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset, group: Sequence[str] = ()) -> Self:
        """Select and validate the inputs in `dataset`. `group` names the labels that split it into groups."""
        if not isinstance(dataset, xr.Dataset):
            raise InputError(
                f"A screen is an xarray.Dataset, not a {type(dataset).__name__}. "
                "Make one from a file or a DataFrame with read_table, or fit a store with fit_store."
            )
        response = _get_numeric_variable(dataset, "response")
        weight = _get_numeric_variable(dataset, "weight") if "weight" in dataset.variables else xr.Variable((), 1.0)
        curve_dims = [dim for dim in response.dims if dim not in POINT_DIMS]
        labels = {
            GROUP_LABEL_PREFIX + name: get_label_variable(dataset, name, curve_dims, "label to group by")
            for name in group
        }
        optional_variables = {
            name: _get_numeric_variable(dataset, name)
            for name in ("trials", EXCLUSION_COUNT_VARIABLE)
            if name in dataset.variables
        }
        if RUN_VARIABLE in dataset.variables:
            optional_variables[RUN_VARIABLE] = dataset.variables[RUN_VARIABLE].to_base_variable()
        dose = _get_numeric_variable(dataset, "dose")
        screen = cls({"response": response, "dose": dose, "weight": weight} | optional_variables | labels)
        screen._check_dimensions()
        return cls({**screen.variables, **_get_plate_variables(dataset, response)})

    @property
    def response(self) -> xr.Variable:
        """The measured responses."""
        return self.variables["response"]

    @property
    def dose(self) -> xr.Variable:
        """The doses, which broadcast against `response`."""
        return self.variables["dose"]

    @property
    def weight(self) -> xr.Variable:
        """The weights, which broadcast against `response`."""
        return self.variables["weight"]

    @property
    def group_labels(self) -> list[xr.Variable]:
        """The labels that split the screen into groups."""
        return [variable for name, variable in self.variables.items() if name.startswith(GROUP_LABEL_PREFIX)]

    @cached_property
    def curve_dims(self) -> tuple[Hashable, ...]:
        """The dimensions of `response` that index curves."""
        return tuple(dim for dim in self.response.dims if dim not in POINT_DIMS)

    @cached_property
    def point_dims(self) -> tuple[Hashable, ...]:
        """The dimensions of `response` that index the points of a curve."""
        return tuple(dim for dim in POINT_DIMS if dim in self.response.dims)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the curve dimensions."""
        return tuple(self.response.sizes[dim] for dim in self.curve_dims)

    @property
    def curve_count(self) -> int:
        """The number of curves."""
        return math.prod(self.shape)

    @property
    def points_per_curve(self) -> int:
        """The number of points of each curve, including missing ones."""
        return math.prod(self.response.sizes[dim] for dim in self.point_dims)

    def select_region(self, region: Region) -> Self:
        """Return the curves in `region`, without loading them."""
        indexers = dict(zip(self.curve_dims, region, strict=True))
        return type(self)(
            {
                name: variable.isel(indexers, missing_dims="ignore") if indexers.keys() & variable.dims else variable
                for name, variable in self.variables.items()
            }
        )

    def read_points(self) -> Points:
        """Load and validate every curve, in C order over the curve dimensions. Excluded points get zero weight."""
        points = Points(self._read_rows("dose"), self._read_rows("response"), self._read_rows("weight"))
        check_doses(points.dose)
        check_weights(points.weight)
        if EXCLUSION_COUNT_VARIABLE in self.variables:
            is_excluded = self._read_rows(EXCLUSION_COUNT_VARIABLE) > 0
            points = points._replace(weight=np.where(is_excluded, 0.0, points.weight))
        return weight_by_trials(points, self._read_rows("trials")) if "trials" in self.variables else points

    def read_runs(self, points: Points) -> FloatArray | None:
        """Load each point's run as a number, or NaN without a response. Return None unless a curve has several runs."""
        if RUN_VARIABLE not in self.variables:
            return None
        labels = self.variables[RUN_VARIABLE]
        numbers = xr.Variable(labels.dims, encode_as_numbers(labels.to_numpy()))
        run = Screen({**self.variables, RUN_VARIABLE: numbers})._read_rows(RUN_VARIABLE)
        run = np.where(np.isfinite(points.response), run, np.nan)
        return run if (run > np.fmin.reduce(run, axis=1, keepdims=True, initial=np.inf)).any() else None

    def factorise_groups(self) -> tuple[list[str], IntArray]:
        """Return the group names, and each curve's index into them. Without group labels, the only group is ""."""
        if not self.group_labels:
            return [""], np.zeros(self.curve_count, int)
        curve_sizes = dict(zip(self.curve_dims, self.shape, strict=True))
        factorised = [factorise_label(label, curve_sizes) for label in self.group_labels]
        group_indices, first_rows = factorise_combinations([codes for codes, _ in factorised])
        group_values = (pd.Series(values[codes[first_rows]]) for codes, values in factorised)
        return [format_group_name(values) for values in zip(*group_values, strict=True)], group_indices

    def get_failed_plate_mask(self, points: Points) -> BoolArray:
        """Return whether each curve has a valid point on a failed plate. `points` come from `read_points`."""
        if Z_PRIME_VARIABLE not in self.variables:
            return np.zeros(self.curve_count, bool)
        failed_plates = np.flatnonzero(self.variables[Z_PRIME_VARIABLE].to_numpy() < MIN_PASSING_Z_PRIME)
        is_on_failed_plate = np.isin(self._read_rows(WELL_PLATE_VARIABLE), failed_plates)
        return np.sum(is_on_failed_plate & points.valid_mask, axis=1) > 0

    def check_loaded_variables(self) -> None:
        """Validate the doses and the weights, unless they are Dask-backed."""
        for variable, check_values in ((self.dose, check_doses), (self.weight, check_weights)):
            if not variable.chunks:
                check_values(variable.to_numpy())

    def _read_rows(self, name: str) -> FloatArray:
        """Load the variable `name` as (curve, point), with a single row if it has no curve dimension."""
        variable = self.variables[name]
        is_shared = set(variable.dims).isdisjoint(self.curve_dims)
        dims = self.point_dims if is_shared else self.curve_dims + self.point_dims
        values = variable.to_numpy()
        if variable.dims != dims:
            values = xr.Variable(variable.dims, values).set_dims({dim: self.response.sizes[dim] for dim in dims}).data
        row_count = 1 if is_shared else self.curve_count
        return np.ascontiguousarray(values, np.float64).reshape(row_count, self.points_per_curve)

    def _check_dimensions(self) -> None:
        if set(self.dose.dims).isdisjoint(POINT_DIMS):
            raise InputError(
                f"`dose` has the dimensions {self.dose.dims}, and none runs along a curve. "
                "Rename the one that does to 'dose' or 'point', with Dataset.rename_dims."
            )
        for name, variable in self.variables.items():
            if extra_dims := [dim for dim in variable.dims if dim not in self.response.dims]:
                raise InputError(
                    f"`{name}` has the dimension {extra_dims[0]!r}, which `response` lacks. Select along it."
                )
        if self.points_per_curve > MAX_POINTS_PER_CURVE:
            raise InputError(
                f"A curve has {self.points_per_curve:,} points, and the limit is {MAX_POINTS_PER_CURVE:,}. "
                "Check that only dimensions along a curve are named dose, replicate or point."
            )


def encode_as_numbers(labels: np.ndarray) -> FloatArray:
    """Return numeric `labels` as floats, and otherwise the rank of each, or NaN where it is missing."""
    if labels.dtype.kind in "fiub":
        return labels.astype(float)
    ranks, _ = pd.factorize(labels.ravel().astype(object), sort=True)
    return np.where(ranks < 0, np.nan, ranks).reshape(labels.shape)


def _get_numeric_variable(dataset: xr.Dataset, name: str) -> xr.Variable:
    if name not in dataset.variables:
        contents = ", ".join(map(str, dataset.variables)) or "nothing"
        raise InputError(f"The screen has no `{name}`; it holds {contents}. Add it, or rename it with Dataset.rename.")
    variable = dataset.variables[name]
    if variable.dtype.kind not in "fiub":
        raise InputError(
            f"`{name}` must hold numbers, but its type is {variable.dtype}. Convert it with astype(float)."
        )
    return variable.to_base_variable()


def _get_plate_variables(dataset: xr.Dataset, response: xr.Variable) -> dict[str, xr.Variable]:
    """Return both `PLATE_VARIABLES`, or neither if one is missing or has unexpected dimensions."""
    if not all(name in dataset.variables for name in PLATE_VARIABLES):
        return {}
    well_plate, z_prime = (dataset.variables[name].to_base_variable() for name in PLATE_VARIABLES)
    if z_prime.dims != ("plates",) or not set(well_plate.dims) <= set(response.dims):
        return {}
    return {WELL_PLATE_VARIABLE: well_plate, Z_PRIME_VARIABLE: z_prime}
