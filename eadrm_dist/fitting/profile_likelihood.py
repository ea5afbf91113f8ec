"""Profile likelihood limits of a dose: where the best curve through the target response reaches the RSS threshold."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.fitting.batch import CurveBatch
from eadrm_dist.fitting.candidates import CandidateModel
from eadrm_dist.fitting.memetic import search_optimum
from eadrm_dist.fitting.response_targets import ResponseTarget
from eadrm_dist.fitting.scaling import ModelFit, ScaledProblem
from eadrm_dist.kernels.objective import COVARIATES, WEIGHT, OptimisationProblem, Population
from eadrm_dist.kernels.profile_penalty import get_penalised_family
from eadrm_dist.kernels.refinement import refine_population
from eadrm_dist.models.family import Sigmoid
from eadrm_dist.models.formula import FormulaFamily
from eadrm_dist.models.parameters import LOCATION
from eadrm_dist.settings import Settings

# Relative to the total weight of the points. A greater weight would be more exact, but gives a narrower valley.
PENALTY_WEIGHT = 100.0
# Positions within the slope's bounds for additional starts, since a noisy curve has shallow and steep optima.
RESTART_RELATIVE_SLOPES = (0.35, 0.85)
PROFILE_REFINEMENT = (np.float64, 60, 1e-4)  # precision, maximum steps, tolerance

# The "statistic" is the square root of the fraction of the RSS margin that a profile point uses. It is 1 at the limit.
MAX_WARM_START_STATISTIC = 2.0
MAX_SECANT_ITERATIONS = 24
SECANT_INITIAL_STEP = 3.0  # in log dose, per unit of the square root of the scaled RSS margin
SECANT_MAX_GROWTH_FACTOR = 4.0
# Outside this range, the profile of a steep curve is flat and then nearly vertical, and secants converge slowly.
SECANT_MIN_STATISTIC, SECANT_MAX_STATISTIC = 0.2, 5.0
SECANT_RELATIVE_TOLERANCE = 0.01  # of the distance from the estimate, before a final interpolation
SECANT_STATISTIC_TOLERANCE = 0.05


class ProfileLikelihood:
    """The minimum RSS of a single-branch candidate, constrained to cross `target` at a given dose.

    The constraint either fixes the location, or is a heavily weighted penalty row in the design. Doses are logarithms,
    in units of each curve's maximum dose.
    """

    def __init__(self, scaled: ScaledProblem, target: ResponseTarget, fit: ModelFit) -> None:
        self.scaled = scaled
        self.target = target
        self.family = scaled.family
        (self.branch,) = scaled.candidate.branches
        self.location_index = len(self.family.coefficients)
        self.problem = scaled.problem.expand_shared_columns()
        # A symmetric curve's EC50 is its location. A curve that returns to its baseline has no plateau for the penalty
        # to refer to, and its ECx is proportional to its location.
        self.fixes_location = (target.is_ec50 and self.family.symmetric) or (
            target.plateau > 0 and self.family.returns_to_baseline
        )
        if not self.fixes_location and isinstance(self.family, FormulaFamily):
            self.problem = self._add_penalty_row(*self._compute_formula_penalty(self.family, fit))
        elif not self.fixes_location:
            self.problem = self._add_penalty_row(*self._compute_level_penalty())

    def minimise_rss(
        self, curves: IntArray, log_dose: FloatArray, warm_values: FloatArray, warm_log_dose: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the minimum RSS of `curves` that cross the target at `log_dose`, and the parameters that give it.

        The search starts from `warm_values`, the parameters of a good fit that crosses the target at `warm_log_dose`.
        """
        starts = self._build_starts(curves, log_dose, warm_values, warm_log_dose)
        if self.fixes_location:
            is_feasible = self._fix_location(curves, starts[:, 0, self.location_index])
            family = self.family
        else:
            self._set_penalty_dose(curves, log_dose)
            is_feasible = np.ones(len(curves), bool)
            family = get_penalised_family(self.family)
        curve_count, start_count = starts.shape[:2]
        rss = np.empty((curve_count, start_count))
        # The population holds views, so refining it updates `starts` and `rss`.
        population = Population(
            curves.repeat(start_count), np.zeros(rss.size, int), starts.reshape(rss.size, -1), rss.reshape(-1)
        )
        refine_population(family, self.problem, population, *PROFILE_REFINEMENT, self.scaled.batch.loss)
        best_index = np.arange(curve_count), rss.argmin(axis=1)
        return np.where(is_feasible, rss[best_index], np.inf), starts[best_index]

    def _add_penalty_row(self, covariates: list[Any], response: Any) -> OptimisationProblem:
        """Return the problem with an extra row that has `response` and the extra `covariates`, zero elsewhere."""
        first_field = COVARIATES + self.family.covariate_count
        design = np.insert(self.problem.design, [first_field] * len(covariates), 0.0, axis=1)
        design = np.concatenate([design, np.zeros_like(design[:1])])
        for field, values in [(WEIGHT, PENALTY_WEIGHT), *enumerate(covariates, first_field)]:
            design[-1, field] = values
        scaled_response = (response - self.scaled.response_origin) / self.scaled.response_unit
        return self.problem._replace(response=np.vstack([self.problem.response, scaled_response]), design=design)

    def _compute_level_penalty(self) -> tuple[list[Any], Any]:
        """Return the target's weight on each coefficient, and its constant term, for a built-in family."""
        level_sources = self.family.get_level_sources(self.branch.direction)
        weights: dict[str, Any] = {coefficient.name: 0.0 for coefficient in self.family.coefficients}
        constant = self.target.offset
        for level, weight in (("baseline", self.target.baseline), ("plateau", self.target.plateau)):
            source = level_sources[level]
            if isinstance(source, str):
                weights[source] = weights[source] + weight
            constant = constant + weight * (self.scaled.response_origin if isinstance(source, str) else source)
        return list(weights.values()), constant

    def _compute_formula_penalty(self, family: FormulaFamily, fit: ModelFit) -> tuple[list[Any], Any]:
        """Return the target's weight and the covariates at both endpoints of a formula, and its constant term.

        A peak stays at its dose in `fit`, which is nearly exact because the curve is flat there.
        """
        doses = family.compute_endpoint_doses(fit.parameters, self.scaled.batch.extent)
        at_baseline, at_plateau = (family.compute_covariates(dose, 1.0, self.scaled.settings) for dose in doses)
        return [self.target.baseline, *at_baseline, self.target.plateau, *at_plateau], self.target.offset

    def _set_penalty_dose(self, curves: IntArray, log_dose: FloatArray) -> None:
        dose_unit = self.scaled.get_dose_unit(curves)
        covariates = self.family.compute_covariates(np.exp(log_dose) * dose_unit, dose_unit, self.scaled.settings)
        for field, values in enumerate(covariates, COVARIATES):
            self.problem.design[-1, field, curves] = values

    def _fix_location(self, curves: IntArray, log_location: FloatArray) -> BoolArray:
        """Fix the location of `curves` at `log_location`, and return whether that is within the user's bounds."""
        self.problem.gene_bounds[0][:, 0, curves] = log_location
        low, high = self.branch.bounds.get("location", (None, None))
        location = np.exp(log_location) * self.scaled.get_dose_unit(curves)
        return (location >= (low or 0.0)) & (location <= (high or np.inf))

    def _build_starts(
        self, curves: IntArray, log_dose: FloatArray, warm_values: FloatArray, warm_log_dose: FloatArray
    ) -> FloatArray:
        """Return (curve, start, parameter): `warm_values` shifted to `log_dose`, with their slope and with others."""
        if not isinstance(self.family, Sigmoid):
            return warm_values[:, None].copy()
        slope_index = self.location_index + 1
        low, high = self.problem.gene_bounds[0][:, 1, curves]
        warm_log_slope = warm_values[:, slope_index]
        log_slopes = [warm_log_slope, *(low + position * (high - low) for position in RESTART_RELATIVE_SLOPES)]
        # A target that ignores the plateau can also be met by changing only the height, so one start stays unshifted.
        starts = warm_values[:, None].repeat(len(log_slopes) + (not self.target.plateau), axis=1)
        warm_offset = warm_values[:, self.location_index] - warm_log_dose
        for start_index, log_slope in enumerate(log_slopes):
            offset = warm_offset if self.fixes_location else warm_offset * np.exp(warm_log_slope - log_slope)
            starts[:, start_index, self.location_index] = log_dose + offset
            starts[:, start_index, slope_index] = log_slope
        return starts


