"""How agents affect each other: whose work they build on, what they read, and how alike their ideas are."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from coral_mcp.store.attempts import SEED
from coral_mcp.store.history import Read, Step
from coral_mcp.store.search import STOP_WORDS


def crossings(steps: Sequence[Step]) -> dict[int, str]:
    """The attempts whose parent is another agent's, each with that agent."""
    authors = {step.number: step.agent for step in steps}
    parents = ((step, authors.get(step.parent, SEED)) for step in steps if step.parent is not None)
    return {step.number: author for step, author in parents if author not in (SEED, step.agent)}


def first_takers(steps: Iterable[Step], crossed: Mapping[int, str]) -> dict[int, Step]:
    """For each attempt that a peer built on, the first such child."""
    first: dict[int, Step] = {}
    for step in sorted(step for step in steps if step.number in crossed):
        assert step.parent is not None
        first.setdefault(step.parent, step)
    return first


def informed(steps: Iterable[Step], reads: Iterable[Read]) -> set[int]:
    """The attempts whose agent had read a note or used a skill since its previous one."""
    waiting: defaultdict[str, list[float]] = defaultdict(list)
    for read in reads:
        waiting[read.agent].append(read.created)
    for moments in waiting.values():
        moments.sort(reverse=True)
    found = set()
    for step in sorted(steps):
        moments = waiting[step.agent]
        while moments and moments[-1] <= step.submitted:
            moments.pop()
            found.add(step.number)
    return found


def overlaps(titles: Mapping[str, str]) -> dict[tuple[str, str], float]:
    """For each pair of agents, the Jaccard index of the words in their attempts' titles."""
    words = {agent: set(re.findall(r"[^\W\d_]{3,}", text.lower())) - STOP_WORDS for agent, text in titles.items()}
    pairs = combinations(sorted(agent for agent in words if words[agent]), 2)
    return {(one, other): len(words[one] & words[other]) / len(words[one] | words[other]) for one, other in pairs}


def transfers(steps: Iterable[Step], crossed: Mapping[int, str]) -> list[dict[str, object]]:
    """Who built on whom, the most fruitful first."""
    attempts: Counter[tuple[str, str]] = Counter()
    records: Counter[tuple[str, str]] = Counter()
    for step in steps:
        if step.number in crossed:
            attempts[step.agent, crossed[step.number]] += 1
            records[step.agent, crossed[step.number]] += step.record
    ranked = sorted(attempts, key=lambda pair: (-records[pair], -attempts[pair], pair))
    return [
        {"agent": pair[0], "built_on": pair[1], "attempts": attempts[pair], "records": records[pair]} for pair in ranked
    ]
