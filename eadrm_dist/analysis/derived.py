"""`derive`: derived values as additional variables of a fitted screen, for export as columns."""

from collections.abc import Iterator
from typing import Any

import xarray as xr

from eadrm_dist.analysis.curve_classes import curve_class
from eadrm_dist.analysis.curvewise import annotate_array
from eadrm_dist.analysis.doses import auc, benchmark_dose, ec, ic, pec50, pic50
from eadrm_dist.analysis.options import DerivedOptions
from eadrm_dist.analysis.prediction import predict
from eadrm_dist.analysis.uncertainty import LIMIT_DESCRIPTIONS, lack_of_fit, standard_errors
from eadrm_dist.core.schema import RESULT_ATTRIBUTE, is_result
from eadrm_dist.errors import InputError


@DerivedOptions.document_keywords
def derive(fitted: xr.Dataset, **options: Any) -> xr.Dataset:
    """Add derived values to a fitted screen, so that they become columns of its table.

    Returns
    -------
    xarray.Dataset
        The fitted screen, with a variable for each value that `options` requests.

    Examples
    --------
    >>> fitted.eadrm.derive(ec=[10, 90]).eadrm.to_table().filter(regex="ec[19]0").columns.tolist()
    ['ec10', 'ec10_relation', 'ec90', 'ec90_relation']
    """
    arrays = _iter_derived_arrays(fitted, DerivedOptions.from_keywords(options))
    variables = {str(array.name): array.variable for array in arrays}
    for name, variable in variables.items():
        if name in fitted.variables and not is_result(name, fitted[name].attrs):
            raise InputError(f"The screen has its own {name!r}, and a derived value takes that name. Rename it first.")
        variable.attrs[RESULT_ATTRIBUTE] = name  # so that a refit drops it
    return fitted.assign(variables)


def _iter_derived_arrays(fitted: xr.Dataset, options: DerivedOptions) -> Iterator[xr.DataArray]:
    """Yield each array that `options` requests, under its column name."""
    extrapolate = options.extrapolate
    for percent in options.ec:
        yield from _iter_potency_columns(ec(fitted, percent, extrapolate, limits=options.limits), extrapolate)
    for level in options.ic:
        yield from _iter_potency_columns(ic(fitted, level, extrapolate, limits=options.limits), extrapolate)
    if options.pec50:
        yield from _iter_potency_columns(pec50(fitted, extrapolate), extrapolate)
    if options.pic50:
        yield from _iter_potency_columns(pic50(fitted), is_extrapolated=False)
    for dose in options.predict:
        yield predict(fitted, dose).rename(f"response_at_{dose:g}")
    if options.auc_range:
        yield auc(fitted, *options.auc_range).rename("auc_{:g}_to_{:g}".format(*options.auc_range))
    if options.standard_errors:
        yield from (error.rename(f"{name}_se") for name, error in standard_errors(fitted).items())
    if options.lack_of_fit:
        yield lack_of_fit(fitted)
    benchmark_arguments = _drop_none_values(
        sds=options.bmr_sds,
        change=options.bmr_change,
        percent=options.bmr_percent,
        extra_risk=options.bmr_extra_risk,
        confidence=options.bmd_confidence,
    )
    if options.bmd or benchmark_arguments:
        yield from benchmark_dose(fitted, **benchmark_arguments, extrapolate=extrapolate).values()
    class_arguments = _drop_none_values(
        sds=options.class_sds,
        sd_percent=options.class_sd_percent,
        good_r2=options.class_r2,
        full_effect=options.class_full_effect,
    )
    if options.curve_class or class_arguments:
        yield curve_class(fitted, **class_arguments)


def _iter_potency_columns(potency: xr.DataArray, is_extrapolated: bool) -> Iterator[xr.DataArray]:
    """Yield `potency`, its relation unless it is extrapolated, and its limits if it has any."""
    name = f"{potency.name}_extrapolated" if is_extrapolated else potency.name
    yield potency.rename(name)
    if not is_extrapolated:
        yield annotate_array(potency["relation"], f"relation of the true value to {name}").rename(f"{name}_relation")
    yield from (potency[limit].rename(f"{name}_{limit}") for limit in LIMIT_DESCRIPTIONS if limit in potency.coords)


def _drop_none_values(**arguments: float | None) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}
