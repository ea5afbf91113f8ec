"""The family of a custom formula. It computes numerically what the built-in families have in closed form."""

from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.errors import InputError
from eadrm_dist.models.expressions import ZERO, Expression, make_variable
from eadrm_dist.models.family import (
    GAUSS_LEGENDRE_RULE,
    OFFSET_COEFFICIENT_NAME,
    Family,
    Model,
    Parameters,
    Values,
    find_decreasing_root,
)
from eadrm_dist.models.parameters import Coefficient, DataExtent, DomainFunction, Gene
from eadrm_dist.settings import CustomModel, Settings
from eadrm_dist.simd.lanes import exp_full_range
from eadrm_dist.simd.lanewise import ElementwiseKernel

DOSE_VARIABLE = make_variable("(dose)", is_nonnegative=True)
LOG_DOSE_VARIABLE = make_variable("(log dose)")
# For bounds that include zero, the search scale is linear within this fraction of their maximum magnitude.
LINEAR_SCALE_FRACTION = 1e-3

# Doses at which a formula has reached its limit, if it has one. The highest are tried first, but may overflow.
ASYMPTOTE_PROBE_DOSES = 10.0 ** np.array([300, 200, 100, 60, 40, 27, 18, 12, 9, 6, 4, 3, 2, 1])
ASYMPTOTE_DOSE_FACTOR = 1e10  # a dose this factor outside the tested range represents the limit
ASYMPTOTE_RELATIVE_TOLERANCE = 1e-6  # within which the responses at two probe doses must agree
MIN_RELATIVE_CHANGE = 1e-9  # a smaller change in the response may be rounding error
EXTREMUM_SCAN_LOG_DOSES = np.linspace(-32, 20, 521)[:, None]
EXTREMUM_SCAN_BATCH_SIZE = 64  # curves per scan, which keeps the arrays in the CPU cache
FINITE_DIFFERENCE_STEP = 1e-4  # in log dose


class _Decomposition(NamedTuple):
    """A formula as Σ coefficient · term."""

    terms: list[Expression]  # one per coefficient
    derivatives: list[list[Expression]]  # (gene, term)
    covariates: list[Expression]  # the maximal subexpressions that depend only on the dose


