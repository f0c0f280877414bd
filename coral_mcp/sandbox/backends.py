"""Opens a back end by name, having seen it work."""

import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

import anyio.to_thread

from coral_mcp import text
from coral_mcp.errors import SandboxError
from coral_mcp.sandbox import launcher
from coral_mcp.sandbox.bubblewrap import BubblewrapBackend
from coral_mcp.sandbox.process import ProcessBackend
from coral_mcp.sandbox.protocol import Backend, Recipe

BACKENDS = ("docker", "bubblewrap", "process")
"""Strongest first, which is the order in which `auto` tries them."""


async def open_backend(name: str, owner: str, hidden: Sequence[Path]) -> Backend:
    """Open `auto` or one of `BACKENDS`, and remove what an earlier server of this `owner` left behind."""
    if name == "auto":
        return await _first_that_works(owner, hidden)
    if name not in BACKENDS:
        raise SandboxError(
            f"There is no sandbox '{text.one_line(name)}'. {text.did_you_mean(name, ('auto', *BACKENDS))}"
        )
    try:
        return await _open(name, owner, hidden)
    except SandboxError as error:
        raise SandboxError(f"The {name} sandbox does not work here. {error}") from error


async def probe(name: str) -> str | None:
    """Why a back end does not work on this machine, or None if it does."""
    try:
        backend = await open_backend(name, f"probe-{secrets.token_hex(8)}", ())
    except SandboxError as error:
        return str(error)
    await backend.close()
    return None


async def _first_that_works(owner: str, hidden: Sequence[Path]) -> Backend:
    reasons = []
    for name in BACKENDS:
        try:
            return await open_backend(name, owner, hidden)
        except SandboxError as error:
            reasons.append(str(error))
    raise SandboxError("\n".join(reasons))


async def _open(name: str, owner: str, hidden: Sequence[Path]) -> Backend:
    if name == "docker":
        return await anyio.to_thread.run_sync(_docker, owner, hidden)
    if name == "process":
        return await _tried(await anyio.to_thread.run_sync(ProcessBackend, owner, hidden))
    backend = await anyio.to_thread.run_sync(BubblewrapBackend, hidden)
    return await _tried(backend, backend.advice)


def _docker(owner: str, hidden: Sequence[Path]) -> Backend:
    from coral_mcp.sandbox.docker.backend import DockerBackend

    return DockerBackend(owner, hidden)


async def _tried(backend: Backend, advice: Callable[[], str] = str) -> Backend:
    environment = await backend.prepare(Recipe(), lambda _: None)
    try:
        await launcher.run_probe(backend, environment, "probes:nothing")
    except SandboxError as error:
        raise SandboxError(f"{error}\n{await anyio.to_thread.run_sync(advice)}".strip()) from error
    return backend
