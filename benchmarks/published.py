"""Hit calls, potencies and curve classes beside those that the authors of public screens published.

    python -m benchmarks.published DATA

DATA holds `screens/NAME.parquet` and `published/NAME.parquet` for ncats_cmt1a, pubchem_aid644 and cc_ctrp. For
toxcast_acea_ar and tox21_era it holds the screens alone, which R's tcplfit2 fits here, in some minutes.
"""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import xarray as xr

import eadrm_dist as ed
from benchmarks.peers.tools import MissingPeerError, require_r_package
from eadrm_dist.analysis.derived import derive


def fit_points(points: pd.DataFrame) -> xr.Dataset:
    """Fit a long table of `points`, with the outliers masked that were masked in the published fits."""
    points = points.assign(point=points.groupby("curve").cumcount(), weight=1.0 - points.get("masked", False))
    return ed.fit(points.set_index(["curve", "point"])[["dose", "response", "weight"]].to_xarray())


def fit_and_join_published(
    data_directory: Path, name: str, published_values: pd.DataFrame | None = None, **derived: Any
) -> pd.DataFrame:
    """Fit the screen `name`. Return each curve's results, its dose range, and the published or the given columns."""
    points = pd.read_parquet(data_directory / "screens" / f"{name}.parquet")
    fitted = derive(fit_points(points), **derived)
    results = fitted[[name for name, variable in fitted.items() if variable.dims == ("curve",)]]
    dose_range = points.query("dose > 0").groupby("curve").dose.agg(min_dose="min", max_dose="max")
    published = (
        pd.read_parquet(data_directory / "published" / f"{name}.parquet")
        if published_values is None
        else published_values
    )
    click.echo(f"\n== {name}")
    return results.to_dataframe().join([dose_range, published.set_index("curve")])


def print_hit_calls(curves: pd.DataFrame, published_values: pd.Series) -> None:
    """Print the contingency table of the published and the fitted hit calls."""
    click.echo(pd.crosstab(published_values.rename("published"), curves.active.rename("hit")))


def print_potency_agreement(
    label: str, curves: pd.DataFrame, published_values: pd.Series, result_name: str = "ec50"
) -> None:
    """Print how often `result_name` is within twofold of the published potencies that lie within the tested doses."""
    in_range = published_values.reindex(curves.index).between(curves.min_dose, curves.max_dose)
    curves = curves[in_range]
    is_uncensored = curves[f"{result_name}_relation"] == "="
    is_within_twofold = is_uncensored & (curves[result_name] / published_values[curves.index]).between(0.5, 2)
    click.echo(
        f"{label}: {len(curves)} in range, {is_within_twofold.mean():.1%} within twofold; "
        f"{(~curves.active).mean():.1%} are no hits, {(curves.active & ~is_uncensored).mean():.1%} are censored; "
        f"of the rest, {is_within_twofold[is_uncensored].mean():.1%}"
    )


def compare_ncats(data_directory: Path) -> None:
    """Compare hit calls, AC50s and curve classes with those of NCATS."""
    curves = fit_and_join_published(data_directory, "ncats_cmt1a", curve_class=True)
    published_values = curves["CC-v2"]
    ac50 = curves["AC50 (uM)"]
    published_class, fitted_class = np.trunc(published_values.abs()), np.trunc(curves.curve_class.abs())
    print_hit_calls(curves, published_class)
    print_potency_agreement("Every AC50", curves, ac50)
    print_potency_agreement("AC50 of classes 1 and 2", curves, ac50[published_class <= 2])
    print_potency_agreement("AC50 of classes 1.1 and 1.2", curves, ac50[published_values.abs().isin([1.1, 1.2])])
    click.echo(pd.crosstab(published_class.rename("published"), fitted_class.rename("class")))
    same_class_fraction = (published_class == fitted_class).mean()
    identical_fraction = (published_values == curves.curve_class).mean()
    click.echo(f"Same class: {same_class_fraction:.1%}; with sign and decimal: {identical_fraction:.1%}")


def compare_pubchem(data_directory: Path) -> None:
    """Compare hit calls and IC50s with those of PubChem's AID 644."""
    curves = fit_and_join_published(data_directory, "pubchem_aid644", ic=50)
    print_hit_calls(curves, curves["PUBCHEM_ACTIVITY_OUTCOME"])
    is_potent = curves["dose_for_response_50_relation"].isin(["=", "<"]) & (curves["dose_for_response_50"] < 10)
    agreement = (is_potent == (curves["PUBCHEM_ACTIVITY_OUTCOME"] == "Active")).mean()
    click.echo(f"A dose for 50% under 10 µM gives the published outcome for {agreement:.1%}")
    ic50 = curves["IC50"][curves["Activity Qualifier"] == "="]
    print_potency_agreement("IC50 as ec50", curves, ic50)
    print_potency_agreement("IC50 as the dose for 50%", curves, ic50, "dose_for_response_50")


def compare_curve_curator(data_directory: Path) -> None:
    """Compare hit calls and EC50s with those of CurveCurator on CTRP."""
    curves = fit_and_join_published(data_directory, "cc_ctrp")
    call = curves["Curve Regulation"].fillna("undecided")
    print_hit_calls(curves, call)
    micromolar = 10 ** (6 - curves["pEC50"])
    print_potency_agreement("EC50 of regulated curves", curves, micromolar[call.isin(["up", "down"])])


def compare_tcplfit2(data_directory: Path, name: str) -> None:
    """Fit the screen `name` with R's tcplfit2, and compare hit calls and AC50s."""
    require_r_package("tcplfit2")
    points = pd.read_parquet(data_directory / "screens" / f"{name}.parquet", columns=["curve", "dose", "response"])
    with tempfile.TemporaryDirectory() as directory:
        points.query("dose > 0").dropna().to_csv(Path(directory, "points.csv"), index=False)
        subprocess.run(["Rscript", Path(__file__).with_name("tcplfit2.R"), directory], check=True)
        curves = fit_and_join_published(data_directory, name, pd.read_csv(Path(directory, "curves.csv")))
    print_hit_calls(curves, curves.hitcall >= 0.9)
    print_potency_agreement("AC50 of tcplfit2's hits", curves, curves.ac50[curves.hitcall >= 0.9])


@click.command(help=__doc__)
@click.argument("data_directory", metavar="DATA", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(data_directory: Path) -> None:
    compare_ncats(data_directory)
    compare_pubchem(data_directory)
    compare_curve_curator(data_directory)
    try:
        for name in ("toxcast_acea_ar", "tox21_era"):
            compare_tcplfit2(data_directory, name)
    except MissingPeerError as error:
        click.echo(f"tcplfit2 is left out: {error}.", err=True)


if __name__ == "__main__":
    main()
