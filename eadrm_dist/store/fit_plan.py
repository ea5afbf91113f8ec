"""Planning a run on a store from what earlier runs left there, and writing its blocks with their markers."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import xarray as xr

from eadrm_dist.core.schema import (
    assign_results,
    build_fit_attributes,
    build_prior_variables,
    drop_results,
    get_result_names,
    get_result_shapes,
    label_result_arrays,
    resolve_settings,
)
from eadrm_dist.core.screen import GROUP_LABEL_PREFIX, Screen
from eadrm_dist.core.variables import BlockResults, Stage, get_result_variables
from eadrm_dist.errors import InputError, StoreError
from eadrm_dist.inference.prior import Priors, compute_prior_keys, serialise_priors
from eadrm_dist.inference.summary import Summary
from eadrm_dist.pipeline.blocks import BlockGrid, BlockInput, choose_block_size
from eadrm_dist.pipeline.stages import ResultSink
from eadrm_dist.settings import Settings
from eadrm_dist.store.block_io import ResultArrays, create_result_arrays
from eadrm_dist.store.fingerprints import compute_fingerprint, hash_json, hash_shared_doses
from eadrm_dist.store.lock import StoreLock
from eadrm_dist.store.metadata import BlockMarkers, Manifest, Marker, MarkerKind
from eadrm_dist.store.reader import load_prior
from eadrm_dist.store.snapshot import Snapshot
from eadrm_dist.store.staleness import get_response_sizes
from eadrm_dist.store.stored_fit import StoredFit
from eadrm_dist.version import FORMAT_VERSION, __version__

OVERWRITE_HINT = (
    "Keep both with --name, or replace that fit's results, and nothing else, with --overwrite (overwrite=True)"
)
# A screen that has grown from a small start is partitioned again once it has more than MAX_UNDERSIZED_BLOCKS blocks,
# and more than UNDERSIZED_BLOCK_FACTOR times as many as a new fit would have.
MAX_UNDERSIZED_BLOCKS = 64
UNDERSIZED_BLOCK_FACTOR = 8


def inherit_settings(fit: StoredFit, settings: Settings, provided_names: Collection[str]) -> Settings:
    """Return the settings for a refit: the `provided_names` from `settings`, and all others from `fit`.

    Settings that the screen implied are not inherited, so that a change to the screen's metadata is still noticed.
    """
    if not (stored := fit.read_settings()):
        return settings
    manifest = fit.read_manifest()
    replaced_names = {*provided_names, *(manifest.implied_settings if manifest else ())}
    return replace(settings, **{name: value for name, value in vars(stored).items() if name not in replaced_names})


def inherit_prior(fit: StoredFit) -> xr.Dataset | None:
    """Return the stored prior of `fit` if it came from another fit, or None if a refit is to estimate its own."""
    manifest = fit.read_manifest()
    return load_prior(fit) if manifest and manifest.has_external_prior and fit.has_results() else None


@dataclass(frozen=True)
class PendingWork:
    """The arrays to write to, and the blocks that each stage has yet to process."""

    arrays: ResultArrays
    blocks_to_search: set[int]
    blocks_to_fit: set[int]  # those to search, and those that keep their best fits but have another prior
    blocks_to_call: set[int]


@dataclass(frozen=True)
class FitPlan:
    """A run's validated inputs, settings and blocks. Creating a plan writes nothing."""

    fit: StoredFit
    inputs: xr.Dataset
    screen: Screen
    settings: Settings
    implied_settings: list[str]  # the names of those that were taken from the screen
    blocks: BlockGrid
    previous_manifest: Manifest | None  # of the fit that is resumed

    @classmethod
    def from_fit(cls, fit: StoredFit, settings: Settings, *, overwrite: bool, max_curves_per_block: int | None) -> Self:
        """Plan to resume `fit` if possible. Without `overwrite`, refuse to replace results of other settings."""
        inputs = fit.open_inputs()
        resolved = resolve_settings(inputs, settings)
        implied_names = [name for name, value in vars(resolved).items() if value != getattr(settings, name)]
        screen = Screen.from_dataset(inputs, resolved.group or ())
        # In a named fit's own group, results can conflict only with the screen's dimensions.
        drop_results(xr.Dataset({"response": screen.response}) if fit.name else inputs, resolved)
        fit.check_name_conflicts(get_result_names(resolved))
        if not screen.curve_count:
            raise InputError(f"{fit.storage} holds no curves: `response` has the sizes {get_response_sizes(screen)}.")

        new_blocks = BlockGrid.from_screen(screen, max_curves_per_block or choose_block_size(screen, resolved))
        plan = cls(fit, inputs, screen, resolved, implied_names, new_blocks, None)
        find_manifest = _find_interrupted_overwrite if overwrite else _find_resumable_manifest
        if manifest := find_manifest(fit, resolved, screen):
            old_blocks = BlockGrid(screen.shape, tuple(manifest.block_shape))
            max_block_count = max(MAX_UNDERSIZED_BLOCKS, UNDERSIZED_BLOCK_FACTOR * len(new_blocks))
            if old_blocks == manifest.blocks or len(old_blocks) <= max_block_count:
                return replace(plan, blocks=old_blocks, previous_manifest=manifest)
        return plan

    @property
    def markers(self) -> BlockMarkers:
        """The completion markers of this run's blocks."""
        return BlockMarkers(self.fit.storage, self.fit.records_prefix, self.blocks)

    @cached_property
    def fitted_markers(self) -> dict[int, Marker]:
        """The `fitted` markers that earlier runs left, by block."""
        return self.markers.read_markers("fitted") if self.previous_manifest else {}

    def prepare_store(
        self, fingerprints: Mapping[int, str], priors: Priors, *, has_provided_prior: bool
    ) -> PendingWork:
        """Keep the blocks that earlier runs computed from these inputs and priors, and make all others pending."""
        all_blocks = set(range(len(self.blocks)))
        snapshot = self.fit.snapshot
        manifest = self._build_manifest(priors, has_provided_prior)
        if not self.previous_manifest and (self.fit.list_result_names() or self.fit.read_manifest()):
            self.fit.delete_results(self.settings)
            snapshot.commit()  # the new arrays would otherwise show the old chunks
        staged_arrays = create_result_arrays(self.fit, self._build_template(priors), self.blocks, self.settings)
        arrays = staged_arrays.make_write_through(snapshot)
        searched_blocks, fitted_blocks, called_blocks = self._find_valid_blocks(arrays, fingerprints, priors)
        if self.previous_manifest:
            self._delete_markers_except("closed", called_blocks)
            self._delete_markers_except("fitted", searched_blocks)
            for block in searched_blocks - fitted_blocks:
                marker = self.fitted_markers[block] | {"awaits_test": True}
                snapshot.write_record(self.markers.get_key("fitted", block), marker)
        else:
            staged_arrays.write_pending_status(all_blocks)
        self.fit.write_manifest(manifest)
        self.fit.set_attributes(build_fit_attributes(self.settings, complete=called_blocks == all_blocks))
        snapshot.commit()
        if self.previous_manifest and called_blocks != all_blocks:
            arrays.select_stage(Stage.FIT).delete_blocks_except(searched_blocks)
            arrays.select_stage(Stage.HIT_CALL).delete_blocks_except(called_blocks)
        return PendingWork(arrays, all_blocks - searched_blocks, all_blocks - fitted_blocks, all_blocks - called_blocks)

    def mark_complete(self) -> None:
        """Mark the fit as complete, after checking that every block has both markers in the store."""
        finished_blocks = set(self.markers.list_marked_blocks("fitted")) & set(
            self.markers.list_marked_blocks("closed")
        )
        if missing_count := len(self.blocks) - len(finished_blocks):
            raise StoreError(
                f"The tasks ended, but {missing_count:,} of {len(self.blocks):,} blocks never reached "
                f"{self.fit.storage}. Workers must write to the store itself, not to copies: give a shared directory "
                "or a URL."
            )
        # A new snapshot, since the user may have added to the store during a long run.
        fit = StoredFit(Snapshot.open_for_reading(self.fit.storage, self.fit.name), self.fit.name)
        fit.set_attributes(build_fit_attributes(self.settings))
        fit.snapshot.commit()

    def _find_valid_blocks(
        self, arrays: ResultArrays, fingerprints: Mapping[int, str], priors: Priors
    ) -> tuple[set[int], set[int], set[int]]:
        """Return the blocks that keep their best fits, those that keep their estimates too, and those that keep all."""
        if not self.previous_manifest:
            return set(), set(), set()
        prior_keys = self._compute_prior_keys(priors)
        markers = self.fitted_markers

        def has_same_prior(block: int, purpose: str) -> bool:
            return all(
                group in prior_keys and prior_keys[group][purpose] == stored_keys[purpose]
                for group, stored_keys in markers[block]["priors"].items()
            )

        unchanged_blocks = [block for block, marker in markers.items() if marker["fingerprint"] == fingerprints[block]]
        searched_blocks = arrays.select_stage(Stage.FIT).find_stored_blocks(
            [block for block in unchanged_blocks if has_same_prior(block, "search")]
        )
        fitted_blocks = {
            block
            for block in searched_blocks
            if has_same_prior(block, "test") and not markers[block].get("awaits_test")
        }
        # Any curve that is refitted, added or removed can move the q-values of all.
        is_same_hit_call = self.previous_manifest.blocks == self.blocks and self.fit.read_settings() == self.settings
        if len(fitted_blocks) < len(self.blocks) or not is_same_hit_call:
            return searched_blocks, fitted_blocks, set()
        called_blocks = arrays.select_stage(Stage.HIT_CALL).find_stored_blocks(self.markers.read_markers("closed"))
        return searched_blocks, fitted_blocks, called_blocks

    def _compute_prior_keys(self, priors: Priors) -> dict[str, Mapping[str, int]]:
        return {group: compute_prior_keys(prior, self.settings) for group, prior in priors.items()}

    def _delete_markers_except(self, kind: MarkerKind, kept_blocks: set[int]) -> None:
        for key in self.markers.list_keys(kind) - {self.markers.get_key(kind, block) for block in kept_blocks}:
            self.fit.snapshot.write_record(key, None)

    def _build_manifest(self, priors: Priors, has_provided_prior: bool) -> Manifest:
        prior_digest = hash_json(self._compute_prior_keys(priors))
        # A fit that is given its own prior keeps it for this run only; the next plain run estimates it again.
        stored = self.fit.read_manifest()
        is_stored_estimate = bool(stored and stored.prior_digest == prior_digest and not stored.has_external_prior)
        group_labels = [name for name in self.screen.variables if name.startswith(GROUP_LABEL_PREFIX)]
        return Manifest(
            format_version=FORMAT_VERSION,
            version=__version__,
            settings=json.loads(self.settings.to_json()),
            sizes=get_response_sizes(self.screen),
            block_shape=list(self.blocks.block_shape),
            results=sorted(get_result_names(self.settings)),
            group=[name.removeprefix(GROUP_LABEL_PREFIX) for name in group_labels],
            doses=hash_shared_doses(self.screen),
            exclusions=self.fit.list_active_exclusion_numbers(),
            implied_settings=(self.previous_manifest or self).implied_settings,
            prior_digest=prior_digest,
            has_external_prior=has_provided_prior and not is_stored_estimate,
        )

    def _build_template(self, priors: Priors) -> xr.Dataset:
        """Return the labelled results of a fit that has not begun, as broadcast fill values that take no memory."""
        shapes = get_result_shapes(self.blocks.shape, self.settings)
        arrays = {
            name: np.broadcast_to(np.array(declaration.fill_value, declaration.dtype), shapes[name])
            for name, declaration in get_result_variables(self.settings).items()
        }
        results = label_result_arrays(self.inputs, arrays, self.settings)
        results |= build_prior_variables(serialise_priors(priors), self.settings)
        return assign_results(xr.Dataset(), results, self.settings)


