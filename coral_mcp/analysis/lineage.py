"""The tree of attempts: ancestors, descendants, who built on whose work, and the layout of the lineage chart."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from coral_mcp.store.attempts import SEED, Attempt, AttemptOutline
from coral_mcp.store.history import GradedAttempt, ParentAttempt
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask

MAX_NODES = 400
"""The chart draws this many each of the latest attempts, the latest records, and the last steps to the best."""


@dataclass(frozen=True)
class PathStep:
    attempt: Attempt
    gain: float | None
    """Over the nearest ranked ancestor, so that the gains still add up across a void, a failure or a trial."""
    taken_from: str | None
    """The author of its parent, if that is another agent."""


@dataclass(frozen=True)
class Lineage:
    chart: dict[str, Any]
    total: int
    """How many attempts there are, whether drawn or not."""
    path: list[PathStep]
    """From the best attempt back to the seed."""
    built_on: list[dict[str, object]]
    """See `transfers`."""


def path_to(store: Store, last: Attempt) -> list[PathStep]:
    """From the seed to `last`."""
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
    for each in sorted(row for task in {each.task for each in attempts} for row in store.attempts.outline(task)):
        if each.parent in family and each.number not in family:
            family.add(each.number)
            found.append(each)
    return found


def ranked_descendants(store: Store, attempts: Sequence[Attempt]) -> list[str]:
    """The ids of the descendants that still have a score."""
    return [f"a{each.number}" for each in descendants_of(store, attempts) if each.merit is not None]


class PeerParents:
    """Finds out whether an attempt builds on another agent's work.

    Trials and grader errors are not counted as attempts, but they can be parents. When an agent builds on one of its
    own, that one's parent is used instead.
    """

    def __init__(self, store: Store, task: str) -> None:
        self._uncounted_authors: dict[int, str] = {}
        self._uncounted_parents: dict[int, ParentAttempt] = {}
        for number, agent, parent, parent_agent in store.history.uncounted(task):
            self._uncounted_authors[number] = agent
            self._uncounted_parents[number] = self._skip_own_uncounted(agent, ParentAttempt(parent, parent_agent))

    def of(self, agent: str, parent: ParentAttempt) -> ParentAttempt | None:
        """The peer's attempt that `agent` builds on. None if it builds on its own work or on the seed."""
        found = self._skip_own_uncounted(agent, parent)
        return None if found.agent in (SEED, agent) else found

    def of_all(self, attempts: Sequence[GradedAttempt]) -> dict[int, ParentAttempt]:
        """By attempt number, for the counted attempts that build on a peer's."""
        authors = self._uncounted_authors | {each.number: each.agent for each in attempts}
        return {
            each.number: parent
            for each in attempts
            if each.counted and each.status != "pending" and each.parent is not None
            if (parent := self.of(each.agent, ParentAttempt(each.parent, authors.get(each.parent, SEED))))
        }

    def _skip_own_uncounted(self, agent: str, parent: ParentAttempt) -> ParentAttempt:
        return self._uncounted_parents.get(parent.number, parent) if parent.agent == agent else parent


def transfers(attempts: Iterable[GradedAttempt], peer_parents: Mapping[int, ParentAttempt]) -> list[dict[str, object]]:
    """How often each agent built on each other agent. The pair with the most records is first."""
    counts: Counter[tuple[str, str]] = Counter()
    records: Counter[tuple[str, str]] = Counter()
    for each in attempts:
        if parent := peer_parents.get(each.number):
            counts[each.agent, parent.agent] += 1
            records[each.agent, parent.agent] += each.record
    ranked = sorted(counts, key=lambda pair: (-records[pair], -counts[pair], pair))
    return [
        {"agent": pair[0], "built_on": pair[1], "attempts": counts[pair], "records": records[pair]} for pair in ranked
    ]


def lineage(store: Store, task: StoredTask) -> Lineage:
    nodes = {each.number: each for each in sorted(store.attempts.outline(task.name))}
    best = store.attempts.best(task.name)
    steps = [step for step in path_to(store, best) if step.attempt.number in nodes] if best else []
    path = [step.attempt.number for step in steps]
    records = [number for number, each in nodes.items() if each.record]
    shown = {*list(nodes)[:1], *list(nodes)[-MAX_NODES:], *records[-MAX_NODES:], *path[-MAX_NODES:]}
    parents = _nearest_shown_ancestors(nodes, shown)
    on_path, labels = set(path), store.history.labels(shown)
    places = _layout(parents, on_path)
    points = [
        nodes[number]._asdict()
        | labels[number]._asdict()
        | {"parent": parent, "place": places[number], "path": number in on_path}
        | {"crosses": _parent_is_a_peers(nodes, nodes[number]), "direct": parent == nodes[number].parent}
        for number, parent in parents.items()
    ]
    graded = store.history.graded(task.name)
    built_on = transfers(graded, PeerParents(store, task.name).of_all(graded))
    return Lineage({"kind": "lineage", "nodes": points}, len(nodes), steps[::-1], built_on)


def _parent_is_a_peers(nodes: Mapping[int, AttemptOutline], node: AttemptOutline) -> bool:
    parent = None if node.parent is None else nodes.get(node.parent)
    return parent is not None and parent.agent not in (node.agent, SEED)


def _nearest_shown_ancestors(nodes: Mapping[int, AttemptOutline], shown: set[int]) -> dict[int, int | None]:
    # One pass is enough, because a parent always has a lower number than its child.
    nearest: dict[int | None, int | None] = {}
    for number, node in nodes.items():
        nearest[number] = node.parent if node.parent in shown else nearest.get(node.parent)
    return {number: nearest[number] for number in sorted(shown)}


def _layout(parents: Mapping[int, int | None], path: set[int]) -> dict[int, tuple[int, int]]:
    """The column and row of each node. A column is a generation, and row 0 is the path to the best.

    The tree is split into chains, by following each node's deepest child. A chain takes the free row that is nearest
    to the node that it branches from.
    """
    height: Counter[int] = Counter()
    main_child: dict[int, int] = {}
    for number, parent in reversed(list(parents.items())):
        if parent is not None:
            height[parent] = max(height[parent], height[number] + 1)
            current = main_child.get(parent, number)
            main_child[parent] = max(current, number, key=lambda each: (each in path, height[each]))
    places: dict[int, tuple[int, int]] = {}
    used_columns: defaultdict[int, set[int]] = defaultdict(set)
    for number, parent in parents.items():
        if number in places:
            continue
        chain = [number]
        while chain[-1] in main_child:
            chain.append(main_child[chain[-1]])
        parent_column, parent_row = (-1, 0) if parent is None else places[parent]
        columns = range(parent_column + 1, parent_column + 1 + len(chain))
        sides = (-1, 1) if parent_row < 0 else (1, -1)
        rows = (parent_row + side * distance for distance in count() for side in sides)
        row = next(row for row in rows if used_columns[row].isdisjoint(columns))
        used_columns[row].update(columns)
        places |= {each: (column, row) for each, column in zip(chain, columns, strict=True)}
    return places
