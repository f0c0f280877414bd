"""The server side of one HTTP request from a sandbox, and helpers that pipe byte streams."""

import json
from contextlib import suppress

import anyio
import h11
from anyio.abc import ByteStream

from coral_mcp import text

Headers = list[tuple[bytes, bytes]]
HUNG_UP = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)
GATEWAY_ERROR = "gateway_error"
"""The type of every error that the gateway or the egress proxy writes itself."""


class Rejection(Exception):
    """Makes the gateway or the egress proxy answer with this status and message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Exchange:
    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._http = h11.Connection(h11.SERVER)

    @property
    def unread(self) -> bytes:
        """Bytes received after the last parsed event."""
        return self._http.trailing_data[0]

    async def head(self) -> h11.Request:
        event = await self.next()
        if not isinstance(event, h11.Request):
            raise anyio.EndOfStream
        return event

    async def body(self, limit: int) -> bytes:
        if self._http.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := await self.next(), h11.Data):
            body += event.data
            if len(body) > limit:
                raise Rejection(413, f"The request is larger than the limit of {text.size(limit)}.")
        return bytes(body)

    async def begin(self, status: int, headers: Headers) -> None:
        await self.send(h11.Response(status_code=status, headers=[*headers, (b"connection", b"close")]))

    async def write(self, data: bytes) -> None:
        await self.send(h11.Data(data))

    async def send(self, event: h11.Event) -> None:
        try:
            data = self._http.send(event)
        except h11.LocalProtocolError as error:  # The request's method or version does not permit this response.
            raise anyio.BrokenResourceError from error
        await self._stream.send(data or b"")

    async def reject(self, rejection: Rejection) -> None:
        """Send an error response. If a response has begun, send nothing: its missing end signals the failure."""
        if self._http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return
        error = {"type": GATEWAY_ERROR, "code": rejection.status, "message": f"coral-mcp: {rejection}"}
        body = json.dumps({"type": "error", "error": error}).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self.begin(rejection.status, headers + [(b"x-should-retry", b"false")] * (rejection.status < 500))
        await self.write(body)
        await self.send(h11.EndOfMessage())
        with anyio.move_on_after(10):  # Closing while the client still sends would make it lose the response.
            async for _ in self._stream:
                pass

    async def cancel_on_hang_up(self, scope: anyio.CancelScope) -> None:
        with suppress(*HUNG_UP):
            async for _ in self._stream:
                pass
        scope.cancel()

    async def next(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self._stream.receive())
        except h11.RemoteProtocolError:
            raise Rejection(400, "This is not a valid HTTP request.") from None
        return event


async def pipe_to(address: tuple[str, int], client: ByteStream) -> None:
    with suppress(OSError):
        async with await anyio.connect_tcp(*address) as server:
            await splice(client, server)


async def splice(client: ByteStream, server: ByteStream) -> None:
    """Pass bytes both ways until either side hangs up."""
    async with anyio.create_task_group() as group:
        group.start_soon(copy, client, server, group.cancel_scope)
        group.start_soon(copy, server, client, group.cancel_scope)


async def copy(source: ByteStream, target: ByteStream, both: anyio.CancelScope) -> None:
    with suppress(*HUNG_UP):
        async for data in source:
            await target.send(data)
    both.cancel()
