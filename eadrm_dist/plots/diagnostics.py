"""Plots that explain a fit: a curve's candidate models, the convergence of the search, and the estimated prior."""

import numpy as np
import xarray as xr
lazy from matplotlib.axes import Axes

from eadrm_dist.core.blockwise import count_curves, get_curve_sizes
from eadrm_dist.core.points import FloatArray
from eadrm_dist.core.schema import get_fit_settings
from eadrm_dist.core.screen import Screen
from eadrm_dist.errors import InputError
from eadrm_dist.fitting.likelihood import apply_weighting
from eadrm_dist.fitting.methods import fit_points
from eadrm_dist.inference.prior import Prior
from eadrm_dist.kernels.posterior.density import PriorComponent
from eadrm_dist.models import MODELS
from eadrm_dist.plots import style, text_formatting
from eadrm_dist.plots.curves import SELECT_FEWER_HINT, get_dose_unit, load_flat_curves, set_axis_labels
from eadrm_dist.plots.dose_axis import DoseAxis
from eadrm_dist.plots.traces import CurveTraces
from eadrm_dist.store.stored_priors import get_selected_priors

CRITERION_LABELS = frozendict(bic="BIC", aic="AIC", aicc="AICc", r2="R²", pooled="pooled score")
CANDIDATES_FIGURE_SIZE = (6.8, 3.8)  # inches

MAX_HISTORY_CURVES = 2_000  # a larger screen is sampled at even intervals
MIN_UNEXPLAINED_VARIANCE_FRACTION = 1e-13  # where the log axis shows an exact fit
MAX_MARKED_GENERATIONS = 19

MAX_PRIOR_GROUPS = 8
PANELS_PER_PRIOR = 4
PRIOR_PANEL_SIZE = (3.3, 2.7)  # inches
PRIOR_TITLE_WIDTH_INCHES = 2.8
PRIOR_GRID_SIZE = 400
RELATIVE_RESPONSE_RANGE = (-1.2, 1.8)  # from the screen's baseline, in units of its typical height
RELATIVE_NOISE_RESPONSE_RANGE = (-0.2, 1)
RELATIVE_MIDPOINT_RANGE = (-1.5, 1)  # from the top dose, in units of the span of the log doses
HILL_RANGE = (0.15, 15)
HILL_TICKS = (0.2, 0.5, 1, 2, 5, 10)


