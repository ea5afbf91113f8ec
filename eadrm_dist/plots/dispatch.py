"""Choosing a plot by its name or by the number of curves, and saving plots to files."""

import inspect
import logging
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.backends.backend_pdf import PdfPages

from eadrm_dist.analysis.selection import select, select_curves_by_index
from eadrm_dist.core.blockwise import count_curves
from eadrm_dist.core.output_files import CREATOR_SIGNATURE, check_output_path, replace_atomically
from eadrm_dist.errors import InputError, SettingsError, import_optional_dependency
from eadrm_dist.option_types import make_unknown_name_error
from eadrm_dist.plots.associations import is_association_scan, plot_associations
from eadrm_dist.plots.comparisons import plot_groups, plot_heatmap
from eadrm_dist.plots.curves import SELECT_FEWER_HINT, SERIES_STYLES, plot_curve, plot_grid, plot_overlay
from eadrm_dist.plots.diagnostics import plot_candidates, plot_history, plot_prior
from eadrm_dist.plots.overview import plot_models, plot_potency, plot_screen, plot_volcano
from eadrm_dist.plots.plates import plot_plates, plot_z_prime
from eadrm_dist.tables.formats import FilePath, get_suffix

logger = logging.getLogger(__name__)

PLOT_FUNCTIONS: Mapping[str, Callable[..., Axes | np.ndarray]] = frozendict(
    curve=plot_curve,
    grid=plot_grid,
    overlay=plot_overlay,
    candidates=plot_candidates,
    history=plot_history,
    screen=plot_screen,
    potency=plot_potency,
    volcano=plot_volcano,
    models=plot_models,
    heatmap=plot_heatmap,
    groups=plot_groups,
    plates=plot_plates,
    z_prime=plot_z_prime,
    prior=plot_prior,
    associations=plot_associations,
)
MAX_CURVES_IN_NEW_FIGURE: Mapping[str, float] = frozendict(curve=1, overlay=6, grid=36, screen=np.inf)
MAX_CURVES_IN_EXISTING_AXES: Mapping[str, float] = frozendict(curve=1, overlay=len(SERIES_STYLES), volcano=np.inf)

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
DPI = 200
CURVES_PER_PAGE = frozendict(curve=1, candidates=1, grid=16)
MAX_PAGES = 1_000
# Text is saved as text and not as outlines, so that a figure can be edited for a paper.
EDITABLE_TEXT_RC_PARAMS = frozendict({"svg.fonttype": "none", "pdf.fonttype": 42})


def plot(
    fitted: xr.Dataset, /, *, label: str | None = None, ax: Axes | None = None, **labels: object
) -> Axes | np.ndarray:
    """Plot one curve in full, up to 6 overlaid, up to 36 in a grid, and more as an overview of the screen.

    Parameters
    ----------
    label
        The label that names the curves. Default: their names.
    ax
        The axes to draw on. An overlay then replaces the grid, and the volcano plot replaces the overview.
    **labels
        The curves to plot, as `select` takes them. Default: all.

    Returns
    -------
    Axes, or ndarray of Axes

    Examples
    --------
    >>> fitted.eadrm.plot(compound="X", label="cell_line")
    """
    if is_association_scan(fitted):
        return plot_associations(fitted.sel(labels), ax=ax)
    selection = select(fitted, **labels)
    max_curves = MAX_CURVES_IN_NEW_FIGURE if ax is None else MAX_CURVES_IN_EXISTING_AXES
    kind = choose_plot_kind(count_curves(selection), max_curves)
    options = {"ax": ax, "label": None if kind in ("screen", "volcano") else label}
    return PLOT_FUNCTIONS[kind](selection, **{name: value for name, value in options.items() if value is not None})


def choose_plot_kind(curve_count: int, max_curves: Mapping[str, float] = MAX_CURVES_IN_NEW_FIGURE) -> str:
    """Return the first kind of plot whose entry in `max_curves` is at least `curve_count`."""
    return next(kind for kind, limit in max_curves.items() if curve_count <= limit)


