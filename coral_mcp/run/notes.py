"""Writing and reading notes."""

from collections.abc import Sequence

from coral_mcp import text
from coral_mcp.errors import Refused
from coral_mcp.run.sight import Sight
from coral_mcp.store.agents import Agent
from coral_mcp.store.notes import Note
from coral_mcp.store.store import Store

MAX_TITLE = 200
MAX_SUPERSEDED = 100
GROWTH = 10
"""A note may grow to this many times the limit of one write."""


def write_note(store: Store, agent: Agent, title: str, body: str, note: str, supersedes: Sequence[str]) -> Note:
    sight = Sight(store, agent)
    sight.need_knowledge()
    limit = store.tasks.get(agent.task).spec.limits.note
    title, body = text.one_line(title, MAX_TITLE), text.storable(body).strip()
    if not body:
        raise Refused("The body is empty. Write what you found, and the evidence for it.")
    if len(body) > limit:
        raise Refused(f"The body has {len(body):,} characters, and the limit is {limit:,} (limits.note). Shorten it.")
    if len(supersedes) > MAX_SUPERSEDED:
        raise Refused(f"One note can supersede up to {MAX_SUPERSEDED} others. Merge them in steps.")
    store.rate_limits.count_write(agent.name, agent.task)
    with store.transaction():
        # Follow a merge that happened meanwhile, so that an addition lands where peers will read it.
        target = store.notes.current(sight.note_to_change(note)) if note else None
        retired = [sight.note_to_change(each) for each in supersedes]
        title = title or (target.title if target else text.one_line(body.splitlines()[0].lstrip("# "), 80))
        written = store.notes.repeat_of(agent.name, title, body, target)
        if written is None:
            written = _write(store, agent, title, body, target, limit * GROWTH)
        store.notes.supersede(
            [each for each in retired if each.number != written.number and not each.superseded_by], written
        )
    return written


def read_note(store: Store, agent: Agent, reference: str, *, first_page: bool = True) -> str:
    note = Sight(store, agent).note(reference)
    if first_page:
        store.events.add_read(agent.name, "note", note.id)
    return store.notes.markdown(note)


def _write(store: Store, agent: Agent, title: str, body: str, target: Note | None, room: int) -> Note:
    if target is None:
        note = store.notes.create(agent.name, title, body)
    elif len(store.notes.body(target)) + len(body) > room:
        advice = f'Sum it up in a new note, with supersedes=["{target.id}"].'
        raise Refused(f"{target.id} would pass {room:,} characters, {GROWTH} times limits.note. {advice}")
    else:
        note = store.notes.add_to(target, agent.name, title, body)
    store.events.add("note", f"{'added to' if target else 'wrote'} {note.id}: {note.title}", agent.name)
    return note
