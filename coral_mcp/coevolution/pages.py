"""The values for the dashboard's pages about the pool and its meetings. Their templates are in `templates/`."""

from collections.abc import Mapping, Sequence
from functools import partial

from coral_mcp import text
from coral_mcp.analysis.rows import fetch_page, slice_page
from coral_mcp.coevolution import figures, summary
from coral_mcp.coevolution.dreams import numbered_strategies
from coral_mcp.coevolution.figures import Json
from coral_mcp.coevolution.meeting import changes_between
from coral_mcp.coevolution.meeting_tables import Meeting, Step
from coral_mcp.coevolution.outcomes import problem_reward
from coral_mcp.coevolution.pool import Pool
from coral_mcp.coevolution.structures import ballot_letters
from coral_mcp.errors import CoralError
from coral_mcp.store.attempts import parse_number

Query = Mapping[str, str]
MAX_NICHES = 24
MAX_FAMILY = 200
MAX_LESSONS = 200
MAX_DRAFT = 20_000
LATEST = 10
_STAGE_TITLES = {
    "choose": "Choose a structure",
    "solve": "Solve alone",
    "rebut": "Debate, round {repeat}",
    "vote": "Vote on the drafts",
    "decide": "The leader decides",
    "debate": "Debate the strategies",
    "verify": "Verify, try {repeat}",
}


def pool_page(pool: Pool, states: Mapping[str, str]) -> Json:
    competence, rounds = figures.competence(pool, states), pool.meetings.latest("round", LATEST)
    family = competence["family"]
    crowded = len(family) > MAX_FAMILY
    decisions: dict[str, list[Json]] = {}
    for each in competence["decisions"]:
        decisions.setdefault(each["member"], []).append(each)
    return {
        "pool": competence,
        "niches": summary.main_niches(competence, MAX_NICHES),
        "family": [each for each in family if not each["fate"]] if crowded else family,
        "crowded": crowded,
        "decisions": decisions,
        "rounds": rounds,
        "results": _current_rewards(pool, rounds),
    }


def meetings_page(pool: Pool, query: Query) -> Json:
    meetings = fetch_page(query, partial(pool.meetings.latest, query.get("view") or None))
    return {"meetings": meetings, "results": _current_rewards(pool, meetings.items)}


def meeting_page(pool: Pool, query: Query) -> Json:
    reference = query.get("id", "")
    if (meeting := pool.meetings.find(parse_number(reference, "[rd]"))) is None:
        raise CoralError(f"There is no round or dream '{text.one_line(reference, 40)}'. Their ids look like r3 and d4.")
    steps, seed = pool.steps.of_meeting(meeting.id), pool.store.tasks.get(meeting.task).seed
    return {
        "meeting": meeting,
        "steps": steps,
        "drafts": {
            step.id: text.cut(changes_between(pool.store, step.parent or seed, step.tree), MAX_DRAFT)
            for step in steps
            if step.tree
        },
        "insights": [(each, pool.insights.teachings(each)) for each in pool.insights.of_dream(meeting.id)],
        "dreams": [each.id for each in pool.meetings.dreams_after(meeting.id)],
        "cost": figures.dream_costs(pool).get(meeting.id) if meeting.kind == "dream" else None,
        "results": _current_rewards(pool, [meeting]),
        "titles": _stage_titles(steps),
        "ballot": _ballot(steps, meeting.team),
        "strategies": numbered_strategies(steps),
    }


def member_lessons(pool: Pool, query: Query) -> Json:
    """For an agent's page: its lessons, newest first, each with the insight that it came from."""
    lessons = sorted(pool.lessons.of(query["name"]), key=lambda lesson: -lesson.updated)
    with_insights = [(lesson, pool.insights.find(lesson.insight)) for lesson in lessons]
    return {"lessons": slice_page(query, with_insights, "lessons", MAX_LESSONS)}


def stream_overview(pool: Pool) -> Json:
    answers, window = figures.team_answers(pool), pool.settings.anchor_window
    return {
        "now": pool.meetings.current(),
        "rewards": figures.reward_history([each.reward for each in answers], window),
        "window": window,
        "answers": figures.answer_rows(pool, answers[::-1][:LATEST]),
    }


def answers_page(pool: Pool, query: Query) -> Json:
    answers = figures.team_answers(pool)
    return {"answers": fetch_page(query, lambda limit, start: figures.answer_rows(pool, answers[start:][:limit]))}


def _current_rewards(pool: Pool, meetings: Sequence[Meeting]) -> dict[int, Json]:
    """By id, what each rewarded round is worth now. Voiding its attempt changes the reward only on a stream."""
    found = {}
    for each in meetings:
        if each.attempt is not None and each.reward is not None:
            attempt = pool.store.attempts.get(each.attempt)
            reward = problem_reward(pool, pool.problems.get(each.problem), attempt) if each.problem else each.reward
            found[each.id] = {"void": attempt.status == "void", "reward": reward}
    return found


def _stage_titles(steps: Sequence[Step]) -> dict[int, str]:
    phases = {step.stage: step.phase for step in steps}
    return {
        stage: _STAGE_TITLES.get(phase, phase.capitalize()).format(
            repeat=sum(earlier <= stage and name == phase for earlier, name in phases.items())
        )
        for stage, phase in phases.items()
    }


def _ballot(steps: Sequence[Step], team: Sequence[str]) -> dict[str, Step]:
    """The draft that each letter of a vote stood for."""
    if not any(step.phase in ("vote", "decide") for step in steps):
        return {}
    latest = {step.agent: step for step in steps if step.phase in ("solve", "rebut") and step.tree}
    return ballot_letters(latest[name] for name in team if name in latest)
