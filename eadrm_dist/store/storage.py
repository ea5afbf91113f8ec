"""Key-level access to a store on disk or in an object store, with I/O errors translated to `StoreError`."""

import asyncio
import errno
import functools
import json
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit
from zipfile import BadZipFile

from zarr.abc.store import Store
from zarr.buffer import cpu
from zarr.core.sync import sync
from zarr.storage import LocalStore, ObjectStore, StorePath, ZipStore

from eadrm_dist.errors import EadrmError, StoreError, import_optional_dependency
from eadrm_dist.store import StoreLocation
from eadrm_dist.store.cloud_config import NO_CREDENTIALS_MESSAGE, get_object_store_options

MAX_CONCURRENT_REQUESTS = 32
SHARING_VIOLATION_RETRY_COUNT = 40 if os.name == "nt" else 0
SHARING_VIOLATION_DELAY_SECONDS = 0.05
ZARR_JSON = "zarr.json"
GROUP_METADATA_FILES = (ZARR_JSON, ".zgroup")  # Zarr formats 3 and 2
NODE_METADATA_FILES = (*GROUP_METADATA_FILES, ".zarray", ".zattrs")

_OS_METADATA_PATTERN = re.compile(r"(^|/)(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini)$")
_ICECHUNK_MESSAGE = (
    "This is an Icechunk repository, whose sessions isolate the workers' writes from each other. "
    "Open it with xarray, and fit that Dataset or save it with to_zarr as a plain Zarr store."
)
_DISK_FULL_REMEDY = "Free some space and run the same command again; finished work is kept."
_PERMISSION_REMEDY = "Get permission, or work on a copy of the store."
_DEFAULT_REMEDY = "Check the location and the access to it, then run the same command again; finished work is kept."
_REMEDIES_BY_ERRNO = frozendict(
    dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _DISK_FULL_REMEDY)
    | dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM), _PERMISSION_REMEDY)
)


def _retry_sharing_violations[T](
    method: Callable[..., Coroutine[Any, Any, T]],
) -> Callable[..., Coroutine[Any, Any, T]]:
    """Retry `method` on Windows, which cannot replace or delete a file that a reader or a virus scanner has open."""

    @functools.wraps(method)
    async def wrapper(*arguments: object, **keywords: object) -> T:
        for _ in range(SHARING_VIOLATION_RETRY_COUNT):
            with suppress(PermissionError):
                return await method(*arguments, **keywords)
            await asyncio.sleep(SHARING_VIOLATION_DELAY_SECONDS)
        return await method(*arguments, **keywords)

    return wrapper


class _DirectoryStore(LocalStore):
    """A `LocalStore` that raises `OSError` for an unreadable file or directory, instead of treating it as absent."""

    # Zarr calls this for every parent of a new array. Its own version needs hard links, which some file systems lack.
    set_if_not_exists = Store.set_if_not_exists
    get = _retry_sharing_violations(LocalStore.get)
    set = _retry_sharing_violations(LocalStore.set)
    delete = _retry_sharing_violations(LocalStore.delete)
    delete_dir = _retry_sharing_violations(LocalStore.delete_dir)

    @_retry_sharing_violations
    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(_probe_file, self.root / key)

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in await asyncio.to_thread(tuple, _walk_keys(self.root, prefix.rstrip("/"))):
            yield key


def _probe_file(path: Path) -> bool:
    """Return whether the file exists, by opening it.

    NFS revalidates a file on `open`, but may answer `stat` and listings from a cache that is a minute old.
    """
    try:
        path.open("rb", buffering=0).close()
    except FileNotFoundError, IsADirectoryError, NotADirectoryError:
        return False
    return True


