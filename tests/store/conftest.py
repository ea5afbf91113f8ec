import pytest

from tests.store.support import create_simulated_store


@pytest.fixture
def store(tmp_path):
    return tmp_path / "screen.zarr"


@pytest.fixture
def screen(store):
    """The screen that `store` then holds."""
    return create_simulated_store(store)