def _find_resumable_manifest(fit: StoredFit, settings: Settings, screen: Screen) -> Manifest | None:
    """Return the manifest of results that this run can continue. Raise if it would replace results that differ."""
    if not fit.list_result_names():
        return None
    manifest = fit.read_manifest()
    if (version := manifest.version if manifest else fit.get_attributes().get("eadrm_version")) != __version__:
        raise StoreError(
            f"eadrm_dist {version} made {fit}, and this is {__version__}, whose results differ. {OVERWRITE_HINT}."
        )
    if (stored := fit.read_settings()) and (differences := stored.get_refit_differences(settings)):
        changes = "; ".join(f"{name} was {old!r} and is now {new!r}" for name, (old, new) in differences.items())
        raise StoreError(f"The settings differ from those of {fit}: {changes}. {OVERWRITE_HINT}.")
    if manifest and list(manifest.curve_sizes) != list(screen.curve_dims):
        sizes = get_response_sizes(screen)
        raise StoreError(f"The screen's shape changed from {manifest.sizes} to {sizes} since {fit}. {OVERWRITE_HINT}.")
    return manifest if set(get_result_names(settings)) == set(fit.list_result_names()) else None


def _find_interrupted_overwrite(fit: StoredFit, settings: Settings, screen: Screen) -> Manifest | None:
    """Return the manifest of an incomplete fit with these settings.

    A command that overwrites must resume too, or a job that is requeued at its time limit would never finish.
    """
    with suppress(StoreError):
        return None if fit.is_complete() else _find_resumable_manifest(fit, settings, screen)
    return None


