"""What the gateway sees of an agent's model requests, for its supervisor to act on."""

import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import Protocol

import anyio
import h11
import httpx2
from anyio.abc import ByteStream

from coral_mcp import text
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.errors import CoralError
from coral_mcp.gateway.credentials import Credential
from coral_mcp.gateway.exchange import HUNG_UP, Exchange, Headers, Rejection
from coral_mcp.gateway.faults import ModelReply, own_failure, status_for
from coral_mcp.gateway.meter import Meter, PendingCharge, Unpriced
from coral_mcp.gateway.replies import ReplyParser
from coral_mcp.gateway.requests import reroutes
from coral_mcp.gateway.tokens import SigningError


class Traffic:
    """Lives on the event loop. Of the requests that the gateway refuses, only those without a price show here."""

    def __init__(self) -> None:
        self.in_flight = 0
        self._listeners: list[Callable[[ModelReply], None]] = []

    @contextmanager
    def request(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    def report(self, reply: ModelReply) -> None:
        for listener in self._listeners:
            listener(reply)

    @contextmanager
    def listening(self, listener: Callable[[ModelReply], None]) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)


# The one way to a model, for agents and the judge: it checks, signs and meters a request, and says how it went.


_MAX_ERROR = 64 << 10
_PER_HOP = frozenset(
    b"connection keep-alive te trailer transfer-encoding upgrade expect host content-length content-encoding "
    b"accept-encoding proxy-authorization proxy-authenticate proxy-connection cookie set-cookie".split()
)
# These could make the endpoint read a request, or write its reply, otherwise than the meter does.
_RESHAPING = frozenset((b"content-type", b"x-goog-fieldmask", b"x-http-method-override"))
_LISTS = frozenset(("anthropic-beta",))
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, httpx2.LocalProtocolError)


@dataclass(frozen=True)
class HttpRequest:
    target: bytes
    headers: Headers
    body: bytes


class Receiver(Protocol):
    """Takes a reply as it arrives."""

    async def begin(self, status: int, headers: Headers) -> None: ...

    async def write(self, data: bytes) -> None: ...


@dataclass
class _RequestState:
    """What is known so far of one request's fate."""

    model: str = ""
    reading: ReplyParser | None = None
    reply: ModelReply | None = None
    billed: bool = True
    reported: bool = False


class ModelClient:
    def __init__(self, credential: Credential, http: httpx2.AsyncClient, traffic: Traffic, meter: Meter) -> None:
        self.credential = credential
        self._http = http
        self._traffic = traffic
        self._meter = meter
        self._one_at_a_time = anyio.Lock()

    async def send(self, request: HttpRequest, receiver: Receiver) -> None:
        """Raises `Rejection` if the request is refused here, or the endpoint gives no whole reply."""
        outcome = _RequestState()
        try:
            async with self._metered(request, outcome) as checked:
                with self._traffic.request():
                    await self._forward(checked, receiver, outcome)
        except httpx2.HTTPError as error:
            failure = text.one_line(self._quoted(str(error).encode()) or type(error).__name__)
            variable = self.credential.spec.url_variable or "the provider's address"
            problem = f"Cannot reach {self.credential.origin} ({failure})."
            outcome.reply = own_failure(502, f"{problem} Check the network, and {variable} on the host.")
            raise Rejection(502, outcome.reply.error) from None
        except Unpriced as refusal:
            self._traffic.report(ModelReply(refusal.status, outcome.model, str(refusal), kind="price"))
            raise
        except CoralError as error:
            outcome.reply = own_failure(503 if isinstance(error, SigningError) else 401, str(error))
            raise Rejection(outcome.reply.status, str(error)) from None
        finally:
            self._report(outcome)

    @asynccontextmanager
    async def _metered(self, request: HttpRequest, outcome: _RequestState) -> AsyncIterator[HttpRequest]:
        meter = self._meter
        asked = await in_thread(meter.read, request.target.decode(), request.body)
        headers = [(name, value) for name, value in self._passed_on(request.headers) if not _steers(name)]
        request = HttpRequest(request.target, [*headers, (b"content-type", b"application/json")], asked.body)
        if asked.free:
            yield request
            return
        # Parallel requests would all pass the cap before the cost of any of them was known.
        async with self._one_at_a_time if await in_thread(meter.capped) else nullcontext():
            outcome.model = asked.model
            tab = await in_thread(meter.open, asked)
            outcome.reading, began = ReplyParser(asked.api), time.monotonic()
            try:
                yield request
            except (*_NEVER_SENT, CoralError):
                outcome.billed = False
                raise
            finally:
                with anyio.CancelScope(shield=True):
                    await in_thread(_close, meter, tab, outcome, time.monotonic() - began)

    async def _forward(self, request: HttpRequest, receiver: Receiver, outcome: _RequestState) -> None:
        """Every paid request and every byte of its reply passes through here."""
        redact = self.credential.redact
        async with self._reply_to(request) as reply:
            outcome.billed = reply.is_success
            outcome.reply = ModelReply(reply.status_code, retry_after=_retry_after(reply.headers))
            returned = [(name, redact(value)) for name, value in self._passed_on(reply.headers.raw)]
            if not reply.is_success:
                body = redact(await _error_body(reply))
                outcome.reply = replace(outcome.reply, error=self._quoted(body))
                self._report(outcome)
                await receiver.begin(reply.status_code, returned)
                await receiver.write(body)
                return
            await receiver.begin(reply.status_code, returned)
            async for data in reply.aiter_bytes():
                if outcome.reading:
                    outcome.reading.feed(data)
                failed = outcome.reading and outcome.reading.error
                if failed:
                    self._report(outcome)  # A CLI may exit as soon as it reads this.
                # A body that is not streamed is parsed only at its end. In a model's own text, the quotes are escaped.
                await receiver.write(redact(data) if failed or b'"error"' in data else data)
                if outcome.reading and outcome.reading.written > self._meter.max_written:
                    return
            if outcome.reading:
                outcome.reading.end()
                if not (outcome.reading.finished or outcome.reading.complete):
                    outcome.reply = own_failure(502, "The reply broke off, or is not in the form of this API.")
                self._report(outcome)

    @asynccontextmanager
    async def _reply_to(self, request: HttpRequest) -> AsyncIterator[httpx2.Response]:
        """A cloud's token can be withdrawn before it runs out, so one that is refused is replaced once."""
        credential = self.credential
        url = credential.address(request.target)
        for is_last in (credential.signer is None, True):
            own = await credential.headers(url, request.body)
            # The CLI's body may rely on its own betas, so the user's are added to them.
            headers = [(name, it) for name, it in request.headers if name.lower().decode() not in own.keys() - _LISTS]
            headers += [(name.encode(), value.encode()) for name, value in own.items()]
            async with self._http.stream("POST", url, headers=headers, content=request.body) as reply:
                if not credential.drop_if_refused(reply) or is_last:
                    yield reply
                    return

    def _report(self, outcome: _RequestState) -> None:
        reply, reading = outcome.reply, outcome.reading
        if outcome.reported or not (reply and reading):  # A request that only counts tokens says nothing of the model.
            return
        outcome.reported = True
        if error := self._quoted(reading.error.encode()):
            reply = replace(reply, status=status_for(error), error=error, kind=None)
        context = bill.tokens.context if (bill := reading.bill) else None
        self._traffic.report(replace(reply, model=outcome.model, context_tokens=context))

    def _quoted(self, data: bytes) -> str:
        return self.credential.redact(data)[:4000].decode(errors="replace")

    def _passed_on(self, headers: Iterable[tuple[bytes, bytes]]) -> Headers:
        dropped = _PER_HOP | self.credential.key_headers
        return [(name, value) for name, value in headers if name.lower() not in dropped]


