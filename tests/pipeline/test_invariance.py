"""Results do not depend on chunking, batching, threads, workers, other curves, layout or units."""

import numpy as np
import pytest
import xarray as xr
from distributed import Client
from hypothesis import given, settings
from hypothesis import strategies as st

import eadrm_dist as ed
from eadrm_dist.inference.hits import HIT_CALL_INPUT_NAMES
from eadrm_dist.store import create_store
from eadrm_dist.store.stored_priors import get_priors
from tests.screens import make_ragged_screen, make_screen, predict_selected_mean

BEST_FIT_RESULTS = [
    "status",
    "model",
    "top",
    "bottom",
    "slope",
    "location",
    "asymmetry",
    "scale",
    "rate",
    "rss",
    "candidate_score",
]
PRIOR_DEPENDENT_RESULTS = [
    "baseline",
    "plateau",
    "midpoint",
    "hill",
    "skew",
    "auc",
    "p_value",
    "noise",
    *HIT_CALL_INPUT_NAMES,
]
seeds = st.integers(0, 2**32)
few_examples = settings(max_examples=8)


def get_best_fits(fitted, *other_names):
    return fitted[[*BEST_FIT_RESULTS, *other_names]].drop_vars("prior")


@few_examples
@given(seeds, st.sampled_from([{}, {"loss": "student"}, {"fixed": {"slope": 1}, "weighting": "relative"}]))
def test_results_are_independent_of_other_curves(seed, options):
    screen = make_ragged_screen(90, seed)
    order = np.random.default_rng(seed).permutation(90)
    whole = ed.fit(screen, **options)
    for rows in (order, order[:37], order[:1]):
        part, expected = screen.isel(curve=rows), whole.isel(curve=rows)
        xr.testing.assert_equal(get_best_fits(ed.fit(part, **options)), get_best_fits(expected))
    xr.testing.assert_equal(
        ed.fit(screen.isel(curve=order[:37]), prior=whole, **options)[PRIOR_DEPENDENT_RESULTS],
        whole[PRIOR_DEPENDENT_RESULTS].isel(curve=order[:37]),
    )


@pytest.mark.parametrize(
    "options", [{}, {"fixed": {"baseline": 1}}, {"models": ["ll5"], "bounds": {"slope": (0.5, 40)}}]
)
def test_shared_and_per_curve_doses_give_identical_fits(options):
    screen = ed.simulate(300, seed=4).drop_attrs()
    dose = np.tile(screen.dose, (300, 1))
    dose[-1] = np.geomspace(0.01, 3, 8)
    whole = ed.fit(screen, **options)
    mixed = ed.fit(make_screen(dose, screen.response), **options)
    for name in BEST_FIT_RESULTS:
        np.testing.assert_array_equal(mixed[name][:-1], whole[name][:-1], name)


def test_group_priors_are_identical_in_memory_lazily_and_in_a_store(tmp_path, monkeypatch):
    monkeypatch.setattr("eadrm_dist.pipeline.stages.MAX_PRIOR_TASKS", 4)  # so that some tasks have several groups
    screen = ed.simulate(6 * 12, seed=2).assign_coords(run=("curve", np.arange(6 * 12) % 6))
    create_store(screen, tmp_path / "screen.zarr")
    options = {"group": "run", "models": ["ll4"]}
    whole = ed.fit(screen, **options)
    last_group = ed.fit(screen.isel(curve=screen.run == 5), models=["ll4"])
    assert get_priors(whole)["5"].digest == get_priors(last_group)[""].digest
    stored = ed.fit_store(tmp_path / "screen.zarr", workers=2, progress=False, **options)
    for other in (ed.fit(screen.chunk(curve=50), **options), stored):
        np.testing.assert_array_equal(other.prior, whole.prior)


def test_bands_and_limits_are_independent_of_threads():
    fitted = ed.fit(ed.simulate(2500, seed=5))
    rows = {"curve": slice(1100, 1400)}  # spans the boundary between two threads' blocks
    for derive in (lambda accessor: accessor.band([0, 0.1, 10]), lambda accessor: accessor.benchmark_dose()):
        xr.testing.assert_equal(derive(fitted.eadrm).isel(rows), derive(fitted.isel(rows).eadrm))


