"""The host's end of the frames on a sandbox's streams. Whatever comes from a sandbox may be hostile."""

import json

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from coral_mcp.guest.frames import PREFIX, Header, pack
from coral_mcp.sandbox.protocol import Sandbox

MAX_HEADER = 1 << 20
_GONE = (anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class Closed(Exception):
    """The guest ended, or closed its stream."""


class Garbled(Exception):
    """The guest sent something that is no frame."""


class TooLarge(Garbled):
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
            raise Closed from error

    async def receive(self) -> tuple[Header, bytes]:
        header_size, payload_size = PREFIX.unpack(await self._exactly(PREFIX.size))
        if header_size > MAX_HEADER:
            raise Garbled
        try:
            header = json.loads(await self._exactly(header_size))
        except (ValueError, RecursionError) as error:
            raise Garbled from error
        if not isinstance(header, dict):
            raise Garbled
        if payload_size > self._max_payload:
            raise TooLarge
        return header, await self._exactly(payload_size)

    async def _exactly(self, count: int) -> bytes:
        try:
            return await self._stdout.receive_exactly(count) if count else b""
        except _GONE as error:
            raise Closed from error
