"""Turns a task's settings into the recipe and the spec of an agent's, a candidate's or a grader's sandbox."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from coral_mcp.sandbox.protocol import Environment, Program, Recipe, Resources, SandboxSpec, SystemRecipe
from coral_mcp.task.spec import GB, TaskSpec

Role = Literal["agent", "candidate", "grader"]
_GUESTS: dict[Role, str] = {"agent": "relay", "candidate": "candidate", "grader": "grade"}


def sandbox_spec(task: TaskSpec, role: Role, environment: Environment) -> SandboxSpec:
    """With the task's limits and data folders. Callers add what is theirs with `dataclasses.replace`."""
    folders = tuple(Path(data.path) for data in task.data.values())
    env = {data_variable(name): data.path for name, data in task.data.items()}
    return SandboxSpec(
        environment, _GUESTS[role], resources_for(task, role), read_only=folders, env=env, for_agent=role == "agent"
    )


def with_grader_folder(spec: SandboxSpec, folder: Path) -> SandboxSpec:
    return replace(spec, read_only=(*spec.read_only, folder), env={**spec.env, "CORAL_GRADER": str(folder)})


def recipe_for(task: TaskSpec, role: Role, programs: tuple[Program, ...] = ()) -> Recipe:
    """`task` must come from a run, so that its `dockerfile` is the run's own copy."""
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
    # Tight limits are meant for candidates, not for the grader or agents' CLIs.
    generous = replace(shared, memory=max(limits.memory, 4 * GB), processes=max(limits.processes, 1024))
    generous = replace(generous, disk=max(limits.disk, 2 * GB))
    if role == "grader":
        return replace(generous, cpus=None, gpus=0)
    return replace(generous, **task.agent_limits.model_dump(exclude_none=True, exclude={"files", "output"}))
