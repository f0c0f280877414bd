"""Passes an agent's model requests to its brand's endpoint, and adds the key on the way."""

import json
import re
import secrets
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import dataclass

import anyio
import h11
import httpx2
from anyio.abc import ByteStream

from coral_mcp import text
from coral_mcp.agents.credentials import Credential
from coral_mcp.agents.traffic import ModelReply, Traffic
from coral_mcp.agents.tunnel import HUNG_UP

MAX_REQUEST = 32 << 20
MAX_IN_FLIGHT = 8
_MAX_ERROR = 64 << 10
_PER_HOP = frozenset(
    b"connection keep-alive te trailer transfer-encoding upgrade expect host content-length content-encoding "
    b"accept-encoding proxy-authorization proxy-authenticate proxy-connection".split()
)
_IDENTIFYING = frozenset((b"authorization", b"cookie", b"set-cookie"))
_SEGMENT = r"[A-Za-z0-9_:@-][A-Za-z0-9_:@.-]*"

Headers = list[tuple[bytes, bytes]]


@dataclass(frozen=True)
class Request:
    target: bytes
    headers: Headers
    body: bytes


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Gateway:
    """One for each agent. It takes one request per connection, so a hang-up always means 'stop this reply'."""

    def __init__(self, credential: Credential, client: httpx2.AsyncClient, traffic: Traffic | None = None) -> None:
        self._traffic = traffic or Traffic()
        self.placeholder = f"coral-placeholder-{secrets.token_hex(16)}"
        """What the sandbox holds in place of the key. Without a network namespace others can reach the listener."""
        self._credential = credential
        self._client = client
        self._header = credential.spec.header.lower().encode()
        paths = "|".join(re.escape(path).replace(r"\*", _SEGMENT) for path in credential.spec.paths)
        self._allowed = re.compile(rf"(?:{paths})(?:\?[A-Za-z0-9_=&.-]*)?".encode())
        self._room = anyio.Semaphore(MAX_IN_FLIGHT)

    async def serve(self, stream: ByteStream) -> None:
        exchange = _Exchange(stream)
        with suppress(*HUNG_UP):
            try:
                head = await exchange.head()
                self._admit(head)
                async with self._room:
                    request = Request(head.target, self._passed_on(head.headers), await exchange.body())
                    await self._answer(request, exchange)
            except Refusal as refusal:
                await exchange.refuse(refusal)

    def _admit(self, head: h11.Request) -> None:
        shown = dict(head.headers).get(self._header, b"")
        if not secrets.compare_digest(shown, (self._credential.spec.prefix + self.placeholder).encode()):
            raise Refusal(401, "This request lacks the key that the agent was started with.")
        if head.method != b"POST" or not self._allowed.fullmatch(head.target):
            raise Refusal(403, f"Only POST to {', '.join(self._credential.spec.paths)} is passed on.")

    async def _answer(self, request: Request, exchange: "_Exchange") -> None:
        failure = None
        async with anyio.create_task_group() as group:
            group.start_soon(exchange.cancel_on_hang_up, group.cancel_scope)
            try:
                with self._traffic.request():
                    await self._forward(request, exchange)
            except httpx2.HTTPError as error:
                failure = text.one_line(str(error)) or type(error).__name__
            except HUNG_UP:
                pass
            group.cancel_scope.cancel()
        if failure:
            self._traffic.report(ModelReply(502, error=failure))
            advice = f"Check the network, and {self._credential.spec.url_variable} on the host."
            raise Refusal(502, f"Cannot reach {self._credential.origin} ({failure}). {advice}")

    async def _forward(self, request: Request, exchange: "_Exchange") -> None:
        """Every paid request and every byte of its reply passes through here."""
        credential = self._credential
        url = credential.url.copy_with(raw_path=credential.url.raw_path.rstrip(b"/") + request.target)
        headers = [*request.headers, (self._header, (credential.spec.prefix + credential.key).encode())]
        async with self._client.stream("POST", url, headers=headers, content=request.body) as reply:
            returned = [(name, self._without_key(value)) for name, value in self._passed_on(reply.headers.raw)]
            if reply.is_success:
                self._traffic.report(ModelReply(reply.status_code))
            await exchange.begin(reply.status_code, returned)
            async for data in reply.aiter_bytes() if reply.is_success else self._error_body(reply):
                await exchange.send(h11.Data(data))
            await exchange.send(h11.EndOfMessage())

    async def _error_body(self, reply: httpx2.Response) -> AsyncIterator[bytes]:
        """Some endpoints quote the key that they turned down."""
        body = b""
        async for data in reply.aiter_bytes():
            body = body + data if len(body) < _MAX_ERROR else body
        body = self._without_key(body)
        self._traffic.report(ModelReply(reply.status_code, error=body[:2000].decode(errors="replace")))
        yield body

    def _without_key(self, data: bytes) -> bytes:
        key = self._credential.key.encode()
        # A local server's stand-in for a key, such as 'x', is no secret, and replacing it would garble the reply.
        return data.replace(key, b"[key]") if len(key) >= 8 else data

    def _passed_on(self, headers: Iterable[tuple[bytes, bytes]]) -> Headers:
        dropped = _PER_HOP | _IDENTIFYING | {self._header}
        return [(name, value) for name, value in headers if name.lower() not in dropped]


class _Exchange:
    """One HTTP request from the sandbox, and its answer."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._http = h11.Connection(h11.SERVER)

    async def head(self) -> h11.Request:
        event = await self._next()
        if not isinstance(event, h11.Request):
            raise anyio.EndOfStream
        return event

    async def body(self) -> bytes:
        if self._http.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := await self._next(), h11.Data):
            body += event.data
            if len(body) > MAX_REQUEST:
                raise Refusal(413, f"The request is larger than the limit of {text.size(MAX_REQUEST)}.")
        return bytes(body)

    async def begin(self, status: int, headers: Headers) -> None:
        await self.send(h11.Response(status_code=status, headers=[*headers, (b"connection", b"close")]))

    async def send(self, event: h11.Event) -> None:
        try:
            data = self._http.send(event)
        except h11.LocalProtocolError as error:  # The request was of a kind that cannot take this answer.
            raise anyio.BrokenResourceError from error
        await self._stream.send(data or b"")

    async def refuse(self, refusal: Refusal) -> None:
        """In the middle of a reply, it is the missing end that tells the client."""
        if self._http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return
        error = {"type": "error", "error": {"type": "gateway_error", "message": f"coral-mcp: {refusal}"}}
        await self.begin(refusal.status, [(b"content-type", b"application/json")])
        await self.send(h11.Data(json.dumps(error).encode()))
        await self.send(h11.EndOfMessage())
        with anyio.move_on_after(10):  # Closing on a client that is still sending would cost it the answer.
            async for _ in self._stream:
                pass

    async def cancel_on_hang_up(self, scope: anyio.CancelScope) -> None:
        with suppress(*HUNG_UP):
            async for _ in self._stream:
                pass
        scope.cancel()

    async def _next(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self._stream.receive())
        except h11.RemoteProtocolError:
            raise Refusal(400, "This is no valid HTTP request.") from None
        return event
