"""A container's three streams, which the engine carries over one connection."""

import contextlib
import struct
from collections.abc import Callable

import anyio
import anyio.lowlevel
from anyio.abc import ByteReceiveStream, ByteSendStream

from coral_mcp.guest.launch.supervisor import CHUNK_LENGTH, COMMAND_MARKER
from coral_mcp.sandbox.channel import PipeWriter

_HEADER = struct.Struct(">BxxxI")
_STDOUT, _STDERR = 1, 2
_MAX_UNREAD = 1 << 20


class ContainerInput(ByteSendStream):
    """Writes what `coral_mcp.guest.launch.supervisor` reads."""

    def __init__(self, connection: PipeWriter) -> None:
        self._connection = connection
        self._closed = False

    async def send(self, item: bytes) -> None:
        if self._closed:
            raise anyio.ClosedResourceError
        try:
            await self._connection.send(CHUNK_LENGTH.pack(len(item)) + item if item else b"")
        except anyio.ClosedResourceError as error:
            raise anyio.BrokenResourceError from error

    async def send_command(self, command: bytes) -> None:
        await self._connection.send(COMMAND_MARKER + command)

    def disconnect(self) -> None:
        """Once a container has ended, the engine may stop reading without closing, and a send would wait for ever."""
        self._connection.close()

    async def aclose(self) -> None:
        if not self._closed:
            self._closed = True
            with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                await self._connection.send(CHUNK_LENGTH.pack(0))


def split(connection: ByteReceiveStream, on_end: Callable[[], None]) -> tuple["ContainerOutput", "ContainerOutput"]:
    """Standard output and standard error."""
    demultiplexer = _Demultiplexer(connection, on_end)
    return ContainerOutput(demultiplexer, _STDOUT), ContainerOutput(demultiplexer, _STDERR)


class _Demultiplexer:
    """Whichever reader lacks data reads for both, so no task is needed. An unread stream stalls the guest."""

    def __init__(self, connection: ByteReceiveStream, on_end: Callable[[], None]) -> None:
        self._connection = connection
        self._on_end = on_end
        self._received = bytearray()
        self._unread = {_STDOUT: bytearray(), _STDERR: bytearray()}
        self._reading = False
        self._changed = anyio.Event()

    async def receive(self, stream: int, max_bytes: int) -> bytes:
        await anyio.lowlevel.checkpoint()
        unread = self._unread[stream]
        while not unread:
            await self._wait_for_data()
        data = bytes(unread[:max_bytes])
        del unread[:max_bytes]
        self._notify()
        return data

    async def remove(self, stream: int, marker: bytes) -> None:
        unread = self._unread[stream]
        while (start := unread.find(marker)) < 0:
            await self._wait_for_data()
        del unread[start : start + len(marker)]

    async def _wait_for_data(self) -> None:
        if self._reading or any(len(unread) > _MAX_UNREAD for unread in self._unread.values()):
            await self._changed.wait()
        else:
            await self._read()

    async def _read(self) -> None:
        self._reading = True
        try:
            self._received += await self._connection.receive()
        except anyio.EndOfStream:
            self._on_end()
            raise
        finally:
            self._reading = False
            self._notify()
        while len(self._received) >= _HEADER.size:
            stream, size = _HEADER.unpack_from(self._received)
            if len(self._received) < (end := _HEADER.size + size):
                break
            self._unread[_STDOUT if stream == _STDOUT else _STDERR] += self._received[_HEADER.size : end]
            del self._received[:end]

    def _notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()


class ContainerOutput(ByteReceiveStream):
    def __init__(self, demultiplexer: _Demultiplexer, stream: int) -> None:
        self._demultiplexer = demultiplexer
        self._stream = stream

    async def receive(self, max_bytes: int = 65536) -> bytes:
        return await self._demultiplexer.receive(self._stream, max_bytes)

    async def remove(self, marker: bytes) -> None:
        """Wait for these bytes and take them out of the stream, leaving the rest to be read."""
        await self._demultiplexer.remove(self._stream, marker)

    async def aclose(self) -> None:
        """The connection is the sandbox's to close."""
