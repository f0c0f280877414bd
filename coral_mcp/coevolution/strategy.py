"""Takes an agent's answer to a step, with its draft, and tells the supervisor who has a step to do."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from coral_mcp.agents.brands import load_brand
from coral_mcp.agents.context import Assignments
from coral_mcp.agents.population import AgentSpec
from coral_mcp.agents.presence import Presence
from coral_mcp.coevolution import steps
from coral_mcp.coevolution.context import Context
from coral_mcp.coevolution.meeting import answer_in
from coral_mcp.coevolution.settings import CoevolutionSettings, evolution_of, revised
from coral_mcp.coevolution.tables import Problem
from coral_mcp.errors import CoralError, Refused
from coral_mcp.guest.kit.answers import ANSWER_FILE, MAX_ANSWER
from coral_mcp.run import budget, create, members, submit
from coral_mcp.run.submit import Edit, snapshot
from coral_mcp.run.workspaces import Workspaces
from coral_mcp.store.agents import Agent
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.settings import StopReason
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask


def answer_step(
    store: Store,
    workspaces: Workspaces,
    rules: CoevolutionSettings,
    name: str,
    reference: str,
    given: steps.Answer,
    final: str,
    edits: Sequence[Edit],
) -> None:
    """`final` is the answer to a problem that has a hidden one."""
    agent = store.agents.get(name)
    step = steps.own_step(store, agent, reference)
    if step.state == "open" and step.phase in steps.DRAFTING:
        problem = store.problems.of_task(agent.task)
        if not (problem and problem.kind == "answer"):
            with workspaces.lock(agent):
                tree, _ = snapshot(store, workspaces, agent, edits, None)
            given = replace(given, tree=tree, parent=store.agents.workspace(agent).parent)
        elif step.phase != "part":
            seed = store.attempts.get(store.tasks.get(agent.task).seed)
            tree, _ = snapshot(store, workspaces, agent, [Edit(ANSWER_FILE, final.strip())], seed)
            if not answer_in(store, tree):
                raise Refused(f"This step needs 'answer': the final answer alone, in up to {MAX_ANSWER:,} bytes.")
            given = replace(given, tree=tree, parent=seed.number)
    steps.answer(store, rules, agent, reference, given)


class StepAssignments(Assignments):
    """The supervisor's view of a co-evolving run."""

    def __init__(self, store: Store, workspaces: Workspaces, on_stream: bool) -> None:
        self._store = store
        self._workspaces = workspaces
        self.on_call = on_stream

    def current(self, name: str) -> int | None:
        step = self._store.meetings.open_step(name)
        return step.id if step else None

    def prompt(self, agent: Agent) -> str:
        return steps.current(self._store, agent)

    def prepare(self, name: str) -> None:
        if self.on_call:
            self._workspaces.finish_reset(name)

    def completed(self, name: str) -> int:
        return self._store.meetings.last_answered(name)

    def excuse(self, name: str, seconds: float) -> None:
        self._store.pool.update(name, excused_until=time.time() + seconds)


# Joins co-evolution to a run: its settings, and the things that it needs the run to do.


def configure(store: Store, changes: Mapping[str, Any] | None) -> None:
    """None leaves the run as it is. Anything else switches co-evolution on, for good."""
    if changes is not None:
        store.settings.coevolution = revised(evolution_of(store), changes).model_dump()


def check_population(store: Store, wanted: list[AgentSpec]) -> None:
    rules = evolution_of(store)
    if rules and rules.max_size and len(wanted) > rules.max_size:
        raise CoralError(f"The pool has {len(wanted)} agents, and max_size is {rules.max_size}. Change one of them.")
    if store.problems.count() and store.settings.budget.target is not None:
        raise CoralError("A stream has no one score to reach. Leave out --target.")


def context_of(store: Store, workspaces: Workspaces, presence: Presence | None = None) -> Context | None:
    if (rules := evolution_of(store)) is None:
        return None
    on_stream = bool(store.problems.count())
    return Context(store, rules, _Host(store, workspaces), on_stream, presence or Presence(store.changes))


class _Host:
    def __init__(self, store: Store, workspaces: Workspaces) -> None:
        self._store = store
        self._workspaces = workspaces
        self._prompted: dict[str, bool] = {}

    def task_for(self, problem: Problem) -> StoredTask:
        return self._store.tasks.get(problem.task) if problem.task else create.add_problem(self._store, problem)

    def seat(self, agent: Agent, task: StoredTask) -> None:
        self._workspaces.reset(agent, task)
        self._store.agents.update(agent.name, task=task.name, conversation=None)
        if agent.spawned and agent.state not in ("paused", "removed", "parked"):
            self._store.supervision.order(agent.name, "starting")

    def submit(self, agent: str, title: str, parent: int, tree: str) -> Attempt | None:
        try:
            return submit.for_team(self._store, agent, title, self._store.attempts.get(parent), tree)
        except Refused:
            return None

    def spawn(self, like: Agent, persona: str, start_from: Attempt | None) -> Agent:
        (agent,) = members.spawn(self._store, [AgentSpec(like.brand, like.model, persona, like.options)])
        if start_from:
            self._workspaces.reset(agent, self._store.tasks.get(agent.task), start_from)
        return agent

    def takes_prompts(self, agent: Agent) -> bool:
        if agent.spawned and agent.brand not in self._prompted:
            self._prompted[agent.brand] = load_brand(agent.brand, self._store.folder).takes_prompts
        return not agent.spawned or self._prompted[agent.brand]

    def finish(self, reason: StopReason) -> None:
        budget.finish(self._store, reason)
