"""Byte streams over pipes and sockets. Unlike asyncio's, they leave a process's exit independent of unread output."""

import json
import os

import anyio
import anyio.lowlevel
from anyio.abc import ByteReceiveStream, ByteSendStream
from anyio.streams.buffered import BufferedByteReceiveStream

from coral_mcp.guest.frames import PREFIX, Header, pack
from coral_mcp.sandbox.protocol import Sandbox


class _Descriptor:
    def __init__(self, descriptor: int) -> None:
        """Takes the descriptor over."""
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


# The host's end of the frames on a sandbox's streams. Whatever comes from a sandbox may be hostile.


MAX_HEADER = 1 << 20
_GONE = (anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class ChannelClosed(Exception):
    """The guest ended, or closed its stream."""


class BadFrame(Exception):
    """The guest sent something that is no frame."""


class FrameTooLarge(BadFrame):
    """The guest announced a payload past the limit."""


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
        except _GONE as error:
            raise ChannelClosed from error

    async def receive(self) -> tuple[Header, bytes]:
        header_size, payload_size = PREFIX.unpack(await self._exactly(PREFIX.size))
        if header_size > MAX_HEADER:
            raise BadFrame
        try:
            header = json.loads(await self._exactly(header_size))
        except (ValueError, RecursionError) as error:
            raise BadFrame from error
        if not isinstance(header, dict):
            raise BadFrame
        if payload_size > self._max_payload:
            raise FrameTooLarge
        return header, await self._exactly(payload_size)

    async def _exactly(self, count: int) -> bytes:
        try:
            return await self._stdout.receive_exactly(count) if count else b""
        except _GONE as error:
            raise ChannelClosed from error
