"""A rerun does what is missing, no more, and ends where an uninterrupted run would."""

import json
import logging
import shutil
import warnings

import numpy as np
import pytest
import xarray as xr
import zarr

import eadrm_dist as ed
from eadrm_dist.errors import SettingsError, StoreError
from eadrm_dist.store import create_store, get_fit_status, open_screen
from tests.store.support import (
    BLOCK_SIZE,
    CURVE_COUNT,
    FailingAtSecondBlockStore,
    FailingStore,
    assert_matches_in_memory_fit,
    fit_inline,
    hash_files,
    load_raw_dataset,
    run_cli,
)

RECORDS_PREFIX = "_eadrm/records/fits/_root"


def test_a_complete_store_is_not_written_again(store, screen):
    fit_inline(store)
    times = {path: path.stat().st_mtime_ns for path in store.rglob("*") if path.is_file()}
    assert fit_inline(store) == {"check-inputs": [0, 1, 2, 3], "sample-curves": [0, 1, 2, 3], "fit-curves": []}
    assert times == {path: path.stat().st_mtime_ns for path in store.rglob("*") if path.is_file()}


def test_a_masked_well_refits_only_its_block(store, screen):
    fit_inline(store)
    screen.response[2 * BLOCK_SIZE + 1, 4] = zarr.open_array(store / "response")[2 * BLOCK_SIZE + 1, 4] = np.nan
    assert fit_inline(store, prior=load_raw_dataset(store))["fit-curves"] == [2]
    fit_inline(store)
    assert_matches_in_memory_fit(load_raw_dataset(store), screen)


def test_an_edit_that_moves_the_pooled_noise_refits_all(store, screen):
    fit_inline(store, criterion="pooled")
    screen.response[0, 4] = zarr.open_array(store / "response")[0, 4] = 3.0
    assert fit_inline(store, criterion="pooled")["fit-curves"] == [0, 1, 2, 3]
    assert_matches_in_memory_fit(load_raw_dataset(store), screen, criterion="pooled")


@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning", "ignore::zarr.errors.UnstableSpecificationWarning")
def test_weights_added_with_xarray_which_drops_the_attributes(store, screen):
    fit_inline(store)
    weights = xr.Dataset({"weight": ("dose", [1.0] * 7 + [0.0])}, attrs=screen.attrs)
    weights.to_zarr(store, mode="a")
    assert not get_fit_status(store).is_complete
    fit_inline(store)
    assert_matches_in_memory_fit(load_raw_dataset(store), screen.assign(weights))


def test_a_hit_threshold_reruns_only_the_hit_call(store, screen):
    fit_inline(store)
    hits = load_raw_dataset(store).active.sum()
    assert fit_inline(store, fdr=1e-4, min_effect=12)["fit-curves"] == []
    assert load_raw_dataset(store).active.sum() < hits
    assert_matches_in_memory_fit(load_raw_dataset(store), screen, fdr=1e-4, min_effect=12)


@pytest.mark.parametrize(
    ("lost", "refitted", "closed"),
    [
        (f"{RECORDS_PREFIX}/fitted/1.json", [1], 4),
        ("top/c/3", [3], 4),
        (f"{RECORDS_PREFIX}/closed/2.json", [], 1),
        ("ec50/c/0", [], 1),
    ],
)
def test_a_lost_file_is_made_again(store, screen, lost, refitted, closed):
    fit_inline(store)
    original_files = hash_files(store)
    (store / lost).unlink()
    items_by_task = fit_inline(store)
    assert (items_by_task["fit-curves"], len(items_by_task["call-hits"])) == (refitted, closed)
    assert hash_files(store) == original_files


def test_other_settings_are_refused_by_name_until_overwritten(store, screen):
    fit_inline(store, models=["ll3", "bc4"])
    before = hash_files(store)
    with pytest.raises(StoreError, match=r"seed was 0 and is now 5.*--name.*--overwrite"):
        fit_inline(store, seed=5, models=["ll3", "bc4"])
    assert hash_files(store) == before
    fit_inline(store, overwrite=True, models=["ll4"], block_size=50)
    assert_matches_in_memory_fit(load_raw_dataset(store), screen, models=["ll4"])
    assert not (store / "peak_dose").exists()


def test_a_changed_shape_is_named_and_the_next_fit_follows_it(store):
    create_store(ed.simulate(CURVE_COUNT)[["response"]], store)
    fit_inline(store)
    zarr.open_array(store / "response").resize((CURVE_COUNT + 5, 8))
    with pytest.raises(StoreError, match=r"shape changed from \{'curve': 120.* to \{'curve': 125"):
        ed.open_fit(store)
    assert not get_fit_status(store).is_complete
    assert fit_inline(store)["fit-curves"]
    assert list(load_raw_dataset(store).status[-6:]) == ["ok"] + ["too_few_points"] * 5


