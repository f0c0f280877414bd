"""The kits of a run's brands. One that is missing is prepared when an agent first needs it."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import anyio

from coral_mcp import text
from coral_mcp.agents.context import RunContext
from coral_mcp.agents.images import AgentImage, keep_providers, prepare
from coral_mcp.agents.population import AgentSpec
from coral_mcp.agents.quota import DiskQuota
from coral_mcp.agents.sandbox import open_sandbox
from coral_mcp.agents.status import AgentStatus, Backoff, ExitKind, ExitReason, NextAction, ResumeCause
from coral_mcp.agents.turn import Turn
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.errors import CoralError, EngineUnavailable, SandboxError
from coral_mcp.gateway.choices import choices_of
from coral_mcp.gateway.cli_settings.host import ModelChoice
from coral_mcp.log import log
from coral_mcp.sandbox.protocol import Recipe
from coral_mcp.sandbox.specs import recipe_for
from coral_mcp.store import disk
from coral_mcp.store.agents import Agent


class ImageCache:
    def __init__(self, site: RunContext, ready: Mapping[str, AgentImage]) -> None:
        self._site = site
        self._ready = {kit.model_choice or ModelChoice(label): kit for label, kit in ready.items()}
        self._other: dict[tuple[ModelChoice, Recipe], AgentImage] = {}
        self._preparing: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    async def of(self, agent: Agent) -> AgentImage:
        """Raises `CoralError`. A failure is not remembered, so the next call tries again."""
        member = AgentSpec.of(agent)
        async with self._preparing[member.brand]:
            without_model = self._ready.get(ModelChoice(member.brand))
            wanted = (
                ModelChoice(member.brand) if without_model and not without_model.model_choice else member.model_choice
            )
            if wanted not in self._ready:
                self._ready[wanted] = await self._prepare(member)
            return await self._for_task(wanted, agent.task)

    async def _for_task(self, wanted: ModelChoice, task: str) -> AgentImage:
        """The tasks of a stream may each need other packages."""
        kit, tasks = self._ready[wanted], self._site.store.tasks
        specs = await in_thread(lambda: (tasks.first().spec, tasks.get(task).spec))
        first, recipe = (recipe_for(spec, "agent", kit.brand.programs) for spec in specs)
        if recipe != first and (wanted, recipe) not in self._other:
            environment = await self._site.backend.prepare(recipe, lambda _: None)
            self._other[wanted, recipe] = replace(kit, environment=environment)
        return self._other.get((wanted, recipe), kit)

    async def _prepare(self, member: AgentSpec) -> AgentImage:
        store, brand = self._site.store, member.brand
        ready = {wanted.brand: kit for wanted, kit in self._ready.items()}
        task, choices = await in_thread(lambda: (store.tasks.first(), choices_of(store)))
        await in_thread(store.events.add, "run", f"Preparing {brand}.")
        prepared = await prepare(self._site.backend, task.spec, [member], lambda _: None, choices, store.folder)
        await in_thread(keep_providers, store, prepared.images.values())
        before = await in_thread(self._site.cost_caveats, ready)
        caveats = await in_thread(self._site.cost_caveats, {**ready, **prepared.images})
        for line in (*prepared.banner, *(each for each in caveats if each not in before)):
            await in_thread(store.events.add, "run", line)  # The operator learns what is billed, as at the start.
        return prepared.images[brand]


# Looks after one spawned agent: gives it a sandbox and turn after turn, and waits or gives up between them.


_OWN_DOING = ("exited", "failed", "finished")
"""These endings would in time cost an agent its place or its conversation."""


class AgentRunner:
    def __init__(self, site: RunContext, kits: ImageCache, roll: AgentStatus) -> None:
        self._site = site
        self._store = site.store
        self._inbox = site.inbox(roll.name)
        self._kits = kits
        self._roll = roll
        self._patience = Backoff()
        self._quota = DiskQuota(site.store, site.workspace_of, roll.name)
        self._cause: ResumeCause = "restarted"
        self._at_work_since = time.time()

    async def mind(self) -> None:
        """Returns once the agent is parked or finished. It raises nothing, so no agent can stop another."""
        try:
            while not self._roll.done:
                try:
                    await self._work_while_running()
                except Exception as error:  # noqa: BLE001 - It is logged, and counts as a setback.
                    log.exception("The supervision of %s failed", self._roll.name)
                    await self._recover(error)
        finally:
            with anyio.CancelScope(shield=True), suppress(sqlite3.Error):
                await in_thread(self._roll.enter, "stopped")

    async def _recover(self, error: Exception) -> None:
        reason = f"its supervision failed with {text.one_line(repr(error))}; see {self._store.folder.server_log.name}"
        step = self._patience.next_step(ExitReason("unplaced" if disk.is_outage(error) else "failed", reason))
        with suppress(sqlite3.Error, OSError):  # A full disk may be the very cause.
            await in_thread(self._record, step)
        await anyio.sleep(step.pause or 1)

    async def _work_while_running(self) -> None:
        store = self._store
        await store.changes.until(lambda: store.settings.state == "running", "run")
        async with task_group() as tasks:
            tasks.start_soon(self._work, tasks.cancel_scope)
            await store.changes.until(lambda: store.settings.state != "running", "run")
            tasks.cancel_scope.cancel()
        if await in_thread(lambda: store.settings.state == "paused"):
            await in_thread(self._roll.enter, "waiting", "the run is paused")
        else:
            await in_thread(self._roll.enter, "stopped")

    async def _work(self, scope: anyio.CancelScope) -> None:
        await self._until_needed()
        await in_thread(self._roll.enter, "starting")
        await in_thread(self._site.duty.make_ready, self._roll.name)
        self._at_work_since = time.time()
        try:
            agent = await in_thread(self._store.agents.get, self._roll.name)
            kit = await self._kits.of(agent)
        except CoralError as error:
            kind: ExitKind = "unplaced" if isinstance(error, EngineUnavailable) else "refused"
            await self._settle(ExitReason(kind, f"could not be prepared: {text.one_line(str(error), 600)}"))
        else:
            while not self._roll.done:
                await self._settle(await self._within_quota(kit))
        scope.cancel()

    async def _within_quota(self, kit: AgentImage) -> ExitReason:
        """Passing it ends the whole sandbox, since a background job may be what writes."""
        endings: list[ExitReason] = []

        async def first_to_end(work: Callable[[], Awaitable[ExitReason]]) -> None:
            endings.append(await work())
            tasks.cancel_scope.cancel()

        async with task_group() as tasks:
            tasks.start_soon(first_to_end, self._quota.until_passed)
            tasks.start_soon(first_to_end, partial(self._in_one_sandbox, kit))
        if (ending := endings[0]).kind != "limited":
            return ending
        await in_thread(self._tell_of_limit, ending.reason)
        return replace(ending, reason=f"its {ending.reason}")

    def _tell_of_limit(self, what: str) -> None:
        with self._store.transaction():
            self._inbox.post_message("the run", f"You were stopped: your {what}.")
            self._store.events.add("warning", f"was stopped: its {what}.", self._roll.name)

    async def _in_one_sandbox(self, kit: AgentImage) -> ExitReason:
        cause: ResumeCause = self._cause if self._cause in ("stalled", "limited") else "restarted"
        try:
            async with open_sandbox(self._site, self._roll.name, kit) as station:
                while True:
                    await self._until_needed()
                    ending = await Turn(self._site, self._roll, kit, station).work(cause, self._at_work_since)
                    if not ending.keeps_sandbox:
                        return ending
                    if self._site.duty.on_call and ending.kind == "exited" and ending.progress:
                        self._patience, cause = Backoff(), "next_errand"  # Routine, and so no news.
                        continue
                    own_choice = ending.kind == "exited" and not ending.afresh
                    if own_choice and await station.jobs.wait(self._record_wait, progress=ending.progress):
                        self._patience, cause = Backoff(), "waited"
                        continue
                    await self._settle(ending, station.jobs.sleep if own_choice else anyio.sleep)
                    if self._roll.done:
                        return ending
                    cause = ending.cause
        except SandboxError as error:
            return ExitReason("unplaced", f"its sandbox could not start: {text.one_line(str(error), 300)}")

    def _record_wait(self, jobs: str) -> None:
        self._record(NextAction("waiting", f"for its background job {jobs}"))

    async def _until_needed(self) -> None:
        """An agent that is on call costs nothing between its errands."""
        store, name = self._store, self._roll.name
        if self._site.duty.on_call and not await in_thread(store.meetings.open_step, name):
            await in_thread(self._roll.enter, "waiting", "for its next step")
            await store.changes.until(lambda: store.meetings.open_step(name), f"steps:{name}")

    async def _settle(self, ending: ExitReason, sleep: Callable[[float], Awaitable[None]] = anyio.sleep) -> None:
        """Record an ending, and wait for as long as it calls for."""
        if ending.kind in _OWN_DOING and await in_thread(disk.is_full, self._store.folder.path):
            ending = ExitReason("unplaced", f"the run's disk is full, and it {ending.reason}")
        warming_up = await in_thread(self._inbox.warm_up_left)
        step = self._patience.next_step(ending, may_park=not (warming_up and ending.kind == "exited"))
        self._cause = ending.cause
        await in_thread(self._record, step)
        if ending.kind in ("delayed", "unplaced"):
            await in_thread(self._site.duty.delayed, self._roll.name, step.pause)
        if not self._roll.done:
            await sleep(step.pause)
        if ending.kind in ("delayed", "unplaced"):
            self._at_work_since = time.time()

    def _record(self, step: NextAction) -> None:
        if self._store.settings.state != "running":  # A run that is ending refuses requests, which is no fault.
            return
        if step.afresh:
            self._inbox.start_afresh()
        news = step.reason if step.state == "starting" else f"{step.state}: {step.reason}"
        self._roll.enter(step.state, step.reason, news)
