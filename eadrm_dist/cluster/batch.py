"""Clusters of SLURM, PBS, SGE or LSF jobs, through dask-jobqueue: the jobs' options, submission and monitoring."""

import asyncio
import getpass
import logging
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta
from distributed import Scheduler, SchedulerPlugin, SpecCluster
from distributed.deploy.spec import ProcessInterface

from eadrm_dist.cluster.clients import (
    EPHEMERAL_LOOPBACK_ADDRESS,
    RESUME_HINT,
    SCHEDULER_OPTIONS,
    DaskRunner,
    open_managed_client,
    suppress_port_warning,
)
from eadrm_dist.cluster.dashboard import serve_dashboard
from eadrm_dist.cluster.signals import defer_signals
from eadrm_dist.cluster.tls import ClusterSecurity
from eadrm_dist.errors import ClusterError, SettingsError, import_optional_dependency

logger = logging.getLogger(__name__)

type JobQueueOptions = dict[str, Any]  # keyword arguments of dask-jobqueue's clusters

JOB_ID_VARIABLES = frozendict(slurm="SLURM_JOB_ID", pbs="PBS_JOBID", sge="JOB_ID", lsf="LSB_JOBID")
# Each prints one line for each of the user's unfinished jobs, beginning with its ID.
LIST_JOBS_COMMANDS = frozendict(
    slurm="squeue --all --noheader --format=%i --user={user}",
    pbs="qselect -u {user}",
    sge="qstat -u {user}",
    lsf="bjobs -u {user}",
)
DEFAULT_JOB_OPTIONS = frozendict(cores=4, processes=1, log_directory="eadrm-logs")
DEFAULT_MAX_JOBS = 10
SHELL_SAFE_PATTERN = re.compile(r"[\w.,:@/+-]+")  # dask-jobqueue quotes nothing in its scripts
SGE_MEMORY_PATTERN = re.compile(r"(\w*(?:mem|rss|virtual_free)\w*)=[^,]+")
LIST_JOBS_TIMEOUT_SECONDS = 30

# These count Dask's scaling interval, `distributed.adaptive.interval`, which is one second by default.
RETRY_BACKOFF_INTERVALS = (1, 2, 4, 8, 16, 32, 60, 60, 60)
QUEUE_POLL_INTERVALS = 20
SCALE_DOWN_INTERVALS = 10


@contextmanager
def start_batch_cluster(system: str, provided_options: dict[str, str | int]) -> Generator[DaskRunner]:
    """Start a cluster on `system` (slurm, pbs, sge or lsf) that scales its jobs to the remaining work."""
    cluster_class = import_optional_dependency("dask_jobqueue", "hpc").JobQueueCluster
    max_jobs = provided_options.pop("jobs", DEFAULT_MAX_JOBS)
    with _prepare_job_options(system, provided_options) as (options, exit_marker_directory), ExitStack() as stack:
        monitor = _JobMonitor(system, exit_marker_directory, str(options["log_directory"]))
        job_class = type("Job", (_ResubmittingJob, _get_job_class(system)), {"monitor": monitor})
        with defer_signals():
            try:
                with suppress_port_warning():
                    cluster = cluster_class(job_cls=job_class, **options)
            except (OSError, RuntimeError, TypeError, ValueError) as error:
                raise monitor.make_submission_error(_extract_command_output(error)) from None
            client = open_managed_client(cluster, stack)
        cluster.scheduler.add_plugin(monitor)
        cluster.sync(_submit_first_job, cluster)
        if not monitor.has_accepted_job:  # the options are wrong, so retrying would not help
            raise monitor.make_submission_error(monitor.refusal_messages[-1])
        cluster.adapt(minimum_jobs=1, maximum_jobs=max_jobs, wait_count=SCALE_DOWN_INTERVALS)
        yield DaskRunner(client, serve_dashboard(cluster.scheduler), monitor.check_health)


async def _submit_first_job(cluster: SpecCluster) -> None:
    cluster.scale(1)
    await asyncio.shield(cluster)