@pytest.mark.parametrize(
    ("key", "value", "message"), [("version", "0.0.1", "0.0.1 made"), ("format_version", 99, "Upgrade")]
)
def test_other_versions_are_not_mixed_in(store, screen, key, value, message):
    fit_inline(store)
    manifest = store / RECORDS_PREFIX / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {key: value}))
    with pytest.raises(StoreError, match=message):
        fit_inline(store)


def test_named_fits_stand_beside_the_first(store, screen):
    fit_inline(store, name="simple", models=["ll3"])
    with pytest.raises(StoreError, match=r"no unnamed fit.*simple"):
        ed.open_fit(store)
    fit_inline(store)
    assert_matches_in_memory_fit(ed.open_fit(store, "simple"), screen, models=["ll3"])
    assert_matches_in_memory_fit(load_raw_dataset(store), screen)
    xr.testing.assert_identical(ed.open_fit(store).load(), load_raw_dataset(store))
    assert list(xr.open_zarr(store, group="simple").candidate) == ["ll3"]
    assert fit_inline(store, name="simple", models=["ll3"])["fit-curves"] == []
    with pytest.raises(StoreError, match="something else under 'response'"):
        fit_inline(store, name="response", overwrite=True)
    with pytest.raises(SettingsError, match="name"):
        fit_inline(store, name="../elsewhere")


def test_a_named_fit_avoids_a_conflict_with_a_users_variable(store):
    create_store(ed.simulate(20).assign(model=("curve", np.arange(20))), store)
    fit_inline(store, name="first")
    assert ed.open_fit(store, "first").model.dtype.kind == "U"
    assert list(load_raw_dataset(store).model) == list(range(20))


def test_a_users_group_is_not_taken_for_a_result(store, screen):
    zarr.open_group(store).create_group("flags", attributes={"mine": True})
    before = hash_files(store)
    for _ in range(2):
        with pytest.raises(StoreError, match="its own 'flags'"):
            fit_inline(store, overwrite=True)
    assert hash_files(store) == before


def test_a_copy_without_markers_is_still_a_fit(store, tmp_path, screen):
    fit_inline(store)
    copy = tmp_path / "copy.zarr"
    create_store(ed.open_fit(store), copy)
    assert get_fit_status(copy).to_dict() == get_fit_status(store).to_dict()
    with pytest.raises(StoreError, match="seed was 0"):
        fit_inline(copy, seed=1)
    fit_inline(copy)
    assert_matches_in_memory_fit(load_raw_dataset(copy), screen)


@pytest.mark.parametrize("damaged", ["response/c/2/0", "evidence_ec50/c/2"])
def test_a_corrupt_chunk_is_named_and_finished_work_is_kept(store, damaged):
    screen = ed.simulate(CURVE_COUNT, chunks=BLOCK_SIZE)
    create_store(screen, store)
    fit_inline(store)
    intact = (store / damaged).read_bytes()
    (store / damaged).write_bytes(intact[:-9] + b"\0" * 9)
    with pytest.raises(StoreError, match=r"Cannot decode .*(`response`, curve 60 to 89|block 2 of `evidence_ec50`)"):
        fit_inline(store, fdr=0.01)
    if damaged.startswith("response"):
        (store / damaged).write_bytes(intact)
    assert set(fit_inline(store, fdr=0.01)["fit-curves"]) <= {2}
    assert_matches_in_memory_fit(load_raw_dataset(store), screen, fdr=0.01)


