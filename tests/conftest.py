"""Fixtures and environment settings for all tests."""

import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.diagnose_command import diagnose  # noqa: F401 (a fixture)
from tests.support.provider import Provider
from tests.support.telemetry import instrument_in_memory

for name in [name for name in os.environ if name.startswith(("OTEL_", "OPENAI_", "ANTHROPIC_"))]:
    del os.environ[name]
# No SDK may send telemetry or query a cloud metadata service.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Run files with slow tests first, so that parallel workers finish at about the same time."""
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_paths)


@pytest.fixture
def telemetry():
    with instrument_in_memory() as in_memory_telemetry:
        yield in_memory_telemetry


@pytest.fixture(scope="session")
def _server():
    with Provider() as server:
        yield server


@pytest.fixture
def provider(_server):
    _server.reset()
    return _server
