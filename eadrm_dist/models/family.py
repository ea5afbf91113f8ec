"""The interface of a family of curves, its base classes, and models: families with some parameters pinned."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.models.parameters import BOTTOM, LOCATION, SLOPE, TOP, Coefficient, DataExtent, Gene, Parameter
from eadrm_dist.settings import Settings
from eadrm_dist.simd.lanewise import StaticArgument

type Values = Sequence[Any]  # NumPy arrays, or SIMD lanes while a kernel compiles
type Parameters = Mapping[str, FloatArray]  # in the user's units

# Finite, so that no NaN arises, but low enough that every formula reaches its limit exactly.
LOG_OF_ZERO = -1e7
MAX_GUESS_COUNT = 12
MAX_LOCATION_SENSITIVITY = 4.0
GAUSS_LEGENDRE_RULE = np.polynomial.legendre.leggauss(32)  # nodes and weights
OFFSET_COEFFICIENT_NAME = "(offset)"  # pinned at 1; multiplies the part of a formula that has no other coefficient
LOG_DOSE_SEARCH_RADIUS = 200.0  # the distance from a curve's log location within which roots are sought
BISECTION_ITERATIONS = 30  # fixed, so that a curve's result does not depend on the others in its batch


class Family(StaticArgument):
    """Curves of the form Σ coefficient · term(dose; genes).

    The methods that take `Values` are also traced into the kernels, so they may use only the ufuncs of `simd.lanes`.
    """

    coefficients: tuple[Coefficient, ...]
    genes: tuple[Gene, ...]
    covariate_count = 1  # the length of the result of `compute_covariates`
    term_count: int  # the length of the result of `compute_terms`
    directions: tuple[int, ...] = (1,)  # the signs that a directed gene can have
    monotone = True
    returns_to_baseline = False  # the plateau equals the baseline, so ECx is relative to the peak
    reports_potency = False  # if selected, its own EC50 is reported instead of that of the best sigmoid
    log_dose_search_radius = LOG_DOSE_SEARCH_RADIUS
    shiftable = False  # adding a constant to the levels adds it to the mean
    mirrored = False  # reversing the direction is equivalent to swapping top and bottom
    symmetric = False  # the EC50 equals the location, which makes its profile faster
    ordered = False  # top ≥ bottom is part of the definition
    rugged = False  # the optima are so narrow that an individual's RSS before refinement is uninformative
    # The parameter bounds within which the curve has a plateau.
    plateau_constraints: Mapping[str, tuple[float | None, float | None]] = frozendict()

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The coefficients, then the genes."""
        return self.coefficients + self.genes

    @property
    def can_be_averaged(self) -> bool:
        """Whether the posterior's sigmoids can represent these curves. If not, the best fit is reported."""
        return self.monotone

    def compute_covariates(self, dose: FloatArray, dose_unit: Any, settings: Settings) -> list[FloatArray]:
        """Compute the parameter-independent functions of `dose` that the formula needs, in units of `dose_unit`."""
        raise NotImplementedError

    def compute_shape(self, genes: Values, direction: Any) -> Values:
        """Compute the shape: the dose-independent functions of the warped `genes` that `compute_terms` needs."""
        raise NotImplementedError

    def compute_terms(self, covariates: Values, shape: Values) -> Values:
        """Compute the term that each coefficient multiplies, then any intermediates for `compute_gradient`."""
        raise NotImplementedError

    def compute_gradient(self, covariates: Values, shape: Values, terms: Values, coefficients: Values) -> Values:
        """Compute the derivative of the mean with respect to each warped gene."""
        raise NotImplementedError

    def get_level_sources(self, direction: int) -> Mapping[str, str | float]:
        """Map `baseline` and `plateau` to the name of the coefficient, or the constant, that each one equals."""
        raise NotImplementedError

    def compute_levels(self, parameters: Parameters) -> tuple[FloatArray, FloatArray]:
        """Compute the baseline and the plateau: the limits of the mean at zero and at infinite dose."""
        raise NotImplementedError

    def compute_effective_dose(self, fraction: Any, parameters: Parameters, settings: Settings) -> FloatArray:
        """Compute the dose at which the response has moved `fraction` of the distance from baseline to plateau."""
        raise NotImplementedError

    def get_flat_parameters(self, extent: DataExtent) -> Mapping[str, Any]:
        """Return parameters that exactly fit curves with constant responses, whichever level is pinned."""
        levels = {coefficient.name: extent.min_response * coefficient.is_level for coefficient in self.coefficients}
        return levels | {gene.name: gene.domain(extent)[1] for gene in self.genes[:2]}

    def locate_transition(self, parameters: Parameters, max_log_dose: FloatArray) -> tuple[FloatArray, Any]:
        """Return the log dose near which the curve changes fastest, and the inverse width of that transition."""
        return np.log(parameters["location"]), np.abs(parameters["slope"])

    def locate_second_transition(self, parameters: Parameters, settings: Settings) -> tuple[Any, Any] | None:
        """Like `locate_transition`, for a second phase with a separate location. Return None if there is none."""
        return None

    def canonicalise_parameters(self, parameters: Parameters, constrained: Collection[str]) -> Parameters:
        """Return replacements for `parameters` where several sets give one curve, except for `constrained` names."""
        return {}

    def compute_average_response(
        self, parameters: Parameters, start: FloatArray, stop: FloatArray
    ) -> FloatArray | None:
        """Compute the mean response from log dose `start` to `stop`, or return None to use the generic quadrature."""
        return None

    def find_extremum_log_dose(self, parameters: Parameters, settings: Settings) -> FloatArray:
        """Find the log dose of the peak or trough, or NaN. It is called only if the family is not monotone."""
        raise NotImplementedError

    def compute_start_locations(self, positive_dose: FloatArray) -> FloatArray:
        """Compute the landmarks: values of the first gene near which local optima lie. The maximum dose is 1."""
        raise NotImplementedError

    def guesses(self, landmarks: FloatArray) -> FloatArray | None:
        """Return extra starting genes, as (guess, gene, curve), near optima that the search is unlikely to find."""
        return None

    def estimate_midpoint_offset(self, relative_positions: FloatArray) -> Any:
        """Estimate slope · ln(EC50 / location), with the genes after the slope at these fractions of their bounds."""
        return 0.0

    def compute_gene_sensitivities(self, shape: Values) -> Values:
        """Estimate how much a unit step in each gene changes the curve. This scales mutations and damping."""
        return [1.0] * len(self.genes)

    def apply_step(self, genes: Values, step: Values) -> Values:
        """Add `step` to `genes`. A family may curve the step to follow the valleys of its objective."""
        return [gene + change for gene, change in zip(genes, step, strict=True)]


