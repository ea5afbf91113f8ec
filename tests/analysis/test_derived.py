import subprocess
import sys

import click
import dask
import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

import eadrm_dist as ed
from eadrm_dist.analysis.derived import derive
from eadrm_dist.analysis.doses import auc, ec, ic
from eadrm_dist.analysis.hits import call_hits
from eadrm_dist.analysis.prediction import predict, residuals
from eadrm_dist.analysis.uncertainty import band
from eadrm_dist.cli.options import add_derived_options
from eadrm_dist.errors import InputError, SettingsError

ALL_OPTIONS = {
    "ec": [10, 90],
    "ic": 0.5,
    "pec50": True,
    "predict": [0, 1],
    "auc_range": (0.1, 1),
    "standard_errors": True,
    "bmd": True,
    "curve_class": True,
}


@pytest.fixture(scope="module")
def screen():
    """Compounds by cell lines, each compound with its own doses, and one curve without points."""
    flat = ed.simulate(48, replicates=2, seed=4)
    response = flat.response.values.reshape(8, 6, 8, 2).copy()
    response[0, 0] = np.nan
    dose = np.arange(1, 9)[:, None] * flat.dose.values
    return xr.Dataset(
        {
            "response": (("compound", "line", "point", "replicate"), response),
            "dose": (("compound", "point"), dose, {"units": "nM"}),
        },
        {"compound": list("abcdefgh"), "target": ("compound", list("xxxxyyyy"))},
    )


@pytest.fixture(scope="module")
def fitted(screen):
    return ed.fit(screen)


def compute_derived_values(fitted):
    derived = derive(call_hits(fitted, fdr=0.01), **ALL_OPTIONS)
    selected = derived[[name for name in derived if name not in fitted or name in ("active", "ec50")]]
    return xr.merge(
        [selected, residuals(fitted), band(fitted, [0, 2]).rename(dose="at")], compat="equals", join="exact"
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda dataset: dataset.sel(compound=["f", "b"]),
        lambda dataset: dataset.sel(compound="c", line=2),
        lambda dataset: dataset.isel(line=slice(0)),
        lambda dataset: dataset.transpose("replicate", "line", ..., "compound"),
        lambda dataset: dataset.stack(pair=["line", "compound"]),
    ],
)
def test_derived_values_commute_with_selection(fitted, transform):
    xr.testing.assert_equal(
        compute_derived_values(transform(fitted)), transform(compute_derived_values(fitted)), check_dim_order=False
    )


def test_derived_values_commute_with_where(fitted):
    masked = compute_derived_values(fitted.where(fitted.active))
    expected = compute_derived_values(fitted)
    float_names = [name for name, variable in expected.items() if variable.dtype == float]
    xr.testing.assert_equal(masked[float_names], expected[float_names].where(fitted.active), check_dim_order=False)


def test_derived_values_are_lazy_and_equal_on_dask(screen, fitted):
    def fail_on_compute(*_, **__):
        raise AssertionError("computed too soon")

    with dask.config.set(scheduler=fail_on_compute):
        lazy = [
            compute_derived_values(ed.fit(screen.chunk(compound=3))),
            compute_derived_values(fitted.chunk(line=4, point=3)),
        ]
    for result in lazy:
        assert all(variable.chunks for variable in result.values())
        xr.testing.assert_equal(result.compute(), compute_derived_values(fitted))


def test_block_size_does_not_change_derived_values(fitted, monkeypatch):
    expected = compute_derived_values(fitted)
    monkeypatch.setattr("eadrm_dist.analysis.curvewise.MAX_BLOCK_ELEMENTS", 300)
    xr.testing.assert_identical(compute_derived_values(fitted), expected)


def test_derived_values_have_attributes_and_a_refit_drops_them(fitted):
    derived = derive(fitted, **ALL_OPTIONS)
    assert {derived[name].attrs["units"] for name in ("ec90", "dose_for_response_0.5", "location_se", "bmdl")} == {"nM"}
    assert all(derived[name].attrs["long_name"] for name in derived if name not in fitted)
    assert derived.ec90[0, 0].isnull() & derived.curve_class[0, 0].isnull()
    assert list(ec(fitted, 90).target) == list(fitted.target)
    assert set(ed.fit(derived)) == set(fitted)
    extrapolated = derive(fitted, ec=50, extrapolate=True)
    np.testing.assert_array_equal(extrapolated.ec50_extrapolated, ec(fitted, 50, extrapolate=True))
    xr.testing.assert_identical(extrapolated.ec50, fitted.ec50)


@pytest.mark.parametrize("changes", [{"fdr": 1e-8}, {"min_effect": 12}])
def test_a_new_hit_call_equals_a_refit(screen, changes):
    first, refitted = (ed.fit(screen, models="ll4", interval="profile", **extra) for extra in ({}, changes))
    assert 0 < refitted.active.sum() < first.active.sum()
    xr.testing.assert_identical(call_hits(first, **changes), refitted)
    xr.testing.assert_identical(call_hits(refitted, fdr=0.05, min_effect=3), first)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fitted: ec(fitted, 100), "above 0 and below 100"),
        (lambda fitted: ic(fitted, "half"), "level must be a finite number"),
        (lambda fitted: auc(fitted, 0, 1), "two positive doses"),
        (lambda fitted: predict(fitted, [-6, -5]), "log doses"),
        (lambda fitted: predict(fitted, [[1, 2]]), "one flat list"),
        (lambda fitted: predict(fitted, fitted.dose[:3]), "other curves"),
        (lambda fitted: band(fitted, 1, confidence=95), "between 0 and 1"),
        (lambda fitted: call_hits(fitted, fdr=5), "fdr must be"),
        (lambda fitted: derive(fitted, bmr_sds=1, bmr_percent=10), "Keep one"),
        (lambda fitted: derive(fitted, ecx=10), "Did you mean 'ec'"),
        (lambda fitted: derive(fitted.assign(ec10=1), ec=10), "its own 'ec10'"),
        (lambda fitted: ec(fitted.drop_attrs(), 50), "no record of a fit"),
        (lambda fitted: ec(fitted.drop_vars("evidence_ec50"), 50), "needs the result .evidence_ec50."),
        (lambda fitted: ec(fitted.where(fitted.response > 0.5), 50), "condition on whole curves"),
    ],
)
def test_bad_requests_name_the_cause(fitted, call, message):
    with pytest.raises(InputError, match=message):
        call(fitted)


def test_command_line_options_are_parsed_and_validated(fitted):
    added = []

    @click.command()
    @add_derived_options
    def command(derived_options):
        added.append([name for name in derive(fitted, **derived_options) if name not in fitted])

    for arguments in ("", "--ec 10,90 --curve-class --auc-range 0.1,1"):
        assert CliRunner().invoke(command, arguments).exit_code == 0
    assert added == [[], ["ec10", "ec10_relation", "ec90", "ec90_relation", "auc_0.1_to_1", "curve_class"]]
    assert isinstance(CliRunner().invoke(command, "--ec 200").exception, SettingsError)


def test_options_import_no_numerical_library():
    code = "import sys, eadrm_dist.cli.options; print({'numba', 'xarray', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
