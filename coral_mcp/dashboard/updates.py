"""Server-sent events that tell open pages when to refresh, and deliver their final contents when the server stops.

An event is `changed STATE`, `alive`, `declined` or `final JSON`, whose JSON maps addresses to HTML. A page's address is
its name and query, such as `attempt?id=a7`.
"""

import asyncio
import json
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from urllib.parse import parse_qsl

import anyio

from coral_mcp.analysis.views import Views
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError
from coral_mcp.log import log
from coral_mcp.store.database import Subscription

TOPICS = ("run", "agents", "attempts", "knowledge", "heartbeats", "events", "spend", "pool", "meetings")
MENU = ("overview", "agents", "attempts", "knowledge", "lineage", "pareto", "analysis")
COALESCE_SECONDS = 0.3
KEEP_ALIVE_SECONDS = 10
CONNECT_SECONDS = 1.5
"""At shutdown, how long after its last request to wait for a browser that has not opened its stream yet."""
FINAL_SECONDS = 4
"""The time allowed for rendering the final pages."""
MAX_RECENT_PAGES = 20
MAX_HIDDEN_STREAMS = 2
"""The most streams for one browser's hidden tabs. A browser opens only six connections to a server."""


class EventStreams:
    def __init__(self, views: Views, render: Callable[[str], Awaitable[str]]) -> None:
        self._views = views
        self._render = render
        self._streams: dict[Subscription, str] = {}
        self._hidden_counts: Counter[str | None] = Counter()
        self._recent: list[str] = []
        self._last_request = -math.inf
        self._final: str | None = None

    def note_request(self) -> None:
        self._last_request = time.monotonic()

    async def events(self, address: str, hidden_browser: str | None) -> AsyncIterator[str]:
        """One page's event stream.

        A hidden tab sends its browser's id. If its stream is declined, it gets the final pages from another tab.
        """
        self._recent = [*dict.fromkeys([address, *self._recent])][:MAX_RECENT_PAGES]
        if hidden_browser and self._hidden_counts[hidden_browser] >= MAX_HIDDEN_STREAMS and not self._final:
            yield "data: declined\n\n"
            return
        with self._views.watch(*_topics(address)) as watch:
            self._streams[watch] = address
            self._hidden_counts[hidden_browser] += 1
            try:
                changed = True
                while not self._final:
                    event = f"changed {await in_thread(self._views.state)}" if changed else "alive"
                    yield f"data: {event}\n\n"
                    with anyio.move_on_after(KEEP_ALIVE_SECONDS) as wait:
                        await watch.changed()
                    if (changed := not wait.cancelled_caught) and not self._final:
                        await asyncio.sleep(COALESCE_SECONDS)
                yield self._final
            finally:
                del self._streams[watch]
                self._hidden_counts[hidden_browser] -= 1

    async def finish(self) -> None:
        """Send the final pages and end each stream. Pushing them means that shutdown never waits for a browser."""
        if not self._streams:
            await asyncio.sleep(max(self._last_request + CONNECT_SECONDS - time.monotonic(), 0))
        pages: dict[str, str | None] = {}
        with anyio.move_on_after(FINAL_SECONDS):
            menu = await in_thread(lambda: [*MENU, *self._views.results.menu]) if self._streams else []
            while self._streams and (missing := [each for each in self._final_addresses(menu) if each not in pages]):
                pages[missing[0]] = await self._final_page(missing[0])
        self._final = f"data: final {json.dumps(pages)}\n\n"
        for watch in self._streams:
            watch.wake()

    def _final_addresses(self, menu: list[str]) -> list[str]:
        """The most important first, since a large run may not have time to render all."""
        return [*self._streams.values(), MENU[0], *self._recent, *menu]

    async def _final_page(self, address: str) -> str | None:
        try:
            return await self._render(address)
        except CoralError:  # This run has no such page.
            return None
        except Exception:  # noqa: BLE001  A fault in a page must not fail the stop.
            log.exception("The dashboard failed on %r", address)
            return None


def _topics(address: str) -> tuple[str, ...]:
    name, _, query = address.partition("?")
    agent = dict(parse_qsl(query)).get("name") if name == "agent" else None
    return (*TOPICS, f"transcript:{agent}", f"notices:{agent}") if agent else TOPICS
