import importlib
import os

import pytest

from tests.gpu.shim import emulated


@pytest.fixture(scope="module")
def cupy():
    """The emulated GPU, or the real one under ``python -m tests.gpu``."""
    if os.environ.get("STATICGRAPH_TEST_DEVICE") == "gpu":
        yield importlib.import_module("cupy")
    else:
        with emulated() as module:
            yield module


@pytest.fixture
def backend(cupy):
    return "cupy"
