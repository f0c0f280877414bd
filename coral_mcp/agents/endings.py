"""How a turn ended, and what that calls for."""

from dataclasses import dataclass
from typing import Literal

from coral_mcp import text
from coral_mcp.agents.faults import Fault
from coral_mcp.agents.preparation import Kit

BACK_OFF = (1.0, 5.0, 20.0, 60.0, 240.0)
"""Seconds to wait after each exit in a row without progress. One more such exit parks the agent."""
FRESH_AFTER = 4
"""A conversation that fails this often in a row may itself be what is broken."""
OUTAGE_PAUSES = (2.0, 10.0, 30.0, 60.0, 120.0, 300.0)
"""For a limit or an outage that names no time. The last one repeats for ever."""
LONGEST_WAIT = 3600.0
"""A later time is not taken on trust: a retry costs nothing, and a misread date would cost the night."""

Kind = Literal["interrupted", "exited", "delayed", "stalled", "limited", "failed", "unplaced", "refused", "finished"]
"""`delayed` by its model's endpoint, `limited` for using too much, `unplaced` for want of a sandbox, `refused` until
the operator acts."""

Cause = Literal["interrupted", "exited", "delayed", "stalled", "limited", "restarted", "next_errand", "waited"]
"""Why a conversation has to be resumed."""

_SAME_SANDBOX: dict[Kind, Cause] = {"interrupted": "interrupted", "exited": "exited", "delayed": "delayed"}
_NEW_SANDBOX: dict[Kind, Cause] = {"stalled": "stalled", "limited": "limited"}


@dataclass(frozen=True)
class Ending:
    kind: Kind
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
    def cause(self) -> Cause:
        return (_SAME_SANDBOX | _NEW_SANDBOX).get(self.kind, "restarted")


@dataclass(frozen=True)
class Step:
    state: Literal["starting", "waiting", "parked", "finished"]
    reason: str
    pause: float = 0
    afresh: bool = False


def after_fault(fault: Fault, name: str, kit: Kit) -> Ending:
    if fault.kind == "context":
        return Ending("failed", str(fault), afresh=True)
    if not fault.needs_operator:
        return Ending("delayed", str(fault), wait=fault.wait)
    restart = "'coral-mcp stop' and 'coral-mcp resume'"
    add = "'coral-mcp agents add BRAND/MODEL' adds an agent to this run"
    carry_on = {
        "model": f"; {add}",
        "key": f", then {restart}",
        "account": f", then {restart}",
        "price": f", with {restart}",
    }
    then = carry_on.get(fault.kind, f", then 'coral-mcp agents resume {name}'")
    return Ending("refused", f"{fault}. {fix_for(fault, kit)}{then}.")


def fix_for(fault: Fault, kit: Kit) -> str:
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


class Patience:
    """Counts one agent's setbacks in a row."""

    def __init__(self) -> None:
        self._setbacks = 0
        self._outages = 0

    def next_step(self, ending: Ending, *, may_park: bool = True) -> Step:
        if ending.progress:
            self._setbacks = 0
        if ending.progress or ending.answered:
            self._outages = 0
        if ending.kind in ("finished", "refused"):
            return Step("finished" if ending.kind == "finished" else "parked", ending.reason)
        if ending.kind in ("delayed", "unplaced"):
            return self._sit_out(ending)
        if ending.progress or ending.kind == "interrupted":
            return Step("starting", ending.reason, afresh=ending.afresh)
        self._setbacks += 1
        if self._setbacks > len(BACK_OFF) and may_park:
            return Step("parked", f"{self._setbacks} exits in a row without progress; the last: {ending.reason}")
        afresh = ending.afresh or (ending.kind == "failed" and self._setbacks == FRESH_AFTER)
        return Step("waiting", ending.reason, BACK_OFF[min(self._setbacks, len(BACK_OFF)) - 1], afresh)

    def _sit_out(self, ending: Ending) -> Step:
        growing = OUTAGE_PAUSES[min(self._outages, len(OUTAGE_PAUSES) - 1)]
        self._outages += 1
        pause = max(min(ending.wait or 0, LONGEST_WAIT), growing)
        return Step("waiting", f"{ending.reason}; tries again after {text.duration(pause)}", pause)
