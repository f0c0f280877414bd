"""What an agent is told when its CLI starts."""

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
from coral_mcp.agents.status import AgentStatus, ExitReason, ResumeCause, after_fault
from coral_mcp.agents.transcript import TranscriptEntry
from coral_mcp.agents.watchdogs import NOT_CONNECTED, Watchdog, Watchdogs
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.gateway import templates
from coral_mcp.gateway.meter import record_usage
from coral_mcp.guest.relay import Launch
from coral_mcp.store.agents import Agent

MAX_ERRAND = 50_000
"""Bytes. A prompt is one argument of a command, and systems limit those."""


@dataclass(frozen=True)
class TurnPrompt:
    prompt: str = ""
    brief: str | None = None
    """Only for a new conversation."""


def build_prompt(site: RunContext, brand: Brand, agent: Agent, cause: ResumeCause) -> TurnPrompt:
    """Blocks. The notices in the prompt count as delivered only once `AgentInbox.confirm_prompt` says so."""
    if not brand.takes_prompts:
        return TurnPrompt()
    if site.duty.on_call:
        return _errand(site, brand, agent, cause)
    notices = site.inbox(agent.name).take_for_prompt(warm_up=True)
    values = {
        "name": agent.name,
        "cause": cause,
        "warm_up": text.duration(notices.warm_up_left) if notices.warm_up_left else "",
        "notes": notices.notes_enabled,
        "notices": notices.text,
    }
    if agent.conversation and brand.resumes:
        return TurnPrompt(_render("resume.md", values).strip())
    brief = _brief(site, agent)
    values |= {"brief": "" if brand.instructions else brief, "recap": "" if notices.first_prompt else site.recap(agent)}
    return TurnPrompt(_render("start.md", values).strip(), brief)


def _errand(site: RunContext, brand: Brand, agent: Agent, cause: ResumeCause) -> TurnPrompt:
    errand = site.duty.errand(agent) or "You have no step now."
    if len(errand.encode()) > MAX_ERRAND:
        errand = "A long step waits for you. Call read_step, and reply with answer_step."
    brief = None if agent.conversation and brand.resumes else _brief(site, agent)
    values = {
        "name": agent.name,
        "errand": errand,
        "cause": cause,
        "fresh": brief is not None,
        "brief": "" if brand.instructions else brief,
        "notices": site.inbox(agent.name).take_for_prompt(warm_up=False).text,
    }
    return TurnPrompt(_render("errand.md", values).strip(), brief)


def _brief(site: RunContext, agent: Agent) -> str:
    """In the instruction file, a persona outlasts the CLI's own compaction of the conversation."""
    brief = site.brief(agent)
    return _render("persona.md", {"brief": brief.rstrip(), "persona": agent.persona}) if agent.persona else brief


def _render(name: str, values: Mapping[str, object]) -> str:
    return templates.render((Path(__file__).with_name("prompts") / name).read_text(encoding="utf-8"), values)


# Takes one agent through one turn: launches its CLI, watches it, and says how it ended.


STEADY_SECONDS = 300
"""A turn that submitted nothing still made progress if it used tools and lasted this long."""


