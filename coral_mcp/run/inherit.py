"""Starts a run with an earlier run's notes and skills."""

from collections.abc import Sequence

from coral_mcp import text
from coral_mcp.store import notes
from coral_mcp.store.authors import inherited, is_inherited
from coral_mcp.store.earlier_run import read_knowledge
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.redaction import RedactedSnapshots, redact
from coral_mcp.store.skills import MANIFEST, Skill
from coral_mcp.store.snapshots import Entry, Snapshots
from coral_mcp.store.store import Store


def inherit(store: Store, earlier: RunFolder) -> None:
    knowledge, name = read_knowledge(earlier), text.one_line(earlier.path.name, 100)
    source = f"Inherited from the earlier run {name}, of the task {text.one_line(knowledge.task, 100)}"
    for number, entries in knowledge.notes.items():
        _copy_note(store, entries, _mark(f"{source}, where it was n{number}"))
    for skill in knowledge.skills:
        _copy_skill(store, RedactedSnapshots(earlier.snapshots), skill, _mark(source))
    store.settings.knowledge_from = str(earlier.path)
    skills = {skill.name for skill in knowledge.skills}
    counts = f"{text.plural(len(knowledge.notes), 'note')} and {text.plural(len(skills), 'skill')}"
    store.events.add("run" if knowledge.notes or knowledge.skills else "warning", f"Inherited {counts} from {name}.")


def _mark(source: str) -> str:
    return f"> {source}. The ids, agents and scores that it mentions are that run's, not this one's."


def _copy_note(store: Store, entries: Sequence[notes.Entry], mark: str) -> None:
    first, *added = entries
    marked = all(is_inherited(entry.agent) for entry in entries)
    body = first.body if marked else f"{mark}\n\n{first.body}"
    note = store.notes.create(inherited(first.agent), redact(first.title), redact(body))
    for entry in added:
        store.notes.add_to(note, inherited(entry.agent), redact(entry.title), redact(entry.body))


def _copy_skill(store: Store, snapshots: Snapshots, skill: Skill, mark: str) -> None:
    author, ending = inherited(skill.agent), "" if is_inherited(skill.agent) else f"\n{mark}\n"
    files = {}
    for path, entry in snapshots.files(skill.tree).items():
        data = snapshots.read(entry.oid) + (ending.encode() if path == MANIFEST else b"")
        files[path] = Entry(entry.mode, store.snapshots.add_blob(data), len(data))
    tree, instructions = store.snapshots.add_tree(files), redact(f"{skill.instructions}\n{ending}".strip())
    copy = store.skills.publish(author, skill.name, redact(skill.description), instructions, tree, None)
    store.snapshots.commit(f"skill-{copy.id}", tree, None, author, f"{copy.name}, version {copy.version}")
