"""How agents affect each other: whose work they build on, what they read, and how alike their ideas are."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, count
from typing import Any

from coral_mcp.store.attempts import SEED, Attempt, AttemptOutline
from coral_mcp.store.history import GradedAttempt, KnowledgeRead, ParentAttempt
from coral_mcp.store.search import STOP_WORDS
from coral_mcp.store.search_terms import query_terms
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask


class ParentResolver:
    """Finds whose work an attempt builds on.

    A trial or a grader error is not an attempt in these figures, but it can be the parent of one. So an
    agent's own are passed over.
    """

    def __init__(self, uncounted: Iterable[tuple[int, str, int, str]]) -> None:
        self.authors: dict[int, str] = {}
        self._behind: dict[int, ParentAttempt] = {}
        for number, agent, parent, parent_agent in uncounted:
            self.authors[number] = agent
            self._behind[number] = self._resolved(agent, ParentAttempt(parent, parent_agent))

    def of_peer(self, agent: str, parent: ParentAttempt) -> ParentAttempt | None:
        """None if the attempt builds on its agent's own work, or on the seed."""
        base = self._resolved(agent, parent)
        return None if base.agent in (SEED, agent) else base

    def _resolved(self, agent: str, parent: ParentAttempt) -> ParentAttempt:
        return self._behind.get(parent.number, parent) if parent.agent == agent else parent


def built_on_peers(steps: Sequence[GradedAttempt], bases: ParentResolver) -> dict[int, ParentAttempt]:
    """The counted attempts that build on another agent's, each with that attempt."""
    authors = bases.authors | {step.number: step.agent for step in steps}
    return {
        step.number: base
        for step in steps
        if step.counted and step.status != "pending" and step.parent is not None
        if (base := bases.of_peer(step.agent, ParentAttempt(step.parent, authors.get(step.parent, SEED))))
    }


def first_reuses(steps: Iterable[GradedAttempt], crossed: Mapping[int, ParentAttempt]) -> dict[int, GradedAttempt]:
    """For each attempt that a peer built on, the first attempt that did."""
    first: dict[int, GradedAttempt] = {}
    for step in sorted(step for step in steps if step.number in crossed):
        first.setdefault(crossed[step.number].number, step)
    return first


def submitted_after_reading(steps: Iterable[GradedAttempt], reads: Iterable[KnowledgeRead]) -> set[int]:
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


def title_overlaps(titles: Mapping[str, str]) -> dict[tuple[str, str], float]:
    """For each pair of agents, the Jaccard index of the words in their attempts' titles."""
    words = {agent: _vocabulary(text) for agent, text in titles.items()}
    pairs = combinations(sorted(agent for agent in words if words[agent]), 2)
    return {(one, other): len(words[one] & words[other]) / len(words[one] | words[other]) for one, other in pairs}


def _vocabulary(text: str) -> set[str]:
    """Chinese, Japanese and Thai are compared by pairs of characters, since a whole phrase would never recur."""
    words = set(re.findall(r"[^\W\d_]{3,}", text.lower())) - STOP_WORDS
    return {term for word in words for term in ([word] if word.isascii() else query_terms(word, ()))}


def transfers(steps: Iterable[GradedAttempt], crossed: Mapping[int, ParentAttempt]) -> list[dict[str, object]]:
    """Who built on whom, the most fruitful first."""
    attempts: Counter[tuple[str, str]] = Counter()
    records: Counter[tuple[str, str]] = Counter()
    for step in steps:
        if step.number in crossed:
            attempts[step.agent, crossed[step.number].agent] += 1
            records[step.agent, crossed[step.number].agent] += step.record
    ranked = sorted(attempts, key=lambda pair: (-records[pair], -attempts[pair], pair))
    return [
        {"agent": pair[0], "built_on": pair[1], "attempts": attempts[pair], "records": records[pair]} for pair in ranked
    ]


# The path from the seed to the best attempt.


@dataclass(frozen=True)
class PathStep:
    attempt: Attempt
    gain: float | None
    """Over the nearest earlier step that is ranked, so that the gains add up across a void, a failure or a trial."""
    taken_from: str | None
    """The author of its parent, if that is a peer."""


