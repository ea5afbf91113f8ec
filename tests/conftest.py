from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

# Most properties draw a seed, which shrinking cannot simplify.
settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],  # machine load must not fail a test
    max_examples=40,
    database=None,
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of the public screens. Tests that use it are skipped if it is absent."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public screens are not in ../shared/data")
    return directory
