"""Moves co-evolution on whenever something changes. All of its state is rows, so a restart loses nothing."""

import math
import sqlite3
import time

import anyio
import pygit2

from coral_mcp import pauses
from coral_mcp.coevolution import attendance, dreams, insights, membership, open_ended, rounds, stream
from coral_mcp.coevolution.context import Context
from coral_mcp.coevolution.meeting import MeetingState, miss
from coral_mcp.coevolution.tables import Step
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError
from coral_mcp.log import log

STORAGE_PAUSE = 5


async def evolve(context: Context) -> None:
    """Never returns."""
    with context.store.changes.watch("run", "agents", "attempts", "meetings", "pool") as watch:
        while True:
            try:
                due = await in_thread(advance, context)
            except (OSError, sqlite3.OperationalError, pygit2.GitError, CoralError) as error:  # A full disk may pass.
                log.warning("Co-evolution cannot go on yet: %s", error)
                due = time.time() + STORAGE_PAUSE
            with anyio.move_on_after(due - time.time()):
                await watch.changed()


def advance(context: Context) -> float:
    """Do all that can be done, in one transaction. Returns when to look again if nothing changes."""
    store = context.store
    with store.transaction():
        attendance.find_departures(context)
        while _move(context):
            pass
        if store.settings.state != "running":
            return math.inf
        sitting = _current(context)
        if context.on_stream:
            stream.rest_the_idle(context, sitting)
        if sitting:
            return min((_deadline(context, step) for step in sitting.open_steps), default=math.inf)
        returns = (each.excused_until for each in store.pool.memberships().values())
        return min((each for each in returns if each > time.time()), default=math.inf)


def _move(context: Context) -> bool:
    if not context.on_stream:
        open_ended.settle(context)
    if sitting := _current(context):
        (rounds.settle if sitting.meeting.kind == "round" else insights.settle)(sitting)
    if context.store.settings.state != "running":
        return False
    if (sitting := _current(context)) is None:
        return (stream.call_a_meeting if context.on_stream else open_ended.call_a_meeting)(context)
    if sitting.open_steps:
        overdue = [step for step in sitting.open_steps if _deadline(context, step) <= time.time()]
        for step in overdue:
            miss(context, step)
        return bool(overdue)
    if (attempt := sitting.attempt) and attempt.status == "pending":
        return False
    return (rounds.move_on if sitting.meeting.kind == "round" else dreams.move_on)(sitting)


def _current(context: Context) -> MeetingState | None:
    meeting = context.store.meetings.current()
    return MeetingState(context, meeting) if meeting else None


def _deadline(context: Context, step: Step) -> float:
    """The time starts again with the run, since nobody could answer while it was stopped or paused."""
    store = context.store
    if membership.cannot_answer(store.agents.get(step.agent)):
        return 0
    start = max(step.created, float(store.settings.running_since))
    return pauses.deadline(start, context.rules.step_timeout)
