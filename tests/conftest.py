import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests.support import BACKENDS

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param
