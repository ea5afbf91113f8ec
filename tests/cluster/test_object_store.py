"""Every command on an S3 server on loopback, with made-up credentials."""

import json
import multiprocessing
import os
import pickle
import urllib.request
from types import SimpleNamespace
from unittest.mock import Mock

import boto3
import flask
import pandas as pd
import pytest
from moto.server import ThreadedMotoServer

import eadrm_dist as ed
from eadrm_dist.errors import StoreError
from eadrm_dist.store.cloud_config import get_object_store_options
from eadrm_dist.store.storage import Storage
from tests.cluster.support import TIMEOUT_SECONDS, run_worker
from tests.store.plates import PLATE_OPTIONS, make_plate
from tests.store.support import assert_matches_in_memory_fit, fit_inline, run_cli

URL = "s3://screens/runs/screen.zarr"
KEY = "made-up-key-id"
SECRET = "made-up-secret"


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(monkeypatch, tmp_path, endpoint):
    for name in [name for name in os.environ if name.upper().startswith("AWS_") or name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    # Metadata lookups are disabled, and their endpoint is this server in case a client ignores that.
    settings = {
        "ACCESS_KEY_ID": KEY,
        "SECRET_ACCESS_KEY": SECRET,
        "ENDPOINT_URL": endpoint,
        "DEFAULT_REGION": "us-east-1",
    }
    settings |= {"CONFIG_FILE": str(tmp_path / "config"), "SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials")}
    settings |= {"EC2_METADATA_SERVICE_ENDPOINT": endpoint, "METADATA_ENDPOINT": endpoint}
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    client = boto3.Session().client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="screens")
    yield client
    urllib.request.build_opener().open(f"{endpoint}/moto-api/reset", b"").close()


@pytest.fixture
def requests():
    """The requests that reach the server from now on."""
    recorded_requests = []

    def record_request(app, **_):
        recorded_requests.append(
            SimpleNamespace(method=flask.request.method, signed=flask.request.headers.get("Authorization", ""))
        )

    with flask.request_started.connected_to(record_request):
        yield recorded_requests


@pytest.fixture
def without_credentials(s3, monkeypatch):
    run_cli("simulate", URL, "--curves", 5)
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "DEFAULT_REGION"):
        monkeypatch.delenv(f"AWS_{name}")


def test_separate_workers_fit_and_resume_on_s3(s3, start_scheduler, tmp_path):
    address = start_scheduler().scheduler_address
    fit = ("fit", URL, "--scheduler", address, "--block-size", 50)
    outputs = [run_cli("simulate", URL, "--curves", 200), run_cli("simulate", URL, "--curves", 1, status=1)]
    with run_worker(address), run_worker(address):
        outputs.append(run_cli(*fit))
        s3.delete_object(Bucket="screens", Key="runs/screen.zarr/top/c/2")
        outputs.append(run_cli(*fit, "--export", tmp_path / "results.csv"))
    assert "Fitted 50 curves" in outputs[-1].stderr
    assert json.loads(run_cli("status", URL, "--json").stdout)["complete"]
    assert len(pd.read_csv(tmp_path / "results.csv")) == 200
    assert_matches_in_memory_fit(ed.open_fit(URL).load(), ed.simulate(200))

    keys = [
        entry["Key"] for entry in s3.list_objects_v2(Bucket="screens")["Contents"] if entry["Key"].endswith(".json")
    ]
    texts = [s3.get_object(Bucket="screens", Key=key)["Body"].read().decode() for key in keys]
    pickled_storage = str(pickle.dumps(Storage.from_location(URL)))
    assert not [
        text
        for text in (pickled_storage, *texts, *(entry.output for entry in outputs))
        if KEY in text or SECRET in text
    ]


def test_a_table_goes_to_s3_and_replaces_nothing_beside_it(s3, tmp_path):
    s3.put_object(Bucket="screens", Key="runs/screen.zarr.notes", Body=b"mine")
    table = tmp_path / "table.csv"
    ed.simulate(5).response.to_dataframe().to_csv(table)
    run_cli("simulate", URL, "--curves", 9)
    run_cli("fit", table, "--store", URL, "--overwrite")
    run_cli("export", URL, tmp_path / "results.csv")
    assert len(pd.read_csv(tmp_path / "results.csv")) == 5
    assert s3.get_object(Bucket="screens", Key="runs/screen.zarr.notes")["Body"].read() == b"mine"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (("status", "s3://screens/none.zarr"), "no Zarr store"),
        (("simulate", "s3://no-bucket/screen.zarr", "--curves", 1), "404"),
        (("status", f"s3://{KEY}:{SECRET}@screens/screen.zarr"), "holds credentials"),
        (("status", f"s3://screens/screen.zarr?token={SECRET}"), "holds credentials"),
        (("status", "tape://screens/screen.zarr"), "Cannot use"),
    ],
)
def test_bad_urls_get_one_line_without_credentials(s3, command, message):
    stderr = run_cli(*command, status=1).stderr
    assert message in stderr
    assert stderr.count("\n") == 1
    assert SECRET not in stderr


