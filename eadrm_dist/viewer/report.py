"""The report: the page as one offline file, with the data of a selection of the curves embedded in it."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from eadrm_dist.analysis.options import DEFAULT_RANKING_ORDER
from eadrm_dist.core.output_files import replace_atomically
from eadrm_dist.core.packed_labels import PACKED_LABELS_VARIABLE
from eadrm_dist.core.points import IntArray
from eadrm_dist.core.screen import Screen
from eadrm_dist.core.temporary_directories import create_temporary_directory
from eadrm_dist.errors import SettingsError
from eadrm_dist.tables.formats import FilePath, get_suffix
from eadrm_dist.tables.writing import export
from eadrm_dist.viewer import DEFAULT_MAX_REPORT_CURVES
from eadrm_dist.viewer.curve_data import serialise_curves
from eadrm_dist.viewer.encoding import Json
from eadrm_dist.viewer.page import ScreenPage
from eadrm_dist.viewer.plot_data import (
    SCATTER_SPECS,
    serialise_markers,
    serialise_plate_maps,
    serialise_plate_summaries,
)
from eadrm_dist.viewer.screen_index import ScreenIndex
from eadrm_dist.viewer.tables import WARNING_BANNERS

HTML_SUFFIXES = (".html", ".htm")
POINT_BUDGET_PER_CURVE = 50
# The largest fractions of a report that the curves of the banners, and the best hits, may fill.
MAX_WARNED_FRACTION = 0.5
MAX_HIT_FRACTION = 0.6
MAX_REPLICATE_GROUP_FRACTION = 0.25  # the curves of a larger group are selected singly
MAX_BATCH_POINTS = 2**22  # padding included
MAX_LISTED_PLATES = 5_000
MAX_MAPPED_WELLS = 100_000


def report(
    fitted: xr.Dataset,
    path: FilePath,
    *,
    title: str | None = None,
    curves: int = DEFAULT_MAX_REPORT_CURVES,
    by: str = DEFAULT_RANKING_ORDER,
) -> int:
    """Write one HTML file that works offline. Its counts, its shading and its heat map cover the whole screen.

    Parameters
    ----------
    path
        The output file, whose name ends in `.html`.
    title
        The page's heading.
    curves
        The maximum number of curves. Of a larger screen, the file holds the curves that it warns of, the best hits and
        a random sample of the rest, each with its replicates.
    by
        The order that ranks the hits, as in `top_hits`.

    Returns
    -------
    int
        The number of curves in the file.

    Examples
    --------
    >>> fitted.eadrm.report("report.html", title="Pilot screen")
    48
    """
    if get_suffix(path) not in HTML_SUFFIXES:
        raise SettingsError(f"Cannot write a report to {path}: end the name with .html.")
    if not isinstance(curves, int | np.integer) or curves < 1:
        raise SettingsError(f"Expected curves to be an integer >= 1, got {curves!r}.")
    with replace_atomically(path) as temporary_path:
        page = ScreenPage(ScreenIndex(fitted, by), title or "Dose-response screen")
        rows = _select_rows(page, curves)
        temporary_path.write_text(page.render_html(_build_excerpt(page, rows)))
    return len(rows)


def export_download(curves: xr.Dataset, path: Path) -> None:
    """Export `curves` as the page's download. It has no packed labels, so `export` need not advise how to add them."""
    export(curves.drop_vars(PACKED_LABELS_VARIABLE, errors="ignore"), path)


