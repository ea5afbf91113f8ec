"""A store's log of exclusions, and the mask that follows from it.

The log is kept in records, which a copy by xarray loses. An attribute of the mask, which a copy keeps, therefore
repeats the active entries. That attribute also serves as an index, so that no operation reads every entry's record.
"""

import base64
import json
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import batched
from typing import Any, Self

import numpy as np
import xarray as xr
import zarr

from eadrm_dist.core.points import IntArray
from eadrm_dist.core.screen import EXCLUSION_COUNT_VARIABLE, Screen
from eadrm_dist.errors import StoreError
from eadrm_dist.pipeline.blocks import BlockGrid, get_input_chunk_shape
from eadrm_dist.store.metadata import EXCLUSIONS_KEY, RECORDS_PREFIX
from eadrm_dist.store.snapshot import Snapshot

MASK_LONG_NAME = "number of exclusions that mask the point"
INDEX_ATTRIBUTE = "eadrm_exclusions"  # on the mask: JSON text
RECORD_BATCH_SIZE = 64


@dataclass(frozen=True)
class Exclusion:
    """One entry in a store's record of exclusions.

    Attributes
    ----------
    number : int
        Its position in the record, from 1.
    what, reason : str
        The selection in words, and why it was masked.
    points, control_wells : int
        The numbers of points and of control wells that it masks.
    time, undone : str
        When it was made and when it was undone, in UTC. `undone` is empty while it is active.
    """

    number: int
    what: str
    reason: str
    points: int
    control_wells: int
    time: str
    undone: str = ""

    def __str__(self) -> str:
        counts = {"point": self.points, "control well": self.control_wells}
        size = " and ".join(f"{count:,} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)
        return f"{self.what} ({size})" + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True, eq=False)
class ExclusionTargets:
    """The points and control wells that an exclusion masks, so that undoing it is exact after the store has grown."""

    response_shape: tuple[int, ...]
    flat_indices: IntArray  # into `response`, sorted
    control_weights: dict[int, float]  # by control well, its weight before any exclusion

    def __len__(self) -> int:
        return len(self.flat_indices) + len(self.control_weights)

    @property
    def indices(self) -> tuple[IntArray, ...]:
        """The points' indices along each dimension of `response`."""
        return np.unravel_index(self.flat_indices, self.response_shape)

    @property
    def bounds(self) -> list[tuple[int, int]]:
        """The smallest and largest index along each dimension; empty without points."""
        return [(int(indices.min()), int(indices.max())) for indices in self.indices if len(indices)]

    def count_overlap(self, other: ExclusionTargets) -> int:
        """Count the points and control wells that both mask."""
        shorter, longer = sorted((self.flat_indices, other.flat_indices), key=len)
        point_count = (longer.searchsorted(shorter, "right") - longer.searchsorted(shorter, "left")).sum()
        return int(point_count) + len(self.control_weights.keys() & other.control_weights.keys())

    @classmethod
    def from_record(cls, record: dict[str, Any], response_shape: tuple[int, ...]) -> Self:
        """Decode a record or an index entry, for a `response` that may have grown to `response_shape` since."""
        if "runs" in record:
            starts, lengths = np.array(record["runs"], np.int64).reshape(-1, 2).T
            flat_indices = np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
        else:
            flat_indices = np.frombuffer(zlib.decompress(base64.b64decode(record["deltas"])), "<i8").cumsum()
        flat_indices = np.ravel_multi_index(np.unravel_index(flat_indices, record["shape"]), response_shape)
        return cls(response_shape, np.asarray(flat_indices), dict(record["controls"]))

    def to_record(self) -> dict[str, Any]:
        """Encode the points as runs of a start and a length."""
        run_starts = np.flatnonzero(np.diff(self.flat_indices, prepend=-2) != 1)
        runs = np.column_stack([self.flat_indices[run_starts], np.diff(run_starts, append=len(self.flat_indices))])
        return {"shape": self.response_shape, "runs": runs.tolist(), "controls": list(self.control_weights.items())}

    def to_index_entry(self) -> dict[str, Any]:
        """Encode the points as compressed differences, since every reader of the store loads the index."""
        deltas = np.diff(self.flat_indices, prepend=0).astype("<i8")
        return {
            "shape": self.response_shape,
            "bounds": self.bounds,
            "deltas": base64.b64encode(zlib.compress(deltas.tobytes())).decode(),
            "controls": list(self.control_weights.items()),
        }


