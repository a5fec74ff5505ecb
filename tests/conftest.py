import gc
import os

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
# Each core has a worker. Threads also change the rounding, and tests compare models bit for bit.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEDX_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def unfreeze_gc():
    """Undo an in-process command's `gc.freeze`, which hides referrers that Hypothesis looks for."""
    yield
    gc.unfreeze()


@pytest.fixture
def real_data():
    if not os.environ.get("FEDX_TEST_DATA"):
        pytest.skip("needs real imagery: set FEDX_TEST_DATA to a folder with EuroSAT_RGB.zip")
    return Path(os.environ["FEDX_TEST_DATA"]).absolute()
