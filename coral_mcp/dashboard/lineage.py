"""Lays out the tree of attempts: a column for each generation, with the path to the best along the middle."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any

from coral_mcp.store import browse
from coral_mcp.store.attempts import SEED, Outline
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import Task

MAX_NODES = 400
"""Of the latest attempts, of the latest records, and of the path to the best."""


@dataclass(frozen=True)
class Link:
    """An attempt on the path to the best."""

    number: int
    agent: str
    title: str
    score: float | None
    gain: float | None
    taken_from: str | None


@dataclass(frozen=True)
class Lineage:
    chart: dict[str, Any]
    total: int
    path: list[Link]
    length: int
    built_on: list[tuple[tuple[str, str], int, int]]
    """Who built on whom, in how many attempts and how many records."""


def lineage(store: Store, task: Task) -> Lineage:
    nodes = {each.number: each for each in sorted(store.attempts.outline(task.name))}
    best = store.attempts.best(task.name)
    path = list(_ancestry(nodes, best.number if best else None))[::-1]
    records = [number for number, each in nodes.items() if each.record]
    shown = {*list(nodes)[:1], *list(nodes)[-MAX_NODES:], *records[-MAX_NODES:], *path[-MAX_NODES:]}
    parents = _nearest_shown(nodes, shown)
    on_path, labels = set(path), browse.labels(store, shown)
    places = _places(parents, on_path)
    lenders = {number: name for number, each in nodes.items() if (name := _lender(nodes, each))}
    points = [
        nodes[number]._asdict()
        | labels[number]._asdict()
        | {"parent": parent, "place": places[number], "path": number in on_path, "crosses": number in lenders}
        | {"direct": parent == nodes[number].parent}
        for number, parent in parents.items()
    ]
    gains = {new: _gain(nodes[old], nodes[new]) for old, new in pairwise(path)}
    links = [Link(n, nodes[n].agent, *labels[n], gains.get(n), lenders.get(n)) for n in path[-MAX_NODES:]]
    pairs = Counter((nodes[number].agent, name) for number, name in lenders.items())
    wins = Counter((nodes[number].agent, name) for number, name in lenders.items() if nodes[number].record)
    built_on = [(pair, times, wins[pair]) for pair, times in pairs.most_common(50)]
    return Lineage({"kind": "lineage", "nodes": points}, len(nodes), links[::-1], len(path), built_on)


def _ancestry(nodes: Mapping[int, Outline], number: int | None) -> Iterator[int]:
    while number is not None and number in nodes:
        yield number
        number = nodes[number].parent


def _gain(old: Outline, new: Outline) -> float | None:
    return None if old.merit is None or new.merit is None else new.merit - old.merit


def _lender(nodes: Mapping[int, Outline], node: Outline) -> str | None:
    parent = None if node.parent is None else nodes.get(node.parent)
    return parent.agent if parent and parent.agent not in (node.agent, SEED) else None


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
