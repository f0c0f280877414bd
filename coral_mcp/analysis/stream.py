"""A stream's result: what each team's answer is worth as its attempt stands now, so that corrections count."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any, NamedTuple

from coral_mcp.analysis.rewards import reward_for
from coral_mcp.analysis.rows import spend_of
from coral_mcp.errors import CoralError
from coral_mcp.store import coevolved
from coral_mcp.store.coevolved import Answered
from coral_mcp.store.store import Store

Json = dict[str, Any]
MAX_POINTS = 200


class Answer(NamedTuple):
    to: Answered
    reward: float


def answers(store: Store) -> list[Answer]:
    """One for each problem done, in order. Most share their scores, so each reward is worked out once."""
    known: dict[tuple[object, ...], float] = {}

    def reward(each: Answered) -> float:
        if each.attempt is None:
            return 0.0
        if each.basis not in known:
            known[each.basis] = reward_for(store, store.problems.get(each.problem), store.attempts.get(each.attempt))
        return known[each.basis]

    return [Answer(each, reward(each)) for each in coevolved.answered(store)]


def mean(values: Iterable[float]) -> float | None:
    return fmean(listed) if (listed := list(values)) else None


def headline(store: Store, done: Sequence[Answer]) -> Json | None:
    if (name := coevolved.stream_name(store)) is None:
        return None
    rewards: defaultdict[str, list[float]] = defaultdict(list)
    for answer in done:
        rewards[answer.to.niche].append(answer.reward)
    niches = {
        niche: {"problems": count, "done": len(rewards[niche]), "reward": mean(rewards[niche])}
        for niche, count in coevolved.problems_by_niche(store).items()
    }
    whole = {"problems": store.problems.count(), "done": len(done), "reward": mean(each.reward for each in done)}
    return {"name": name, **whole, "niches": niches}


def thinned(count: int) -> list[int]:
    """Up to `MAX_POINTS` evenly spaced positions, with the last."""
    return list(range(count - 1, -1, -(max(count - 1, 0) // MAX_POINTS + 1)))[::-1]


def reward_history(rewards: Sequence[float], window: int) -> list[Json]:
    """The mean of all the rewards so far, and of the last `window`."""
    totals = [0.0, *accumulate(rewards)]
    return [
        {"task": end, "mean": totals[end] / end, "recent": (totals[end] - totals[end - width]) / width}
        for end, width in ((at + 1, min(at + 1, window)) for at in thinned(len(rewards)))
    ]


def stream_measures(store: Store) -> Json:
    """For the whole pool, and for each brand over the teams that had one of its members."""
    done, spent = answers(store), store.spend.subtotals(in_flight=not store.folder.is_held())
    brand_of = {agent.name: agent.brand for agent in store.agents.all()}
    teams = [{brand_of.get(name) for name in json.loads(each.to.team)} for each in done]

    def group(brand: str | None) -> Json:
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
    return {"stream": coevolved.stream_name(store), "all": group(None), "brands": brands}


def refuse_best(store: Store, command: str) -> None:
    """Scores of different problems cannot be ranked together."""
    if store.problems.count():
        raise CoralError(
            f"This run is a stream, so it has no single best attempt. Name one, as in 'coral-mcp {command} a17'."
            " 'coral-mcp leaderboard' lists each problem's answer, and 'coral-mcp export --as csv' every attempt."
        )
