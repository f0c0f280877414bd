"""What every request from an agent passes first: authentication, and the limits on its rate and size."""

from dataclasses import dataclass, field

import anyio
from mcp import types
from mcp.server.transport_security import DEFAULT_MAX_REQUEST_BODY_SIZE as MAX_BODY
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from coral_mcp import text
from coral_mcp.concurrency import in_thread
from coral_mcp.rates import TokenBucket
from coral_mcp.run.run import Run
from coral_mcp.run.session import AgentSession
from coral_mcp.task.spec import Limits

BURST_SECONDS = 10
QUEUED_PER_SLOT = 8
"""How many calls may wait for each that may be served at once."""
_TOKEN_ADVICE = "Send an agent's token as 'Authorization: Bearer TOKEN'. 'coral-mcp invite --name NAME' gives one."


class Authentication:
    """Puts the session of the token's agent in `scope["agent_session"]`. Nothing else decides who is calling."""

    def __init__(self, app: ASGIApp, run: Run) -> None:
        self._app = app
        self._run = run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        # One indexed read, which never waits for a writer and costs less than starting a thread.
        session = self._run.agent_with_token(token.strip()) if scheme.lower() == "bearer" else None
        if session is None:
            body = {"error": "invalid_token", "error_description": _TOKEN_ADVICE}
            await JSONResponse(body, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)
            return
        if scope["path"] == "/mcp":  # A hook's request does not show that the CLI has the tools.
            await session.mark_present()
        await self._app({**scope, "agent_session": session}, receive, send)


@dataclass
class _AgentLoad:
    rate: TokenBucket
    slots: anyio.Semaphore
    calls: int = 0
    """Those being served, and those waiting for a slot."""
    warnings: set[str] = field(default_factory=set)


class Throttle:
    """Limits each agent separately, so that one that floods the server delays only itself.

    All routes share an agent's limits. A call within them costs no thread and no query.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._loads: dict[str, _AgentLoad] = {}

    def limit(self, app: ASGIApp) -> ASGIApp:
        async def limited(scope: Scope, receive: Receive, send: Send) -> None:
            session = scope["agent_session"]
            load = self._load_of(session.agent.name)
            if refusal := await self._refusal(session, load, scope):
                await refusal(scope, receive, send)
                return
            load.calls += 1
            try:
                async with load.slots:
                    await self._pace(session, load)
                    await app(scope, receive, send)
            finally:
                load.calls -= 1

        return limited

    def _load_of(self, name: str) -> _AgentLoad:
        if name not in self._loads:
            rate = TokenBucket(self._limits.calls_per_second * BURST_SECONDS, BURST_SECONDS)
            self._loads[name] = _AgentLoad(rate, anyio.Semaphore(self._limits.calls_at_once, fast_acquire=True))
        return self._loads[name]

    async def _pace(self, session: AgentSession, load: _AgentLoad) -> None:
        if wait := load.rate.take(1):
            limit = f"{text.plural(self._limits.calls_per_second, 'call')} a second (limits.calls_per_second)"
            await _warn_once(session, load, f"makes more than {limit}, and is slowed.")
            await anyio.sleep(wait)

    async def _refusal(self, session: AgentSession, load: _AgentLoad, scope: Scope) -> JSONResponse | None:
        slots = self._limits.calls_at_once
        queued = slots * QUEUED_PER_SLOT
        if load.calls >= slots + queued:
            status, advice = 429, "Wait for their answers."
            limit = f"{text.plural(slots, 'call')} at once and {queued:,} waiting (limits.calls_at_once)"
        # The HTTP parser has checked the header. The MCP library cuts off a body of unstated length at the same size.
        elif int(Headers(scope=scope).get("content-length", 0)) > MAX_BODY:
            status, advice = 413, "Write large files to your workspace instead."
            limit = f"{text.size(MAX_BODY)} in one request"
        else:
            return None
        await _warn_once(session, load, f"was refused a call past the limit of {limit}.")
        await anyio.sleep(1 if status == 429 else 0)  # Otherwise being refused would be the quickest way to flood.
        error = {"code": types.INVALID_REQUEST, "message": f"This call is past the limit of {limit}. {advice}"}
        return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status)


async def _warn_once(session: AgentSession, load: _AgentLoad, warning: str) -> None:
    if warning not in load.warnings:
        load.warnings.add(warning)
        await in_thread(session.warn_operator, warning)
