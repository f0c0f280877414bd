"""Slows an agent that prints without end: its pipe fills, and it waits."""

import anyio

from coral_mcp import text
from coral_mcp.concurrency import in_thread
from coral_mcp.rates import Bucket
from coral_mcp.store.store import Store


class OutputPace:
    def __init__(self, store: Store, name: str, per_minute: int) -> None:
        self._store = store
        self._name = name
        self._bucket = Bucket(per_minute, 60)
        self._news = f"prints more than {text.size(per_minute)} a minute (agent_limits.output), and is slowed."

    async def __call__(self, size: int) -> None:
        if wait := self._bucket.take(size):
            if news := self._news:
                self._news = ""
                await in_thread(self._store.rate_limits.warn, self._name, news)
            await anyio.sleep(wait)
