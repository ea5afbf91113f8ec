"""The manifests that cannot be run here, checked against their schemas."""

import json
import os
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from importlib.metadata import distribution
from pathlib import Path

import dask.config
import jsonschema
import kubernetes_validate
import pytest
import yaml
from dask.utils import parse_timedelta

from tests.cluster.support import run_scheduler

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
CRD_DIRECTORY = "dask_kubernetes/operator/deployment/helm/dask-kubernetes-operator/crds"


def load_manifest(name):
    return yaml.safe_load((DEPLOY_DIRECTORY / name).read_text())


def forbid_unknown_fields(schema):
    """Make `schema` reject a misspelt field, which Kubernetes would silently drop."""
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if "properties" in schema else {}
    return strict | {key: forbid_unknown_fields(value) for key, value in schema.items()}


@pytest.fixture(scope="module")
def job_schema():
    text = distribution("dask-kubernetes").locate_file(f"{CRD_DIRECTORY}/daskjob.yaml").read_text()
    (version,) = yaml.safe_load(text)["spec"]["versions"]
    return jsonschema.Draft4Validator(forbid_unknown_fields(version["schema"]["openAPIV3Schema"]["properties"]["spec"]))


def test_the_job_matches_the_operators_schema(job_schema):
    job = load_manifest("kubernetes/job.yaml")["spec"]
    job_schema.validate(job)
    job["cluster"]["spec"]["worker"]["spec"]["containers"][0]["resorces"] = {}
    assert not job_schema.is_valid(job)


def test_a_failing_or_stuck_driver_ends_so_that_the_operator_frees_the_cluster():
    pod = load_manifest("kubernetes/job.yaml")["spec"]["job"]["spec"]
    assert pod["restartPolicy"] == "Never"
    assert pod["activeDeadlineSeconds"] > 0


def get_environment(container):
    return {variable["name"]: variable["value"] for variable in container.get("env", [])}


def test_the_driver_waits_for_a_scheduler_that_needs_minutes_to_start():
    (driver,) = load_manifest("kubernetes/job.yaml")["spec"]["job"]["spec"]["containers"]
    config = dask.config.collect(paths=[], env=get_environment(driver))
    assert parse_timedelta(dask.config.get("distributed.comm.timeouts.connect", config=config)) >= 600


def test_the_scheduler_serves_the_port_and_the_api_that_the_operator_scales_down_with(tmp_path):
    scheduler = load_manifest("kubernetes/job.yaml")["spec"]["cluster"]["spec"]["scheduler"]
    (container,) = scheduler["spec"]["containers"]
    (service_port,) = (port for port in scheduler["service"]["ports"] if port["name"] == "http-dashboard")
    (container_port,) = (port for port in container["ports"] if port["name"] == service_port["targetPort"])
    assert container["args"][-2:] == ["--dashboard-address", f":{container_port['containerPort']}"]

    scheduler_file = tmp_path / "scheduler.json"
    with run_scheduler(scheduler_file, "--no-dashboard", env=os.environ | get_environment(container)):
        port = json.loads(scheduler_file.read_text())["services"]["dashboard"]
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/api/v1/retire_workers", json.dumps({"n": 1}))
            assert connection.getresponse().status == 200


def test_the_network_policy_admits_the_jobs_pods_and_the_operator_to_the_http_port():
    policy = load_manifest("kubernetes/network-policy.yaml")
    kubernetes_validate.validate(policy, kubernetes_validate.latest_version(), strict=True)
    job_pods = {"matchLabels": {"dask.org/cluster-name": load_manifest("kubernetes/job.yaml")["metadata"]["name"]}}
    assert policy["spec"]["podSelector"] == job_pods
    job_rule, operator_rule = policy["spec"]["ingress"]
    assert job_rule == {"from": [{"podSelector": job_pods}]}
    (operator,) = operator_rule["from"]
    chart = distribution("dask-kubernetes").locate_file(f"{CRD_DIRECTORY}/../Chart.yaml")
    assert operator["podSelector"]["matchLabels"] == {
        "app.kubernetes.io/name": yaml.safe_load(chart.read_text())["name"]
    }
    assert operator["namespaceSelector"]["matchLabels"]
    assert operator_rule["ports"] == [{"protocol": "TCP", "port": 8787}]


def test_the_compose_file_is_valid_and_publishes_only_on_loopback():
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    subprocess.run([*check, DEPLOY_DIRECTORY / "compose.yaml"], check=True)
    ports = [
        port for service in load_manifest("compose.yaml")["services"].values() for port in service.get("ports", [])
    ]
    assert ports == ["127.0.0.1:8787:8787"]


def test_the_image_copies_files_that_exist_and_does_not_run_as_root():
    lines = [line.split() for line in (DEPLOY_DIRECTORY / "Dockerfile").read_text().splitlines() if line]
    sources = [name for line in lines if line[0] == "COPY" and "--from" not in line[1] for name in line[1:-1]]
    assert "eadrm_dist" in sources
    assert all((DEPLOY_DIRECTORY.parent / name).exists() for name in sources)
    assert int([line[1] for line in lines if line[0] == "USER"][-1]) > 0