class Sigmoid(Family):
    """top · g(z) + bottom · (1 − g(z)), where z = slope · ln(dose / location) and g falls from 1 to 0.

    In the `decline` methods, `extra_genes` are the unwarped genes after the slope.
    """

    coefficients: tuple[Coefficient, ...] = (TOP, BOTTOM)
    genes: tuple[Gene, ...] = (LOCATION, SLOPE)
    directions: tuple[int, ...] = (1, -1)
    shiftable = True
    reports_potency = True

    def decline(self, z: Any, *extra_genes: Any) -> Values:
        """Compute g(z) and 1 − g(z), then any intermediates for `decline_gradient`."""
        raise NotImplementedError

    def decline_gradient(self, z: Any, terms: Values, *extra_genes: Any) -> Values:
        """Compute the derivatives of g with respect to `z` and the log of each extra gene, from `decline`'s `terms`."""
        raise NotImplementedError

    def decline_inverse(self, g: Any, *extra_genes: Any) -> Any:
        """Compute the z at which the decline equals `g`."""
        raise NotImplementedError

    def decline_integral(self, z: FloatArray, *extra_genes: Any) -> FloatArray | None:
        """Compute an antiderivative of g, or return None if it has no closed form."""
        return None

    def compute_covariates(self, dose: FloatArray, dose_unit: Any, settings: Settings) -> list[FloatArray]:
        with np.errstate(divide="ignore"):
            return [np.maximum(np.log(dose / dose_unit), LOG_OF_ZERO)]

    def compute_shape(self, genes: Values, direction: Any) -> Values:
        log_location, log_slope, *log_extra_genes = genes
        return log_location, direction * np.exp(log_slope), *map(np.exp, log_extra_genes)

    def compute_terms(self, covariates: Values, shape: Values) -> Values:
        log_location, slope, *extra_genes = shape
        return self.decline(slope * (covariates[0] - log_location), *extra_genes)

    def compute_gradient(self, covariates: Values, shape: Values, terms: Values, coefficients: Values) -> Values:
        log_location, slope, *extra_genes = shape
        z = slope * (covariates[0] - log_location)
        height = coefficients[0] - coefficients[1]
        z_derivative, *extra_derivatives = (height * value for value in self.decline_gradient(z, terms, *extra_genes))
        return -slope * z_derivative, z * z_derivative, *extra_derivatives

    def get_level_sources(self, direction: int) -> Mapping[str, str | float]:
        return dict(zip(("baseline", "plateau"), ("top", "bottom")[::direction], strict=True))

    def compute_levels(self, parameters: Parameters) -> tuple[FloatArray, FloatArray]:
        top, bottom = parameters["top"], parameters["bottom"]
        starts_at_top = parameters["slope"] > 0
        return np.where(starts_at_top, top, bottom), np.where(starts_at_top, bottom, top)

    def compute_effective_dose(self, fraction: Any, parameters: Parameters, settings: Settings) -> FloatArray:
        location, slope, *extra_genes = (parameters[gene.name] for gene in self.genes)
        z = self.decline_inverse(np.where(slope > 0, 1 - fraction, fraction), *extra_genes)
        return location * np.exp(z / slope)

    def compute_average_response(
        self, parameters: Parameters, start: FloatArray, stop: FloatArray
    ) -> FloatArray | None:
        location, slope, *extra_genes = (parameters[gene.name] for gene in self.genes)
        start_integral, stop_integral = (
            self.decline_integral(slope * (log_dose - np.log(location)), *extra_genes) for log_dose in (start, stop)
        )
        if start_integral is None or stop_integral is None:
            return None
        top, bottom = parameters["top"], parameters["bottom"]
        return bottom + (top - bottom) * (stop_integral - start_integral) / (slope * (stop - start))

    def compute_start_locations(self, positive_dose: FloatArray) -> FloatArray:
        return np.log(positive_dose)

    def estimate_midpoint_offset(self, relative_positions: FloatArray) -> Any:
        return self.decline_inverse(0.5)

    def compute_gene_sensitivities(self, shape: Values) -> Values:
        return [np.minimum(np.abs(shape[1]), MAX_LOCATION_SENSITIVITY), *super().compute_gene_sensitivities(shape)[1:]]

    def apply_step(self, genes: Values, step: Values) -> Values:
        # A valley keeps z fixed at some dose, so it is straight in (slope, slope · ln location), not in the genes.
        log_slope_step = step[1]
        log_location_step = step[0] / (1 + log_slope_step * (1 / 2 + log_slope_step * (1 / 12)))
        return super().apply_step(genes, [log_location_step, *step[1:]])


