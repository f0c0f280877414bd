"""Bridges one client on standard streams to the shared server.

The bridge answers the handshake and the lists itself, so that a client does not time out while images are built.
"""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TypeVar

import anyio
import httpx2
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client
from mcp.server.stdio import stdio_server

from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.errors import CoralError
from coral_mcp.run import clients
from coral_mcp.run.shared_server import SharedServer
from coral_mcp.server.delivery import CONNECTION_HEADER, LOST_REPLY_SECONDS
from coral_mcp.server.protocol import BRIEF, Context, mcp_server, refusal
from coral_mcp.server.tools import tools_of

Result = TypeVar("Result")
REVISION = "2026-07-28"
"""The MCP revision spoken to the server. It has no handshake, so a new connection costs no extra request."""
STARTING_SECONDS = 45


class Bridge:
    def __init__(self, server: SharedServer, name: str | None, workspace: Path | None) -> None:
        self._server = server
        self._name = name
        self._workspace = workspace
        self._token: str | None = None
        self._joining = anyio.Lock()
        self._input_ended = anyio.Event()
        # When this connection closes, the server knows that the client has left, even if this process was killed.
        self._session_connection = _http_client("session")

    async def serve(self) -> None:
        server = mcp_server(self, await in_thread(tools_of, self._server.run))
        async with self._session_connection, task_group() as self._confirmations:
            async with stdio_server() as (incoming, outgoing):
                await server.run(incoming, outgoing, server.create_initialization_options())
            self._input_ended.set()

    async def call_tool(self, context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            return await self._forward(context, lambda client: client.call_tool(params.name, params.arguments))
        except MCPError as error:
            return refusal(error.message)

    async def list_resources(
        self, context: Context, params: types.PaginatedRequestParams | None
    ) -> types.ListResourcesResult:
        # Clients list resources when they only check the connection, and that should admit no agent.
        if self._token is None:
            return types.ListResourcesResult(resources=[BRIEF])
        return await self._forward(
            context, lambda client: client.list_resources(cursor=params.cursor if params else None)
        )

    async def read_resource(
        self, context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        return await self._forward(context, lambda client: client.read_resource(str(params.uri)))

    async def _forward(self, context: Context, request: Callable[[Client], Awaitable[Result]]) -> Result:
        deadline = anyio.current_time() + clients.default_timeout(_client_name(context))
        try:
            async with self._joining:
                url, token = await in_thread(self._join, context)
            notices_url = httpx2.URL(url).join("/notices")
            async with AsyncExitStack() as stack:
                http = await stack.enter_async_context(_http_client("confirms"))
                for each in (http, self._session_connection):
                    each.headers["Authorization"] = f"Bearer {token}"
                async with task_group():
                    await self._until_ready(http, url)
                    with anyio.CancelScope(shield=True):  # Cancelling it would close the session's connection.
                        await self._session_connection.head(notices_url, timeout=STARTING_SECONDS)
                    # The time that the run took to start has used up some of the client's.
                    http.headers[clients.TIMEOUT_HEADER] = str(max(int(deadline - anyio.current_time()), 0))
                    transport = streamable_http_client(url, http_client=http, keep_open_on_network_error=True)
                    async with Client(transport, mode=REVISION, validate_tool_results=False, cache=None) as client:
                        result = await request(client)
                await anyio.lowlevel.checkpoint()  # A call that was cancelled meanwhile gets no reply.
                if _has_notices(result):
                    self._confirmations.start_soon(self._confirm, stack.pop_all(), http, notices_url)
                return result
        except CoralError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        except httpx2.TransportError:
            raise MCPError(types.INTERNAL_ERROR, "The run's server went away. Call again.") from None

    async def _confirm(self, closing: AsyncExitStack, http: httpx2.AsyncClient, url: httpx2.URL) -> None:
        """Tell the server that a reply's notices were passed on. If the output breaks first, they are sent again."""
        async with closing:
            with anyio.move_on_after(LOST_REPLY_SECONDS):
                await self._input_ended.wait()
            with suppress(httpx2.TransportError):
                await http.head(url, timeout=STARTING_SECONDS)

    async def _until_ready(self, http: httpx2.AsyncClient, url: str) -> None:
        if await in_thread(self._server.is_starting):
            try:
                await http.get(url, timeout=STARTING_SECONDS)
            except httpx2.TimeoutException:
                raise CoralError("The run is still installing the task or grading its seed. Call again.") from None
            except httpx2.TransportError:
                await in_thread(self._server.ensure_running, after_exit=True)  # This raises with the cause.
                raise

    def _join(self, context: Context) -> tuple[str, str]:
        self._server.ensure_running()
        if self._token is None:
            brand = clients.brand_of(_client_name(context))
            self._token = self._server.admit(self._name, brand, self._workspace)
        return self._server.run.url or "", self._token


def _client_name(context: Context) -> str:
    params = context.session.client_params
    return params.client_info.name if params else ""


def _http_client(kind: str) -> httpx2.AsyncClient:
    """A client with one connection, which it keeps until it is closed."""
    limits = httpx2.Limits(max_connections=1, keepalive_expiry=None)
    return httpx2.AsyncClient(
        headers={CONNECTION_HEADER: kind}, limits=limits, trust_env=False, verify=False, timeout=None
    )


def _has_notices(result: object) -> bool:
    return isinstance(result, types.CallToolResult) and bool(
        (result.structured_content or result.meta or {}).get("notices")
    )
