"""Writes down an agent's state, for as long as nobody else has changed it."""

from dataclasses import dataclass
from typing import Literal

from coral_mcp import text
from coral_mcp.agents.images import AgentImage
from coral_mcp.agents.transcript import Transcript, TranscriptEntry
from coral_mcp.gateway.faults import Fault
from coral_mcp.store.agents import Agent
from coral_mcp.store.store import Store

State = Literal["starting", "working", "waiting", "parked", "finished", "stopped"]
"""Those that the supervisor sets. `paused`, `removed` and `resting` are orders."""

INACTIVE = ("paused", "removed", "resting", "parked", "finished")


class AgentStatus:
    def __init__(self, store: Store, agent: Agent, orders: int) -> None:
        self.name = agent.name
        self.orders = orders
        self.transcript = Transcript(
            store.folder.transcript(agent.name),
            agent.token,
            lambda: store.changes.announce([f"transcript:{agent.name}"]),
        )
        self.done = False
        self._store = store

    def keep_conversation(self, conversation: str) -> None:
        """Blocks. An order that came meanwhile may have been to start afresh."""
        with self._store.transaction():
            if self._store.supervision.of(self.name).orders == self.orders:
                self._store.agents.update(self.name, conversation=conversation)

    def enter(self, state: State, reason: str = "", news: str = "") -> None:
        """Blocks. An order that came meanwhile stands."""
        with self._store.transaction():
            if self.done or self._store.supervision.of(self.name).orders != self.orders:
                return
            self._store.agents.update(self.name, state=state, reason=reason)
            if news:
                self._store.events.add("warning" if state == "parked" else "agent", news, self.name)
        self.done = state in INACTIVE
        if news:
            self.transcript.add([TranscriptEntry("status", news)])


# How a turn ended, and what that calls for.


BACK_OFF = (1.0, 5.0, 20.0, 60.0, 240.0)
"""Seconds to wait after each exit in a row without progress. One more such exit parks the agent."""
FRESH_AFTER = 4
"""A conversation that fails this often in a row may itself be what is broken."""
OUTAGE_PAUSES = (2.0, 10.0, 30.0, 60.0, 120.0, 300.0)
"""For a limit or an outage that names no time. The last one repeats for ever."""
LONGEST_WAIT = 3600.0
"""A later time is not taken on trust: a retry costs nothing, and a misread date would cost the night."""

ExitKind = Literal[
    "interrupted", "exited", "delayed", "stalled", "limited", "failed", "unplaced", "refused", "finished"
]
"""`delayed` by its model's endpoint, `limited` for using too much, `unplaced` for want of a sandbox, `refused` until
the operator acts."""

ResumeCause = Literal["interrupted", "exited", "delayed", "stalled", "limited", "restarted", "next_errand", "waited"]
"""Why a conversation has to be resumed."""

_SAME_SANDBOX: dict[ExitKind, ResumeCause] = {"interrupted": "interrupted", "exited": "exited", "delayed": "delayed"}
_NEW_SANDBOX: dict[ExitKind, ResumeCause] = {"stalled": "stalled", "limited": "limited"}


@dataclass(frozen=True)
class ExitReason:
    kind: ExitKind
    reason: str
    progress: bool = False
    answered: bool = False
    """Its model answered during the turn, so an earlier outage is over."""
    wait: float | None = None
    afresh: bool = False
    """Its conversation is of no more use."""

    @property
    def keeps_sandbox(self) -> bool:
        """A sandbox lasts until something in it fails, so that background jobs live on."""
        return self.kind in _SAME_SANDBOX

    @property
    def cause(self) -> ResumeCause:
        return (_SAME_SANDBOX | _NEW_SANDBOX).get(self.kind, "restarted")


@dataclass(frozen=True)
class NextAction:
    state: Literal["starting", "waiting", "parked", "finished"]
    reason: str
    pause: float = 0
    afresh: bool = False


def after_fault(fault: Fault, name: str, kit: AgentImage) -> ExitReason:
    if fault.kind == "context":
        return ExitReason("failed", str(fault), afresh=True)
    if not fault.needs_operator:
        return ExitReason("delayed", str(fault), wait=fault.wait)
    restart = "'coral-mcp stop' and 'coral-mcp resume'"
    add = "'coral-mcp agents add BRAND/MODEL' adds an agent to this run"
    carry_on = {
        "model": f"; {add}",
        "key": f", then {restart}",
        "account": f", then {restart}",
        "price": f", with {restart}",
    }
    then = carry_on.get(fault.kind, f", then 'coral-mcp agents resume {name}'")
    return ExitReason("refused", f"{fault}. {fix_for(fault, kit)}{then}.")


def fix_for(fault: Fault, kit: AgentImage) -> str:
    credential = kit.credential
    source = credential.source if credential else "its key"
    url = (credential and credential.spec.url_variable) or "its base URL"
    fixes = {
        "key": f"Correct {source} or log in again",
        "account": "Use an API key, or a Code Assist Standard or Enterprise login with GOOGLE_CLOUD_PROJECT",
        "credit": "Add credit",
        "quota": "Name another model in --agents BRAND/MODEL, or turn on billing for the key",
        "model": f"Check the model's name in --agents BRAND/MODEL, and {url}",
        "price": "Give --price MODEL=INPUT,OUTPUT",
    }
    return fixes.get(fault.kind, "A run would wait and try again")


class Backoff:
    """Counts one agent's setbacks in a row."""

    def __init__(self) -> None:
        self._setbacks = 0
        self._outages = 0

    def next_step(self, ending: ExitReason, *, may_park: bool = True) -> NextAction:
        if ending.progress:
            self._setbacks = 0
        if ending.progress or ending.answered:
            self._outages = 0
        if ending.kind in ("finished", "refused"):
            return NextAction("finished" if ending.kind == "finished" else "parked", ending.reason)
        if ending.kind in ("delayed", "unplaced"):
            return self._sit_out(ending)
        if ending.progress or ending.kind == "interrupted":
            return NextAction("starting", ending.reason, afresh=ending.afresh)
        self._setbacks += 1
        if self._setbacks > len(BACK_OFF) and may_park:
            return NextAction("parked", f"{self._setbacks} exits in a row without progress; the last: {ending.reason}")
        afresh = ending.afresh or (ending.kind == "failed" and self._setbacks == FRESH_AFTER)
        return NextAction("waiting", ending.reason, BACK_OFF[min(self._setbacks, len(BACK_OFF)) - 1], afresh)

    def _sit_out(self, ending: ExitReason) -> NextAction:
        growing = OUTAGE_PAUSES[min(self._outages, len(OUTAGE_PAUSES) - 1)]
        self._outages += 1
        pause = max(min(ending.wait or 0, LONGEST_WAIT), growing)
        return NextAction("waiting", f"{ending.reason}; tries again after {text.duration(pause)}", pause)
