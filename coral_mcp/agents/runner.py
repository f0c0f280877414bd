"""Runs one spawned agent: opens its sandbox, runs turn after turn, and backs off or parks it after failures."""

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

_AGENTS_FAULT = ("exited", "failed", "finished")
"""Exits that count against an agent, unless a full disk explains them."""


class AgentRunner:
    def __init__(self, context: RunContext, images: "ImageCache", status: AgentStatus) -> None:
        self._context = context
        self._store = context.store
        self._inbox = context.inbox(status.name)
        self._images = images
        self._status = status
        self._backoff = Backoff(self._context.timing)
        self._quota = DiskQuota(context.store, context.workspace_of, status.name)
        self._cause: ResumeCause = "restarted"
        self._at_work_since = time.time()
        """Since when nothing has kept the agent from working. Its time to write a hand-over counts from here."""

    async def run(self) -> None:
        """Returns once the agent is parked or finished. It raises nothing, so that no agent can stop another."""
        try:
            while not self._status.inactive:
                try:
                    await self._work_while_running()
                except Exception as error:  # noqa: BLE001 - It is logged, and counts as a failure.
                    log.exception("The supervision of %s failed", self._status.name)
                    await self._recover(error)
        finally:
            with anyio.CancelScope(shield=True), suppress(sqlite3.Error):
                await in_thread(self._status.set, "stopped")

    async def _recover(self, error: Exception) -> None:
        reason = f"its supervision failed with {text.one_line(repr(error))}; see {self._store.folder.server_log.name}"
        action = self._backoff.next_action(ExitReason("host_outage" if disk.is_outage(error) else "failed", reason))
        with suppress(sqlite3.Error, OSError):  # The cause may be a full disk.
            await in_thread(self._record, action)
        await anyio.sleep(action.pause or 1)

    async def _work_while_running(self) -> None:
        store = self._store
        await store.changes.until(lambda: store.settings.state == "running", "run")
        async with task_group() as tasks:
            tasks.start_soon(self._work, tasks.cancel_scope)
            await store.changes.until(lambda: store.settings.state != "running", "run")
            tasks.cancel_scope.cancel()
        if await in_thread(lambda: store.settings.state == "paused"):
            await in_thread(self._status.set, "waiting", "the run is paused")
        else:
            await in_thread(self._status.set, "stopped")

    async def _work(self, scope: anyio.CancelScope) -> None:
        await self._wait_for_assignment()
        await in_thread(self._status.set, "starting")
        await in_thread(self._context.assignments.prepare, self._status.name)
        self._at_work_since = time.time()
        try:
            agent = await in_thread(self._store.agents.get, self._status.name)
            image = await self._images.of(agent)
        except CoralError as error:
            kind: ExitKind = "host_outage" if isinstance(error, EngineUnavailable) else "needs_operator"
            await self._back_off(ExitReason(kind, f"could not be prepared: {text.one_line(str(error), 600)}"))
        else:
            while not self._status.inactive:
                await self._back_off(await self._within_quota(image))
        scope.cancel()

    async def _within_quota(self, image: AgentImage) -> ExitReason:
        """Exceeding the disk quota closes the whole sandbox, since a background job may be what is writing."""
        results: list[ExitReason] = []

        async def first_to_end(work: Callable[[], Awaitable[ExitReason]]) -> None:
            results.append(await work())
            tasks.cancel_scope.cancel()

        async with task_group() as tasks:
            tasks.start_soon(first_to_end, self._quota.until_exceeded)
            tasks.start_soon(first_to_end, partial(self._in_one_sandbox, image))
        if (exit_reason := results[0]).kind != "limited":
            return exit_reason
        await in_thread(self._report_limit, exit_reason.detail)
        return replace(exit_reason, detail=f"its {exit_reason.detail}")

    def _report_limit(self, what: str) -> None:
        with self._store.transaction():
            self._inbox.post_message("the run", f"You were stopped: your {what}.")
            self._store.events.add("warning", f"was stopped: its {what}.", self._status.name)

    async def _in_one_sandbox(self, image: AgentImage) -> ExitReason:
        cause: ResumeCause = self._cause if self._cause in ("stalled", "limited") else "restarted"
        try:
            async with open_sandbox(self._context, self._status.name, image) as sandbox:
                while True:
                    await self._wait_for_assignment()
                    exit_reason = await Turn(self._context, self._status, image, sandbox).run(
                        cause, self._at_work_since
                    )
                    if not exit_reason.keeps_sandbox:
                        return exit_reason
                    if self._context.assignments.on_call and exit_reason.kind == "exited" and exit_reason.progress:
                        self._backoff, cause = (
                            Backoff(self._context.timing),
                            "next_assignment",
                        )  # Routine, so no event is logged.
                        continue
                    ended_voluntarily = exit_reason.kind == "exited" and not exit_reason.new_conversation
                    if ended_voluntarily and await sandbox.jobs.wait(self._record_wait, progress=exit_reason.progress):
                        self._backoff, cause = Backoff(self._context.timing), "waited"
                        continue
                    await self._back_off(exit_reason, sandbox.jobs.sleep if ended_voluntarily else anyio.sleep)
                    if self._status.inactive:
                        return exit_reason
                    cause = exit_reason.cause
        except SandboxError as error:
            return ExitReason("host_outage", f"its sandbox could not start: {text.one_line(str(error), 300)}")

    def _record_wait(self, jobs: str) -> None:
        self._record(NextAction("waiting", f"for its background job {jobs}"))

    async def _wait_for_assignment(self) -> None:
        """An agent that is on call waits here between assignments, at no cost."""
        assignments, name = self._context.assignments, self._status.name
        if assignments.on_call and not await in_thread(assignments.current, name):
            await in_thread(self._status.set, "waiting", "for its next step")
            await self._store.changes.until(lambda: assignments.current(name), f"steps:{name}")

    async def _back_off(self, exit_reason: ExitReason, sleep: Callable[[float], Awaitable[None]] = anyio.sleep) -> None:
        """Record why a turn ended, and pause for as long as the back-off says."""
        if exit_reason.kind in _AGENTS_FAULT and await in_thread(disk.is_full, self._store.folder.path):
            exit_reason = ExitReason("host_outage", f"the run's disk is full, and it {exit_reason.detail}")
        warming_up = await in_thread(self._inbox.warm_up_left)
        action = self._backoff.next_action(exit_reason, may_park=not (warming_up and exit_reason.kind == "exited"))
        self._cause = exit_reason.cause
        await in_thread(self._record, action)
        if exit_reason.kind in ("delayed", "host_outage"):
            await in_thread(self._context.assignments.excuse, self._status.name, action.pause)
        if not self._status.inactive:
            await sleep(action.pause)
        if exit_reason.kind in ("delayed", "host_outage"):
            self._at_work_since = time.time()

    def _record(self, action: NextAction) -> None:
        if (
            self._store.settings.state != "running"
        ):  # A run that is stopping refuses requests, which is not the agent's fault.
            return
        if action.new_conversation:
            self._inbox.start_afresh()
        event = action.reason if action.state == "starting" else f"{action.state}: {action.reason}"
        self._status.set(action.state, action.reason, event)


