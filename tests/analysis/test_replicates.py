"""Random-effects means of replicate runs, and the comparisons that build on them."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import eadrm_dist as ed
from eadrm_dist.analysis.measures import Observations
from eadrm_dist.analysis.random_effects import combine_runs
from tests.screens import evaluate_hill, make_screen

DOSE = np.geomspace(1e-3, 10, 9)
Z_QUANTILE = stats.norm.ppf(0.975)


def combine_values(values, standard_error, upper_bound=9.0):
    """Combine each row of `values`, which are censored at `upper_bound`."""
    sample_count, run_count = values.shape
    side = (values > upper_bound).ravel().astype(int)
    margin = Z_QUANTILE * np.broadcast_to(standard_error, values.shape).ravel()
    bounds = np.broadcast_to([[-9.0], [upper_bound]], (2, values.size))
    runs = Observations(np.minimum(values.ravel(), upper_bound), side, margin, margin, *bounds, side > 0)
    return combine_runs(runs, np.arange(sample_count).repeat(run_count), sample_count, 0.95)


def fit_runs(ec50s, plateaus=0.0, **labels):
    response = evaluate_hill(DOSE, np.c_[ec50s], 1.2, bottom=np.reshape(plateaus, (-1, 1)))
    screen = make_screen(DOSE, np.random.default_rng(0).normal(response, 0.02))
    coords = {name: ("curve", list(values)) for name, values in labels.items()}
    return ed.fit(screen.assign_coords(coords), control=1, full_response=0)


@pytest.mark.parametrize("upper_bound", [9.0, 0.5], ids=["uncensored", "censored"])
@pytest.mark.parametrize("between_run_sd", [0, 0.1, 0.3])
@pytest.mark.parametrize("run_count", [2, 6])
def test_limits_cover_the_true_mean(run_count, between_run_sd, upper_bound):
    rng = np.random.default_rng(0)
    truth = rng.uniform(-1, 1, 1000)
    standard_error = rng.lognormal(np.log(0.08), 0.3, (1000, run_count))
    values = rng.normal(truth[:, None], np.hypot(standard_error, between_run_sd))
    combined = combine_values(values, standard_error, upper_bound)
    is_covered = (-combined.lower_margin < truth - combined.value) & (truth - combined.value < combined.upper_margin)
    assert 0.92 < is_covered[np.isfinite(combined.lower_margin)].mean() < 0.98


def test_a_single_sample_of_precise_runs_has_the_t_interval():
    values = np.array([[0.1, 0.5, -0.2, 0.3]])
    combined = combine_values(values, 1e-3)
    limits = [combined.value - combined.lower_margin, combined.value + combined.upper_margin]
    assert_allclose(np.ravel(limits), stats.ttest_1samp(values[0], 0).confidence_interval(), atol=0.01)


def test_runs_are_weighted_by_their_total_variance():
    rng = np.random.default_rng(0)
    standard_error = np.array([0.05, 0.05, 0.4])
    weight = 1 / (standard_error**2 + 0.15**2)
    values = rng.normal(0, weight**-0.5, (3000, 3))
    combined = combine_values(values, standard_error)
    assert np.median(np.abs(combined.value - np.average(values, axis=1, weights=weight))) < 0.002
    assert np.median(combined.upper_margin) == pytest.approx(Z_QUANTILE / np.sqrt(weight.sum()), rel=0.05)


def test_a_discordant_sample_gets_wide_limits_without_widening_the_others():
    values = np.random.default_rng(0).normal(0, 0.1, (300, 3))
    concordant_margin = np.median(combine_values(values, 0.05).upper_margin)
    values[0, 0] = 3
    combined = combine_values(values, 0.05)
    assert combined.upper_margin[0] > 10 * concordant_margin
    assert np.median(combined.upper_margin) < 1.05 * concordant_margin


def test_fitted_runs_cover_the_true_potency_and_give_the_msr():
    rng = np.random.default_rng(0)
    truth = 10 ** rng.uniform(-1.7, -0.3, 300)
    fitted = fit_runs(truth.repeat(3) * 10 ** rng.normal(0, 0.2, 900), compound=np.arange(300).repeat(3))
    for measure in ("ec50", "ic50"):
        combined = fitted.eadrm.combine_replicates("compound", measure)
        assert 0.92 < ((combined[f"{measure}_low"] < truth) & (truth < combined[f"{measure}_high"])).mean() < 0.98
        assert np.log10(combined.msr) == pytest.approx(2 * np.sqrt(2) * 0.2, rel=0.1)
        assert_allclose(combined.log10_sd, np.log10(fitted[measure]).values.reshape(300, 3).std(axis=1, ddof=1))


@pytest.mark.parametrize("measure", ["ec50", "ic50"])
def test_inactive_and_opposite_runs_are_bounds(measure):
    ec50s = [0.1, 0.12, 1e9, 1e9, 0.1, 0.1, 2, 3, 1e9, 0.5]
    fitted = fit_runs(ec50s, [0, 0, 0, 0, 1.8, 1.8, 0, 0, 0, 0], compound="aabbccddde")
    combined = fitted.eadrm.combine_replicates("compound", measure)
    assert combined[f"{measure}_relation"].values.tolist() == ["=", ">", ">", "=", "="]
    assert combined.run_count.values.tolist() == [2, 2, 2, 3, 1]
    assert combined.hit_count.values.tolist() == [2, 0, 0, 2, 1]
    assert_allclose(combined[measure][1:3], 10)
    assert combined[measure][3] > np.cbrt(2 * 3 * 10) * 0.9
    assert fitted.eadrm.top_hits(by=measure).compound.values.tolist()[-2:] == ["c", "c"]


def test_several_labels_give_the_tested_combinations_in_any_layout():
    fitted = fit_runs([0.1, 0.2, 1, 1.5, 0.3], compound="aaaab", cell_line="xxyyx")
    combined = fitted.eadrm.combine_replicates(["compound", "cell_line"], "activity_area")
    areas = fitted.activity_area.values
    assert_allclose(combined.activity_area.unstack(), [[areas[:2].mean(), areas[2:4].mean()], [areas[4], np.nan]])
    assert combined.run_count.values.tolist() == [2, 2, 1]
    grid = fitted.eadrm.reshape("cell_line", "compound").chunk(compound=1)
    for measure in ("activity_area", "ic50"):
        xr.testing.assert_allclose(
            *(screen.eadrm.combine_replicates(["compound", "cell_line"], measure) for screen in (grid, fitted))
        )


def test_without_replicates_each_curve_keeps_its_limits():
    fitted = fit_runs([0.1, 1], compound="ab")
    combined = fitted.eadrm.combine_replicates("compound")
    assert_allclose([combined.ec50_low, combined.ec50_high], [fitted.ec50_low, fitted.ec50_high])
    assert np.isnan(combined.msr)
    recomputed = fitted.drop_vars(["ic50_low", "ic50_high"], errors="ignore").eadrm.combine_replicates(
        "compound", "ic50"
    )
    assert_allclose(recomputed.ic50_low, fitted.eadrm.ic(0.5, limits=True).low, rtol=1e-3)


@pytest.mark.parametrize("measure", ["ec50", "activity_area"])
def test_groups_are_compared_by_donor_and_not_by_run(measure):
    run_counts = [7, 1, 2, 1, 6, 1]
    donor = np.repeat(list("uvwxyz"), run_counts)
    ec50s = np.repeat([0.02, 0.3, 0.1, 0.03, 0.4, 0.08], run_counts)
    fitted = fit_runs(ec50s, donor=donor, allele=np.where(donor < "x", "A", "G"), plate=np.arange(18))
    comparison = fitted.eadrm.compare_groups("allele", measure=measure)
    means = fitted.eadrm.combine_replicates("donor", measure)[measure].values
    expected = stats.f_oneway(*(np.log(means) if measure == "ec50" else means).reshape(2, 3))
    assert (comparison.unit, comparison.sample_count.values.tolist()) == ("donor", [3, 3])
    assert comparison.p_value == pytest.approx(expected.pvalue)
    assert fitted.eadrm.compare_groups("allele", measure=measure, unit="curve").p_value < 0.01 < 0.3 < expected.pvalue


@pytest.mark.parametrize(
    ("labels", "expected_unit"),
    [
        ({"run": "12341234"}, "curve"),
        ({"cell_line": "aabbccdd", "vial": "stuvwxyz"}, "cell_line"),
        ({"donor": "stuvwxyz", "family": "aabbccdd"}, "donor"),
        ({"strain": "aabbaabb", "date": "12121212"}, "strain"),
    ],
)
def test_the_default_unit_follows_the_labels(labels, expected_unit):
    fitted = fit_runs(np.geomspace(0.1, 1, 8), group="AAAABBBB", **labels)
    assert fitted.eadrm.compare_groups("group").unit == expected_unit


def test_a_ratio_of_replicated_runs_includes_the_variation_between_runs():
    rng = np.random.default_rng(0)
    compound, target, run = np.indices((200, 2, 3)).reshape(3, -1)
    fitted = fit_runs(0.1 * 10 ** rng.normal(0, 0.2, 1200), compound=compound, target=target, run=run)
    ratios = fitted.eadrm.potency_ratio("target", 0, "compound").sel(target=1)
    assert 0.02 < (ratios.p_value < 0.05).mean() < 0.09
    grid = fitted.eadrm.reshape("compound", "target", "run")
    xr.testing.assert_allclose(grid.eadrm.potency_ratio("target", 0).sel(target=1), ratios)


@pytest.mark.parametrize("measure", ["ec50", "ic50"])
def test_a_selective_compound_has_a_bound_on_its_ratio(measure):
    fitted = fit_runs([0.1, 1e9, 0.1, 0.1, 1e9, 0.1], [0, 0, 0, 1.8, 0, 0], compound="aabbcc", target=["on", "off"] * 3)
    ratios = fitted.eadrm.potency_ratio("target", "on", "compound", measure=measure).sel(target="off")
    assert ratios.ratio_relation.values.tolist() == [">", ">", "<"]
    assert_allclose(ratios.ratio, [100, 100, 0.01], rtol=0.15)
    assert (ratios.ratio_high[0], ratios.ratio_low[2]) == (np.inf, 0)
    assert 50 < ratios.ratio_low[0] < ratios.ratio[0]
    assert (ratios.p_value < 1e-3).all()


@pytest.mark.parametrize(
    ("method", "arguments", "keywords", "message"),
    [
        ("combine_replicates", [[]], {}, "names no label"),
        ("combine_replicates", ["compund"], {}, "Did you mean 'compound'"),
        ("combine_replicates", ["compound", "ec90"], {}, "measure"),
        ("combine_replicates", ["compound", "gr50"], {}, "no GR50"),
        ("potency_ratio", ["compound", "a"], {"measure": "effect"}, "use compare_groups"),
    ],
)
def test_invalid_arguments_name_the_cause(method, arguments, keywords, message):
    with pytest.raises(ed.InputError, match=message):
        getattr(fit_runs([0.1, 1], compound="ab").eadrm, method)(*arguments, **keywords)
