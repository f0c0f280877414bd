"""Ends a server that clients started over standard streams, once the last of them has left."""

import fcntl
import threading
from typing import IO

import anyio

from coral_mcp.concurrency import in_thread
from coral_mcp.run import budget
from coral_mcp.store.settings import StopReason
from coral_mcp.store.store import Store

LINGER_SECONDS = 5
"""A client that is only restarting finds the server still there."""


async def finish_when_all_leave(store: Store) -> None:
    """Then it keeps the lock, so a client that comes while the server ends waits, and starts a new one."""
    with store.folder.clients_lock.open("a") as lock:
        while True:
            await _until_free(store)
            await anyio.sleep(LINGER_SECONDS)
            await store.changes.until(lambda: not store.attempts.pending(), "attempts")
            if await in_thread(lambda: store.settings.invited):
                return  # Someone may be connected over HTTP, and only the operator knows.
            if _take(lock):
                await in_thread(budget.finish, store, StopReason.NO_CLIENTS)
                await anyio.sleep_forever()


async def _until_free(store: Store) -> None:
    free = threading.Event()

    def wait() -> None:
        with store.folder.clients_lock.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
        free.set()
        store.changes.announce(["clients"])

    # A daemon thread, since a wait for a lock cannot be cancelled and must not keep the process alive.
    threading.Thread(target=wait, daemon=True).start()
    await store.changes.until(free.is_set, "clients")


def _take(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
