"""The model-averaged estimate: one curve that summarises the posterior, given a curve's points and its prior."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, stack_rows
from eadrm_dist.fitting.batch import CurveBatch
from eadrm_dist.fitting.candidates import ParameterBounds, resolve_constraints
from eadrm_dist.fitting.scaling import compute_plateau_bounds
from eadrm_dist.kernels.objective import build_design, coarsen_doses
from eadrm_dist.kernels.posterior.density import (
    COEFFICIENT_BOUNDS_MODES,
    COMPONENT_COUNT,
    DRAW_FIELD_COUNT,
    ESS_FRACTION,
    MOMENT_COUNT,
    NOISE_PRECISION,
    PROPOSAL_SD_FIELDS,
    SHAPE_SIZE,
    CurveHyperparameters,
    PosteriorInputs,
    PosteriorOutputs,
    PosteriorPointEstimate,
    allocate_posterior_workspace,
)
from eadrm_dist.kernels.posterior.sampling import GAUSS_LEGENDRE_RULE, build_lattice, run_sampling_round
from eadrm_dist.models.curves import Curves, group_curves_by_model
from eadrm_dist.models.family import Parameters
from eadrm_dist.models.logistic import ASYMMETRY, LL5, compute_hill_slope_ratio, convert_midpoint_to_location
from eadrm_dist.models.parameters import LOCATION, SLOPE
from eadrm_dist.settings import Settings

AVERAGED_RESULT_NAMES = ("baseline", "plateau", "midpoint", "hill", "skew")  # the results that define the estimate
FLAT_NODE_COUNT = 16  # for a curve without a trend
INITIAL_NODE_COUNT = 32  # in the first importance sampling round
DEFAULT_NODE_COUNT = 64  # in the second round
MAX_NODE_COUNT = 128  # in later rounds
MAX_ADAPTATION_ROUNDS = 20
# A proposal has converged once its effective sample size (ESS) reaches this fraction of its nodes.
MIN_ESS_FRACTION = 0.15
DENSE_CURVE_MIN_ESS_FRACTION = 0.25  # many points give the posterior narrow ridges, which need more
DENSE_CURVE_POINT_THRESHOLD = 12
# A long tail keeps the ESS below those fractions, so a proposal that moves by fewer SDs than this has converged too.
MIN_PROPOSAL_STEP = 0.1
MIN_STATIONARY_ESS_FRACTION = 0.07  # below it the proposal is still far too wide, however slowly it narrows
MIN_RELATIVE_NOISE_VARIANCE = 1e-6  # as a fraction of the sum of squares; the resolution of float32
MIN_RELATIVE_SHIFT_SD = 0.01  # likewise for the SD, as a fraction of an effect that is complete at the minimum dose
FLAT_CURVE_RELATIVE_UNIT = 1e-5  # the response unit of a curve with zero variance, as a fraction of its magnitude
TYPICAL_LOG_DOSE_SPAN = 4.0  # a narrower tested range implies that the experimenter expects a steeper curve
MIN_LOG_DOSE_SPAN = 0.1
# In SDs of a curve's responses. Their powers must fit in float32.
MAX_SCALED_PRIOR_LEVEL = 1e6
MAX_SCALED_BOUND = 1e15
UNBOUNDED = (-np.inf, np.inf)
NO_OUTPUTS = PosteriorOutputs(
    np.empty((0, 0)), np.empty((0, 0)), np.empty((COMPONENT_COUNT, 0, 0)), np.empty((MAX_NODE_COUNT, 0, 0), np.float32)
)


class CurvePrior(NamedTuple):
    """The screen's prior for a batch. Each of the first four fields is a scalar, or has one value per curve."""

    noise_ss: FloatArray | float
    noise_dof: FloatArray | float
    origin: FloatArray | float  # of the response levels in `components`
    unit: FloatArray | float
    flat_fraction: float  # the prior probability of no effect
    components: FloatArray  # (component, field)