def _get_job_class(system: str) -> type:
    job_class = getattr(import_optional_dependency("dask_jobqueue", "hpc"), f"{system.upper()}Cluster").job_cls
    if system == "lsf" and _get_site_config(system)["use_stdin"]:
        # dask-jobqueue's own redirection discards bsub's error message.
        return type("LSFJob", (job_class,), {"submit_command": """sh -c 'bsub < "$0"'"""})
    return job_class


@contextmanager
def _prepare_job_options(
    system: str, provided_options: Mapping[str, str | int]
) -> Generator[tuple[JobQueueOptions, Path]]:
    """Yield the cluster's options, and the directory in which each job creates a file named by its ID on exit.

    `provided_options` take precedence over Dask's configuration, and that over `DEFAULT_JOB_OPTIONS`.
    """
    for name, value in provided_options.items():
        if not SHELL_SAFE_PATTERN.fullmatch(str(value)):
            raise SettingsError(f"--{name} takes letters, digits and .,:@/+-_ only, not {value!r}.")
    config = _get_site_config(system)
    options: JobQueueOptions = {name: config[name] or default for name, default in DEFAULT_JOB_OPTIONS.items()}
    options |= provided_options
    options.setdefault("memory", config["memory"] or f"{options['cores']}GiB")
    try:
        parse_bytes(options["memory"])
    except ValueError:
        raise SettingsError(f"--memory takes a size such as 8GiB, not {options['memory']!r}.") from None
    if "account" in options and system in ("sge", "lsf"):
        options["project"] = options.pop("account")
    if system == "sge":
        options |= _make_sge_requests(options, config, is_memory_provided="memory" in provided_options)
    if system == "lsf":
        options |= {"walltime": _format_lsf_walltime(options.get("walltime", config["walltime"])), "use_stdin": False}

    with _create_private_directory(system, config["shared_temp_directory"] or "~") as directory:
        exit_marker_directory = directory / "ended"
        exit_marker_directory.mkdir()
        exit_trap = f"trap 'touch {exit_marker_directory}/${JOB_ID_VARIABLES[system]}' EXIT"
        options |= {
            "python": config["python"] or shlex.quote(sys.executable),
            "job_script_prologue": [exit_trap, *(config["job_script_prologue"] or [])],
            "protocol": "tls://",
            "scheduler_options": {**SCHEDULER_OPTIONS, **(config["scheduler_options"] or {})},
            "security": _create_temporary_security(directory),
            "silence_logs": logging.CRITICAL,
            "worker_extra_args": [
                *("--no-dashboard", "--dashboard-address", EPHEMERAL_LOOPBACK_ADDRESS),
                *(config["worker_extra_args"] or []),
            ],
        }
        yield options, exit_marker_directory


def _get_site_config(system: str) -> JobQueueOptions:
    import_optional_dependency("dask_jobqueue", "hpc")  # the import registers a default for every key
    return {name.replace("-", "_"): value for name, value in dask.config.get(f"jobqueue.{system}").items()}


def _make_sge_requests(options: JobQueueOptions, config: JobQueueOptions, is_memory_provided: bool) -> JobQueueOptions:
    """Request cores and memory, which dask-jobqueue omits as SGE sites name them differently. `config`'s names win."""
    directives = config["job_extra_directives"] or []
    environments = [directive.split()[1] for directive in directives if directive.startswith("-pe ")]
    directives = [directive for directive in directives if not directive.startswith("-pe ")]
    if environments or options["cores"] > 1:
        directives.append(f"-pe {environments[0] if environments else 'smp'} {options['cores']}")
    # SGE counts memory per slot. h_vmem would cap the address space, which is many times the memory in use.
    memory_per_slot = f"{math.ceil(parse_bytes(options['memory']) / options['cores'] / 2**20)}M"
    resources = config["resource_spec"] or ""
    if not SGE_MEMORY_PATTERN.search(resources):
        resources = f"{resources},mem_free={memory_per_slot}".lstrip(",")
    elif is_memory_provided:
        resources = SGE_MEMORY_PATTERN.sub(rf"\1={memory_per_slot}", resources)
    # Many queues ignore the shebang line, and would run the script with csh.
    return {"job_extra_directives": ["-S /bin/bash", *directives], "resource_spec": resources}


