"""Proportions of trials, against SciPy's binomial likelihood and drc's published fits."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import optimize, stats

import eadrm_dist as ed
from tests.screens import evaluate_hill, make_screen, predict_selected_mean

DOSE = np.r_[0, np.geomspace(0.01, 10, 7)]
LOGIT = {"models": ["ll4"], "fixed": {"baseline": 0, "plateau": 1}}
MORTALITY = {"models": ["ll4"], "fixed": {"plateau": 1}}
AFFECTED = np.array([4, 5, 7, 13, 25, 34, 38, 40])  # of 40, with less scatter than the binomial's


def make_count_screen(probability, trials, dose=DOSE):
    """Build a screen of binomial proportions with the true `probability` at individual dose."""
    return make_screen(dose, np.random.default_rng(0).binomial(trials, probability) / trials, trials=trials + 0 * dose)


def get_log_likelihood(fitted, parameter_count):
    """Recover the log-likelihood of a single curve from its BIC."""
    return (fitted.bic.item() - parameter_count * np.log(fitted.n_points.item())) / -2


def minimise_deviance(affected, trials, mean, start, bounds):
    """Return SciPy's minimum of −2 ln likelihood over the parameters of the function `mean`."""

    def compute_deviance(values):
        return -2 * stats.binom.logpmf(affected, trials, np.clip(mean(*values), 1e-12, 1 - 1e-12)).sum()

    return optimize.minimize(compute_deviance, start, bounds=bounds).fun


def test_the_fit_is_as_likely_as_scipys_from_the_truth():
    rng = np.random.default_rng(1)
    levels = rng.choice([0, 0.1, 0.8, 1], (2, 12, 1))
    truth = np.r_[10 ** rng.uniform(-1.5, 0.5, (1, 12, 1)), rng.uniform(0.7, 3, (1, 12, 1)), levels]
    fitted = ed.fit(make_count_screen(evaluate_hill(DOSE, *truth), 30), models=["ll4"])
    affected = np.round(30 * fitted.response.values)
    deviance = -2 * stats.binom.logpmf(affected, 30, predict_selected_mean(fitted, DOSE).clip(0, 1)).sum(axis=1)
    assert_allclose(fitted.bic, deviance + 4 * np.log(8), rtol=1e-8)
    bounds = [(1e-4, 1e3), (0.05, 10), (0, 1), (0, 1)]
    for curve_affected, actual, start in zip(affected, deviance, truth[..., 0].T, strict=True):
        assert (
            actual
            <= minimise_deviance(curve_affected, 30, lambda *values: evaluate_hill(DOSE, *values), start, bounds) + 1e-5
        )


def test_individuals_give_the_fit_of_their_groups():
    grouped = ed.fit_curve(DOSE, AFFECTED / 40, trials=np.full(8, 40), **MORTALITY)
    individual = ed.fit_curve(
        DOSE.repeat(40), (np.arange(40) < AFFECTED[:, None]).ravel(), trials=np.ones(320), **MORTALITY
    )
    assert_allclose(
        [individual.location, individual.slope, individual.baseline],
        [grouped.location, grouped.slope, grouped.baseline],
    )


def test_limits_are_where_a_likelihood_ratio_test_rejects():
    fitted = ed.fit_curve(DOSE, AFFECTED / 40, trials=np.full(8, 40), interval="profile", **MORTALITY)
    bmd = fitted.eadrm.benchmark_dose()
    assert fitted.dispersion == 1
    assert bmd.bmd.item() == pytest.approx(fitted.eadrm.ec(10).item())  # with a plateau of 1, they are the same
    for limit, odds, level in [(fitted.ec50_low, 1, 0.95), (fitted.ec50_high, 1, 0.95), (bmd.bmdl, 9, 0.9)]:

        def predict_constrained_mean(slope, natural_mortality, dose=limit, odds=odds):
            return evaluate_hill(DOSE, dose.item() * odds ** (1 / slope), slope, natural_mortality, 1)

        deviance = minimise_deviance(AFFECTED, 40, predict_constrained_mean, [1, 0.1], [(0.05, 10), (0, 1)])
        assert stats.chi2.cdf(deviance + 2 * get_log_likelihood(fitted, 3), 1) == pytest.approx(level, abs=0.004)


def test_standard_errors_are_those_of_logistic_regression_widened_by_the_dispersion():
    dose = DOSE[1:]
    affected = np.array([1, 9, 5, 30, 22, 39, 36])
    fitted = ed.fit_curve(dose, affected / 40, trials=np.full(7, 40), **LOGIT)
    probability = fitted.eadrm.predict(dose).values
    design = np.c_[np.ones(7), np.log(dose)]
    variance = 40 * probability * (1 - probability)
    dispersion = ((affected - 40 * probability) ** 2 / variance).sum() / 5
    assert fitted.dispersion.item() == pytest.approx(dispersion)
    expected = np.sqrt(dispersion * np.linalg.inv(design.T * variance @ design)[1, 1])
    assert fitted.eadrm.standard_errors().slope.item() == pytest.approx(expected, rel=1e-6)
    band = fitted.eadrm.band(dose)
    assert (band.low.min(), band.high.max()) == (0, 1)


