"""The JSON figures of a co-evolving run: `competence` in its status, and a stream's `analysis`.

A stream's rewards are computed from its attempts as they stand now, so that the operator's corrections count.
"""

import json
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate
from statistics import fmean
from typing import Any, NamedTuple

from coral_mcp.analysis.rows import leaderboard_row, spend_of
from coral_mcp.coevolution.meeting_tables import Insight, Meeting
from coral_mcp.coevolution.member_tables import Decision, Membership
from coral_mcp.coevolution.outcomes import problem_reward
from coral_mcp.coevolution.pool import Pool

Json = dict[str, Any]
MAX_POINTS = 200
LATEST_DREAMS = 50


class TeamAnswer(NamedTuple):
    """A stream's round that has a reward."""

    round: int
    task: str
    niche: str
    structure: str
    team: list[str]
    attempt: int | None
    reward: float


def team_answers(pool: Pool) -> list[TeamAnswer]:
    """One for each problem that is done, in the stream's order."""
    rows = pool.store.db.tuples(
        "SELECT m.id, m.task, m.niche, m.structure, m.team, m.attempt, m.problem,"
        " a.score, s.score, p.worst, p.best, json_extract(t.spec, '$.direction')"
        " FROM meetings m JOIN problems p ON p.number = m.problem JOIN tasks t ON t.name = m.task"
        " LEFT JOIN attempts a ON a.number = m.attempt LEFT JOIN attempts s ON s.number = t.seed"
        " WHERE m.kind = 'round' AND m.reward IS NOT NULL ORDER BY m.problem"
    )
    # The last five columns determine the reward. Most rounds share them, so thousands need only a few look-ups.
    rewards: dict[tuple[object, ...], float] = {}
    answers = []
    for round_id, task, niche, structure, team, attempt, problem, *scores in rows:
        if (key := tuple(scores)) not in rewards and attempt is not None:
            rewards[key] = problem_reward(pool, pool.problems.get(problem), pool.store.attempts.get(attempt))
        answers.append(TeamAnswer(round_id, task, niche, structure, json.loads(team), attempt, rewards.get(key, 0.0)))
    return answers


def answer_rows(pool: Pool, answers: Iterable[TeamAnswer]) -> list[Json]:
    """What a stream has in place of a leaderboard."""
    return [
        leaderboard_row(pool.store.attempts.get(each.attempt))
        | {"task": each.task, "niche": each.niche, "round": f"r{each.round}", "reward": each.reward}
        for each in answers
        if each.attempt is not None
    ]


def stream_progress(pool: Pool, answers: Sequence[TeamAnswer]) -> Json:
    """How many problems are done and their mean reward, in all and by niche."""
    rewards = _grouped((each.niche, each.reward) for each in answers)
    niches = {
        niche: {"problems": count, "done": len(rewards[niche]), "reward": _mean(rewards[niche])}
        for niche, count in pool.problems.count_by_niche().items()
    }
    totals = {"problems": pool.problems.count(), "done": len(answers), "reward": _mean(each.reward for each in answers)}
    return {"name": pool.stream["name"], **totals, "niches": niches}


def stream_measures(pool: Pool) -> Json:
    """For the whole pool, and for each brand over the teams that had one of its members."""
    store, answers = pool.store, team_answers(pool)
    spent = store.spend.subtotals(in_flight=not store.folder.has_server())
    brand_of = {agent.name: agent.brand for agent in store.agents.all()}
    niches = sorted({each.niche for each in answers})

    def group(brand: str | None) -> Json:
        own = [each for each in answers if brand is None or brand in map(brand_of.get, each.team)]
        spend = spend_of(part for part in spent if brand in (None, part.brand))
        return {
            "agents": sum(brand in (None, each) for each in brand_of.values()),
            "done": len(own),
            "reward": _mean(each.reward for each in own),
            "solved": sum(each.reward == 1 for each in own),
            "niches": {niche: _mean(each.reward for each in own if each.niche == niche) for niche in niches},
            "spend": spend,
            "cost_per_problem": spend["cost"] / len(own) if own and spend["cost"] is not None else None,
        }

    brands = {brand: group(brand) for brand in sorted(set(brand_of.values()))}
    return {"stream": pool.stream["name"], "all": group(None), "brands": brands}


