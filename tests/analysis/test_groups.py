import numpy as np
import pytest
import xarray as xr
from scipy import optimize, stats

import eadrm_dist as ed
from eadrm_dist.analysis.censored_regression import compute_censored_f_statistics
from eadrm_dist.analysis.comparison import compare_groups
from eadrm_dist.core.variables import Flag
from eadrm_dist.errors import InputError

GENOTYPE = np.repeat(["AA", "AG", "GG"], [14, 10, 6])


@pytest.fixture(scope="module")
def fitted():
    """The first compound's potency follows the genotype. In it, line 0 does not respond, and line 1 only late."""
    rng = np.random.default_rng(0)
    dose = np.geomspace(1e-3, 10, 9)
    location = 10 ** rng.normal(-1.2, 0.2, (2, 30, 1))
    location[0, GENOTYPE == "GG"] *= 5
    location[0, :2, 0] = 1e9, 20
    response = rng.normal(1 / (1 + dose / location), 0.005)
    coords = {"compound": ["a", "b"], "genotype": ("line", GENOTYPE), "dose": dose}
    return ed.fit(xr.Dataset({"response": (("compound", "line", "dose"), response)}, coords), models=["ll3"])


def run_scipy_anova(curves, keep):
    return stats.f_oneway(*(np.log10(curves.ec50[keep & (name == GENOTYPE)]) for name in ("AA", "AG", "GG")))


@pytest.mark.parametrize(("censored", "relations"), [("limit", ["=", ">"]), ("exclude", ["="])])
def test_each_compound_agrees_with_scipy(fitted, censored, relations):
    comparison = compare_groups(fitted, "genotype", censored=censored)
    expected = [
        run_scipy_anova(compound, compound.ec50_relation.isin(relations))
        for compound in (fitted.isel(compound=i) for i in range(2))
    ]
    np.testing.assert_allclose(comparison.f_statistic, [anova_result.statistic for anova_result in expected])
    np.testing.assert_allclose(comparison.p_value, [anova_result.pvalue for anova_result in expected])
    np.testing.assert_allclose(comparison.q_value, comparison.p_value * [2, 1])


def test_without_censored_values_the_default_is_the_usual_anova(fitted):
    compound = fitted.sel(compound="b")
    assert compare_groups(compound, "genotype").p_value == pytest.approx(run_scipy_anova(compound, True).pvalue)


def test_sensitive_lines_differ_from_resistant_ones():
    rng = np.random.default_rng(1)
    dose = np.geomspace(1e-3, 10, 9)
    location = np.r_[10 ** rng.normal(-1, 0.3, 12), [np.inf] * 12][:, None]
    response = rng.normal(1 / (1 + dose / location), 0.04)
    coords = {"kind": ("line", np.repeat(["sensitive", "resistant"], 12)), "dose": dose}
    comparison = compare_groups(ed.fit(xr.Dataset({"response": (("line", "dose"), response)}, coords)), "kind")
    assert (comparison.curves.values.tolist(), comparison.without_ec50.values.tolist()) == ([12, 12], [12, 0])
    assert comparison.p_value < 1e-6


def test_a_non_hit_that_may_respond_is_not_called_resistant(fitted):
    compound = fitted.sel(compound="a")
    halved = compound.assign(ic50_relation=xr.full_like(compound.ec50_relation, "<"))
    for possibly_responding in (halved, compound.assign(flags=compound.flags | Flag.SHIFTED_AT_LOWEST_DOSE.value)):
        assert compare_groups(possibly_responding, "genotype").curves.values.tolist() == [13, 10, 6]


def make_censored_samples(comparisons, means, top, size):
    """Normal values with an SD of 1, seen between −1.5 and each group's `top`."""
    stratum, group, _ = np.indices((comparisons, len(means), size)).reshape(3, -1)
    truth = np.random.default_rng(0).normal(np.array(means)[group])
    value = np.clip(truth, -1.5, np.array(top)[group])
    return value, np.sign(truth - value).astype(int), stratum, group, (comparisons, len(means))


