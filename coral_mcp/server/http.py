"""Serves a run over streamable HTTP, with its dashboard on the same port.

An agent's request passes `Authentication`, `Connections.track` and `Throttle`, and then reaches `RunHandlers`.
"""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from typing import Any

import anyio
import uvicorn
from mcp.server.streamable_http_manager import StreamableHTTPASGIApp, StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.dashboard.app import PATH, Dashboard
from coral_mcp.errors import CoralError
from coral_mcp.run.address import LOOPBACK
from coral_mcp.run.run import Run
from coral_mcp.server.delivery import Connections, TrackedProtocol
from coral_mcp.server.middleware import Authentication, Throttle
from coral_mcp.server.protocol import RunHandlers, mcp_server
from coral_mcp.server.tools import tools_of

LAST_REPLIES_SECONDS = 1


class _UvicornConfig(uvicorn.Config):
    def configure_logging(self) -> None:
        """Leave the process's loggers alone: they belong to the program that started the run."""


class _QuietProtocol(TrackedProtocol):
    """Logs neither requests nor malformed ones, with which any client could flood the log."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.logger, self.access_log = logging.Logger("uvicorn", logging.CRITICAL), False


class _Uvicorn(uvicorn.Server):
    """Installs no signal handlers, and waits for an event to stop instead of polling ten times a second."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.listening, self.closing = asyncio.Event(), asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        self.listening.set()
        await self.closing.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """With uvicorn's own time limit, each unfinished request would be an error in the process's log."""
        with anyio.move_on_after(LAST_REPLIES_SECONDS):
            await super().shutdown(sockets)
        for request in self.server_state.tasks:
            request.cancel()


@asynccontextmanager
async def serve_http(run: Run, listener: socket.socket) -> AsyncIterator[None]:
    tools = await in_thread(tools_of, run)
    connections = Connections()
    # Stateless, so that a client from before a restart has no session to lose.
    transport = StreamableHTTPSessionManager(
        mcp_server(RunHandlers(tools, connections), tools),
        stateless=True,
        json_response=True,
        json_cancel_on_disconnect=True,
        security_settings=_security(listener.getsockname()[0]),
    )
    throttle = Throttle(await in_thread(lambda: run.limits))

    def for_agents(app: ASGIApp) -> ASGIApp:
        return Authentication(connections.track(throttle.limit(app)), run)

    routes = [
        Route("/mcp", for_agents(StreamableHTTPASGIApp(transport))),
        Route("/notices", for_agents(connections.serve_hook), methods=["POST", "HEAD"]),
    ]
    async with connections.running(), _serving(run, listener, routes, transport.run()):
        try:
            yield
        finally:
            connections.stop()


async def serve_dashboard(run: Run, port: int, announce: Callable[[str], None]) -> None:
    """For a stopped run, until cancelled. It does not hold the run, and follows it if it is resumed."""
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise CoralError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from None
    with listener:
        async with _serving(run, listener, [], nullcontext()):
            announce(f"http://{LOOPBACK}:{listener.getsockname()[1]}")
            await run.views.poll_for_changes()


@asynccontextmanager
async def _serving(
    run: Run, listener: socket.socket, routes: Sequence[Route], lifespan: AbstractAsyncContextManager[None]
) -> AsyncIterator[None]:
    dashboard = Dashboard(run, await in_thread(lambda: run.operator_token), listener.getsockname()[0])
    config = _UvicornConfig(
        Starlette(routes=[*routes, Route("/", dashboard.welcome), Mount(PATH, dashboard)]),
        lifespan="off",
        http=_QuietProtocol,
        ws="none",
        timeout_keep_alive=3600,
    )
    server = _Uvicorn(config)

    async def serve() -> None:
        with anyio.CancelScope(shield=True):
            async with lifespan:
                await server.serve([listener])

    async with task_group() as tasks:
        tasks.start_soon(serve)
        try:
            await server.listening.wait()
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await dashboard.close()
            server.closing.set()


def _security(bound: str) -> TransportSecuritySettings:
    """Refuse requests from web pages. On a public address any Host is accepted, and only the token protects it."""
    names = ["127.0.0.1", "localhost", "[::1]", f"[{bound}]" if ":" in bound else bound]
    return TransportSecuritySettings(
        validate_host=ipaddress.ip_address(bound).is_loopback,
        allowed_hosts=[*names, *(f"{name}:*" for name in names)],
        allowed_origins=[f"http://{name}:*" for name in names],
    )
