import os

import pytest
from hypothesis import HealthCheck, settings

from tests.site import Site

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in list(os.environ):
    if name.startswith("SALTGATE_") or name in ("CACHE_SALT_SECRET", "VLLM_API_KEY"):
        del os.environ[name]


@pytest.fixture
def own(tmp_path):
    """A site of this test's own, with nothing started."""
    with Site(tmp_path) as site:
        yield site
