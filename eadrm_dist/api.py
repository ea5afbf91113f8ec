"""`fit` and `fit_curve`, which fit screens that are in memory or Dask-backed."""

from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from eadrm_dist.core.schema import (
    assign_results,
    build_prior_variables,
    drop_results,
    get_fit_settings,
    label_result_arrays,
    resolve_settings,
)
from eadrm_dist.core.screen import Screen
from eadrm_dist.errors import InputError
from eadrm_dist.inference.prior import Priors, serialise_priors
from eadrm_dist.pipeline.blocks import BlockGrid, count_curves_by_group
from eadrm_dist.pipeline.in_memory import MemorySink, MemorySource, ThreadRunner
from eadrm_dist.pipeline.stages import estimate_priors, fit_and_call_hits
from eadrm_dist.settings import SettingKeywords, Settings
from eadrm_dist.store import StoreLocation
from eadrm_dist.store.legacy_formats import upgrade_metadata
from eadrm_dist.store.stored_priors import get_selected_priors
lazy from eadrm_dist.pipeline.dask_graph import GraphBuilder, GraphSink, GraphSource
lazy from eadrm_dist.store.reader import open_prior


@Settings.document_keywords
def fit(
    screen: xr.Dataset | xr.DataArray,
    *,
    prior: xr.Dataset | StoreLocation | None = None,
    **settings: Unpack[SettingKeywords],
) -> xr.Dataset:
    """Fit every curve of a screen, select its model, estimate its potency, and call the hits.

    Parameters
    ----------
    screen : xarray.Dataset or xarray.DataArray
        A Dataset holds `response` and `dose`, and may hold `weight`. A DataArray is the response, with the others as
        its coordinates.
    prior : xarray.Dataset, path or URL, optional
        A fitted screen or store whose prior is used instead of one estimated from `screen`.

    Returns
    -------
    xarray.Dataset
        The screen with its results, which are lazy if the screen is Dask-backed.

    Examples
    --------
    >>> fitted = ed.fit(screen)
    >>> fitted.ec50.sel(curve="X|A|control").round(1).item()
    1.0
    """
    if isinstance(screen, xr.DataArray):
        screen = screen.to_dataset(name="response")
    fit_settings, provided_priors = resolve_prior(Settings.from_keywords(settings), prior)
    screen = upgrade_metadata(screen) if isinstance(screen, xr.Dataset) else screen
    fit_settings = resolve_settings(screen, fit_settings)
    inputs = drop_results(screen, fit_settings)
    validated = Screen.from_dataset(screen, fit_settings.group or ())
    group_sizes = count_curves_by_group(validated)
    is_lazy = validated.curve_count and any(variable.chunks for variable in validated.variables.values())
    run_fit = _fit_lazily if is_lazy else _fit_in_memory
    arrays, prior_json = run_fit(validated, fit_settings, group_sizes, provided_priors)
    results = label_result_arrays(inputs, arrays, fit_settings) | build_prior_variables(prior_json, fit_settings)
    return assign_results(inputs, results, fit_settings)


@Settings.document_keywords
def fit_curve(
    dose: ArrayLike,
    response: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    trials: ArrayLike | None = None,
    prior: xr.Dataset | StoreLocation | None = None,
    **settings: Unpack[SettingKeywords],
) -> xr.Dataset:
    """Fit one curve.

    Parameters
    ----------
    dose, response, weight : array_like
        Sequences of equal length, in which replicates repeat their dose. The weights are optional.
    trials : array_like, optional
        The number tested at each point. The responses are then proportions, and the likelihood is binomial.
    prior : xarray.Dataset, path or URL, optional
        A fitted screen or store whose prior is used, so that this curve is fitted like a curve of that screen.

    Returns
    -------
    xarray.Dataset
        The points and the results, with no curve dimension.

    Examples
    --------
    >>> ed.fit_curve([0.01, 0.1, 1, 10, 100], [99, 91, 50, 9, 1]).ec50.round(1).item()
    1.0
    """
    optional = {"weight": weight, "trials": trials}
    inputs = {"dose": dose, "response": response} | {
        name: values for name, values in optional.items() if values is not None
    }
    arrays: dict[str, np.ndarray] = {}
    for name, values in inputs.items():
        try:
            arrays[name] = np.ma.asarray(values, float).filled(np.nan)
        except (TypeError, ValueError) as error:
            raise InputError(f"`{name}` must hold numbers only ({error}). Use NaN for a missing point.") from None
    if arrays["dose"].ndim != 1 or len({array.shape for array in arrays.values()}) > 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(
            f"Provide 1-D sequences of equal length, repeating the dose of replicates. The shapes are {shapes}."
        )
    variables = {name: ("point", array, getattr(inputs[name], "attrs", None)) for name, array in arrays.items()}
    return fit(xr.Dataset(variables), prior=prior, **settings)


def resolve_prior(settings: Settings, prior: xr.Dataset | StoreLocation | None) -> tuple[Settings, Priors | None]:
    """Return `settings` with any unset response scale taken from the fit `prior`, and the priors of that fit."""
    if prior is None:
        return settings, None
    if not isinstance(prior, xr.Dataset):
        prior = open_prior(prior)
    priors = get_selected_priors(prior)
    has_known_scale = all(np.isfinite(group_prior.levels.full_change) for group_prior in priors.values())
    if has_known_scale and settings.response_type is None:
        prior_settings = get_fit_settings(prior)
        scale = {
            name: getattr(prior_settings, name)
            for name in ("control", "full_response")
            if getattr(settings, name) is None
        }
        settings = replace(settings, response_type=prior_settings.response_type, **scale)
    return settings, priors


def _fit_in_memory(
    screen: Screen, settings: Settings, group_sizes: dict[str, int], provided_priors: Priors | None
) -> tuple[dict[str, Any], Any]:
    """Run the pipeline on threads, and return the result arrays and the JSON of the priors."""
    if not screen.curve_count:
        empty_arrays = MemorySink(BlockGrid.from_screen(screen, 1), settings).arrays
        return empty_arrays, serialise_priors({})
    source = MemorySource(screen, settings)
    runner = ThreadRunner()
    priors = estimate_priors(source, runner, screen, settings, group_sizes, provided_priors)
    sink = MemorySink(source.grid, settings)
    fit_and_call_hits(source, sink, runner, settings, priors)
    return sink.arrays, serialise_priors(priors)


def _fit_lazily(
    screen: Screen, settings: Settings, group_sizes: dict[str, int], provided_priors: Priors | None
) -> tuple[dict[str, Any], Any]:
    """Record the pipeline as a Dask graph, and return the lazy result arrays and JSON of the priors."""
    screen.check_loaded_variables()
    graph = GraphBuilder(screen)
    source = GraphSource(graph.blocks)
    priors = estimate_priors(source, graph, screen, settings, group_sizes, provided_priors)
    prior_json = graph.build_prior_array(priors, group_sizes)
    stage_tasks = fit_and_call_hits(source, GraphSink(), graph, settings, priors)
    return graph.build_result_arrays(stage_tasks, settings), prior_json
