import os
from pathlib import Path

import pytest
from hypothesis import settings

# The suite runs a process on each core, so each keeps to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def outside_data():
    """The folder of reference data that the project may not redistribute."""
    if "UNSCATHED_TEST_DATA" not in os.environ:
        pytest.skip("UNSCATHED_TEST_DATA does not name the folder of outside data")
    return Path(os.environ["UNSCATHED_TEST_DATA"])