@dataclass(frozen=True)
class StoreSink(ResultSink):
    """The pipeline's sink for a store. Each task writes its own block, and then the block's marker."""

    lock: StoreLock
    markers: BlockMarkers
    settings: Settings
    pending_work: PendingWork

    def begin_run(self, priors: Priors) -> Mapping[Stage, Collection[int]]:
        """Return the blocks that each stage has finished already."""
        all_blocks = set(range(len(self.pending_work.arrays.blocks)))
        return {
            Stage.FIT: all_blocks - self.pending_work.blocks_to_fit,
            Stage.HIT_CALL: all_blocks - self.pending_work.blocks_to_call,
        }

    def is_block_complete(self, stage: Stage, block: int) -> bool:
        """Return whether `block` has the marker and all the chunks of `stage`."""
        marker = self.markers.read_marker("fitted" if stage == Stage.FIT else "closed", block)
        is_marked = bool(marker) and not marker.get("awaits_test")
        return is_marked and self.pending_work.arrays.select_stage(stage).has_block(block)

    def read_best_fits(self, block: int) -> BlockResults | None:
        """Return the stored results of `block`, or None if it has to be searched."""
        if block in self.pending_work.blocks_to_search:
            return None
        return {name: self._read_block(block, name) for name in self.pending_work.arrays.select_stage(Stage.FIT).arrays}

    def write_fit_results(self, block: int, results: BlockResults, inputs: BlockInput, priors: Priors) -> int:
        """Write the values, then `status`, then the marker, so that neither reports a half-written block as done."""
        marker = {
            "fingerprint": compute_fingerprint(inputs),
            "priors": {group: compute_prior_keys(priors[group], self.settings) for group in inputs.group_names},
            "counts": Summary.from_results(results).to_dict(),
        }
        status = {"status": results.pop("status")}
        self.lock.verify_ownership()
        self.pending_work.arrays.write_block(block, results)
        self.pending_work.arrays.write_block(block, status)
        self.markers.write_marker("fitted", block, marker)
        return block

    def write_hit_calls(self, block: int, results: BlockResults) -> int:
        """Write the hit calls of `block`, and then its marker."""
        self.lock.verify_ownership()
        self.pending_work.arrays.write_block(block, results)
        self.markers.write_marker("closed", block, {"counts": Summary.from_results(results).to_dict()})
        return block

    def read_result(self, block: int, name: str) -> np.ndarray:
        """Read one block of the result `name`, with the curve dimensions flattened."""
        self.lock.verify_ownership()
        return self._read_block(block, name)

    def _read_block(self, block: int, name: str) -> np.ndarray:
        try:
            return self.pending_work.arrays.read_block(name, block)
        except StoreError:
            self.markers.delete_marker("fitted", block)  # so that the next run recomputes it
            raise
