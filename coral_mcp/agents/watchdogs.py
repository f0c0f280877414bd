"""The checks that run alongside a CLI and can end its turn early."""

import math
import time
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from coral_mcp import pauses, text
from coral_mcp.agents.context import RunContext
from coral_mcp.agents.images import AgentImage
from coral_mcp.agents.monitor import TurnMonitor
from coral_mcp.agents.status import ExitReason, exit_for_fault
from coral_mcp.concurrency import in_thread
from coral_mcp.gateway.client import Traffic
from coral_mcp.task.spec import TaskSpec

MODEL_REPLY_SECONDS = 1800.0
"""How much longer than `stall_after` a model may take over one reply."""
MAX_FAILURES = 6
"""Consecutive failed requests before the runner takes over the waiting. OpenCode would retry for ever with no pause."""
EXIT_SECONDS = 3.0
"""How long a CLI gets to exit once its model has ended the turn."""
NOT_CONNECTED = "never connected to the MCP server, so it had none of the run's tools"

Watchdog = Callable[[], Awaitable[ExitReason | None]]
"""Returns a reason when the turn should end, or None when there is nothing more to watch for."""


class Watchdogs:
    def __init__(
        self, context: RunContext, name: str, image: AgentImage, spec: TaskSpec, monitor: TurnMonitor, traffic: Traffic
    ) -> None:
        self._store = context.store
        self._presence = context.presence
        self._inbox = context.inbox(name)
        self._assignments = context.assignments
        self._timing = context.timing
        self._name = name
        self._image = image
        self._spec = spec
        self._monitor = monitor
        self._traffic = traffic

    def all(self, at_work_since: float) -> list[Watchdog]:
        if not self._image.brand.takes_prompts:
            return [self._stall]
        handed_over = partial(self._handed_over, at_work_since)
        return [
            self._stall,
            self._overdue_notice,
            self._model_failures,
            self._not_connected,
            self._inbox.finish_warm_up,
            self._not_exiting,
            handed_over,
        ]

    @property
    def connected(self) -> bool:
        return (self._presence.last_call(self._name) or 0) >= self._monitor.started

    async def _until_prompt_read(self) -> None:
        await self._store.changes.until(lambda: self._monitor.prompt_read, self._monitor.topic)

    async def _overdue_notice(self) -> ExitReason:
        """Fires when an urgent notice has waited for the grace period and the agent has made no MCP call in it."""
        await self._until_prompt_read()  # Otherwise a short grace period could keep a slow CLI from reading its prompt.
        name, presence, since = self._name, self._presence, time.time()
        default = self._timing.interrupt_after_with_hook if self._image.brand.hook else self._timing.interrupt_after
        grace = self._spec.interrupt_after or default
        with self._store.changes.watch(f"notices:{name}", f"calls:{name}") as watch:
            while True:
                last_call = presence.last_call(name)
                due = [notice for notice in await in_thread(self._inbox.waiting) if notice.urgent]
                wait = math.inf
                # A call that came while the notices were read may have taken them. It also wakes the watch.
                if due and not presence.in_call(name) and presence.last_call(name) == last_call:
                    wait = grace - pauses.running_time(max(due[0].created, since, last_call or 0))
                if wait <= 0:
                    return ExitReason("interrupted", f"interrupted for a {due[0].kind}")
                with anyio.move_on_after(wait):
                    await watch.changed()

    async def _stall(self) -> ExitReason:
        """Fires after `stall_after` of silence. Waiting for a tool call or a grade does not count as silence."""
        name, monitor, limit, waited = self._name, self._monitor, self._spec.stall_after, False
        with self._store.changes.watch("attempts", f"calls:{name}") as watch:
            while True:
                pending = await in_thread(self._store.attempts.pending)
                waiting = self._presence.in_call(name) or any(each.agent == name for each in pending)
                if waiting or waited:
                    monitor.last_activity = time.time()
                waited = waiting
                silence = pauses.running_time(max(monitor.last_activity, self._presence.last_call(name) or 0))
                left = limit + (MODEL_REPLY_SECONDS if self._traffic.in_flight else 0) - silence
                if left <= 0:
                    return ExitReason("stalled", f"was silent for {text.duration(silence)} (stall_after)")
                with anyio.move_on_after(math.inf if waiting else min(left, limit)):
                    await watch.changed()

    async def _model_failures(self) -> ExitReason:
        """Fires on failures that the gateway sees, long before the CLI has used up its own retries."""
        monitor, replies, threshold = self._monitor, self._monitor.replies, self._spec.hand_over.after_tokens
        with self._store.changes.watch(monitor.topic) as watch:
            while True:
                if replies.answered and not monitor.prompt_read:
                    await in_thread(monitor.confirm_prompt)
                if threshold and replies.context_tokens >= threshold:
                    replies.context_tokens = 0
                    await in_thread(self._inbox.request_hand_over)
                if replies.fault and not replies.fault.needs_operator:  # A CLI may wait out a limit.
                    await in_thread(self._assignments.excuse, self._name, 0)
                    if replies.fault and replies.failures >= MAX_FAILURES:
                        return exit_for_fault(replies.fault, self._name, self._image)
                if not (replies.fault and replies.fault.needs_operator):
                    await watch.changed()
                    continue
                await anyio.sleep(self._timing.confirm_fault)
                if replies.fault and replies.fault.needs_operator and not self._traffic.in_flight:
                    return exit_for_fault(replies.fault, self._name, self._image)

    async def _not_connected(self) -> ExitReason | None:
        await self._until_prompt_read()
        since, limit = time.time(), self._timing.connect
        while (left := limit - pauses.running_time(since)) > 0:  # noqa: ASYNC110 - It repeats only after a suspend.
            await anyio.sleep(left)
        if self.connected:
            return None
        if not self._image.brand.plain_output:
            return ExitReason("failed", NOT_CONNECTED)
        # The known CLIs connect before their first model request. Another may wait until it needs a tool.
        if self._presence.last_call(self._name) is None:
            await in_thread(self._monitor.warn, "has not connected to the MCP server. Check its brand's MCP settings.")
        return None

    async def _not_exiting(self) -> ExitReason:
        """Fires if the CLI stays after its turn. Claude Code waits for its background commands, and then kills them."""
        monitor = self._monitor
        while True:
            await self._store.changes.until(lambda: monitor.model_done, monitor.topic)
            await anyio.sleep(EXIT_SECONDS)
            silent = time.time() - monitor.last_activity > EXIT_SECONDS / 2
            if monitor.model_done and silent and not self._traffic.in_flight:
                return ExitReason("exited", "ended its turn")

    async def _handed_over(self, since: float) -> ExitReason:
        await self._inbox.wait_for_hand_over(since)
        return ExitReason("interrupted", "starts afresh after a hand-over", new_conversation=True)
