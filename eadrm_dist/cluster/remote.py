"""The entry point of every task on a worker. `run` keeps its signature in all versions, so it can detect a mismatch."""

import functools
import pickle
import socket
import threading

from distributed import get_worker
from distributed.metrics import context_meter

from eadrm_dist.cluster.clients import COMPILATION_TOPIC
from eadrm_dist.errors import ClusterError, EadrmError
from eadrm_dist.simd.compilation import observe_compilation
from eadrm_dist.version import __version__

_busy_thread_ids: set[int] = set()
_unpickle_lock = threading.Lock()
_unpickle_function = functools.lru_cache(maxsize=2)(pickle.loads)  # a stage's tasks share its open arrays


def run(item: bytes, *, version: str, function: bytes) -> object:
    """Call the pickled `function` on the pickled `item`, if this worker has the package version `version`.

    An `EadrmError` is returned instead of raised, since Dask logs a traceback for every exception.
    """
    if version != __version__:
        return ClusterError(
            f"A worker on {socket.gethostname()} has eadrm_dist {__version__}, but the fit was started with {version}. "
            "Install one version everywhere and run the same command again; finished work is kept."
        )
    try:
        _busy_thread_ids.add(threading.get_ident())
        with _unpickle_lock:
            task_function = _unpickle_function(function)
        # The dashboard's `fit` time excludes that of the nested meters, `read` and `write`.
        with (
            observe_compilation(functools.partial(get_worker().log_event, COMPILATION_TOPIC)),
            context_meter.meter("fit"),
        ):
            return task_function(pickle.loads(item))
    except EadrmError as error:
        return error
    finally:
        _busy_thread_ids.discard(threading.get_ident())


def has_running_tasks() -> bool:
    """Return whether a thread of this process is still running a task. A signal cannot interrupt a kernel."""
    return bool(_busy_thread_ids)