def _walk_keys(root: Path, prefix: str) -> Iterator[str]:
    """Yield the path, relative to `root`, of every file below `root / prefix`."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(root / prefix) as entries:
        for entry in entries:
            key = f"{prefix}/{entry.name}" if prefix else entry.name
            if entry.is_dir(follow_symlinks=False):
                yield from _walk_keys(root, key)
            elif entry.is_file():
                yield key


class _CloudStore(ObjectStore):
    # Zarr's own version sends a conditional request. Some S3 servers ignore the condition and erase attributes.
    set_if_not_exists = Store.set_if_not_exists


@dataclass(frozen=True)
class Storage:
    """A Zarr store and the label by which messages name it.

    It is pickled without credentials, which each worker takes from its own environment.
    """

    store: Store
    label: str
    io_error_types: tuple[type[Exception], ...] = (OSError,)
    default_remedy: str = _DEFAULT_REMEDY

    @classmethod
    def from_location(cls, location: StoreLocation) -> Self:
        """Create the storage for a path, a URL or a Zarr store. The location need not exist yet."""
        if isinstance(location, Store):
            if type(location).__module__.startswith("icechunk"):
                raise StoreError(_ICECHUNK_MESSAGE)
            label = f"the {type(location).__name__}"
            if type(location) is LocalStore:
                return cls(_DirectoryStore(location.root, read_only=location.read_only), label)
            return cls(location, label)._open_if_zip()
        if not isinstance(location, str | os.PathLike):
            raise StoreError(f"A store is given by its path or URL, not by a {type(location).__name__}.")
        label = os.fspath(location)
        path_text = re.sub(r"^file://(/(?=[A-Za-z]:))?", "", label)  # a URL has a slash before a drive letter
        if "://" in path_text:
            return cls._from_url(label)
        path = Path(path_text).expanduser().resolve()  # absolute, because workers have other working directories
        if path.suffix.lower() == ".zip" and path.is_file():
            return cls(ZipStore(path, mode="r"), label, (OSError, BadZipFile))._open_if_zip()
        if (path / "snapshots").exists() and not any((path / name).exists() for name in GROUP_METADATA_FILES):
            raise StoreError(_ICECHUNK_MESSAGE)
        return cls(_DirectoryStore(path), label)

    def _open_if_zip(self) -> Self:
        """Open a `ZipStore`, which unlike other stores does not open itself on first use."""
        if isinstance(self.store, ZipStore):
            with self.wrap_io_errors("read"):
                sync(StorePath.open(self.store, ""))
        return self

    @classmethod
    def _from_url(cls, url: str) -> Self:
        parts = urlsplit(url)
        if parts.query or ("@" in parts.netloc and (":" in parts.netloc or not parts.scheme.startswith("abfs"))):
            raise StoreError(
                "The store's URL holds credentials or a query, which would end up in logs. "
                "Put credentials in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if _get_obstore_owner_pid() != os.getpid():
            raise StoreError(
                "An object store cannot be reached from a process that was forked after its parent used one. "
                'Start the processes with multiprocessing.get_context("spawn").'
            )
        obstore = import_optional_dependency("obstore", "cloud")
        options = get_object_store_options(url)
        try:
            # Plain HTTP is used only if the user configures an http:// endpoint.
            object_store = obstore.store.from_url(url, client_options={"allow_http": True}, **options)
        except (obstore.exceptions.BaseError, ValueError) as error:
            raise StoreError(
                f"Cannot use {url}: {_format_cause(error)}. Give a path, or an s3, gs or az URL."
            ) from None
        remedy = NO_CREDENTIALS_MESSAGE if "skip_signature" in options else _DEFAULT_REMEDY
        return cls(_CloudStore(object_store), url, (OSError, obstore.exceptions.BaseError), remedy)

    def __str__(self) -> str:
        return self.label

    @property
    def local_directory(self) -> Path | None:
        """The store's directory, or None if it is not on a file system."""
        return self.store.root if isinstance(self.store, LocalStore) else None

    @contextmanager
    def wrap_io_errors(self, action: str) -> Generator[None]:
        """Translate an I/O error to a `StoreError` that begins "Cannot {action} {label}" and gives a remedy."""
        try:
            yield
        except self.io_error_types as error:
            remedy = _REMEDIES_BY_ERRNO.get(getattr(error, "errno", 0), self.default_remedy)
            raise StoreError(f"Cannot {action} {self}: {_format_cause(error)}. {remedy}") from None

    @contextmanager
    def wrap_decode_errors(self, description: str, remedy: str) -> Generator[None]:
        """Like `wrap_io_errors`, and report any other error as corruption of the data that `description` names."""
        try:
            with self.wrap_io_errors("read"):
                yield
        except EadrmError, MemoryError:
            raise
        except Exception as error:  # each codec has its own exception types
            raise StoreError(f"Cannot decode {description} in {self}: {_format_cause(error)}. {remedy}") from None

    def has_any_key(self, *keys: str) -> bool:
        """Return whether any of `keys` exists. The answer never comes from a file system's cache of listings."""
        with self.wrap_io_errors("read"):
            return any(run_concurrently(self.store.exists(key) for key in keys))

    def detect_zarr_format(self) -> Literal[2, 3]:
        """Return the Zarr format of the root group, or raise `StoreError` if there is none."""
        root_metadata = self.read_json(ZARR_JSON) if self.has_any_key(ZARR_JSON) else None
        if root_metadata is not None and root_metadata.get("node_type") == "group":
            return 3
        if not self.has_any_key(".zgroup"):
            raise StoreError(f"There is no Zarr store with a root group at {self}. Check the path.")
        return 2

    def is_empty(self, prefix: str = "") -> bool:
        """Return whether there is no key below `prefix`."""
        with self.wrap_io_errors("list"):
            return sync(self.store.is_empty(prefix))

    def list_keys(self, prefix: str = "") -> list[str]:
        """List the keys below `prefix`, except the metadata files that macOS Finder and Windows Explorer create."""
        with self.wrap_io_errors("list"):
            keys = sync(_collect_listing(self.store.list_prefix, prefix and f"{prefix}/"))
        return [key for key in keys if not _OS_METADATA_PATTERN.search(key)]

    def list_children(self, prefix: str = "") -> list[str]:
        """List the names of the keys and directories directly below `prefix`."""
        with self.wrap_io_errors("list"):
            names = sync(_collect_listing(self.store.list_dir, prefix))
        return [name for name in names if not _OS_METADATA_PATTERN.search(name)]

    def read_json(self, key: str) -> Any:
        """Read one record, as `read_json_batch` does."""
        return self.read_json_batch([key])[0]

    def read_json_batch(self, keys: Iterable[str]) -> list[Any]:
        """Read the JSON record at each key. One that is absent, or truncated as by a power failure, gives None."""
        with self.wrap_io_errors("read"):
            buffers = run_concurrently(self.store.get(key, cpu.buffer_prototype) for key in keys)
        return [None if buffer is None else _parse_json_or_none(buffer.to_bytes()) for buffer in buffers]

    def write_json(self, key: str, record: Any) -> None:
        """Replace the value at `key` with `record` as JSON."""
        with self.wrap_io_errors("write to"):
            sync(self.store.set(key, cpu.Buffer.from_bytes(json.dumps(record).encode())))

    def delete_keys(self, keys: Iterable[str]) -> None:
        """Delete those of `keys` that exist."""
        with self.wrap_io_errors("write to"):
            run_concurrently(self.store.delete(key) for key in keys)

    def delete_prefixes(self, *prefixes: str) -> None:
        """Delete every key below each of `prefixes`."""
        with self.wrap_io_errors("write to"):
            run_concurrently(self.store.delete_dir(prefix) for prefix in prefixes)