@few_examples
@given(st.integers(30, 70), st.integers(35, 60), st.integers(1, 8), st.sampled_from(["bic", "pooled"]))
def test_results_are_independent_of_chunking(compounds, lines, doses, criterion):
    flat = ed.simulate(70 * 60, seed=compounds)
    screen = xr.Dataset(
        {"response": (("compound", "line", "dose"), flat.response.data.reshape(70, 60, 8))}, flat.coords
    )
    lazy = ed.fit(screen.chunk(compound=compounds, line=lines, dose=doses), criterion=criterion)
    assert lazy.ec50.chunks
    xr.testing.assert_identical(lazy.compute(), ed.fit(screen, criterion=criterion))


def test_results_are_independent_of_workers_in_a_screen_larger_than_the_sample():
    with Client(processes=False, n_workers=2, dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0"):
        lazy = ed.fit(ed.simulate(45_000, chunks=2_500), models=["constant", "ll4"]).compute()
    xr.testing.assert_identical(lazy, ed.fit(ed.simulate(45_000), models=["constant", "ll4"]))


@pytest.mark.parametrize("options", [{}, {"loss": "huber", "models": ["ll4"]}])
def test_results_are_independent_of_batch_size_with_heteroscedastic_noise(options, monkeypatch):
    noiseless = ed.simulate(1024, doses=12, noise=0.0)
    screen = noiseless.assign(
        response=(noiseless.response + 0.1) * np.random.default_rng(0).lognormal(0, 0.1, noiseless.response.shape)
    )
    monkeypatch.setattr("eadrm_dist.pipeline.inference.MAX_BATCH_ELEMENTS", 1)
    in_small_batches = ed.fit(screen, **options)
    assert np.isfinite(get_priors(in_small_batches)[""].transform.knee)
    monkeypatch.undo()
    xr.testing.assert_identical(in_small_batches, ed.fit(screen, **options))


@few_examples
@given(seeds, st.floats(-12, 12), st.floats(-20, 20))
def test_point_order_and_units_change_only_rounding(seed, dose_decades, response_decades):
    screen = make_ragged_screen(60, seed)
    dose_unit = 10**dose_decades
    response_unit = 10**response_decades
    other = screen.isel(point=np.random.default_rng(seed).permutation(40))
    other = other.assign(dose=other.dose * dose_unit, response=other.response * response_unit)
    first, second = ed.fit(screen), ed.fit(other)
    xr.testing.assert_equal(first.model, second.model)
    np.testing.assert_allclose(second.rss / response_unit**2, first.rss, rtol=1e-7)
    for name, unit in {"location": dose_unit, "slope": 1, "asymmetry": 1, "rate": 1 / dose_unit}.items():
        np.testing.assert_allclose(second[name] / unit, first[name], rtol=1e-4)
    magnitude = abs(screen.response).max("point").to_numpy()[:, None]
    dose = screen.dose.to_numpy()
    np.testing.assert_allclose(
        predict_selected_mean(second, dose * dose_unit) / response_unit / magnitude,
        predict_selected_mean(first, dose) / magnitude,
        atol=1e-6,
    )


@pytest.mark.parametrize("chunks", [None, {}])
def test_every_layout_of_the_same_points_gives_the_same_fit(chunks):
    wide = ed.simulate(24, replicates=2)[["response"]]
    flat = wide.stack(point=["dose", "replicate"]).reset_index("point").drop_vars("replicate")
    layouts = [
        wide.transpose("replicate", "curve", "dose"),
        flat,
        flat.assign_coords(dose=flat.dose.broadcast_like(flat.response)),
        flat.assign(weight=("curve", np.ones(24))).pad(point=(0, 3)),
    ]
    expected = ed.fit(wide)
    for layout in layouts:
        fitted = ed.fit(layout if chunks is None else layout.chunk(chunks))
        xr.testing.assert_equal(get_best_fits(fitted, "ec50").compute(), get_best_fits(expected, "ec50"))
    single = wide.isel(curve=3)
    xr.testing.assert_equal(
        get_best_fits(ed.fit(single if chunks is None else single.chunk())).compute(),
        get_best_fits(expected).isel(curve=3),
    )
