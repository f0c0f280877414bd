"""The wire format on a sandbox's standard streams: two lengths, a JSON header, then a payload of bytes."""

from __future__ import annotations

import io
import json
import os
import struct
import sys
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

PREFIX = struct.Struct(">IQ")
Header = dict[str, "Any"]
FLUSHED = b"\0"
"""Written to standard error before each reply, so the host knows when it has all the output that came before."""


def pack(header: Header, payload: bytes = b"") -> bytes:
    encoded = json.dumps(header).encode()
    return PREFIX.pack(len(encoded), len(payload)) + encoded + payload


def write(stream: IO[bytes], header: Header, payload: bytes = b"") -> None:
    stream.write(pack(header, payload))
    stream.flush()


def read(stream: IO[bytes]) -> tuple[Header, bytes]:
    """Read a frame from the host, which guests trust. Raises `EOFError` once the host has gone."""
    header_size, payload_size = PREFIX.unpack(_read_exactly(stream, PREFIX.size))
    return json.loads(_read_exactly(stream, header_size)), _read_exactly(stream, payload_size)


def _read_exactly(stream: IO[bytes], count: int) -> bytes:
    data = stream.read(count)
    if len(data) < count:
        raise EOFError
    return data


class HostConnection:
    """A guest's connection to the host. It moves off the standard streams, so that loaded code can print freely."""

    def __init__(self) -> None:
        self._incoming = os.fdopen(os.dup(0), "rb")
        self._outgoing = os.fdopen(os.dup(1), "wb")
        self._stderr = os.dup(2)
        self._pid = os.getpid()
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, 0)
        os.close(null)
        os.dup2(2, 1)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")

    def receive(self) -> tuple[Header, bytes]:
        """Exits the process once the host has gone."""
        try:
            return read(self._incoming)
        except EOFError:
            os._exit(0)

    def send(self, header: Header, payload: bytes = b"") -> None:
        if os.getpid() != self._pid:  # Loaded code forked, and its child returned here too.
            os._exit(0)
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):  # Loaded code may have closed or replaced it.
                stream.flush()
        os.write(self._stderr, FLUSHED)
        write(self._outgoing, header, payload)
