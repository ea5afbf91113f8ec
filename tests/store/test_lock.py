"""The lock that allows one writer at a time on a store."""

import functools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from eadrm_dist.errors import StoreError
from eadrm_dist.store import create_store, get_fit_status, lock
from eadrm_dist.store.storage import Storage
from tests.store.support import fit_inline, hash_files

HOLD_LOCK_SCRIPT = """
import sys
from eadrm_dist.store.lock import lock_store
from eadrm_dist.store.storage import Storage
with lock_store(Storage.from_location(sys.argv[1])):
    print("held", flush=True)
    input()
"""


def test_a_second_run_is_refused_until_the_first_is_killed(store, screen):
    with subprocess.Popen(
        [sys.executable, "-c", HOLD_LOCK_SCRIPT, store], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        assert first.stdout.readline() == b"held\n"
        assert get_fit_status(store).lock_holder.pid == first.pid
        for write_to_store in (lambda: fit_inline(store), lambda: create_store(screen, store, overwrite=True)):
            with pytest.raises(StoreError, match=f"being fitted by process {first.pid}"):
                write_to_store()
        first.kill()
    fit_inline(store)
    assert get_fit_status(store).is_complete
    assert not [name for name in hash_files(store) if "lock" in name]


@pytest.mark.parametrize(("heartbeat_age", "force"), [(5, True), (lock.HEARTBEAT_TIMEOUT_SECONDS + 5, False)])
def test_another_hosts_lock_expires_or_is_overridden(store, screen, heartbeat_age, force):
    with lock.lock_store(Storage.from_location(store)) as remote_lock:
        claim = store / lock.CLAIMS_PREFIX / remote_lock.token
        claim.write_text(json.dumps(json.loads(claim.read_text()) | {"host": "node7"}))
        with pytest.raises(StoreError, match=r"on node7.*--force-unlock"):
            fit_inline(store)
        (store / lock.HEARTBEATS_PREFIX / remote_lock.token).write_text(str(time.time() - heartbeat_age))
        fit_inline(store, force_unlock=force)
        with pytest.raises(StoreError, match="took the store over"):
            remote_lock.verify_ownership()


def test_a_displaced_run_fails_its_check_although_nfs_caches_attributes(store, screen, monkeypatch):
    with lock.lock_store(Storage.from_location(store)) as displaced_lock, monkeypatch.context() as patch:
        claim = store / lock.CLAIMS_PREFIX / displaced_lock.token
        patch.setattr(os, "stat", functools.cache(os.stat))  # an NFS client revalidates a file only on `open`
        assert claim.is_file()
        displaced_lock.verify_ownership()
        claim.unlink()
        assert claim.is_file()
        with pytest.raises(StoreError, match="took the store over"):
            displaced_lock.verify_ownership()


def test_the_heartbeat_is_renewed(store, screen, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_INTERVAL_SECONDS", 0.01)
    with lock.lock_store(Storage.from_location(store)) as store_lock:
        heartbeat = store / lock.HEARTBEATS_PREFIX / store_lock.token
        first = heartbeat.read_text()
        assert any(time.sleep(0.05) or heartbeat.read_text() != first for _ in range(600))


def test_runs_that_start_together_never_both_hold_it(store, screen):
    fit_inline(store)
    holders = []
    holder_counts = []

    def contend_for_lock(_):
        with suppress(StoreError), lock.lock_store(Storage.from_location(store)) as store_lock:
            holders.append(store_lock)
            time.sleep(0.2)
            holder_counts.append(len(holders))
            holders.remove(store_lock)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(contend_for_lock, range(8)))
    assert set(holder_counts) == {1}
