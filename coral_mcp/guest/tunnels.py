"""The relay's end of the loopback connections that it carries to the host.

The frames are `open`, `data`, `ack` and `close`, each with the connection's `id`. Each side may have `WINDOW` frames
of data that the other has not acknowledged, so a slow reader neither fills memory nor blocks other connections.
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


def start_thread(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


class Tunnels:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._numbers = itertools.count()
        self._open: dict[int, _Tunnel] = {}
        self._free_slots = threading.Semaphore(MAX_CONNECTIONS)

    def accept(self, index: int, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = listener.accept()
            except ConnectionError:
                continue
            self._free_slots.acquire()
            number = next(self._numbers)
            tunnel = self._open[number] = _Tunnel(number, connection, self._send)
            self._send({"type": "open", "id": number, "listener": index}, b"")
            try:
                start_thread(tunnel.run)
            except RuntimeError:  # The sandbox is at its limit of processes and threads.
                connection.close()
                self._send({"type": "close", "id": number}, b"")

    def handle(self, header: Header, payload: bytes) -> None:
        """Never blocks. The host's last frame for every connection is a `close`."""
        tunnel = self._open[header["id"]]
        if header["type"] == "data":
            tunnel.incoming.put(payload)
            return
        if header["type"] == "close":
            del self._open[header["id"]]
            tunnel.closed = True
            tunnel.incoming.put(None)
            self._free_slots.release()
        tunnel.credit.release()


class _Tunnel:
    def __init__(self, number: int, connection: socket.socket, send: Send) -> None:
        self.incoming: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.credit = threading.Semaphore(WINDOW)
        self.closed = False
        self._number = number
        self._connection = connection
        self._send = send

    def run(self) -> None:
        with self._connection:
            try:
                writer = start_thread(self._to_client)
            except RuntimeError:
                self._send_frame("close")
                return
            with contextlib.suppress(OSError):
                self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while self.credit.acquire() and not self.closed and (data := self._connection.recv(CHUNK)):
                    self._send_frame("data", data)
            self._send_frame("close")
            writer.join()

    def _to_client(self) -> None:
        while (data := self.incoming.get()) is not None:
            with contextlib.suppress(OSError):
                self._connection.sendall(data)
            self._send_frame("ack")
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _send_frame(self, kind: str, payload: bytes = b"") -> None:
        self._send({"type": kind, "id": self._number}, payload)