def _select_rows(page: ScreenPage, max_curves: int) -> IntArray:
    """Select the curves of the banners, the best hits and a random sample, each with its replicates.

    The selection has two budgets: `max_curves`, and a total number of points.
    """
    index = page.index
    point_counts = index.results["n_points"] + index.results["excluded_count"]
    max_points = POINT_BUDGET_PER_CURVE * max(max_curves, DEFAULT_MAX_REPORT_CURVES)
    all_rows = np.arange(index.curve_count)
    if index.curve_count <= max_curves and point_counts.sum() <= max_points:
        return all_rows

    budget = np.array([max_curves, max_points])
    groups = index.labels.compute_replicate_groups(all_rows)
    is_oversized = (_sum_group_costs(groups, point_counts) > MAX_REPLICATE_GROUP_FRACTION * budget).any(axis=1)
    groups = np.where(is_oversized[groups], len(is_oversized) + all_rows, groups)
    costs = _sum_group_costs(groups, point_counts)

    is_warned = np.any([page.curve_table.predicates[name]() for name in WARNING_BANNERS], axis=0)
    rows_by_rank = np.argsort(index.ranks, kind="stable")
    is_selected = np.zeros(len(costs), bool)
    for rows, max_fraction in (
        (rows_by_rank[is_warned[rows_by_rank]], MAX_WARNED_FRACTION),
        (rows_by_rank[: np.isfinite(index.ranks).sum()], MAX_HIT_FRACTION),
        (np.random.default_rng(0).permutation(index.curve_count), 1),
    ):
        remaining = np.minimum(np.round(max_fraction * budget), budget - costs[is_selected].sum(axis=0))
        candidates = pd.unique(groups[rows][~is_selected[groups[rows]]])[:max_curves]
        for group in candidates:
            if (costs[group] <= remaining).all():
                is_selected[group] = True
                remaining -= costs[group]
    return np.flatnonzero(is_selected[groups])


def _sum_group_costs(groups: IntArray, point_counts: IntArray) -> np.ndarray:
    """Return the number of curves and the number of points of each group, as two columns."""
    return np.column_stack([np.bincount(groups), np.bincount(groups, point_counts)])


def _build_excerpt(page: ScreenPage, rows: IntArray) -> Json:
    """Collect every answer that the viewer's server could give about the curves at `rows`."""
    index = page.index
    batch_size = max(1, MAX_BATCH_POINTS // max(Screen.from_dataset(index.fitted).points_per_curve, 1))
    serialised_curves = []
    csv_records = []
    for batch_rows in np.split(rows, range(batch_size, len(rows), batch_size)):
        curves = index.load_curves(batch_rows)
        serialised_curves += serialise_curves(index, batch_rows, curves)
        csv_header, *batch_records = _format_csv_records(curves)
        csv_records += batch_records
    excerpt: Json = {
        "tables": {"curves": page.curve_table.serialise_rows(rows)},
        "curves": serialised_curves,
        "replicateGroups": index.labels.compute_replicate_groups(rows).tolist(),
        "markers": {name: serialise_markers(index, spec, rows) for name, spec in SCATTER_SPECS.items()},
        "csvHeader": csv_header,
        "csvRecords": csv_records,
        "hitCount": int(index.results["active"][rows].sum()),
    }
    if page.plate_table and index.plate_quality is not None:
        worst_first = index.plate_quality.index.to_numpy()
        curve_plates = index.plate_wells.plates[np.isin(index.plate_wells.rows, rows)]
        listed_plates = np.union1d(worst_first[:MAX_LISTED_PLATES], curve_plates)
        wells_per_plate = (index.plate_wells.well_counts.sum() + index.fitted.sizes["controls"]) / len(worst_first)
        mapped_plates = worst_first[: min(MAX_LISTED_PLATES, max(1, int(MAX_MAPPED_WELLS / wells_per_plate)))]
        excerpt["tables"]["plates"] = page.plate_table.serialise_rows(listed_plates)
        excerpt |= {
            "plates": serialise_plate_summaries(index, listed_plates, rows),
            "plateMaps": serialise_plate_maps(index, mapped_plates),
            "mappedPlates": mapped_plates.tolist(),
        }
    return excerpt


def _format_csv_records(curves: xr.Dataset) -> list[str]:
    """Return the header and the records of the CSV export of `curves`. A record spans lines if a label does."""
    with create_temporary_directory() as directory:
        path = directory / "curves.csv"
        export_download(curves, path)
        lines = list(io.StringIO(path.read_bytes().decode(), newline=""))
    reader = csv.reader(lines)
    ends = [reader.line_num for _ in reader]
    return ["".join(lines[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
