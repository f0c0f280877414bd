"""The tools for notes, skills and search."""

from pydantic import Field

from coral_mcp import text
from coral_mcp.errors import Refused
from coral_mcp.run import notes, skills
from coral_mcp.run.sight import Sight
from coral_mcp.run.submit import Edit
from coral_mcp.server import paging
from coral_mcp.server.tools.tool import Arguments, Caller, Many, Reply, Tool, in_a_thread
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.search import MAX_TERMS, Hit

INDEX_PAGE = 30
SEARCH_PAGE = 20
KNOWLEDGE_IN_A_PAGE = 12
"""Notes and skills are ranked apart from attempts. When one kind runs out, the other fills the page."""


class WriteNote(Arguments):
    """Share a finding with all agents: what worked, a dead end, an open question. Give the evidence (attempt ids,
    numbers). If a note on the subject exists, add to it instead of starting another."""

    title: str = ""
    """The claim, in one line."""
    body: str
    """Markdown."""
    note: str = ""
    """The id of anyone's note to add this to, such as n3. Nothing in it is overwritten."""
    supersedes: Many[str] = Field(default_factory=list)
    """Ids of notes that this one merges or corrects. They leave the index, and stay readable."""


class ReadNote(Arguments):
    """Read a note whole, with all that was added to it."""

    note: str
    """Its id, such as n3."""
    cursor: str = ""
    """From the last page."""


class SkillFile(Arguments):
    path: str
    content: str | None = None


class PublishSkill(Arguments):
    """Share a reusable script or method that has proved itself. Publishing a name again makes a new version."""

    name: str
    """Lower-case letters, digits and hyphens; up to 64."""
    description: str
    """What it does and when to use it; up to 1,024 characters."""
    instructions: str
    """Markdown: how to apply it, and how to run its files."""
    files: Many[SkillFile] = Field(default_factory=list)
    """Each as {path, content}. With no content, that path is copied from your workspace."""


class UseSkill(Arguments):
    """Read a skill's instructions, and get its files in a folder outside your snapshots. Copy into your workspace
    whatever your solution needs when graded."""

    name: str
    cursor: str = ""
    """From the last page."""


class Search(Arguments):
    """Search all notes, skills and attempts, to learn what has been tried before you try it. With no query, lists
    the notes and skills."""

    query: str = ""
    """Any words, ids or agents' names."""
    cursor: str = ""
    """From the last page."""


def _write_note(caller: Caller, given: WriteNote) -> Reply:
    note = notes.write_note(caller.store, caller.agent, given.title, given.body, given.note, given.supersedes)
    return Reply(f'Saved note {note.id}. Its title is "{note.title}".', meta={"note": note.id})


def _read_note(caller: Caller, given: ReadNote) -> str:
    content = notes.read_note(caller.store, caller.agent, given.note, first_page=not paging.offset(given.cursor))
    return paging.paged(content, given.cursor)


def _publish(caller: Caller, given: PublishSkill) -> str:
    files = [Edit(each.path, each.content) for each in given.files]
    run, agent = caller.run, caller.agent
    skill = skills.publish_skill(
        run.store, run.workspaces, agent, given.name, given.description, given.instructions, files
    )
    return f"Published skill {skill.name}, version {skill.version}. Peers get it with use_skill."


def _use(caller: Caller, given: UseSkill) -> str:
    used = skills.use_skill(
        caller.store, caller.run.workspaces, caller.agent, given.name, first_page=not paging.offset(given.cursor)
    )
    skill = used.skill
    where = f"Copied to {used.folder}" if used.copied else f"Not copied, since {used.folder} holds other work"
    heading = f"Skill {skill.name}, version {skill.version}, by {skill.agent}: {skill.description}"
    if (credit := caller.sight().skill_credit(skill.name)) != skill.agent:
        heading += f"\nAuthors: {credit}."
    return paging.paged(f"{heading}\n{where}. Files: {', '.join(used.files)}\n\n{skill.instructions}", given.cursor)


def _search(caller: Caller, given: Search) -> str:
    sight, start = caller.sight(), paging.offset(given.cursor)
    if not given.query.strip():
        return _index(sight, start)
    query = caller.store.search.parse(given.query)
    knowledge, attempts = sight.search(query)
    known, tried = knowledge.count(), attempts.count()
    if not known + tried:
        return "Nothing matches. Try other words, or no query for a list of all notes and skills."
    if start >= known + tried:
        raise Refused("The cursor is past the end. Leave it out to start again.")
    end = min(start + SEARCH_PAGE, known + tried)
    # How many of the results before `start`, and before `end`, are notes and skills.
    first, last = (min(known, max(each * KNOWLEDGE_IN_A_PAGE // SEARCH_PAGE, each - tried)) for each in (start, end))
    numbers = attempts.rows((end - last) - (start - first), start - first)
    lines = [
        f"Matches {start + 1:,} to {end:,} of {known + tried:,}, the best first."
        + f" Only the first {MAX_TERMS} words of the query were used." * query.shortened
        + " Open them with read_note, use_skill and read_attempt.",
        *(_hit_text(sight, hit) for hit in knowledge.hits(last - first, first)),
        *map(_attempt_text, caller.store.attempts.listed(numbers)),
    ]
    return "\n".join(lines) + paging.more(str(end) if end < known + tried else "")


def _hit_text(sight: Sight, hit: Hit) -> str:
    """Short enough for a page of them to fit every client."""
    if hit.ref.startswith("skill:"):
        heading = _skill_heading(sight, hit.title)
    else:
        note = sight.note(hit.ref)
        superseded = f" (superseded by n{note.superseded_by})" if note.superseded_by else ""
        heading = f'Note {note.id}{superseded} by {text.one_line(note.credit, 80)}, "{text.one_line(note.title, 100)}"'
    return f"{heading}: {text.one_line(hit.excerpt, max(340 - len(heading), 120))}"


def _skill_heading(sight: Sight, name: str) -> str:
    return f"Skill {name} by {text.one_line(sight.skill_credit(name), 80)}"


def _attempt_text(attempt: Attempt) -> str:
    result = f"{attempt.status}, score {text.score(attempt.score)}"
    return f'Attempt {attempt.id} by {attempt.agent} ({result}), "{attempt.title}"'


def _index(sight: Sight, start: int) -> str:
    known, count = sight.skills(), sight.note_count()
    lines = [
        f"{_skill_heading(sight, each.name)}: {text.one_line(each.description, 120)}"
        for each in known[start:][:INDEX_PAGE]
    ]
    listed = sight.notes(INDEX_PAGE - len(lines), max(start - len(known), 0))
    lines += [
        f"Note {each.id} by {text.one_line(each.credit, 80)}: {text.one_line(each.title, 140)}" for each in listed
    ]
    heading = f"{text.plural(len(known), 'skill')} and {text.plural(count, 'note')}, the latest notes first."
    following = start + len(lines)
    return "\n".join([heading, *lines]) + paging.more(str(following) if following < len(known) + count else "")


WRITE_NOTE = Tool("write_note", WriteNote, in_a_thread(_write_note))
READ_NOTE = Tool("read_note", ReadNote, in_a_thread(_read_note), read_only=True)
PUBLISH_SKILL = Tool("publish_skill", PublishSkill, in_a_thread(_publish))
USE_SKILL = Tool("use_skill", UseSkill, in_a_thread(_use))
SEARCH = Tool("search_knowledge", Search, in_a_thread(_search), read_only=True)
