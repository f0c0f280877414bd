"""What a task asks for each kind of sandbox."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from coral_mcp.sandbox.protocol import Environment, Program, Recipe, Resources, SandboxSpec, SystemRecipe
from coral_mcp.task.spec import GB, TaskSpec

Role = Literal["agent", "candidate", "grader"]
_GUESTS: dict[Role, str] = {"agent": "relay", "candidate": "candidate", "grader": "grade"}


def sandbox_spec(task: TaskSpec, role: Role, environment: Environment) -> SandboxSpec:
    """With the task's limits and data folders. Callers add what is theirs with `dataclasses.replace`."""
    folders = tuple(Path(path) for path in task.data.values())
    env = {data_variable(name): path for name, path in task.data.items()}
    return SandboxSpec(
        environment, _GUESTS[role], resources_for(task, role), read_only=folders, env=env, for_agent=role == "agent"
    )


def recipe_for(task: TaskSpec, role: Role, programs: tuple[Program, ...] = ()) -> Recipe:
    """Takes the spec of a run's task, whose `dockerfile` is the run's own copy."""
    own = task.grader.requirements if role == "grader" else ()
    system = SystemRecipe(task.image, Path(task.dockerfile) if task.dockerfile else None, task.setup, task.programs)
    return Recipe((*task.requirements, *own), programs, system)


def data_variable(name: str) -> str:
    return f"CORAL_DATA_{name.upper()}"


def resources_for(task: TaskSpec, role: Role) -> Resources:
    limits = task.limits
    shared = Resources(limits.memory, limits.disk, limits.processes, limits.cpus, limits.gpus)
    if role == "candidate":
        return shared
    # A task that holds candidates to little does not mean to starve its grader, or its agents' CLIs.
    roomy = replace(shared, memory=max(limits.memory, 4 * GB), processes=max(limits.processes, 1024))
    roomy = replace(roomy, disk=max(limits.disk, 2 * GB))
    if role == "grader":
        return replace(roomy, cpus=None, gpus=0)
    return replace(roomy, **task.agent_limits.model_dump(exclude_none=True, exclude={"files", "output"}))