class ImageCache:
    """The images of a run. One that is missing, as for an agent that is added later, is prepared on first use."""

    def __init__(self, context: RunContext, ready: Mapping[str, AgentImage]) -> None:
        self._context = context
        self._ready = {image.model_choice or ModelChoice(label): image for label, image in ready.items()}
        self._by_recipe: dict[tuple[ModelChoice, Recipe], AgentImage] = {}
        self._preparing: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    async def of(self, agent: Agent) -> AgentImage:
        """Raises `CoralError`. A failure is not remembered, so the next call tries again."""
        spec = AgentSpec.of(agent)
        async with self._preparing[spec.brand]:
            without_model = self._ready.get(ModelChoice(spec.brand))
            choice = ModelChoice(spec.brand) if without_model and not without_model.model_choice else spec.model_choice
            if choice not in self._ready:
                self._ready[choice] = await self._prepare(spec)
            return await self._for_task(choice, agent.task)

    async def _for_task(self, choice: ModelChoice, task: str) -> AgentImage:
        """Each task of a run may need different packages."""
        image, tasks = self._ready[choice], self._context.store.tasks
        specs = await in_thread(lambda: (tasks.first().spec, tasks.get(task).spec))
        first, recipe = (recipe_for(spec, "agent", image.brand.programs) for spec in specs)
        if recipe != first and (choice, recipe) not in self._by_recipe:
            environment = await self._context.backend.prepare(recipe, lambda _: None)
            self._by_recipe[choice, recipe] = replace(image, environment=environment)
        return self._by_recipe.get((choice, recipe), image)

    async def _prepare(self, spec: AgentSpec) -> AgentImage:
        store, brand = self._context.store, spec.brand
        ready = {choice.brand: image for choice, image in self._ready.items()}
        task, choices = await in_thread(lambda: (store.tasks.first(), choices_of(store)))
        await in_thread(store.events.add, "run", f"Preparing {brand}.")
        prepared = await prepare(self._context.backend, task.spec, [spec], lambda _: None, choices, store.folder)
        await in_thread(keep_providers, store, prepared.images.values())
        before = await in_thread(self._context.cost_caveats, ready)
        caveats = await in_thread(self._context.cost_caveats, {**ready, **prepared.images})
        for line in (*prepared.banner, *(each for each in caveats if each not in before)):
            await in_thread(store.events.add, "run", line)  # Tell the operator what is billed, as at the start.
        return prepared.images[brand]
