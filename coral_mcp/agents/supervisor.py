"""Keeps one `AgentRunner` going for every spawned agent that should be working."""

from collections import defaultdict
from collections.abc import Mapping

import anyio

from coral_mcp.agents.context import RunContext
from coral_mcp.agents.images import AgentImage, ImageCache
from coral_mcp.agents.runner import AgentRunner
from coral_mcp.agents.status import INACTIVE, AgentStatus
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.store.store import Store


async def supervise(context: RunContext, images: Mapping[str, AgentImage]) -> None:
    """Follow the database: each new order for an agent, such as to pause or resume, replaces its runner.

    Never returns. Cancelling it closes the agents' sandboxes.
    """
    cache = ImageCache(context.store, context.backend, images, context.cost_caveats)
    orders: dict[str, int] = {}
    scopes: dict[str, anyio.CancelScope] = {}
    locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    async def run_agent(status: AgentStatus, scope: anyio.CancelScope) -> None:
        with scope:
            async with locks[status.name]:  # Wait until the previous runner has closed its sandbox.
                await AgentRunner(context, cache, status).run()

    async with task_group() as tasks:
        with context.store.changes.watch("orders") as watch:
            while True:
                for status, active in await in_thread(_statuses, context.store):
                    if orders.get(status.name) == status.orders:
                        continue
                    orders[status.name] = status.orders
                    if previous := scopes.pop(status.name, None):
                        previous.cancel()
                    if active:
                        scopes[status.name] = anyio.CancelScope()
                        tasks.start_soon(run_agent, status, scopes[status.name])
                await watch.changed()


def _statuses(store: Store) -> list[tuple[AgentStatus, bool]]:
    with store.transaction():  # A state and its count of orders must be read together.
        return [
            (AgentStatus(store, agent, store.supervision.of(agent.name).orders), agent.state not in INACTIVE)
            for agent in store.agents.all()
            if agent.spawned
        ]
