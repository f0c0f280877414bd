"""What only the `process` back end has to get right."""

import anyio
import pytest

from coral_mcp.guest.launch import landlock
from tests.support.sandboxes import opened

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("version", "missing"),
    [(0, {"files", "network", "processes"}), (2, {"files", "network", "processes"}), (4, {"processes"}), (6, set())],
)
async def test_on_an_older_kernel_it_runs_and_names_its_gaps(monkeypatch, tmp_path, version, missing):
    def reach(file):
        import os
        import socket

        results = []
        for attempt in (lambda: open(file).close(), lambda: socket.socket(socket.AF_UNIX)):
            try:
                attempt()
                results.append(True)
            except OSError:
                results.append(False)
        return [*results, os.listdir()]

    if landlock.version() < version:
        pytest.skip(f"This kernel lacks version {version} of Landlock")
    monkeypatch.setattr(landlock, "version", lambda: version)
    (tmp_path / "file").touch()
    async with opened("process") as stage:
        assert {gap.promise for gap in stage.backend.gaps} == {"limits", *missing}
        assert await stage.call(reach, tmp_path / "file") == [not version, not version, []]


async def test_a_guests_sockets_are_tied_to_loopback_for_good():
    def device():
        import contextlib
        import socket

        made = socket.socket()
        with contextlib.suppress(PermissionError):
            made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"")
        return made.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).decode()

    async with opened("process") as stage:
        stage.needs("network")
        assert await stage.call(device, listeners=1) == "lo\0"


async def test_a_guest_can_neither_signal_nor_limit_another_process():
    def meddle(pid):
        import contextlib
        import os
        import resource

        with contextlib.suppress(PermissionError):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, 0))
            return "limited"
        with contextlib.suppress(PermissionError):
            os.kill(pid, 0)
            return "signalled"
        return "refused"

    async with opened("process") as stage, await anyio.open_process(["cat"]) as bystander:
        stage.needs("processes")
        assert await stage.call(meddle, bystander.pid) == "refused"
