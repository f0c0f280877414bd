"""Gives each agent its share of the server. One that calls too fast or too much at once waits for itself alone."""

from dataclasses import dataclass, field

import anyio
from mcp import types
from mcp.server.transport_security import DEFAULT_MAX_REQUEST_BODY_SIZE as MAX_BODY
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from coral_mcp import text
from coral_mcp.concurrency import in_thread
from coral_mcp.rates import Bucket
from coral_mcp.store.store import Store
from coral_mcp.task.spec import Limits

BURST_SECONDS = 10
QUEUE = 8
"""Calls that may wait, for each that may be served at once."""


@dataclass
class _Lane:
    rate: Bucket
    turns: anyio.Semaphore
    present: int = 0
    warned: set[str] = field(default_factory=set)


class Gate:
    """All the routes that it guards share an agent's limits. A call within them costs no thread and no query."""

    def __init__(self, store: Store, limits: Limits) -> None:
        self._store = store
        self._limits = limits
        self._lanes: dict[str, _Lane] = {}

    def guard(self, app: ASGIApp) -> ASGIApp:
        """For requests whose `scope["agent"]` is set."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            name = scope["agent"].name
            lane = self._lanes.get(name) or self._new_lane(name)
            if refusal := await self._refusal(name, lane, scope):
                await refusal(scope, receive, send)
                return
            lane.present += 1
            try:
                async with lane.turns:
                    await self._pace(name, lane)
                    await app(scope, receive, send)
            finally:
                lane.present -= 1

        return guarded

    def _new_lane(self, name: str) -> _Lane:
        rate = Bucket(self._limits.calls_per_second * BURST_SECONDS, BURST_SECONDS)
        self._lanes[name] = _Lane(rate, anyio.Semaphore(self._limits.calls_at_once, fast_acquire=True))
        return self._lanes[name]

    async def _pace(self, name: str, lane: _Lane) -> None:
        if wait := lane.rate.take(1):
            limit = f"{text.plural(self._limits.calls_per_second, 'call')} a second (limits.calls_per_second)"
            await self._warn(name, lane, f"makes more than {limit}, and is slowed.")
            await anyio.sleep(wait)

    async def _refusal(self, name: str, lane: _Lane, scope: Scope) -> JSONResponse | None:
        at_once = self._limits.calls_at_once
        if lane.present >= at_once * (1 + QUEUE):
            status, advice = 429, "Wait for their answers."
            limit = f"{text.plural(at_once, 'call')} at once and {at_once * QUEUE:,} waiting (limits.calls_at_once)"
        elif _length(scope) > MAX_BODY:  # One of no stated length is cut off at the same size further in.
            status, advice = 413, "Write large files to your workspace instead."
            limit = f"{text.size(MAX_BODY)} in one request"
        else:
            return None
        await self._warn(name, lane, f"was refused a call past the limit of {limit}.")
        await anyio.sleep(1 if status == 429 else 0)  # Or being refused would be the quickest way to flood.
        error = {"code": types.INVALID_REQUEST, "message": f"This call is past the limit of {limit}. {advice}"}
        return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status)

    async def _warn(self, name: str, lane: _Lane, news: str) -> None:
        if news not in lane.warned:
            lane.warned.add(news)
            await in_thread(self._store.rate_limits.warn, name, news)


def _length(scope: Scope) -> int:
    """The HTTP parser has checked that it is a number."""
    return next((int(value) for name, value in scope["headers"] if name == b"content-length"), 0)