def compute_profile_limits(
    batch: CurveBatch,
    candidate: CandidateModel,
    _: ModelFit,
    settings: Settings,
    target: ResponseTarget,
    margin: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return the minimum and maximum dose of `target` whose RSS is within `margin` of the best, over all branches."""
    problems = [ScaledProblem(batch, replace(candidate, branches=(branch,)), settings) for branch in candidate.branches]
    optima = [search_optimum(scaled) for scaled in problems]
    fits = [scaled.decode_population(best) for scaled, best in zip(problems, optima, strict=True)]
    max_rss = batch.compute_rss_threshold(np.stack([fit.rss for fit in fits]).min(axis=0), margin)

    low = np.full(batch.curve_count, np.inf)
    high = np.zeros(batch.curve_count)
    for scaled, best, fit in zip(problems, optima, fits, strict=True):
        rows = np.flatnonzero(fit.rss < max_rss)
        estimate = target.take(rows).find_dose(fit.to_curves(scaled.family, rows, settings))
        rss_margin = ((max_rss - fit.rss) / (scaled.response_unit**2 * batch.total_weight))[rows]
        profile = ProfileLikelihood(scaled, target, fit)
        low[rows] = np.minimum(low[rows], _find_limit(profile, best.take_rows(rows), estimate, rss_margin, -1))
        high[rows] = np.maximum(high[rows], _find_limit(profile, best.take_rows(rows), estimate, rss_margin, 1))
    return low, high


def replace_unbounded_doses(
    dose: FloatArray, scaled: ScaledProblem, curves: IntArray, values: FloatArray
) -> FloatArray:
    """Replace a `dose` outside the tested range by zero or infinity, if only a default bound keeps it finite.

    That is the case where a free coefficient or the first gene, in the scaled parameters `values`, is on such a bound.
    """
    is_at_bound: BoolArray = np.zeros(len(curves), bool)
    for index, parameter in enumerate(scaled.family.parameters[: len(scaled.family.coefficients) + 1]):
        if not all(branch.is_fixed(parameter.name) for branch in scaled.candidate.branches):
            for bound in scaled.default_bounds[parameter.name]:
                is_at_bound |= values[:, index] == np.broadcast_to(bound, scaled.batch.curve_count)[curves]
    is_above = dose > scaled.batch.extent.max_dose[curves]
    is_below = dose < scaled.batch.extent.min_dose[curves]
    return np.where(is_at_bound & is_above, np.inf, np.where(is_at_bound & is_below, 0.0, dose))


class _SecantState(NamedTuple):
    """The state of a bracketed secant search. Distances are from the estimate, in log dose."""

    rows: IntArray
    trial_distance: FloatArray
    max_accepted: FloatArray
    min_rejected: FloatArray
    previous_distance: FloatArray
    previous_statistic: FloatArray


def _find_limit(
    profile: ProfileLikelihood, best: Population, estimate: FloatArray, rss_margin: FloatArray, sign: int
) -> FloatArray:
    """Return the dose below (`sign` −1) or above (1) `estimate` at which the profile has risen by `rss_margin`.

    The statistic is nearly linear in the distance, so the secant method needs few iterations.
    """
    scaled = profile.scaled
    curve_count = len(estimate)
    dose_unit = scaled.get_dose_unit(best.curve)
    log_domain = [np.log(bound[best.curve] / dose_unit) for bound in LOCATION.domain(scaled.batch.extent)]
    log_estimate = np.clip(np.log(estimate / dose_unit), *log_domain)
    max_distance = sign * (log_domain[sign > 0] - log_estimate)
    distance = np.full(curve_count, np.inf)
    warm_values = best.values.copy()
    warm_log_dose = log_estimate.copy()

    zeros = np.zeros(curve_count)
    initial_distance = np.minimum(SECANT_INITIAL_STEP * np.sqrt(rss_margin), max_distance)
    state = _SecantState(np.arange(curve_count), initial_distance, zeros, zeros + np.inf, zeros, zeros)
    is_active = max_distance > 0
    for _ in range(MAX_SECANT_ITERATIONS):
        if not is_active.any():
            break
        state = _SecantState(*(field[is_active] for field in state))
        rows = state.rows
        log_dose = log_estimate[rows] + sign * state.trial_distance
        rss, values = profile.minimise_rss(best.curve[rows], log_dose, warm_values[rows], warm_log_dose[rows])
        statistic = np.sqrt(np.maximum(rss - best.rss[rows], 0.0) / rss_margin[rows])
        is_close = statistic < MAX_WARM_START_STATISTIC
        warm_values[rows[is_close]] = values[is_close]
        warm_log_dose[rows[is_close]] = log_dose[is_close]
        state, is_converged = _take_secant_step(state, statistic, max_distance[rows])
        distance[rows] = np.where(is_converged, state.trial_distance, state.min_rejected)
        is_active = ~is_converged & (state.max_accepted < max_distance[rows])
    limit = dose_unit * np.exp(log_estimate + sign * distance)
    return replace_unbounded_doses(limit, scaled, best.curve, warm_values)


def _take_secant_step(
    state: _SecantState, statistic: FloatArray, max_distance: FloatArray
) -> tuple[_SecantState, BoolArray]:
    """Given the `statistic` at the trial distance, return the next state and whether its trial is the limit."""
    distance = state.trial_distance
    is_accepted = statistic <= 1
    max_accepted = np.where(is_accepted, distance, state.max_accepted)
    min_rejected = np.where(is_accepted, state.min_rejected, distance)
    secant = distance + (1 - statistic) * (distance - state.previous_distance) / (statistic - state.previous_statistic)
    expanded_distance = SECANT_MAX_GROWTH_FACTOR * distance
    is_secant_valid = (
        (secant >= max_accepted)
        & (secant <= np.minimum(min_rejected, expanded_distance))
        & (statistic > SECANT_MIN_STATISTIC)
        & (statistic < SECANT_MAX_STATISTIC)
    )
    fallback = np.where(min_rejected < np.inf, (max_accepted + min_rejected) / 2, expanded_distance)
    trial_distance = np.minimum(np.where(is_secant_valid, secant, fallback), max_distance)
    is_secant_converged = (
        is_secant_valid
        & (np.abs(secant - distance) < SECANT_RELATIVE_TOLERANCE * distance)
        & (np.abs(statistic - 1) < SECANT_STATISTIC_TOLERANCE)
    )
    is_bracket_narrow = min_rejected - max_accepted < SECANT_RELATIVE_TOLERANCE / 4 * distance
    is_converged = (is_secant_converged | is_bracket_narrow) & (max_accepted < max_distance)
    return _SecantState(state.rows, trial_distance, max_accepted, min_rejected, distance, statistic), is_converged