class CurveOutline(NamedTuple):
    """A summary of the best shape on the test's grid, from which the integration starts."""

    end_levels: FloatArray  # the fitted responses at the first and the last dose
    residual_fraction: FloatArray  # the RSS as a fraction of the total sum of squares
    has_trend: BoolArray  # without a trend the posterior is close to the prior, and few nodes suffice
    has_direction: BoolArray  # the direction of the trend is certain
    is_saturated_at_min_dose: BoolArray  # the effect is complete there, and the first end level is the control level
    is_bell: BoolArray  # the last end level is a peak, beyond which the points have no weight


def make_averaged_curves(results: Parameters, settings: Settings) -> Curves:
    """Build the `ll5` curves that the `results` named in `AVERAGED_RESULT_NAMES` define."""
    log_location, slope = convert_midpoint_to_location(np.log(results["midpoint"]), results["hill"], results["skew"])
    levels = {"top": results["baseline"], "bottom": results["plateau"]}
    shape = {"location": np.exp(log_location), "slope": slope, "asymmetry": results["skew"]}
    return Curves(LL5.family, levels | shape, settings)


def iter_fitted_curves(
    results: Mapping[str, np.ndarray], model_variable: str, settings: Settings, use_estimate: bool = True
) -> Iterator[tuple[IntArray, Curves]]:
    """Yield the rows and the curves of each model family in the flat `results`.

    With `use_estimate`, a row that has a model-averaged estimate yields that. Any other row yields its best fit of the
    model that `results[model_variable]` names.
    """
    model_names = results[model_variable]
    if use_estimate and settings.estimate == "average":
        is_averaged = np.isfinite(results["midpoint"])
        rows = np.flatnonzero(is_averaged)
        yield rows, make_averaged_curves({name: results[name][rows] for name in AVERAGED_RESULT_NAMES}, settings)
        if is_averaged.all():
            return
        model_names = np.where(is_averaged, "", model_names)
    yield from group_curves_by_model(model_names, results, settings)


def evaluate_by_family(
    families: Iterable[tuple[IntArray, Curves]],
    function: Callable[[Curves, IntArray], FloatArray],
    shape: tuple[int, ...],
) -> FloatArray:
    """Collect `function(curves, rows)` of each family in an array of `shape`, and return its transpose.

    The curve is the last axis of `shape`, and so the first of the result. A curve without a fit gives NaN.
    """
    values = np.full(shape, np.nan)
    for rows, curves in families:
        values[..., rows] = function(curves, rows)
    return values.T