class Turn:
    def __init__(self, site: RunContext, roll: AgentStatus, kit: AgentImage, station: AgentSandbox) -> None:
        self._site = site
        self._store = site.store
        self._roll = roll
        self._name = roll.name
        self._inbox = site.inbox(roll.name)
        self._kit = kit
        self._station = station
        self._called_off: ExitReason | None = None

    async def work(self, cause: ResumeCause, at_work_since: float) -> ExitReason:
        before = await in_thread(self._work_done)
        await self._station.jobs.begin_turn()
        turn, lookouts, launch, driver = await in_thread(self._begin, cause, at_work_since)
        with self._station.traffic.listening(turn.on_reply):
            async with task_group() as tasks:
                for lookout in lookouts.all(at_work_since):
                    tasks.start_soon(self._call_off_when, lookout, turn, driver)
                code = await driver.run(launch)
                tasks.cancel_scope.cancel()
        self._station.jobs.end_turn(acted=turn.acted)
        ending = self._ending(turn, code, lookouts.connected, driver.ending)
        steady = turn.acted and lookouts.connected and turn.last_sign - turn.began >= STEADY_SECONDS
        progress = steady or await in_thread(self._work_done) > before
        answered = turn.replies.answered or (turn.acted and turn.heard and not turn.replies.seen)
        return await in_thread(self._close, turn, replace(ending, progress=progress, answered=answered))

    def _begin(self, cause: ResumeCause, at_work_since: float) -> tuple[TurnMonitor, Watchdogs, Launch, Driver]:
        store, brand = self._store, self._kit.brand
        self._inbox.begin_turn(at_work_since)
        agent = store.agents.get(self._name)
        opening = build_prompt(self._site, brand, agent, cause)
        if opening.prompt:
            self._roll.transcript.add([TranscriptEntry("prompt", opening.prompt)])
        news = "resumed its conversation" if opening.prompt and opening.brief is None else "started"
        self._roll.enter("working", news="" if cause == "next_errand" else news)
        on_usage = partial(record_usage, store, self._name, self._kit.credential)
        turn = TurnMonitor(store, self._inbox, agent, brand, self._roll, on_usage)
        spec = store.tasks.get(agent.task).spec
        lookouts = Watchdogs(self._site, self._name, self._kit, spec, turn, self._station.traffic)
        launch = plan_launch(brand, agent, self._station.surroundings, opening.prompt, opening.brief)
        resumed = agent.conversation if opening.brief is None else None
        return turn, lookouts, launch, open_driver(brand, self._station.relay, turn, opening.prompt, resumed)

    async def _call_off_when(self, lookout: Watchdog, turn: TurnMonitor, driver: Driver) -> None:
        if (ending := await lookout()) and not turn.cut_short:
            turn.cut_short, self._called_off = True, ending
            await driver.interrupt()

    def _ending(self, turn: TurnMonitor, code: int | None, connected: bool, reported: ExitReason | None) -> ExitReason:
        called_off = self._called_off
        if passed := self._station.relay.passed_limit:
            given = self._station.resources
            limit = text.size(given.memory) if passed == "memory" else f"{given.processes:,} processes and threads"
            return ExitReason("limited", f"sandbox went past the limit of {limit} (agent_limits.{passed})")
        if code is None:
            return ExitReason("failed", self._station.relay.lost or "its sandbox ended")
        if called_off and not (called_off.kind == "stalled" and turn.replies.fault):  # It may sleep out a limit.
            return called_off
        if reported:
            return reported
        if code in self._kit.brand.finished_codes:
            return ExitReason("finished", turn.last_words)
        if turn.conversation_lost:
            return ExitReason("failed", "could not resume its conversation", afresh=True)
        if fault := turn.replies.fault if called_off else turn.fault(code):
            return after_fault(fault, self._name, self._kit)
        how = f"exited with code {code}" if code else "ended its turn"
        how = f"{NOT_CONNECTED}, and {how}" if turn.heard and not connected else how
        return ExitReason("failed" if code else "exited", f"{how}: {turn.last_words}" if turn.last_words else how)

    def _close(self, turn: TurnMonitor, ending: ExitReason) -> ExitReason:
        if turn.replies.answered or ending.kind in ("exited", "finished"):
            turn.hear()
        completed = self._inbox.end_turn(exited=ending.kind == "exited")
        if completed == "handed_over":
            return replace(ending, progress=True, afresh=True)
        if completed == "warmed_up":
            return replace(ending, kind="interrupted", progress=True)
        return ending

    def _work_done(self) -> int:
        return self._store.attempts.count_by_agent().get(self._name, 0) + self._site.duty.done(self._name)
