"""One turn of an agent: builds its prompt, launches its CLI, watches it, and works out why it ended."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from coral_mcp import text
from coral_mcp.agents.brands import Brand
from coral_mcp.agents.context import RunContext
from coral_mcp.agents.drivers import Driver, open_driver
from coral_mcp.agents.images import AgentImage
from coral_mcp.agents.launch import plan_launch
from coral_mcp.agents.monitor import TurnMonitor
from coral_mcp.agents.sandbox import AgentSandbox
from coral_mcp.agents.status import AgentStatus, ExitReason, ResumeCause, exit_for_fault
from coral_mcp.agents.transcript import TranscriptEntry
from coral_mcp.agents.watchdogs import NOT_CONNECTED, Watchdog, Watchdogs
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.gateway import templates
from coral_mcp.gateway.meter import record_usage
from coral_mcp.guest.relay import Launch
from coral_mcp.store.agents import Agent

MAX_ASSIGNMENT_BYTES = 50_000
"""In bytes. A prompt is one argument of a command, and operating systems limit those."""
STEADY_SECONDS = 300
"""A turn that submitted nothing still made progress if it used tools and lasted this long."""


class Turn:
    def __init__(self, context: RunContext, status: AgentStatus, image: AgentImage, sandbox: AgentSandbox) -> None:
        self._context = context
        self._store = context.store
        self._status = status
        self._name = status.name
        self._inbox = context.inbox(status.name)
        self._image = image
        self._sandbox = sandbox
        self._interruption: ExitReason | None = None

    async def run(self, cause: ResumeCause, at_work_since: float) -> ExitReason:
        before = await in_thread(self._work_done)
        await self._sandbox.jobs.begin_turn()
        monitor, watchdogs, launch, driver = await in_thread(self._begin, cause, at_work_since)
        with self._sandbox.traffic.listening(monitor.on_reply):
            async with task_group() as tasks:
                for watchdog in watchdogs.all(at_work_since):
                    tasks.start_soon(self._interrupt_when, watchdog, monitor, driver)
                code = await driver.run(launch)
                tasks.cancel_scope.cancel()
        self._sandbox.jobs.end_turn(used_tools=monitor.used_tools)
        exit_reason = self._exit_reason(monitor, code, watchdogs.connected, driver.exit_reason)
        steady = (
            monitor.used_tools and watchdogs.connected and monitor.last_activity - monitor.started >= STEADY_SECONDS
        )
        progress = steady or await in_thread(self._work_done) > before
        answered = monitor.replies.answered or (monitor.used_tools and monitor.prompt_read and not monitor.replies.seen)
        return await in_thread(self._close, monitor, replace(exit_reason, progress=progress, answered=answered))

    def _begin(self, cause: ResumeCause, at_work_since: float) -> tuple[TurnMonitor, Watchdogs, Launch, Driver]:
        store, brand = self._store, self._image.brand
        self._inbox.begin_turn(at_work_since)
        agent = store.agents.get(self._name)
        prompt = _build_prompt(self._context, brand, agent, cause)
        if prompt.text:
            self._status.transcript.add([TranscriptEntry("prompt", prompt.text)])
        event = "resumed its conversation" if prompt.text and prompt.brief is None else "started"
        self._status.set("working", event="" if cause == "next_assignment" else event)
        on_usage = partial(record_usage, store, self._name, self._image.credential)
        monitor = TurnMonitor(store, self._inbox, agent, brand, self._status, on_usage)
        spec = store.tasks.get(agent.task).spec
        watchdogs = Watchdogs(self._context, self._name, self._image, spec, monitor, self._sandbox.traffic)
        launch = plan_launch(brand, agent, self._sandbox.environment, prompt.text, prompt.brief)
        resumed = agent.conversation if prompt.brief is None else None
        return (
            monitor,
            watchdogs,
            launch,
            open_driver(brand, self._sandbox.relay, monitor, prompt.text, resumed, self._context.timing),
        )

    async def _interrupt_when(self, watchdog: Watchdog, monitor: TurnMonitor, driver: Driver) -> None:
        if (exit_reason := await watchdog()) and not monitor.interrupted:
            monitor.interrupted, self._interruption = True, exit_reason
            await driver.interrupt()

    def _exit_reason(
        self, monitor: TurnMonitor, code: int | None, connected: bool, reported: ExitReason | None
    ) -> ExitReason:
        interruption = self._interruption
        if passed := self._sandbox.relay.passed_limit:
            given = self._sandbox.resources
            limit = text.size(given.memory) if passed == "memory" else f"{given.processes:,} processes and threads"
            return ExitReason("limited", f"sandbox went past the limit of {limit} (agent_limits.{passed})")
        if code is None:
            return ExitReason("failed", self._sandbox.relay.lost or "its sandbox ended")
        if interruption and not (
            interruption.kind == "stalled" and monitor.replies.fault
        ):  # It may be waiting out a limit.
            return interruption
        if reported:
            return reported
        if code in self._image.brand.finished_codes:
            return ExitReason("finished", monitor.last_output)
        if monitor.conversation_lost:
            return ExitReason("failed", "could not resume its conversation", new_conversation=True)
        if fault := monitor.replies.fault if interruption else monitor.fault(code):
            return exit_for_fault(fault, self._name, self._image)
        how = f"exited with code {code}" if code else "ended its turn"
        how = f"{NOT_CONNECTED}, and {how}" if monitor.prompt_read and not connected else how
        return ExitReason(
            "failed" if code else "exited", f"{how}: {monitor.last_output}" if monitor.last_output else how
        )

    def _close(self, monitor: TurnMonitor, exit_reason: ExitReason) -> ExitReason:
        if monitor.replies.answered or exit_reason.kind in ("exited", "finished"):
            monitor.confirm_prompt()
        completed = self._inbox.end_turn(exited=exit_reason.kind == "exited")
        if completed == "handed_over":
            return replace(exit_reason, progress=True, new_conversation=True)
        if completed == "warmed_up":
            return replace(exit_reason, kind="interrupted", progress=True)
        return exit_reason

    def _work_done(self) -> int:
        return self._store.attempts.count_by_agent().get(self._name, 0) + self._context.assignments.completed(
            self._name
        )


@dataclass(frozen=True)
class _Prompt:
    text: str = ""
    brief: str | None = None
    """Only for a new conversation."""


def _build_prompt(context: RunContext, brand: Brand, agent: Agent, cause: ResumeCause) -> _Prompt:
    """Blocks. The notices in the prompt count as delivered only after `AgentInbox.confirm_prompt`."""
    if not brand.takes_prompts:
        return _Prompt()
    if context.assignments.on_call:
        return _assignment_prompt(context, brand, agent, cause)
    notices = context.inbox(agent.name).take_for_prompt(warm_up=True)
    values = {
        "name": agent.name,
        "cause": cause,
        "warm_up": text.duration(notices.warm_up_left) if notices.warm_up_left else "",
        "notes": notices.notes_enabled,
        "notices": notices.text,
    }
    if agent.conversation and brand.resumes:
        return _Prompt(_render("resume.md", values).strip())
    brief = _brief(context, agent)
    values |= {
        "brief": "" if brand.instructions else brief,
        "recap": "" if notices.first_prompt else context.recap(agent),
    }
    return _Prompt(_render("start.md", values).strip(), brief)


def _assignment_prompt(context: RunContext, brand: Brand, agent: Agent, cause: ResumeCause) -> _Prompt:
    assignment = context.assignments.prompt(agent) or "You have no step now."
    if len(assignment.encode()) > MAX_ASSIGNMENT_BYTES:
        assignment = "A long step waits for you. Call read_step, and reply with answer_step."
    brief = None if agent.conversation and brand.resumes else _brief(context, agent)
    values = {
        "name": agent.name,
        "assignment": assignment,
        "cause": cause,
        "fresh": brief is not None,
        "brief": "" if brand.instructions else brief,
        "notices": context.inbox(agent.name).take_for_prompt(warm_up=False).text,
    }
    return _Prompt(_render("assignment.md", values).strip(), brief)


def _brief(context: RunContext, agent: Agent) -> str:
    """The persona goes in the instructions file, where it survives the CLI's compaction of the conversation."""
    brief = context.brief(agent)
    return _render("persona.md", {"brief": brief.rstrip(), "persona": agent.persona}) if agent.persona else brief


def _render(name: str, values: Mapping[str, object]) -> str:
    return templates.render((Path(__file__).with_name("prompts") / name).read_text(encoding="utf-8"), values)