def path_to(store: Store, last: Attempt) -> list[PathStep]:
    """The seed first."""
    steps: list[PathStep] = []
    merit, author = None, SEED
    for attempt in store.attempts.get_many(store.history.ancestry(last.number)):
        gain = None if merit is None or attempt.merit is None else attempt.merit - merit
        steps.append(PathStep(attempt, gain, None if author in (SEED, attempt.agent) else author))
        merit, author = merit if attempt.merit is None else attempt.merit, attempt.agent
    return steps


def descendants_of(store: Store, attempts: Sequence[Attempt]) -> list[AttemptOutline]:
    family = {each.number for each in attempts}
    found = []
    for each in sorted(line for task in {each.task for each in attempts} for line in store.attempts.outline(task)):
        if each.parent in family and each.number not in family:
            family.add(each.number)
            found.append(each)
    return found


def ranked_descendants(store: Store, attempts: Sequence[Attempt]) -> list[str]:
    """The ids of the descendants that still have a score."""
    return [f"a{each.number}" for each in descendants_of(store, attempts) if each.merit is not None]


# Lays out the tree of attempts: a column for each generation, with the path to the best along the middle.


MAX_NODES = 400
"""Of the latest attempts, of the latest records, and of the path to the best."""


@dataclass(frozen=True)
class Lineage:
    chart: dict[str, Any]
    total: int
    path: list[PathStep]
    """The best first."""
    built_on: list[dict[str, object]]
    """The same figures as `transfers` in the analysis."""


def lineage(store: Store, task: StoredTask) -> Lineage:
    nodes = {each.number: each for each in sorted(store.attempts.outline(task.name))}
    best = store.attempts.best(task.name)
    steps = [step for step in path_to(store, best) if step.attempt.number in nodes] if best else []
    path = [step.attempt.number for step in steps]
    records = [number for number, each in nodes.items() if each.record]
    shown = {*list(nodes)[:1], *list(nodes)[-MAX_NODES:], *records[-MAX_NODES:], *path[-MAX_NODES:]}
    parents = _nearest_shown(nodes, shown)
    on_path, labels = set(path), store.history.labels(shown)
    places = _places(parents, on_path)
    points = [
        nodes[number]._asdict()
        | labels[number]._asdict()
        | {"parent": parent, "place": places[number], "path": number in on_path}
        | {"crosses": _crosses(nodes, nodes[number]), "direct": parent == nodes[number].parent}
        for number, parent in parents.items()
    ]
    graded = store.history.graded(task.name)
    crossed = built_on_peers(graded, ParentResolver(store.history.uncounted(task.name)))
    return Lineage({"kind": "lineage", "nodes": points}, len(nodes), steps[::-1], transfers(graded, crossed))


def _crosses(nodes: Mapping[int, AttemptOutline], node: AttemptOutline) -> bool:
    parent = None if node.parent is None else nodes.get(node.parent)
    return parent is not None and parent.agent not in (node.agent, SEED)


def _nearest_shown(nodes: Mapping[int, AttemptOutline], shown: set[int]) -> dict[int, int | None]:
    """Each shown attempt's nearest shown ancestor. A parent's number is below its child's."""
    above: dict[int | None, int | None] = {}
    for number, node in nodes.items():
        above[number] = node.parent if node.parent in shown else above.get(node.parent)
    return {number: above[number] for number in sorted(shown)}


def _places(parents: Mapping[int, int | None], path: set[int]) -> dict[int, tuple[int, int]]:
    """Each longest line of descent takes one row: the free one that is nearest to where it branches off."""
    height: Counter[int] = Counter()
    heir: dict[int, int] = {}
    for number, parent in reversed(list(parents.items())):
        if parent is not None:
            height[parent] = max(height[parent], height[number] + 1)
            heir[parent] = max(heir.get(parent, number), number, key=lambda each: (each in path, height[each]))
    places: dict[int, tuple[int, int]] = {}
    taken: defaultdict[int, set[int]] = defaultdict(set)
    for number, parent in parents.items():
        if number in places:
            continue
        chain = [number]
        while chain[-1] in heir:
            chain.append(heir[chain[-1]])
        before, near = (-1, 0) if parent is None else places[parent]
        columns = range(before + 1, before + 1 + len(chain))
        rows = (near + side * distance for distance in count() for side in ((-1, 1) if near < 0 else (1, -1)))
        row = next(row for row in rows if taken[row].isdisjoint(columns))
        taken[row].update(columns)
        places |= {each: (column, row) for each, column in zip(chain, columns, strict=True)}
    return places
