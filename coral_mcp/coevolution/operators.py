"""Decides what a review does to the pool. `lifecycle` carries it out."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from coral_mcp.coevolution.formulas import Member, overlap
from coral_mcp.coevolution.settings import CoevolutionSettings
from coral_mcp.coevolution.tables import Decision

NEW = ""
"""Stands for a member that has no name yet. Its `other` is the one whose brand it gets."""


@dataclass(frozen=True)
class Bounds:
    least: int
    most: int


def proven(members: Sequence[Member], rules: CoevolutionSettings) -> list[Member]:
    """Those with enough rewards to be judged by them."""
    return [each for each in members if len(each.rewards) >= rules.proven_after]


def mean_reward(members: Sequence[Member], rules: CoevolutionSettings) -> float:
    return statistics.fmean([each.rolling for each in proven(members, rules)] or [0.0])


def review(members: Sequence[Member], bounds: Bounds, rules: CoevolutionSettings) -> list[Decision]:
    state = _Review(members, bounds, rules)
    return [*state.merge(), *state.prune(), *state.seed(), *state.fork(), *state.specialize()]


class _Review:
    def __init__(self, members: Sequence[Member], bounds: Bounds, rules: CoevolutionSettings) -> None:
        self._pool = list(members)
        self._bounds = bounds
        self._rules = rules
        self._mean = mean_reward(members, rules)
        self._added = 0

    def merge(self) -> Iterator[Decision]:
        """One pair at most, and only of members that have tried several niches: with one, every overlap is 1."""
        seasoned = [
            each
            for each in self._ranked()
            if each.able and each.tasks >= self._rules.merge_after and len(each.tried) > 1
        ]
        pairs = [(overlap(*pair), *pair) for pair in combinations(seasoned, 2) if self._may_go(pair[1])]
        if pairs and (closest := max(pairs, key=lambda pair: pair[0]))[0] > self._rules.merge_above:
            likeness, kept, gone = closest
            self._pool.remove(gone)
            figures = {"overlap": likeness, "rolling_reward": gone.rolling, "kept_rolling_reward": kept.rolling}
            yield Decision(
                "merge", gone.name, kept.name, None, figures | {"tasks": gone.tasks, "kept_tasks": kept.tasks}
            )

    def prune(self) -> Iterator[Decision]:
        for member in reversed(self._ranked()):
            if member.low_streak >= self._rules.prune_after and self._may_go(member):
                self._pool.remove(member)
                yield Decision("prune", member.name, None, None, self._standing(member) | {"streak": member.low_streak})

    def seed(self) -> Iterator[Decision]:
        model = next((each for each in self._ranked() if each.spawned and each.able), None)
        if model is None:
            return
        tops = {niche: max(each.competence[niche].value for each in self._pool) for niche in model.competence}
        weakest = sorted(tops, key=tops.__getitem__)
        wanted = [niche for niche in weakest if tops[niche] < self._rules.seed_below]
        missing = self._bounds.least - len(self._pool) - len(wanted)
        for niche in wanted + [weakest[index % len(weakest)] for index in range(missing if weakest else 0)]:
            figures = {"best_competence": tops[niche], "pool": len(self._pool) + self._added}
            if self._take_a_place():
                yield Decision("seed", NEW, model.name, niche, figures | {"min_size": self._bounds.least})

    def fork(self) -> Iterator[Decision]:
        top = math.ceil(round(self._rules.fork_top * len(self._pool), 9))
        for rank, member in enumerate(proven(self._ranked(), self._rules)[:top], 1):
            if member.spawned and member.able and member.rolling > 0 and self._take_a_place():
                figures = self._standing(member) | {"rank": rank, "pool": len(self._pool)}
                yield Decision("fork", NEW, member.name, member.best_niche, figures)

    def specialize(self) -> Iterator[Decision]:
        for member in proven(self._pool, self._rules):
            niche = member.best_niche
            if niche is None or niche == member.speciality or member.rolling < self._mean:
                continue
            if (value := member.competence[niche].value) >= self._rules.specialize_above:
                yield Decision("specialize", member.name, None, niche, self._standing(member) | {"competence": value})

    def _ranked(self) -> list[Member]:
        return sorted(self._pool, key=lambda each: (-each.rolling, not each.holds_record))

    def _may_go(self, member: Member) -> bool:
        left = sum(each.able for each in self._pool if each is not member)
        return member.spawned and member.able and not member.holds_record and left >= self._bounds.least

    def _take_a_place(self) -> bool:
        room = len(self._pool) + self._added < self._bounds.most
        self._added += room
        return room

    def _standing(self, member: Member) -> dict[str, float]:
        return {"rolling_reward": member.rolling, "pool_mean": self._mean}
