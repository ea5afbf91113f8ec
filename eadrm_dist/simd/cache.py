"""An on-disk cache of compiled kernels that processes can share. Any cache failure costs only a recompilation.

Numba's built-in cache returns stale code after a callee changes, writes without a lock, and raises on a corrupt file.
"""

import hashlib
import os
import pickle
import sys
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import numba
import platformdirs
from filelock import FileLock
from llvmlite import binding
from numba.core import serialize, types
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

type Signature = tuple[types.Type, ...]

CACHE_DIRECTORY_VARIABLE = "EADRM_CACHE_DIR"
COMPILED_PACKAGES = ("simd", "models", "kernels", "fitting/paper")
LOCK_TIMEOUT_SECONDS = 60  # longer than any kernel takes to compile


@cache
def get_cache_directory() -> Path | None:
    """Return the cache directory for the current sources, toolchain and CPU, or None if it is not writable."""
    toolchain = f"{sys.version} {numba.__version__} {binding.get_host_cpu_features().flatten()}"
    digest = hashlib.sha256(toolchain.encode())
    for package in COMPILED_PACKAGES:
        for source_path in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(source_path.read_bytes())
    try:
        root = Path(os.environ.get(CACHE_DIRECTORY_VARIABLE) or platformdirs.user_cache_dir("eadrm_dist"))
        directory = root / digest.hexdigest()[:16]
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError, RuntimeError:  # RuntimeError: the user has no home directory, as in some containers
        return None
    return directory


class KernelCache(NullCache):
    """The cache of one kernel: a file per signature, written atomically and protected by zlib's checksum."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self.directory = get_cache_directory()  # hashed at import, while the sources on disk match the loaded code

    def read_entry(self, signature: Signature) -> bytes | None:
        """Return the serialised code for `signature`, or None if the entry is missing, unreadable or corrupt."""
        if path := self._get_entry_path(signature):
            with suppress(OSError, zlib.error):
                return zlib.decompress(path.read_bytes())
        return None

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        """Return the cached compilation result for `signature`, or None on a cache miss."""
        if serialised := self.read_entry(signature):
            # Numba's cache refreshes the whole context instead, which imports every compilable function (0.2 s).
            rtsys.initialize(context)
            with suppress(Exception):  # unpickling can raise any exception
                return CompileResult._rebuild(context, *pickle.loads(serialised))
        return None

    def save_overload(self, signature: Signature, result: CompileResult) -> None:
        """Cache `result` under `signature`, unless it holds addresses that are valid only in this process."""
        path = self._get_entry_path(signature)
        if path is None or result.library.has_dynamic_globals:  # type: ignore[attr-defined]
            return
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
        with suppress(OSError):
            try:
                temporary_path.write_bytes(zlib.compress(serialize.dumps(result._reduce()), level=1))
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)

    @contextmanager
    def lock_entry(self, signature: Signature) -> Iterator[None]:
        """Hold the file lock for `signature`, so that concurrent processes compile it only once.

        Where locking fails, as on some NFS mounts, every process compiles for itself.
        """
        stack = ExitStack()
        if path := self._get_entry_path(signature):
            with suppress(OSError, RuntimeError):
                stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=LOCK_TIMEOUT_SECONDS))
        try:
            yield
        finally:
            with suppress(OSError, RuntimeError):
                stack.close()

    def _get_entry_path(self, signature: Signature) -> Path | None:
        function = self.function
        target = cpu_target.target_context.codegen().magic_tuple()
        closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
        identity = repr((function.__module__, function.__qualname__, signature, target))
        digest = hashlib.sha256(serialize.dumps(closure_values) + identity.encode()).hexdigest()[:16]
        return self.directory and self.directory / f"{function.__name__.strip('_<>')}-{digest}.kernel"
