"""`DaskRunner`, which runs the pipeline's tasks on Dask, and the local and existing clusters that it can use.

Anyone who can connect to a scheduler can run code as its owner, so each one started here is in-process or uses TLS.
"""

import logging
import math
import operator
import os
import pickle
import pkgutil
import queue
import sys
import uuid
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import dask.config
import dask.threaded
import distributed.utils
from dask.task_spec import Task
from distributed import Client, Future, KilledWorker, LocalCluster, Security, SpecCluster, Worker, span
from distributed.client import ClosedClientError
from distributed.comm import inproc

from eadrm_dist.cluster import signals
from eadrm_dist.cluster.dashboard import serve_dashboard, silence_web_server_logs
from eadrm_dist.cluster.signals import block_signals_in_subprocesses, defer_signals
from eadrm_dist.cluster.tls import ClusterSecurity
from eadrm_dist.errors import ClusterError, EadrmError
from eadrm_dist.pipeline.stages import TaskRunner
from eadrm_dist.simd.compilation import CompilationListener
from eadrm_dist.version import __version__

# Resolved by name on the worker, so that the scheduler needs only Dask, and a missing package gives an ImportError.
ENTRY_POINT = "eadrm_dist.cluster.remote:run"
MAX_INLINE_FUNCTION_BYTES = 50_000  # a larger function is sent to each worker once, instead of with every task
COMPILATION_TOPIC = "eadrm-compiling"
HEALTH_CHECK_INTERVAL_SECONDS = 1
MAX_TASK_RETRIES = 2  # a task can fail merely because its worker is being terminated
GATHER_BATCH_SIZE = 16  # results per request; a p-value histogram takes megabytes
RESUME_HINT = "Then run the same command again; finished work is kept."

LOOPBACK_HOST = "127.0.0.1"
EPHEMERAL_LOOPBACK_ADDRESS = f"{LOOPBACK_HOST}:0"
WORKER_CLOSE_TIMEOUT_SECONDS = 2
PROFILER_CONFIG = frozendict({"distributed.worker.profile.interval": "100ms"})  # each sample takes the GIL
SCHEDULER_OPTIONS = frozendict(
    dashboard=False,  # `serve_dashboard` loads it on the first request
    dashboard_address=f"{LOOPBACK_HOST}:8787",
    allowed_failures=10,  # a worker's death is seldom caused by the block that it was fitting
)


class SchedulerLostError(ClusterError):
    """The connection to the scheduler ended, or the scheduler cancelled the tasks."""


