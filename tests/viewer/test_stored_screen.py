"""Exclusions made in the viewer, and changes that other programs make to its store."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import eadrm_dist as ed
from eadrm_dist.store import open_screen
from eadrm_dist.viewer.session import ViewerSession
from eadrm_dist.viewer.stored_screen import StoredScreen

EADRM = Path(sys.executable).with_name("eadrm")
EXIT_TIMEOUT_SECONDS = 120


@pytest.fixture
def store(tmp_path):
    """Four drugs on six lines, with two replicates of each dose."""
    flat = ed.simulate(24, replicates=2, seed=2)
    response = xr.Variable(("drug", "line", "dose", "replicate"), flat["response"].values.reshape(4, 6, 8, 2))
    screen = xr.Dataset({"response": response}, {"dose": flat["dose"].values, "drug": list("abcd")})
    screen.to_zarr(tmp_path / "screen.zarr", zarr_format=2)
    return tmp_path / "screen.zarr"


def open_session(store, name=None, is_read_only=False):
    fitted = ed.open_fit(store, name)
    return ViewerSession(fitted, "", "activity_area", StoredScreen(store, name, fitted, is_read_only))


def test_the_refit_that_is_shown_at_once_is_the_one_that_the_store_gets(store):
    before = ed.fit_store(store, name="strict", fdr=0.01, progress=False).compute()
    session = open_session(store, "strict")
    for row, point in ((9, 13), (9, 2), (20, 0)):
        record = session.exclude_point(row, point, "bubble")
    assert (session.get_status()["isStale"], record["count"]) == (True, 3)
    assert "drug=b" in record["descriptions"][-1]
    shown = session.page.index.load_curves(np.array([20, 9]))
    session.refit_store()
    assert not session.get_status()["isStale"]

    after = ed.open_fit(store, "strict").compute()
    assert np.argwhere(after["eadrm_excluded"].values).tolist() == [[1, 3, 1, 0], [1, 3, 6, 1], [3, 2, 0, 0]]
    assert np.flatnonzero(after["midpoint"] != before["midpoint"]).tolist() == [9, 20]
    for name in ("midpoint", "rss", "p_value", "active", "flags"):
        np.testing.assert_array_equal(shown[name], after[name].values.flat[[20, 9]])
    assert shown["q_value"][0] == after["q_value"].values.flat[20]


def test_a_download_after_an_outside_exclusion_has_the_results_of_a_fresh_fit(store, tmp_path):
    top_dose = float(ed.fit_store(store, fdr=0.01, progress=False)["dose"].max())
    session = open_session(store)
    read_only_session = open_session(store, is_read_only=True)
    ed.exclude(store, dose=top_dose)
    with pytest.raises(ed.EadrmError, match="out of date"):
        read_only_session.export_rows({}, tmp_path / "a.csv")

    expected = ed.fit(open_screen(store).compute(), fdr=0.01)
    for viewer in (session, read_only_session):  # the first refits the store
        viewer.export_rows({"sort": "label.drug"}, tmp_path / "a.csv")
        table = pd.read_csv(tmp_path / "a.csv")
        assert set(table["n_points"]) == {14}
        for name in ("p_value", "ec50"):
            np.testing.assert_allclose(table[name], expected[name].to_numpy().ravel())


def test_an_outside_fit_settles_the_viewers_exclusion(store, tmp_path):
    ed.fit_store(store, progress=False)
    session = open_session(store)
    session.exclude_point(0, 3, "bubble")
    expected = ed.fit_store(store, progress=False)["p_value"].to_numpy().ravel()
    session.refit_store()
    session.export_rows({"sort": "label.drug"}, tmp_path / "a.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "a.csv")["p_value"], expected)


def test_the_command_opens_a_browser_without_the_token_and_updates_the_store_on_exit(store, tmp_path):
    point_count = ed.fit_store(store, progress=False)["n_points"].sum().compute()
    environment = os.environ | {"BROWSER": shutil.which("echo")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([EADRM, "view", store], text=True, env=environment, **pipes) as viewer:
        try:
            url = viewer.stdout.readline().strip()
            browser_argument = viewer.stdout.readline().strip()
            assert url.partition("token=")[2] not in browser_argument
            with urlopen(browser_argument) as response:
                assert response.url == url
            body = json.dumps({"row": 3, "point": 1, "reason": "bubble"}).encode()
            with urlopen(url.replace("/?", "/exclude?"), body) as response:
                assert json.load(response)["status"]["isStale"]
            viewer.terminate()
            stderr = viewer.communicate(timeout=EXIT_TIMEOUT_SECONDS)[1]
            assert viewer.returncode == 0, stderr
            assert "ssh -N -L {0}:127.0.0.1:{0} ".format(urlsplit(url).port) in stderr
        finally:
            viewer.kill()
    assert ed.open_fit(store)["n_points"].sum() == point_count - 1


@pytest.mark.parametrize(("archive", "order"), [("format_1.zip", "EC50"), ("format_2.zip", "activity area")])
def test_the_fit_of_an_earlier_version_is_only_viewed(tmp_path, archive, order):
    shutil.unpack_archive(Path(__file__).parents[1] / "store" / archive, tmp_path)
    session = open_session(tmp_path / "plates.zarr")
    assert all(text in session.render_page() for text in (f"ranked by {order}", "first fit the store again"))
    row = session.get_rows("curves", {})["rows"][0]
    assert session.get_curves([row], row)["curves"][0]["headline"].startswith("EC50")


def test_a_read_only_store_is_only_viewed(store):
    ed.fit_store(store, progress=False)
    for session in (
        open_session(shutil.make_archive(str(store), "zip", store)),
        open_session(store, is_read_only=True),
    ):
        assert "read-only, so points cannot be excluded" in session.render_page()
        with pytest.raises(ed.InputError, match="read-only"):
            session.exclude_point(0, 0, "bubble")
