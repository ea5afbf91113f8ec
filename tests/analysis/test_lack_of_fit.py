import numpy as np
import pandas as pd
import pytest
from scipy import stats

import eadrm_dist as ed
from tests.interval_simulation import SimulationDesign, simulate_paired_screen
from tests.screens import evaluate_hill

DOSE = np.geomspace(0.01, 100, 7).repeat(3)
RESPONSE = np.random.default_rng(0).normal(evaluate_hill(DOSE, 1), 0.05)
LOGIT = {"models": ["ll4"], "fixed": {"baseline": 0, "plateau": 1}}


def test_a_constant_is_tested_as_in_an_anova():
    actual = ed.fit_curve(DOSE, RESPONSE, models=["constant"]).eadrm.lack_of_fit()
    assert (actual.f_statistic, actual) == pytest.approx(tuple(stats.f_oneway(*RESPONSE.reshape(7, 3))))
    assert (actual.misfit_degrees, actual.noise_degrees) == (6, 14)


@pytest.mark.parametrize(
    "design",
    [
        SimulationDesign(),
        SimulationDesign(replicates=1, trials=50),
        SimulationDesign(replicates=4, trials=50, correlation=0.05),
    ],
)
def test_the_right_model_is_seldom_rejected_and_a_wrong_one_often(design):
    screen = simulate_paired_screen(300, design)
    right, wrong = (ed.fit(screen, models=[model]).eadrm.lack_of_fit() for model in ("ll4", "exp"))
    assert 0.01 < (right < 0.05).mean() < 0.08
    assert (wrong < 0.05).mean() > 0.5


def test_p_value_is_nan_without_pure_error_or_degrees_of_freedom():
    for dose, response in [(DOSE[::3], RESPONSE[::3]), (DOSE, RESPONSE[::3].repeat(3)), (DOSE[6:18], RESPONSE[6:18])]:
        assert ed.fit_curve(dose, response, models=["ll4"]).eadrm.lack_of_fit().isnull()


def test_an_outlier_is_excluded():
    with_outlier = ed.fit_curve(DOSE, RESPONSE + 2 * (np.arange(21) == 4), models=["ll4"], loss="student")
    assert with_outlier.eadrm.lack_of_fit().noise_degrees == 13


@pytest.mark.parametrize(
    ("file", "columns", "settings", "p"),
    [
        ("ryegrass", "conc rootl", {"models": ["ll4"]}, 0.8665),
        ("lettuce", "conc weight", {"models": ["ll3"]}, 0.0941),
        ("DNase_runs1_2", "conc density", {"models": ["ll4"]}, 0.0051),
        ("deguelin", "dose r n", LOGIT, 0.0096),
        ("deguelin", "dose r n", LOGIT | {"fixed": {"plateau": 1}}, 0.2550),
    ],
)
def test_textbook_data_match_drc(shared_data, file, columns, settings, p):
    table = pd.read_csv(shared_data / "textbook" / f"{file}.csv")
    dose, response, *trials = (table.query("Run == 1") if "Run" in table else table)[columns.split()].to_numpy().T
    if trials:
        response = response / trials[0]
        settings = settings | {"trials": trials[0]}
    assert ed.fit_curve(dose, response, **settings).eadrm.lack_of_fit().item() == pytest.approx(p, abs=5e-5)
