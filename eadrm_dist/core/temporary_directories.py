"""Temporary directories that are deleted even after their process was killed: by the next process that needs one."""

import glob
import shutil
import tempfile
import uuid
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

lazy from filelock import FileLock

DIRECTORY_SUFFIX = ".eadrm-tmp"
LOCK_SUFFIX = ".lock"


@contextmanager
def create_temporary_directory(
    prefix: str = "eadrm-", parent: Path | None = None, mode: int = 0o700
) -> Generator[Path]:
    """Yield a new directory in `parent`, by default the system's temporary directory, and delete it on exit.

    A lock file beside it shows that it is in use. The operating system releases that lock when the process dies, so
    any directory with the same `prefix` whose lock is free was abandoned, and is deleted first.
    """
    parent = parent or Path(tempfile.gettempdir())
    pattern = f"{glob.escape(prefix)}*{DIRECTORY_SUFFIX}"
    paths = (*parent.glob(pattern), *parent.glob(pattern + LOCK_SUFFIX))
    for name in {path.name.removesuffix(LOCK_SUFFIX) for path in paths}:
        # An OSError means that it is in use, or belongs to another user.
        with suppress(OSError), _lock_and_delete(parent / name, blocking=False):
            pass
    directory = parent / f"{prefix}{uuid.uuid4().hex[:12]}{DIRECTORY_SUFFIX}"
    with _lock_and_delete(directory, blocking=True):
        directory.mkdir(mode)
        yield directory


@contextmanager
def _lock_and_delete(directory: Path, *, blocking: bool) -> Generator[None]:
    """Hold the lock of `directory`, and delete both on exit."""
    lock_path = directory.with_name(directory.name + LOCK_SUFFIX)
    lock = FileLock(lock_path, blocking=blocking, thread_local=False)
    lock.acquire()
    try:
        yield
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        lock.release()
        with suppress(OSError):  # another process may be deleting it too
            lock_path.unlink()