class ExclusionLog:
    """The exclusions in a snapshot. Changes update the records, the mask and its index together."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        records = snapshot.read_record(EXCLUSIONS_KEY)
        if records is None:
            names = [field.name for field in fields(Exclusion)]
            records = [{name: record[name] for name in names} for record in self._index.values()]
        self._entries = {record["number"]: Exclusion(**record) for record in records}

    @property
    def entries(self) -> list[Exclusion]:
        """All entries, including those that were undone, oldest first."""
        return list(self._entries.values())

    @property
    def active_entries(self) -> list[Exclusion]:
        """The entries that have not been undone."""
        return [entry for entry in self._entries.values() if not entry.undone]

    @property
    def next_number(self) -> int:
        """The number for a new entry."""
        return max(self._entries, default=0) + 1

    def read_targets(self, entries: Collection[Exclusion]) -> dict[Exclusion, ExclusionTargets]:
        """Return the targets of `entries`, omitting those that are unknown, as in a copy of a part of the screen."""
        records = {entry: self._index[entry.number] for entry in entries if self._is_indexed(entry)}
        unindexed = [entry for entry in entries if entry not in records]
        keys = [_get_record_key(entry.number) for entry in unindexed]
        records |= zip(unindexed, self._snapshot.read_records(keys), strict=True)
        with self._snapshot.storage.wrap_decode_errors("the record of exclusions", "Restore it from a copy."):
            return {
                entry: ExclusionTargets.from_record(record, self._response_shape)
                for entry, record in records.items()
                if record and _fits_within(record["shape"], self._response_shape)
            }

    def find_overlapping(self, targets: ExclusionTargets) -> dict[Exclusion, ExclusionTargets]:
        """Return the active exclusions that mask any of `targets`, oldest first.

        The mask counts how often each point is excluded, so the search ends once that many matches are found.
        """
        candidates = self._read_control_exclusions() if targets.control_weights else {}
        points = ExclusionTargets(targets.response_shape, targets.flat_indices, {})
        missing_count = self._read_mask_counts(targets).sum() - sum(map(points.count_overlap, candidates.values()))
        bounds = targets.bounds
        unread = [
            entry for entry in self.active_entries if entry not in candidates and self._may_overlap(entry, bounds)
        ]
        unread.sort(key=self._is_indexed, reverse=True)
        for batch in batched(unread, RECORD_BATCH_SIZE, strict=False):
            if missing_count <= 0:
                break
            batch_targets = self.read_targets(batch)
            missing_count -= sum(map(points.count_overlap, batch_targets.values()))
            candidates |= batch_targets
        overlapping = [entry for entry, candidate in candidates.items() if candidate.count_overlap(targets)]
        return {entry: candidates[entry] for entry in sorted(overlapping, key=lambda entry: entry.number)}

    def read_masked_control_weights(self) -> dict[int, float]:
        """Return the original weight of each control well that an active exclusion masks."""
        all_targets = self._read_control_exclusions().values()
        return {well: weight for targets in all_targets for well, weight in targets.control_weights.items()}

    def add_entry(self, entry: Exclusion, targets: ExclusionTargets, screen: Screen) -> None:
        """Record a new exclusion, and mask its points."""
        self._entries[entry.number] = entry
        self._index[entry.number] = targets.to_index_entry()
        self._snapshot.write_record(_get_record_key(entry.number), targets.to_record())
        if not self._snapshot.has_node(EXCLUSION_COUNT_VARIABLE):
            self._create_mask(screen)
        self._write_mask_counts(targets, self._read_mask_counts(targets) + 1)

    def undo_entry(self, undone_entry: Exclusion, targets: ExclusionTargets | None) -> None:
        """Replace an entry with its undone version, and unmask its points."""
        if targets is None or not (counts := self._read_mask_counts(targets)).all():
            raise StoreError(
                f"Cannot undo exclusion {undone_entry.number}: {self._snapshot.storage} no longer has its points where "
                "they were recorded. If this is a copy, undo it in the original store."
            )
        self._entries[undone_entry.number] = undone_entry
        self._write_mask_counts(targets, counts - 1)

    def write_records(self) -> None:
        """Write the log and its index, and delete the mask if nothing is excluded."""
        snapshot = self._snapshot
        snapshot.write_record(EXCLUSIONS_KEY, [vars(entry) for entry in self.entries])
        if not snapshot.has_node(EXCLUSION_COUNT_VARIABLE):
            return
        index = [self._index.get(entry.number, {}) | vars(entry) for entry in self.active_entries]
        # A copy from an older format may have a mask without entries, and keeps it.
        if not index and _is_all_zero(snapshot.open_array(EXCLUSION_COUNT_VARIABLE)):
            snapshot.remove_nodes(EXCLUSION_COUNT_VARIABLE)
            snapshot.set_coordinate(EXCLUSION_COUNT_VARIABLE, is_coordinate=False)
        else:
            attributes = snapshot.get_attributes(EXCLUSION_COUNT_VARIABLE) | {INDEX_ATTRIBUTE: json.dumps(index)}
            snapshot.set_attributes(EXCLUSION_COUNT_VARIABLE, attributes)

    @cached_property
    def _index(self) -> dict[int, dict[str, Any]]:
        with self._snapshot.wrap_metadata_errors():
            text = self._snapshot.get_attributes(EXCLUSION_COUNT_VARIABLE).get(INDEX_ATTRIBUTE, "[]")
            return {record["number"]: record for record in json.loads(text)}

    @cached_property
    def _response_shape(self) -> tuple[int, ...]:
        return self._snapshot.open_array("response").shape

    def _is_indexed(self, entry: Exclusion) -> bool:
        return "deltas" in self._index.get(entry.number, ())

    def _may_overlap(self, entry: Exclusion, bounds: list[tuple[int, int]]) -> bool:
        """Return False if the index shows that no point of `entry` lies within `bounds`."""
        ranges = zip(self._index.get(entry.number, {}).get("bounds", ()), bounds, strict=False)
        return entry.points > 0 and all(low <= last and first <= high for (first, last), (low, high) in ranges)

    def _read_control_exclusions(self) -> dict[Exclusion, ExclusionTargets]:
        return self.read_targets([entry for entry in self.active_entries if entry.control_wells])

    def _create_mask(self, screen: Screen) -> None:
        chunks = dict(screen.response.sizes) | dict(zip(screen.curve_dims, get_input_chunk_shape(screen), strict=True))
        zeros = np.broadcast_to(np.uint16(0), screen.response.shape)
        template = xr.Variable(screen.response.dims, zeros, {"long_name": MASK_LONG_NAME})
        self._snapshot.create_array(EXCLUSION_COUNT_VARIABLE, template, tuple(chunks.values()), fill_value=0)
        self._snapshot.set_coordinate(EXCLUSION_COUNT_VARIABLE)

    def _read_mask_counts(self, targets: ExclusionTargets) -> IntArray:
        if not (len(targets.flat_indices) and self._snapshot.has_node(EXCLUSION_COUNT_VARIABLE)):
            return np.zeros(len(targets.flat_indices), np.int64)
        mask = self._snapshot.open_array(EXCLUSION_COUNT_VARIABLE)
        description = f"a chunk of `{EXCLUSION_COUNT_VARIABLE}`"
        with self._snapshot.storage.wrap_decode_errors(description, "Restore it from a copy."):
            return np.asarray(mask.vindex[targets.indices], np.int64)

    def _write_mask_counts(self, targets: ExclusionTargets, counts: IntArray) -> None:
        """Only the chunks that hold these points are written."""
        if len(counts):
            self._snapshot.open_array(EXCLUSION_COUNT_VARIABLE).vindex[targets.indices] = counts


def _get_record_key(number: int) -> str:
    return f"{RECORDS_PREFIX}/exclusions/{number}.json"


def _fits_within(recorded_shape: Iterable[int], shape: tuple[int, ...]) -> bool:
    recorded_shape = tuple(recorded_shape)
    return len(recorded_shape) == len(shape) and bool(np.less_equal(recorded_shape, shape).all())


def _is_all_zero(array: zarr.Array) -> bool:
    chunks = BlockGrid(array.shape, array.chunks)
    return not any(np.any(array[chunks.get_region(chunk)]) for chunk in range(len(chunks)))
