"""A stream's result: what each team's answer is worth as its attempt stands now, so that corrections count."""

import json
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate
from statistics import fmean
from typing import Any, NamedTuple

from coral_mcp.analysis.rows import spend_of
from coral_mcp.coevolution import queries
from coral_mcp.coevolution.queries import Answered, reward_for
from coral_mcp.coevolution.tables import Decision, Insight, Meeting, Membership
from coral_mcp.errors import CoralError
from coral_mcp.store.store import Store

StreamJson = dict[str, Any]
MAX_POINTS = 200


class TeamAnswer(NamedTuple):
    to: Answered
    reward: float


def answers(store: Store) -> list[TeamAnswer]:
    """One for each problem done, in order. Most share their scores, so each reward is worked out once."""
    known: dict[tuple[object, ...], float] = {}

    def reward(each: Answered) -> float:
        if each.attempt is None:
            return 0.0
        if each.basis not in known:
            known[each.basis] = reward_for(store, store.problems.get(each.problem), store.attempts.get(each.attempt))
        return known[each.basis]

    return [TeamAnswer(each, reward(each)) for each in queries.answered(store)]


def mean(values: Iterable[float]) -> float | None:
    return fmean(listed) if (listed := list(values)) else None


def stream_progress(store: Store, done: Sequence[TeamAnswer]) -> StreamJson | None:
    if (name := queries.stream_name(store)) is None:
        return None
    rewards: defaultdict[str, list[float]] = defaultdict(list)
    for answer in done:
        rewards[answer.to.niche].append(answer.reward)
    niches = {
        niche: {"problems": count, "done": len(rewards[niche]), "reward": mean(rewards[niche])}
        for niche, count in queries.problems_by_niche(store).items()
    }
    whole = {"problems": store.problems.count(), "done": len(done), "reward": mean(each.reward for each in done)}
    return {"name": name, **whole, "niches": niches}


