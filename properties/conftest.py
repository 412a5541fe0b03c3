import pytest
from hypothesis import HealthCheck, Phase, settings

from .ranks import MEGATRON, RANKS

shared = settings(
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("quick", shared, derandomize=True, max_examples=25)
settings.register_profile("thorough", shared, derandomize=False, max_examples=500)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """`@given` reads the global profile as its file is imported, and other folders have theirs."""
    before = settings.get_current_profile_name()
    settings.load_profile(collector.config.getoption("--hypothesis-profile") or "quick")
    try:
        return (yield)
    finally:
        settings.load_profile(before)


@pytest.fixture(scope="package", autouse=True)
def stop_ranks():
    yield
    RANKS.stop()
    MEGATRON.stop()
