"""The note of findings. A tuner keeps one, and adds to it less often as the run goes on."""

from dataclasses import dataclass

from coral_mcp.guest.tuner.client import Client
from coral_mcp.guest.tuner.constants import Constant, format_number
from coral_mcp.guest.tuner.knob import Knob
from coral_mcp.guest.tuner.memory import Memory
from coral_mcp.guest.tuner.search import Search

NOTE_TITLE = "Tuner: which constants matter, and dead ends"
FIRST_NOTE_AFTER = 5
MIN_NOTE_GAP = 10
MAX_FINDINGS = 20


@dataclass(frozen=True)
class Finding:
    label: str
    verdict: str
    line: str


def note_is_due(memory: Memory, consolidating: bool) -> bool:
    """The gap grows with the run, so 1,000 attempts make fewer than 30 entries."""
    gap = max(MIN_NOTE_GAP, memory.noted_at // (4 if consolidating else 2)) if memory.noted_at else FIRST_NOTE_AFTER
    return memory.attempts - memory.noted_at >= gap


def findings(search: Search) -> list[Finding]:
    """The constants that gave most come first."""
    tried = [(c, knob) for key, c in search.constants.items() if (knob := search.knobs.get(key)) and knob.tries]
    tried.sort(key=lambda pair: (-pair[1].gained, -pair[1].worst_loss, pair[0].label))
    return [_finding(constant, knob) for constant, knob in tried]


def write_note(client: Client, memory: Memory, search: Search, heading: str, in_full: bool) -> str:
    """Write the findings that the note lacks, or all of them. Returns a line for the log, or "" with no news."""
    known = findings(search)
    news = [finding for finding in known if memory.noted.get(finding.label) != finding.verdict]
    memory.noted_at = memory.attempts
    if not news:
        return ""
    result = None
    if memory.note:
        result = client.call("write_note", note=memory.note, body=_body(heading, known if in_full else news))
    if result is None or result.refused:  # the note may be full, or merged into someone else's
        result = client.call("write_note", title=NOTE_TITLE, body=_body(heading, known))
    if result.refused:
        return f"The note was refused: {result.text}"
    memory.note = result.meta["note"]
    memory.noted = {finding.label: finding.verdict for finding in known}
    return f"Wrote to note {memory.note}."


def _body(heading: str, shown: list[Finding]) -> str:
    more = [f"- and {len(shown) - MAX_FINDINGS} more, of less effect"] if len(shown) > MAX_FINDINGS else []
    return "\n".join([heading, "", *(finding.line for finding in shown[:MAX_FINDINGS]), *more])


def _finding(constant: Constant, knob: Knob) -> Finding:
    value = format_number(constant.value, constant.literal.integer)
    outlook = "dead end" if knob.settled else "unpromising"
    if knob.wins:
        way = "raising" if knob.drift > 0 else "lowering"
        verdict = f"matters: {way} it helped, for a total gain of {knob.gained:.2g}"
    elif knob.matters:
        verdict = f"no gain: changes cost up to {knob.worst_loss:.2g}"
    elif knob.failures:
        verdict = f"{outlook}: changing it broke the attempt" + (" or did nothing" if knob.ties else "")
    else:
        verdict = f"{outlook}: changing it did not move the score"
    if knob.matters and knob.settled:
        verdict += "; now at a local best"
    counts = f"tried {knob.tries}, better {knob.wins}, failed {knob.failures}"
    place = f"line {constant.line} of `{constant.path}`"
    return Finding(constant.label, verdict, f"- `{constant.label}` = {value} ({place}), {verdict} ({counts})")
