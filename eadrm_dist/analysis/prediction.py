"""Fitted responses at arbitrary doses, and the residual and robust weight of each point."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from eadrm_dist.analysis.curvewise import (
    FittedBlock,
    InputVariables,
    annotate_array,
    get_measurement_inputs,
    get_model_inputs,
    map_fitted_blocks,
)
from eadrm_dist.core.points import FloatArray, check_doses
from eadrm_dist.core.schema import get_fit_settings
from eadrm_dist.core.screen import POINT_DIMS, Screen
from eadrm_dist.errors import InputError
from eadrm_dist.fitting.likelihood import get_likelihood
from eadrm_dist.option_types import ChoiceOption, parse_option


def predict(fitted: xr.Dataset, doses: ArrayLike, layer: Literal["estimate", "best"] = "estimate") -> xr.DataArray:
    """Compute the fitted response of every curve at `doses`.

    Parameters
    ----------
    doses : number, list or DataArray
        A single number adds no dimension. A DataArray keeps its dimensions, so doses can differ between curves.
    layer : "estimate" or "best"
        Whether to evaluate the reported estimate or the best fit of the selected model.

    Returns
    -------
    xarray.DataArray
        Over the curve dimensions and `dose`.

    Examples
    --------
    >>> curve.eadrm.predict([0.1, 1, 10]).round(1).values.tolist()
    [0.9, 0.5, 0.1]
    """
    use_estimate = parse_option("layer", ChoiceOption(("estimate", "best")), layer) == "estimate"

    def predict_block(block: FittedBlock, dose: FloatArray) -> list[FloatArray]:
        return [block.predict_response(dose, use_estimate)]

    outputs = evaluate_at_doses(predict_block, fitted, get_model_inputs(fitted, "model"), doses, ["predicted"])
    return annotate_array(outputs["predicted"], "fitted response", fitted.get("top"))


def residuals(fitted: xr.Dataset) -> xr.DataArray:
    """Compute the measured response minus the fitted response at every point, including masked points.

    Returns
    -------
    xarray.DataArray
        With the shape of `response`.

    Examples
    --------
    >>> abs(curve.eadrm.residuals()).max().item() < 0.01
    True
    """
    difference = Screen.from_dataset(fitted).response - predict(fitted, fitted["dose"]).variable
    residual = xr.DataArray(difference, fitted["response"].coords, name="residual")
    return annotate_array(residual, "residual", fitted["response"])


def point_weights(fitted: xr.Dataset) -> xr.DataArray:
    """Compute the fraction of its weight that each point retains under a robust loss.

    Returns
    -------
    xarray.DataArray
        With the shape of `response`: 1 on the curve, near 0 for an outlier, and NaN for a point that was not fitted.

    Examples
    --------
    >>> robust = ed.fit_curve([1, 2, 4, 8, 16, 32, 64, 128], [99, 97, 20, 67, 33, 11, 3, 1], loss="student")
    >>> robust.eadrm.point_weights().values.argmin().item()
    2
    """
    likelihood = get_likelihood(get_fit_settings(fitted))
    if not likelihood.has_outliers:
        raise InputError('point_weights needs a robust loss. Fit with loss="huber" or loss="student".')

    def compute_weights(block: FittedBlock) -> list[FloatArray]:
        return [likelihood.compute_robust_weights(block.points, block.fitted_mean, block["loss_scale"])]

    screen = Screen.from_dataset(fitted)
    point_sizes = {str(dim): screen.response.sizes[dim] for dim in screen.point_dims}
    inputs = get_model_inputs(fitted, "model", "loss_scale") | get_measurement_inputs(fitted)
    weights = map_fitted_blocks(compute_weights, fitted, inputs, {"point_weight": float}, point_sizes)["point_weight"]
    weights = weights.transpose(*screen.response.dims).assign_coords(fitted["response"].coords)
    return annotate_array(weights, "weight kept")


def evaluate_at_doses(
    function: Callable[[FittedBlock, FloatArray], Sequence[FloatArray]],
    fitted: xr.Dataset,
    inputs: InputVariables,
    doses: ArrayLike,
    output_names: Sequence[str],
) -> xr.Dataset:
    """Map `function(block, dose)` over the curves of `fitted`.

    `dose` has the shape (dose, curve), and `function` returns a (curve, dose) array for each of `output_names`.
    """
    requested_doses = _parse_doses(fitted, doses)
    dose_sizes = {dim: requested_doses.sizes[dim] for dim in POINT_DIMS if dim in requested_doses.dims}

    def evaluate_block(block: FittedBlock) -> list[FloatArray]:
        dose = block["requested_dose"]
        return [output.reshape(dose.shape) for output in function(block, np.atleast_2d(dose.T))]

    inputs = inputs | {"requested_dose": requested_doses.variable.to_base_variable()}
    outputs = map_fitted_blocks(evaluate_block, fitted, inputs, dict.fromkeys(output_names, float), dose_sizes)
    return outputs.assign_coords(requested_doses.coords)


def _parse_doses(fitted: xr.Dataset, doses: ArrayLike) -> xr.DataArray:
    """Validate `doses`, and convert them to a DataArray that is aligned with the curves of `fitted`."""
    if not isinstance(doses, xr.DataArray):
        try:
            values = np.asarray(doses, float)
        except TypeError, ValueError:
            raise InputError(f"Expected doses to be numbers in the screen's dose unit, got {doses!r}.") from None
        if values.ndim > 1:
            raise InputError(f"The doses have the shape {values.shape}. Give one flat list, or a labelled DataArray.")
        variable = xr.Variable(["dose"][: values.ndim], values, fitted["dose"].attrs if "dose" in fitted else None)
        doses = xr.DataArray(variable, {"dose": variable})
    if not doses.chunks:
        check_doses(doses.to_numpy())
    try:
        return xr.align(fitted["model"], doses, join="exact", exclude=POINT_DIMS, copy=False)[1]
    except ValueError as error:
        raise InputError(f"The doses are labelled for other curves ({error}). Select the same ones in both.") from None