def save_plot(fitted: xr.Dataset, path: FilePath, kind: str | None = None, **options: object) -> int:
    """Write a plot as PNG, SVG or PDF.

    Parameters
    ----------
    path
        The file. In a PDF, the kinds `curve`, `candidates` and `grid` run over as many pages as the curves need.
    kind
        The name of a plot's function, without `plot_`. Default: what `plot` would draw.
    **options
        Passed to that function.

    Returns
    -------
    int
        The number of pages.

    Examples
    --------
    >>> fitted.eadrm.save_plot("auc.png", "heatmap", value="auc")
    1
    """
    kind = kind or ("associations" if is_association_scan(fitted) else choose_plot_kind(count_curves(fitted)))
    if kind not in PLOT_FUNCTIONS:
        raise make_unknown_name_error("kind of plot", kind, PLOT_FUNCTIONS)
    draw = PLOT_FUNCTIONS[kind]
    # Evaluating the annotations would import matplotlib, which may not be installed.
    for name in options.keys() - inspect.signature(draw, annotation_format=Format.STRING).parameters.keys():
        raise SettingsError(f"A plot of the kind {kind} takes no {name}. Leave that out, or choose another kind.")
    if kind == "groups" and "by" not in options:
        raise SettingsError("A plot of groups needs the label that defines them, such as by='tissue' (--by tissue).")

    pages = _iter_pages(fitted, kind) if get_suffix(path) == ".pdf" else [fitted]
    return save_pages(path, lambda page: draw(page, **options), pages)


def check_plot_path(path: FilePath) -> None:
    """Raise an error unless matplotlib is installed and a plot can be written to `path`."""
    if get_suffix(path) not in PLOT_SUFFIXES:
        raise SettingsError(f"Cannot write a plot to {path}: end the name with one of {', '.join(PLOT_SUFFIXES)}.")
    import_optional_dependency("matplotlib.pyplot", "plot")
    check_output_path(path)


def save_pages(path: FilePath, draw: Callable[[xr.Dataset], Axes | np.ndarray], pages: Iterable[xr.Dataset]) -> int:
    """Write the figure of `draw(page)` for each of `pages`, and return their count. Only a PDF takes several."""
    check_plot_path(path)
    pyplot = import_optional_dependency("matplotlib.pyplot", "plot")
    file_format = get_suffix(path).removeprefix(".")
    metadata = {"Creator": CREATOR_SIGNATURE}

    def write_page(page: xr.Dataset, target: Path | PdfPages) -> None:
        figure = np.array(draw(page), ndmin=1)[0].figure
        try:
            figure.savefig(target, dpi=DPI, format=file_format, metadata=metadata)
        finally:
            pyplot.close(figure)

    with replace_atomically(path) as temporary_path, pyplot.rc_context(EDITABLE_TEXT_RC_PARAMS):
        if file_format != "pdf":
            write_page(next(iter(pages)), temporary_path)
            return 1
        with PdfPages(temporary_path, metadata=metadata) as document:
            for page in pages:
                write_page(page, document)
            return document.get_pagecount()


def _iter_pages(fitted: xr.Dataset, kind: str) -> Iterator[xr.Dataset]:
    """Yield the curves of each page of a PDF of `kind`."""
    if kind not in CURVES_PER_PAGE or (curve_count := count_curves(fitted)) <= CURVES_PER_PAGE[kind]:
        yield fitted
        return
    starts = range(0, curve_count, CURVES_PER_PAGE[kind])
    if len(starts) > MAX_PAGES:
        raise InputError(
            f"{curve_count:,} curves would fill {len(starts):,} pages; the limit is {MAX_PAGES:,}. {SELECT_FEWER_HINT}"
        )
    logger.info("Drawing %s curves on %s pages.", f"{curve_count:,}", f"{len(starts):,}")
    curves = select_curves_by_index(fitted, np.arange(curve_count)).compute()
    for start in starts:
        yield curves.isel(curve=slice(start, start + starts.step))
