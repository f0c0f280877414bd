"""Read-only questions about a co-evolving run as a whole."""

import json
from collections import Counter
from typing import NamedTuple

from coral_mcp import text
from coral_mcp.coevolution.tables import Meeting, Problem
from coral_mcp.errors import CoralError
from coral_mcp.store.attempts import SEED, Attempt, parse_number
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask


class Answered(NamedTuple):
    """A stream's round that has a reward."""

    round: int
    problem: int
    task: str
    niche: str
    structure: str
    team: str
    """JSON."""
    attempt: int | None
    basis: tuple[object, ...]
    """Everything that its reward depends on."""


class Teaching(NamedTuple):
    pupil: str
    competence: float
    median: float


def stream_name(store: Store) -> str | None:
    """None for a run of one task."""
    if not store.problems.count():
        return None
    return stream["name"] if (stream := store.settings.stream) else "stream"


def answered(store: Store) -> list[Answered]:
    """In the stream's order."""
    rows = store.db.tuples(
        "SELECT m.id, m.problem, m.task, m.niche, m.structure, m.team, m.attempt,"
        " a.score, s.score, p.worst, p.best, json_extract(t.spec, '$.direction')"
        " FROM meetings m JOIN problems p ON p.number = m.problem JOIN tasks t ON t.name = m.task"
        " LEFT JOIN attempts a ON a.number = m.attempt LEFT JOIN attempts s ON s.number = t.seed"
        " WHERE m.kind = 'round' AND m.reward IS NOT NULL ORDER BY m.problem"
    )
    return [Answered._make((*row[:7], row[7:])) for row in rows]


def problems_by_niche(store: Store) -> dict[str, int]:
    return dict(store.db.tuples("SELECT niche, count(*) FROM problems GROUP BY niche ORDER BY niche"))


def answer_gaps(store: Store) -> list[str]:
    """The promises that the grading of any team's answer could not keep."""
    sql = "SELECT DISTINCT gaps FROM meetings JOIN attempts ON number = attempt WHERE kind = 'round'"
    return [gap for (gaps,) in store.db.tuples(sql) for gap in json.loads(gaps)]


def task_named(store: Store, name: str) -> StoredTask:
    if store.db.row("SELECT 1 FROM tasks WHERE name = ?", name):
        return store.tasks.get(name)
    if store.problems.of_task(name):
        raise CoralError(f"The stream has not reached '{text.one_line(name, 60)}', so it has no attempts yet.")
    advice = text.did_you_mean(name, (known for (known,) in store.db.tuples("SELECT name FROM tasks")))
    raise CoralError(f"This run has no task '{text.one_line(name, 60)}'. {text.one_line(advice, 300)}")


def current_task(store: Store) -> StoredTask:
    """That of the latest meeting, or the first."""
    name = store.db.value("SELECT task FROM meetings ORDER BY id DESC LIMIT 1")
    return store.tasks.get(name) if name else store.tasks.first()


def latest_attempts(store: Store, limit: int, offset: int = 0, agent: str | None = None) -> list[Attempt]:
    """At any task, without seeds and trials."""
    where = "agent != ? AND agent = coalesce(?, agent) AND NOT trial"
    sql = f"SELECT number FROM attempts WHERE {where} ORDER BY number DESC LIMIT ? OFFSET ?"
    return [store.attempts.get(number) for (number,) in store.db.tuples(sql, SEED, agent, limit, offset)]


def meeting_named(store: Store, reference: str) -> Meeting:
    if number := store.db.value("SELECT id FROM meetings WHERE id = ?", parse_number(reference, "[rd]")):
        return store.meetings.get(number)
    raise CoralError(f"There is no round or dream '{text.one_line(reference, 40)}'. Their ids look like r3 and d4.")


def meetings(store: Store, kind: str | None, limit: int, offset: int = 0) -> list[Meeting]:
    """Newest first."""
    sql = "SELECT id FROM meetings WHERE kind = coalesce(?, kind) ORDER BY id DESC LIMIT ? OFFSET ?"
    return [store.meetings.get(number) for (number,) in store.db.tuples(sql, kind, limit, offset)]


