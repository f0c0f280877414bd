"""What the gateway sees of an agent's model requests, for its supervisor to act on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from coral_mcp.agents.faults import ModelReply


class Traffic:
    """Lives on the event loop. Of the requests that the gateway refuses, only those without a price show here."""

    def __init__(self) -> None:
        self.in_flight = 0
        self._listeners: list[Callable[[ModelReply], None]] = []

    @contextmanager
    def request(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    def report(self, reply: ModelReply) -> None:
        for listener in self._listeners:
            listener(reply)

    @contextmanager
    def listening(self, listener: Callable[[ModelReply], None]) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)
