"""The listening loopback sockets that a guest asked for: its only network access."""

import socket

_bound: list[socket.socket] = []


def bind(count: int) -> list[int]:
    """Open the sockets and return their ports. The launcher calls this before it closes the network."""
    _bound.extend(socket.create_server(("127.0.0.1", 0), backlog=512) for _ in range(count))
    return [listener.getsockname()[1] for listener in _bound]


def inherited() -> list[socket.socket]:
    """`Spec.listeners` sockets, listening on 127.0.0.1, which the guest's children can connect to."""
    return list(_bound)
