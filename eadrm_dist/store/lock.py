"""The lock that allows one writer at a time on a store.

A run writes a claim under a unique token, and holds the lock if a listing then shows no other live claim. This needs no
atomic create-if-absent operation, which many file systems and object stores lack.
"""

import logging
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import psutil

from eadrm_dist.errors import StoreError
from eadrm_dist.store.metadata import RECORDS_PREFIX, ensure_records_array
from eadrm_dist.store.snapshot import STAGING_PREFIX, Snapshot
from eadrm_dist.store.storage import Storage

logger = logging.getLogger(__name__)

CLAIMS_PREFIX = f"{RECORDS_PREFIX}/lock/claims"
HEARTBEATS_PREFIX = f"{RECORDS_PREFIX}/lock/heartbeats"
HEARTBEAT_INTERVAL_SECONDS = 10
HEARTBEAT_TIMEOUT_SECONDS = 120
MAX_LOCK_ATTEMPTS = 5
RETRY_DELAY_RANGE_SECONDS = (0.05, 0.5)
START_TIME_TOLERANCE_SECONDS = 2


@dataclass(frozen=True)
class LockHolder:
    """The identity of a process that claims a lock. The field names are stored in the claim."""

    host: str
    pid_space: str  # containers can share a host name without sharing a PID namespace
    pid: int
    started: float  # seconds after boot, so that it does not change when the clock is set

    @classmethod
    def from_pid(cls, pid: int) -> Self:
        """Identify the process `pid` on this host."""
        namespace = Path("/proc/self/ns/pid")
        pid_space = str(namespace.readlink()) if namespace.exists() else ""
        return cls(socket.gethostname(), pid_space, pid, psutil.Process(pid).create_time() - psutil.boot_time())

    def is_alive(self, heartbeat_time: float) -> bool:
        """Return whether the process still runs. On another host, that is judged by the age of `heartbeat_time`."""
        this_process = LockHolder.from_pid(os.getpid())
        if (self.host, self.pid_space) != (this_process.host, this_process.pid_space):
            return time.time() - heartbeat_time < HEARTBEAT_TIMEOUT_SECONDS
        try:
            is_same_process = abs(LockHolder.from_pid(self.pid).started - self.started) < START_TIME_TOLERANCE_SECONDS
            return is_same_process and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return True

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


@dataclass(frozen=True)
class StoreLock:
    """One run's claim on a store. Tasks verify it, so that those of an ended or displaced run write nothing."""

    storage: Storage
    token: str

    def verify_ownership(self) -> None:
        """Raise `StoreError` unless the claim still exists."""
        if not self.storage.has_any_key(f"{CLAIMS_PREFIX}/{self.token}"):
            raise StoreError(
                f"This run's lock on {self.storage} cannot be found from {socket.gethostname()}. Either another "
                "run took the store over, or a worker does not see the same store: all need a shared disk or a URL."
            )

    def write_heartbeat(self) -> None:
        """Record the current time, by which other hosts judge that the holder is alive."""
        self.storage.write_json(f"{HEARTBEATS_PREFIX}/{self.token}", time.time())

    def write_claim(self) -> None:
        """Claim the store for this process."""
        self.write_heartbeat()
        self.storage.write_json(f"{CLAIMS_PREFIX}/{self.token}", asdict(LockHolder.from_pid(os.getpid())))

    def delete_claim(self) -> None:
        """Delete the claim and its heartbeat."""
        self.storage.delete_keys(f"{prefix}/{self.token}" for prefix in (CLAIMS_PREFIX, HEARTBEATS_PREFIX))

    def get_live_holder(self) -> LockHolder | None:
        """Return the process that wrote the claim, if the claim exists and that process is alive."""
        claim, heartbeat_time = self.storage.read_json_batch(
            f"{prefix}/{self.token}" for prefix in (CLAIMS_PREFIX, HEARTBEATS_PREFIX)
        )
        holder = LockHolder(**claim) if claim else None
        return holder if holder and holder.is_alive(heartbeat_time or 0) else None


def find_lock_holder(storage: Storage) -> LockHolder | None:
    """Return the live process that holds the lock on `storage`, if any."""
    return next(filter(None, (lock.get_live_holder() for lock in _list_claims(storage))), None)


def raise_if_locked(storage: Storage) -> None:
    """Raise `StoreError` if a live process holds the lock on `storage`."""
    if holder := find_lock_holder(storage):
        raise StoreError(
            f"{storage} is being fitted by {holder}. Wait for that run, or stop it. The lock of a lost host expires "
            f"after {HEARTBEAT_TIMEOUT_SECONDS} s; a fit takes it now with --force-unlock (force_unlock=True)."
        )


@contextmanager
def lock_store(storage: Storage, *, force: bool = False) -> Generator[StoreLock]:
    """Hold the lock on `storage` for the duration of the context. With `force`, displace any other holder."""
    if not force:
        raise_if_locked(storage)
    with ensure_records_array(storage):
        lock = StoreLock(storage, uuid.uuid4().hex)
        try:
            _acquire_lock(lock, force)
            with _send_heartbeats(lock):
                yield lock
        finally:
            with suppress(StoreError):  # a claim that is left behind expires by itself
                lock.delete_claim()


@contextmanager
def open_transaction(storage: Storage) -> Generator[Snapshot]:
    """Lock `storage` and yield a snapshot whose changes are committed together on exit, or discarded on an error."""
    with lock_store(storage) as lock:
        snapshot = Snapshot.open_for_writing(storage)
        try:
            with storage.wrap_io_errors("write to"):
                yield snapshot
        except Exception:
            with suppress(StoreError):  # the next writer clears it otherwise
                lock.verify_ownership()
                storage.delete_prefixes(STAGING_PREFIX)
            raise
        lock.verify_ownership()
        snapshot.commit()


def _list_claims(storage: Storage) -> list[StoreLock]:
    return [
        StoreLock(storage, key.rpartition("/")[2])
        for key in storage.list_keys(CLAIMS_PREFIX)
        if not key.endswith(".partial")
    ]


def _acquire_lock(lock: StoreLock, force: bool) -> None:
    for _ in range(MAX_LOCK_ATTEMPTS):
        lock.write_claim()
        other_claims = [claim for claim in _list_claims(lock.storage) if claim.token != lock.token]
        if force or not any(claim.get_live_holder() for claim in other_claims):
            for claim in other_claims:
                claim.delete_claim()
            return
        # Two runs that start together see each other's claim, so both withdraw and retry after a random delay.
        lock.delete_claim()
        time.sleep(random.uniform(*RETRY_DELAY_RANGE_SECONDS))
        raise_if_locked(lock.storage)
    raise StoreError(f"Other runs keep trying to lock {lock.storage}. Start only one.")


@contextmanager
def _send_heartbeats(lock: StoreLock) -> Generator[None]:
    stop_event = threading.Event()

    def send_until_stopped() -> None:
        while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            try:
                lock.write_heartbeat()
            except StoreError as error:
                logger.warning("Missed a heartbeat. %s", error)

    thread = threading.Thread(target=send_until_stopped, name="eadrm-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
