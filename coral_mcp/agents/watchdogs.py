"""Watches a running CLI for reasons to end its turn."""

import math
import time
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from coral_mcp import pauses, text
from coral_mcp.agents.context import RunContext
from coral_mcp.agents.images import AgentImage
from coral_mcp.agents.monitor import TurnMonitor
from coral_mcp.agents.status import ExitReason, after_fault
from coral_mcp.concurrency import in_thread
from coral_mcp.gateway.client import Traffic
from coral_mcp.task.spec import TaskSpec

INTERRUPT_AFTER = 120.0
INTERRUPT_AFTER_WITH_HOOK = 1200.0
"""A hook delivers as soon as the running command ends, so only a very long one is cut short."""
MODEL_PATIENCE = 1800.0
"""How much longer than `stall_after` a model may take over one reply."""
CONNECT_SECONDS = 90.0
CONFIRM_SECONDS = 2.0
"""A refusal must stand this long, since a CLI may renew its login, or have sent only a side request."""
MAX_FAILURES = 6
"""More in a row, and the supervisor does the waiting. OpenCode repeats a reply that broke off with no pause or end."""
LINGER_SECONDS = 3.0
"""How long a CLI gets to exit once its model has ended the turn."""
NOT_CONNECTED = "never connected to the MCP server, so it had none of the run's tools"

Watchdog = Callable[[], Awaitable[ExitReason | None]]
"""Returns when the turn should end, or with None when there is nothing more to watch for."""


class Watchdogs:
    def __init__(
        self, site: RunContext, name: str, kit: AgentImage, spec: TaskSpec, turn: TurnMonitor, traffic: Traffic
    ) -> None:
        self._store = site.store
        self._presence = site.presence
        self._inbox = site.inbox(name)
        self._duty = site.duty
        self._name = name
        self._kit = kit
        self._spec = spec
        self._turn = turn
        self._traffic = traffic

    def all(self, at_work_since: float) -> list[Watchdog]:
        if not self._kit.brand.takes_prompts:
            return [self._stall]
        handed_over = partial(self._handed_over, at_work_since)
        return [
            self._stall,
            self._overdue,
            self._replies,
            self._unconnected,
            self._inbox.finish_warm_up,
            self._lingers,
            handed_over,
        ]

    @property
    def connected(self) -> bool:
        return (self._presence.last_call(self._name) or 0) >= self._turn.began

    async def _heard(self) -> None:
        await self._store.changes.until(lambda: self._turn.heard, self._turn.topic)

    async def _overdue(self) -> ExitReason:
        """At an instant when something urgent has waited out its grace, in which the agent made no call."""
        await self._heard()  # Or a short grace could keep a slow CLI from ever reading its prompt.
        name, presence, since = self._name, self._presence, time.time()
        grace = self._spec.interrupt_after or (INTERRUPT_AFTER_WITH_HOOK if self._kit.brand.hook else INTERRUPT_AFTER)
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
        name, turn, limit, waited = self._name, self._turn, self._spec.stall_after, False
        with self._store.changes.watch("attempts", f"calls:{name}") as watch:
            while True:
                pending = await in_thread(self._store.attempts.pending)
                waiting = self._presence.in_call(name) or any(each.agent == name for each in pending)
                if waiting or waited:
                    turn.last_sign = time.time()
                waited = waiting
                silence = pauses.running_time(max(turn.last_sign, self._presence.last_call(name) or 0))
                left = limit + (MODEL_PATIENCE if self._traffic.in_flight else 0) - silence
                if left <= 0:
                    return ExitReason("stalled", f"was silent for {text.duration(silence)} (stall_after)")
                with anyio.move_on_after(math.inf if waiting else min(left, limit)):
                    await watch.changed()

    async def _replies(self) -> ExitReason:
        """Acts on what the gateway sees, long before a CLI has used up its retries."""
        turn, replies, threshold = self._turn, self._turn.replies, self._spec.hand_over.after_tokens
        with self._store.changes.watch(turn.topic) as watch:
            while True:
                if replies.answered and not turn.heard:
                    await in_thread(turn.hear)
                if threshold and replies.context_tokens >= threshold:
                    replies.context_tokens = 0
                    await in_thread(self._inbox.request_hand_over)
                if replies.fault and not replies.fault.needs_operator:  # A CLI may sit out a limit without exiting.
                    await in_thread(self._duty.delayed, self._name, 0)
                    if replies.fault and replies.failures >= MAX_FAILURES:
                        return after_fault(replies.fault, self._name, self._kit)
                if not (replies.fault and replies.fault.needs_operator):
                    await watch.changed()
                    continue
                await anyio.sleep(CONFIRM_SECONDS)
                if replies.fault and replies.fault.needs_operator and not self._traffic.in_flight:
                    return after_fault(replies.fault, self._name, self._kit)

    async def _unconnected(self) -> ExitReason | None:
        await self._heard()
        heard = time.time()
        while (left := CONNECT_SECONDS - pauses.running_time(heard)) > 0:  # noqa: ASYNC110 - Only a pause repeats it.
            await anyio.sleep(left)
        if self.connected:
            return None
        if not self._kit.brand.plain_output:
            return ExitReason("failed", NOT_CONNECTED)
        # The known CLIs connect before their first model request. Another may wait until it needs a tool.
        if self._presence.last_call(self._name) is None:
            await in_thread(self._turn.warn, "has not connected to the MCP server. Check its brand's MCP settings.")
        return None

    async def _lingers(self) -> ExitReason:
        """Claude Code stays to wait for its background commands, and kills them in the end. The run waits instead."""
        turn = self._turn
        while True:
            await self._store.changes.until(lambda: turn.model_done, turn.topic)
            await anyio.sleep(LINGER_SECONDS)
            if turn.model_done and not self._traffic.in_flight and time.time() - turn.last_sign > LINGER_SECONDS / 2:
                return ExitReason("exited", "ended its turn")

    async def _handed_over(self, since: float) -> ExitReason:
        await self._inbox.wait_for_hand_over(since)
        return ExitReason("interrupted", "starts afresh after a hand-over", afresh=True)