@dataclass
class DaskRunner(TaskRunner):
    """Runs each item of a stage as one task on `client`."""

    client: Client
    dashboard_port: int | None = None  # on this host's loopback interface, if this run started the cluster
    check_health: Callable[[], None] = lambda: None  # polled while no task finishes; raises if none ever will

    def map[Item, Result](
        self, name: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """Yield each item with its result as its task finishes. The dashboard labels the tasks `name`."""
        if not items:
            return
        futures: list[Future] = []
        finished_queue: queue.SimpleQueue[Future] = queue.SimpleQueue()
        try:
            futures = self._submit_tasks(name, function, items)
            pending_items = dict(zip(futures, items, strict=True))
            for future in futures:
                future.add_done_callback(finished_queue.put)
            while pending_items:
                batch = self._wait_for_batch(finished_queue)
                for future, result in zip(batch, self.client.gather(batch), strict=True):
                    if isinstance(result, EadrmError):
                        raise result
                    if not isinstance(result, int):  # an integer is kept, so that Dask's progress bar still counts it
                        future.release()
                    yield pending_items.pop(future), result
        except ImportError as error:
            raise ClusterError(
                f"A worker cannot run the fit: {error}. Install eadrm_dist {__version__} on every worker. {RESUME_HINT}"
            ) from None
        except KilledWorker:
            raise ClusterError(
                f"Workers keep dying on one block. See their logs, and give each thread 1 GB of memory. {RESUME_HINT}"
            ) from None
        except (CancelledError, ClosedClientError, OSError) as error:
            if any(future.status == "error" for future in futures):  # raised by a task, not by the connection
                raise ClusterError(f"A task failed on a worker: {error!r}. Check that worker. {RESUME_HINT}") from None
            raise SchedulerLostError(
                f"The scheduler was lost, or it cancelled the fit. Restore it. {RESUME_HINT}"
            ) from None
        finally:
            for future in futures:
                future.release()

    @contextmanager
    def subscribe_to_compilation(self, listener: CompilationListener) -> Generator[None]:
        """Call `listener` when a worker starts or finishes compiling, as `observe_compilation` does locally."""
        self.client.subscribe_topic(COMPILATION_TOPIC, lambda event: listener(event[1]))
        try:
            yield
        finally:
            with suppress(ClosedClientError, ValueError):
                self.client.unsubscribe_topic(COMPILATION_TOPIC)

    def _submit_tasks[Item](self, name: str, function: Callable[[Item], object], items: Sequence[Item]) -> list[Future]:
        # The dashboard groups tasks by their key, up to the first word with a digit.
        group = f"{name}-0{uuid.uuid4().hex}"
        keys = [(group, index) for index in range(len(items))]
        entry_points = [Task(None, pkgutil.resolve_name, ENTRY_POINT)] * len(items)
        # These are keywords, since Dask would hash a positional argument again for every task.
        keywords: dict[str, Any] = {"version": __version__, "function": pickle.dumps(function)}
        with span("eadrm", name), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # the samples of many groups, whose size is capped
            if len(keywords["function"]) > MAX_INLINE_FUNCTION_BYTES:
                keywords["function"] = self.client.submit(bytes, keywords["function"], key=f"share-{group}")
            pickled_items = list(map(pickle.dumps, items))
            return self.client.map(
                operator.call, entry_points, pickled_items, key=keys, retries=MAX_TASK_RETRIES, **keywords
            )

    def _wait_for_batch(self, finished_queue: queue.SimpleQueue[Future]) -> list[Future]:
        """Return one or more finished futures. Gathering in batches lets the driver keep up with a large cluster."""
        while True:
            try:
                first = finished_queue.get(timeout=HEALTH_CHECK_INTERVAL_SECONDS)
            except queue.Empty:
                self.check_health()
            else:
                return [first, *(finished_queue.get() for _ in range(min(finished_queue.qsize(), GATHER_BATCH_SIZE)))]


@contextmanager
def start_local_cluster(workers: int, processes: int = 1) -> Generator[DaskRunner]:
    """Start `workers` threads in this process, with no port that accepts tasks, or in several processes with TLS."""
    processes = min(processes, workers)
    transport_options: dict[str, Any]
    with ExitStack() as stack:
        if processes > 1:
            transport_options = {
                "security": ClusterSecurity.temporary(),
                "host": LOOPBACK_HOST,
                "preload": [signals.__name__],
            }
            stack.enter_context(_prevent_main_module_reimport())
        else:
            transport_options = {"protocol": "inproc://", "worker_class": _InProcessWorker}
            # Otherwise Dask derives in-process addresses from the route to the internet, and warns if there is none.
            inproc.global_manager._ip = inproc.global_manager._ip or LOOPBACK_HOST
        with (
            defer_signals(),
            block_signals_in_subprocesses() if processes > 1 else nullcontext(),
            suppress_port_warning(),
            dask.config.set(PROFILER_CONFIG),
        ):
            cluster = LocalCluster(
                n_workers=processes,
                processes=processes > 1,
                threads_per_worker=math.ceil(workers / processes),
                memory_limit=None,
                silence_logs=logging.CRITICAL,
                scheduler_kwargs=dict(SCHEDULER_OPTIONS),
                **transport_options,
            )
            client = open_managed_client(cluster, stack)
        yield DaskRunner(client, serve_dashboard(cluster.scheduler))


def open_managed_client(cluster: SpecCluster, stack: ExitStack) -> Client:
    """Connect to `cluster`, and make `stack` close the client and then the cluster, with signals deferred."""

    @stack.callback
    def close_cluster() -> None:
        with defer_signals(), silence_web_server_logs():
            cluster.close()

    client = Client(cluster, set_as_default=False)
    stack.callback(defer_signals()(client.close))
    return client


@contextmanager
def suppress_port_warning() -> Generator[None]:
    """Hide Dask's warning that the dashboard uses another port than 8787, since the run prints the actual address."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Port \d+ is already in use")
        yield


@contextmanager
def _prevent_main_module_reimport() -> Generator[None]:
    """Keep spawned processes from running the user's script. `multiprocessing` skips a module named `__main__`."""
    main_module = sys.modules["__main__"]
    original_spec = main_module.__spec__
    main_module.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main_module.__spec__ = original_spec


class _InProcessWorker(Worker):
    """A worker whose HTTP server is on loopback. `LocalCluster` can arrange that only by also loading a dashboard."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["dashboard_address"] = EPHEMERAL_LOOPBACK_ADDRESS
        super().__init__(*arguments, **options)

    async def close(self, *arguments: Any, **options: Any) -> Any:
        """Wait briefly for running tasks. Those that take longer find the lock released, and write nothing."""
        options["timeout"] = WORKER_CLOSE_TIMEOUT_SECONDS / self.state.nthreads  # Dask applies it to each thread
        return await super().close(*arguments, **options)


@contextmanager
def connect_to_scheduler(
    scheduler: str, tls_ca_file: str | None = None, tls_cert: str | None = None, tls_key: str | None = None
) -> Generator[DaskRunner]:
    """Connect to `scheduler`, an address or a scheduler file. The TLS files default to Dask's configuration."""
    is_file = "://" not in scheduler and (scheduler.endswith(".json") or Path(scheduler).is_file())
    if is_file:
        _check_scheduler_file(scheduler)
    tls_files = {"tls_ca_file": tls_ca_file, "tls_client_cert": tls_cert, "tls_client_key": tls_key}
    security_options: dict[str, Any] = {name: path for name, path in tls_files.items() if path}
    address_option: dict[str, Any] = {"scheduler_file" if is_file else "address": scheduler}
    try:
        client = Client(**address_option, security=Security(**security_options), set_as_default=False)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ClusterError(
            f"Cannot reach the scheduler {scheduler}: {error}. Check that it runs and that the address is right. "
            "A tls:// address also needs --tls-ca-file, --tls-cert and --tls-key."
        ) from None
    # The client logs tracebacks when it loses the scheduler, which `DaskRunner.map` reports in one message.
    with distributed.utils.silence_logging_cmgr(logging.CRITICAL), client:
        yield DaskRunner(client)


def _check_scheduler_file(path: str) -> None:
    """Raise `ClusterError` unless `path` is readable. Dask would wait for it indefinitely."""
    try:
        Path(path).open("rb").close()
    except FileNotFoundError:
        raise ClusterError(f"There is no scheduler file {path}. Start the scheduler first.") from None
    except OSError as error:
        raise ClusterError(f"Cannot read the scheduler file {path}: {error.strerror}. Check its permissions.") from None


_inherited_clients: list[Client | None] = []


def get_current_client() -> Client | None:
    """Return Dask's current client, unless there is none or it was inherited from a parent process."""
    with suppress(ValueError):
        return None if Client.current() in _inherited_clients else Client.current()
    return None


def _reset_dask_after_fork() -> None:
    """Discard the client and thread pools that a forked child inherits without their threads, and would deadlock on."""
    _inherited_clients.append(get_current_client())
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()
    ThreadPoolExecutor.__init__(distributed.utils._offload_executor, 1, "Dask-Offload")  # other modules refer to it too


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_reset_dask_after_fork)
