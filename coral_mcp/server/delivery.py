"""Delivers notices over HTTP, and follows each connection to learn whether they arrived.

MCP has no acknowledgement, so a notice is unconfirmed until its connection shows what happened. Another request on
the connection proves that the reply was read. If the connection ends before the reply, is reset, or closes right after
it, the reply counts as lost and the notice goes back to the inbox. A connection that closes later was only idle.

Our own clients, the hook and the stdio bridge, need no guessing. They send the header `Coral-Connection`: with
`confirms`, a `HEAD /notices` follows every reply that was passed on; with `session`, the connection stays open for as
long as the client is there.
"""

import asyncio
import json
import sqlite3
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import anyio
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.log import log
from coral_mcp.run.session import AgentSession
from coral_mcp.store.notices import Notice, ReplyRoute, as_text

CONNECTION_HEADER = "Coral-Connection"
LOST_REPLY_SECONDS = 1.0
"""A close this soon after a reply suggests that it was lost. Clients keep an idle connection for 4 seconds or more."""
MAX_REPEATS = 3
"""How many replies in a row may count as lost on a guess, since a client may simply close every connection."""
_MAX_CANCELLATION_BYTES = 4096


@dataclass
class _ClientHistory:
    """What is known of one agent's client on one route."""

    closes_at_once: bool = False
    """It opens a connection for each request, so a close says nothing."""
    lost_in_a_row: int = 0
    cancellations: deque[tuple[object, float]] = field(default_factory=lambda: deque(maxlen=32))
    """Request ids, each with the time when it was cancelled."""


@dataclass
class _Connection:
    client: _ClientHistory = field(default_factory=_ClientHistory)
    kind: str = ""
    """The value of `CONNECTION_HEADER`."""
    requests: int = 0
    requested_at: float = 0
    replied_at: float | None = None
    keep_alive: bool = True
    unconfirmed: list[Notice] = field(default_factory=list)
    closed: bool = False
    on_close: Callable[[bool], None] = lambda reset: None


