"""A loopback proxy between the clients and the server, which cuts a call when told to."""

import socket
import threading
import time
from contextlib import suppress
from typing import Literal

Moment = Literal["in the request", "while it is handled", "before the reply"]


class CuttingProxy:
    def __init__(self, server_port: int) -> None:
        self._server = ("127.0.0.1", server_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._planned_cuts: list[Moment] = []
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/mcp"
        self.cuts = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_next_call(self, moment: Moment) -> None:
        self._planned_cuts.append(moment)

    def close(self) -> None:
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection(self._server) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            cutting = threading.Event()
            replies = threading.Thread(target=self._forward_replies, args=(server, client, cutting), daemon=True)
            replies.start()
            with suppress(OSError):
                self._forward_requests(client, server, cutting)
            _hang_up(client, server)
            replies.join()
            self.cuts += cutting.is_set()

    def _forward_requests(self, client: socket.socket, server: socket.socket, cutting: threading.Event) -> None:
        while data := client.recv(65536):
            moment = self._next_cut() if b'"tools/call"' in data and b'"arguments"' in data else None
            if moment:
                cutting.set()
            server.sendall(data[:-10] if moment == "in the request" else data)
            if moment and moment != "before the reply":
                time.sleep(0.005)
                return

    def _forward_replies(self, server: socket.socket, client: socket.socket, cutting: threading.Event) -> None:
        with suppress(OSError):
            while (data := server.recv(65536)) and not cutting.is_set():
                client.sendall(data)
        _hang_up(client, server)

    def _next_cut(self) -> Moment | None:
        try:
            return self._planned_cuts.pop()
        except IndexError:
            return None


def _hang_up(*ends: socket.socket) -> None:
    for each in ends:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
