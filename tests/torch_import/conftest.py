import importlib.util

import pytest

# ./dev torch installs it.
collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_[!w]*.py"]


@pytest.fixture(params=("function", "short"))
def form(request):
    """The two forms of ``compile_torch``."""
    return request.param
