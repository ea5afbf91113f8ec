"""`Storage`: kinds of locations, the behaviour of macOS and Windows, and the private Zarr API that it uses."""

import asyncio
import shutil
from pathlib import Path

import pytest
from zarr.core.sync import sync
from zarr.storage import MemoryStore, ZipStore

from eadrm_dist.errors import StoreError
from eadrm_dist.store import storage
from eadrm_dist.store.storage import Storage


@pytest.mark.parametrize("method", ["replace", "unlink"])
def test_a_file_that_another_process_has_open_is_waited_for(tmp_path, monkeypatch, method):
    store_storage = Storage.from_location(tmp_path)
    original_method = getattr(Path, method)
    pending_errors = []

    def fail_as_on_windows(path, *arguments, **options):
        if pending_errors:
            raise pending_errors.pop()
        return original_method(path, *arguments, **options)

    def modify_record():
        store_storage.write_json("record", 2) if method == "replace" else store_storage.delete_keys(["record"])

    store_storage.write_json("record", 1)
    monkeypatch.setattr(storage, "SHARING_VIOLATION_RETRY_COUNT", 2)
    monkeypatch.setattr(storage, "SHARING_VIOLATION_DELAY_SECONDS", 0)
    monkeypatch.setattr(Path, method, fail_as_on_windows)
    pending_errors += [PermissionError(13, "Access is denied")] * 5
    with pytest.raises(StoreError, match="Access is denied"):
        modify_record()
    modify_record()
    assert store_storage.read_json("record") == (2 if method == "replace" else None)


def test_finder_and_explorer_metadata_files_are_not_listed(tmp_path):
    for name in (".DS_Store", "._0.json", "Thumbs.db", "desktop.ini", "0.json", ".zattrs"):
        (tmp_path / name).touch()
    assert sorted(Storage.from_location(tmp_path).list_keys()) == [".zattrs", "0.json"]


def test_a_file_url_with_a_drive_letter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # here "C:" is a directory's name, and on Windows the start of an absolute path
    assert Storage.from_location("file:///C:/screens/a.zarr").local_directory == Path("C:/screens/a.zarr").resolve()
    assert Storage.from_location(tmp_path.as_uri()).local_directory == tmp_path


def test_zarr_core_sync_runs_a_request_even_inside_a_notebooks_event_loop():
    async def run_cell():
        return sync(asyncio.sleep(0, "answer"))

    assert asyncio.run(run_cell()) == "answer"


def test_a_zip_file_is_read_by_its_path_or_as_a_closed_store(tmp_path):
    Storage.from_location(tmp_path / "a").write_json("record", 1)
    archive = shutil.make_archive(tmp_path / "a", "zip", tmp_path / "a")
    for location in (archive, ZipStore(archive, mode="r")):
        assert Storage.from_location(location).has_any_key("record")
        assert Storage.from_location(location).store.read_only
    Path(archive).write_bytes(b"truncated")
    with pytest.raises(StoreError, match="not a zip file"):
        Storage.from_location(archive)


def test_icechunk_is_refused(tmp_path):
    (tmp_path / "snapshots").mkdir()
    for location in (tmp_path, type("IcechunkStore", (MemoryStore,), {"__module__": "icechunk.store"})()):
        with pytest.raises(StoreError, match="Icechunk"):
            Storage.from_location(location)
