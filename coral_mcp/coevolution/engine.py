"""Moves co-evolution on whenever something changes. All of its state is in the database, so a restart loses nothing."""

import math
import sqlite3
import time

import anyio
import pygit2

from coral_mcp import pauses
from coral_mcp.coevolution import dreams, membership, rounds, single_task, stream
from coral_mcp.coevolution.meeting import MeetingState, record_miss
from coral_mcp.coevolution.meeting_tables import Step
from coral_mcp.coevolution.pool import LivePool
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError
from coral_mcp.log import log

RETRY_SECONDS = 5


async def run(pool: LivePool) -> None:
    """Call `advance` after every change and at every deadline. Runs until cancelled."""
    with pool.store.changes.watch("run", "agents", "attempts", "meetings", "pool") as watch:
        while True:
            try:
                next_check = await in_thread(advance, pool)
            except (OSError, sqlite3.OperationalError, pygit2.GitError, CoralError) as error:  # Such as a full disk.
                log.warning("Co-evolution cannot go on yet: %s", error)
                next_check = time.time() + RETRY_SECONDS
            with anyio.move_on_after(next_check - time.time()):
                await watch.changed()


def advance(pool: LivePool) -> float:
    """Do all that can be done now, in one transaction. Return the time to check again if nothing changes."""
    with pool.store.transaction():
        membership.notice_departures(pool)
        _take_grades(pool)
        while pool.store.settings.state == "running" and _move_once(pool):
            _take_grades(pool)
        if pool.store.settings.state != "running":
            return math.inf
        state = _current(pool)
        if pool.on_stream:
            stream.rest_idle_members(pool, state)
        if state:
            return min((_deadline(pool, step) for step in state.open_steps), default=math.inf)
        back_at = (each.excused_until for each in pool.members.all().values())
        return min((each for each in back_at if each > time.time()), default=math.inf)


def _take_grades(pool: LivePool) -> None:
    """Grades earn their rewards even while the run is paused or ending."""
    if not pool.on_stream:
        single_task.take_grades(pool)
    if state := _current(pool):
        (rounds.take_grade if state.meeting.kind == "round" else dreams.take_grade)(state)


def _move_once(pool: LivePool) -> bool:
    """Return whether anything changed."""
    if (state := _current(pool)) is None:
        return (stream.begin_meeting if pool.on_stream else single_task.begin_meeting)(pool)
    if state.open_steps:
        overdue = [step for step in state.open_steps if _deadline(pool, step) <= time.time()]
        for step in overdue:
            record_miss(pool, step)
        return bool(overdue)
    if (attempt := state.attempt) and attempt.status == "pending":
        return False
    return (rounds.advance if state.meeting.kind == "round" else dreams.advance)(state)


def _current(pool: LivePool) -> MeetingState | None:
    meeting = pool.meetings.current()
    return MeetingState(pool, meeting) if meeting else None


def _deadline(pool: LivePool, step: Step) -> float:
    """A step's time starts again when the run does, since nobody could answer while it was stopped or paused."""
    if not membership.can_answer(pool.store.agents.get(step.agent)):
        return 0
    return pauses.deadline(max(step.created, pool.store.settings.running_since), pool.settings.step_timeout)
