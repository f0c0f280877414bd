"""The tools that submit, read and rank attempts."""

import json
from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from coral_mcp import text
from coral_mcp.run import bench
from coral_mcp.run.submit import Edit, submit
from coral_mcp.server import paging
from coral_mcp.server.tools.tool import Arguments, Caller, Json, Many, Reply, Tool, in_a_thread
from coral_mcp.store import diff
from coral_mcp.store.attempts import Attempt

OUTPUT_SHOWN = 1500
Wait = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_TEXT = {"type": "string"}
_NOTICES = {"notices": {"type": "array", "items": {"type": "object"}}}
_ATTEMPT = {
    "type": "object",
    "properties": {
        **dict.fromkeys(("id", "agent", "title", "status", "feedback"), _TEXT),
        "record": {"type": "boolean"},
        "metrics": {"type": "object"},
        **_NOTICES,
    },
    # `score` and `parent` can be null, which no flat schema that every client takes can say.
    "required": ["id", "status", "score", "parent"],
}
_ATTEMPTS = {
    "type": "object",
    "properties": {"attempts": {"type": "array", "items": {"type": "object"}}, "direction": _TEXT, **_NOTICES},
    "required": ["attempts"],
}


class FileEdit(Arguments):
    path: str
    content: str | None = None
    delete: bool | None = False

    @model_validator(mode="after")
    def _one_or_the_other(self) -> Self:
        if self.content if self.delete else self.content is None:
            raise ValueError("give each file either its whole content, or delete: true")
        return self

    def as_edit(self) -> Edit:
        return Edit(self.path, None if self.delete else self.content)


class Submit(Arguments):
    """Snapshot your workspace and have it graded. Returns status, score and feedback. Status is improved, tied or
    regressed (against the better of its parent and your own best); crashed, timeout or invalid (the feedback says
    what to fix); or pending (wait with read_attempt). It uses one attempt of the shared budget, so test locally
    first. Files that were already scored come back with duplicate: true, at no cost."""

    title: str
    """One line on what you changed and why. Peers see it."""
    files: Many[FileEdit] = Field(default_factory=list)
    """Only if you cannot edit the workspace: whole files as {path, content}, or {path, delete: true}; under 4 MiB
    in all. Laid over parent if given, else over your workspace, which stays unchanged."""
    parent: str = ""
    """The attempt this builds on, such as a17. Default: your latest submission or checkout."""
    wait_seconds: Wait = 45
    """How long to wait for the grade. Default 45; 0 returns at once. A long wait may end early, as pending."""
    trial: bool = False
    """True for a cheap grading that is not ranked and uses no budget, if the brief offers trials."""


class ReadAttempt(Arguments):
    """Read anyone's attempt: its result, feedback, printed output where allowed, and its diff against its parent.
    Also the way to wait for one that is pending."""

    attempt: str
    """Its id, such as a17. The seed is a0."""
    wait_seconds: Wait = 45
    """How long to wait if it is pending. Default 45."""
    cursor: str = ""
    """From the last page, for more of the diff."""


class ReadLeaderboard(Arguments):
    """List the population's attempts, with scores and titles."""

    view: Literal["best", "recent", "agents", "pareto"] = "best"
    """best (default): top scores. recent: newest first, failures too. agents: each agent's best. pareto: those
    that no other beats on every objective."""
    limit: Annotated[int, Field(ge=1)] = 10
    """Default 10."""
    cursor: str = ""
    """From the last page."""


async def submit_for(
    caller: Caller, given: Submit, on_added: Callable[[Attempt], None] = lambda attempt: None
) -> Reply:
    edits = [each.as_edit() for each in given.files]
    run = caller.run
    done = await caller.blocking(
        submit, run.store, run.workspaces, caller.agent, given.title, edits, given.parent, given.trial, on_added
    )
    attempt = await _wait(caller, done.attempt, given.wait_seconds)
    result = await caller.blocking(_result, caller, attempt, done.hint) | {"duplicate": done.duplicate}
    return Reply(_attempt_text(result), result, attempt.number)


async def _read(caller: Caller, given: ReadAttempt) -> Reply:
    attempt = await caller.blocking(lambda: caller.sight().attempt(given.attempt))
    return await caller.blocking(_with_diff, caller, await _wait(caller, attempt, given.wait_seconds), given.cursor)


