"""Things that are built once and shared between processes."""

import fcntl
import hashlib
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import anyio.to_thread

from coral_mcp import locations
from coral_mcp.errors import SandboxError


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def folder(kind: str) -> Path:
    path = locations.cache() / kind
    with writing():
        path.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SandboxError(
            f"Cannot write to the cache: {error}. Free some space, or set CORAL_MCP_CACHE to a folder of yours."
        ) from error


@asynccontextmanager
async def locked(name: str) -> AsyncIterator[None]:
    """Keep out other tasks and processes. The kernel lets go of the lock if its holder is killed."""
    with writing():
        lock = os.open(folder("locks") / name, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        await anyio.to_thread.run_sync(_take, os.dup(lock), abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
        yield
    finally:
        os.close(lock)


def _take(duplicate: int) -> None:
    """The lock lasts while any duplicate is open, so a thread whose caller was cancelled frees it at once."""
    try:
        fcntl.flock(duplicate, fcntl.LOCK_EX)
    finally:
        os.close(duplicate)