@pytest.mark.parametrize("profile", ["default", "lab"])
def test_a_profile_signs_requests_and_its_keys_are_not_pickled(
    without_credentials, requests, tmp_path, monkeypatch, profile
):
    (tmp_path / "credentials").write_text(f"[{profile}]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}")
    (tmp_path / "config").write_text(f"[profile {profile}]\nregion=eu-west-2")
    if profile != "default":
        monkeypatch.setenv("AWS_PROFILE", profile)
    pickled_storage = pickle.dumps(Storage.from_location(URL))
    assert pickle.loads(pickled_storage).has_any_key("zarr.json")
    assert requests
    assert all(f"Credential={KEY}/" in entry.signed and "/eu-west-2/" in entry.signed for entry in requests)
    assert KEY.encode() not in pickled_storage
    assert SECRET.encode() not in pickled_storage


def test_a_public_bucket_opens_without_credentials_and_a_private_one_says_that_they_are_missing(
    s3, without_credentials, requests
):
    assert "No AWS credentials were found" in run_cli("status", URL, status=1).stderr
    public_statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": "arn:aws:s3:::screens/*"}
    s3.put_bucket_policy(
        Bucket="screens", Policy=json.dumps({"Version": "2012-10-17", "Statement": [public_statement]})
    )
    requests.clear()
    assert json.loads(run_cli("status", URL, "--json").stdout)["curves"] == 5
    assert {entry.signed for entry in requests} == {""}


def test_a_worker_without_credentials_says_so(s3, monkeypatch):
    pickled_storage = pickle.dumps(Storage.from_location(URL))
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.delenv(f"AWS_{name}")
    with pytest.raises(StoreError, match="No AWS credentials were found"):
        pickle.loads(pickled_storage).has_any_key("zarr.json")


def test_an_unknown_profile_is_named(s3, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert "profile (absent) could not be found" in run_cli("status", URL, status=1).stderr


def test_a_bucket_on_aws_is_asked_for_its_region_and_a_profiles_server_is_not(s3, endpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("pyarrow.fs.resolve_s3_region", {"screens": "ap-south-1"}.get)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert get_object_store_options(URL)["region"] == "ap-south-1"
    (tmp_path / "config").write_text(f"[default]\nendpoint_url={endpoint}")
    assert {"endpoint": endpoint, "region": "us-east-1"}.items() <= get_object_store_options(URL).items()


@pytest.mark.parametrize(
    ("config", "variables", "expected"),
    [
        ("[default]\nservices=lab\n[services lab]\ns3=\n  endpoint_url=http://127.0.0.1:1", {}, "http://127.0.0.1:1"),
        (
            "[default]\nendpoint_url=http://127.0.0.1:1",
            {"AWS_ENDPOINT_URL_STS": "http://127.0.0.1:2"},
            "http://127.0.0.1:1",
        ),
        (
            "[default]\nendpoint_url=http://127.0.0.1:1\nservices=lab\n"
            "[services lab]\ns3=\n  endpoint_url=http://127.0.0.1:2",
            {},
            "http://127.0.0.1:2",
        ),
        ("[default]\nservices=lab\n[services lab]\nsts=\n  endpoint_url=http://127.0.0.1:1", {}, None),
        ("[default]\nendpoint_url=http://127.0.0.1:1\nignore_configured_endpoint_urls=true", {}, None),
    ],
    ids=["services", "sts-variable", "services-over-profile", "other-service", "ignored"],
)
def test_the_endpoint_is_the_one_that_botocore_resolves(s3, tmp_path, monkeypatch, config, variables, expected):
    """Compares settings only, and sends no request."""
    monkeypatch.setattr("pyarrow.fs.resolve_s3_region", resolve_region := Mock(return_value="ap-south-1"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "config").write_text(config)
    assert Storage.from_location(URL).store.store.config.get("endpoint") == expected
    assert resolve_region.called == (expected is None)
    assert boto3.Session().client("s3").meta.endpoint_url == (expected or "https://s3.amazonaws.com")


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")  # the scenario is a fork after threads
def test_a_forked_child_is_told_that_it_cannot_share_the_parents_connections(s3):
    Storage.from_location(URL).has_any_key("zarr.json")
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(StoreError, match="spawn"):
        pool.apply_async(ed.open_fit, [URL]).get(TIMEOUT_SECONDS)


@pytest.mark.parametrize("name", [None, "named"])
def test_a_fit_opens_in_under_twenty_requests_and_a_store_grows(s3, requests, name):
    ed.import_table(make_plate("P1", "ABC"), URL, **PLATE_OPTIONS)
    ed.import_table(make_plate("P2", "DE"), URL, append=True, **PLATE_OPTIONS)
    ed.exclude(URL, {"plate": "P2"}, well="A01")
    fit_inline(URL, name)
    requests.clear()
    fitted = ed.open_fit(URL, name)
    assert 0 < len(requests) < 20
    assert fitted.active.values.tolist() == [True] * 5
