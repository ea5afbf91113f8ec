"""The viewer's answers to the page's requests. In a report, `assets/sources.js` gives the same answers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from eadrm_dist.errors import InputError, StoreError
from eadrm_dist.viewer.curve_data import MAX_OVERLAID_CURVES, MAX_REPLICATES, serialise_curves
from eadrm_dist.viewer.encoding import Json
from eadrm_dist.viewer.page import ScreenPage
from eadrm_dist.viewer.plot_data import (
    SCATTER_SPECS,
    select_markers,
    serialise_markers,
    serialise_plate_maps,
    serialise_plate_summaries,
)
from eadrm_dist.viewer.report import export_download
from eadrm_dist.viewer.screen_index import ScreenIndex
from eadrm_dist.viewer.stored_screen import StoredScreen
from eadrm_dist.viewer.table_query import Query

MAX_LISTED_EXCLUSIONS = 200


class ViewerSession:
    """Serves `fitted`, ranked by the order `by`. With its `store`, it follows changes there and can exclude points."""

    def __init__(self, fitted: xr.Dataset, title: str, by: str, store: StoredScreen | None = None) -> None:
        self.store = store
        self.page = ScreenPage(ScreenIndex(fitted, by), title)
        self._ranking_name = by
        self._outside_change_count = 0

    def render_page(self) -> str:
        """Return the page's HTML."""
        self._follow_store()
        return self.page.render_html(status=self.get_status(), read_only_reason=self._get_read_only_reason())

    def get_status(self) -> Json:
        """Return the state of the store, which accompanies every answer."""
        return {
            "isStale": bool(self.store and self.store.is_stale),
            "hasOutsideEdits": bool(self.store and self.store.has_outside_edits),
            "outsideChangeCount": self._outside_change_count,
            "hitCount": int(np.count_nonzero(self.page.index.results["active"])),
        }

    def get_rows(self, table: str, query: Json, page: int = 1) -> Json:
        """Return one `page` of the rows of `table` ("curves" or "plates") that match `query`."""
        self._follow_store()
        selected_table = {"curves": self.page.curve_table, "plates": self.page.plate_table}[table]
        if selected_table is None:
            raise KeyError(table)
        return selected_table.get_page(Query(**query), page)

    def get_markers(self, plot: str, query: Json, domain: list[list[float]]) -> Json:
        """Return the markers of the scatter `plot` for the curves that match `query` and lie within `domain`."""
        row_mask = self.page.curve_table.match_rows(Query(**query)).mask
        return select_markers(self.page.index, SCATTER_SPECS[plot], row_mask, np.array(domain, float))

    def get_curves(self, rows: Sequence[int], focus: int) -> Json:
        """Return the curves at `rows`, the plates and exclusions of `focus`, and the replicates of a single curve."""
        self._follow_store()
        index = self.page.index
        rows = [self._validate_row(row) for row in rows[:MAX_OVERLAID_CURVES]]
        replicate_rows = index.labels.find_replicates(rows[0]).tolist() if len(rows) == 1 else []
        loaded_rows = np.array([*rows, *replicate_rows[:MAX_REPLICATES]])
        curves = serialise_curves(index, loaded_rows, index.load_curves(loaded_rows))
        plates = np.array(
            [plate for plate in dict.fromkeys(curves[rows.index(focus)]["points"].get("plate", [])) if plate >= 0]
        )
        return {
            "curves": curves[: len(rows)],
            "replicates": curves[len(rows) :],
            "replicateCount": len(replicate_rows),
            "markers": {name: serialise_markers(index, spec, np.array(rows)) for name, spec in SCATTER_SPECS.items()},
            "plates": list(serialise_plate_summaries(index, plates).values()) if len(plates) else [],
            "exclusions": self.store.describe_exclusions(focus) if self.store else [],
        }

    def get_plate(self, index: int) -> Json:
        """Return the summary and the map of the plate at `index`."""
        self._follow_store()
        plates = np.arange(self.page.index.fitted.sizes["plates"])[[index]]
        plate_map = serialise_plate_maps(self.page.index, plates).get(index)
        return serialise_plate_summaries(self.page.index, plates)[index] | {"map": plate_map}

    def get_exclusions(self) -> Json:
        """Return the number of exclusions in force, and descriptions of the latest."""
        descriptions = self.store.describe_exclusions() if self.store else []
        return {"count": len(descriptions), "descriptions": descriptions[:MAX_LISTED_EXCLUSIONS]}

    def exclude_point(
        self, row: int, point: int, reason: str = "", undo: bool = False, outside_change_count: int = 0
    ) -> Json:
        """Exclude or restore `point` of the curve at `row`, refit that curve, and return the exclusions.

        `outside_change_count` is that of the status with which the page received the curve. After a later append or
        import, `row` and `point` may index another measurement, so the request is refused.
        """
        store = self._require_writable_store()
        if outside_change_count != self._outside_change_count:
            raise InputError(
                "Another command changed the store after this curve was drawn, so the point was left as it is. "
                "Check the curve, and choose the point again."
            )
        index = self.page.index
        row = self._validate_row(row)
        curve = store.exclude_point(row, index.load_curves(np.array([row])), point, reason, undo)
        index.update_curve(store.fitted, row, curve)
        self.page = ScreenPage(index, self.page.title)  # discards the tables' cached orders and matches
        return self.get_exclusions()

    def refit_store(self) -> Json:
        """Bring the store's results up to date, and return the exclusions."""
        store = self._require_writable_store()
        if store.is_stale:
            store.refit_store()
            self._rebuild_index(store.fitted)
        return self.get_exclusions()

    def prepare_download(self) -> Json:
        """Refit the store if its results are stale, or raise `StoreError` if the viewer may not."""
        self._follow_store()
        if self.store and self.store.is_stale:
            if self._get_read_only_reason():
                raise StoreError(
                    "Another command has changed the store, so its results are out of date and cannot be downloaded. "
                    "Run `eadrm fit` on the store first."
                )
            self.refit_store()
        return {}

    def export_rows(self, query: Json, path: Path) -> None:
        """Write the current results of the curves that match `query` to `path`."""
        self.prepare_download()
        export_download(self.page.index.select_for_export(self.page.curve_table.find_rows(Query(**query))), path)

    def _follow_store(self) -> None:
        """Rebuild the index if another program has changed the store."""
        if self.store and self.store.reload_if_changed():
            self._outside_change_count += 1
        if self.store and self.page.index.source is not self.store.fitted:
            self._rebuild_index(self.store.fitted)

    def _rebuild_index(self, fitted: xr.Dataset) -> None:
        self.page = ScreenPage(ScreenIndex(fitted, self._ranking_name), self.page.title)

    def _validate_row(self, row: int) -> int:
        if row not in range(self.page.index.curve_count):
            raise InputError(f"The screen has no curve at position {row}. The address may be that of another screen.")
        return row

    def _get_read_only_reason(self) -> str:
        if self.store is None:
            return "To exclude points, first fit the table into a store."
        return self.store.get_read_only_reason()

    def _require_writable_store(self) -> StoredScreen:
        self._follow_store()
        if (reason := self._get_read_only_reason()) or self.store is None:
            raise InputError(reason)
        return self.store
