"""An agent's background jobs, as its relay reports them, and the wait for them between two turns."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import anyio
from pydantic import BaseModel, Field, ValidationError

from coral_mcp import pauses, text
from coral_mcp.agents.context import RunContext
from coral_mcp.concurrency import in_thread
from coral_mcp.guest.jobs import MAX_COMMAND, MAX_JOBS
from coral_mcp.sandbox.channel import BadFrame

SENDER = "background job"
MAX_UNREAD = 10
"""The most notices about jobs that may wait for one agent."""
_SIGNALLED = 128


class BackgroundJob(BaseModel):
    """See `coral_mcp.guest.jobs.JobReport`. The agent can forge one, which misleads only itself."""

    id: int
    pid: int
    command: Annotated[str, Field(max_length=MAX_COMMAND)]
    output: Annotated[str, Field(max_length=4096)]
    busy: bool
    code: Annotated[int, Field(ge=0, lt=256)] | None

    def __str__(self) -> str:
        return f"`{text.one_line(self.command, MAX_COMMAND)}` (process {self.pid})"

    @property
    def outcome(self) -> str:
        how = f"exited with code {self.code}"
        if self.code is not None and self.code > _SIGNALLED:
            how += f", which means that signal {self.code - _SIGNALLED} ended it"
        output = f" Any output is in {text.one_line(self.output, 300)}." if self.output else ""
        return f"{self} {how}.{output}"


@dataclass
class _Tracked:
    job: BackgroundJob
    overdue: bool
    """It was still running when a wait timed out."""
    by_agent: bool | None = None
    """False for a helper of the CLI. Unknown until the turn that started it is over."""
    since: float | None = None
    """When the agent began to wait for it."""


class BackgroundJobs:
    """The jobs of one sandbox."""

    def __init__(self, context: RunContext, name: str) -> None:
        self._inbox = context.inbox(name)
        self._store = context.store
        self._assignments = context.assignments
        self._name = name
        self._running: dict[int, _Tracked] = {}
        self._endless: set[str] = set()
        """Commands that seem never to end. Starting one again, as a CLI does with its helpers, causes no wait."""
        self._assignment: int | None = None
        """The assignment that was open when the agent's turn began."""

    async def on_report(self, payload: bytes) -> None:
        try:
            job = BackgroundJob.model_validate_json(payload)
        except ValidationError:
            raise BadFrame from None
        tracked = self._running.get(job.id)
        if job.code is not None:
            if job.code <= _SIGNALLED:
                self._endless.discard(job.command)
            if not (tracked and tracked.by_agent is False):
                await in_thread(self._notify, job.outcome)
            self._running.pop(job.id, None)
        elif tracked:
            tracked.job = job
        elif len(self._running) < MAX_JOBS:
            self._running[job.id] = _Tracked(job, overdue=job.command in self._endless)

    async def begin_turn(self) -> None:
        self._assignment = await in_thread(self._assignments.current, self._name)

    def end_turn(self, *, used_tools: bool) -> None:
        """If the agent used no tool, the turn's new processes are the CLI's own helpers."""
        for each in self._running.values():
            each.by_agent = used_tools if each.by_agent is None else each.by_agent

    async def wait(self, on_wait: Callable[[str], None], *, progress: bool) -> bool:
        """After a turn, wait until a job ends, the agent is needed, or `check_in` has passed.

        Returns False at once if there is neither a job to wait for nor news of one. A job that has outlasted one wait
        counts again only if it is computing and the turn made no `progress`. `on_wait` gets the jobs, and may block.
        """
        mine = [each for each in self._running.values() if each.by_agent]
        awaited = [each for each in mine if not each.overdue or (each.job.busy and not progress)]
        if SENDER in await in_thread(self._senders):
            return True
        if not awaited:
            return False
        now = time.time()
        for each in awaited:
            each.since = now if each.overdue else each.since or now
        since, limit = max(each.since or now for each in awaited), await in_thread(self._inbox.check_in_seconds)
        await in_thread(on_wait, _describe(awaited))
        while (left := limit - pauses.running_time(since)) > 0:
            if await self._woken_within(left):
                return True
        for each in awaited:
            each.overdue = True
            self._endless.add(each.job.command)
        advice = "Check on it. If you end your turn again, you wait for it only if it is using the processor."
        await in_thread(self._notify, f"Still running after {text.duration(limit)}: {_describe(awaited)}. {advice}")
        return True

    async def sleep(self, seconds: float) -> None:
        """Sleep between turns. The end of any job, even one that the agent does not wait for, wakes it."""
        if self._running:
            await self._woken_within(seconds)
        else:
            await anyio.sleep(seconds)

    async def _woken_within(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds) as timer:
            await self._store.changes.until(self._needed, f"notices:{self._name}", f"steps:{self._name}")
        return not timer.cancelled_caught

    def _needed(self) -> bool:
        """Whether to wake the agent. Heartbeats and peers' messages wait for its next turn, to save a paid request."""
        senders = self._senders()
        has_new_assignment = self._assignments.current(self._name) not in (None, self._assignment)
        return SENDER in senders or "operator" in senders or has_new_assignment

    def _senders(self) -> Counter[str]:
        return Counter(each.name for each in self._inbox.waiting() if each.kind == "message")

    def _notify(self, message: str) -> None:
        if self._senders()[SENDER] < MAX_UNREAD:
            self._inbox.post_message(SENDER, message)


def _describe(jobs: list[_Tracked]) -> str:
    more = f" and {len(jobs) - 3} more" if len(jobs) > 3 else ""
    return ", ".join(str(each.job) for each in jobs[:3]) + more