def _format_lsf_walltime(walltime: str | int | None) -> str | int | None:
    """Convert HH:MM:SS to LSF's [hour:]minute, rounding seconds up. Other forms are returned unchanged."""
    if not (match := re.fullmatch(r"(\d+):(\d+):(\d+)", str(walltime))):
        return walltime
    hours, minutes, seconds = map(int, match.groups())
    return "{}:{:02}".format(*divmod(60 * hours + minutes + math.ceil(seconds / 60), 60))


@contextmanager
def _create_private_directory(system: str, shared_directory: str) -> Generator[Path]:
    parent = Path(os.path.expandvars(shared_directory)).expanduser().resolve()
    if not (SHELL_SAFE_PATTERN.fullmatch(str(parent)) and parent.is_dir() and os.access(parent, os.W_OK)):
        raise ClusterError(
            f"Cannot keep the jobs' TLS keys in {parent}. In Dask's configuration, set jobqueue.{system}."
            "shared-temp-directory to a writable directory that all nodes share, with no spaces or quotes in its path."
        )
    with tempfile.TemporaryDirectory(prefix=".eadrm-", dir=parent, ignore_cleanup_errors=True) as directory:
        yield Path(directory)


def _create_temporary_security(directory: Path) -> ClusterSecurity:
    """Create TLS keys, with the workers' files in `directory`. dask-jobqueue would keep its own until Python exits."""
    security = ClusterSecurity.temporary()
    for name in ("tls_ca_file", "tls_worker_cert", "tls_worker_key"):
        (directory / name).write_text(getattr(security, name))
        setattr(security, name, str(directory / name))
    return security


@dataclass
class _JobMonitor(SchedulerPlugin):
    """Tracks the jobs whose worker has not connected. Dask replaces a job only after its worker has connected."""

    system: str
    exit_marker_directory: Path
    log_directory: str
    jobs: dict[str, _ResubmittingJob] = field(default_factory=dict)
    refusal_messages: list[str] = field(default_factory=list)  # without duplicates
    has_accepted_job: bool = False
    _listing: asyncio.Task[set[str] | None] | None = None
    _listing_time: float = -math.inf

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if job := self.jobs.get(str(scheduler.workers[worker].name)):
            job.has_connected = True

    def record_refusal(self, message: str) -> None:
        """Record a refused submission, and log its `message` the first time that it occurs."""
        if message not in self.refusal_messages:
            self.refusal_messages.append(message)
            if self.has_accepted_job:
                logger.warning("A %s job was refused, and will be submitted again: %s", self.system, message)

    def make_submission_error(self, message: str) -> ClusterError:
        return ClusterError(
            f"Cannot submit a {self.system} job: {message}\nRun this on a login node, and check the job's options."
        )

    def list_exited_job_ids(self) -> set[str]:
        """Return the IDs of the jobs whose script has started and exited."""
        return {path.name.partition(".")[0] for path in self.exit_marker_directory.iterdir()}

    async def list_unfinished_job_ids(self, max_age_seconds: float) -> set[str] | None:
        """Return the IDs of queued and running jobs, or None if that query fails. All jobs share a recent query."""
        if self._listing is None or time.monotonic() - self._listing_time >= max_age_seconds:
            self._listing_time = time.monotonic()
            self._listing = asyncio.create_task(asyncio.to_thread(_query_job_ids, self.system))
        return await asyncio.shield(self._listing)

    def check_health(self) -> None:
        """Raise `ClusterError` if no job is running, is queued, or is likely to be accepted."""
        exited_ids = self.list_exited_job_ids()
        jobs = list(self.jobs.values())
        rejected_jobs = [job for job in jobs if job.job_id is None and job.failure_count > len(RETRY_BACKOFF_INTERVALS)]
        crashed_jobs = [job for job in jobs if job.job_id in exited_ids and not job.has_connected]
        if not jobs or len(rejected_jobs) + len(crashed_jobs) < len(jobs):
            return
        if rejected_jobs:
            job = rejected_jobs[0]
            raise ClusterError(
                f"No worker is left, and a new {self.system} job was refused or deleted {job.failure_count} times: "
                f"{job.failure_message}\nFix that cause. {RESUME_HINT}"
            )
        raise ClusterError(
            f"The jobs ended before their workers connected. Their logs in {self.log_directory} say why. "
            f"Nodes need this Python environment, and a route to this host. {RESUME_HINT}"
        )


