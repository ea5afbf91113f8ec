"""Map a function of flat arrays over the curves of a fitted Dataset: any layout, bounded memory, lazy on Dask."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from dask.system import CPU_COUNT

from eadrm_dist.core.blockwise import MAX_BLOCK_ELEMENTS, iter_regions
from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, Points, weight_by_trials
from eadrm_dist.core.schema import get_fit_settings
from eadrm_dist.core.screen import EXCLUSION_COUNT_VARIABLE, PLATE_VARIABLES, POINT_DIMS, Screen
from eadrm_dist.core.variables import EVIDENCE_PREFIX, Evidence
from eadrm_dist.errors import InputError
from eadrm_dist.fitting.estimate import AVERAGED_RESULT_NAMES, evaluate_by_family, iter_fitted_curves
from eadrm_dist.fitting.likelihood import apply_weighting
from eadrm_dist.models import get_requested_models
from eadrm_dist.models.curves import Curves
from eadrm_dist.pipeline.in_memory import ThreadRunner
from eadrm_dist.pipeline.stages import InlineRunner, TaskRunner
from eadrm_dist.settings import Settings
from eadrm_dist.store.legacy_formats import upgrade_results

MIN_CURVES_PER_THREAD = 1_024
MIN_ELEMENTS_PER_CURVE = 16  # allows for the temporary arrays of a function whose inputs and outputs are scalars
DERIVATION_EVIDENCE_NAMES = tuple(
    EVIDENCE_PREFIX + field
    for field in (
        "min_dose",
        "max_dose",
        "control",
        "full_effect",
        "prior_digest",
        "start_response",
        "effect",
        "is_baseline_known",
        "ec50",
    )
)

type InputVariables = dict[str, xr.Variable]
type BlockFunction = Callable[[FittedBlock], Sequence[Any]]


@dataclass(frozen=True)
class FittedBlock:
    """The variables of a block of curves. Each array has the curve as its first axis, and at most one other axis."""

    arrays: Mapping[str, np.ndarray]
    settings: Settings

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def take_rows(self, rows: IntArray | slice) -> FittedBlock:
        """Return the block of the curves at `rows`."""
        return FittedBlock({name: array[rows] for name, array in self.arrays.items()}, self.settings)

    @property
    def active(self) -> BoolArray:
        """The hit call as Booleans, also after `Dataset.where` has converted it to floats and NaN."""
        return self["active"] == 1

    @property
    def evidence(self) -> Evidence:
        """The results that `Evidence` names."""
        return Evidence.from_results(self.arrays)

    @property
    def points(self) -> Points:
        """The measurements, with the initial weights of the fit."""
        points = Points(*(np.ascontiguousarray(self[name], float) for name in Points._fields))
        if "trials" in self.arrays:
            points = weight_by_trials(points, self["trials"])
        return apply_weighting(points, self.settings)

    @property
    def fitted_mean(self) -> FloatArray:
        """The response of the selected model's best fit at each point."""
        return self.predict_response(self["dose"].T, use_estimate=False)

    def predict_response(self, dose: FloatArray, use_estimate: bool = True) -> FloatArray:
        """Evaluate each curve at `dose`, of shape (curve,) or (dose, curve). The result has the transposed shape."""
        return self.evaluate_curves(
            "model",
            lambda curves, rows: curves.predict_response(dose[..., rows]),
            *dose.shape[:-1],
            use_estimate=use_estimate,
        )

    def evaluate_curves(
        self,
        model_result_name: str,
        function: Callable[[Curves, IntArray], FloatArray],
        *value_shape: int,
        use_estimate: bool = True,
    ) -> FloatArray:
        """Call `function(curves, rows)` for each model family, and gather its values as (curve, *value_shape).

        The curves are the averaged estimates if `use_estimate` is true and the fit has them. Otherwise they are the
        best fits of the models in the result `model_result_name`.
        """
        fitted_curves = iter_fitted_curves(self.arrays, model_result_name, self.settings, use_estimate)
        return evaluate_by_family(fitted_curves, function, (*value_shape, len(self)))


def get_result_inputs(fitted: xr.Dataset, *names: str) -> InputVariables:
    """Return the results `names` of `fitted`. Raise `InputError` if one is missing or has a point dimension."""
    get_fit_settings(fitted)  # raises if `fitted` is not a fit
    if any(name.startswith(EVIDENCE_PREFIX) for name in names):
        fitted = upgrade_results(fitted)
    if missing := [name for name in names if name not in fitted.variables]:
        raise InputError(f"This needs the result {missing[0]!r}, which the Dataset lacks. Keep it when you select.")
    inputs = {name: fitted.variables[name].to_base_variable() for name in names}
    for name, variable in inputs.items():
        if set(variable.dims) & set(POINT_DIMS):
            raise InputError(f"The result {name!r} has a dose dimension. Give `where` a condition on whole curves.")
    return inputs


def get_parameter_names(settings: Settings) -> list[str]:
    """Return the distinct parameter names of the models that `settings` requests."""
    return list(dict.fromkeys(name for model in get_requested_models(settings) for name in model.parameter_names))


def get_model_inputs(fitted: xr.Dataset, *names: str) -> InputVariables:
    """Return the results `names`, and the parameters that `FittedBlock.evaluate_curves` reads."""
    settings = get_fit_settings(fitted)
    averaged_names = AVERAGED_RESULT_NAMES if settings.estimate == "average" else ()
    return get_result_inputs(fitted, *names, *get_parameter_names(settings), *averaged_names)


