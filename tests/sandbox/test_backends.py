import os
import shutil
import sys

import anyio
import pytest

from coral_mcp.errors import SandboxError
from coral_mcp.sandbox.backends import open_backend, probe
from tests.support.backends import require
from tests.support.sandboxes import RESOURCES, opened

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


OLD_BWRAP = """#!/bin/sh
case "$*" in
    --version) echo bubblewrap 0.6.1 ;;
    *--size*|*--disable-userns*) exit 1 ;;
    *) exec {real} "$@" ;;
esac
"""


async def test_an_old_bwrap_works_and_limits_each_file(tmp_path, monkeypatch):
    def fill():
        with open("large", "wb", buffering=0) as file:
            return file.write(bytes(100 << 20))

    require("bubblewrap")
    (tmp_path / "bwrap").write_text(OLD_BWRAP.format(real=shutil.which("bwrap")))
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    async with opened("bubblewrap") as stage:
        assert "too old to limit scratch space" in stage.backend.gaps[0].text
        assert await stage.call(fill) == RESOURCES.disk


async def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(SandboxError, match="Did you mean 'docker'"):
        await open_backend("dokcer", "select-test", ())


async def test_the_docker_package_is_imported_only_when_needed():
    script = "import sys, coral_mcp.sandbox.backends; print('docker' in sys.modules)"
    assert (await anyio.run_process([sys.executable, "-c", script])).stdout == b"False\n"