class Posterior:
    """The posterior of a batch's curves, integrated by adaptive importance sampling.

    `mean_bounds` are the minimum and the maximum mean response that the likelihood allows.
    """

    def __init__(
        self,
        batch: CurveBatch,
        outline: CurveOutline,
        prior: CurvePrior,
        settings: Settings,
        mean_bounds: tuple[float, float],
    ) -> None:
        self.batch = batch
        self.prior = prior
        self.settings = settings
        self.has_trend = outline.has_trend
        self.dose_unit = batch.compact_extent.max_dose
        self.response_unit = _compute_response_unit(batch, outline, prior)

        self.result_bounds = _resolve_result_bounds(settings, mean_bounds, outline)
        if plateau_bounds := compute_plateau_bounds(batch, settings):
            self.result_bounds.setdefault("plateau", plateau_bounds)
        bounded_levels = self.result_bounds.keys() & {"baseline", "plateau"}
        has_level_range = any(np.any(np.less(*self.result_bounds[name])) for name in bounded_levels)
        self.bounds_mode = COEFFICIENT_BOUNDS_MODES[has_level_range]
        # No point informs the baseline of a saturated curve or the plateau of a bell, so the outline fixes them.
        for name, is_fixed, level in zip(
            ("baseline", "plateau"),
            (outline.is_saturated_at_min_dose, outline.is_bell),
            outline.end_levels,
            strict=True,
        ):
            if is_fixed.any():
                bounds = self.result_bounds.get(name, UNBOUNDED)
                self.result_bounds[name] = tuple(np.where(is_fixed, np.clip(level, *bounds), end) for end in bounds)

        (log_dose,) = LL5.family.compute_covariates(batch.compact_dose, self.dose_unit, settings)
        hyperparameters = self._build_hyperparameters(outline, log_dose[-len(batch.positive_dose)])
        self.hyperparameters = stack_rows(hyperparameters, batch.curve_count)
        design = build_design(batch.normalised_weight, [log_dose])
        self.inputs = PosteriorInputs(
            *coarsen_doses(self._scale_response(batch.mean), design),
            self.hyperparameters,
            np.array(prior.components, order="C"),
            np.empty((0, 0)),
        )
        self.workspace = allocate_posterior_workspace(self.inputs, MAX_NODE_COUNT)

    def compute_estimate(self) -> dict[str, FloatArray]:
        """Return the estimate's results by name.

        It also has `low` and `high`, the limits of the midpoint, and `top`, the response at the maximum dose.
        """
        values = np.empty((len(PosteriorPointEstimate._fields), self.batch.curve_count))
        self._adapt_proposals(np.flatnonzero(self.has_trend), estimate=values)
        self._run_round(np.flatnonzero(~self.has_trend), FLAT_NODE_COUNT, None, estimate=values)
        estimate = PosteriorPointEstimate(*values)
        baseline = self.batch.grand_mean + self.response_unit * estimate.baseline
        levels = {"baseline": baseline, "plateau": baseline + self.response_unit * estimate.height}
        doses = {name: self.dose_unit * np.exp(getattr(estimate, name)) for name in ("midpoint", "low", "high")}
        results = levels | doses | {"hill": np.exp(estimate.hill), "skew": np.exp(estimate.asymmetry)}
        for name, bounds in self.result_bounds.items():  # report the user's bounds exactly, without rounding error
            results[name] = np.clip(results[name], *bounds)
        curves = make_averaged_curves(results, self.settings)
        first_response, last_response = curves.predict_response(self.batch.dose[[0, -1]])
        auc = results["baseline"] + (results["plateau"] - results["baseline"]) * estimate.mean_effect_fraction
        return results | {
            "auc": np.where(self.batch.extent.min_dose < self.dose_unit, auc, last_response),
            "effect": last_response - first_response,
            "top": last_response,
        }

    def draw_samples(self) -> np.ndarray:
        """Return `MAX_NODE_COUNT` weighted samples of each posterior, as float32 (sample, field, curve).

        The fields are the log shape, its probability and its `CoefficientPosterior`, all in the kernel's scaled units.
        """
        samples = np.zeros((MAX_NODE_COUNT, DRAW_FIELD_COUNT, self.batch.curve_count), np.float32)
        shapes = samples[:, :SHAPE_SIZE]
        shapes[-1] = np.nan
        self._adapt_proposals(np.arange(self.batch.curve_count), draws=samples)
        # A curve that converged with fewer nodes is padded with its last shape, at zero probability.
        np.copyto(shapes[DEFAULT_NODE_COUNT:], shapes[DEFAULT_NODE_COUNT - 1], where=np.isnan(shapes[-1]))
        return samples

    def compute_moments(self, components: FloatArray) -> FloatArray:
        """Replace the prior's components, and return the posterior moments as (component, moment, curve).

        The proposals are reused between calls, so `components` must be close to the previous ones.
        """
        moments = np.empty((COMPONENT_COUNT, MOMENT_COUNT, self.batch.curve_count))
        proposals = self._adapted_proposals  # adapted under the previous components
        self.inputs.components[:] = components
        curves = np.arange(self.batch.curve_count)
        self._run_round(curves, INITIAL_NODE_COUNT, proposals, proposals=proposals, moments=moments)
        return moments

    @cached_property
    def _adapted_proposals(self) -> FloatArray:
        return self._adapt_proposals(np.arange(self.batch.curve_count))

    def _adapt_proposals(self, curves: IntArray, **outputs: np.ndarray) -> FloatArray:
        """Run sampling rounds, which fill `outputs`, until the proposals of `curves` converge. Return the proposals."""
        proposals = np.empty((ESS_FRACTION + 1, self.batch.curve_count))
        is_dense = self.batch.point_count > DENSE_CURVE_POINT_THRESHOLD
        min_ess_fraction = np.where(is_dense, DENSE_CURVE_MIN_ESS_FRACTION, MIN_ESS_FRACTION)
        self._run_round(curves, INITIAL_NODE_COUNT, None, proposals=proposals)
        self._run_round(curves, DEFAULT_NODE_COUNT, proposals, proposals=proposals, **outputs)
        for _ in range(MAX_ADAPTATION_ROUNDS):
            curves = curves[proposals[ESS_FRACTION, curves] < min_ess_fraction[curves]]
            if not len(curves):
                break
            previous = proposals[:NOISE_PRECISION, curves]
            self._run_round(curves, MAX_NODE_COUNT, proposals, proposals=proposals, **outputs)
            steps = np.abs(proposals[:NOISE_PRECISION, curves] - previous) / previous[PROPOSAL_SD_FIELDS]
            is_tail_limited = proposals[ESS_FRACTION, curves] > MIN_STATIONARY_ESS_FRACTION
            curves = curves[(steps.max(axis=0) > MIN_PROPOSAL_STEP) | ~is_tail_limited]
        return proposals

    def _run_round(
        self, curves: IntArray, node_count: int, initial_proposals: FloatArray | None, **outputs: np.ndarray
    ) -> None:
        """Run one importance sampling round on `curves`, and fill the named fields of `PosteriorOutputs`."""
        if not len(curves):
            return
        run_sampling_round(
            self.bounds_mode,
            self.inputs if initial_proposals is None else self.inputs._replace(proposals=initial_proposals),
            curves,
            build_lattice(node_count),
            GAUSS_LEGENDRE_RULE,
            self.workspace,
            NO_OUTPUTS._replace(**outputs),
        )

    def _scale_response(self, response: FloatArray | float) -> FloatArray:
        return (response - self.batch.grand_mean) / self.response_unit

    def _build_hyperparameters(self, outline: CurveOutline, min_log_dose: FloatArray) -> CurveHyperparameters:
        """Express the prior and the bounds in each curve's scaled units."""
        batch = self.batch
        prior = self.prior
        unit = self.response_unit
        first_level, last_level = outline.end_levels
        change = last_level - first_level
        dof = prior.noise_dof + np.maximum(batch.point_count - 2, 0)
        log_dose_span = np.maximum(-min_log_dose, MIN_LOG_DOSE_SPAN)
        constrains_effect = {"plateau", "top", "bottom"} & resolve_constraints(self.settings).keys()
        level_bounds = [
            np.clip(self._scale_response(bound), -MAX_SCALED_BOUND, MAX_SCALED_BOUND)
            for name in ("baseline", "plateau")
            for bound in self.result_bounds.get(name, UNBOUNDED)
        ]
        lower_shape_bounds, upper_shape_bounds = self._compute_log_shape_bounds()
        return CurveHyperparameters(
            np.maximum(prior.noise_ss / (batch.total_weight * unit**2), MIN_RELATIVE_NOISE_VARIANCE * dof),
            dof,
            np.nan_to_num(outline.residual_fraction),
            outline.has_trend,
            np.clip(self._scale_response(prior.origin), -MAX_SCALED_PRIOR_LEVEL, MAX_SCALED_PRIOR_LEVEL),
            np.clip(prior.unit / unit, -MAX_SCALED_PRIOR_LEVEL, MAX_SCALED_PRIOR_LEVEL),
            self._scale_response(first_level),
            np.copysign(np.maximum(np.abs(change), unit), change) / unit,
            min_log_dose,
            log_dose_span,
            np.log(np.maximum(TYPICAL_LOG_DOSE_SPAN / log_dose_span, 1.0)),
            0.0 if constrains_effect else prior.flat_fraction / (1 - prior.flat_fraction),
            (1 - self.settings.confidence) / 2,
            *level_bounds,
            *lower_shape_bounds,
            *upper_shape_bounds,
        )

    def _compute_log_shape_bounds(self) -> tuple[list[FloatArray], list[FloatArray]]:
        """Return the lower and the upper bounds of the log midpoint, the log Hill slope and the log asymmetry."""
        lower_bounds, upper_bounds = [], []
        for name, gene, unit in (("midpoint", LOCATION, self.dose_unit), ("hill", SLOPE, 1), ("skew", ASYMMETRY, 1)):
            default_low, default_high = gene.domain(self.batch.compact_extent)
            low, high = self.result_bounds.get(name, UNBOUNDED)
            lower_bounds.append(np.log((np.minimum(default_low, high) if low <= 0 else low) / unit))
            upper_bounds.append(np.log((np.maximum(default_high, low) if high == np.inf else high) / unit))
        return lower_bounds, upper_bounds