class Biphasic(Sigmoid):
    """A logistic transition with a second phase, which can give the curve a peak or a trough."""

    monotone = False
    rugged = True

    def estimate_midpoint_offset(self, relative_positions: FloatArray) -> Any:
        return 0.0


@dataclass(frozen=True, eq=False)
class Model:
    """A family with the `pinned` parameters fixed."""

    name: str
    family: Family
    formula: str  # printed in the manual, and evaluated as an oracle by the tests
    description: str = ""
    pinned: Mapping[str, float] = field(default_factory=dict)
    nests: Model | None = None  # a special case of this model, which must never fit better

    @property
    def parameter_names(self) -> list[str]:
        """The names of the parameters that are reported as results, including the pinned ones."""
        names = dict.fromkeys([*(parameter.name for parameter in self.family.parameters), *self.pinned])
        return [name for name in names if name != OFFSET_COEFFICIENT_NAME]


def make_fixed_slope_guesses(slope: float, landmarks: FloatArray) -> FloatArray:
    """Return (guess, gene, curve) genes with this `slope`, located at up to `MAX_GUESS_COUNT` of the `landmarks`."""
    log_locations = landmarks[np.unique(np.linspace(0, len(landmarks) - 1, MAX_GUESS_COUNT).round().astype(int))]
    return np.stack([log_locations, np.full_like(log_locations, np.log(slope))], axis=1)


def find_decreasing_root(function: Callable[[FloatArray], FloatArray], lower: Any, upper: Any) -> FloatArray:
    """Find a root by bisection, on arrays or lanes. It is NaN unless `function(lower) > 0 >= function(upper)`."""
    is_bracketed = (function(lower) > 0) & (function(upper) <= 0)
    width = upper - lower
    for _ in range(BISECTION_ITERATIONS):
        width = width / 2
        lower = np.where(function(lower + width) > 0, lower + width, lower)
    # The function is almost linear in the final bracket, so one secant step doubles the number of correct digits.
    lower_value = function(lower)
    upper_value = function(lower + width)
    fraction = np.where(lower_value > upper_value, lower_value / (lower_value - upper_value), 0.5)
    return np.where(is_bracketed, lower + width * np.clip(fraction, 0, 1), np.nan)
