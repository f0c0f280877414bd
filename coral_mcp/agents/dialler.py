"""Opens the host's end of an agent's connection: to a checked address, or through the host's own proxy."""

import base64
import socket
import ssl
import urllib.request
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from ipaddress import ip_address

import anyio
import httpx2
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream

from coral_mcp.agents.exchange import Headers
from coral_mcp.agents.hosts import Address, Target
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError

Resolver = Callable[[str], Awaitable[Sequence[Address]]]
_SECONDS_PER_ADDRESS = 10


async def resolve(name: str) -> Sequence[Address]:
    try:
        found = await anyio.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except OSError:
        return ()
    return tuple(dict.fromkeys(ip_address(each[4][0]) for each in found))


async def connect(addresses: Sequence[Address], port: int) -> ByteStream:
    for address in addresses[:-1]:
        with suppress(OSError), anyio.fail_after(_SECONDS_PER_ADDRESS):
            return await anyio.connect_tcp(address, port)
    return await anyio.connect_tcp(addresses[-1], port)


@dataclass(frozen=True)
class HostProxy:
    url: httpx2.URL

    @property
    def headers(self) -> Headers:
        login = base64.b64encode(f"{self.url.username}:{self.url.password}".encode())
        return [(b"proxy-authorization", b"Basic " + login)] if self.url.userinfo else []

    async def connect(self) -> ByteStream:
        if self.url.scheme == "http":
            return await anyio.connect_tcp(self.url.host, self.url.port or 80)
        context = await in_thread(ssl.create_default_context)
        port = self.url.port or 443
        return await anyio.connect_tcp(self.url.host, port, ssl_context=context, tls_standard_compatible=False)

    async def tunnel(self, target: Target) -> ByteStream:
        lines = [f"CONNECT {target} HTTP/1.1".encode(), f"host: {target}".encode(), *map(b": ".join, self.headers)]
        async with AsyncExitStack() as on_failure:
            stream = await on_failure.enter_async_context(BufferedByteStream(await self.connect()))
            await stream.send(b"\r\n".join([*lines, b"", b""]))
            try:
                status = (await stream.receive_until(b"\r\n\r\n", 1 << 16)).partition(b" ")[2][:3]
            except (anyio.IncompleteRead, anyio.DelimiterNotFound):
                status = b"nothing"
            if status != b"200":
                raise OSError(f"the host's proxy answered {status.decode(errors='replace')}")
            on_failure.pop_all()
        return stream


def host_proxy(scheme: str) -> HostProxy | None:
    proxies = urllib.request.getproxies_environment()
    if not (name := next((each for each in (scheme, "all", "https") if each in proxies), None)):
        return None
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(proxies[name] if "://" in proxies[name] else f"http://{proxies[name]}")
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 1) < 65536:
            return HostProxy(url)
    raise CoralError(f"Agents cannot use the proxy in {name.upper()}_PROXY. Give an http:// or https:// address there.")


def bypasses_proxy(target: Target, addresses: Sequence[Address]) -> bool:
    """A proxy cannot reach this machine's loopback, and NO_PROXY names what else to keep from it."""
    if addresses and all(address.is_loopback for address in addresses):
        return True
    return bool(urllib.request.proxy_bypass_environment(str(target)))  # type: ignore[attr-defined]
