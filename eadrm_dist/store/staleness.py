"""Detecting stored results that no longer belong to the screen beside them.

A fit's manifest and block markers record what was fitted. A copy that xarray wrote has lost those records, so it is
checked against the per-curve checksums, which are a result like any other.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import xarray as xr

from eadrm_dist.core.checksums import CHECKSUM_VARIABLE, compute_curve_checksums
from eadrm_dist.core.screen import Screen
from eadrm_dist.core.variables import DOSE_UNIT_POWERS, RESPONSE_UNIT_POWERS, RESULT_VARIABLES
from eadrm_dist.errors import StoreError
from eadrm_dist.pipeline.blocks import BlockGrid, BlockInput, choose_block_size
from eadrm_dist.settings import Settings
from eadrm_dist.store.block_io import StoreSource
from eadrm_dist.store.fingerprints import compute_fingerprint, hash_json, hash_shared_doses
from eadrm_dist.store.legacy_formats import LEGACY_FINGERPRINT_FUNCTIONS
from eadrm_dist.store.metadata import EXCLUSIONS_KEY, Manifest, Marker
from eadrm_dist.store.snapshot import read_committed_records
from eadrm_dist.store.storage import Storage
from eadrm_dist.store.stored_fit import StoredFit

MAX_POINTS_COMPARED = 2**22  # by checks that must be quick; reading a block's results always compares all its points
REVISION_ENCODING_KEY = "eadrm_revision"  # in the `encoding` of a Dataset that `open_fit` returned


def get_response_sizes(screen: Screen) -> dict[str, int]:
    """Return the size of each dimension of `response`."""
    return {str(dim): size for dim, size in screen.response.sizes.items()}


def detect_screen_change(fit: StoredFit, inputs: xr.Dataset, results: xr.Dataset) -> str:
    """Describe a change to the screen since the fit that is quick to detect, or return an empty string.

    With a manifest, no response is read. Without one, the first `MAX_POINTS_COMPARED` points are compared.
    """
    screen = Screen.from_dataset(inputs)
    manifest = fit.read_manifest()
    fitted_sizes = manifest.sizes if manifest else dict(results["status"].sizes)
    current_sizes = get_response_sizes(screen) if manifest else {dim: inputs.sizes.get(dim) for dim in fitted_sizes}
    if current_sizes != fitted_sizes:
        return f"The screen's shape changed from {fitted_sizes} to {current_sizes}"
    if change := _detect_unit_change(inputs, results):
        return change
    if not manifest and (checker := ChecksumChecker.from_fit(fit, inputs, results)):
        return checker.detect_first_change(range(len(checker.source.grid)))
    if (manifest.exclusions if manifest else []) != fit.list_active_exclusion_numbers():
        return "The exclusions changed"
    if manifest and manifest.doses and hash_shared_doses(screen) not in (manifest.doses, None):
        return "The doses changed"
    return ""


def _detect_unit_change(inputs: xr.Dataset, results: xr.Dataset) -> str:
    """Compare the units of `dose` and `response` with those of a result that has the same dimension."""
    for name, unit_powers in (("dose", DOSE_UNIT_POWERS), ("response", RESPONSE_UNIT_POWERS)):
        fitted_units = (
            results[result_name].attrs.get("units", "")
            for result_name, declaration in RESULT_VARIABLES.items()
            if declaration.unit_powers == unit_powers and result_name in results
        )
        current_unit = str(inputs[name].attrs.get("units") or "")
        if (fitted_unit := next(fitted_units, current_unit)) != current_unit:
            return f"The unit of `{name}` changed from {fitted_unit or 'none'} to {current_unit or 'none'}"
    return ""


def format_stale_message(change: str, fit: object) -> str:
    """Complete the description of a `change` into an error message with the remedy."""
    return (
        f"{change} since {fit}, so its results are out of date. "
        "Run that fit again; it searches only the blocks of curves that changed."
    )


@dataclass(frozen=True)
class Revision:
    """Identifies the fit and the exclusions that a store had when its results were opened."""

    fit_description: str
    storage: Storage
    record_keys: tuple[str, str]
    digest: str

    @classmethod
    def from_fit(cls, fit: StoredFit) -> Self:
        """Return the revision that the snapshot of `fit` shows."""
        keys = (fit.manifest_key, EXCLUSIONS_KEY)
        return cls(str(fit), fit.storage, keys, _hash_records(*fit.snapshot.read_records(keys)))

    def raise_if_superseded(self) -> None:
        """Raise `StoreError` if the store has a different revision now."""
        if _hash_records(*read_committed_records(self.storage, self.record_keys)) != self.digest:
            raise StoreError(
                f"The results of {self.fit_description} are out of date: the store was fitted again, or its exclusions "
                "changed, after they were opened. Open it again. To keep results across a change, call .load() first."
            )


def _hash_records(manifest: Any, exclusions: Any) -> str:
    return hash_json([manifest, [entry["number"] for entry in exclusions or [] if not entry["undone"]]])


@dataclass(frozen=True)
class _BlockChecker:
    """Compares the points of blocks with those that were fitted."""

    fit_description: str
    source: StoreSource

    def _describe_change(self, block: int) -> str:
        return f"Responses, doses or weights{self.source.describe_region(self.source.grid.get_region(block))}, changed"

    def _limit_blocks(self, blocks: Iterable[int]) -> Iterable[int]:
        """Return the first of `blocks`, up to `MAX_POINTS_COMPARED` points."""
        points_per_block = math.prod(self.source.grid.block_shape) * self.source.screen.points_per_curve
        return islice(blocks, max(1, MAX_POINTS_COMPARED // max(points_per_block, 1)))

    def _raise_stale_error(self, block: int) -> None:
        raise StoreError(format_stale_message(self._describe_change(block), self.fit_description))


@dataclass(frozen=True)
class FingerprintChecker(_BlockChecker):
    """Checks blocks against the fingerprints in their markers."""

    compute_fingerprint: Callable[[BlockInput], str]

    @classmethod
    def from_fit(cls, fit: StoredFit, manifest: Manifest, inputs: xr.Dataset) -> Self:
        """Return a checker of the blocks that `manifest` describes."""
        screen = Screen.from_dataset(inputs, manifest.group)
        source = StoreSource(fit.storage, screen, manifest.blocks, fit.snapshot.open_array("response"))
        return cls(str(fit), source, LEGACY_FINGERPRINT_FUNCTIONS.get(manifest.format_version, compute_fingerprint))

    def detect_first_change(self, markers: Mapping[int, Marker]) -> str:
        """Describe the first changed block within `MAX_POINTS_COMPARED` points, or return an empty string."""
        changed_blocks = (block for block in self._limit_blocks(markers) if self._has_changed(block, markers[block]))
        return next(map(self._describe_change, changed_blocks), "")

    def raise_if_stale(self, block: int, marker: Marker) -> None:
        """Raise `StoreError` if the points of `block` have changed."""
        if self._has_changed(block, marker):
            self._raise_stale_error(block)

    def _has_changed(self, block: int, marker: Marker) -> bool:
        return bool(marker["fingerprint"] != self.compute_fingerprint(self.source.read_block(block)))


@dataclass(frozen=True)
class ChecksumChecker(_BlockChecker):
    """Checks blocks against the stored checksum of each curve."""

    checksums: xr.Variable

    @classmethod
    def from_fit(cls, fit: StoredFit, inputs: xr.Dataset, results: xr.Dataset) -> Self | None:
        """Return a checker, or None if `results` lack a checksum for each curve."""
        screen = Screen.from_dataset(inputs)
        checksums = results.variables.get(CHECKSUM_VARIABLE)
        if checksums is None or set(checksums.dims) != set(screen.curve_dims) or not screen.curve_count:
            return None
        blocks = BlockGrid.from_screen(screen, choose_block_size(screen, Settings()))
        return cls(str(fit), StoreSource(fit.storage, screen, blocks), checksums.transpose(*screen.curve_dims))

    def detect_first_change(self, blocks: Iterable[int]) -> str:
        """Describe the first changed block within `MAX_POINTS_COMPARED` points, or return an empty string."""
        return next(map(self._describe_change, filter(self._has_changed, self._limit_blocks(blocks))), "")

    def raise_if_stale(self, block: int) -> None:
        """Raise `StoreError` if the points of `block` have changed."""
        if self._has_changed(block):
            self._raise_stale_error(block)

    def _has_changed(self, block: int) -> bool:
        with self.source.storage.wrap_decode_errors(f"a chunk of `{CHECKSUM_VARIABLE}`", "Fit the store again."):
            stored = self.checksums[self.source.grid.get_region(block)].to_numpy().ravel()
        has_results = stored > 0  # neither pending, nor masked by `Dataset.where`
        return bool((has_results & (stored != compute_curve_checksums(self.source.read_block(block).points))).any())