def competence(pool: Pool, states: Mapping[str, str]) -> Json:
    """The key `competence` of a run's status. `states` has the state of every agent, by name."""
    db, window = pool.store.db, pool.settings.anchor_window
    history, decisions, known = pool.outcomes.history(), pool.members.decisions(), pool.members.all()
    memberships = [known.get(name, Membership(name)) for name in states]
    if pool.on_stream:
        answers = team_answers(pool)
        rounds, rewards = [(each.structure, each.reward) for each in answers], [each.reward for each in answers]
        stream = stream_progress(pool, answers)
    else:
        rounds = db.tuples("SELECT structure, reward FROM meetings WHERE kind = 'round' AND reward IS NOT NULL")
        rewards, stream = [reward for _, reward, _ in history], None
    unanswered = db.value("SELECT count(*) FROM meetings WHERE kind = 'round' AND reward IS NULL AND ended IS NOT NULL")
    taught = pool.insights.who_taught_whom()
    return {
        "settings": pool.store.settings.coevolution,
        "niches": sorted({*pool.members.niches(), *pool.problems.count_by_niche()}),
        "members": _members(pool, memberships, states),
        "specialization": _specialization([(number, index) for number, _, index in history], window),
        "rewards": reward_history(rewards, window),
        "taught": [{"teacher": teacher, "pupil": pupil, "insights": count} for teacher, pupil, count in taught],
        **_dreams(pool),
        "rounds": _rounds(rounds) | {"unanswered": unanswered},
        "family": _family(pool, memberships, states, decisions),
        "decisions": [asdict(each) for each in decisions],
        "stream": stream,
    }


def reward_history(rewards: Sequence[float], window: int) -> list[Json]:
    """At each point, the mean of all the rewards so far, and of the last `window`."""
    totals = [0.0, *accumulate(rewards)]
    return [
        {"task": end, "mean": totals[end] / end, "recent": (totals[end] - totals[end - width]) / width}
        for end, width in ((at + 1, min(at + 1, window)) for at in sample_positions(len(rewards)))
    ]


def sample_positions(count: int) -> list[int]:
    """Up to `MAX_POINTS` evenly spaced positions in a list of this length, ending with the last."""
    stride = max(count - 1, 0) // MAX_POINTS + 1
    return list(range(count - 1, -1, -stride))[::-1]


def dream_costs(pool: Pool) -> dict[int, float]:
    """By id, all that a dream's members spent while it lasted. A dream with no priced request is left out."""
    db = pool.store.db
    participants = db.tuples(
        "SELECT DISTINCT m.id, agent, started, ended FROM meetings m CROSS JOIN steps ON meeting = m.id"
        " WHERE kind = 'dream'"
    )
    if not participants:
        return {}
    charges: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    priced = "SELECT agent, created, cost FROM spend WHERE cost IS NOT NULL AND NOT in_flight ORDER BY created, cost"
    for agent, created, cost in db.tuples(priced):
        charges[agent].append((created, cost))
    costs: dict[int, float] = {}
    for dream, agent, started, ended in participants:
        own = charges[agent]
        if during := own[bisect_left(own, (started,)) : bisect_right(own, (math.inf if ended is None else ended,))]:
            costs[dream] = round(costs.get(dream, 0) + sum(cost for _, cost in during), 9)
    return costs


def _members(pool: Pool, memberships: Sequence[Membership], states: Mapping[str, str]) -> list[Json]:
    averages, lessons = pool.members.competence(), pool.lessons.count_by_agent()
    brands = {agent.name: agent.brand for agent in pool.store.agents.all()}

    def member(membership: Membership) -> Json:
        name = membership.agent
        own = sorted(averages.get(name, {}).items())
        return {
            "name": name,
            "brand": brands[name],
            "state": states[name],
            "origin": membership.origin,
            "parent": membership.parent,
            "speciality": membership.speciality,
            "tasks": sum(average.tasks for _, average in own),
            "rolling_reward": _mean(pool.outcomes.rewards(name, pool.settings.reward_window)),
            "lessons": lessons[name],
            "niches": {niche: {"competence": average.value, "tasks": average.tasks} for niche, average in own},
        }

    return [member(each) for each in memberships]


