"""Tells a running server that a command has written to its database.

The ring is a loopback datagram with no content. It needs no token, since all it can cause is a fresh look.
"""

import socket
from contextlib import suppress

from coral_mcp.store.store import Store


def ring(store: Store) -> None:
    if store.folder.is_held() and (port := store.settings.notify_port):
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as bell, suppress(OSError):
            bell.sendto(b"!", ("127.0.0.1", port))


async def listen(store: Store) -> None:
    """Never returns."""
    import anyio  # Commands that only ring start faster without it.
    from anyio.abc import SocketAttribute

    async with await anyio.create_udp_socket(local_host="127.0.0.1") as bell:
        port = bell.extra(SocketAttribute.local_port)

        def publish() -> None:
            store.settings.notify_port = port

        await anyio.to_thread.run_sync(publish)
        while True:
            store.changes.announce()
            await bell.receive()
