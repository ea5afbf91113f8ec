"""Batch clusters with fake commands: the job scripts, refused submissions and deleted jobs."""

import io
import logging
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask_jobqueue  # noqa: F401  its defaults must be in place before they are overridden
import pytest

import eadrm_dist as ed
from eadrm_dist.cluster import batch
from eadrm_dist.errors import ClusterError
from tests.cluster.support import TIMEOUT_SECONDS, wait_until
from tests.store.support import BLOCK_SIZE, assert_matches_in_memory_fit, hash_files, run_cli

SUBMIT_COMMANDS = {"slurm": "sbatch", "pbs": "qsub", "sge": "qsub", "lsf": "bsub"}
REFUSING_SCRIPT = """
cat "${1:-/dev/stdin}" >script
key=$(sed -n 's/.*--tls-key \\([^ ]*\\).*/\\1/p' script)
ls -ld "$(dirname "$key")" >key-directory
echo "No such queue" >&2
exit 255
"""
# The n-th submission is accepted if the file accept-n exists. A job's ID is that of its process group.
SBATCH_SCRIPT = """
echo >>submissions
[[ -e accept-$(wc -l <submissions) ]] || { echo "error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1; }
set -m
bash -c "SLURM_JOB_ID=\\$\\$; $(cat "$1")" >job.log 2>&1 &
echo $! | tee job.id
"""


