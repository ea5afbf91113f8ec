import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import eadrm_dist as ed
from tests.interval_simulation import SimulationDesign, simulate_paired_screen
from tests.screens import evaluate_hill, make_screen

DOSE = np.r_[0, np.geomspace(0.01, 100, 9)].repeat(2)


def fit_curves(locations, settings, **labels):
    response = np.random.default_rng(0).normal(evaluate_hill(DOSE, np.c_[locations], 1.5), 0.01)
    labels = {name: ("curve", values) for name, values in labels.items()}
    return ed.fit(make_screen(DOSE, response).assign_coords(labels), **settings)


def test_two_best_fits_are_compared_by_welchs_test():
    fitted = fit_curves([1, 1.05], {"models": ["ll4"]}, strain=["wild", "mutant"])
    ratios = fitted.eadrm.potency_ratio("strain", reference="wild").sel(strain="mutant")
    logs = np.log(fitted.location.values)
    errors = (fitted.eadrm.standard_errors().location / fitted.location).values
    samples = len(DOSE) - 4 + 1
    welch = stats.ttest_ind_from_stats(
        *(statistic for side in (0, 1) for statistic in (logs[side], errors[side] * samples**0.5, samples)),
        equal_var=False,
    )
    assert_allclose([ratios.ratio, ratios.p_value], [np.exp(logs[1] - logs[0]), welch.pvalue], rtol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"models": ["ll4"]}])
def test_without_a_shift_few_are_found_and_limits_agree_with_p_values(settings):
    screen = (
        simulate_paired_screen(600, SimulationDesign(replicates=2)).isel(condition=0, drop=True).rename(replicate="run")
    )
    ratios = ed.fit(screen, **settings).eadrm.potency_ratio("run", reference=0)
    assert ratios.ratio.dims == ("compound", "run")
    second = ratios.sel(run=1)
    # An average allows for each curve's shape on its own, though here the two share it: it errs on the safe side.
    assert (0.03 if settings else 0) < (second.p_value < 0.05).mean() < 0.07
    assert ((second.p_value < 0.05) == ((second.ratio_low > 1) | (second.ratio_high < 1))).all()
    assert (second.q_value < 0.05).sum() <= 1


def test_a_flat_screen_is_paired_by_its_labels_and_censored_potencies_give_bounds():
    labels = {"drug": [*"aabbccdde"], "hours": [0.0, 2] * 4 + [2]}
    fitted = fit_curves([1, 4, 1, 200, 200, 200, 1, 1e9, 1], {"models": ["ll3"]}, **labels)
    ratios = fitted.eadrm.potency_ratio("hours", "0", per="drug")
    later = ratios.sel(hours=2)
    assert later.ratio_relation.values.tolist() == ["=", ">", "", ">", ""]
    assert_allclose(later.ratio, [4, 100, np.nan, 100, np.nan], rtol=0.05)
    assert 50 < later.ratio_low[1] < 200 < later.ratio_high[1]
    assert ratios.sel(hours=0, drug="a").ratio == 1
    assert ratios.p_value.sel(hours=0).isnull().all()
    grid = fitted.eadrm.reshape("hours", "drug").chunk(drug=2)
    xr.testing.assert_equal(grid.eadrm.potency_ratio("hours", 0), ratios)
    for arguments, message in [
        (("hours", 0), "Several curves have hours 0.0.*with per"),
        (("hours", 5, "drug"), "reference hours"),
        (("hours", 0, "hours"), "both name"),
        (("hour", 0), "hours"),
    ]:
        with pytest.raises(ed.InputError, match=message):
            fitted.eadrm.potency_ratio(*arguments)


@pytest.mark.parametrize(("settings", "tolerance"), [({"models": ["ll4"]}, 1e-3), ({}, 0.05)])
def test_bentazone_is_twice_as_potent_as_glyphosate(shared_data, settings, tolerance):
    screen = ed.read_table(shared_data / "textbook" / "S.alba.csv", response="DryMatter")
    ratios = ed.fit(screen, **settings).eadrm.potency_ratio("Herbicide", "Glyphosate").sel(Herbicide="Bentazone")
    assert ratios.ratio.item() == pytest.approx(29.2648196 / 62.0480522, rel=tolerance)
    assert 0.3 < ratios.ratio_low < ratios.ratio_high < 0.7
