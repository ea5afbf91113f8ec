"""Batch clusters on a real SLURM."""

import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from eadrm_dist.store import get_fit_status
from tests.cluster.support import (
    EADRM_EXECUTABLE,
    TIMEOUT_SECONDS,
    count_fitted_blocks,
    run_process,
    skip_without_network_namespaces,
    wait_until,
)
from tests.store.support import assert_matches_in_memory_fit, create_simulated_store, load_raw_dataset

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy" / "slurm"


@dataclass
class Slurm:
    pid: int
    environment: dict

    def run(self, *command, cwd="/", **variables):
        """Run `command` in the cluster's network namespace."""
        namespaced_command = ["nsenter", f"--target={self.pid}", "--net", *map(str, command)]
        environment = self.environment | variables
        return subprocess.run(
            namespaced_command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )

    def list_job_names(self):
        return self.run("squeue", "--noheader", "--format=%j").stdout.split()


@pytest.fixture(scope="module")
def slurm():
    skip_without_network_namespaces("munged", "sbatch", "slurmctld", "slurmd", "ss")
    with (
        tempfile.TemporaryDirectory() as directory,
        Path(directory, "log").open("w") as log,
    ):  # a socket's path must be short
        environment = os.environ | {
            "PATH": f"{EADRM_EXECUTABLE.parent}:{os.environ['PATH']}",
            "SLURM_CONF": f"{directory}/slurm.conf",
            "DASK_CONFIG": str(DEPLOY_DIRECTORY / "jobqueue.yaml"),
            "DASK_JOBQUEUE__SLURM__INTERFACE": "lo",
            "DASK_JOBQUEUE__SLURM__SHARED_TEMP_DIRECTORY": directory,
        }
        script = Path(__file__).with_name("slurm.sh")
        with run_process(
            "unshare", "--net", "bash", script, directory, env=environment, stdout=log, stderr=log
        ) as daemons:
            cluster = Slurm(daemons.pid, environment)
            wait_until(lambda: Path(directory, "slurmd.pid").exists() or daemons.poll() is not None)
            assert daemons.poll() is None, Path(log.name).read_text()
            wait_until(lambda: "idle" in cluster.run("sinfo").stdout)
            yield cluster
            cluster.run("scancel", "--signal=KILL", "--full", "--user=root")


def test_a_batch_script_is_stopped_then_resumes_and_loses_its_worker(slurm, store, tmp_path):
    screen = create_simulated_store(store, 3000)
    submit = (
        "sbatch",
        "--parsable",
        DEPLOY_DIRECTORY / "fit.sbatch",
        store,
        "--jobs",
        2,
        "--cores",
        1,
        "--block-size",
        25,
    )
    job = slurm.run(*submit, cwd=tmp_path).stdout.strip()
    wait_until(lambda: count_fitted_blocks(store) or not slurm.list_job_names())
    sockets = slurm.run("ss", "--no-header", "--listening", "--tcp", "--numeric", "--processes").stdout.splitlines()
    slurm.run("scancel", "--batch", "--signal=TERM", job)  # as before the wall time
    wait_until(lambda: not slurm.list_job_names())
    log = (tmp_path / f"eadrm-fit-{job}.log").read_text()
    assert "Waiting for workers." in log
    assert log.endswith("Run the same command again to resume.\n")
    assert {line.split()[3].partition(":")[0] for line in sockets if "slurm" not in line} == {"127.0.0.1"}
    assert "tls://" in next((tmp_path / "eadrm-logs").glob("*.err")).read_text()
    assert 0 < get_fit_status(store).fitted_curve_count < 3000

    resumed_count = count_fitted_blocks(store)
    short_timeout = {"DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT": "0.1s"}
    job = slurm.run(*submit, "--jobs", 1, cwd=tmp_path, **short_timeout).stdout.strip()
    wait_until(lambda: count_fitted_blocks(store) > resumed_count or not slurm.list_job_names())
    assert "eadrm-worker" in slurm.list_job_names()
    slurm.run("scancel", "--name=eadrm-worker")  # the only worker, so the fit ends only if it is replaced
    wait_until(lambda: not slurm.list_job_names())
    assert "Kept" in (tmp_path / f"eadrm-fit-{job}.log").read_text()
    assert_matches_in_memory_fit(load_raw_dataset(store), screen)
    assert not list(Path(slurm.environment["SLURM_CONF"]).parent.glob(".eadrm-*"))


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        (("--queue", "nowhere"), {}, "invalid partition"),
        (("--jobs", 1), {"DASK_JOBQUEUE__SLURM__PYTHON": "/no/python"}, "ended before their workers connected"),
    ],
)
def test_jobs_that_cannot_start_are_reported(slurm, store, screen, tmp_path, options, variables, message):
    run = slurm.run(EADRM_EXECUTABLE, "fit", store, "--cluster", "slurm", *options, cwd=tmp_path, **variables)
    assert run.returncode == 1
    assert message in run.stderr
    assert "Traceback" not in run.stderr


def test_a_job_that_is_cancelled_while_queued_is_submitted_again(slurm, store, screen, tmp_path):
    variables = {
        "DASK_JOBQUEUE__SLURM__JOB_EXTRA_DIRECTIVES": '["--hold"]',
        "DASK_DISTRIBUTED__ADAPTIVE__INTERVAL": "50ms",
    }

    def list_job_ids():
        return slurm.run("squeue", "--noheader", "--format=%i").stdout.split()

    with ThreadPoolExecutor(1) as pool:
        command = (EADRM_EXECUTABLE, "fit", store, "--cluster", "slurm", "--jobs", 1, "--cores", 1)
        future = pool.submit(slurm.run, *command, cwd=tmp_path, **variables)
        (first_id,) = wait_until(list_job_ids)
        slurm.run("scancel", first_id)
        (second_id,) = wait_until(lambda: set(list_job_ids()) - {first_id})
        slurm.run("scontrol", "release", second_id)
    assert future.result().returncode == 0
    assert f"job {first_id} left the queue" in future.result().stderr
    assert_matches_in_memory_fit(load_raw_dataset(store), screen)