class TrackedProtocol(H11Protocol):
    """ASGI neither identifies a request's connection nor reports a close after the reply. This adds both."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._tracked = _Connection()
        self.app_state = self.app_state | {"connection": self._tracked}
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._tracked.closed = True
        self._tracked.on_close(exc is not None)
        super().connection_lost(exc)


class Connections:
    """All agents' connections. Use it only on the event loop, for requests that are authenticated."""

    def __init__(self) -> None:
        self._clients: defaultdict[tuple[str, str], _ClientHistory] = defaultdict(_ClientHistory)
        self._stdio_clients: Counter[str] = Counter()
        # A close is reported in a callback, which must not block, so database writes are queued.
        self._writes: deque[Callable[[], None]] = deque()
        self._flushing = anyio.Lock()
        self._write_queued = asyncio.Event()
        self._stopping = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the HTTP server inside this, so that the close of its last connections is recorded."""
        async with task_group() as tasks:
            tasks.start_soon(self._keep_flushing)
            try:
                yield
            finally:
                with anyio.CancelScope(shield=True):
                    await self._flush()
            tasks.cancel_scope.cancel()

    def stop(self) -> None:
        """From here on the server closes the connections, so a close says nothing about a client."""
        self._stopping = True

    def track(self, app: ASGIApp) -> ASGIApp:
        async def tracked(scope: Scope, receive: Receive, send: Send) -> None:
            connection = self._begin_request(scope)

            async def receiving() -> Message:
                message = await receive()
                _note_cancellation(connection.client, message.get("body", b""))
                return message

            async def sending(message: Message) -> None:
                if message.get("status", 200) != 200:
                    self._settle(scope["agent_session"], connection, arrived=False)
                await send(message)
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    connection.replied_at = time.monotonic()

            if self._writes:  # A notice that was just found to be lost belongs in this reply.
                await self._flush()
            is_confirmation = (scope["method"], scope["path"]) == ("HEAD", "/notices")
            await (Response() if is_confirmation else app)(scope, receiving, sending)

        return tracked

    async def serve_hook(self, scope: Scope, receive: Receive, send: Send) -> None:
        """`POST /notices`, from a CLI's post-tool hook, so that an agent gets notices while it works in its shell."""
        await PlainTextResponse(as_text(await self.take_notices(scope, "hook")))(scope, receive, send)

    async def take_notices(
        self, scope: Scope, route: ReplyRoute, reported_attempt: int | None = None, request_id: object = None
    ) -> list[Notice]:
        """Return the notices for the reply to this request, or none if the client has given up on it."""
        connection: _Connection = scope["state"]["connection"]
        session: AgentSession = scope["agent_session"]

        def abandoned() -> bool:
            return connection.closed or any(
                cancelled == request_id and at > connection.requested_at
                for cancelled, at in connection.client.cancellations
            )

        if abandoned():
            return []
        connection.unconfirmed = await session.take_notices(route, reported_attempt)
        if abandoned():
            self._settle(session, connection, arrived=False)
        return connection.unconfirmed

    def _begin_request(self, scope: Scope) -> _Connection:
        connection: _Connection = scope["state"]["connection"]
        session: AgentSession = scope["agent_session"]
        headers = Headers(scope=scope)
        if connection.requests:
            connection.client.closes_at_once = False
            self._settle(session, connection, arrived=True)
        elif not connection.closed:
            connection.kind = headers.get(CONNECTION_HEADER, "")
            connection.on_close = partial(self._closed, session, connection)
            self._stdio_clients[session.agent.name] += connection.kind == "session"
            session.count_connection(1)
        connection.client = self._clients[session.agent.name, scope["path"]]
        connection.keep_alive = scope["http_version"] != "1.0" and "close" not in headers.get("connection", "").lower()
        connection.requests += 1
        connection.requested_at, connection.replied_at = time.monotonic(), None
        return connection

    def _closed(self, session: AgentSession, connection: _Connection, reset: bool) -> None:
        name, client, replied_at = session.agent.name, connection.client, connection.replied_at
        session.count_connection(-1)
        if connection.kind == "session":
            self._stdio_clients[name] -= 1
            if not (self._stdio_clients[name] or self._stopping):
                self._queue(partial(session.mark_departed, time.time()))
        elif replied_at is None or connection.kind == "confirms":
            self._settle(session, connection, arrived=False)
        else:
            soon = time.monotonic() - replied_at < LOST_REPLY_SECONDS
            at_once = soon and connection.keep_alive and not self._stopping
            if at_once and connection.requests == 1 and not connection.unconfirmed:
                client.closes_at_once = True
            lost = reset or (at_once and not client.closes_at_once)
            self._settle(session, connection, arrived=not lost or client.lost_in_a_row >= MAX_REPEATS)

    def _settle(self, session: AgentSession, connection: _Connection, *, arrived: bool) -> None:
        sent, connection.unconfirmed = connection.unconfirmed, []
        if sent:
            connection.client.lost_in_a_row = 0 if arrived else connection.client.lost_in_a_row + 1
            self._queue(partial(session.inbox.confirm if arrived else session.inbox.put_back, sent))

    def _queue(self, write: Callable[[], None]) -> None:
        self._writes.append(write)
        self._write_queued.set()

    async def _keep_flushing(self) -> None:
        while True:
            await self._write_queued.wait()
            self._write_queued.clear()
            await self._flush()

    async def _flush(self) -> None:
        """On a full disk the writes stay queued, and the next request tries again."""
        async with self._flushing:
            try:
                while self._writes:
                    await in_thread(self._writes[0])
                    self._writes.popleft()
            except sqlite3.OperationalError as error:
                log.warning("Cannot record whether a reply arrived: %s", error)


def _note_cancellation(client: _ClientHistory, body: bytes) -> None:
    """Older clients cancel with a separate request, which a stateless server ignores, and drop the late reply."""
    if len(body) <= _MAX_CANCELLATION_BYTES and b"cancelled" in body:
        with suppress(ValueError, RecursionError):
            match json.loads(body):
                case {"method": "notifications/cancelled", "params": {"requestId": int(request) | str(request)}}:
                    client.cancellations.append((request, time.monotonic()))