KILL_COUNT = 7


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("change", [{"models": ["ll3"], "overwrite": True}, {"fdr": 1e-4}], ids=["overwrite", "fdr"])
def test_a_kill_between_any_two_writes(tmp_path, zarr_format, change):
    start = tmp_path / "start"
    uninterrupted = FailingStore(tmp_path / "uninterrupted")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ed.simulate(2 * BLOCK_SIZE)[["response"]].to_zarr(start, zarr_format=zarr_format)
    fit_inline(start)
    shutil.copytree(start, uninterrupted.root)
    fit_inline(uninterrupted, **change)
    old = load_raw_dataset(start)
    new = load_raw_dataset(uninterrupted.root)

    for max_write_count in np.linspace(
        5, uninterrupted.write_count - 5, KILL_COUNT if "overwrite" in change else KILL_COUNT // 2
    ).astype(int):
        interrupted = FailingStore(shutil.copytree(start, tmp_path / str(max_write_count)))
        interrupted.max_write_count = max_write_count
        with pytest.raises(StoreError, match="killed"):
            fit_inline(interrupted, **change)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            actual = load_raw_dataset(interrupted.root)
        if "eadrm_complete" in actual.attrs:
            assert actual.identical(old) or actual.identical(new)
        elif "status" in actual and not actual.equals(old):
            assert set(actual.status.values) <= {"ok", "pending"}
            done = (actual.status == "ok").values
            np.testing.assert_array_equal(actual.candidate_score[done], new.candidate_score[done])
            assert ((actual.rss == new.rss) | actual.rss.isnull()).all()
        fit_inline(interrupted.root, force_unlock=True, **change)
        assert hash_files(interrupted.root) == hash_files(uninterrupted.root)


def test_a_killed_overwrite_resumes_under_the_same_command(store, screen):
    fit_inline(store)
    assert fit_inline(store, overwrite=True)["fit-curves"] == [0, 1, 2, 3]
    with pytest.raises(StoreError, match="killed"):
        fit_inline(FailingAtSecondBlockStore(store), overwrite=True, seed=1)
    assert fit_inline(store, overwrite=True, seed=1, force_unlock=True)["fit-curves"] == [1, 2, 3]


def test_a_half_written_block_shows_no_results(store, screen, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("eadrm_dist"), "handlers", [caplog.handler])
    with pytest.raises(StoreError):
        fit_inline(FailingAtSecondBlockStore(store))
    fitted = ed.open_fit(store)
    status = get_fit_status(store)
    assert "not complete" in caplog.text
    assert list(fitted.status.values) == ["ok"] * BLOCK_SIZE + ["pending"] * (CURVE_COUNT - BLOCK_SIZE)
    assert fitted.top.count() == (fitted.model != "").sum() == status.fitted_curve_count == BLOCK_SIZE
    assert not status.is_complete
    assert fitted.eadrm.curve_class().isnull().all()
    assert fit_inline(store, force_unlock=True)["fit-curves"] == [1, 2, 3]


def test_status_lists_the_main_settings_and_the_changed_ones(store, screen):
    fit_inline(store, models=["ll4"], fdr=0.01)
    words = set(get_fit_status(store).format_lines()[1].split())
    assert {"Settings:", "models=ll4", "method=memetic", "seed=0", "fdr=0.01"} <= words
    assert not [word for word in words if word.startswith("effort")]


def test_a_refit_keeps_the_settings_that_it_is_not_given(store, screen):
    settings = {"models": ["constant", "ll4"], "fdr": 1e-6, "min_share": 0.8, "seed": 2}
    ed.fit_store(store, progress=False, **settings)
    ed.exclude(store, positions=[0], points=[0])
    run_cli("fit", store, "--min-effect", 4)
    assert_matches_in_memory_fit(load_raw_dataset(store), open_screen(store), min_effect=4, **settings)
    fit_inline(store, overwrite=True)
    assert_matches_in_memory_fit(load_raw_dataset(store), open_screen(store))


def test_a_refit_notices_a_change_to_a_setting_that_the_screen_implied(store, screen):
    attributes = zarr.open_array(store / "response").attrs
    attributes["control_level"] = 1.0
    fit_inline(store)
    attributes["control_level"] = 0.9
    with pytest.raises(StoreError, match=r"control was 1\.0 and is now 0\.9"):
        fit_inline(store)


@pytest.mark.parametrize("name", [None, "named"])
def test_a_refit_keeps_an_external_prior_until_it_is_overwritten(store, screen, name):
    prior = ed.fit(ed.simulate(300, noise=0.2, seed=9))
    fit_inline(store, name, prior=prior)
    ed.exclude(store, positions=[0], points=[0])
    fit_inline(store, name, prior=ed.open_fit(store, name, allow_stale=True))
    assert fit_inline(store, name)["fit-curves"] == []
    assert_matches_in_memory_fit(ed.open_fit(store, name), open_screen(store), prior=prior)
    fit_inline(store, name, overwrite=True)
    assert_matches_in_memory_fit(ed.open_fit(store, name), open_screen(store))


def test_status_prints_strict_json_for_an_infinite_bound(store, screen):
    fit_inline(store, bounds={"top": (0, np.inf)})
    status = json.loads(run_cli("status", store, "--json").stdout, parse_constant=pytest.fail)
    assert status["settings"]["bounds"] == {"top": [0, None]}
