"""The host's end of one connection that a relay carries, and the service that pipes it to the MCP server."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from anyio.abc import ByteStream

from coral_mcp.guest.frames import Header
from coral_mcp.guest.tunnels import CHUNK, WINDOW
from coral_mcp.sandbox.channel import Garbled

Service = Callable[[ByteStream], Awaitable[None]]
"""Serves one connection to one of a sandbox's listeners."""
Send = Callable[[Header, bytes], Awaitable[None]]


class Tunnel(ByteStream):
    """It has no half-closed state: HTTP clients never ask for one."""

    def __init__(self, number: int, send: Send) -> None:
        self.scope = anyio.CancelScope()
        self._number = number
        self._send = send
        self._arrived, self._incoming = anyio.create_memory_object_stream[bytes](WINDOW)
        self._acknowledged, self._credit = anyio.create_memory_object_stream[None](WINDOW)
        self._rest = b""
        for _ in range(WINDOW):
            self._acknowledged.send_nowait(None)

    def handle(self, kind: str, payload: bytes) -> None:
        """Take a frame from the guest, without ever waiting."""
        try:
            if kind == "close":
                self._arrived.close()
                self._acknowledged.close()
            elif kind == "ack":
                with suppress(anyio.ClosedResourceError):  # Its two directions end one after the other.
                    self._acknowledged.send_nowait(None)
            elif 0 < len(payload) <= CHUNK:
                self._arrived.send_nowait(payload)
            else:
                raise Garbled
        except (anyio.WouldBlock, anyio.ClosedResourceError) as error:
            raise Garbled from error

    async def receive(self, max_bytes: int = CHUNK) -> bytes:
        if not self._rest:
            self._rest = await self._incoming.receive()
            await self._send({"type": "ack", "id": self._number}, b"")
        data, self._rest = self._rest[:max_bytes], self._rest[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        for start in range(0, len(item), CHUNK):
            try:
                await self._credit.receive()
            except anyio.EndOfStream:
                raise anyio.BrokenResourceError from None
            await self._send({"type": "data", "id": self._number}, item[start : start + CHUNK])

    async def send_eof(self) -> None:
        self.scope.cancel()

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        for stream in (self._arrived, self._incoming, self._acknowledged, self._credit):
            stream.close()