async def _wait(caller: Caller, attempt: Attempt, seconds: float) -> Attempt:
    if attempt.status == "pending" and seconds:
        with caller.waiting(seconds):
            return await bench.graded(caller.store, attempt.number)
    return attempt


def _result(caller: Caller, attempt: Attempt, hint: str = "") -> Json:
    sight = caller.sight()
    best = sight.best()
    if attempt.status == "pending":
        hint = f"{hint} It is still being graded: wait with read_attempt, and do not submit it again.".strip()
    result = sight.shown(attempt).public() | {
        "best": best.id if best else None,
        "best_score": best.score if best else None,
    }
    return result | ({"hint": hint} if hint else {})


def _with_diff(caller: Caller, attempt: Attempt, cursor: str) -> Reply:
    store, result = caller.store, _result(caller, attempt)
    if cursor:
        result |= {"feedback": text.one_line(attempt.feedback)}
    else:
        store.events.add_read(caller.agent.name, "attempt", attempt.id)
        result |= {"output": text.cut(store.attempts.details(attempt.number).output, OUTPUT_SHOWN)}
    base = attempt if attempt.parent is None else store.attempts.get(attempt.parent)
    changes = diff.between(store.snapshots, base.tree, attempt.tree)
    result["diff"], following = paging.page(changes, cursor, max(paging.PAGE - len(json.dumps(result)), 500))
    result |= {"next_cursor": following} if following else {}
    return Reply(_attempt_text(result) + paging.more(following), result, attempt.number)


def _attempt_text(result: Json) -> str:
    score = "" if result["score"] is None else f", score {_score_text(result)}"
    marks = "".join(
        f", {word}" for key, word in (("record", "a record"), ("duplicate", "duplicate")) if result.get(key)
    )
    lines = [
        f'{result["id"]} by {result["agent"]}, parent {result["parent"] or "none"}: "{result["title"]}"',
        f"Status {result['status']}{score}{marks}.",
        f"Best of the run: {result['best']}, score {text.score(result['best_score'])}." if result["best"] else "",
        result.get("hint", ""),
        f"Metrics: {json.dumps(result['metrics'], ensure_ascii=False)}" if result["metrics"] else "",
        *(f"{key.title()}:\n{result[key]}" for key in ("feedback", "output", "diff") if result.get(key)),
    ]
    return "\n".join(filter(None, lines))


def _score_text(attempt: Json) -> str:
    spread = (
        f" (mean of {attempt['repeats']}, spread {attempt['spread']:.3g})" if attempt.get("spread") is not None else ""
    )
    return text.score(attempt["score"]) + spread


def _leaderboard(caller: Caller, given: ReadLeaderboard) -> Reply:
    task, start = caller.store.tasks.get(caller.agent.task), paging.offset(given.cursor)
    limit = min(given.limit, 100)
    result = caller.sight().leaderboard(given.view, limit + 1, start)
    rows: list[Json] = []
    room = paging.PAGE
    for row in result["attempts"][:limit]:
        room -= len(json.dumps(row))
        if room < 0 and rows:
            break
        rows.append(row)
    following = str(start + len(rows)) if len(result["attempts"]) > len(rows) else ""
    result |= {"attempts": rows, **({"next_cursor": following} if following else {})}
    heading = f"View {given.view}; {task.direction.phrase}." if rows else "No attempts here yet."
    return Reply("\n".join([heading, *map(_row_text, rows)]) + paging.more(following), result)


def _row_text(row: Json) -> str:
    status = f"{row['status']}, a record" if row["record"] else row["status"]
    metrics = json.dumps(row["metrics"], ensure_ascii=False) if row["metrics"] else ""
    line = f"{row['id']} score {_score_text(row)} ({status}) by {row['agent']}, parent {row['parent'] or 'none'}"
    return f'{line}: "{row["title"]}" {row["feedback"]} {metrics}'.rstrip()


SUBMIT = Tool("submit_attempt", Submit, submit_for, reports_a_grade=True, output=_ATTEMPT)
READ = Tool("read_attempt", ReadAttempt, _read, read_only=True, reports_a_grade=True, output=_ATTEMPT)
LEADERBOARD = Tool("read_leaderboard", ReadLeaderboard, in_a_thread(_leaderboard), read_only=True, output=_ATTEMPTS)
