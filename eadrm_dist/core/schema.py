"""The schema of a fitted Dataset: its attributes, result variables and prior."""

import dataclasses
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from eadrm_dist.core.response_scale import CONTROL_ATTRIBUTE, FULL_RESPONSE_ATTRIBUTE, infer_response_type
from eadrm_dist.core.screen import Screen
from eadrm_dist.core.variables import (
    PRIOR_VARIABLE,
    RESPONSE_UNIT_POWERS,
    Flag,
    ResultVariable,
    get_result_variables,
    has_known_scale,
)
from eadrm_dist.errors import InputError, SettingsError
from eadrm_dist.fitting import methods
from eadrm_dist.settings import Settings
from eadrm_dist.version import FORMAT_VERSION, __version__

# Its value is the result's name, because a variable that is computed from a result inherits the attribute.
RESULT_ATTRIBUTE = "eadrm_result"
SETTINGS_ATTRIBUTE = "eadrm_settings"
COMPLETE_ATTRIBUTE = "eadrm_complete"
FIT_ATTRIBUTE_NAMES = (
    SETTINGS_ATTRIBUTE,
    COMPLETE_ATTRIBUTE,
    "eadrm_seed",
    "eadrm_version",
    "eadrm_format_version",
)
ASSAY_LABEL_PATTERN = re.compile(r"(assay|read[ _-]?out)([ _.-]?(name|id|type))?|sample[ _]data[ _]type", re.IGNORECASE)


def resolve_settings(dataset: xr.Dataset, settings: Settings) -> Settings:
    """Validate the screen and the models, and return `settings` with the unset values that `dataset` implies."""
    screen = Screen.from_dataset(dataset)
    settings = dataclasses.replace(settings, loss=_resolve_loss(screen, settings.loss))
    methods.validate_fit_settings(settings)
    attributes = screen.response.attrs
    implied: dict[str, Any] = {
        "control": settings.fixed.get("baseline", attributes.get(CONTROL_ATTRIBUTE)),
        "full_response": attributes.get(FULL_RESPONSE_ATTRIBUTE),
        "response_type": infer_response_type(attributes),
        "group": _find_assay_labels(dataset, screen) or None,
    }
    return dataclasses.replace(
        settings, **{name: value for name, value in implied.items() if getattr(settings, name) is None}
    )


def _find_assay_labels(dataset: xr.Dataset, screen: Screen) -> list[str]:
    """Return the sorted names of the labels and curve dimensions that match `ASSAY_LABEL_PATTERN`."""
    curve_dims = set(screen.curve_dims)
    labels = [
        name for name, variable in dataset.variables.items() if variable.dims and set(variable.dims) <= curve_dims
    ]
    return sorted({str(name) for name in (*labels, *curve_dims) if ASSAY_LABEL_PATTERN.fullmatch(str(name))})


def _resolve_loss(screen: Screen, loss: str) -> str:
    """Return "binomial" if `screen` has trials and otherwise `loss`. Raise an error if the two conflict."""
    if "trials" not in screen.variables:
        if loss == "binomial":
            raise InputError("loss='binomial' needs the number tested at each point. Add `trials` (--trials).")
        return loss
    if loss not in ("squared", "binomial"):
        raise SettingsError(f"loss={loss!r} is for measurements, and this screen has `trials`. Omit the loss setting.")
    return "binomial"


def get_fit_settings(fitted: xr.Dataset) -> Settings:
    """Return the settings recorded in the attributes of `fitted`."""
    if SETTINGS_ATTRIBUTE not in fitted.attrs:
        raise InputError(
            "This Dataset has no record of a fit. Fit it first; or, if an operation dropped its attributes, "
            "repeat that with keep_attrs=True."
        )
    return Settings.from_json(fitted.attrs[SETTINGS_ATTRIBUTE])


def drop_results(dataset: xr.Dataset, settings: Settings) -> xr.Dataset:
    """Return `dataset` without the results of an earlier fit, and check that no remaining name is a result's."""
    result_names = [name for name, variable in dataset.variables.items() if is_result(name, variable.attrs)]
    inputs = dataset.drop_vars(result_names)
    inputs.attrs = {key: value for key, value in dataset.attrs.items() if key not in FIT_ATTRIBUTE_NAMES}
    input_names = {*inputs.variables, *inputs.dims}
    if collisions := [name for name in get_result_names(settings) if name in input_names]:
        raise InputError(
            f"The screen has its own {', '.join(map(repr, collisions))}, and results take that name. "
            "Rename it with Dataset.rename, or store the fit separately with name= (--name)."
        )
    return inputs


def is_result(name: Hashable, attributes: Mapping[Any, Any]) -> bool:
    """Return whether a fit, rather than the user, created the variable with this `name` and these `attributes`."""
    return RESULT_ATTRIBUTE in attributes and str(attributes[RESULT_ATTRIBUTE]) == name


