"""Grades pending attempts. The queue is their rows, so whatever a crash interrupts is simply still pending."""

import os
import sqlite3
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack

import anyio

from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.errors import EngineUnavailable, SandboxError
from coral_mcp.grading import harness as interruptions
from coral_mcp.grading import jobs
from coral_mcp.grading.harness import Harness, Sandboxes
from coral_mcp.grading.jobs import GradingJob
from coral_mcp.grading.outcome import Outcome, grader_error
from coral_mcp.grading.record import GradeListener, record_grade
from coral_mcp.grading.two_sandboxes import GraderDied
from coral_mcp.log import log
from coral_mcp.store import disk
from coral_mcp.store.store import Store

RETRY_PAUSES = (0, 0.5, 3)
RECORD_PAUSE = 2
ENGINE_PAUSE = 5
REPLY_PAUSE = 0.02
"""Ending a pair and starting the next would take the processor from the reply that carries the grade."""


class GradingQueue:
    def __init__(
        self,
        store: Store,
        harness: Harness,
        listener: GradeListener | None = None,
        workers: int | None = None,
        gpu_room: Callable[[], int] | None = None,
    ) -> None:
        """`gpu_room` says how many gradings this machine's GPUs can take just now, if gradings need them."""
        self._gpu_room = gpu_room
        self._store = store
        self._harness = harness
        self._listener = listener
        self._timed = bool(harness.task.spec.grader.timed)
        self._workers = 1 if self._timed else workers or harness.task.spec.grader.workers or min(os.cpu_count() or 1, 4)
        self._running: dict[int, GradingJob] = {}
        self._last_turn: dict[str, int] = {}
        self._backlog = False
        self._choosing = anyio.Lock()

    async def run(self) -> None:
        """Never returns. There are two slots for each worker, so the next sandboxes start while these are in use."""
        async with task_group() as tasks:
            for _ in range(1 if self._timed else 2 * self._workers):  # A start would disturb a timing.
                tasks.start_soon(self._slot)

    async def drain(self) -> None:
        """Grade what is owed, one at a time and with no sandbox to spare. Stops if the task's settings change."""
        task = self._harness.task
        while await in_thread(self._store.tasks.get, task.name) == task and (job := await in_thread(self._choose)):
            self._running[job.attempt.number] = job
            await self._grade_one(job)

    async def _grade_one(self, job: GradingJob | None = None) -> None:
        async with AsyncExitStack() as sandboxes:
            pair = await self._start(sandboxes)
            job = job or await self._claim()
            try:
                outcome = await self._grade(job, pair, sandboxes)
                if outcome.failure:  # Whatever went wrong must be over before anyone is told.
                    await sandboxes.aclose()
                    if await in_thread(disk.is_full, self._store.folder.path):  # That may be why it failed.
                        log.warning("%s stays pending, since the run's disk is full", job.attempt.id)
                        await self._until_room()
                        return
                await self._record(job, outcome)
            finally:
                del self._running[job.attempt.number]
                self._store.changes.announce(["queue"])
            if not self._backlog:
                await anyio.sleep(REPLY_PAUSE)

    async def _until_room(self) -> None:
        """To try again sooner would fail again, and a judge would charge for each try."""
        while await in_thread(disk.is_full, self._store.folder.path):  # noqa: ASYNC110 - No event tells of room.
            await anyio.sleep(RECORD_PAUSE)

    async def _record(self, job: GradingJob, outcome: Outcome) -> None:
        """A full disk or a held lock may pass, and the grade is worth keeping until then."""
        while True:
            try:
                return await in_thread(record_grade, self._store, job, outcome, self._harness, self._listener)
            except sqlite3.OperationalError as error:
                log.warning("Cannot record the grade of %s yet: %s", job.attempt.id, error)
                await anyio.sleep(RECORD_PAUSE)

    async def _slot(self) -> None:
        while True:
            # A sandbox that waited for an attempt would keep its GPUs from agents.
            await self._grade_one(await self._claim() if self._gpu_room else None)

    async def _start(self, sandboxes: AsyncExitStack) -> Sandboxes | SandboxError:
        try:
            return await sandboxes.enter_async_context(self._harness.prepare())
        except SandboxError as error:
            return error

    async def _start_once_possible(self, sandboxes: AsyncExitStack) -> Sandboxes | SandboxError:
        """An engine's restart must not turn what is pending into grader errors, which would pause the run."""
        pair = await self._start(sandboxes)
        if isinstance(pair, EngineUnavailable):
            await in_thread(self._store.events.add, "warning", f"Grading waits. {pair}")
        while isinstance(pair, EngineUnavailable):
            await anyio.sleep(ENGINE_PAUSE)
            pair = await self._start(sandboxes)
        return pair

    async def _grade(self, job: GradingJob, pair: Sandboxes | SandboxError, sandboxes: AsyncExitStack) -> Outcome:
        result = await _try(pair, job)
        pauses, retries = iter(RETRY_PAUSES), interruptions.PauseRetries(timed=self._timed)
        while not isinstance(result, Outcome) or retries.wanted(result):
            if isinstance(result, Outcome):
                log.warning("%s is graded again, since its grading was suspended", job.attempt.id)
            # However often the engine goes or the machine sleeps, that says nothing about the attempt.
            if (
                pause := RETRY_PAUSES[1] if isinstance(result, Outcome | EngineUnavailable) else next(pauses, None)
            ) is None:
                break
            await sandboxes.aclose()
            await anyio.sleep(pause)
            result = await _try(await self._start_once_possible(sandboxes), job)
        if isinstance(result, SandboxError):
            return result.outcome if isinstance(result, GraderDied) else grader_error(str(result))
        return result

    async def _claim(self) -> GradingJob:
        async with self._choosing:
            job = await self._store.changes.until(self._choose, "attempts", "queue")
            self._running[job.attempt.number] = job
            self._last_turn[job.owner] = max(self._last_turn.values(), default=0) + 1
            return job

    def _choose(self) -> GradingJob | None:
        """Agents take turns: first those with the fewest gradings under way, then whoever has waited longest."""
        running = self._running.copy()
        if len(running) >= self._workers or (self._gpu_room and len(running) >= self._gpu_room()):
            return None
        busy = Counter(job.owner for job in running.values())
        owed = jobs.pending_jobs(self._store, self._harness.task.name, self._workers)
        waiting = [job for job in owed if job.attempt.number not in running]
        self._backlog = len(waiting) > 1
        return min(waiting, key=lambda job: (busy[job.owner], self._last_turn.get(job.owner, 0)), default=None)


async def _try(pair: Sandboxes | SandboxError, job: GradingJob) -> Outcome | SandboxError:
    try:
        return (
            pair
            if isinstance(pair, SandboxError)
            else await interruptions.grade_detecting_pauses(pair, job.attempt.tree, job.phase)
        )
    except SandboxError as error:
        return error