def run_concurrently[T](requests: Iterable[Awaitable[T]]) -> list[T]:
    """Await `requests` concurrently, to hide an object store's latency, and return their results in order.

    No request is still running when this returns or raises.
    """
    pending_requests = enumerate(requests)
    results: dict[int, T] = {}

    async def consume_requests() -> None:
        for index, request in pending_requests:
            results[index] = await request

    async def run_consumers() -> list[BaseException | None]:
        consumers = (consume_requests() for _ in range(MAX_CONCURRENT_REQUESTS))
        return await asyncio.gather(*consumers, return_exceptions=True)

    for error in filter(None, sync(run_consumers())):
        raise error
    return [results[index] for index in range(len(results))]


@functools.cache
def _get_obstore_owner_pid() -> int:
    """Return the ID of the process that first used obstore. A forked child lacks its threads, and would deadlock."""
    return os.getpid()


async def _collect_listing(list_method: Callable[[str], AsyncIterator[str]], prefix: str) -> list[str]:
    return [key async for key in list_method(prefix)]


def _parse_json_or_none(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        return None


def _format_cause(error: Exception) -> str:
    """Return the first line of `error` without the server's XML response, which can contain the access key."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return text.partition("\n")[0].partition("<?xml")[0].partition("<Error")[0].rstrip(" .:")
