"""Divides this machine's GPUs between grading and spawned agents, and refuses what cannot fit."""

from collections.abc import Sequence
from dataclasses import dataclass

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.sandbox.gpu_pool import GpuPool
from coral_mcp.sandbox.needs import resources_for
from coral_mcp.store.store import Store
from coral_mcp.task.spec import TaskSpec


@dataclass(frozen=True)
class GpuPlan:
    grading: int = 0
    """GPUs of each grading on this machine."""
    agent: int = 0
    room: int | None = None
    """How many agents can have GPUs, if they want any."""
    banner: tuple[str, ...] = ()


async def plan(pool: GpuPool, tasks: Sequence[TaskSpec], agents: int, *, grades_here: bool, begun: bool) -> GpuPlan:
    """The task of a run that has `begun` cannot be changed, so its agents go without GPUs rather than be refused."""
    grading = max(task.limits.gpus for task in tasks) if grades_here else 0
    each = max(resources_for(task, "agent").gpus for task in tasks)
    if not (grading or each):
        return GpuPlan()
    if grading:
        await pool.reserve_for_grading(grading)
    machine = await pool.describe()
    room = pool.for_agents() // each if each else None
    banner = [machine, *([f"Each grading gets {grading} to itself."] if grading else [])]
    if room is not None and agents > room:
        if not begun:
            raise CoralError(f"{_need(agents, each, grading)} {machine} {_fixes(room)}")
        pool.agents_may_go_without = True
        banner.append(f"That is too few for all agents, so {agents - room} of the {agents} will have none.")
    elif each and agents:
        banner.append(f"Each agent has {each} to itself, and there is room for {room}.")
    return GpuPlan(grading, each, room, (" ".join(banner),))


def check_room(store: Store, agents: int) -> None:
    """For a command that adds agents, which may not see the GPUs that the run's server does."""
    if (room := store.settings.gpu_agents) is not None and agents > room:
        raise CoralError(
            f"Nothing was added. This run has GPUs for {text.plural(room, 'agent')} besides grading, "
            f"and that would make {agents}. Pause or remove some first."
        )


def _need(agents: int, each: int, grading: int) -> str:
    parts = f"{each} for {'the agent' if agents == 1 else f'each of {agents} agents'}"
    if grading:
        parts += f", and {grading} kept for grading, since an agent holds its own while it waits for a grade"
    return f"This run needs {text.plural(agents * each + grading, 'GPU')}: {parts}."


def _fixes(room: int) -> str:
    fewer = f"Spawn at most {text.plural(room, 'agent')}, or give" if room else "Give"
    return f"{fewer} agents no GPU, with this line in task.yaml:\n  agent_limits: {{gpus: 0}}"
