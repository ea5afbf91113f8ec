import pytest
from distributed import LocalCluster

from tests.store.conftest import screen, store
from tests.store.support import create_simulated_store, fit_inline

__all__ = ["screen", "store"]


@pytest.fixture
def long_fit_arguments(store, prior):
    """Arguments of a fit that takes many seconds, and finishes a block every few milliseconds."""
    create_simulated_store(store, 1000)
    return ["fit", store, "--block-size", 1, "--prior", prior]


@pytest.fixture(scope="session")
def prior(tmp_path_factory):
    """A fitted store. With it as the prior, a fit skips the sampling stage."""
    store = tmp_path_factory.mktemp("prior") / "screen.zarr"
    create_simulated_store(store)
    fit_inline(store, block_size=None)
    return store


@pytest.fixture
def start_scheduler():
    """A function that starts a scheduler without workers, on loopback."""
    clusters = []

    def start_cluster(**options):
        clusters.append(LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", **options))
        return clusters[-1]

    yield start_cluster
    for cluster in clusters:
        cluster.close()
