"""The viewer's connection to a store: detecting outside changes, excluding points and refitting."""

import logging
import os
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
import xarray as xr

from eadrm_dist.analysis.hits import call_hits
from eadrm_dist.analysis.selection import select_curves_by_index
from eadrm_dist.api import fit
from eadrm_dist.core.blockwise import count_curves, get_curve_sizes, scan_blocks
from eadrm_dist.core.schema import get_fit_settings, is_fit_complete
from eadrm_dist.core.screen import Screen
from eadrm_dist.curation import exclude, exclusions
from eadrm_dist.errors import StoreError
from eadrm_dist.inference.fdr import PValueHistogram
from eadrm_dist.store import StoreLocation, get_result_state, open_fit
from eadrm_dist.store.storage import Storage
from eadrm_dist.version import __version__
lazy from eadrm_dist.store_api import fit_store

logger = logging.getLogger(__name__)

MAX_CURVES_FOR_LABEL_LOOKUP = 200_000  # in a larger screen it is too slow, so the record names the position alone


@dataclass
class StoredScreen:
    """The fit `name` of the store at `location`. `fitted` has its stored results and its latest exclusions.

    A refit after the viewer's own exclusions keeps the prior, so that no other curve's estimate changes. After an
    outside change, which may be of any size, it is the refit that `eadrm fit` would make.
    """

    location: StoreLocation
    name: str | None
    fitted: xr.Dataset
    is_read_only: bool = False
    has_pending_edits: bool = False  # the stored results lack an exclusion that the viewer made
    has_outside_edits: bool = False  # they lack a change that another program made
    _p_value_histogram: PValueHistogram | None = None  # includes the curves that were refitted in memory

    @property
    def is_stale(self) -> bool:
        """Whether the stored results are out of date."""
        return self.has_pending_edits or self.has_outside_edits

    def get_read_only_reason(self) -> str:
        """Return why points cannot be excluded, or "" if they can."""
        if self.is_read_only:
            return "The viewer was started with --read-only, so points cannot be excluded."
        storage = Storage.from_location(self.location)
        if storage.store.read_only or (storage.local_directory and not os.access(storage.local_directory, os.W_OK)):
            return "The store is read-only, so points cannot be excluded."
        if self.fitted.attrs.get("eadrm_version") != __version__:  # this version's refit would not match its results
            return "To exclude points here, first fit the store again with this version (eadrm fit --overwrite)."
        return "" if is_fit_complete(self.fitted.attrs) else "To exclude points here, first finish the fit."

    def reload_if_changed(self) -> bool:
        """Reopen the fit if another program has fitted, curated or extended the store, and return whether one has."""
        if not get_result_state(self.fitted, self.location, self.name).is_superseded:
            return False
        self.has_outside_edits = self._reopen_fit()
        self.has_pending_edits &= self.has_outside_edits
        self._p_value_histogram = None
        return True

    def describe_exclusions(self, row: int | None = None) -> list[str]:
        """Describe the exclusions in force, latest first: all, or those that affect the curve at `row`."""
        record = exclusions(self.location, position=row)
        return [f"{entry.number}. {entry}" for entry in reversed(record) if not entry.undone]

    def exclude_point(self, row: int, curve: xr.Dataset, point: int, reason: str, undo: bool) -> xr.Dataset:
        """Exclude or restore `point` of the single `curve` at `row`, and return the curve, refitted in memory."""
        dose = Screen.from_dataset(curve).read_points().dose[0, point]
        labels = self._get_point_labels(curve, point)
        exclude(
            self.location, labels, dose=float(f"{dose:.4g}"), positions=[row], points=[point], reason=reason, undo=undo
        )
        self.has_pending_edits = self._reopen_fit()
        self.has_outside_edits &= self.has_pending_edits
        return self._refit_curve(row, curve["p_value"].to_numpy())

    def refit_store(self) -> None:
        """Bring the stored results up to date. Only the blocks that changed are fitted."""
        logger.info("Bringing the store's results up to date.")
        prior = None if self.has_outside_edits else self.fitted
        self.fitted = fit_store(self.location, prior=prior, name=self.name, progress=False)
        self.has_pending_edits = self.has_outside_edits = False
        self._p_value_histogram = None

    def save_pending_edits(self) -> None:
        """Refit the store if its results still lack an exclusion that the viewer made."""
        if self.has_pending_edits:
            self.reload_if_changed()  # another program may have refitted it
        if self.has_pending_edits:
            self.refit_store()

    def _reopen_fit(self) -> bool:
        """Open `fitted` again, and return whether its results are stale."""
        try:
            self.fitted = open_fit(self.location, self.name)
        except StoreError:
            self.fitted = open_fit(self.location, self.name, allow_stale=True)
            return True
        return False

    def _get_point_labels(self, curve: xr.Dataset, point: int) -> dict[str, object]:
        """Return the labels by which the record names `point` of `curve`: those of the curve, and the plate."""
        labels: dict[str, object] = {}
        if count_curves(self.fitted) <= MAX_CURVES_FOR_LABEL_LOOKUP:
            labels = {
                str(dim): curve[dim].item() for dim in get_curve_sizes(self.fitted) if dim in self.fitted.variables
            }
        if "well_plate" in curve.variables and (plate := curve["well_plate"].to_numpy().flat[point]) >= 0:
            labels["plate"] = str(self.fitted["plates"].to_numpy()[plate])
        return labels

    def _refit_curve(self, row: int, old_p_value: np.ndarray) -> xr.Dataset:
        """Fit the curve at `row` as a refit of the store will: with its q-value among all curves of the screen."""
        curve = select_curves_by_index(self.fitted.drop_dims(["controls"], errors="ignore"), np.array([row])).compute()
        curve = fit(curve, prior=self.fitted, **vars(get_fit_settings(self.fitted)))
        if self._p_value_histogram is None:
            histograms = scan_blocks(
                self.fitted, ["p_value"], lambda block: PValueHistogram.from_p_values(block.values["p_value"])
            )
            self._p_value_histogram = reduce(add, histograms)
        p_value = curve["p_value"].to_numpy()
        removed = PValueHistogram.from_p_values(old_p_value)
        self._p_value_histogram += PValueHistogram(removed.bins, -removed.counts)
        self._p_value_histogram += PValueHistogram.from_p_values(p_value)
        q_value = self._p_value_histogram.get_q_values(p_value)
        return call_hits(curve.assign(q_value=curve["q_value"].copy(data=q_value)))