def get_measurement_inputs(fitted: xr.Dataset) -> InputVariables:
    """Return the variables that `FittedBlock.points` reads, broadcast along the point dimensions."""
    screen = Screen.from_dataset(fitted)
    point_sizes = {dim: screen.response.sizes[dim] for dim in screen.point_dims}
    inputs = {name: variable for name, variable in screen.variables.items() if name not in PLATE_VARIABLES}
    if EXCLUSION_COUNT_VARIABLE in inputs:
        inputs["weight"] = screen.weight * (inputs.pop(EXCLUSION_COUNT_VARIABLE) == 0)
    return {name: variable.set_dims({**variable.sizes, **point_sizes}) for name, variable in inputs.items()}


def map_fitted_blocks(
    function: BlockFunction,
    fitted: xr.Dataset,
    inputs: InputVariables,
    dtypes: Mapping[str, Any],
    output_sizes: Mapping[str, int] = frozendict(),
) -> xr.Dataset:
    """Apply `function` to blocks of `inputs`, and return its outputs with the curve labels of `fitted`.

    `function` returns one array for each entry of `dtypes`. Its first axis is the curve. If there are `output_sizes`,
    its second axis is those dimensions, flattened.
    """
    core_dims = {name: [dim for dim in POINT_DIMS if dim in variable.dims] for name, variable in inputs.items()}
    is_lazy = any(variable.chunks for variable in inputs.values())
    outputs = xr.apply_ufunc(
        partial(
            _apply_in_blocks,
            function,
            InlineRunner() if is_lazy else ThreadRunner(),
            get_fit_settings(fitted),
            {name: len(dims) for name, dims in core_dims.items()},
            tuple(dtypes.values()),
            tuple(output_sizes.values()),
        ),
        *(
            variable.chunk(dict.fromkeys(core_dims[name], -1)) if variable.chunks else variable
            for name, variable in inputs.items()
        ),
        input_core_dims=list(core_dims.values()),
        output_core_dims=[list(output_sizes)] * len(dtypes),
        exclude_dims={dim for dims in core_dims.values() for dim in dims},  # requested and tested doses may differ
        dask="parallelized",
        output_dtypes=list(dtypes.values()),
        dask_gufunc_kwargs={"output_sizes": dict(output_sizes), "allow_rechunk": True},
        keep_attrs=False,
    )
    variables = dict(zip(dtypes, outputs if len(dtypes) > 1 else [outputs], strict=True))
    curve_dims = {dim for variable in variables.values() for dim in variable.dims} - set(output_sizes)
    labels = fitted.coords.to_dataset()
    unrelated_names = [
        name for name, label in labels.variables.items() if name == "dose" or not set(label.dims) <= curve_dims
    ]
    return xr.Dataset(variables, labels.drop_vars(unrelated_names).coords)


def _apply_in_blocks(
    function: BlockFunction,
    runner: TaskRunner,
    settings: Settings,
    core_ndims: Mapping[str, int],
    dtypes: Sequence[Any],
    output_core_shape: tuple[int, ...],
    *arrays: Any,
) -> Any:
    """Broadcast `arrays` over the curves, flatten them, and call `function` on blocks of bounded size."""
    inputs = {name: np.asarray(array) for name, array in zip(core_ndims, arrays, strict=True)}
    curve_shape = np.broadcast_shapes(*(array.shape[: array.ndim - core_ndims[name]] for name, array in inputs.items()))
    curve_count = math.prod(curve_shape)

    def get_flat_shape(core_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (curve_count, math.prod(core_shape)) if core_shape else (curve_count,)

    elements_per_curve = max(math.prod(output_core_shape), MIN_ELEMENTS_PER_CURVE)
    for name, array in inputs.items():
        core_shape = array.shape[array.ndim - core_ndims[name] :]
        inputs[name] = np.broadcast_to(array, curve_shape + core_shape).reshape(get_flat_shape(core_shape))
        elements_per_curve = max(elements_per_curve, math.prod(core_shape))
    all_curves = FittedBlock(inputs, settings)
    outputs = [np.empty(get_flat_shape(output_core_shape), dtype) for dtype in dtypes]

    @np.errstate(all="ignore")
    def fill_outputs(rows: slice) -> None:
        for output, values in zip(outputs, function(all_curves.take_rows(rows)), strict=True):
            output[rows] = values

    curves_per_thread = max(curve_count // CPU_COUNT + 1, MIN_CURVES_PER_THREAD)
    block_size = max(min(MAX_BLOCK_ELEMENTS // elements_per_curve, curves_per_thread), 1)
    if curve_count:
        regions = iter_regions({"curve": curve_count}, block_size)
        list(runner.map("derive", fill_outputs, [region["curve"] for region in regions]))
    results = tuple(output.reshape(curve_shape + output_core_shape) for output in outputs)
    return results if len(results) > 1 else results[0]


def annotate_array(array: xr.DataArray, long_name: str, units_source: xr.DataArray | None = None) -> xr.DataArray:
    """Return `array` with the attribute `long_name`, and with the `units` of `units_source` if that has any."""
    units = {"units": units_source.attrs["units"]} if units_source is not None and "units" in units_source.attrs else {}
    return array.assign_attrs(long_name=long_name, **units)


def annotate_variables(dataset: xr.Dataset, annotations: Mapping[str, tuple[str, xr.DataArray | None]]) -> xr.Dataset:
    """Apply `annotate_array` to variables of `dataset`. `annotations` maps a name to (long_name, units_source)."""
    return dataset.assign(
        {name: annotate_array(dataset[name], *annotation).variable for name, annotation in annotations.items()}
    )
