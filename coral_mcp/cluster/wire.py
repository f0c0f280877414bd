"""Connections between the server, the driver and a node. They carry the frames of `coral_mcp.guest.frames`."""

import json
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import ByteStream, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from coral_mcp.guest.frames import PREFIX, Header, pack

_CLOSED = (anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError)


class ConnectionLost(Exception):
    """The other end has gone."""


class Wire:
    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._incoming = BufferedByteReceiveStream(stream)
        self._sending = anyio.Lock()

    async def send(self, header: Header, payload: bytes = b"") -> None:
        await self.send_raw(pack(header, payload))

    async def receive(self) -> tuple[Header, bytes]:
        frame = await self.receive_raw()
        end = PREFIX.size + PREFIX.unpack_from(frame)[0]
        return json.loads(frame[PREFIX.size : end]), frame[end:]

    async def send_raw(self, data: bytes) -> None:
        try:
            async with self._sending:
                await self._stream.send(data)
        except _CLOSED:
            raise ConnectionLost from None

    async def receive_raw(self) -> bytes:
        """One whole frame."""
        try:
            sizes = await self._incoming.receive_exactly(PREFIX.size)
            return sizes + await self._incoming.receive_exactly(sum(PREFIX.unpack(sizes)))
        except _CLOSED:
            raise ConnectionLost from None


@asynccontextmanager
async def wire_on(connection: socket.socket) -> AsyncIterator[Wire]:
    async with await UNIXSocketStream.from_socket(connection) as stream:
        yield Wire(stream)


async def accepted(control: socket.socket) -> AsyncIterator[socket.socket]:
    """The connections that are passed over `control`, until it closes. Nothing listens, so nobody else can connect."""
    while True:
        await anyio.wait_readable(control)
        try:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        except ConnectionError:
            return
        if not descriptors:
            return
        connection = socket.socket(fileno=descriptors[0])
        connection.set_inheritable(False)
        yield connection
