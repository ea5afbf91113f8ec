"""Custom formulas, from tracing to stores."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import eadrm_dist as ed
from eadrm_dist.cli import main
from eadrm_dist.models.expressions import make_variable, to_numeric_expression
from eadrm_dist.models.formula import build_formula_model
from eadrm_dist.settings import CustomModel
from tests.screens import evaluate_hill, make_responses_with_optimum, make_screen

DOSE = np.r_[0, np.geomspace(0.01, 100, 9)]
BOUNDS = {"vmax": (1, 1e4), "km": (1e-4, 10)}
LEVEL_BOUNDS = {"high": (-10, 10), "low": (-10, 10)}


def evaluate_michaelis_menten(dose, vmax, km):
    return vmax * dose / (km + dose)


MM = ed.custom_model("mm", evaluate_michaelis_menten, BOUNDS)
HILL = ed.custom_model(
    "custom_hill",
    lambda dose, high, low, half, power: low + (high - low) / (1 + (dose / half) ** power),
    LEVEL_BOUNDS | {"half": (1e-4, 1e4), "power": (0.05, 10)},
)


def make_falling_screen(curve_count=30):
    rng = np.random.default_rng(0)
    mean = evaluate_hill(
        DOSE, 10 ** rng.uniform(-0.7, 0.7, (curve_count, 1)), rng.uniform(0.8, 1.5, (curve_count, 1)), 1, 0.2
    )
    return make_screen(DOSE, rng.normal(mean, 0.02))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, a: a**x + x**a + (x - a) ** 3 + (x * a) ** -1.5 + 2**a,
        lambda x, a: np.log10(a * x) + np.log1p(x / a) - np.log2(np.exp(a)) + np.expm1(-a * x),
        lambda x, a: np.tanh(a * x) * np.sinh(a) / np.cosh(x - a) + np.sin(a * x) * np.cos(a) + np.arctan(x / a),
        lambda x, a: np.where((x > a) & ~(x >= 3 * a), a * x, abs(a - x)) + (x < a) * a + np.sign(x - a),
        lambda x, a: np.minimum(x, a) * np.maximum(a * a, x) + np.clip(x, a, None) + np.sqrt(np.square(a) + x),
        lambda x, a: special.expit(a - x) + special.erf(a * x) + special.erfc(a) + special.ndtr(x - a),
    ],
)
def test_a_traced_formula_keeps_its_values_and_gets_its_derivative(formula):
    x = np.geomspace(0.1, 9, 12)
    a = np.float64(1.3)
    dose = make_variable("x", is_nonnegative=True)
    parameter = make_variable("a", is_nonnegative=True)
    traced = to_numeric_expression(formula(dose, parameter))
    memo = {dose.key: x, parameter.key: a}
    assert_allclose(traced.evaluate(memo), formula(x, a), rtol=1e-10)
    assert_allclose(
        traced.differentiate("a").evaluate(memo), (formula(x, a + 1e-6) - formula(x, a - 1e-6)) / 2e-6, 1e-6
    )


def test_a_synthetic_puromycin_design_matches_r_nls():
    dose = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
    rate = make_responses_with_optimum(
        lambda *values: evaluate_michaelis_menten(dose, *values), [212.68370727, 0.06412123], 1195.44881
    )
    fitted = ed.fit_curve(dose, rate, models=[MM])
    errors = fitted.eadrm.standard_errors()
    assert_allclose(
        [fitted.vmax, fitted.km, fitted.ec50, fitted.plateau], [212.68370727, *[0.06412123] * 2, 212.6837], 1e-6
    )
    assert_allclose([errors.vmax, errors.km], [6.947153198, 0.008280944], rtol=1e-5)


def test_the_puromycin_data_match_r_nls(shared_data):
    table = pd.read_csv(shared_data / "textbook" / "Puromycin.csv").query("state == 'treated'")
    fitted = ed.fit_curve(table.conc, table.rate, models=MM)
    assert_allclose([fitted.vmax, fitted.km, fitted.rss], [212.68370727, 0.06412123, 1195.44881], rtol=2e-6)


def test_a_custom_hill_formula_matches_ll4():
    custom, built_in = (ed.fit(make_falling_screen(), models=[model], interval="profile") for model in (HILL, "ll4"))
    assert custom.active.all()
    for name in ("rss", "bic", "ec50", "baseline", "plateau", "effect", "auc"):
        assert_allclose(custom[name], built_in[name], rtol=1e-4, err_msg=name)
    assert_allclose([custom.ec50_low, custom.ec50_high], [built_in.ec50_low, built_in.ec50_high], rtol=0.01)
    for derive in (
        lambda fit: fit.predict([0, 0.5, 7]),
        lambda fit: fit.ec(20),
        lambda fit: fit.ic(0.5),
        lambda fit: fit.band([0, 0.5, 7]).low,
        lambda fit: fit.benchmark_dose(percent=10).bmdl,
    ):
        assert_allclose(derive(custom.eadrm), derive(built_in.eadrm), rtol=5e-3)
    assert_allclose(custom.eadrm.standard_errors().half, built_in.eadrm.standard_errors().location, rtol=1e-3)


def test_model_selection_includes_custom_models():
    means = np.r_[
        np.tile(evaluate_michaelis_menten(DOSE, 100, 0.5), (20, 1)), np.tile(evaluate_hill(DOSE, 1, 2, 90, 30), (20, 1))
    ]
    fitted = ed.fit(make_screen(DOSE, np.random.default_rng(0).normal(means, 2)), models=[MM, "ll4"])
    assert (fitted.model[:20] == "mm").mean() > 0.5
    assert (fitted.model[20:] == "ll4").all()
    assert (fitted.km.notnull() == (fitted.model == "mm")).all()
    axes = fitted.isel(curve=0).eadrm.plot_candidates()
    assert {text.get_text().split(":")[0] for text in axes.get_legend().get_texts()} == {"mm", "ll4"}


def test_a_bell_shape_with_an_offset_has_its_ec50_before_its_peak():
    def evaluate_bell(dose, height, shift, decay):
        return 1 + height * dose * np.exp(decay * (dose - shift) ** 2) / (1 + dose)

    model = ed.custom_model("bell", evaluate_bell, {"height": (0, 100), "shift": (-50, 50), "decay": (-10, -1e-4)})
    dose = np.linspace(0, 20, 21)
    fitted = ed.fit_curve(dose, evaluate_bell(dose, 7, 9, -0.05), models=[model])
    assert_allclose(
        [fitted.height, fitted["shift"], fitted.decay, fitted.baseline, fitted.plateau], [7, 9, -0.05, 1, 1], 1e-6
    )
    peak = optimize.minimize_scalar(lambda x: -evaluate_bell(x, 7, 9, -0.05), (5, 9, 15))
    ec50 = optimize.brentq(lambda x: evaluate_bell(x, 7, 9, -0.05) - (1 - peak.fun) / 2, 0, peak.x)
    assert_allclose(
        [fitted.peak_dose, fitted.peak_height, fitted.eadrm.ec(50, extrapolate=True)],
        [peak.x, -peak.fun, ec50],
        rtol=1e-5,
    )


def test_an_edited_formula_is_recompiled_and_an_undefined_value_gets_a_status():
    response = evaluate_michaelis_menten(DOSE, 100, 0.5)
    edited = ed.custom_model("mm", lambda dose, vmax, km: vmax * np.log(dose / km), BOUNDS)
    assert ed.fit_curve(DOSE, response, models=[MM]).rss < 1e-12
    fitted = ed.fit(make_screen(DOSE, [response, np.r_[np.nan, response[1:]]]), models=[edited])
    assert fitted.status.values.tolist() == ["not_finite", "ok"]
    assert fitted.rss[1].item() == pytest.approx(np.polyfit(np.log(DOSE[1:]), response[1:], 1, full=True)[1][0])
    assert np.isnan(fitted.plateau).all()
    assert ed.fit_curve(DOSE, response, models=[edited, "ll4"]).model == "ll4"


def test_constraints_counts_and_robust_losses_apply():
    screen = make_falling_screen(5)
    pinned = (ed.fit(screen, models=[model], fixed={name: 1}) for model, name in ((HILL, "power"), ("ll4", "slope")))
    assert_allclose(*(fitted.rss for fitted in pinned), rtol=1e-6)
    assert_allclose(*(ed.fit(screen, models=[model], loss="student").bic for model in (HILL, "ll4")), atol=0.01)
    trials = np.full(10, 50)
    affected = np.array([5, 7, 4, 9, 14, 25, 33, 41, 38, 40])
    fitted = ed.fit_curve(DOSE, affected / 50, trials=trials, models=[HILL])
    log_likelihood = stats.binom.logpmf(affected, 50, fitted.eadrm.predict(DOSE)).sum()
    built_in = ed.fit_curve(DOSE, affected / 50, trials=trials, models=["ll4"])
    assert_allclose([fitted.bic, built_in.bic], 4 * np.log(10) - 2 * log_likelihood, rtol=1e-6)


def test_the_formula_is_pickled_for_workers_but_not_stored(tmp_path, monkeypatch):
    store = tmp_path / "screen.zarr"
    screen = make_falling_screen(5)
    screen.to_zarr(store, consolidated=False)
    ed.fit_store(store, models=[HILL])
    expected = ed.fit(screen, models=[HILL])
    pickled_settings = pickle.dumps(ed.Settings(models=[HILL]))
    xr.testing.assert_equal(ed.fit(screen.chunk(curve=2), models=[HILL]).half.compute(), expected.half)
    with monkeypatch.context() as another_process:
        another_process.setattr(CustomModel, "formulas", {})
        build_formula_model.cache_clear()
        stored = ed.open_fit(store).compute()
        assert_allclose(stored.half, expected.half)
        with pytest.raises(ed.InputError, match=r"--models FILE\.py:custom_hill"):
            stored.eadrm.predict([1])
        pickle.loads(pickled_settings)
        assert_allclose(stored.eadrm.predict([1]), expected.eadrm.predict([1]))


def test_the_command_line_takes_a_model_from_a_file(tmp_path, monkeypatch):
    source, table, results = (tmp_path / name for name in ("my models.py", "table.csv", "results.csv"))
    source.write_text(
        f"import eadrm_dist as ed\nmm = ed.custom_model('mm', lambda x, vmax, km: vmax * x / (km + x), {BOUNDS})"
    )
    pd.DataFrame({"compound": "a", "dose": DOSE, "response": evaluate_michaelis_menten(DOSE, 100, 0.5)}).to_csv(
        table, index=False
    )
    result = CliRunner().invoke(
        main, ["fit", str(table), "--models", f"constant,{source}:mm", "--export", str(results)]
    )
    assert result.exit_code == 0, result.output
    assert pd.read_csv(results).km.item() == pytest.approx(0.5)
    store = str(tmp_path / "screen.zarr")
    CliRunner().invoke(main, ["fit", str(table), "--models", f"{source}:mm", "--store", store])
    monkeypatch.setattr(CustomModel, "formulas", {})
    build_formula_model.cache_clear()
    export = ["export", store, str(tmp_path / "more.csv"), "--ec", "90"]
    assert "add --models" in CliRunner().invoke(main, export).output
    assert CliRunner().invoke(main, [*export, "--models", f"{source}:mm"]).exit_code == 0
    assert pd.read_csv(tmp_path / "more.csv").ec90.item() == pytest.approx(4.5)
    assert "has no model 'other'" in CliRunner().invoke(main, ["fit", str(table), "--models", f"{source}:other"]).output


@pytest.mark.parametrize(
    ("formula", "bounds", "message"),
    [
        (lambda x, a: a * np.floor(x), {"a": (0, 1)}, "uses floor"),
        (lambda x, a: a * x / np.mean(x), {"a": (0, 1)}, "uses mean"),
        (lambda x, a: a * x / x.max(), {"a": (0, 1)}, "'max'"),
        (lambda x, a: a if x > 1 else 0, {"a": (0, 1)}, "uses if"),
        (lambda x, a: math.exp(a * x), {"a": (0, 1)}, "math module"),
        (lambda x, a: a * x * DOSE, {"a": (0, 1)}, "single number"),
        (lambda x, a, b: a * x, {"a": (0, 1), "b": (0, 1)}, "does not depend on b"),
        (lambda x, a, b: a * x + b, {"a": (0, 1)}, "each of a, b"),
        (lambda x, a: a * x, {"a": (0, np.inf)}, "finite"),
        (lambda x, a: a * x, {"a": (2, 1)}, "low < high"),
        (lambda x, ec50: x / ec50, {"ec50": (1, 2)}, "another name"),
        (lambda x, a, b, c, d, e, f, g: x, {}, "1 to 6"),
    ],
)
def test_an_invalid_formula_is_rejected_with_its_cause(formula, bounds, message):
    with pytest.raises(ed.InputError, match=message):
        ed.custom_model("bad", formula, bounds)
