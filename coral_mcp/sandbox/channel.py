"""Byte streams to a sandbox, and the host's end of the frames on them. Whatever a sandbox sends may be hostile."""

import json
import os

import anyio
import anyio.lowlevel
from anyio.abc import ByteReceiveStream, ByteSendStream
from anyio.streams.buffered import BufferedByteReceiveStream

from coral_mcp.guest.frames import PREFIX, Header, pack
from coral_mcp.sandbox.protocol import Sandbox

MAX_HEADER = 1 << 20
_CLOSED = (anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class _Descriptor:
    """A pipe or socket. Unlike with asyncio's streams, a process's exit does not wait for unread output."""

    def __init__(self, descriptor: int) -> None:
        """Takes ownership of the descriptor."""
        os.set_blocking(descriptor, False)
        self._descriptor: int | None = descriptor

    def _open(self) -> int:
        if self._descriptor is None:
            raise anyio.ClosedResourceError
        return self._descriptor

    def close(self) -> None:
        if self._descriptor is not None:
            anyio.notify_closing(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None

    async def aclose(self) -> None:
        self.close()


class PipeReader(_Descriptor, ByteReceiveStream):
    async def receive(self, max_bytes: int = 65536) -> bytes:
        await anyio.lowlevel.checkpoint()
        while True:
            try:
                data = os.read(self._open(), max_bytes)
            except BlockingIOError:
                await anyio.wait_readable(self._open())
                continue
            except ConnectionError:
                data = b""
            if not data:
                raise anyio.EndOfStream
            return data


class PipeWriter(_Descriptor, ByteSendStream):
    async def send(self, item: bytes) -> None:
        await anyio.lowlevel.checkpoint()
        rest = memoryview(item)
        while rest:
            try:
                rest = rest[os.write(self._open(), rest) :]
            except BlockingIOError:
                await anyio.wait_writable(self._open())
            except ConnectionError as error:
                raise anyio.BrokenResourceError from error


class ChannelClosed(Exception):
    """The guest ended, or closed its stream."""


class BadFrame(Exception):
    """The guest sent something that is not a frame."""


class FrameTooLarge(BadFrame):
    """The guest announced a payload above the limit."""


class Channel:
    def __init__(self, sandbox: Sandbox, max_payload: int) -> None:
        self._stdin = sandbox.stdin
        self._stdout = BufferedByteReceiveStream(sandbox.stdout)
        self._max_payload = max_payload
        self._sending = anyio.Lock()

    async def send(self, header: Header, payload: bytes = b"") -> None:
        try:
            async with self._sending:
                await self._stdin.send(pack(header, payload))
        except _CLOSED as error:
            raise ChannelClosed from error

    async def receive(self) -> tuple[Header, bytes]:
        header_size, payload_size = PREFIX.unpack(await self._receive_exactly(PREFIX.size))
        if header_size > MAX_HEADER:
            raise BadFrame
        try:
            header = json.loads(await self._receive_exactly(header_size))
        except (ValueError, RecursionError) as error:
            raise BadFrame from error
        if not isinstance(header, dict):
            raise BadFrame
        if payload_size > self._max_payload:
            raise FrameTooLarge
        return header, await self._receive_exactly(payload_size)

    async def _receive_exactly(self, count: int) -> bytes:
        try:
            return await self._stdout.receive_exactly(count) if count else b""
        except _CLOSED as error:
            raise ChannelClosed from error