def _compute_response_unit(batch: CurveBatch, outline: CurveOutline, prior: CurvePrior) -> FloatArray:
    """Return the positive unit in which the kernel sees each curve's responses, normally their SD."""
    first_level, last_level = outline.end_levels
    min_sd = MIN_RELATIVE_SHIFT_SD * np.abs(last_level - first_level) * outline.is_saturated_at_min_dose
    sd = np.maximum(np.sqrt(batch.total_ss / batch.total_weight), min_sd)
    magnitude = np.maximum(np.abs(batch.grand_mean), np.abs(prior.unit))
    return np.where(sd > 0, sd, np.where(magnitude > 0, FLAT_CURVE_RELATIVE_UNIT * magnitude, 1.0))


def _resolve_result_bounds(
    settings: Settings, mean_bounds: tuple[float, float], outline: CurveOutline
) -> dict[str, tuple]:
    """Translate the constraints and the models in `settings` into bounds on the results of the estimate."""
    constraints = {name: _fill_missing_bounds(bounds) for name, bounds in resolve_constraints(settings).items()}
    if "ll3" in settings.models and not {"ll4", "ll5"} & set(settings.models):
        constraints["bottom"] = (0.0, 0.0)
    if "ll5" not in settings.models or {"location", "slope"} & constraints.keys():
        # The location and the slope determine the midpoint and the Hill slope only at a fixed asymmetry.
        constraints["asymmetry"] = (float(np.clip(1.0, *constraints.get("asymmetry", (1.0, 1.0)))),) * 2
    result_names = {"baseline": "baseline", "plateau": "plateau", "location": "midpoint", "asymmetry": "skew"}
    result_bounds: dict[str, tuple] = {
        result_names[name]: bounds for name, bounds in constraints.items() if name in result_names
    }
    if "slope" in constraints:
        hill_slope_ratio = compute_hill_slope_ratio(constraints["asymmetry"][0])
        result_bounds["hill"] = tuple(bound * hill_slope_ratio for bound in constraints["slope"])
    if {"top", "bottom"} & constraints.keys():
        top, bottom = (constraints.get(name, UNBOUNDED) for name in ("top", "bottom"))
        # The baseline of a curve without a certain direction is the nearer level, regardless of its noise.
        first_level, last_level = outline.end_levels
        top_distance, bottom_distance = (np.abs(first_level - np.clip(first_level, *pair)) for pair in (top, bottom))
        is_falling = np.where(outline.has_direction, last_level <= first_level, top_distance <= bottom_distance)
        for name, if_falling, if_rising in (("baseline", top, bottom), ("plateau", bottom, top)):
            bounds = tuple(np.where(is_falling, *pair) for pair in zip(if_falling, if_rising, strict=True))
            result_bounds.setdefault(name, bounds)
    if np.isfinite(mean_bounds).all():
        for name in ("baseline", "plateau"):
            result_bounds[name] = tuple(np.clip(bound, *mean_bounds) for bound in result_bounds.get(name, mean_bounds))
    return result_bounds


def _fill_missing_bounds(bounds: ParameterBounds) -> tuple[float, float]:
    low, high = bounds
    return -np.inf if low is None else low, np.inf if high is None else high
