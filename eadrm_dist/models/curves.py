"""Fitted curves as functions of the dose: predictions, effective doses, peaks and averages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from eadrm_dist.core.points import FloatArray, IntArray, sum_rows
from eadrm_dist.models import get_requested_models
from eadrm_dist.models.family import GAUSS_LEGENDRE_RULE, Family, Model, Parameters, Values, find_decreasing_root
from eadrm_dist.settings import Settings

_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = (array[:, None] for array in GAUSS_LEGENDRE_RULE)


@dataclass(frozen=True)
class Curves:
    """Curves of one family. Doses broadcast against the parameters, so the curve is their last axis."""

    family: Family
    parameters: Parameters
    settings: Settings

    @classmethod
    def from_results(cls, model: Model, results: Parameters, rows: IntArray | slice, settings: Settings) -> Curves:
        """Create the curves of `model` from the parameters in `rows` of a fit's flat `results`."""
        fitted = {name: results[name][rows] for name in model.parameter_names}
        curve_count = len(fitted[model.parameter_names[0]])
        pinned = {name: np.full(curve_count, value) for name, value in model.pinned.items()}
        return cls(model.family, pinned | fitted, settings)

    def take_rows(self, rows: IntArray | slice) -> Curves:
        """Return the curves at the index `rows`."""
        return replace(self, parameters={name: values[rows] for name, values in self.parameters.items()})

    @property
    def shape_parameters(self) -> Values:
        """The result of `Family.compute_shape` for these curves, in the user's dose unit."""
        genes = [gene.encode(self.parameters[gene.name], 1.0) for gene in self.family.genes]
        return self.family.compute_shape(genes, np.sign(self.parameters.get("slope", 1.0)))

    @np.errstate(all="ignore")
    def predict_response(self, dose: Any) -> FloatArray:
        """Compute the mean response at `dose`."""
        covariates = self.family.compute_covariates(dose, 1.0, self.settings)
        terms = self.family.compute_terms(covariates, self.shape_parameters)
        pairs = zip(self.family.coefficients, terms, strict=False)
        return sum_rows([self.parameters[coefficient.name] * term for coefficient, term in pairs])

    @np.errstate(all="ignore")
    def compute_effective_dose(self, fraction: Any) -> FloatArray:
        """Compute the dose at which the response has moved `fraction` of the distance from baseline to plateau."""
        return self.family.compute_effective_dose(fraction, self.parameters, self.settings)

    @np.errstate(all="ignore")
    def find_first_crossing(self, level: Any) -> FloatArray:
        """Find the lowest dose at which the response equals `level`.

        It is infinite if the curve moves toward `level` without reaching it, and NaN if it only moves away.
        """
        baseline, plateau = self.family.compute_levels(self.parameters)
        level = np.broadcast_to(level, baseline.shape)
        if not self.family.monotone:
            return self._find_biphasic_crossing(level, baseline)
        fraction = (level - baseline) / (plateau - baseline)
        dose = np.where(fraction >= 1, np.inf, np.where(fraction >= 0, self.compute_effective_dose(fraction), np.nan))
        if len(rows := np.flatnonzero(np.isnan(plateau))):
            radius = self.family.log_dose_search_radius
            dose[rows] = self.take_rows(rows)._find_crossing_between(level[rows], baseline[rows], -radius, radius)
        return dose

    @np.errstate(all="ignore")
    def find_peak(self) -> tuple[FloatArray, FloatArray]:
        """Find the dose and the response at each curve's peak or trough. Both are NaN if it has neither."""
        if self.family.monotone:
            missing = np.full(np.shape(self.parameters[self.family.parameters[0].name]), np.nan)
            return missing, missing
        dose = np.exp(self.family.find_extremum_log_dose(self.parameters, self.settings))
        return dose, self.predict_response(dose)

    @np.errstate(all="ignore")
    def compute_average_response(self, min_dose: Any, max_dose: Any) -> FloatArray:
        """Compute the mean response over log dose, from `min_dose` to `max_dose`."""
        if not self.family.genes:
            return self.predict_response(min_dose)
        start, stop = np.log(min_dose), np.log(max_dose)
        average = self.family.compute_average_response(self.parameters, start, stop)
        if average is None:
            average = self._compute_average_by_quadrature(start, stop)
        return np.where(stop > start, average, self.predict_response(min_dose)) if np.any(stop <= start) else average

    def _find_biphasic_crossing(self, level: FloatArray, baseline: FloatArray) -> FloatArray:
        """Search both sides of the peak, on each of which the curve is monotone."""
        radius = self.family.log_dose_search_radius
        log_peak_dose = np.clip(np.nan_to_num(np.log(self.find_peak()[0]), nan=radius), -radius, radius)
        dose = np.fmin(
            self._find_crossing_between(level, baseline, -radius, log_peak_dose),
            self._find_crossing_between(level, baseline, log_peak_dose, radius),
        )
        extreme_doses = np.exp(np.stack([log_peak_dose, np.full_like(log_peak_dose, radius)]))
        moves_toward_level = ((self.predict_response(extreme_doses) - baseline) * (level - baseline) > 0).any(axis=0)
        return np.fmin(dose, np.where(moves_toward_level, np.inf, np.nan))

    def _find_crossing_between(self, level: FloatArray, baseline: FloatArray, start: Any, stop: Any) -> FloatArray:
        """Find the dose, between log doses `start` and `stop`, where `level` is crossed from the side of `baseline`."""
        sign = np.sign(baseline - level)
        return np.exp(
            find_decreasing_root(lambda log_dose: sign * (self.predict_response(np.exp(log_dose)) - level), start, stop)
        )

    def _compute_average_by_quadrature(self, start: FloatArray, stop: FloatArray) -> FloatArray:
        """Average over the log doses from `start` to `stop`, split halfway between the transitions if there are two."""
        first = self.family.locate_transition(self.parameters, stop)
        second = self.family.locate_second_transition(self.parameters, self.settings)
        if second is None:
            return self._average_around_transition(start, stop, *first)
        split = np.clip((first[0] + second[0]) / 2, start, stop)
        is_sorted = first[0] < second[0]
        pairs = list(zip(first, second, strict=True))
        lower_average = self._average_around_transition(start, split, *(np.where(is_sorted, a, b) for a, b in pairs))
        upper_average = self._average_around_transition(split, stop, *(np.where(is_sorted, b, a) for a, b in pairs))
        return lower_average + (upper_average - lower_average) * (stop - split) / (stop - start)

    def _average_around_transition(
        self, start: FloatArray, stop: FloatArray, centre: FloatArray, steepness: Any
    ) -> FloatArray:
        """Apply Gauss-Legendre quadrature in t = arcsinh(steepness · (log dose − centre)), dense near `centre`."""
        t_start, t_stop = np.arcsinh(steepness * (start - centre)), np.arcsinh(steepness * (stop - centre))
        exp_t = np.exp((t_start + t_stop) / 2 + (t_stop - t_start) / 2 * _QUADRATURE_NODES)
        weights = _QUADRATURE_WEIGHTS * (exp_t + 1 / exp_t)
        response = self.predict_response(np.exp(centre + (exp_t - 1 / exp_t) / (2 * steepness)))
        return sum_rows(weights * response) / sum_rows(weights)


def group_curves_by_model(
    model_names: np.ndarray, parameters: Parameters, settings: Settings
) -> Iterator[tuple[IntArray, Curves]]:
    """Yield the row indices and the curves of each model in `model_names`. Rows without a model are omitted."""
    for model in get_requested_models(settings):
        if len(rows := np.flatnonzero(model_names == model.name)):
            yield rows, Curves.from_results(model, parameters, rows, settings)