def is_fit_complete(attributes: Mapping[Any, Any]) -> bool:
    """Return whether a fit's `attributes` record that every stage has finished."""
    return COMPLETE_ATTRIBUTE in attributes


def get_result_names(settings: Settings) -> list[str]:
    """Return the name of every variable and coordinate that a fit with `settings` adds."""
    return [*get_result_variables(settings), *get_extra_dim_labels(settings), PRIOR_VARIABLE]


def get_extra_dim_labels(settings: Settings) -> dict[str, Any]:
    """Return the coordinate values of each dimension that results have in addition to the curve dimensions."""
    labels_by_dim = {
        "candidate": tuple(map(str, settings.models)),
        "generation": range(settings.history),
    }
    return {dim: labels for dim, labels in labels_by_dim.items() if len(labels)}


def get_result_shapes(curve_shape: tuple[int, ...], settings: Settings) -> dict[str, tuple[int, ...]]:
    """Return each result's shape: `curve_shape`, followed by the size of its extra dimension if it has one."""
    extra_shapes = {dim: (len(labels),) for dim, labels in get_extra_dim_labels(settings).items()}
    return {
        name: curve_shape + extra_shapes.get(variable.extra_dim or "", ())
        for name, variable in get_result_variables(settings).items()
    }


def build_fit_attributes(settings: Settings, *, complete: bool = True) -> dict[str, Any]:
    """Build the Dataset attributes that record a fit's `settings` and versions, and whether it is `complete`."""
    attributes = {
        SETTINGS_ATTRIBUTE: settings.to_json(),
        "eadrm_seed": settings.seed,
        "eadrm_version": __version__,
        "eadrm_format_version": FORMAT_VERSION,
    }
    return attributes | ({COMPLETE_ATTRIBUTE: 1} if complete else {})


def build_prior_variables(text: Any, settings: Settings) -> dict[str, xr.Variable]:
    """Label the scalar array that `serialise_priors` gives, repeated along `candidate` so that it adds no dimension.

    A scalar coordinate would follow every result into tables, and `where` and `concat` would copy a scalar data
    variable for each curve.
    """
    attributes = {"long_name": "prior estimated from the screen, as compressed JSON", RESULT_ATTRIBUTE: PRIOR_VARIABLE}
    values = np.broadcast_to(text, (len(settings.models),))
    return {PRIOR_VARIABLE: xr.Variable("candidate", values, attributes, fastpath=True)}


def assign_results(dataset: xr.Dataset, results: Mapping[str, xr.Variable], settings: Settings) -> xr.Dataset:
    """Return `dataset` with the `results` and the attributes of a complete fit."""
    fitted = dataset.assign(results).set_coords(PRIOR_VARIABLE)  # one merge: each costs as much as fitting 100 curves
    fitted.attrs = dataset.attrs | build_fit_attributes(settings)
    return fitted


def label_result_arrays(dataset: xr.Dataset, arrays: Mapping[str, Any], settings: Settings) -> dict[str, xr.Variable]:
    """Give dimensions and attributes to result `arrays`, whose shapes are those of `get_result_shapes`."""
    screen = Screen.from_dataset(dataset)
    units = [variable.attrs.get("units") for variable in (screen.response, screen.dose)]
    variables = {
        name: xr.Variable(
            (*screen.curve_dims, *filter(None, [variable.extra_dim])),
            arrays[name],
            _build_result_attributes(variable, units, settings),
        )
        for name, variable in get_result_variables(settings).items()
        if name in arrays
    }
    return variables | {dim: _build_coordinate(dim, labels) for dim, labels in get_extra_dim_labels(settings).items()}


def _build_coordinate(dim: str, labels: Sequence[Any]) -> xr.Variable:
    values = np.array(labels, int if dim == "generation" else object)
    return xr.Variable(dim, values, {"long_name": dim, RESULT_ATTRIBUTE: dim}, fastpath=True)  # skip date inference


def _build_result_attributes(variable: ResultVariable, units: list[Any], settings: Settings) -> dict[str, Any]:
    """Build the attributes of a result. `units` are those of the response and the dose, or None if unknown."""
    attributes: dict[str, Any] = {"long_name": variable.long_name, RESULT_ATTRIBUTE: variable.name}
    is_unnormalised_area = variable.name == "activity_area" and not has_known_scale(settings)
    powers = RESPONSE_UNIT_POWERS if is_unnormalised_area else variable.unit_powers
    factors = [(unit, power) for unit, power in zip(units, powers, strict=True) if power]
    if factors and all(unit for unit, _ in factors):
        attributes["units"] = " ".join(str(unit) if power == 1 else f"({unit})^{power}" for unit, power in factors)
    if variable.name == "flags":
        attributes["flag_masks"] = [flag.value for flag in Flag]
        attributes["flag_meanings"] = " ".join(name.lower() for name in Flag.__members__)
    if variable.name == "candidate_score":
        attributes["criterion"] = settings.criterion
    return attributes