class _ResubmittingJob(ProcessInterface):
    """A mixin that resubmits a job that is refused, or deleted from the queue. Dask would wait for it indefinitely."""

    monitor: _JobMonitor
    name: str
    job_id: str | None
    has_connected = False
    failure_count = 0
    failure_message = ""

    async def start(self) -> None:
        """Start submitting in the background, and return after the first attempt."""
        self.monitor.jobs[self.name] = self
        self._attempted = asyncio.Event()
        self._closing = asyncio.Event()
        self._submission = asyncio.create_task(self._submit_until_started())
        await self._attempted.wait()

    async def _submit_until_started(self) -> None:
        interval_seconds = parse_timedelta(dask.config.get("distributed.adaptive.interval"))
        while not self._closing.is_set():
            if await self._try_submission():
                if not await self._wait_for_deletion(interval_seconds * QUEUE_POLL_INTERVALS):
                    return
                self.failure_message = f"job {self.job_id} left the queue before its worker connected"
                self.job_id = None
                logger.warning("The %s %s, and will be submitted again.", self.monitor.system, self.failure_message)
            backoff = RETRY_BACKOFF_INTERVALS[min(self.failure_count, len(RETRY_BACKOFF_INTERVALS) - 1)]
            self.failure_count += 1
            await self._wait_for_close(interval_seconds * backoff)

    async def _try_submission(self) -> bool:
        """Submit the job once, and return whether the batch system accepted it."""
        try:
            await super().start()
        except (OSError, RuntimeError, ValueError) as error:
            self.failure_message = _extract_command_output(error)
            self.monitor.record_refusal(self.failure_message)
            await ProcessInterface.start(self)
            return False
        else:
            self.monitor.has_accepted_job = True
            return True
        finally:
            self._attempted.set()

    async def _wait_for_deletion(self, poll_seconds: float) -> bool:
        """Return True once the job leaves the queue without a trace, or False once it connects, exits or is closed."""
        while not await self._wait_for_close(poll_seconds) and not self.has_connected:
            # A listing of this age was requested after the submission, so it includes the job.
            job_ids = await self.monitor.list_unfinished_job_ids(max_age_seconds=poll_seconds)
            if job_ids is not None and self.job_id not in job_ids:
                return not self.has_connected and self.job_id not in self.monitor.list_exited_job_ids()
        return False

    async def _wait_for_close(self, timeout_seconds: float) -> bool:
        """Return whether `close` is called within `timeout_seconds`."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._closing.wait(), timeout_seconds)
        return self._closing.is_set()

    async def close(self) -> None:
        """Cancel the job, after any submission in progress has returned its ID."""
        if self.monitor.jobs.get(self.name) is self:
            del self.monitor.jobs[self.name]
        self._closing.set()
        await self._submission
        with suppress(OSError):
            await super().close()
        await ProcessInterface.close(self)


def _query_job_ids(system: str) -> set[str] | None:
    try:
        command = [word.format(user=getpass.getuser()) for word in LIST_JOBS_COMMANDS[system].split()]
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=LIST_JOBS_TIMEOUT_SECONDS)
    except OSError, subprocess.SubprocessError:
        return None  # an unreachable controller says nothing about the jobs
    return set(re.findall(r"^\s*(\d+)", output.decode(errors="replace"), re.MULTILINE))


def _extract_command_output(error: Exception) -> str:
    """Return the submit command's stdout and stderr from dask-jobqueue's `error`, as one line."""
    output = str(error).rpartition("stdout:")[2].replace("stderr:", "")
    return " ".join(output.split()) or "the command failed without output"
