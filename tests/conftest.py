import os

import pytest
from hypothesis import settings

from tests.support import isolation

isolation.isolate()

pytest_plugins = ["tests.support.backends"]

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CORAL_MCP_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure under CORAL_MCP_NO_SKIPS: {report.longrepr}"
    return report
