"""Keeps one `AgentRunner` going for every spawned agent that should be working."""

from collections import defaultdict
from collections.abc import Mapping

import anyio

from coral_mcp.agents.context import RunContext
from coral_mcp.agents.images import AgentImage, ImageCache
from coral_mcp.agents.runner import AgentRunner
from coral_mcp.agents.status import INACTIVE, AgentStatus
from coral_mcp.concurrency import in_thread, task_group


async def supervise(context: RunContext, images: Mapping[str, AgentImage]) -> None:
    """Never returns. Cancelling it closes the agents' sandboxes."""
    await Supervisor(context, images).run()


class Supervisor:
    """Follows the database: each new order for an agent, such as to pause or resume, replaces its runner."""

    def __init__(self, context: RunContext, images: Mapping[str, AgentImage]) -> None:
        self._context = context
        self._images = ImageCache(context.store, context.backend, images, context.cost_caveats)
        self._orders: dict[str, int] = {}
        self._scopes: dict[str, anyio.CancelScope] = {}
        self._locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    async def run(self) -> None:
        async with task_group() as tasks:
            with self._context.store.changes.watch("orders") as watch:
                while True:
                    for status, active in await in_thread(self._statuses):
                        if self._orders.get(status.name) == status.orders:
                            continue
                        self._orders[status.name] = status.orders
                        if previous := self._scopes.pop(status.name, None):
                            previous.cancel()
                        if active:
                            scope = self._scopes[status.name] = anyio.CancelScope()
                            tasks.start_soon(self._run_agent, status, scope)
                    await watch.changed()

    async def _run_agent(self, status: AgentStatus, scope: anyio.CancelScope) -> None:
        with scope:
            async with self._locks[status.name]:  # Wait until the previous runner has closed its sandbox.
                await AgentRunner(self._context, self._images, status).run()

    def _statuses(self) -> list[tuple[AgentStatus, bool]]:
        store = self._context.store
        with store.transaction():  # A state and its count of orders must be read together.
            return [
                (AgentStatus(store, agent, store.supervision.of(agent.name).orders), agent.state not in INACTIVE)
                for agent in store.agents.all()
                if agent.spawned
            ]