def plot_candidates(fitted: xr.Dataset, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot every candidate model of one curve, with its score. Only the selected one is stored, so all are refitted.

    Parameters
    ----------
    label
        The label that gives the title. Default: the curve's name.
    ax
        The axes to draw on. Default: those of a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> fitted.isel(curve=17).eadrm.plot_candidates()
    """
    curves = load_flat_curves(fitted, 1, SELECT_FEWER_HINT)
    settings = get_fit_settings(fitted)
    traces = CurveTraces.from_dataset(curves, with_band=False)
    (result,) = traces.results
    ax = style.prepare_axes(ax, CANDIDATES_FIGURE_SIZE)
    ax.set_ylim(*traces.compute_response_limits()[0])
    axis = DoseAxis(ax, traces, slice(None))

    scores = curves["candidate_score"].isel(curve=0, drop=True).to_series().dropna()
    score_decimals = 4 if settings.criterion == "r2" else 1
    responses = _predict_candidates(curves, traces.line_dose[0])
    handles, labels = [], []
    for model, score in scores.sort_values(ascending=settings.criterion != "r2").items():
        is_selected = model == result["model"]
        colour = style.PALETTE[[*MODELS, *settings.models].index(model) % len(style.PALETTE)]
        line_style, line_width = ("-", 2.4) if is_selected else ("--", 1.2)
        handles.append(axis.draw_line(0, responses[model], color=colour, linestyle=line_style, linewidth=line_width))
        labels.append(f"{model}: {score:.{score_decimals}f}{' (selected)' if is_selected else ''}")
    axis.draw_points(0, style.TEXT_COLOUR, 5.5)

    (name,) = text_formatting.format_curve_names(curves, label)
    headline = text_formatting.format_headline(result, get_dose_unit(curves), traces.confidence)
    style.set_heading(ax, style.escape_text(name, 44), style.escape_text(headline))
    set_axis_labels(ax, curves)
    if handles:
        style.add_legend(ax, handles, labels, title=CRITERION_LABELS[settings.criterion])
    return ax


@np.errstate(all="ignore")
def _predict_candidates(curves: xr.Dataset, doses: FloatArray) -> dict[str, FloatArray]:
    """Refit the single curve of `curves`, and return each candidate model's response at `doses`."""
    settings = get_fit_settings(curves)
    points = apply_weighting(Screen.from_dataset(curves).read_points(), settings)
    return {
        candidate.model.name: batch_fit.get_curves(index).predict_response(doses)
        for batch_fit in fit_points(points, settings)
        for index, candidate in enumerate(batch_fit.candidates)
    }


def plot_history(fitted: xr.Dataset, ax: Axes | None = None, label: str | None = None) -> Axes:
    """Plot the best individual's 1 − R² by generation: the median over the curves, in a band between the quartiles.

    Parameters
    ----------
    ax
        The axes to draw on. Default: those of a new figure.
    label
        The name of this fit in the legend, where several are drawn on the same axes.

    Returns
    -------
    Axes

    Examples
    --------
    >>> screen.eadrm.fit(history=100).eadrm.plot_history()
    """
    if "best_r2" not in fitted:
        raise InputError(
            "This fit recorded no history. Fit again with history=100 (--history 100), or any other number."
        )
    ax = style.prepare_axes(ax)
    best_r2 = fitted["best_r2"].variable.transpose(..., "generation")
    if (curve_count := count_curves(fitted)) > MAX_HISTORY_CURVES:
        sizes = get_curve_sizes(fitted)
        flat_indices = np.linspace(0, curve_count - 1, MAX_HISTORY_CURVES).astype(int)
        indices = np.unravel_index(flat_indices, tuple(sizes.values()))
        best_r2 = best_r2.isel({dim: xr.Variable("curve", index) for dim, index in zip(sizes, indices, strict=True)})
    generation = fitted["generation"].to_numpy()
    unexplained = np.maximum(1 - best_r2.to_numpy().reshape(-1, len(generation)), MIN_UNEXPLAINED_VARIANCE_FRACTION)
    unexplained = unexplained[np.isfinite(unexplained).all(axis=1)]
    if not len(unexplained):
        style.draw_placeholder(ax, "No curve was searched, so there is no history.")
        return ax

    lower_quartile, median, upper_quartile = np.quantile(unexplained, [0.25, 0.5, 0.75], axis=0)
    colour = style.PALETTE[len(ax.lines) % len(style.PALETTE)]
    marker = "o" if len(generation) <= MAX_MARKED_GENERATIONS else ""
    ax.fill_between(generation, lower_quartile, upper_quartile, color=colour, alpha=0.12, linewidth=0)
    (line,) = ax.plot(generation, median, color=colour, marker=marker, markersize=3)
    ax.set(xlabel="generation", ylabel="1 − R² of the best individual", yscale="log")
    ax.locator_params("x", integer=True)
    if label is not None:
        line.set_label(style.escape_text(label))
        ax.legend(frameon=False, fontsize=style.SMALL_FONT_SIZE)
    return ax


def plot_prior(fitted: xr.Dataset) -> np.ndarray:
    """Plot the prior of a responding curve, as it was estimated from the screen.

    Each of up to eight groups has a row: baselines and plateaus, EC50s, Hill slopes, and the noise.

    Returns
    -------
    ndarray of Axes

    Examples
    --------
    >>> fitted.eadrm.plot_prior()
    """
    priors = get_selected_priors(fitted)
    if len(priors) > MAX_PRIOR_GROUPS:
        raise InputError(
            f"This plot shows up to {MAX_PRIOR_GROUPS} groups, and there are {len(priors):,}. "
            "Select the curves of a few groups first."
        )
    settings = get_fit_settings(fitted)
    response_label = style.escape_text(style.format_axis_label(fitted["response"]), 40)
    panels = style.create_panels(PANELS_PER_PRIOR * len(priors), PANELS_PER_PRIOR, PRIOR_PANEL_SIZE)
    for (group, prior), row in zip(priors.items(), panels.reshape(-1, PANELS_PER_PRIOR), strict=True):
        levels_ax, midpoint_ax, hill_ax, noise_ax = row
        levels = prior.levels
        title = f"{group}: levels" if group else "Levels"
        curves_text = text_formatting.format_count(int(levels.curve_count), "curve")
        style.set_heading(
            levels_ax,
            style.truncate_to_width(title, PRIOR_TITLE_WIDTH_INCHES, style.TITLE_FONT_SIZE, "bold"),
            f"from {curves_text}, {levels.responder_count:,.0f} with a trend",
        )
        style.set_heading(midpoint_ax, "EC50", "the tested doses are shaded")
        style.set_heading(hill_ax, "Slope", "steeper where doses span under 55-fold")
        if levels.curve_count and settings.estimate == "average":
            _draw_level_prior(levels_ax, prior, response_label)
            _draw_shape_prior(midpoint_ax, hill_ax, PriorComponent(*prior.components.T))
        else:
            message = "Not learnt: the best fits are reported" if levels.curve_count else "No curve has a fit"
            for ax in (levels_ax, midpoint_ax, hill_ax):
                style.draw_placeholder(ax, message)
        _draw_noise_prior(noise_ax, prior, settings.noise, response_label)
    return panels


def _compute_mixture_density(
    grid: FloatArray, weight: FloatArray, mean: FloatArray, variance: FloatArray
) -> FloatArray:
    """Evaluate the density of a Gaussian mixture on `grid`, scaled to a maximum of 1."""
    density = (weight / np.sqrt(variance) * np.exp(-((grid[:, None] - mean) ** 2) / (2 * variance))).sum(axis=1)
    return density / density.max()


def _draw_density(ax: Axes, x: FloatArray, density: FloatArray, colour: str = style.BLUE) -> None:
    ax.fill_between(x, density, color=colour, alpha=0.2, linewidth=0)
    ax.plot(x, density, color=colour)
    ax.set(xlim=(x.min(), x.max()), ylim=(0, 1.25), yticks=[])
    ax.spines["left"].set_visible(False)


def _draw_level_prior(ax: Axes, prior: Prior, response_label: str) -> None:
    """Draw the densities of the baseline and the plateau, over the components that are in the screen's frame."""
    components = PriorComponent(*prior.components.T)
    levels = prior.levels
    weight = components.weight * (1 - components.own_frame)
    plateau = components.baseline + components.height
    plateau_variance = components.baseline_variance + components.height_variance + 2 * components.covariance
    grid = np.linspace(*RELATIVE_RESPONSE_RANGE, PRIOR_GRID_SIZE)
    x = 1 - grid if levels.is_proportional else levels.baseline + levels.height * grid
    baseline_density = _compute_mixture_density(grid, weight, components.baseline, components.baseline_variance)
    _draw_density(ax, x, baseline_density, style.GREY)
    _draw_density(ax, x, _compute_mixture_density(grid, weight, plateau, plateau_variance))
    ax.set_xlabel("fraction of the curve's first response" if levels.is_proportional else response_label)
    style.add_legend(ax, ax.lines, ["baseline", "plateau"], loc="upper center", bbox_to_anchor=(0.5, 1.03), ncols=2)


def _draw_shape_prior(midpoint_ax: Axes, hill_ax: Axes, components: PriorComponent) -> None:
    """Draw the densities of the log midpoint and the log Hill slope."""
    midpoint = np.linspace(*RELATIVE_MIDPOINT_RANGE, PRIOR_GRID_SIZE)
    density = _compute_mixture_density(midpoint, components.weight, components.midpoint, components.midpoint_variance)
    _draw_density(midpoint_ax, midpoint, density)
    midpoint_ax.axvspan(-1, 0, color=style.LIGHT_GREY, alpha=0.5, linewidth=0, zorder=0)
    midpoint_ax.set_xticks([-1, 0], ["lowest", "top"])
    midpoint_ax.set_xlabel("log dose")

    log_hill = np.log(np.geomspace(*HILL_RANGE, PRIOR_GRID_SIZE))
    density = _compute_mixture_density(log_hill, components.weight, components.hill, components.hill_variance)
    _draw_density(hill_ax, log_hill, density)
    hill_ax.set_xticks(np.log(HILL_TICKS), map(text_formatting.format_number, HILL_TICKS))
    hill_ax.set_xlabel("Hill slope")


def _draw_noise_prior(ax: Axes, prior: Prior, stated_noise: float | None, response_label: str) -> None:
    """Draw the noise SD of a typical curve against the mean response."""
    style.set_heading(ax, "Noise", "the SD of a point of a typical curve")
    if stated_noise:
        style.draw_placeholder(ax, f"Not learnt: it was stated as {text_formatting.format_number(stated_noise)}")
        return
    if prior.transform.is_binomial or not prior.levels.curve_count:
        style.draw_placeholder(ax, "The noise is binomial" if prior.transform.is_binomial else "No curve has a fit")
        return
    grid = np.linspace(*RELATIVE_NOISE_RESPONSE_RANGE, PRIOR_GRID_SIZE)
    response = prior.levels.baseline + prior.levels.height * grid
    ax.plot(response, prior.compute_noise_sd(response), color=style.BLUE)
    ax.set(xlabel=response_label, ylim=(0, 1.25 * ax.dataLim.ymax))
