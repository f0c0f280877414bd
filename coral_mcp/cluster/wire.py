"""Frames on a connection: a JSON header, and bytes."""

import json
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.abc import ByteStream, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

Header = dict[str, Any]
_SIZES = struct.Struct("!IQ")
_ENDS = (anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError)


class ConnectionLost(Exception):
    """The other end has gone."""


class Wire:
    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._incoming = BufferedByteReceiveStream(stream)
        self._sending = anyio.Lock()

    async def send(self, header: Header, payload: bytes = b"") -> None:
        encoded = json.dumps(header).encode()
        await self.send_raw(_SIZES.pack(len(encoded), len(payload)) + encoded + payload)

    async def receive(self) -> tuple[Header, bytes]:
        frame = await self.receive_raw()
        end = _SIZES.size + _SIZES.unpack_from(frame)[0]
        return json.loads(frame[_SIZES.size : end]), frame[end:]

    async def send_raw(self, data: bytes) -> None:
        try:
            async with self._sending:
                await self._stream.send(data)
        except _ENDS:
            raise ConnectionLost from None

    async def receive_raw(self) -> bytes:
        """One whole frame."""
        try:
            sizes = await self._incoming.receive_exactly(_SIZES.size)
            return sizes + await self._incoming.receive_exactly(sum(_SIZES.unpack(sizes)))
        except _ENDS:
            raise ConnectionLost from None


@asynccontextmanager
async def wire_on(connection: socket.socket) -> AsyncIterator[Wire]:
    async with await UNIXSocketStream.from_socket(connection) as stream:
        yield Wire(stream)


async def accepted(control: socket.socket) -> AsyncIterator[socket.socket]:
    """The connections that are handed over `control`, until it closes. Nothing listens, so nobody else can connect."""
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
