import importlib.util
import os

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """For xdist's workers, whose idle BLAS threads would spin on each other's cores."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """SPAMS has no wheel for some machines."""
    try:
        return (yield)
    except ImportError as error:
        if "SPAMS" in str(error) and not importlib.util.find_spec("spams"):
            pytest.skip("SPAMS is not installed")
        raise


@pytest.fixture
def rng():
    return np.random.default_rng(0)
