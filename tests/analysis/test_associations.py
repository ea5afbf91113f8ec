"""Association scans, against statsmodels and a general optimiser."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.formula.api import ols
from statsmodels.stats.multitest import multipletests

import eadrm_dist as ed
from eadrm_dist.analysis.comparison import GroupedSamples
from eadrm_dist.analysis.feature_regression import Covariates, fit_null_models, regress_on_features
from tests.screens import evaluate_hill

LINE_COUNT = 80
FEATURE_NAMES = ["driver", "passenger", "expression", "incomplete"]


@pytest.fixture(scope="module")
def features():
    rng = np.random.default_rng(0)
    tissue = rng.choice(["gut", "lung", "skin", "bone"], LINE_COUNT)
    return pd.DataFrame(
        {
            "cell_line": [f"L{index}" for index in range(LINE_COUNT)],
            "tissue": tissue,
            "medium": rng.choice(["R", "D"], LINE_COUNT),
            "age": rng.uniform(20, 80, LINE_COUNT),
            "driver": rng.random(LINE_COUNT) < np.where(tissue == "skin", 0.6, 0.15),
            "passenger": rng.integers(0, 3, LINE_COUNT),
            "expression": rng.normal(1e6, 1, LINE_COUNT),
            "incomplete": np.where((tissue == "bone") | (rng.random(LINE_COUNT) < 0.1), np.nan, rng.random(LINE_COUNT)),
            "unknown": np.nan,
            "rare": np.arange(LINE_COUNT) < 2,
            "nearly_fixed": np.arange(LINE_COUNT) >= 2,
            "skin_marker": tissue == "skin",
        }
    )


@pytest.fixture(scope="module")
def fitted(features):
    """Three compounds in duplicate, with gaps. Carriers of `driver` are ten times as sensitive to the first."""
    rng = np.random.default_rng(1)
    dose = np.geomspace(1e-3, 10, 8)
    log_ec50 = rng.normal([[0.7], [-1], [-1]], 0.4, (3, LINE_COUNT)) + 0.3 * (features.tissue == "gut").to_numpy()
    log_ec50[0] -= features.driver.to_numpy()
    response = rng.normal(evaluate_hill(dose, 10 ** log_ec50[..., None, None]), 0.03, (3, LINE_COUNT, 2, 8))
    response[rng.random((3, LINE_COUNT)) < 0.1] = np.nan
    coords = {"compound": list("abc"), "cell_line": features.cell_line.tolist(), "run": [1, 2], "dose": dose}
    return ed.fit(xr.DataArray(response, coords), control=1, full_response=0)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("covariates", [[], ["age"], ["tissue"], ["medium", "tissue", "age"]])
def test_effects_limits_and_p_values_match_statsmodels(fitted, features, covariates):
    tests = fitted.eadrm.scan_associations(features, on="cell_line", covariates=covariates)
    for compound in fitted.compound.values:
        area = fitted.activity_area.sel(compound=compound).mean("run").values
        for name in FEATURE_NAMES:
            table = features.assign(area=area, x=features[name] - features[name].mean()).dropna(subset=["area", "x"])
            model = ols(" + ".join(["area ~ x", *covariates]), table).fit()
            actual = tests.sel(compound=compound, feature=name).drop_vars("q_value").to_dataarray()
            expected = [model.params["x"], *model.conf_int().loc["x"], model.pvalues["x"], model.nobs]
            assert_allclose(actual, expected, rtol=1e-6)
    tested = tests.to_dataframe().dropna()
    assert_allclose(tested.q_value, multipletests(tested.p_value, method="fdr_bh")[1])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_rare_and_confounded_features_are_skipped(fitted, features):
    tests = fitted.eadrm.scan_associations(features, on="cell_line", covariates="tissue")
    assert tests.p_value.sel(feature=["unknown", "rare", "nearly_fixed", "skin_marker"]).isnull().all()
    assert tests.p_value.to_series().idxmin() == ("a", "driver")


def test_a_strong_censored_effect_is_the_tobit_estimate(fitted, features):
    actual = fitted.eadrm.scan_associations(features, on="cell_line", covariates="tissue", measure="ic50")
    combined = fitted.eadrm.combine_replicates(["compound", "cell_line"], "ic50").sel(compound="a")
    table = combined.to_dataframe().join(features.set_index("cell_line"))
    is_censored = table.ic50_relation == ">"
    assert is_censored.mean() > 0.15

    def maximise_likelihood(design):
        def compute_loss(parameters):
            normal = stats.norm(design @ parameters[1:], np.exp(parameters[0]))
            return -np.where(is_censored, normal.logsf(np.log10(table.ic50)), normal.logpdf(np.log10(table.ic50))).sum()

        return optimize.minimize(compute_loss, np.zeros(design.shape[1] + 1))

    tissues = pd.get_dummies(table.tissue).to_numpy(float)
    full = maximise_likelihood(np.column_stack([tissues, table.driver]))
    dof = len(table) - 5
    f_statistic = np.expm1(2 * (maximise_likelihood(tissues).fun - full.fun) / len(table)) * dof
    driver = actual.sel(compound="a", feature="driver")
    assert_allclose([driver.effect, driver.p_value], [full.x[-1], stats.f.sf(f_statistic, 1, dof)], rtol=1e-3)
    assert driver.effect_low < -1 < driver.effect_high


@pytest.mark.parametrize("carrier_fraction", [0.05, 0.5])
def test_null_features_of_a_censored_response_have_calibrated_p_values(carrier_fraction):
    rng = np.random.default_rng(0)
    level = np.arange(4).repeat(50)
    truth = rng.normal(level * 0.7 - 1, 1, (20, 200))
    models = fit_null_models(np.minimum(truth, 0), 1 * (truth > 0), Covariates(level, np.empty((200, 0))))
    carriers = rng.random((200, 300)) < carrier_fraction * (1.5 - level[:, None] / 3)  # confounded with the level
    p_value = regress_on_features(carriers, np.arange(200), models, 0.95).p_value
    assert 0.03 < (p_value[np.isfinite(p_value)] < 0.05).mean() < 0.07


def test_carriers_that_are_all_resistant_have_a_finite_effect():
    truth = np.r_[np.full(10, 5.0), np.random.default_rng(0).normal(-1, 1, 50)][None]
    models = fit_null_models(np.minimum(truth, 0), 1 * (truth > 0), Covariates(np.zeros(60, int), np.empty((60, 0))))
    tests = regress_on_features(np.c_[np.arange(60) < 10], np.arange(60), models, 0.95)
    assert 0 < tests.effect_low < tests.effect < 4
    assert tests.p_value < 1e-4


@pytest.mark.parametrize("measure", ["activity_area", "ec50"])
def test_a_dask_array_on_a_cluster_equals_a_table(fitted, features, measure, monkeypatch):
    keywords = {"on": "cell_line", "covariates": "tissue", "measure": measure}
    expected = fitted.eadrm.scan_associations(features[["cell_line", "tissue", *FEATURE_NAMES]], **keywords)
    coords = {
        "line": features.index,
        "cell_line": ("line", list(features.cell_line)),
        "tissue": ("line", list(features.tissue)),
    }
    array = xr.DataArray(features[FEATURE_NAMES].to_numpy(float), coords | {"gene": FEATURE_NAMES}, ("line", "gene"))
    monkeypatch.setattr("eadrm_dist.analysis.associations.MAX_FEATURE_CHUNK_BYTES", 8 * LINE_COUNT)
    with Client(processes=False, protocol="tcp", host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        actual = fitted.eadrm.scan_associations(array[::-1].T.chunk(line=30), **keywords)
    xr.testing.assert_allclose(actual, expected)


def test_a_covariate_can_be_a_label_of_the_screen(fitted, features):
    expected = fitted.eadrm.scan_associations(features, on="cell_line", covariates="tissue")
    labelled = fitted.assign_coords(tissue=("cell_line", features.tissue.tolist()))
    actual = labelled.eadrm.scan_associations(features.drop(columns="tissue"), on="cell_line", covariates="tissue")
    xr.testing.assert_allclose(actual, expected)


def test_unmatched_samples_are_reported_and_numeric_identifiers_match(fitted, features, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("eadrm_dist"), "propagate", True)
    numbered = fitted.assign_coords(cell_line=np.arange(LINE_COUNT).astype(str)).sel(compound="b")
    tests = numbered.eadrm.scan_associations(features.assign(cell_line=np.arange(LINE_COUNT) + 2.0), on="cell_line")
    assert tests.unmatched_samples == ["0", "1"]
    assert tests.p_value.dims == ("feature",)
    assert "2 of the screen's 80" in caplog.text


@pytest.mark.parametrize(
    ("transform", "keywords", "message"),
    [
        (lambda table: table.rename(columns={"cell_line": "name"}), {}, "no column 'cell_line'"),
        (lambda table: table.assign(cell_line=table.cell_line.str.lower()), {}, "same identifiers"),
        (lambda table: pd.concat([table, table[:1]]), {}, "several rows for cell_line 'L0'"),
        (lambda table: table[["cell_line", "tissue"]], {}, "no numeric column"),
        (lambda table: table.to_numpy(), {}, "got ndarray"),
        (lambda table: table.assign(age=np.nan), {"covariates": "age"}, "every covariate"),
        (lambda table: table, {"covariates": "tisue"}, "'tisue' is neither"),
        (lambda table: table, {"covariates": "run"}, "one value for each cell_line"),
        (lambda table: table, {"per": "cell_line"}, "different labels"),
    ],
)
def test_invalid_features_name_the_cause(fitted, features, transform, keywords, message):
    with pytest.raises(ed.InputError, match=message):
        fitted.eadrm.scan_associations(transform(features), on="cell_line", **keywords)


def test_a_flat_screen_of_several_compounds_needs_per(fitted, features):
    flat = fitted.stack(curve=["compound", "cell_line", "run"]).reset_index("curve")
    with pytest.raises(ed.InputError, match="differ in compound"):
        flat.eadrm.scan_associations(features, on="cell_line")
    expected = fitted.eadrm.scan_associations(features, on="cell_line")
    xr.testing.assert_allclose(flat.eadrm.scan_associations(features, on="cell_line", per="compound"), expected)


def test_a_scan_reports_the_conditions_that_it_averages(fitted, features, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("eadrm_dist"), "propagate", True)
    fitted.eadrm.scan_associations(features, on="cell_line", per="compound")
    assert "combined as replicates" not in caplog.text
    fitted.rename(run="hours").eadrm.scan_associations(features, on="cell_line", per="compound")
    assert "differ in hours are combined as replicates" in caplog.text


def test_gdsc_gives_its_known_biomarkers_and_calibrated_null_tests(shared_data):
    fitted = ed.fit(ed.read_table(shared_data / "screens" / "gdsc_raw.parquet"), control=1, full_response=0)
    path = shared_data / "omics" / "gdsc_features.csv.gz"
    tests = fitted.eadrm.scan_associations(path, on="cell_line", per="compound", covariates=["tissue"])
    assert tests.p_value.to_series().nsmallest(4).index.tolist() == [
        ("1036", "BRAF_mut"),
        ("1032", "gain_cnaPANCAN301_(CDK12,ERBB2,MED24)"),
        ("1060", "BRAF_mut"),
        ("1060", "KRAS_mut"),
    ]
    rng = np.random.default_rng(0)
    line_index, lines = pd.factorize(fitted.cell_line.values)
    genotyped = fitted.assign_coords(genotype=("curve", rng.integers(0, 2, len(lines))[line_index]))
    samples = GroupedSamples.from_dataset(genotyped, "genotype", "compound", "beyond", "ec50", None)
    assert (samples.unit, len(samples.group_index)) == ("cell_line", 4416)
    permutations = (replace(samples, group_index=rng.permutation(samples.group_index)) for _ in range(150))
    p_values = np.array([permuted.compute_anova().p_value for permuted in permutations])
    assert 0.03 <= np.mean(p_values < 0.05) <= 0.07
