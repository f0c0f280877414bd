"""The HTTP proxy that is an agent's only route to hosts other than the MCP server and its model."""

import base64
import re
import socket
import ssl
import urllib.request
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from ipaddress import ip_address

import anyio
import h11
import httpx2
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream

from coral_mcp import text
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.errors import CoralError
from coral_mcp.gateway.allowlist import Address, Allowlist, Target, parse_target
from coral_mcp.gateway.choices import choices_of
from coral_mcp.gateway.exchange import HUNG_UP, Exchange, Headers, Rejection, copy, splice
from coral_mcp.store.store import Store

Resolver = Callable[[str], Awaitable[Sequence[Address]]]
_SECONDS_PER_ADDRESS = 10
CONNECT_SECONDS = 45
_URL = re.compile(r"(?i:http)://(?P<authority>[^/?#]+)(?P<rest>[/?].*)?")
_PER_HOP = frozenset(b"host connection keep-alive upgrade te proxy-authorization proxy-connection".split())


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
    """The proxy that this machine itself uses, from HTTPS_PROXY and similar variables."""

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


def allowlist_of(store: Store) -> Allowlist:
    """The hosts that the task and the operator allow to every spawned agent."""
    network, choices = store.tasks.first().spec.network, choices_of(store)
    web = network.web if choices.web is None else choices.web
    return Allowlist(web=web).plus((*network.allow, *choices.allow_hosts))


class EgressProxy:
    """`log` is called in a worker thread with the target and the reason of each refusal."""

    def __init__(self, allowlist: Allowlist, log: Callable[[str, str], None], resolve: Resolver = resolve) -> None:
        self._allowlist = allowlist
        self._log = log
        self._resolve = resolve

    async def serve(self, stream: ByteStream) -> None:
        exchange = Exchange(stream)
        with suppress(*HUNG_UP):
            try:
                head = await exchange.head()
                await (self._tunnel if head.method == b"CONNECT" else self._forward)(head, exchange, stream)
            except Rejection as rejection:
                await exchange.reject(rejection)

    async def _tunnel(self, head: h11.Request, exchange: Exchange, client: ByteStream) -> None:
        server, _ = await self._open(_target(head.target.decode(), 443), "https")
        async with server:
            await client.send(b"HTTP/1.1 200 Connected\r\n\r\n")
            if exchange.unread:
                await server.send(exchange.unread)
            await splice(client, server)

    async def _forward(self, head: h11.Request, exchange: Exchange, client: ByteStream) -> None:
        """Forward exactly one request. The host's proxy would send a second one to any host that it named."""
        if not (url := _URL.fullmatch(head.target.decode())):
            raise Rejection(400, "This is a proxy. Use CONNECT, or ask for a whole http:// address.")
        target = _target(url["authority"], 80)
        server, proxy = await self._open(target, "http")
        authority, path = str(target).removesuffix(":80"), "/" + (url["rest"] or "").removeprefix("/")
        headers = [(b"host", authority.encode()), *_forwardable(head), *(proxy.headers if proxy else ())]
        async with server, task_group() as group:
            group.start_soon(copy, server, client, group.cancel_scope)
            http, line = h11.Connection(h11.CLIENT), f"http://{authority}{path}" if proxy else path
            await server.send(http.send(h11.Request(method=head.method, target=line, headers=headers)))
            with suppress(*HUNG_UP):  # A server may answer without reading it all.
                while isinstance(event := await exchange.next(), h11.Data):
                    await server.send(http.send(event))
                if ending := http.send(h11.EndOfMessage()):
                    await server.send(ending)
            await exchange.cancel_on_hang_up(group.cancel_scope)

    async def _open(self, target: Target, scheme: str) -> tuple[ByteStream, HostProxy | None]:
        if not self._allowlist.lists(target):
            raise await self._refusal(target, f"It is not allowed; --allow-host {target} would open it.")
        try:
            with anyio.fail_after(CONNECT_SECONDS):
                addresses = await self._addresses(target)
                proxy = None if bypasses_proxy(target, addresses) else host_proxy(scheme)
                if proxy and (addresses or self._allowlist.admits_unresolved(target)):
                    return await (proxy.tunnel(target) if scheme == "https" else proxy.connect()), proxy
                if not addresses:
                    raise OSError("the name is unknown")
                return await connect(addresses, target.port or 0), None
        except (*HUNG_UP, CoralError) as error:
            raise Rejection(502, f"Cannot reach {target}: {text.one_line(str(error)) or 'no answer'}") from None

    async def _addresses(self, target: Target) -> Sequence[Address]:
        """Resolve once, so that the answer cannot change between the check and the connection."""
        addresses = [target.address] if target.address else await self._resolve(target.host)
        if not all(self._allowlist.admits(target, address) for address in addresses):
            raise await self._refusal(target, "Its address is not public, and opens only if --allow-host names it.")
        return addresses

    async def _refusal(self, target: Target, reason: str) -> Rejection:
        await in_thread(self._log, str(target), reason)
        return Rejection(403, f"The operator has not opened {target} to agents.")


def _target(authority: str, default_port: int) -> Target:
    if not (target := parse_target(authority)):
        raise Rejection(400, "This is not a valid host.")
    return Target(target.host, target.port or default_port)


def _forwardable(head: h11.Request) -> Headers:
    chunked = any(name == b"transfer-encoding" for name, _ in head.headers)
    dropped = _PER_HOP | {b"content-length"} if chunked else _PER_HOP
    return [*((name, value) for name, value in head.headers if name not in dropped), (b"connection", b"close")]
