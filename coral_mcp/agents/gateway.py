"""Takes an agent's model requests from its sandbox, and hands those that it may make to the model client."""

import secrets
from contextlib import suppress

import anyio
import h11
import httpx2
from anyio.abc import ByteStream

from coral_mcp.agents.credentials import Credential
from coral_mcp.agents.exchange import HUNG_UP, Exchange, Rejection
from coral_mcp.agents.meter import Meter
from coral_mcp.agents.model_client import ModelClient, Request
from coral_mcp.agents.traffic import Traffic
from coral_mcp.concurrency import task_group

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
                    request = Request(head.target, list(head.headers), await exchange.body(MAX_REQUEST))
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
