"""How other processes reach a run's server: its HTTP socket, and the notification that its database has changed."""

import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path

from coral_mcp.errors import CoralError
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store

LOOPBACK = "127.0.0.1"
_WILDCARD_TO_LOOPBACK = {"0.0.0.0": LOOPBACK, "::": "::1"}


def bind(store: Store, host: str | None, port: int | None) -> socket.socket:
    """Listen, by default where this run listened before, and store the address."""
    separate_from_original(store)
    host = host or store.settings.host
    wanted = store.settings.port if port is None else port
    try:
        listener = _listen(host, wanted)
    except OSError as error:
        # Only invited clients depend on the old port. Without any, a free one will do.
        if port is not None or not wanted or store.settings.invited:
            advice = "Check --host, or choose another --port (0 picks a free one)."
            raise CoralError(f"Cannot listen on {host} port {wanted}: {error.strerror}. {advice}") from None
        return bind(store, host, 0)
    local, port = local_address(listener)
    name = local if host in _WILDCARD_TO_LOOPBACK else host
    with store.transaction():
        store.settings.host, store.settings.port = host, port
        store.settings.url = f"http://{f'[{name}]' if ':' in name else name}:{port}/mcp"
    return listener


def local_address(listener: socket.socket) -> tuple[str, int]:
    host, port = listener.getsockname()[:2]
    return _WILDCARD_TO_LOOPBACK.get(host, host), port


def _listen(host: str, port: int) -> socket.socket:
    listener = socket.create_server(
        (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
    )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def separate_from_original(store: Store) -> None:
    """Give a run that is at a new path its own id, and a copy its own port. Call it before using either.

    A back end removes every sandbox that has its run's id. A copy also has the original's tokens, so on the same port
    it would take over the original's clients. A run that was only moved keeps its port, for its own clients.
    """
    here = str(store.folder.path)
    with store.transaction():
        if (before := store.settings.path) == here:
            return
        store.settings.id = secrets.token_hex(8)
        store.settings.path = here
        original = RunFolder(Path(before or here)).database
        if os.path.isfile(original) and not original.samefile(store.folder.database):
            store.settings.port = 0
            store.settings.url = None


def notify_server(store: Store) -> None:
    """Tell a live server to read the database again. The datagram needs no token, since that is all it can cause."""
    if store.folder.has_server() and (port := store.settings.notify_port):
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp, suppress(OSError):
            udp.sendto(b"!", ("127.0.0.1", port))


async def listen_for_changes(store: Store) -> None:
    """Wake everything that watches the store on each `notify_server`. Never returns."""
    import anyio  # Commands that only notify start faster without it.
    from anyio.abc import SocketAttribute

    async with await anyio.create_udp_socket(local_host="127.0.0.1") as udp:
        port = udp.extra(SocketAttribute.local_port)

        def publish() -> None:
            store.settings.notify_port = port

        await anyio.to_thread.run_sync(publish)
        while True:
            store.changes.announce()
            await udp.receive()
