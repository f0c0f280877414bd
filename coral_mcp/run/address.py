"""The socket that a run is served on."""

import socket

from coral_mcp.errors import CoralError
from coral_mcp.run.copies import separate_from_original
from coral_mcp.store.store import Store

LOOPBACK = "127.0.0.1"
_EVERY_ADDRESS = {"0.0.0.0": LOOPBACK, "::": "::1"}


def bind(store: Store, host: str | None, port: int | None) -> socket.socket:
    """Listen, by default where this run listened before, and note the address."""
    separate_from_original(store)
    host = host or store.settings.host
    wanted = store.settings.port if port is None else port
    try:
        listener = _listen(host, wanted)
    except OSError as error:
        # Only invited clients have the old port written down.
        if port is not None or not wanted or store.settings.invited:
            advice = "Check --host, or choose another --port (0 picks a free one)."
            raise CoralError(f"Cannot listen on {host} port {wanted}: {error.strerror}. {advice}") from None
        return bind(store, host, 0)
    near, port = local_address(listener)
    name = near if host in _EVERY_ADDRESS else host
    store.settings.host = host
    store.settings.port = port
    store.settings.url = f"http://{f'[{name}]' if ':' in name else name}:{port}/mcp"
    return listener


def local_address(listener: socket.socket) -> tuple[str, int]:
    host, port = listener.getsockname()[:2]
    return _EVERY_ADDRESS.get(host, host), port


def _listen(host: str, port: int) -> socket.socket:
    listener = socket.create_server(
        (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
    )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
