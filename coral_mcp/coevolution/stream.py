"""Co-evolution on a stream: one team for each problem in turn, and sandboxes only for the members at work."""

import tempfile
from dataclasses import replace
from pathlib import Path

from coral_mcp.agents.status import INACTIVE
from coral_mcp.coevolution import lifecycle, membership, rounds
from coral_mcp.coevolution.formulas import TEAM_SIZE
from coral_mcp.coevolution.meeting import MeetingState
from coral_mcp.coevolution.meeting_tables import Problem
from coral_mcp.coevolution.pool import LivePool, Pool
from coral_mcp.coevolution.settings import CoevolutionSettings
from coral_mcp.run import budget
from coral_mcp.run.create import add_task
from coral_mcp.store.settings import Sharing, StopReason
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask
from coral_mcp.task.streams.definitions import task_of
from coral_mcp.task.streams.load import Stream


def add_stream(store: Store, stream: Stream) -> None:
    """Fill a new run with a stream's problems."""
    store.settings.stream = {"name": stream.name, "file": str(stream.file)}
    store.settings.coevolution = CoevolutionSettings().model_dump()
    # Members share only through teams and dreams. Otherwise, choosing who is taught an insight would mean nothing.
    store.settings.sharing = Sharing(attempts=False, workspaces=False, notes=False, skills=False, messages=False)
    pool = Pool(store)
    for number, each in enumerate(stream.problems, 1):
        task = add_task(store, each.source, also_hidden=stream.hidden).name if each.source else None
        problem = Problem(number, each.name, each.niche, each.kind, each.definition, task, each.worst, each.best)
        pool.problems.add(problem)
        if number == 1:  # A run always has a first task.
            _task_for(pool, problem)


def begin_meeting(pool: LivePool) -> bool:
    """Begin the round for the next problem, or finish the run. Return whether a round began."""
    if (problem := pool.problems.next_unrewarded()) is None:
        budget.finish(pool.store, StopReason.STREAM_FINISHED)
        return False
    if (available := len(membership.available(pool))) < (quorum := _quorum(pool)):
        _announce_wait(pool, available, quorum)
        return False
    lifecycle.review_if_due(pool)
    task = _task_for(pool, problem)
    return rounds.begin(pool, task, problem.niche, task.spec.description, problem.number)


def rest_idle_members(pool: Pool, state: MeetingState | None) -> None:
    """Stop the sandboxes of members outside the team. The team keeps its own between steps, for background jobs."""
    at_work = {step.agent for step in state.open_steps} if state else set()
    if state and state.meeting.phase != "verify":
        at_work.update(state.present)
    for agent in pool.store.agents.all():
        if agent.spawned and agent.name not in at_work and agent.state not in INACTIVE:
            pool.store.supervision.override_state(agent.name, "resting")


def reason_for_wait(pool: Pool) -> str:
    """Why the first round has not begun, or an empty string."""
    return "" if pool.meetings.last("round") else pool.store.settings.quorum_wait


def _task_for(pool: Pool, problem: Problem) -> StoredTask:
    """A problem with a hidden answer or hidden cases gets its task only when its turn comes."""
    store = pool.store
    if problem.task:
        return store.tasks.get(problem.task)
    with tempfile.TemporaryDirectory(prefix="coral-problem-") as scratch:
        source = task_of(problem.name, problem.kind, problem.definition, Path(pool.stream["file"]), Path(scratch))
        task = add_task(store, replace(source, users_own=False))
    pool.problems.set_task(problem.number, task.name)
    return task


def _quorum(pool: Pool) -> int:
    """Outside clients join one by one, and the first should not have the stream to itself."""
    if pool.meetings.last("round"):
        return 1
    return pool.settings.quorum or (1 if any(agent.spawned for agent in pool.store.agents.all()) else TEAM_SIZE)


def _announce_wait(pool: Pool, available: int, quorum: int) -> None:
    reason = f"The first round waits for {quorum} members, and has {available}."
    message = f"{reason} To start with fewer: --set quorum={available}"
    if available and message != reason_for_wait(pool):
        pool.store.settings.quorum_wait = message
        pool.store.events.add("run", message)
