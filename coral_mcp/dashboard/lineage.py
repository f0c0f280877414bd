"""Lays out the tree of attempts: a column for each generation, with the path to the best along the middle."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

from coral_mcp.analysis import influence
from coral_mcp.analysis.ancestry import PathStep, path_to
from coral_mcp.store.attempts import SEED, Outline
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import Task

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


def lineage(store: Store, task: Task) -> Lineage:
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
    graded = store.history.steps(task.name)
    crossed = influence.crossings(graded, influence.Bases(store.history.uncounted(task.name)))
    return Lineage({"kind": "lineage", "nodes": points}, len(nodes), steps[::-1], influence.transfers(graded, crossed))


def _crosses(nodes: Mapping[int, Outline], node: Outline) -> bool:
    parent = None if node.parent is None else nodes.get(node.parent)
    return parent is not None and parent.agent not in (node.agent, SEED)


def _nearest_shown(nodes: Mapping[int, Outline], shown: set[int]) -> dict[int, int | None]:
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
