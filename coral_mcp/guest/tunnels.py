"""The relay's end of the loopback connections that it carries to the host.

The frames are `open`, `data`, `ack` and `close`, each with the connection's `id`. Each side may have `WINDOW` frames
of data that the other has not acknowledged, so one slow reader holds up neither memory nor the other connections.
"""

from __future__ import annotations

import contextlib
import itertools
import queue
import socket
import threading
from collections.abc import Callable

from coral_mcp.guest.frames import Header

CHUNK = 64 << 10
WINDOW = 8
MAX_CONNECTIONS = 64

Send = Callable[[Header, bytes], None]


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


class Tunnels:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._numbers = itertools.count()
        self._open: dict[int, _Tunnel] = {}
        self._room = threading.Semaphore(MAX_CONNECTIONS)

    def accept(self, index: int, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = listener.accept()
            except ConnectionError:
                continue
            self._room.acquire()
            number = next(self._numbers)
            tunnel = self._open[number] = _Tunnel(number, connection, self._send)
            self._send({"type": "open", "id": number, "listener": index}, b"")
            try:
                in_background(tunnel.carry)
            except RuntimeError:  # The sandbox is at its limit of processes and threads.
                connection.close()
                self._send({"type": "close", "id": number}, b"")

    def handle(self, header: Header, payload: bytes) -> None:
        """Never blocks. The host ends every connection with a `close`, and says no more of it after that."""
        tunnel = self._open[header["id"]]
        if header["type"] == "data":
            tunnel.incoming.put(payload)
            return
        if header["type"] == "close":
            del self._open[header["id"]]
            tunnel.closed = True
            tunnel.incoming.put(None)
            self._room.release()
        tunnel.credit.release()


class _Tunnel:
    def __init__(self, number: int, connection: socket.socket, send: Send) -> None:
        self.incoming: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.credit = threading.Semaphore(WINDOW)
        self.closed = False
        self._number = number
        self._connection = connection
        self._send = send

    def carry(self) -> None:
        with self._connection:
            try:
                writer = in_background(self._to_client)
            except RuntimeError:
                self._tell("close")
                return
            with contextlib.suppress(OSError):
                self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while self.credit.acquire() and not self.closed and (data := self._connection.recv(CHUNK)):
                    self._tell("data", data)
            self._tell("close")
            writer.join()

    def _to_client(self) -> None:
        while (data := self.incoming.get()) is not None:
            with contextlib.suppress(OSError):
                self._connection.sendall(data)
            self._tell("ack")
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _tell(self, kind: str, payload: bytes = b"") -> None:
        self._send({"type": kind, "id": self._number}, payload)