class FormulaFamily(Family):
    """The family of a custom model. Its parameters come from the model's record; only evaluation needs the formula."""

    log_dose_search_radius = 40.0  # below the default, because a power of the dose would overflow
    reports_potency = True
    can_be_averaged = False

    def __init__(self, model: CustomModel) -> None:
        record = model.record
        description = f"parameter of {model}"
        self.model = model
        self.monotone = record["monotone"]
        self.bounds = {**record["bounds"], OFFSET_COEFFICIENT_NAME: (1.0, 1.0)}
        self.coefficients = tuple(
            Coefficient(name, description, _make_constant_domain(*self.bounds[name]), is_level=False)
            for name in record["linear"]
        )
        gene_bounds = {name: bounds for name, bounds in record["bounds"].items() if name not in record["linear"]}
        self.genes = tuple(_make_gene(name, description, *bounds) for name, bounds in gene_bounds.items())
        self.term_count = len(self.coefficients)
        self._variable_keys = {name: make_variable(name).key for name in record["bounds"]}
        # The name must identify everything that the compiled code depends on.
        scales = {
            name: _compute_linear_width(lower, upper) or lower > 0 for name, (lower, upper) in gene_bounds.items()
        }
        self.name = f"formula {record['digest']} {record['linear']} {scales}"

    def get_expression(self) -> Expression:
        """Return the formula, or raise `InputError` if this process has not defined the model."""
        if not isinstance(self.model.formula, Expression):
            raise InputError(
                f"The formula of the custom model {str(self.model)!r} is not defined, and results never store code. "
                "Repeat the custom_model call that the fit used; on the command line, "
                f"add --models FILE.py:{self.model}."
            )
        return self.model.formula

    @cached_property
    def _decomposition(self) -> _Decomposition:
        formula = self.get_expression()
        names = [coefficient.name for coefficient in self.coefficients]
        terms = [
            formula.substitute_variables(dict.fromkeys(names, ZERO))
            if name == OFFSET_COEFFICIENT_NAME
            else formula.differentiate(name)
            for name in names
        ]
        derivatives = [[term.differentiate(gene.name) for term in terms] for gene in self.genes]
        expressions = [*terms, *(derivative for row in derivatives for derivative in row)]
        covariates = {
            covariate.key: covariate
            for expression in expressions
            for covariate in expression.find_subexpressions(_is_covariate)
        }
        return _Decomposition(terms, derivatives, list(covariates.values()) or [DOSE_VARIABLE])

    @property
    def covariate_count(self) -> int:  # type: ignore[override]
        return len(self._decomposition.covariates)

    @np.errstate(all="ignore")
    def compute_covariates(self, dose: FloatArray, dose_unit: Any, settings: Settings) -> list[FloatArray]:
        memo = {DOSE_VARIABLE.key: np.asarray(dose, float)}
        return [covariate.evaluate(memo) for covariate in self._decomposition.covariates]

    def compute_shape(self, genes: Values, direction: Any) -> Values:
        return [gene.unwarp(value) for gene, value in zip(self.genes, genes, strict=True)]

    def compute_terms(self, covariates: Values, shape: Values) -> Values:
        memo = self._bind_inputs(covariates, shape)
        return [_broadcast_to_doses(term.evaluate(memo, shape[0]), covariates[0]) for term in self._decomposition.terms]

    def compute_gradient(self, covariates: Values, shape: Values, terms: Values, coefficients: Values) -> Values:
        memo = self._bind_inputs(covariates, shape)
        memo |= {term.key: value for term, value in zip(self._decomposition.terms, terms, strict=True)}
        gradient = []
        for gene, value, term_derivatives in zip(self.genes, shape, self._decomposition.derivatives, strict=True):
            # At a dose where a curve has reached its limit, a derivative may evaluate to zero times infinity.
            mean_derivative = sum(
                coefficient * _replace_non_finite(derivative.evaluate(memo, value))
                for coefficient, derivative in zip(coefficients, term_derivatives, strict=True)
                if not derivative.equals_constant(0)
            )
            width = _compute_linear_width(*self.bounds[gene.name])
            unwarp_derivative = np.sqrt(value * value + width * width) if width else np.abs(value)
            gradient.append(mean_derivative * unwarp_derivative)
        return gradient

    def get_level_sources(self, direction: int) -> Mapping[str, str | float]:
        return {}

    @np.errstate(all="ignore")
    def evaluate_formula(self, dose: Any, parameters: Parameters) -> FloatArray:
        """Evaluate the formula at `dose` as it was written, without decomposing it into terms."""
        memo = {key: parameters[name] for name, key in self._variable_keys.items()}
        memo[DOSE_VARIABLE.key] = np.asarray(dose, float)
        return self.get_expression().evaluate(memo)

    @np.errstate(all="ignore")
    def compute_levels(self, parameters: Parameters) -> tuple[FloatArray, FloatArray]:
        baseline = self._find_limit(1 / ASYMPTOTE_PROBE_DOSES, parameters, self.evaluate_formula(0.0, parameters))
        return baseline, self._find_limit(ASYMPTOTE_PROBE_DOSES, parameters, np.nan)

    def compute_effect_range(self, parameters: Parameters) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the baseline, the full-effect response, and the log dose of the full effect.

        The full effect is the plateau, or the peak if that is farther from the baseline.
        """
        baseline, plateau = self.compute_levels(parameters)
        if self.monotone:
            return baseline, plateau, np.full_like(plateau, self.log_dose_search_radius)
        log_peak_dose = self.find_extremum_log_dose(parameters, Settings())
        peak = self.evaluate_formula(np.exp(log_peak_dose), parameters)
        uses_peak = np.abs(peak - baseline) > np.abs(plateau - baseline)
        full_effect_log_dose = np.where(uses_peak, log_peak_dose, self.log_dose_search_radius)
        return baseline, np.where(uses_peak, peak, plateau), full_effect_log_dose

    def compute_endpoint_doses(self, parameters: Parameters, extent: DataExtent) -> tuple[FloatArray, FloatArray]:
        """Return doses at which the formula is defined, and approximates the baseline and the full effect."""
        start = np.where(np.isnan(self.evaluate_formula(0.0, parameters)), extent.min_dose / ASYMPTOTE_DOSE_FACTOR, 0.0)
        stop = np.inf if self.monotone else np.exp(self.compute_effect_range(parameters)[2])
        return start, np.minimum(stop, ASYMPTOTE_DOSE_FACTOR * extent.max_dose)

    @np.errstate(all="ignore")
    def compute_effective_dose(self, fraction: Any, parameters: Parameters, settings: Settings) -> FloatArray:
        baseline, full_effect, stop = self.compute_effect_range(parameters)
        target = baseline + fraction * (full_effect - baseline)
        sign = np.sign(full_effect - baseline)
        dose = self._run_compiled(_find_crossing_dose, parameters, target, sign, -self.log_dose_search_radius, stop)
        dose = np.where(np.isnan(dose + full_effect), np.inf, dose)
        return np.where(np.isnan(baseline) | (full_effect == baseline), np.nan, dose)

    @np.errstate(all="ignore")
    def find_extremum_log_dose(self, parameters: Parameters, settings: Settings) -> FloatArray:
        """Find the log dose of the first extremum, by a grid scan and then bisection."""
        curve_count = len(parameters[self.genes[0].name])
        grid_log_dose, initial_sign = np.full((2, curve_count), np.nan)
        for start in range(0, curve_count, EXTREMUM_SCAN_BATCH_SIZE):
            rows = slice(start, start + EXTREMUM_SCAN_BATCH_SIZE)
            batch_parameters = {name: values[rows] for name, values in parameters.items()}
            response = self.evaluate_formula(np.exp(EXTREMUM_SCAN_LOG_DOSES), batch_parameters)
            grid_log_dose[rows], initial_sign[rows] = _find_first_reversal(response)
        grid_step = EXTREMUM_SCAN_LOG_DOSES[1] - EXTREMUM_SCAN_LOG_DOSES[0]
        offsets = np.array([[FINITE_DIFFERENCE_STEP], [-FINITE_DIFFERENCE_STEP]])

        def compute_signed_difference(log_dose: FloatArray) -> FloatArray:
            return initial_sign * np.subtract(*self.evaluate_formula(np.exp(log_dose + offsets), parameters))

        root = find_decreasing_root(compute_signed_difference, grid_log_dose - grid_step, grid_log_dose + grid_step)
        return np.where(np.isnan(root), grid_log_dose, root)  # on a flat extremum, the grid point is as good as any

    def compute_average_response(self, parameters: Parameters, start: FloatArray, stop: FloatArray) -> FloatArray:
        log_ec50 = np.log(self.compute_effective_dose(0.5, parameters, Settings()))
        return self._run_compiled(_compute_average, parameters, start, stop, np.fmax(np.fmin(log_ec50, stop), start))

    def _run_compiled(self, function: Callable[..., Any], parameters: Parameters, *arguments: Any) -> FloatArray:
        """Run `function(predict, *arguments)` as an elementwise kernel, where `predict` maps log dose to the mean."""

        def evaluate_on_lanes(*inputs: Any) -> Any:
            dose: Any = np.exp(LOG_DOSE_VARIABLE)
            formula = self.get_expression().substitute_variables({DOSE_VARIABLE.value: dose})
            memo = dict(zip(self._variable_keys.values(), inputs, strict=False))

            def predict(log_dose: Any) -> Any:
                return formula.evaluate(memo | {LOG_DOSE_VARIABLE.key: log_dose}, log_dose)

            return function(predict, *inputs[len(memo) :])

        inputs = [*(parameters[name] for name in self._variable_keys), *arguments]
        name = f"{function.__name__} {self.get_expression().key} {list(self._variable_keys)}"
        return ElementwiseKernel(name, evaluate_on_lanes, len(inputs))(*inputs)

    def _bind_inputs(self, covariates: Values, shape: Values) -> dict[str, Any]:
        """Return a memo for `Expression.evaluate` that holds the values of the covariates and the genes."""
        expressions = [*self._decomposition.covariates, *(make_variable(gene.name) for gene in self.genes)]
        return {expression.key: value for expression, value in zip(expressions, [*covariates, *shape], strict=True)}

    def _find_limit(self, probe_doses: FloatArray, parameters: Parameters, exact_limit: Any) -> FloatArray:
        """Fill NaN in `exact_limit` with the first defined response at `probe_doses`, if the next one agrees."""
        limit = np.array(np.broadcast_to(exact_limit, np.shape(parameters[self.genes[0].name])))
        is_pending = np.isnan(limit)
        scale = np.abs(self.evaluate_formula(1.0, parameters)) if is_pending.any() else 0.0
        previous_response = np.full_like(limit, np.nan)
        for dose in probe_doses:
            if not is_pending.any():
                break
            response = self.evaluate_formula(dose, parameters)
            tolerance = ASYMPTOTE_RELATIVE_TOLERANCE * (np.abs(response) + scale)
            limit = np.where(is_pending & (np.abs(previous_response - response) <= tolerance), previous_response, limit)
            is_pending = is_pending & np.isnan(previous_response)
            previous_response = response
        return np.where(np.isinf(limit), np.nan, limit)


@cache
def build_formula_model(custom_model: CustomModel) -> Model:
    """Build the `Model` that fits and evaluates `custom_model`."""
    pinned = {OFFSET_COEFFICIENT_NAME: 1.0} if OFFSET_COEFFICIENT_NAME in custom_model.record["linear"] else {}
    return Model(str(custom_model), FormulaFamily(custom_model), formula="", description="custom", pinned=pinned)


def _make_constant_domain(lower: float, upper: float) -> DomainFunction:
    return lambda _: (lower, upper)


def _compute_linear_width(lower: float, upper: float) -> float:
    """Compute the magnitude below which the search scale is linear. It is zero unless the bounds include zero."""
    return LINEAR_SCALE_FRACTION * max(-lower, upper) if lower <= 0 <= upper else 0.0


def _make_gene(name: str, description: str, lower: float, upper: float) -> Gene:
    """Create a gene that is searched on a log scale, or on an arcsinh scale if its bounds include zero."""
    domain = _make_constant_domain(lower, upper)
    if width := _compute_linear_width(lower, upper):
        return Gene(
            name, description, domain, warp=lambda x: np.arcsinh(x / width), unwarp=lambda x: width * np.sinh(x)
        )
    if upper < 0:
        return Gene(name, description, domain, warp=lambda x: -np.log(-x), unwarp=lambda x: -np.exp(-x))
    return Gene(name, description, domain)


def _find_crossing_dose(predict: Callable[[Any], Any], target: Any, sign: Any, start: Any, stop: Any) -> Any:
    """Find the dose, between log doses `start` and `stop`, where the mean passes `target` in the direction `sign`.

    It is zero if the mean has already passed `target` at `start`.
    """

    def compute_shortfall(log_dose: Any) -> Any:
        shortfall = sign * (target - predict(log_dose))
        return np.where(shortfall == shortfall, shortfall, -log_dose)  # NaN occurs only far from the transition

    is_ahead = compute_shortfall(start) > 0
    return np.where(is_ahead, exp_full_range(find_decreasing_root(compute_shortfall, start, stop)), 0.0)


def _compute_average(predict: Callable[[Any], Any], start: Any, stop: Any, centre: Any) -> Any:
    """Average `predict` from `start` to `stop`, by Gauss-Legendre quadrature in t = arcsinh(2 (log dose − centre))."""
    t_start, t_stop = np.arcsinh(2 * (start - centre)), np.arcsinh(2 * (stop - centre))
    nodes = [(t_start + t_stop) * 0.5 + (t_stop - t_start) * (node / 2) for node in GAUSS_LEGENDRE_RULE[0]]
    weights = [np.cosh(t) * weight for t, weight in zip(nodes, GAUSS_LEGENDRE_RULE[1], strict=True)]
    integral = sum(weight * predict(centre + np.sinh(t) * 0.5) for t, weight in zip(nodes, weights, strict=True))
    return integral / sum(weights)


def _is_covariate(expression: Expression) -> bool:
    return expression.variable_names == DOSE_VARIABLE.variable_names and not expression.is_boolean


def _broadcast_to_doses(term: Any, covariate: Any) -> Any:
    """Give a dose-independent `term` the shape of an array `covariate`. Lanes need no broadcasting."""
    return term + np.zeros(covariate.shape) if isinstance(covariate, np.ndarray) else term


def _replace_non_finite(value: Any) -> Any:
    return np.where(np.abs(value) < np.inf, value, 0.0)


def _find_first_reversal(response: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the scanned log dose at which each curve first reverses direction, or NaN, and its initial direction."""
    change = np.diff(response, axis=0)
    signs = np.where(np.abs(change) > MIN_RELATIVE_CHANGE * np.abs(response[1:]), np.sign(change), 0.0)
    initial_sign = np.take_along_axis(signs, (signs != 0).argmax(axis=0)[None], axis=0)[0]
    is_reversed = (signs == -initial_sign) & (initial_sign != 0)
    log_dose = np.where(is_reversed.any(axis=0), EXTREMUM_SCAN_LOG_DOSES[is_reversed.argmax(axis=0), 0], np.nan)
    return log_dose, initial_sign
