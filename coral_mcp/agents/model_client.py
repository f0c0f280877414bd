"""The one way to a model, for agents and the judge: it checks, signs and meters a request, and says how it went."""

import re
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import Protocol

import anyio
import httpx2

from coral_mcp import text
from coral_mcp.agents.credentials import Credential
from coral_mcp.agents.exchange import Headers, Rejection
from coral_mcp.agents.faults import ModelReply, own_failure, status_for
from coral_mcp.agents.meter import Meter, Tab, Unpriced
from coral_mcp.agents.model_replies import Reading
from coral_mcp.agents.request_keys import reroutes
from coral_mcp.agents.signers import SigningError
from coral_mcp.agents.traffic import Traffic
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError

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
class Request:
    target: bytes
    headers: Headers
    body: bytes


class Receiver(Protocol):
    """Takes a reply as it arrives."""

    async def begin(self, status: int, headers: Headers) -> None: ...

    async def write(self, data: bytes) -> None: ...


@dataclass
class _Outcome:
    """What is known so far of one request's fate."""

    model: str = ""
    reading: Reading | None = None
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

    async def send(self, request: Request, receiver: Receiver) -> None:
        """Raises `Rejection` if the request is refused here, or the endpoint gives no whole reply."""
        outcome = _Outcome()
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
    async def _metered(self, request: Request, outcome: _Outcome) -> AsyncIterator[Request]:
        meter = self._meter
        asked = await in_thread(meter.read, request.target.decode(), request.body)
        headers = [(name, value) for name, value in self._passed_on(request.headers) if not _steers(name)]
        request = Request(request.target, [*headers, (b"content-type", b"application/json")], asked.body)
        if asked.free:
            yield request
            return
        # Parallel requests would all pass the cap before the cost of any of them was known.
        async with self._one_at_a_time if await in_thread(meter.capped) else nullcontext():
            outcome.model = asked.model
            tab = await in_thread(meter.open, asked)
            outcome.reading, began = Reading(asked.api), time.monotonic()
            try:
                yield request
            except (*_NEVER_SENT, CoralError):
                outcome.billed = False
                raise
            finally:
                with anyio.CancelScope(shield=True):
                    await in_thread(_close, meter, tab, outcome, time.monotonic() - began)

    async def _forward(self, request: Request, receiver: Receiver, outcome: _Outcome) -> None:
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
    async def _reply_to(self, request: Request) -> AsyncIterator[httpx2.Response]:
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

    def _report(self, outcome: _Outcome) -> None:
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


def _close(meter: Meter, tab: Tab, outcome: _Outcome, seconds: float) -> None:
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
