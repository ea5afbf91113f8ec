"""Kernel compilation and the on-disk cache."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import filelock
import numba
import numpy as np
import pytest

import eadrm_dist
from eadrm_dist.simd import cache
from eadrm_dist.simd.compilation import kernel, observe_compilation

# Prints a kernel's result, and its number of cache hits.
POOLING_SCRIPT = """
import numpy as np
from eadrm_dist.core.points import Points
from eadrm_dist.kernels.pooling import _pool_points, pool_replicates
print(pool_replicates(Points(*np.ones((3, 1, 4)))).point_count[0], len(_pool_points.stats.cache_hits))
"""


def start_pooling_process(source_directory, cache_directory):
    environment = os.environ | {cache.CACHE_DIRECTORY_VARIABLE: str(cache_directory)}
    return subprocess.Popen(
        [sys.executable, "-c", POOLING_SCRIPT], cwd=source_directory, env=environment, stdout=subprocess.PIPE, text=True
    )


def read_output(process):
    return process.communicate()[0].split()


def double_value(x):
    return 2 * x


def run_new_kernel():
    """Create and call a kernel as a new process would, and return whether it was "compiled" or "loaded"."""
    events = []
    with observe_compilation(events.append):
        dispatcher = kernel(double_value)
        assert dispatcher(1.5) == 3
    assert [seconds > 0 for seconds in events] == [False, True] * len(dispatcher.stats.cache_misses)
    return "compiled" if events else "loaded"


def has_vector_instructions(dispatcher):
    return "x double>" in dispatcher.inspect_llvm(dispatcher.signatures[0])


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "get_cache_directory", cache.get_cache_directory.__wrapped__)
    return tmp_path / "cache"


def test_concurrent_processes_compile_once_and_recompile_after_a_source_change(tmp_path):
    """Guards `numba.core.runtime.rtsys.initialize`, the only setup in a process that just loads a kernel."""
    package = shutil.copytree(Path(eadrm_dist.__file__).parent, tmp_path / "eadrm_dist")
    processes = [start_pooling_process(tmp_path, tmp_path / "cache") for _ in range(2)]
    assert sorted(map(read_output, processes)) == [["4", "0"], ["4", "1"]]
    with (package / "models" / "logistic.py").open("a") as source:
        source.write("\n")
    assert read_output(start_pooling_process(tmp_path, tmp_path / "cache")) == ["4", "0"]


def test_a_compiled_kernel_is_loaded_from_the_cache(cache_directory):
    """Guards Numba's `Dispatcher._cache`, `Dispatcher.compile`, `CompileResult._reduce` and `CompileResult._rebuild`.

    It also guards `NullCache`, `serialize.dumps`, `global_compiler_lock` and `magic_tuple` in `numba.core`.
    """
    assert [run_new_kernel(), run_new_kernel()] == ["compiled", "loaded"]


def test_loop_vectorisation_is_disabled_only_in_kernels(cache_directory):
    """Guards `numba.config.LOOP_VECTORIZE`, which Numba must read at each compilation."""

    def add_one(values):
        for index in range(len(values)):
            values[index] += 1

    dispatchers = [kernel(add_one), numba.njit(add_one)]
    for dispatcher in dispatchers:
        dispatcher(np.zeros(3))
    assert list(map(has_vector_instructions, dispatchers)) == [False, True]


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:1000], lambda data: data[:500] + bytes(64) + data[564:]],
    ids=["empty", "truncated", "zeroed"],
)
def test_a_corrupt_entry_is_replaced(cache_directory, corrupt):
    run_new_kernel()
    (path,) = cache_directory.glob("*/*.kernel")
    path.write_bytes(corrupt(path.read_bytes()))
    assert [run_new_kernel(), run_new_kernel()] == ["compiled", "loaded"]


@pytest.mark.parametrize("error", [OSError(errno.ENOLCK, "No locks"), NotImplementedError(), filelock.Timeout("")])
def test_the_cache_works_if_the_lock_cannot_be_acquired(cache_directory, monkeypatch, error):
    monkeypatch.setattr(filelock.FileLock, "acquire", Mock(side_effect=error))
    assert [run_new_kernel(), run_new_kernel()] == ["compiled", "loaded"]


def test_the_cache_works_if_the_lock_cannot_be_released(cache_directory, monkeypatch):
    release_lock = filelock.FileLock.__exit__

    def release_and_raise(*arguments):
        release_lock(*arguments)
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(filelock.FileLock, "__exit__", release_and_raise)
    assert [run_new_kernel(), run_new_kernel()] == ["compiled", "loaded"]


def test_kernels_run_without_a_home_directory(cache_directory, monkeypatch):
    monkeypatch.delenv(cache.CACHE_DIRECTORY_VARIABLE)
    monkeypatch.setattr("platformdirs.user_cache_dir", Mock(side_effect=RuntimeError("No home directory")))
    assert [run_new_kernel(), run_new_kernel()] == ["compiled", "compiled"]


def test_kernels_run_on_a_full_disk(cache_directory, monkeypatch):
    monkeypatch.setattr(Path, "write_bytes", Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    assert [run_new_kernel(), run_new_kernel()] == ["compiled", "compiled"]


def test_kernels_run_without_a_writable_cache_directory(cache_directory):
    cache_directory.touch()
    assert [run_new_kernel(), run_new_kernel()] == ["compiled", "compiled"]
