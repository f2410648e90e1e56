import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

from staticgraph.runtime import plan_cache

# Importing onnxruntime would start threads that report its use, and that ThreadSanitizer faults.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Seeded, so that a run is repeatable. Examples compile C, so none has a deadline.
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def own_plans(request, monkeypatch):
    """Tests patch the planner, which a plan from the cache would bypass."""
    if request.node.get_closest_marker("keeps_plans"):
        run = uuid.uuid4().hex
        monkeypatch.setattr(plan_cache, "_release", lambda: run)
    else:
        monkeypatch.setattr(plan_cache.PlanCache, "_key", None)


@pytest.fixture(params=("numpy", "native"))
def backend(request):
    return request.param
