"""Looks after one spawned agent: starts its CLI, resumes it, and gives up on it when that leads nowhere."""

import signal
import time
from dataclasses import dataclass
from typing import Literal

import anyio
from anyio import to_thread

from coral_mcp import text
from coral_mcp.agents.interrupts import until_overdue
from coral_mcp.agents.launch import Cause, Surroundings, plan_launch, write_prompt
from coral_mcp.agents.preparation import Prepared
from coral_mcp.agents.relay import Relay
from coral_mcp.agents.site import Site
from coral_mcp.agents.station import Station, open_station
from coral_mcp.agents.transcript import Entry, Transcript
from coral_mcp.agents.turn import Turn
from coral_mcp.errors import SandboxError
from coral_mcp.guest.relay import Launch
from coral_mcp.store.agents import Agent

BACK_OFF = (1.0, 5.0, 20.0, 60.0, 240.0)
"""Seconds to wait after each exit in a row without progress. One more such exit parks the agent."""
STEADY_SECONDS = 300
"""A turn that submitted nothing still made progress if it used tools and lasted this long."""

State = Literal["starting", "working", "waiting", "paused", "parked", "finished", "stopped"]


@dataclass(frozen=True)
class Ending:
    kind: Literal["interrupted", "exited", "failed", "finished"]
    reason: str
    progress: bool = False


class Minder:
    def __init__(self, site: Site, prepared: Prepared, agent: Agent) -> None:
        self._site = site
        self._store = site.store
        self._prepared = prepared
        self._name = agent.name
        self._kit = prepared.kits[agent.brand]
        self._brand = self._kit.brand
        self._transcript = Transcript(site.store.folder.transcript(agent.name), agent.token)
        self._done = False
        self._setbacks = 0

    async def mind(self) -> None:
        """Returns once the agent is parked or finished."""
        try:
            await self._enter("starting")
            while not self._done:
                await self._store.changes.until(lambda: self._store.settings.state == "running", "run")
                async with anyio.create_task_group() as group:
                    group.start_soon(self._cancel_when_run_halts, group.cancel_scope)
                    await self._work()
                    group.cancel_scope.cancel()
                if not self._done:
                    paused = await to_thread.run_sync(lambda: self._store.settings.state == "paused")
                    await (self._enter("paused", "the run is paused") if paused else self._enter("stopped"))
        finally:
            if not self._done:
                with anyio.CancelScope(shield=True):
                    await self._enter("stopped")

    async def _cancel_when_run_halts(self, scope: anyio.CancelScope) -> None:
        await self._store.changes.until(lambda: self._store.settings.state != "running", "run")
        scope.cancel()

    async def _work(self) -> None:
        """A sandbox lasts until something fails, so that background jobs outlive an interrupt or a clean exit."""
        while not self._done:
            try:
                async with open_station(self._site, self._name, self._kit) as station:
                    ending = await self._turns(station)
            except SandboxError as error:
                ending = Ending("failed", f"could not start: {text.one_line(str(error), 300)}")
            if not self._done:
                await self._settle(ending)

    async def _turns(self, station: Station) -> Ending:
        ending = await self._turn(station, "restarted")
        while ending.kind == "interrupted" or ending.kind == "exited":
            await self._settle(ending)
            if self._done:
                break
            ending = await self._turn(station, ending.kind)
        return ending

    async def _turn(self, station: Station, cause: Cause) -> Ending:
        attempts = await to_thread.run_sync(self._attempts)
        turn = Turn(self._store, self._name, self._brand, self._transcript)
        try:
            launch = await to_thread.run_sync(self._begin, turn, station.surroundings, cause)
            async with anyio.create_task_group() as group:
                if self._brand.takes_prompts:
                    group.start_soon(self._interrupt_when_overdue, station.relay, turn)
                code = await station.relay.run(launch, turn.on_line)
                group.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(turn.close)
        steady = turn.acted and time.time() - turn.began >= STEADY_SECONDS
        return self._ending(turn, code, station.relay, steady or await to_thread.run_sync(self._attempts) > attempts)

    def _begin(self, turn: Turn, surroundings: Surroundings, cause: Cause) -> Launch:
        agent = self._store.agents.get(self._name)
        resuming = bool(agent.conversation and self._brand.resume)
        prompt, brief = "", None
        if self._brand.takes_prompts:
            brief = None if resuming else self._site.brief(agent)
            turn.notices = self._store.notices.take(self._name, "prompt")
            prompt = write_prompt(self._brand, agent, cause, turn.notices, brief)
            self._transcript.add([Entry("prompt", prompt)])
        self._record("working", "", "resumed its conversation" if resuming else "started")
        return plan_launch(self._brand, agent, surroundings, prompt, brief)

    async def _interrupt_when_overdue(self, relay: Relay, turn: Turn) -> None:
        await turn.listening.wait()  # Or a short grace period could keep a slow CLI from ever reading its prompt.
        await until_overdue(self._site, self._name, time.time(), self._prepared.interrupt_after)
        turn.interrupted = True
        await relay.interrupt(signal.Signals[self._brand.interrupt])

    def _ending(self, turn: Turn, code: int | None, relay: Relay, progress: bool) -> Ending:
        if code is None:
            return Ending("failed", relay.lost or "its sandbox ended", progress)
        if turn.interrupted:
            return Ending("interrupted", "interrupted for a heartbeat", progress)
        if code in self._brand.finished_codes:
            return Ending("finished", turn.last_words)
        how = f"exited with code {code}" if code else "ended its turn"
        return Ending("failed" if code else "exited", f"{how}: {turn.last_words}" if turn.last_words else how, progress)

    async def _settle(self, ending: Ending) -> None:
        """Record an ending, and wait for as long as it calls for."""
        if ending.progress:
            self._setbacks = 0
        if ending.kind == "finished":
            await self._enter("finished", ending.reason, f"finished: {ending.reason}")
        elif ending.progress or ending.kind == "interrupted":
            await self._enter("starting", ending.reason, ending.reason)
        elif self._setbacks < len(BACK_OFF):
            pause = BACK_OFF[self._setbacks]
            self._setbacks += 1
            await self._enter("waiting", ending.reason, f"waits {text.duration(pause)}; {ending.reason}")
            await anyio.sleep(pause)
        else:
            reason = f"{self._setbacks + 1} exits in a row without progress; the last: {ending.reason}"
            await self._enter("parked", reason, f"parked after {reason}")

    async def _enter(self, state: State, reason: str = "", news: str = "") -> None:
        await to_thread.run_sync(self._record, state, reason, news)

    def _record(self, state: State, reason: str = "", news: str = "") -> None:
        with self._store.transaction():
            self._store.agents.update(self._name, state=state, reason=reason)
            if news:
                self._store.events.add("warning" if state == "parked" else "agent", news, self._name)
        self._done = state in ("parked", "finished")
        if news:
            self._transcript.add([Entry("status", news)])

    def _attempts(self) -> int:
        return self._store.attempts.count_by_agent().get(self._name, 0)
