import os

import pytest
from hypothesis import HealthCheck, settings

# Importing onnxruntime would start threads that report its use, and that ThreadSanitizer faults.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Seeded, so that a run is repeatable. Examples compile C, so none has a deadline.
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(params=("numpy", "native"))
def backend(request):
    return request.param
