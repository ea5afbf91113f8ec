"""`Dataset.eadrm`: the package's functions as methods."""

from collections.abc import Callable
from types import MethodType
from typing import Concatenate

import xarray as xr

from eadrm_dist.analysis.associations import scan_associations
from eadrm_dist.analysis.comparison import compare_groups
from eadrm_dist.analysis.curve_classes import curve_class
from eadrm_dist.analysis.derived import derive
from eadrm_dist.analysis.doses import auc, benchmark_dose, ec, ic, pec50, pic50
from eadrm_dist.analysis.hits import call_hits, summary, top_hits
from eadrm_dist.analysis.prediction import point_weights, predict, residuals
from eadrm_dist.analysis.ratios import potency_ratio
from eadrm_dist.analysis.replicates import combine_replicates
from eadrm_dist.analysis.selection import reshape, select
from eadrm_dist.analysis.uncertainty import band, lack_of_fit, standard_errors
from eadrm_dist.api import fit
from eadrm_dist.core.packed_labels import unpack_labels
from eadrm_dist.plots.associations import plot_associations
from eadrm_dist.plots.comparisons import plot_groups, plot_heatmap
from eadrm_dist.plots.curves import plot_curve, plot_grid, plot_overlay
from eadrm_dist.plots.diagnostics import plot_candidates, plot_history, plot_prior
from eadrm_dist.plots.dispatch import plot, save_plot
from eadrm_dist.plots.overview import plot_models, plot_potency, plot_screen, plot_volcano
from eadrm_dist.plots.plates import plot_plates, plot_z_prime
from eadrm_dist.store.legacy_formats import upgrade_metadata
from eadrm_dist.tables.writing import export, to_table
from eadrm_dist.viewer.report import report


class Method[**P, R]:
    """A descriptor that binds a function's first argument to the accessor's Dataset, keeping its signature and docs."""

    def __init__(self, function: Callable[Concatenate[xr.Dataset, P], R]) -> None:
        self._function: Callable[..., R] = function

    def __get__(self, accessor: Accessor | None, owner: type | None = None) -> Callable[P, R]:
        return self._function if accessor is None else MethodType(self._function, upgrade_metadata(accessor._dataset))


class Accessor:
    """Fit a screen, and explore its results. Per-curve results are Dask-backed if the screen is.

    xarray attaches this at run time as `fitted.eadrm`. For a type checker, write `Accessor(fitted)`, which is the same.
    """

    fit = Method(fit)
    call_hits = Method(call_hits)

    summary = Method(summary)
    top_hits = Method(top_hits)
    select = Method(select)
    reshape = Method(reshape)
    unpack_labels = Method(unpack_labels)

    predict = Method(predict)
    residuals = Method(residuals)
    point_weights = Method(point_weights)
    ec = Method(ec)
    ic = Method(ic)
    pec50 = Method(pec50)
    pic50 = Method(pic50)
    auc = Method(auc)
    standard_errors = Method(standard_errors)
    band = Method(band)
    benchmark_dose = Method(benchmark_dose)
    lack_of_fit = Method(lack_of_fit)
    curve_class = Method(curve_class)
    derive = Method(derive)

    combine_replicates = Method(combine_replicates)
    compare_groups = Method(compare_groups)
    potency_ratio = Method(potency_ratio)
    scan_associations = Method(scan_associations)

    plot = Method(plot)
    plot_curve = Method(plot_curve)
    plot_grid = Method(plot_grid)
    plot_overlay = Method(plot_overlay)
    plot_candidates = Method(plot_candidates)
    plot_history = Method(plot_history)
    plot_screen = Method(plot_screen)
    plot_potency = Method(plot_potency)
    plot_volcano = Method(plot_volcano)
    plot_models = Method(plot_models)
    plot_prior = Method(plot_prior)
    plot_heatmap = Method(plot_heatmap)
    plot_groups = Method(plot_groups)
    plot_associations = Method(plot_associations)
    plot_plates = Method(plot_plates)
    plot_z_prime = Method(plot_z_prime)

    to_table = Method(to_table)
    export = Method(export)
    save_plot = Method(save_plot)
    report = Method(report)

    def __init__(self, dataset: xr.Dataset) -> None:
        self._dataset = dataset

    def __repr__(self) -> str:
        methods = (name for name, member in vars(Accessor).items() if isinstance(member, Method))
        return f"<Dataset.eadrm: {', '.join(methods)}>"
