"""A pytest plugin for tests that need a sandbox."""

import functools
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from coral_mcp.sandbox import BACKENDS
from coral_mcp.sandbox.backends import probe


@functools.cache
def _why_not(name):
    # In a thread, since the caller may be inside an event loop already.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(anyio.run, probe, name).result()


def require(name):
    """Skip the test unless this back end works here."""
    if reason := _why_not(name):
        pytest.skip(reason)


@pytest.fixture(params=list(BACKENDS))
def backend_name(request):
    require(request.param)
    return request.param
