"""`az://` stores on Azurite, Microsoft's emulator of Blob Storage, on loopback with a made-up account."""

import base64
import hmac
import os
import pickle
import re
import shutil
import subprocess
import sys
from contextlib import closing
from email.utils import formatdate
from http.client import HTTPConnection
from pathlib import Path

import pytest

import eadrm_dist as ed
from eadrm_dist.store.storage import Storage
from tests.cluster.support import run_process, run_worker
from tests.store.plates import PLATE_OPTIONS, make_plate
from tests.store.support import assert_matches_in_memory_fit, fit_inline, run_cli

ACCOUNT = "lab"
ACCOUNT_KEY = base64.b64encode(b"made-up account key").decode()
CONTAINER = "screens"


def create_container(port):
    """obstore cannot create a container, so this signs the request by Azure's Shared Key scheme."""
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    path = f"/{ACCOUNT}/{CONTAINER}"
    header_lines = [f"{name}:{value}" for name, value in headers.items()]
    message = "\n".join(["PUT", *[""] * 11, *header_lines, f"/{ACCOUNT}{path}", "restype:container"])
    signature = base64.b64encode(hmac.digest(base64.b64decode(ACCOUNT_KEY), message.encode(), "sha256")).decode()
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
        connection.request("PUT", f"{path}?restype=container", headers=headers)
        assert connection.getresponse().status == 201


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    search_path = f"{os.environ['PATH']}{os.pathsep}{Path(sys.prefix, 'node_modules', '.bin')}"
    if not (azurite := shutil.which("azurite-blob", path=search_path)):
        pytest.skip("Azurite is not installed: npm install --prefix .venv azurite")
    options = ("--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent")
    with run_process(
        *(azurite, "--blobHost", "127.0.0.1", "--blobPort", 0, *options),
        cwd=tmp_path_factory.mktemp("azurite"),
        env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"},
        stdout=subprocess.PIPE,
    ) as server:
        port = int(next(match[1] for line in server.stdout if (match := re.search(r"listens on .*:(\d+)", line))))
        create_container(port)
        yield f"http://127.0.0.1:{port}/{ACCOUNT}"


@pytest.fixture
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AZURE_") or name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    # With a fixed credential type, obstore never asks the instance metadata service.
    monkeypatch.setenv("AZURE_CREDENTIAL_TYPE", "access_key")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", ACCOUNT_KEY)


@pytest.fixture
def url(clean_environment, endpoint, monkeypatch, tmp_path):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", endpoint)
    return f"az://{CONTAINER}/{tmp_path.name}/screen.zarr"


def test_a_separate_worker_fits_a_store_on_azure(url, start_scheduler):
    run_cli("simulate", url, "--curves", 60)
    address = start_scheduler().scheduler_address
    with run_worker(address):
        run_cli("fit", url, "--scheduler", address, "--block-size", 30)
    assert_matches_in_memory_fit(ed.open_fit(url).load(), ed.simulate(60))
    assert ACCOUNT_KEY.encode() not in pickle.dumps(Storage.from_location(url))


def test_a_store_on_azure_is_appended_to_and_curated(url):
    ed.import_table(make_plate("P1", "ABC"), url, **PLATE_OPTIONS)
    ed.import_table(make_plate("P2", "DE"), url, append=True, **PLATE_OPTIONS)
    ed.exclude(url, {"plate": "P2"}, well="A01")
    fit_inline(url)
    assert ed.open_fit(url).active.values.tolist() == [True] * 5


@pytest.mark.parametrize(
    ("credential_type", "variable", "value"),
    [("access_key", "ACCOUNT_KEY", "d3Jvbmcga2V5"), ("sas_token", "SAS_TOKEN", "sv=2023-11-03&sp=r&sig=d3Jvbmcga2V5")],
)
def test_a_wrong_credential_gives_one_line_that_omits_it(url, monkeypatch, credential_type, variable, value):
    monkeypatch.setenv("AZURE_CREDENTIAL_TYPE", credential_type)
    monkeypatch.setenv(f"AZURE_STORAGE_{variable}", value)
    stderr = run_cli("status", url, status=1).stderr
    assert "403" in stderr
    assert stderr.count("\n") == 1
    assert "d3Jvbmcga2V5" not in stderr


def test_the_account_comes_from_the_url_or_the_environment(clean_environment, monkeypatch):
    """Compares settings only, and sends no request."""
    with pytest.raises(ed.EadrmError, match="Set AZURE_STORAGE_ACCOUNT_NAME"):
        Storage.from_location("az://screens/a.zarr")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", ACCOUNT)
    assert f'account_name="{ACCOUNT}"' in str(Storage.from_location("az://screens/a.zarr").store)
    assert 'account_name="other"' in str(Storage.from_location("abfss://screens@other.dfs.core.windows.net/a").store)
