"""Opens a back end by name."""

import pkgutil
import secrets
from collections.abc import Sequence
from pathlib import Path

import anyio.to_thread

from coral_mcp import text
from coral_mcp.errors import SandboxError
from coral_mcp.sandbox import BACKENDS
from coral_mcp.sandbox.protocol import Backend


async def open_backend(name: str, owner: str, hidden: Sequence[Path]) -> Backend:
    """Open `auto` or one of `BACKENDS`. No sandbox sees the `hidden` paths, unless its spec names them.

    `owner` identifies the run. Whatever an earlier server with the same owner left behind is removed.
    """
    if name == "auto":
        return await _first_that_works(owner, hidden)
    if name not in BACKENDS:
        suggestion = text.did_you_mean(name, ("auto", *BACKENDS))
        raise SandboxError(f"There is no sandbox '{text.one_line(name)}'. {suggestion}")
    backend_class = await anyio.to_thread.run_sync(pkgutil.resolve_name, BACKENDS[name])
    try:
        backend: Backend = await backend_class.open(owner, hidden)
    except SandboxError as error:
        raise SandboxError(f"The {name} sandbox does not work here. {error}") from error
    return backend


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
