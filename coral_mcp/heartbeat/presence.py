"""Which agents are in the middle of an MCP call. A heartbeat can ride on such a call, so it needs no interrupt."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from coral_mcp.store.changes import Changes


class Presence:
    """Lives on the event loop. Announces the topic `calls:NAME` when a call starts or ends."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._calls: Counter[str] = Counter()
        self._awaited: Counter[int] = Counter()
        self._last_call: dict[str, float] = {}

    @contextmanager
    def calling(self, agent: str) -> Iterator[None]:
        self._calls[agent] += 1
        self.touch(agent)
        try:
            yield
        finally:
            self._calls[agent] -= 1
            self.touch(agent)

    def touch(self, agent: str) -> None:
        """Note any request with this agent's token, a mere handshake included."""
        self._last_call[agent] = time.time()
        self._changes.announce([f"calls:{agent}"])

    @contextmanager
    def awaiting(self, attempt: int) -> Iterator[None]:
        """Its author is waiting for this grade, so the heartbeats that it makes due are kept for that call."""
        self._awaited[attempt] += 1
        try:
            yield
        finally:
            self._awaited -= Counter([attempt])

    def in_call(self, agent: str) -> bool:
        return self._calls[agent] > 0

    def last_call(self, agent: str) -> float | None:
        """When this server last heard from the agent."""
        return self._last_call.get(agent)

    def awaited(self) -> frozenset[int]:
        return frozenset(self._awaited)