@pytest.fixture
def install_command(tmp_path, monkeypatch):
    """A function that puts a fake command on the PATH. The scheduler and its workers stay on loopback."""

    def write_script(name, script):
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}")
        (tmp_path / name).chmod(0o700)

    write_script("squeue", "exit 1")  # as when the controller is unreachable
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    site_config = {
        "shared-temp-directory": str(tmp_path),
        "scheduler-options": {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
        "worker-extra-args": ["--host", "127.0.0.1", "--no-nanny"],
    }
    short_intervals = {"distributed.adaptive.interval": "5ms", "distributed.deploy.lost-worker-timeout": "10ms"}
    with dask.config.set(
        {f"jobqueue.{system}.{name}": site_config[name] for system in SUBMIT_COMMANDS for name in site_config}
        | short_intervals
    ):
        yield write_script


@pytest.fixture
def capture_job_script(install_command, store, screen):
    """A function that returns the submitted job script, and checks that a refusal reaches the user."""

    def submit_job(system, *options):
        install_command(SUBMIT_COMMANDS[system], REFUSING_SCRIPT)
        stderr = run_cli("fit", store, "--cluster", system, *options, status=1).stderr
        assert f"Cannot submit a {system} job: No such queue\n" in stderr
        return Path("script").read_text()

    return submit_job


@pytest.mark.parametrize(
    ("system", "requests"),
    [
        ("slurm", ["-p long", "-A tox", "--cpus-per-task=4", "--mem=8G", "-t 02:30:10"]),
        ("pbs", ["-q long", "-A tox", "-l select=1:ncpus=4:mem=8192MB", "-l walltime=02:30:10"]),
        ("sge", ["-q long", "-P tox", "-pe smp 4", "-l mem_free=2048M", "-l h_rt=02:30:10", "-S /bin/bash"]),
        ("lsf", ["-q long", '-P "tox"', "-n 4", "-M 8589935", "-W 2:31"]),
    ],
)
def test_every_systems_script_uses_tls_and_the_users_options(capture_job_script, system, requests):
    script = capture_job_script(
        system, "--queue", "long", "--account", "tox", "--memory", "8GiB", "--walltime", "02:30:10"
    )
    assert set(requests) <= set(re.findall(r"^#\S+ (.*)", script, re.MULTILINE))
    assert all(text in script for text in (sys.executable, " tls://", "--dashboard-address 127.0.0.1:0"))
    assert Path("key-directory").read_text().startswith("drwx------")
    assert not Path(script.partition("--tls-key ")[2].split()[0]).exists()


@pytest.mark.parametrize(("options", "memory"), [((), "3G"), (("--memory", "1GiB"), "512M")])
def test_sge_uses_the_sites_resource_names(capture_job_script, options, memory):
    site_config = {"job-extra-directives": ["-pe threads 16"], "resource-spec": "arch=x,h_vmem=3G"}
    with dask.config.set({f"jobqueue.sge.{name}": value for name, value in site_config.items()}):
        script = capture_job_script("sge", "--cores", 2, *options)
    assert re.findall(r"-pe .*|-l arch.*", script) == [f"-l arch=x,h_vmem={memory}", "-pe threads 2"]


def test_a_walltime_in_lsf_format_is_unchanged(capture_job_script):
    assert "-W 2:30\n" in capture_job_script("lsf", "--walltime", "2:30")


@pytest.fixture
def fit_past_first_job(install_command, store):
    """Fit on one job at a time, where the wall time ends the first as soon as its worker has connected."""

    def run_fit(*accepted):
        install_command("sbatch", SBATCH_SCRIPT)
        install_command("scancel", 'kill -KILL -- "-$1"')
        for name in ("job.log", *(f"accept-{number}" for number in accepted)):
            Path(name).touch()
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(
                ed.fit_store, store, cluster="slurm", jobs=1, cores=1, block_size=BLOCK_SIZE, progress=False
            )
            wait_until(lambda: run.done() or "Registered to" in Path("job.log").read_text())
            os.killpg(int(Path("job.id").read_text()), signal.SIGTERM)
            return run.result(TIMEOUT_SECONDS)

    return run_fit


@pytest.fixture
def log(monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(logging.getLogger("eadrm_dist"), "handlers", [logging.StreamHandler(stream)])
    return stream


def test_a_refused_replacement_is_reported_and_submitted_again(fit_past_first_job, screen, log):
    """Guards `distributed.deploy.spec.ProcessInterface`, and `job_cls` and `Job.start` of dask-jobqueue."""
    assert_matches_in_memory_fit(fit_past_first_job(1, 4), screen)
    assert log.getvalue().count("will be submitted again: error: QOSMaxSubmitJobPerUserLimit") == 1


def test_repeated_refusals_end_a_run_that_has_no_worker_left(fit_past_first_job, screen):
    with pytest.raises(ClusterError, match=r"refused or deleted 1\d times: error: QOSMaxSubmitJobPerUserLimit"):
        fit_past_first_job(1)


@pytest.mark.parametrize(
    ("option", "message"), [(("--queue", "a\nb c"), "--queue takes letters"), (("--memory", "lots"), "such as 8GiB")]
)
def test_shell_syntax_and_invalid_sizes_are_rejected(store, screen, option, message):
    before = hash_files(store)
    assert message in run_cli("fit", store, "--cluster", "slurm", *option, status=2).stderr
    assert hash_files(store) == before


def test_a_job_is_resubmitted_only_once_it_has_left_the_queue(install_command, store, screen, log):
    # The first job never starts. The controller is down for two queries, lists it for two, and then no longer does.
    install_command("sbatch", f"[[ -e queries ]] || {{ touch queries; echo 7; exit; }}\n{SBATCH_SCRIPT}")
    install_command(
        "squeue",
        """
        echo >>queries
        case $(wc -l <queries) in
          1|2) exit 1 ;;
          3|4) echo 7 ;;
          5) [[ -e submissions ]] && touch resubmitted-early; echo 17 ;;
          *) cat job.id ;;
        esac
        """,
    )
    install_command("scancel", 'kill -KILL -- "-$(cat job.id)"')
    Path("accept-1").touch()
    assert_matches_in_memory_fit(ed.fit_store(store, cluster="slurm", jobs=1, cores=1, progress=False), screen)
    assert (
        log.getvalue() == "The slurm job 7 left the queue before its worker connected, and will be submitted again.\n"
    )
    assert not Path("resubmitted-early").exists()


def test_a_run_ends_if_every_job_is_deleted_from_the_queue(install_command, store, screen):
    for name, script in {"sbatch": "echo 7", "squeue": "true", "scancel": "true"}.items():
        install_command(name, script)
    assert "times: job 7 left the queue" in run_cli("fit", store, "--cluster", "slurm", "--jobs", 1, status=1).stderr


@pytest.mark.parametrize(
    ("system", "command", "output"),
    [
        ("pbs", "qselect", "41.head1\n502.head1"),
        ("sge", "qstat", "job-ID prior name\n-----\n     41 0.5 dask 7\n    502 0.0 dask 7"),
        ("lsf", "bjobs", "JOBID USER STAT\n41 ann RUN\n502 ann PEND"),
    ],
)
def test_job_ids_are_parsed_from_each_systems_listing(install_command, system, command, output):
    install_command(command, f"echo '{output}'")
    assert batch._query_job_ids(system) == {"41", "502"}
