"""Each page gathers what its template shows. Templates escape everything, and charts get their data as JSON."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from coral_mcp import text
from coral_mcp.analysis import competence_tables, stream
from coral_mcp.analysis.ancestry import ranked_descendants
from coral_mcp.analysis.leaderboard import answer_rows
from coral_mcp.analysis.measures import measures
from coral_mcp.analysis.status import attempt_for_operator, status
from coral_mcp.analysis.tables import fraction, tables
from coral_mcp.analysis.trust import trust
from coral_mcp.dashboard import markup, pool
from coral_mcp.dashboard.lineage import lineage
from coral_mcp.dashboard.paging import fetch_page, slice_page
from coral_mcp.dashboard.progress import progress
from coral_mcp.dashboard.scores import ScoreFormat, metric
from coral_mcp.errors import CoralError
from coral_mcp.grading.graded import graded_diff, graded_files
from coral_mcp.store import coevolved, diff
from coral_mcp.store.attempts import View
from coral_mcp.store.search import MAX_TERMS
from coral_mcp.store.snapshots import Files
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import Task
from coral_mcp.store.transcripts import Tail

EVENTS = 12
MOST_READ = 5
MAX_FILES = 500
MAX_FRONT = 500
PATH_STEPS = 400
MAX_LESSONS = 200
TRANSCRIPT_LINES = 200

Query = Mapping[str, str]
Context = dict[str, Any]


def render(store: Store, name: str, query: Query) -> str:
    if name not in (*_PAGES, "coevolution"):
        raise CoralError(f"There is no such page. {text.did_you_mean(name, _PAGES)}")
    run = status(store, whole=name == "coevolution")
    shared: Context = {"page": name, "template": name, "query": query, "run": run, "task": _task(store, query)}
    shared["stream"] = run.get("competence", {}).get("stream")
    shared["colours"] = {agent["name"]: index % 10 for index, agent in enumerate(run["agents"])}
    shared["pause_cause"] = store.history.latest_grader_error() if run["state"] == "paused" else None
    context = shared | (pool.coevolution(store, run) if name == "coevolution" else _PAGES[name](store, query))
    context["scores"] = ScoreFormat.of(store, context["task"].name)
    return text.storable(_TEMPLATES.get_template(f"{context['template']}.html").render(context))


def _task(store: Store, query: Query) -> Task:
    """A stream has many. A page about one of them says which."""
    return coevolved.task_named(store, query["task"]) if query.get("task") else coevolved.current_task(store)


def _overview(store: Store, query: Query) -> Context:
    shared = {
        "events": fetch_page(query, store.history.latest_events, "events", EVENTS),
        "trust": trust(store),
    }
    if store.problems.count():
        return pool.stream_overview(store) | shared
    task = store.tasks.first()
    chart, story = progress(store, task)
    return shared | {
        "chart": chart,
        "story": story,
        "leaders": store.attempts.ranked(task.name, 10),
        "latest": store.attempts.view(task.name, "recent", 10),
    }


def _attempts(store: Store, query: Query) -> Context:
    task, listed = _task(store, query).name, store.attempts.listed
    if words := query.get("q", "").strip():
        search = store.search.parse(words)
        matches = store.search.attempts(search, task=task if query.get("task") else None)
        found = fetch_page(query, lambda limit, start: listed(matches.rows(limit, start)), total=matches.count())
        return {"attempts": found, "search": search}
    if query.get("task") or not store.problems.count():
        view: View = "best" if query.get("view") == "best" else "recent"
        return {"attempts": fetch_page(query, partial(store.attempts.view, task, view))}
    if query.get("view") == "answers":
        done = stream.answers(store)
        return {"answers": fetch_page(query, lambda limit, start: answer_rows(store, done[start : start + limit]))}
    return {"attempts": fetch_page(query, partial(coevolved.latest_attempts, store))}


def _meetings(store: Store, query: Query) -> Context:
    meetings = fetch_page(query, partial(coevolved.meetings, store, query.get("view") or None))
    return {"meetings": meetings, "results": pool.results(store, meetings.items)}


def _attempt(store: Store, query: Query) -> Context:
    attempt = store.attempts.named(query.get("id", ""))
    return {
        "attempt": attempt,
        "task": store.tasks.get(attempt.task),
        "round": coevolved.round_behind(store, attempt.number),
        "about": attempt_for_operator(store, attempt),
        "picture": store.attempts.details(attempt.number).picture,
        "parent": None if attempt.parent is None else store.attempts.get(attempt.parent),
        "children": fetch_page(query, partial(store.history.children, attempt.number), "children"),
        "descendants": ranked_descendants(store, [attempt]) if store.history.children(attempt.number, 1, 0) else [],
        "diff": markup.diff_lines(graded_diff(store, attempt)),
        "readers": store.history.readers("attempt", attempt.id).get(attempt.id, []),
        "takers": store.history.readers("checkout", attempt.id).get(attempt.id, []),
    } | _files(store, graded_files(store, attempt), query)


def _files(store: Store, files: Files, query: Query) -> Context:
    content = None
    if entry := files.get(query.get("file", "")):
        if entry.size > diff.MAX_FILE or b"\0" in (data := store.snapshots.read(entry.oid)):
            content = f"A binary or very large file, of {text.size(entry.size)}."
        else:
            content = text.cut(data.decode(errors="replace"), markup.MAX_TEXT)
    return {"files": slice_page(query, sorted(files.items()), "files", MAX_FILES), "content": content}


def _lineage(store: Store, query: Query) -> Context:
    tree = lineage(store, _task(store, query))
    return {
        "tree": tree,
        "path": slice_page(query, tree.path, "path", PATH_STEPS),
        "pairs": slice_page(query, tree.built_on, "pairs"),
    }


def _pareto(store: Store, query: Query) -> Context:
    task = _task(store, query)
    whole = store.attempts.front(task.name)
    numbers, stride = set(whole), len(whole) // MAX_FRONT + 1
    drawn = store.attempts.listed(list(dict.fromkeys([*whole[::stride], *whole[-1:]])))
    listed = fetch_page(
        query,
        lambda limit, start: store.attempts.listed(whole[start : start + limit]),
        rows=MAX_FRONT,
        total=len(whole),
    )
    others = [each for each in store.attempts.ranked(task.name, MAX_FRONT) if each.number not in numbers]
    charts = {
        name: [
            {"number": each.number, "agent": each.agent, "title": each.title, "score": each.score}
            | {"value": value, "front": each.number in numbers}
            for each in (*others, *drawn)
            if isinstance(value := each.metrics.get(name), int | float)
        ]
        for name in task.objectives
    }
    return {"front": listed, "charts": charts, "limit": MAX_FRONT, "stride": stride}


def _knowledge(store: Store, query: Query) -> Context:
    search = store.search.parse(query.get("q", ""))
    matches = store.search.knowledge(search)
    hits = fetch_page(query, matches.hits, "hits", total=matches.count())
    return {
        "search": search,
        "hits": hits,
        "found_notes": {hit.ref: store.notes.named(hit.ref) for hit in hits.items if not hit.ref.startswith("skill:")},
        "notes": fetch_page(query, partial(store.notes.listed, superseded=True)),
        "skills": store.skills.latest(),
        "credit": store.skills.credit,
        "readers": store.history.readers("note"),
        "users": store.history.readers("skill"),
    }


def _note(store: Store, query: Query) -> Context:
    note = store.notes.named(query.get("id", ""))
    readers = store.history.readers("note", note.id).get(note.id, [])
    return {"note": note, "entries": store.notes.entries(note), "readers": readers}


def _skill(store: Store, query: Query) -> Context:
    latest = store.skills.named(query.get("name", ""))
    versions = store.skills.versions(latest.name)
    skill = next((each for each in versions if str(each.version) == query.get("version")), latest)
    users = store.history.users_by_version(skill.name, shared=store.settings.sharing.skills)
    return {"skill": skill, "versions": versions, "users": users} | _files(
        store, store.snapshots.files(skill.tree), query
    )


def _agent(store: Store, query: Query) -> Context:
    agent = store.agents.get(query.get("name", ""))
    lessons = sorted(store.memory.lessons(agent.name), key=lambda lesson: -lesson.updated)
    if store.problems.count():
        attempts = coevolved.latest_attempts(store, 5, agent=agent.name)
    else:
        attempts = store.attempts.ranked(agent.task, 5, agent=agent.name)

    def with_insights(limit: int, start: int) -> list[object]:
        return [(lesson, store.memory.insight(lesson.insight)) for lesson in lessons[start : start + limit]]

    return {
        "name": agent.name,
        "spawned": agent.spawned,
        "transcript": fetch_page(
            query,
            lambda limit, start: Tail(store.folder, agent.name).read(start + limit)[::-1][start:],
            "transcript",
            TRANSCRIPT_LINES,
        ),
        "deliveries": fetch_page(query, partial(store.history.deliveries, agent.name), "notices"),
        "attempts": attempts,
        "persona": agent.persona,
        "lessons": fetch_page(query, with_insights, "lessons", MAX_LESSONS, len(lessons)),
    }


def _agents(store: Store, query: Query) -> Context:
    return {
        "inbox": slice_page(query, store.notices.messages_to("operator", -1)[::-1], "messages"),
        "refusals": slice_page(query, store.refusals.all(), "refusals"),
    }


def _analysis(store: Store, query: Query) -> Context:
    read = sorted(store.history.readers("note").items(), key=lambda each: -len(each[1]))[:MOST_READ]
    return {"tables": tables(measures(store)), "most_read": [(store.notes.named(ref), who) for ref, who in read]}


def _address(page: str, /, **query: object) -> str:
    return f"#/{page}?{urlencode(query, errors='replace')}".removesuffix("?")


_PAGES: dict[str, Callable[[Store, Query], Context]] = {
    "overview": _overview,
    "attempts": _attempts,
    "attempt": _attempt,
    "lineage": _lineage,
    "pareto": _pareto,
    "knowledge": _knowledge,
    "note": _note,
    "skill": _skill,
    "agents": _agents,
    "agent": _agent,
    "analysis": _analysis,
    "meetings": _meetings,
    "meeting": lambda store, query: pool.meeting(store, query.get("id", "")),
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"to": _address, "words": competence_tables, "max_terms": MAX_TERMS}
_TEMPLATES.filters |= {
    "score": jinja2.pass_context(lambda context, *asked: context["scores"](*asked)),
    "exact": text.score,
    "metric": metric,
    "fraction": fraction,
    "dollars": text.dollars,
    "duration": text.duration,
    "size": text.size,
    "plural": text.plural,
    "printable": text.printable,
    "one_line": text.one_line,
    "markdown": markup.markdown,
    "picture": markup.picture,
    "gain": lambda value: "" if value is None else f"{value:+.4g}",
    "clock": lambda when: Markup('<time data-at="{}"></time>').format(when),
}
