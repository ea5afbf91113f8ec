"""The progress of a stored fit, and whether its results are current."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import xarray as xr

from eadrm_dist.core.schema import is_fit_complete
from eadrm_dist.core.screen import Screen
from eadrm_dist.core.variables import Status
from eadrm_dist.inference.summary import Summary
from eadrm_dist.pipeline.blocks import MAX_BLOCK_CURVES, BlockGrid
from eadrm_dist.settings import Settings
from eadrm_dist.store import StoreLocation
from eadrm_dist.store.lock import LockHolder, find_lock_holder
from eadrm_dist.store.metadata import BlockMarkers, Marker
from eadrm_dist.store.staleness import (
    REVISION_ENCODING_KEY,
    FingerprintChecker,
    Revision,
    detect_screen_change,
    format_stale_message,
)
from eadrm_dist.store.stored_fit import StoredFit

ALWAYS_DISPLAYED_SETTINGS = ("models", "method", "criterion", "seed")  # others only if they differ from the default


@dataclass(frozen=True)
class ResultState:
    """How results that were opened earlier relate to their store now."""

    is_superseded: bool  # the store was fitted, curated or appended to since; open it again
    stale_reason: str  # empty, or why the results now in the store are out of date; fit it again

    @property
    def is_current(self) -> bool:
        """Whether the opened results are those of the store, and belong to its screen."""
        return not (self.is_superseded or self.stale_reason)


def get_result_state(fitted: xr.Dataset, location: StoreLocation, name: str | None = None) -> ResultState:
    """Compare `fitted`, as `open_fit(location, name)` returned it, with the store as it is now.

    This makes the checks of `open_fit`. Responses that were edited in place are detected when results are read.
    """
    fit = StoredFit.from_location(location, name)
    if not fit.has_results():
        return ResultState(True, str(fit.make_not_found_error()))
    change = detect_screen_change(fit, fit.open_inputs(), fit.open_results())
    is_same_revision = fitted.encoding.get(REVISION_ENCODING_KEY) == Revision.from_fit(fit).digest
    # Finishing a fit and appending curves both change only its completeness.
    is_superseded = not is_same_revision or is_fit_complete(fitted.attrs) != fit.is_complete()
    return ResultState(is_superseded, change and format_stale_message(change, fit))


@dataclass(frozen=True)
class FitStatus:
    """What `eadrm status` reports."""

    curve_count: int
    is_complete: bool
    summary: Summary
    settings: Settings | None
    lock_holder: LockHolder | None
    named_fits: list[str]
    stale_reason: str  # empty, or why the results are out of date

    @property
    def fitted_curve_count(self) -> int:
        """The number of curves that are not pending."""
        return self.summary.statuses.total() - self.summary.statuses[Status.PENDING]

    def to_dict(self) -> dict[str, Any]:
        """Return the status as data for strict JSON. An infinite bound becomes None, which means unbounded too."""
        settings = self.settings and json.loads(json.dumps(vars(self.settings)), parse_constant=lambda _: None)
        return {
            "complete": self.is_complete,
            "stale": self.stale_reason or None,
            "curves": self.curve_count,
            "curves_done": self.fitted_curve_count,
            "running": self.lock_holder and {"host": self.lock_holder.host, "pid": self.lock_holder.pid},
            "settings": settings,
            "counts": self.summary.to_dict(),
            "named_fits": self.named_fits,
        }

    def format_lines(self) -> list[str]:
        """Return the status as lines of text."""
        state = "Complete" if self.is_complete else "Not complete" if self.settings else "Not fitted"
        progress = f"{state}: {self.fitted_curve_count:,} of {self.curve_count:,} curves are fitted."
        lines = [self.stale_reason or progress]
        if self.lock_holder:
            lines.append(f"The store is being fitted by {self.lock_holder}.")
        elif self.settings and not self.is_complete and not self.stale_reason:
            lines.append("Run the same fit again to finish it.")
        if self.settings:
            lines.append(f"Settings: {_format_settings(self.settings)}")
            # Before the hit call has finished, counts of hits and flags would mislead.
            summary_lines = self.summary.format_lines()
            lines += [line for line in summary_lines if self.is_complete or line.startswith(("Statuses", "Models"))]
        if self.named_fits:
            lines.append(f"Named fits (--name): {', '.join(self.named_fits)}")
        return lines


def get_fit_status(location: StoreLocation, name: str | None = None) -> FitStatus:
    """Report the progress of a fit. This works during a run.

    Parameters
    ----------
    location : path, URL or zarr store
        The store.
    name : str, optional
        The fit that was given this name.

    Returns
    -------
    FitStatus
        Its `stale_reason` says what has changed since the fit. Of a large screen, only the first points are compared.

    Examples
    --------
    >>> get_fit_status("screen.zarr").is_complete
    True
    """
    fit = StoredFit.from_location(location, name)
    inputs = fit.open_inputs()
    settings = fit.read_settings()
    curve_count = Screen.from_dataset(inputs).curve_count
    lock_holder = find_lock_holder(fit.storage)
    named_fits = fit.list_named_fits()
    if not (settings and fit.has_results()):
        if name:
            raise fit.make_not_found_error()
        return FitStatus(curve_count, False, Summary(), None, lock_holder, named_fits, "")

    change = detect_screen_change(fit, inputs, fit.open_results())
    is_complete = fit.is_complete()
    if manifest := fit.read_manifest():
        markers = fit.get_markers(manifest)
        fitted_markers = markers.read_markers("fitted")
        closed_markers = markers.read_markers("closed")
        change = change or FingerprintChecker.from_fit(fit, manifest, inputs).detect_first_change(fitted_markers)
        summary = _sum_marker_counts([*fitted_markers.values(), *closed_markers.values()])
        is_complete &= len(fitted_markers) == len(closed_markers) == len(manifest.blocks)
    else:
        summary = _count_results(fit)
    stale_reason = change and format_stale_message(change, fit)
    return FitStatus(curve_count, is_complete and not change, summary, settings, lock_holder, named_fits, stale_reason)


def read_marker_summary(markers: BlockMarkers) -> Summary:
    """Sum the counts of statuses, models, flags and hits in all of a fit's markers."""
    return _sum_marker_counts([*markers.read_markers("fitted").values(), *markers.read_markers("closed").values()])


def _sum_marker_counts(markers: Iterable[Marker]) -> Summary:
    return sum((Summary.from_dict(marker["counts"]) for marker in markers), Summary())


def _count_results(fit: StoredFit) -> Summary:
    """Summarise results that have no markers, as in a copy that xarray wrote."""
    results = fit.open_results()
    variables = {name: results.variables[name] for name in ("status", "model", "active", "flags") if name in results}
    blocks = BlockGrid.from_screen(Screen({"response": variables["status"]}), MAX_BLOCK_CURVES)
    summary = Summary()
    with fit.storage.wrap_decode_errors("the results", "Fit the store again."):
        for region in map(blocks.get_region, range(len(blocks))):
            summary += Summary.from_results({name: variable[region].to_numpy() for name, variable in variables.items()})
    return summary


def _format_settings(settings: Settings) -> str:
    defaults = vars(Settings())
    return " ".join(
        f"{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in vars(settings).items()
        if name in ALWAYS_DISPLAYED_SETTINGS or value != defaults[name]
    )
