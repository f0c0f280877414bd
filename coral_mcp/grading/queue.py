"""Grades pending attempts. The queue is their rows, so whatever a crash interrupts is simply still pending."""

import logging
import os
import sqlite3
from collections import Counter
from contextlib import AsyncExitStack

import anyio

from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.errors import EngineAway, SandboxError
from coral_mcp.grading.harness import GraderDied, Harness, Pair
from coral_mcp.grading.outcome import Outcome, grader_error
from coral_mcp.grading.record import OnGrade, record
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.store import Store

RETRY_PAUSES = (0, 0.5, 3)
RECORD_PAUSE = 2
ENGINE_PAUSE = 5
_log = logging.getLogger(__name__)


class Queue:
    def __init__(self, store: Store, harness: Harness, on_grade: OnGrade) -> None:
        self._store = store
        self._harness = harness
        self._on_grade = on_grade
        self._workers = harness.task.spec.grader.workers or min(os.cpu_count() or 1, 4)
        self._running: dict[int, Attempt] = {}
        self._last_turn: dict[str, int] = {}
        self._choosing = anyio.Lock()

    async def run(self) -> None:
        """Never returns. There are two slots for each worker, so the next sandboxes start while these are in use."""
        async with task_group() as tasks:
            for _ in range(2 * self._workers):
                tasks.start_soon(self._slot)

    async def grade_one(self) -> None:
        """Start two sandboxes, wait for an attempt, and grade it."""
        async with AsyncExitStack() as sandboxes:
            pair = await self._start(sandboxes)
            attempt = await self._claim()
            try:
                outcome = await self._grade(attempt, pair, sandboxes)
                if outcome.failure:  # Whatever went wrong must be over before anyone is told.
                    await sandboxes.aclose()
                gaps = [gap.text for gap in self._harness.backend.gaps]
                await self._record(attempt, outcome, gaps)
            finally:
                del self._running[attempt.number]
                self._store.changes.announce(["queue"])

    async def _record(self, attempt: Attempt, outcome: Outcome, gaps: list[str]) -> None:
        """A full disk or a held lock may pass, and the grade is worth keeping until then."""
        while True:
            try:
                return await in_thread(record, self._store, attempt.number, outcome, gaps, self._on_grade)
            except sqlite3.OperationalError as error:
                _log.warning("Cannot record the grade of %s yet: %s", attempt.id, error)
                await anyio.sleep(RECORD_PAUSE)

    async def _slot(self) -> None:
        while True:
            await self.grade_one()

    async def _start(self, sandboxes: AsyncExitStack) -> Pair | SandboxError:
        try:
            return await sandboxes.enter_async_context(self._harness.prepare())
        except SandboxError as error:
            return error

    async def _start_once_possible(self, sandboxes: AsyncExitStack) -> Pair | SandboxError:
        """An engine's restart must not turn what is pending into grader errors, which would pause the run."""
        pair = await self._start(sandboxes)
        if isinstance(pair, EngineAway):
            await in_thread(self._store.events.add, "warning", f"Grading waits. {pair}")
        while isinstance(pair, EngineAway):
            await anyio.sleep(ENGINE_PAUSE)
            pair = await self._start(sandboxes)
        return pair

    async def _grade(self, attempt: Attempt, pair: Pair | SandboxError, sandboxes: AsyncExitStack) -> Outcome:
        result = await _try(pair, attempt)
        for pause in RETRY_PAUSES:
            if isinstance(result, Outcome):
                break
            await sandboxes.aclose()
            await anyio.sleep(pause)
            result = await _try(await self._start_once_possible(sandboxes), attempt)
        if isinstance(result, SandboxError):
            return result.outcome if isinstance(result, GraderDied) else grader_error(str(result))
        return result

    async def _claim(self) -> Attempt:
        async with self._choosing:
            attempt = await self._store.changes.until(self._choose, "attempts", "queue")
            self._running[attempt.number] = attempt
            self._last_turn[attempt.agent] = max(self._last_turn.values(), default=0) + 1
            return attempt

    def _choose(self) -> Attempt | None:
        """Agents take turns: first those with the fewest gradings under way, then whoever has waited longest."""
        running = self._running.copy()
        if len(running) >= self._workers:
            return None
        busy = Counter(attempt.agent for attempt in running.values())
        task = self._harness.task.name
        waiting = (each for each in self._store.attempts.pending() if each.task == task and each.number not in running)
        return min(waiting, key=lambda each: (busy[each.agent], self._last_turn.get(each.agent, 0)), default=None)


async def _try(pair: Pair | SandboxError, attempt: Attempt) -> Outcome | SandboxError:
    try:
        return pair if isinstance(pair, SandboxError) else await pair.grade(attempt.tree, "search")
    except SandboxError as error:
        return error
