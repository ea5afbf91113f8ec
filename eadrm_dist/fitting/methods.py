"""Fitting of every candidate model, with the method and the likelihood that the settings specify."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from eadrm_dist.core.points import BoolArray, IntArray, Points
from eadrm_dist.errors import SettingsError
from eadrm_dist.fitting import memetic
from eadrm_dist.fitting.batch import CurveBatch, iter_batches
from eadrm_dist.fitting.candidates import CandidateModel, build_candidates
from eadrm_dist.fitting.likelihood import get_likelihood
from eadrm_dist.fitting.paper import method as paper
from eadrm_dist.fitting.scaling import ModelFit
from eadrm_dist.fitting.selection import is_eligible
from eadrm_dist.models.curves import Curves
from eadrm_dist.models.formula import FormulaFamily
from eadrm_dist.settings import Settings

FIT_METHODS = frozendict(memetic=memetic.fit_candidates, paper=paper.fit_candidates)
UNSUPPORTED_BINOMIAL_SETTINGS = frozendict(
    method="paper", weighting="relative", criterion="pooled", interval="bootstrap"
)


def validate_fit_settings(settings: Settings) -> None:
    """Raise a SettingsError if the models, method, loss and estimate in `settings` are incompatible."""
    if settings.loss == "binomial":
        for name, value in UNSUPPORTED_BINOMIAL_SETTINGS.items():
            if getattr(settings, name) == value:
                raise SettingsError(f"{name}={value!r} is for measurements, and this screen has `trials`. Omit it.")
    for candidate in build_candidates(settings):
        if isinstance(family := candidate.model.family, FormulaFamily):
            family.get_expression()
            if settings.method == "paper":
                raise SettingsError("The paper's method has starting values only for built-in models. Omit method.")
    if settings.estimate == "average" and not {"ll3", "ll4", "ll5"} & set(settings.models):
        raise SettingsError("estimate='average' averages log-logistic curves. Add ll4 to the models, or omit it.")
    if settings.method == "paper":
        paper.validate_paper_settings(settings)
        return
    changed_settings = Settings().get_refit_differences(settings)
    for name in paper.PAPER_ONLY_SETTINGS:
        if name in changed_settings:
            raise SettingsError(f"{name} belongs to the paper's method. Add method='paper', or omit it.")


@dataclass(frozen=True)
class CandidateFits:
    """The fit of each candidate model to a batch, in order of increasing parameter count."""

    batch: CurveBatch
    points: Points  # indexed by `batch.rows`
    candidates: Sequence[CandidateModel]
    fits: Sequence[ModelFit]
    settings: Settings

    @property
    def has_finite_fit(self) -> BoolArray:
        """Whether each curve has any finite fit. A custom formula may be undefined at one of the doses."""
        return reduce(np.logical_or, (np.isfinite(fit.rss) for fit in self.fits))

    def take(self, curves: BoolArray) -> CandidateFits:
        """Return the fits of the curves that the mask `curves` selects."""
        return replace(self, batch=self.batch.take(curves), fits=[fit.take(curves) for fit in self.fits])

    def get_candidate_indices(self, model_names: np.ndarray) -> IntArray:
        """Return the index in `candidates` of each of the `model_names`."""
        return np.argmax([model_names == candidate.model.name for candidate in self.candidates], axis=0)

    def get_curves(self, index: int, rows: IntArray | slice = slice(None)) -> Curves:
        """Return the fitted curves of the candidate at `index`, for the `rows` of the batch."""
        return self.fits[index].to_curves(self.candidates[index].model.family, rows, self.settings)

    def group_by_candidate(self, candidate_indices: IntArray) -> Iterator[tuple[int, IntArray | slice]]:
        """Yield each index in the per-curve `candidate_indices` with its rows, as a (faster) slice if it has all."""
        for index in range(len(self.fits)):
            is_selected = candidate_indices == index
            if row_count := np.count_nonzero(is_selected):
                yield index, slice(None) if row_count == len(is_selected) else np.flatnonzero(is_selected)

    def detect_outliers(self, candidate_indices: IntArray) -> BoolArray:
        """Return the (curve, point) mask of outliers from each curve's fit at its `candidate_indices`."""
        points = self.points.take_curves(self.batch.rows)
        predicted = np.empty(points.response.shape)
        scale = np.full(points.curve_count, np.nan)
        for index, rows in self.group_by_candidate(candidate_indices):
            predicted[rows] = self.get_curves(index, rows).predict_response(points.take_curves(rows).dose.T).T
            if (loss_scale := self.fits[index].loss_scale) is not None:
                scale[rows] = loss_scale[rows]
        return get_likelihood(self.settings).detect_outliers(points, predicted, scale)


def fit_points(points: Points, settings: Settings) -> Iterator[CandidateFits]:
    """Batch `points`, and fit each candidate to every curve for which it is eligible."""
    for batch in iter_batches(points):
        yield from fit_batch(batch, points, settings)


def fit_batch(batch: CurveBatch, points: Points, settings: Settings) -> Iterator[CandidateFits]:
    """Fit `batch`, and yield the fits of each subset of its curves that has the same eligible candidates.

    A curve is omitted if no candidate is eligible, or if some candidates report a potency but no eligible one does.
    """
    candidates = sorted(build_candidates(settings), key=lambda candidate: candidate.free_parameter_count)
    eligibility = [is_eligible(candidate, batch, settings) for candidate in candidates]
    # Only the point count varies within a batch, so the number of eligible candidates identifies them.
    eligible_counts = np.sum(eligibility, axis=0) * np.isfinite(batch.total_ss)
    for eligible_count in np.flatnonzero(np.bincount(eligible_counts)[1:]) + 1:
        rows = np.flatnonzero(eligible_counts == eligible_count)
        eligible = [candidate for candidate, mask in zip(candidates, eligibility, strict=True) if mask[rows[0]]]
        if _has_potency_model(eligible) or not _has_potency_model(candidates):
            subset = batch if len(rows) == batch.curve_count else batch.take(rows)
            method = FIT_METHODS[settings.method]
            fits = get_likelihood(settings).fit_candidates(method, subset, points, eligible, settings)
            yield CandidateFits(subset, points, eligible, fits, settings)


def _has_potency_model(candidates: Sequence[CandidateModel]) -> bool:
    return any(candidate.model.family.reports_potency for candidate in candidates)