def dreams_after(store: Store, round_id: int) -> list[int]:
    return [number for (number,) in store.db.tuples("SELECT id FROM meetings WHERE round = ?", round_id)]


def round_behind(store: Store, attempt: int) -> Meeting | None:
    number = store.db.value("SELECT id FROM meetings WHERE kind = 'round' AND attempt = ?", attempt)
    return store.meetings.get(number) if number else None


def round_rewards(store: Store) -> list[tuple[str, float]]:
    """The structure of each round that has a reward, and that reward as it was given."""
    return store.db.tuples("SELECT structure, reward FROM meetings WHERE kind = 'round' AND reward IS NOT NULL")


def unanswered_rounds(store: Store) -> int:
    sql = "SELECT count(*) FROM meetings WHERE kind = 'round' AND reward IS NULL AND ended IS NOT NULL"
    return int(store.db.value(sql))


def outcomes(store: Store) -> list[tuple[int, float, float]]:
    """The number, reward and specialization index of each."""
    return store.db.tuples("SELECT number, reward, specialization FROM outcomes ORDER BY number")


def outcomes_before(store: Store, moment: float) -> int:
    first_after = store.db.value("SELECT number FROM outcomes WHERE created >= ? ORDER BY number LIMIT 1", moment)
    return store.pool.outcome_count() if first_after is None else int(first_after) - 1


def lesson_counts(store: Store) -> Counter[str]:
    return Counter(dict(store.db.tuples("SELECT agent, count(*) FROM lessons GROUP BY agent")))


def insight_counts(store: Store) -> Counter[str]:
    """By state."""
    return Counter(dict(store.db.tuples("SELECT state, count(*) FROM insights GROUP BY state")))


def dream_counts(store: Store) -> dict[str, int]:
    """By cause."""
    return dict(store.db.tuples("SELECT cause, count(*) FROM meetings WHERE kind = 'dream' GROUP BY cause"))


def taught(store: Store) -> list[tuple[str, str, int]]:
    """Teacher, pupil and the number of insights, the most first. An author that was given its own is no pupil."""
    return store.db.tuples(
        "SELECT author, pupil, count(*) FROM teachings JOIN insights ON id = insight WHERE pupil != author"
        " GROUP BY author, pupil ORDER BY count(*) DESC, author, pupil"
    )


def teachings(store: Store, insight: int) -> list[Teaching]:
    sql = "SELECT pupil, competence, median FROM teachings WHERE insight = ? ORDER BY pupil"
    return list(map(Teaching._make, store.db.tuples(sql, insight)))


def dreamers(store: Store) -> list[tuple[int, str, float, float | None]]:
    """Each dream's id, start and end, once for each agent that had a step in it."""
    return store.db.tuples(
        "SELECT DISTINCT m.id, agent, started, ended FROM meetings m CROSS JOIN steps ON meeting = m.id"
        " WHERE kind = 'dream'"
    )


def charges(store: Store) -> list[tuple[str, float, float]]:
    """The agent, time and cost of each finished request that has a price."""
    return store.db.tuples("SELECT agent, created, cost FROM spend WHERE cost IS NOT NULL AND NOT in_flight")


# What an attempt at a stream's problem is worth, from 0 to 1.


def reward_for(store: Store, problem: Problem, attempt: Attempt) -> float:
    """How far its score went from the problem's `worst` to its `best`. No score is worth 0."""
    if attempt.score is None:
        return 0.0
    task = store.tasks.get(attempt.task)
    worst = store.attempts.get(task.seed).score if problem.worst is None else problem.worst
    merit = task.direction.merit
    if problem.best is not None and merit(attempt.score) >= merit(problem.best):
        return 1.0
    if worst is None:  # The seed has no score, so any is a gain.
        return 1.0 if problem.best is None else 0.0
    if merit(attempt.score) <= merit(worst):
        return 0.0
    return 1.0 if problem.best is None else (attempt.score - worst) / (problem.best - worst)
