import os
import sys

import anyio
import pytest

from coral_mcp.errors import SandboxError
from coral_mcp.sandbox.backends import open_backend, probe

pytestmark = pytest.mark.anyio


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """No engine answers, and bwrap is there but fails."""
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no permission to make a namespace' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("DOCKER_HOST", "unix:///nonexistent/docker.sock")


async def test_auto_passes_over_back_ends_that_do_not_work(bare_machine):
    backend = await open_backend("auto", "select-test", ())
    await backend.close()
    assert backend.name == "process"


async def test_a_probe_gives_the_cause_and_the_fix(bare_machine):
    assert "No engine answers. Start Docker" in await probe("docker")
    assert "no permission to make a namespace\nbwrap needs" in await probe("bubblewrap")
    assert await probe("process") is None


async def test_a_bwrap_that_is_too_old_is_named_as_the_cause(bare_machine, tmp_path):
    (tmp_path / "bwrap").write_text('#!/bin/sh\n[ "$1" = --version ] && echo bubblewrap 0.6.1\n')
    assert "This is bubblewrap 0.6.1, and 0.8 or later is needed" in await probe("bubblewrap")


async def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(SandboxError, match="Did you mean 'docker'"):
        await open_backend("dokcer", "select-test", ())


async def test_the_docker_package_is_imported_only_when_needed():
    script = "import sys, coral_mcp.sandbox.backends; print('docker' in sys.modules)"
    assert (await anyio.run_process([sys.executable, "-c", script])).stdout == b"False\n"
