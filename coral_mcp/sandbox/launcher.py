"""The host's side of `coral_mcp.guest.launch`, which is the same for every back end.

Sandboxes see a staged copy of the package, with only the guest programs and the grader API in it.
"""

import compileall
import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path, PurePath
from py_compile import PycInvalidationMode

import anyio
from anyio.abc import ByteReceiveStream

from coral_mcp import locations, text
from coral_mcp.errors import SandboxError
from coral_mcp.guest.launch import READY
from coral_mcp.guest.launch.plan import LaunchPlan
from coral_mcp.sandbox import cache
from coral_mcp.sandbox.protocol import Backend, Environment, Resources, Sandbox, SandboxSpec

_START_SECONDS = 120
PROBE_RESOURCES = Resources(memory=1 << 30, disk=1 << 24, processes=64)


def guest_sources() -> dict[str, bytes]:
    """The content of each file of the staged copy, by its path."""
    package = locations.PACKAGE
    files = [package / "grader.py", *sorted((package / "guest").rglob("*.py"))]
    contents = {f"coral_mcp/{file.relative_to(package)}": file.read_bytes() for file in files}
    return {"coral_mcp/__init__.py": b"", **contents}  # The real one holds the host's API.


def stage_guests() -> Path:
    """Return the folder to put on a guest's `sys.path`."""
    files = guest_sources()
    staged = cache.folder("guests") / cache.digest(sys.implementation.cache_tag, files)
    if not staged.is_dir():
        with cache.writing():
            _write_copy(files, staged)
    return staged


def _write_copy(files: dict[str, bytes], staged: Path) -> None:
    draft = Path(tempfile.mkdtemp(dir=staged.parent))
    try:
        cache.write_files(draft, files.items())
        compileall.compile_dir(draft, ddir=staged, quiet=2, invalidation_mode=PycInvalidationMode.UNCHECKED_HASH)
        draft.rename(staged)
    except OSError:
        shutil.rmtree(draft)
        if not staged.is_dir():  # Otherwise another process got there first.
            raise


def command(python: str, staged: PurePath, spec: SandboxSpec, plan: LaunchPlan) -> list[str]:
    full_plan: LaunchPlan = {"guest": spec.guest, "listeners": spec.listeners, **plan}
    return [python, "-s", str(staged / "coral_mcp/guest/enter.py"), json.dumps(full_plan), "launch.start"]


def variables(scratch: str) -> dict[str, str]:
    return {"HOME": f"{scratch}/home", "TMPDIR": f"{scratch}/tmp", "LANG": "C.UTF-8"}


async def wait_until_ready(sandbox: Sandbox) -> None:
    """Wait until the guest is confined, so that a broken sandbox is never blamed on the code inside it."""
    errors = b""
    with anyio.move_on_after(_START_SECONDS):
        with contextlib.suppress(anyio.EndOfStream):
            if await sandbox.stdout.receive(1) == READY:
                return
        errors = await _drain(sandbox.stderr)
    raise SandboxError(f"The sandbox did not start: {output_tail(errors) or 'it gave no reason'}")


async def run_probe(backend: Backend, environment: Environment, guest: str) -> str:
    """Run one of `coral_mcp.guest.probes`, and return what it printed."""
    return await output(backend, SandboxSpec(environment, guest, PROBE_RESOURCES))


async def output(backend: Backend, spec: SandboxSpec) -> str:
    async with backend.start(spec) as sandbox:
        printed, errors = await _drain(sandbox.stdout), await _drain(sandbox.stderr)
        if code := await sandbox.wait():
            raise SandboxError(f"Python exited with code {code} in the sandbox: {output_tail(errors)}")
    return printed.decode(errors="replace").strip()


def output_tail(output: bytes) -> str:
    return text.printable(output[-3000:].decode(errors="replace").strip())


async def _drain(stream: ByteReceiveStream) -> bytes:
    return b"".join([chunk async for chunk in stream])
