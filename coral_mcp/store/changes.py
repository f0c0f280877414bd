"""The run's SQLite file: connections, transactions, migrations, and notification of commits."""

import asyncio
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from anyio import to_thread

Found = TypeVar("Found")


class Watch:
    """Remembers a change until it is waited for, so none is missed between a check and a wait."""

    def __init__(self, topics: Collection[str]) -> None:
        self.topics = frozenset(topics)
        self._loop = asyncio.get_running_loop()
        self._event = asyncio.Event()

    async def changed(self) -> None:
        await self._event.wait()
        self._event.clear()

    def wake(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._event.set)


class Changes:
    """Wakes coroutines when a transaction on their topic commits, so that nothing has to poll.

    Topics are `run`, `agents`, `attempts`, `knowledge`, `heartbeats`, `events` and `spend`. Each agent also
    has `notices:NAME` and `transcript:NAME`, and each attempt `grade:NUMBER`.
    """

    def __init__(self) -> None:
        self._subscriptions: set[Watch] = set()
        self._lock = threading.Lock()

    @contextmanager
    def watch(self, *topics: str) -> Iterator[Watch]:
        watch = Watch(topics)
        with self._lock:
            self._subscriptions.add(watch)
        try:
            yield watch
        finally:
            with self._lock:
                self._subscriptions.discard(watch)

    async def until(self, check: Callable[[], Found | None], *topics: str) -> Found:
        """Call `check` in a thread, now and after each change, until it returns something true."""
        with self.watch(*topics) as watch:
            while not (found := await to_thread.run_sync(check)):
                await watch.changed()
            return found

    def announce(self, topics: Collection[str] | None = None) -> None:
        """With no topics, wake everyone: another process has written to the database."""
        with self._lock:
            for watch in self._subscriptions:
                if topics is None or not watch.topics.isdisjoint(topics):
                    watch.wake()
