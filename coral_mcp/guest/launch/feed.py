"""Standard input as the lifeline, for a container, which has no other tie to the host.

The host sends the guest's input in counted chunks, and an empty chunk to close it. So the end of the
stream itself can only mean that the host has gone. The stream is always read, whether or not the guest
keeps up, since its end would otherwise be stuck behind unread data.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable

from coral_mcp.guest.launch.freezer import ORDER_SIZE

COUNT = struct.Struct(">I")
ORDER = COUNT.pack(0xFFFFFFFF)
"""In the place of a count, this announces an order for the freezer."""


class Feed:
    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        self._received = bytearray()
        self._due = bytearray()
        self._closing = False
        self._open = True

    def become_reader(self) -> None:
        os.dup2(self._reader, 0)
        os.close(self._reader)
        os.close(self._writer)

    def become_writer(self) -> None:
        os.close(self._reader)
        os.set_blocking(self._writer, False)

    def take(self, obey: Callable[[bytes], None]) -> bool:
        """Read from the host, and return whether it is still there."""
        data = os.read(0, 1 << 16)
        self._received += data
        while len(self._received) >= COUNT.size:
            is_order = self._received.startswith(ORDER)
            end = COUNT.size + (ORDER_SIZE if is_order else COUNT.unpack_from(self._received)[0])
            if len(self._received) < end:
                break
            self._closing |= end == COUNT.size
            if is_order:
                obey(bytes(self._received[COUNT.size : end]))
            elif self._open:
                self._due += self._received[COUNT.size : end]
            del self._received[:end]
        return bool(data)

    def waiting(self) -> list[int]:
        """The descriptor to wait for before `give`, if there is anything to give."""
        return [self._writer] if self._open and (self._due or self._closing) else []

    def give(self) -> None:
        try:
            del self._due[: os.write(self._writer, self._due)]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._due.clear()
            self._closing = True
        if self._closing and not self._due:
            self._open = False
            os.close(self._writer)
