"""Reminds an agent that starts afresh of its own work. It holds nothing of a peer's, whatever is shared."""

from pathlib import Path

import jinja2

from coral_mcp import text
from coral_mcp.run.sight import Sight
from coral_mcp.store.agents import Agent
from coral_mcp.store.store import Store

LISTED = 12
MAX_HAND_OVER = 12_000
"""Characters. A prompt is one argument of a command, and systems limit those."""


def recap(store: Store, agent: Agent) -> str:
    name, knowledge = agent.name, Sight(store, agent).sharing.knowledge
    best = store.attempts.ranked(agent.task, 1, agent=name)
    found = best + store.attempts.view(agent.task, "recent", LISTED, of=name)
    hand_over = store.supervision.hand_over_note(name) if knowledge else None
    source = Path(__file__).with_name("recap.md.j2").read_text(encoding="utf-8")
    template = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined).from_string(source)
    return template.render(
        attempts=list({each.number: each for each in found if each.agent == name}.values()),
        notes=store.notes.written_by(name, LISTED) if knowledge else [],
        hand_over=hand_over,
        hand_over_text=text.cut(hand_over.body, MAX_HAND_OVER) if hand_over else "",
        in_a_file=not knowledge and store.supervision.of(name).handed_over,
        score=text.score,
    ).strip()