def thinned(count: int) -> list[int]:
    """Up to `MAX_POINTS` evenly spaced positions, with the last."""
    return list(range(count - 1, -1, -(max(count - 1, 0) // MAX_POINTS + 1)))[::-1]


def reward_history(rewards: Sequence[float], window: int) -> list[StreamJson]:
    """The mean of all the rewards so far, and of the last `window`."""
    totals = [0.0, *accumulate(rewards)]
    return [
        {"task": end, "mean": totals[end] / end, "recent": (totals[end] - totals[end - width]) / width}
        for end, width in ((at + 1, min(at + 1, window)) for at in thinned(len(rewards)))
    ]


def stream_measures(store: Store) -> StreamJson:
    """For the whole pool, and for each brand over the teams that had one of its members."""
    done, spent = answers(store), store.spend.subtotals(in_flight=not store.folder.is_held())
    brand_of = {agent.name: agent.brand for agent in store.agents.all()}
    teams = [{brand_of.get(name) for name in json.loads(each.to.team)} for each in done]

    def group(brand: str | None) -> StreamJson:
        own = [each for each, team in zip(done, teams, strict=True) if brand is None or brand in team]
        spend = spend_of(part for part in spent if brand in (None, part.brand))
        return {
            "agents": sum(brand in (None, each) for each in brand_of.values()),
            "done": len(own),
            "reward": mean(each.reward for each in own),
            "solved": sum(each.reward == 1 for each in own),
            "niches": {
                niche: mean(each.reward for each in own if each.to.niche == niche)
                for niche in sorted({each.to.niche for each in done})
            },
            "spend": spend,
            "cost_per_problem": spend["cost"] / len(own) if own and spend["cost"] is not None else None,
        }

    brands = {brand: group(brand) for brand in sorted(set(brand_of.values()))}
    return {"stream": queries.stream_name(store), "all": group(None), "brands": brands}


def refuse_best(store: Store, command: str) -> None:
    """Scores of different problems cannot be ranked together."""
    if store.problems.count():
        raise CoralError(
            f"This run is a stream, so it has no single best attempt. Name one, as in 'coral-mcp {command} a17'."
            " 'coral-mcp leaderboard' lists each problem's answer, and 'coral-mcp export --as csv' every attempt."
        )


# What the dreams of a co-evolving run gave, and what they cost.


LATEST = 50
DreamJson = dict[str, Any]


def dreams(store: Store) -> DreamJson:
    """The latest, oldest first, and totals over all."""
    costs, causes, insights = dream_costs(store), queries.dream_counts(store), queries.insight_counts(store)
    totals = {
        "dreams": sum(causes.values()),
        "causes": causes,
        "insights": insights.total(),
        "verified": insights["verified"],
        "cost": round(sum(costs.values()), 9) if costs else None,
    }
    latest = store.meetings.latest("dream", LATEST)[::-1]
    return {"dreams": [_dream(store, each, costs.get(each.id)) for each in latest], "dream_totals": totals}


def dream_costs(store: Store) -> dict[int, float]:
    """All that a dream's members spent while it lasted. A dream with no priced request is left out."""
    if not (dreamers := queries.dreamers(store)):
        return {}
    charges: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for agent, created, cost in queries.charges(store):
        charges[agent].append((created, cost))
    for own in charges.values():
        own.sort()
    costs: dict[int, float] = {}
    for dream, agent, started, ended in dreamers:
        own = charges[agent]
        if during := own[bisect_left(own, (started,)) : bisect_right(own, (math.inf if ended is None else ended,))]:
            costs[dream] = round(costs.get(dream, 0) + sum(cost for _, cost in during), 9)
    return costs


def _dream(store: Store, dream: Meeting, cost: float | None) -> DreamJson:
    return {
        "id": f"d{dream.id}",
        "cause": dream.cause,
        "niche": dream.niche,
        "team": list(dream.team),
        "phase": dream.phase,
        "ended": dream.ended,
        "remark": dream.remark,
        "cost": cost,
        "insights": [_insight(store, each) for each in store.memory.insights(dream.id)],
    }


def _insight(store: Store, insight: Insight) -> DreamJson:
    return {
        "id": insight.name,
        "author": insight.author,
        "text": insight.text,
        "scope": "general" if insight.general else insight.niche,
        "state": insight.state,
        "attempt": None if insight.attempt is None else f"a{insight.attempt}",
        "pupils": [each.pupil for each in queries.teachings(store, insight.id)],
    }


# Where a co-evolving pool stands. docs/analysis.md defines each key.


Json = dict[str, Any]


def competence(store: Store, settings: Mapping[str, Any], states: Mapping[str, str]) -> Json:
    """`states` has every agent's, by name."""
    done, outcomes, decisions = answers(store), queries.outcomes(store), store.pool.decisions()
    headline, window = stream_progress(store, done), settings.get("anchor_window", 32)
    places = _places(store, states)
    rounds = [(each.to.structure, each.reward) for each in done] if headline else queries.round_rewards(store)
    rewards = [each.reward for each in done] if headline else [reward for _, reward, _ in outcomes]
    return {
        "settings": dict(settings),
        "niches": sorted({*store.pool.niches(), *(headline["niches"] if headline else ())}),
        "members": _members(store, places, states, settings.get("reward_window", 10)),
        "specialization": _specialization([(number, index) for number, _, index in outcomes], window),
        "rewards": reward_history(rewards, window),
        "taught": [{"teacher": one, "pupil": other, "insights": n} for one, other, n in queries.taught(store)],
        **dreams(store),
        "rounds": _rounds(rounds) | {"unanswered": queries.unanswered_rounds(store)},
        "family": _family(store, places, states, decisions),
        "decisions": [asdict(each) for each in decisions],
        "stream": headline,
    }


def _places(store: Store, names: Iterable[str]) -> list[Membership]:
    known = store.pool.memberships()
    return [known.get(name, Membership(name)) for name in names]


def _members(store: Store, places: Sequence[Membership], states: Mapping[str, str], window: int) -> list[Json]:
    averages, lessons = store.pool.competence(), queries.lesson_counts(store)
    brands = {agent.name: agent.brand for agent in store.agents.all()}

    def member(place: Membership) -> Json:
        name, own = place.agent, sorted(averages.get(place.agent, {}).items())
        return {
            "name": name,
            "brand": brands[name],
            "state": states[name],
            "origin": place.origin,
            "parent": place.parent,
            "speciality": place.speciality,
            "tasks": sum(average.tasks for _, average in own),
            "rolling_reward": mean(store.pool.rewards(name, window)),
            "lessons": lessons[name],
            "niches": {niche: {"competence": average.value, "tasks": average.tasks} for niche, average in own},
        }

    return [member(place) for place in places]


def _specialization(points: Sequence[tuple[int, float]], window: int) -> Json:
    """Few tasks can have had only few anchors, so the mean leaves the early points out once there are others."""
    settled = [index for task, index in points if task >= window]
    return {
        "now": points[-1][1] if points else None,
        "mean": mean(settled or (index for _, index in points)),
        "window": window,
        "early": not settled,
        "history": [{"task": points[at][0], "index": points[at][1]} for at in thinned(len(points))],
    }


def _rounds(rounds: Iterable[tuple[str, float]]) -> Json:
    rewards: defaultdict[str, list[float]] = defaultdict(list)
    for structure, reward in rounds:
        rewards[structure].append(reward)
    structures = {name: {"count": len(own), "reward": mean(own)} for name, own in sorted(rewards.items())}
    return {"count": sum(map(len, rewards.values())), "structures": structures}


def _family(
    store: Store, places: Sequence[Membership], states: Mapping[str, str], decisions: Sequence[Decision]
) -> list[Json]:
    """Each member is followed by its descendants."""
    fates = {each.member: "pruned" for each in decisions if each.operator == "prune"}
    fates |= {each.member: f"merged into {each.other}" for each in decisions if each.operator == "merge"}
    made = {each.member: each.after for each in decisions if each.operator in ("fork", "seed")}
    children: defaultdict[str | None, list[Membership]] = defaultdict(list)
    for place in reversed(places):
        children[place.parent if place.parent in states else None].append(place)
    found, waiting = [], [(place, 0) for place in children[None]]
    while waiting:
        place, depth = waiting.pop()
        fate = fates.get(place.agent, "removed") if states[place.agent] == "removed" else None
        joined = made.get(place.agent) or queries.outcomes_before(store, store.agents.get(place.agent).created)
        about = {"name": place.agent, "origin": place.origin, "parent": place.parent, "joined": joined}
        found.append(about | {"fate": fate, "generation": depth})
        waiting += [(child, depth + 1) for child in children[place.agent]]
    return found