def test_the_censored_likelihood_agrees_with_a_general_optimiser():
    value, side, stratum, group, shape = make_censored_samples(4, [-1, 0, 1], [0.5, 1, 1.5], 10)

    def minimise_loss(mask, group):
        def compute_loss(parameters):
            normal = stats.norm(parameters[1:][group[mask]], np.exp(parameters[0]))
            return -np.choose(
                side[mask] + 1,
                [log_density(value[mask]) for log_density in (normal.logcdf, normal.logpdf, normal.logsf)],
            ).sum()

        return optimize.minimize(compute_loss, np.zeros(group.max() + 2)).fun

    gains = np.array(
        [minimise_loss(stratum == index, 0 * group) - minimise_loss(stratum == index, group) for index in range(4)]
    )
    np.testing.assert_allclose(
        compute_censored_f_statistics(value, side, stratum, group, shape), np.expm1(gains / 15) * 27 / 2, 1e-5
    )


@pytest.mark.parametrize("top", [[0, 0], [-0.5, 2], [1, 1, 1]])
def test_null_p_values_are_calibrated_with_different_dose_ranges(top):
    f = compute_censored_f_statistics(*make_censored_samples(3000, [0] * len(top), top, 12))
    assert 0.035 < np.mean(stats.f.sf(f, len(top) - 1, 11 * len(top)) < 0.05) < 0.065


@pytest.mark.parametrize("size", [2, 3, 6, 12])
@pytest.mark.parametrize("top", [[0, 0], [-0.7, -0.7], [-0.7, 1]])
def test_null_p_values_are_calibrated_for_small_censored_groups(size, top):
    f = compute_censored_f_statistics(*make_censored_samples(3000, [0, 0], top, size))
    assert np.mean(stats.f.sf(f, 1, 2 * size - 2) < 0.05) < 0.08


def test_counts_and_moments_describe_each_group(fitted):
    assert compare_groups(fitted, "genotype").curves.sel(compound="a").values.tolist() == [14, 10, 6]
    comparison = compare_groups(fitted, "genotype", censored="limit").sel(compound="a")
    assert comparison.curves.values.tolist() == [13, 10, 6]
    assert comparison.censored.values.tolist() == comparison.without_ec50.values.tolist() == [1, 0, 0]
    assert "nearest tested dose" in comparison.treatment
    potencies = np.log10(fitted.ec50[0, 24:])
    assert comparison.mean_log_ec50[2] == pytest.approx(potencies.mean())
    assert comparison.sd_log_ec50[2] == pytest.approx(potencies.std(ddof=1))


def test_the_layout_does_not_matter(fitted):
    expected = compare_groups(fitted, "genotype")
    flat = fitted.stack(curve=("line", "compound")).reset_index("curve")
    xr.testing.assert_allclose(compare_groups(flat.chunk(curve=7), "genotype", per="compound"), expected)
    xr.testing.assert_allclose(
        compare_groups(fitted.sel(compound="b"), "genotype").p_value, expected.p_value[1].drop_vars("compound")
    )


def test_curves_without_a_label_are_left_out(fitted):
    labels = np.where(GENOTYPE == "GG", None, GENOTYPE)
    labels[5] = ""
    comparison = compare_groups(fitted.assign_coords(genotype=("line", labels)), "genotype")
    assert comparison.curves.sel(compound="b").values.tolist() == [13, 10]


def test_no_spread_or_no_hits_give_no_p_value(fitted):
    same = fitted.assign(ec50=xr.where(fitted.genotype == "GG", 10.0, 0.1).broadcast_like(fitted.ec50))
    assert compare_groups(same.sel(compound="b"), "genotype").p_value.isnull()
    no_hits = fitted.assign(ec50=fitted.ec50 * np.nan, ec50_relation=fitted.ec50_relation.str[:0], active=False)
    assert compare_groups(no_hits, "genotype").q_value.isnull().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "genotyp"}, "Did you mean 'genotype'"),
        ({"by": "genotype", "per": "genotype"}, "both"),
        ({"by": "genotype", "censored": "drop"}, "exclude"),
        ({"by": "status"}, "two groups"),
    ],
)
def test_invalid_arguments_name_the_cause(fitted, options, message):
    with pytest.raises(InputError, match=message):
        compare_groups(fitted, **options)