def _specialization(points: Sequence[tuple[int, float]], window: int) -> Json:
    """The index reads high until its window is full, so the mean leaves out those early points once it can."""
    settled = [index for task, index in points if task >= window]
    return {
        "now": points[-1][1] if points else None,
        "mean": _mean(settled or (index for _, index in points)),
        "window": window,
        "early": not settled,
        "history": [{"task": points[at][0], "index": points[at][1]} for at in sample_positions(len(points))],
    }


def _rounds(rounds: Sequence[tuple[str, float]]) -> Json:
    by_structure = sorted(_grouped(rounds).items())
    structures = {name: {"count": len(rewards), "reward": _mean(rewards)} for name, rewards in by_structure}
    return {"count": len(rounds), "structures": structures}


def _dreams(pool: Pool) -> Json:
    """The latest dreams, oldest first, and totals over all of them."""
    costs, insights = dream_costs(pool), pool.insights.count_by_state()
    causes = dict(pool.store.db.tuples("SELECT cause, count(*) FROM meetings WHERE kind = 'dream' GROUP BY cause"))
    totals = {
        "dreams": sum(causes.values()),
        "causes": causes,
        "insights": insights.total(),
        "verified": insights["verified"],
        "cost": round(sum(costs.values()), 9) if costs else None,
    }
    latest = reversed(pool.meetings.latest("dream", LATEST_DREAMS))
    return {"dreams": [_dream(pool, each, costs.get(each.id)) for each in latest], "dream_totals": totals}


def _dream(pool: Pool, dream: Meeting, cost: float | None) -> Json:
    return {
        "id": f"d{dream.id}",
        "cause": dream.cause,
        "niche": dream.niche,
        "team": list(dream.team),
        "phase": dream.phase,
        "ended": dream.ended,
        "remark": dream.remark,
        "cost": cost,
        "insights": [_insight(pool, each) for each in pool.insights.of_dream(dream.id)],
    }


def _insight(pool: Pool, insight: Insight) -> Json:
    return {
        "id": insight.name,
        "author": insight.author,
        "text": insight.text,
        "scope": "general" if insight.general else insight.niche,
        "state": insight.state,
        "attempt": None if insight.attempt is None else f"a{insight.attempt}",
        "pupils": [each.pupil for each in pool.insights.teachings(insight)],
    }


def _family(
    pool: Pool, memberships: Sequence[Membership], states: Mapping[str, str], decisions: Sequence[Decision]
) -> list[Json]:
    """The family tree, depth first."""
    fates = {each.member: "pruned" for each in decisions if each.operator == "prune"}
    fates |= {each.member: f"merged into {each.other}" for each in decisions if each.operator == "merge"}
    created_after = {each.member: each.after for each in decisions if each.operator in ("fork", "seed")}
    children: defaultdict[str | None, list[Membership]] = defaultdict(list)
    for each in reversed(memberships):
        children[each.parent if each.parent in states else None].append(each)
    family, stack = [], [(each, 0) for each in children[None]]
    while stack:
        membership, generation = stack.pop()
        name = membership.agent
        family.append(
            {
                "name": name,
                "origin": membership.origin,
                "parent": membership.parent,
                "joined": created_after.get(name) or pool.outcomes.count_before(pool.store.agents.get(name).created),
                "fate": fates.get(name, "removed") if states[name] == "removed" else None,
                "generation": generation,
            }
        )
        stack += [(child, generation + 1) for child in children[name]]
    return family


def _grouped(pairs: Iterable[tuple[str, float]]) -> defaultdict[str, list[float]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def _mean(values: Iterable[float]) -> float | None:
    return fmean(listed) if (listed := list(values)) else None
