"""Takes one agent through one turn: launches its CLI, watches it, and says how it ended."""

from dataclasses import replace
from functools import partial

from coral_mcp import text
from coral_mcp.agents.drivers import Driver, open_driver
from coral_mcp.agents.endings import Cause, Ending, after_fault
from coral_mcp.agents.interrupts import NOT_CONNECTED, Lookout, Lookouts
from coral_mcp.agents.launch import plan_launch
from coral_mcp.agents.preparation import Kit
from coral_mcp.agents.prompting import open_turn
from coral_mcp.agents.reported import record_usage
from coral_mcp.agents.roll import Roll
from coral_mcp.agents.site import Site
from coral_mcp.agents.station import Station
from coral_mcp.agents.transcript import Entry
from coral_mcp.agents.turn import Turn
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.guest.relay import Launch

STEADY_SECONDS = 300
"""A turn that submitted nothing still made progress if it used tools and lasted this long."""


class Shift:
    def __init__(self, site: Site, roll: Roll, kit: Kit, station: Station) -> None:
        self._site = site
        self._store = site.store
        self._roll = roll
        self._name = roll.name
        self._inbox = site.inbox(roll.name)
        self._kit = kit
        self._station = station
        self._called_off: Ending | None = None

    async def work(self, cause: Cause, at_work_since: float) -> Ending:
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

    def _begin(self, cause: Cause, at_work_since: float) -> tuple[Turn, Lookouts, Launch, Driver]:
        store, brand = self._store, self._kit.brand
        self._inbox.begin_turn(at_work_since)
        agent = store.agents.get(self._name)
        opening = open_turn(self._site, brand, agent, cause)
        if opening.prompt:
            self._roll.transcript.add([Entry("prompt", opening.prompt)])
        news = "resumed its conversation" if opening.prompt and opening.brief is None else "started"
        self._roll.enter("working", news="" if cause == "next_errand" else news)
        on_usage = partial(record_usage, store, self._name, self._kit.credential)
        turn = Turn(store, self._inbox, agent, brand, self._roll, on_usage)
        spec = store.tasks.get(agent.task).spec
        lookouts = Lookouts(self._site, self._name, self._kit, spec, turn, self._station.traffic)
        launch = plan_launch(brand, agent, self._station.surroundings, opening.prompt, opening.brief)
        resumed = agent.conversation if opening.brief is None else None
        return turn, lookouts, launch, open_driver(brand, self._station.relay, turn, opening.prompt, resumed)

    async def _call_off_when(self, lookout: Lookout, turn: Turn, driver: Driver) -> None:
        if (ending := await lookout()) and not turn.cut_short:
            turn.cut_short, self._called_off = True, ending
            await driver.interrupt()

    def _ending(self, turn: Turn, code: int | None, connected: bool, reported: Ending | None) -> Ending:
        called_off = self._called_off
        if passed := self._station.relay.passed_limit:
            given = self._station.resources
            limit = text.size(given.memory) if passed == "memory" else f"{given.processes:,} processes and threads"
            return Ending("limited", f"sandbox went past the limit of {limit} (agent_limits.{passed})")
        if code is None:
            return Ending("failed", self._station.relay.lost or "its sandbox ended")
        if called_off and not (called_off.kind == "stalled" and turn.replies.fault):  # It may sleep out a limit.
            return called_off
        if reported:
            return reported
        if code in self._kit.brand.finished_codes:
            return Ending("finished", turn.last_words)
        if turn.conversation_lost:
            return Ending("failed", "could not resume its conversation", afresh=True)
        if fault := turn.replies.fault if called_off else turn.fault(code):
            return after_fault(fault, self._name, self._kit)
        how = f"exited with code {code}" if code else "ended its turn"
        how = f"{NOT_CONNECTED}, and {how}" if turn.heard and not connected else how
        return Ending("failed" if code else "exited", f"{how}: {turn.last_words}" if turn.last_words else how)

    def _close(self, turn: Turn, ending: Ending) -> Ending:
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
