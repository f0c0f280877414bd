"""Checks at a run's start that this machine can carry it, before any agent is paid for."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from coral_mcp.agents.images import AgentImage
from coral_mcp.concurrency import in_thread
from coral_mcp.run import gpu_plan
from coral_mcp.run.awake import keep_awake
from coral_mcp.run.gpu_plan import GpuPlan
from coral_mcp.sandbox import checks
from coral_mcp.sandbox.gpu_pool import GpuPool
from coral_mcp.sandbox.needs import recipe_for
from coral_mcp.sandbox.protocol import Backend, Progress
from coral_mcp.store import file_system
from coral_mcp.store.store import Store
from coral_mcp.task.spec import TaskSpec


async def plan_gpus(store: Store, pool: GpuPool, agents: int, *, grades_here: bool) -> GpuPlan:
    tasks, begun = await in_thread(lambda: (_specs(store), bool(store.settings.running_since)))
    plan = await gpu_plan.plan(pool, tasks, agents, grades_here=grades_here, begun=begun)

    def remember() -> None:
        store.settings.gpu_agents = plan.room

    if plan.room is not None:
        await in_thread(remember)
    return plan


def _specs(store: Store) -> list[TaskSpec]:
    return [store.tasks.first().spec, *(store.tasks.get(name).spec for name in store.problems.tasks_from(1))]


async def check_sandbox(
    store: Store,
    backend: Backend,
    kits: Mapping[str, AgentImage],
    gpus: GpuPlan,
    progress: Progress,
    *,
    grades_here: bool,
) -> list[str]:
    """Returns lines for the banner. It uses an environment that the run needs anyway, so it builds nothing more."""
    if kits:
        environment = next(iter(kits.values())).environment
    elif grades_here and not await in_thread(store.problems.count):
        task = await in_thread(store.tasks.first)
        environment = await backend.prepare(recipe_for(task.spec, "candidate"), progress)
    else:
        return list(gpus.banner)
    await checks.check_mount(backend, environment, store.folder.path)
    count = gpus.grading or (gpus.agent if kits and gpus.room else 0)
    warning = await checks.check_gpus(backend, environment, count) if count else None
    return [*gpus.banner, *filter(None, [warning])]


async def storage_notes(store: Store) -> list[str]:
    """Lines for the banner. A new run is refused on a network file system, but one that is there may carry on."""
    if kind := await in_thread(file_system.shared_type, store.folder.path):
        return [
            f"This run is on a network file system ({kind}). Opening it from another machine meanwhile can corrupt it. "
            "To be safe, stop it, copy its folder to a local disk and resume the copy."
        ]
    return []


@asynccontextmanager
async def awake_for(kits: Mapping[str, AgentImage]) -> AsyncIterator[list[str]]:
    """Gives lines for the banner. A server that only waits for clients lets the machine sleep."""
    if not kits:
        yield []
        return
    async with keep_awake() as awake:
        yield [f"{awake.found} {awake.fix}".strip()] if awake else []