def _steers(header: bytes) -> bool:
    return header.lower() in _RESHAPING or header.lower().startswith(b"x-amz-") or reroutes(header)


async def _error_body(reply: httpx2.Response) -> bytes:
    body = b""
    async for data in reply.aiter_bytes():
        body = body + data if len(body) < _MAX_ERROR else body
    return body


def _close(meter: Meter, tab: PendingCharge, outcome: _RequestState, seconds: float) -> None:
    if outcome.billed and outcome.reading:
        meter.settle(tab, outcome.reading, seconds)
    else:
        meter.cancel(tab)


def _retry_after(headers: httpx2.Headers) -> float | None:
    given = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", given):
        return float(given)
    try:
        return max(parsedate_to_datetime(given).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None


# Takes an agent's model requests from its sandbox, and hands those that it may make to the model client.


MAX_REQUEST = 32 << 20
MAX_IN_FLIGHT = 8


class Gateway:
    """One for each agent. It takes one request per connection, so a hang-up always means 'stop this reply'."""

    def __init__(self, credential: Credential, http: httpx2.AsyncClient, traffic: Traffic, meter: Meter) -> None:
        self.placeholder = f"coral-placeholder-{secrets.token_hex(16)}"
        """What the sandbox holds in place of the key. Without a network namespace others can reach the listener."""
        self._credential = credential
        self._client = ModelClient(credential, http, traffic, meter)
        self._room = anyio.Semaphore(MAX_IN_FLIGHT)

    async def serve(self, stream: ByteStream) -> None:
        exchange = Exchange(stream)
        with suppress(*HUNG_UP):
            try:
                head = await exchange.head()
                self._admit(head)
                async with self._room:
                    request = HttpRequest(head.target, list(head.headers), await exchange.body(MAX_REQUEST))
                    async with task_group() as group:
                        group.start_soon(exchange.cancel_on_hang_up, group.cancel_scope)
                        await self._client.send(request, exchange)
                        await exchange.send(h11.EndOfMessage())
                        group.cancel_scope.cancel()
            except Rejection as rejection:
                await exchange.reject(rejection)

    def _admit(self, head: h11.Request) -> None:
        if not self._credential.is_shown(self.placeholder, head.headers):
            raise Rejection(401, "This request lacks the key that the agent was started with.")
        if head.method != b"POST" or not self._credential.allows(head.target):
            raise Rejection(403, f"Only POST to {', '.join(self._credential.spec.paths)} is passed on.")