@pytest.mark.parametrize("correlation", [1e-6, 0.1])
def test_limits_cover_the_truth(correlation):
    dose = DOSE.repeat(3)
    mean = np.tile(evaluate_hill(dose, 0.3, 1.5, 0.05, 0.95), (1000, 1))
    concentration = 1 / correlation - 1
    screen = make_count_screen(
        np.random.default_rng(2).beta(mean * concentration, (1 - mean) * concentration), 20, dose
    )
    fitted = ed.fit(screen, models=["ll4"], interval="profile")
    assert 0.92 <= ((fitted.ec50_low < 0.3) & (fitted.ec50_high > 0.3)).mean() <= 0.985


def test_selection_separates_effects_from_noise_and_allows_none_or_all_affected():
    probability = np.r_[
        np.tile(evaluate_hill(DOSE, 0.3, 1.5, 0.1, 0.9), (50, 1)),
        np.full((50, 8), 0.2),
        np.zeros((1, 8)),
        np.ones((1, 8)),
    ]
    fitted = ed.fit(make_count_screen(probability, 40))
    assert (fitted.model[:50] != "constant").all()
    assert (fitted.model[50:] == "constant").mean() > 0.7
    assert fitted.top[-2:].values.tolist() == [0, 1]
    assert_allclose(fitted.baseline[-2:], [0, 1], atol=1 / 320)  # less than one of all who were tested
    assert np.isfinite(fitted.bic).all()


def test_a_store_gives_the_same_fit(tmp_path):
    screen = make_count_screen(np.tile(evaluate_hill(DOSE, 0.3, 1.5, 0.1, 0.9), (5, 1)), 40)
    screen.to_zarr(tmp_path / "screen.zarr", consolidated=False)
    ed.fit_store(tmp_path / "screen.zarr", models=["ll4"])
    names = ["location", "bic", "dispersion"]
    stored = ed.open_fit(tmp_path / "screen.zarr")[names].compute()
    xr.testing.assert_equal(stored, ed.fit(screen, models=["ll4"])[names])


@pytest.mark.parametrize(
    ("response", "options", "message"),
    [
        (AFFECTED, {"trials": np.full(8, 40)}, "Divide the number affected"),
        (AFFECTED / 40, {"trials": np.full(8, -1)}, "negative"),
        (AFFECTED / 40, {"trials": np.full(8, 40), "loss": "huber"}, "for measurements"),
        (AFFECTED / 40, {"trials": np.full(8, 40), "interval": "bootstrap"}, "for measurements"),
        (AFFECTED / 40, {"trials": np.full(8, 40), "fixed": {"plateau": 100}}, "from 0 to 1"),
        (AFFECTED / 40, {"loss": "binomial"}, "the number tested"),
    ],
)
def test_invalid_counts_and_settings_are_rejected(response, options, message):
    with pytest.raises(ed.InputError, match=message):
        ed.fit_curve(DOSE, response, **options)


@pytest.mark.parametrize(
    ("file", "columns", "settings", "location", "slope", "likelihood", "parameter_count"),
    [
        ("finney71", "dose affected total", LOGIT, 4.828919, -3.103549, -10.3222267, 2),
        ("finney71", "dose affected total", LOGIT | {"models": ["ln4"]}, 4.845493, -1.829769, -10.4796827, 2),
        ("deguelin", "dose r n", LOGIT, 9.952155, -1.937061, -16.7784448, 2),
        ("deguelin", "dose r n", MORTALITY, 18.6037725, -4.1368109, -11.1440787, 3),
        ("earthworms", "dose number total", {"models": ["ll3"]}, 0.2924355, 1.5055744, -36.1551791, 3),
        ("selenium", "conc dead total", MORTALITY, 262.86153, -1.58206944, -23.6577055, 3),
    ],
)
def test_the_classic_counts_match_drc(
    shared_data, file, columns, settings, location, slope, likelihood, parameter_count
):
    table = pd.read_csv(shared_data / "textbook" / f"{file}.csv")
    dose, affected, trials = (table.query("type == 1") if "type" in table else table)[columns.split()].to_numpy().T
    fitted = ed.fit_curve(dose, affected / trials, trials=trials, **settings)
    assert [fitted.location.item(), fitted.slope.item()] == pytest.approx([location, slope], rel=2e-5)
    assert get_log_likelihood(fitted, parameter_count) == pytest.approx(likelihood, rel=1e-8)


def test_an_overdispersed_screen_keeps_its_false_discovery_rate():
    mean = np.r_[np.tile(evaluate_hill(DOSE, 0.3, 1.5, 0.3, 0.95), (100, 1)), np.full((900, 8), 0.3)]
    fitted = ed.fit(
        make_count_screen(np.random.default_rng(3).beta(24 * mean, 24 * (1 - mean)), 50)
    )  # thrice the variance
    assert (fitted.p_value[100:] < 0.01).mean() < 0.02
    assert fitted.active[100:].sum() <= 3
    assert fitted.active[:100].sum() > 90


def test_limits_of_a_single_truncated_bioassay_cover_an_ec50_beyond_its_doses():
    dose = np.array([0, 1, 3, 10, 30])
    screen = make_count_screen(np.tile(evaluate_hill(dose, 45, 2, 0.02, 1), (20, 1)), 50, dose)
    fitted = xr.concat([ed.fit(screen.isel(curve=row))[["ec50_high", "ec50_relation"]] for row in range(20)], "curve")
    assert (fitted.ec50_high > 45).mean() >= 0.9
