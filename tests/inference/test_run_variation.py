"""The limits of curves that pool several runs, against simulated truths and the t interval."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from scipy import stats

import eadrm_dist as ed
from eadrm_dist.errors import StoreError

DOSES = np.geomspace(0.003, 10, 8)
LIMIT_NAMES = ["ec50_low", "ec50_high", "ic50_low", "ic50_high"]


def make_screen(log10_shifts: np.ndarray, noise: float = 5.0, seed: int = 0) -> xr.Dataset:
    """Simulate % inhibition with `log10_shifts` of shape (curve, run). `true_ec50` is the IC50 too."""
    rng = np.random.default_rng(seed)
    curve_count, run_count = log10_shifts.shape
    ec50 = 10 ** rng.uniform(-1.3, -0.2, curve_count)
    hill = rng.lognormal(0.1, 0.25, (curve_count, 1, 1))
    mean = 100 / (1 + (ec50[:, None, None] * 10 ** log10_shifts[:, None] / DOSES[:, None]) ** hill)
    response = (("curve", "dose", "replicate"), rng.normal(mean, noise), {"long_name": "% inhibition", "units": "%"})
    runs = [f"day {index + 1}" for index in range(run_count)]
    return xr.Dataset(
        {"response": response}, {"dose": DOSES, "point_run": ("replicate", runs), "true_ec50": ("curve", ec50)}
    )


def draw_shifts(curve_count: int, run_count: int, sd: float) -> np.ndarray:
    return np.random.default_rng(run_count).normal(0, sd, (curve_count, run_count))


def make_table(screen: xr.Dataset, run_column: str = "Run") -> pd.DataFrame:
    rows = screen["response"].to_dataframe().reset_index()
    columns = {"Compound": "c" + rows["curve"].astype(str), run_column: rows["point_run"], "Conc (uM)": rows["dose"]}
    return pd.DataFrame(columns | {"% Inhibition": rows["response"]})


def compute_coverage(fitted: xr.Dataset, name: str = "ec50") -> float:
    return float(((fitted[f"{name}_low"] <= fitted.true_ec50) & (fitted.true_ec50 <= fitted[f"{name}_high"])).mean())


def compute_widths(fitted: xr.Dataset) -> np.ndarray:
    return np.log10(fitted.ec50_high / fitted.ec50_low).to_numpy()


def stack_limits(fitted: xr.Dataset) -> np.ndarray:
    return np.array([fitted[name] for name in LIMIT_NAMES])


@pytest.fixture(scope="module")
def screen() -> xr.Dataset:
    return make_screen(draw_shifts(12, 3, 0.3))


@pytest.fixture(scope="module")
def fitted(screen: xr.Dataset) -> xr.Dataset:
    return ed.fit(screen)


@pytest.mark.parametrize("run_count", [2, 3, 6])
@pytest.mark.parametrize("sd", [0.0, 0.1, 0.3])
def test_limits_cover_the_potency_of_the_compound(run_count, sd):
    fitted = ed.fit(make_screen(draw_shifts(600, run_count, sd)))
    assert 0.92 <= compute_coverage(fitted, "ec50") <= 0.98
    assert 0.92 <= compute_coverage(fitted, "ic50") <= 0.98


def test_limits_of_counts_cover_the_potency():
    screen = make_screen(draw_shifts(500, 3, 0.25), noise=0)
    affected = np.random.default_rng(1).binomial(40, screen.response / 100)
    fitted = ed.fit(screen.assign(response=(screen.response.dims, affected / 40), trials=40))
    assert 0.92 <= compute_coverage(fitted) <= 0.98


def test_only_discordant_curves_widen_in_a_consistent_screen():
    shifts = np.zeros((300, 3))
    shifts[0] = [-0.6, 0, 0.6]
    screen = make_screen(shifts)
    widths = compute_widths(ed.fit(screen))
    assert np.median(widths / compute_widths(ed.fit(screen.drop_vars("point_run")))) < 1.05
    assert widths[0] > 2 * stats.norm.ppf(0.975) * stats.sem(shifts[0])


@pytest.mark.parametrize("shifts", [[-0.3, 0, 0.3], [-0.3, -0.2, 0, 0.1, 0.4]])
def test_a_lone_compound_has_nearly_the_t_interval_of_its_runs(shifts):
    low, high = stats.t.interval(0.95, len(shifts) - 1, scale=stats.sem(shifts))
    assert compute_widths(ed.fit(make_screen(np.array([shifts]), noise=2))) == pytest.approx(high - low, rel=0.15)


@pytest.mark.parametrize("runs", [np.arange(8), np.arange(8) // 4], ids=["one dose", "half of the range"])
def test_plates_that_do_not_repeat_the_series_change_nothing(screen, runs):
    xr.testing.assert_equal(
        ed.fit(screen.assign_coords(point_run=("dose", runs))).drop_vars("point_run"),
        ed.fit(screen.drop_vars("point_run")),
    )


def test_runs_change_no_estimate_and_no_limit_of_a_named_model(screen, fitted):
    without_runs = screen.drop_vars("point_run")
    np.testing.assert_array_equal(fitted.ec50, ed.fit(without_runs).ec50)
    np.testing.assert_array_equal(*(stack_limits(ed.fit(data, models=["ll4"])) for data in (screen, without_runs)))


def test_derived_limits_match_the_stored_ones(fitted):
    ic50 = fitted.eadrm.ic(50, limits=True)
    np.testing.assert_allclose([ic50.low, ic50.high], [fitted.ic50_low, fitted.ic50_high], rtol=1e-6)
    ec50 = fitted.eadrm.ec(50, extrapolate=True, limits=True)
    np.testing.assert_allclose([ec50.low, ec50.high], [fitted.ec50_low, fitted.ec50_high], rtol=0.05)


def test_limits_are_independent_of_chunks():
    screen = make_screen(draw_shifts(2_100, 2, 0.2))
    labels = np.where(np.arange(2_100)[:, None] < 1_100, ["a", "a"], ["c", "b"])  # the first chunk has no runs
    screen = screen.assign_coords(point_run=(("curve", "replicate"), labels))
    lazy_fit = ed.fit(screen.chunk(curve=1_000))[LIMIT_NAMES].compute()
    np.testing.assert_array_equal(stack_limits(lazy_fit), stack_limits(ed.fit(screen)))


def test_curves_without_usable_runs_stop_no_fit(screen):
    response = screen.response.copy()
    response[0] = np.nan
    response[1] = 7.0
    response[2, :, 1:] = np.nan
    response[3, :, 0] = 0.0  # inactive in one run
    fitted = ed.fit(screen.assign(response=response))
    assert fitted.active.to_numpy().tolist() == [False, False] + [True] * 10
    assert (compute_widths(fitted)[2:] > 0).all()
    assert compute_widths(fitted)[3] > 1


@pytest.mark.parametrize("run_column", ["Plate", "Run", "Day", "Experiment", "Batch", "Assay date"])
def test_a_table_needs_no_option(screen, fitted, run_column):
    actual = ed.fit(ed.read_table(make_table(screen, run_column)))
    np.testing.assert_allclose(stack_limits(actual), stack_limits(fitted), rtol=1e-3)


def test_a_table_whose_curves_have_one_run_each_stores_no_runs(screen):
    assert "point_run" not in ed.read_table(make_table(screen), curve=["Compound", "Run"])
    assert "point_run" not in ed.read_table(make_table(screen).assign(Run=1))


def test_plates_are_runs_only_within_a_single_experiment():
    table = make_table(make_screen(np.zeros((2, 4))), "Plate")
    table["Day"] = np.where((table["Compound"] == "c0") & (table["Plate"] > "day 2"), 2, 1)
    assert [len(np.unique(runs)) for runs in ed.read_table(table).point_run] == [2, 4]


def test_raw_plates_are_runs(screen, fitted):
    samples = make_table(screen, "Plate")
    samples["Signal"] = 1_000 - 9 * samples.pop("% Inhibition")
    controls = pd.DataFrame({"Compound": ["DMSO", "blank"] * 2, "Signal": [990, 95, 1_010, 105]})
    wells = pd.concat([samples, *(controls.assign(Plate=plate) for plate in screen.point_run.to_numpy())])
    actual = ed.fit(ed.read_table(wells, negative="DMSO", positive="blank", normalise="inhibition"))
    np.testing.assert_allclose(stack_limits(actual), stack_limits(fitted), rtol=1e-3)


def test_appended_tables_are_runs_and_excluded_points_are_not(screen, fitted, tmp_path):
    store = tmp_path / "screen.zarr"
    paths = []
    for name, table in make_table(screen).groupby("Run"):
        paths.append(tmp_path / f"{name}.csv")
        table.drop(columns="Run").to_csv(paths[-1], index=False)
    np.testing.assert_allclose(
        stack_limits(ed.fit(ed.read_table(paths, curve="Compound"))), stack_limits(fitted), rtol=1e-3
    )
    for index, path in enumerate(paths):
        ed.import_table(path, store, curve="Compound", append=index > 0)
        ed.fit_store(store, progress=False)
    np.testing.assert_allclose(stack_limits(ed.open_fit(store)), stack_limits(fitted), rtol=1e-3)

    ed.exclude(store, dose=DOSES[3], reason="dispensing error")
    ed.fit_store(store, progress=False)
    expected = ed.fit(screen.drop_isel(dose=3))
    np.testing.assert_allclose(stack_limits(ed.open_fit(store)), stack_limits(expected), rtol=1e-2)


def test_a_store_is_stale_after_its_runs_change(screen, tmp_path):
    store = tmp_path / "screen.zarr"
    ed.import_table(make_table(screen), store)
    ed.fit_store(store, progress=False)
    zarr.open_array(store / "point_run")[0] = 0
    with pytest.raises(StoreError, match="out of date"):
        ed.open_fit(store).ec50_low.load()
