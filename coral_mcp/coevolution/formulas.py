"""The arithmetic of rewards, competence, teams and specialization. Nothing here touches the store."""

import math
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from random import Random

from coral_mcp.coevolution.member_tables import Average
from coral_mcp.coevolution.settings import CoevolutionSettings
from coral_mcp.store.search import STOP_WORDS

TEAM_SIZE = 3
ROLES = ("anchor", "complement", "scout")
_TIE_DIGITS = 12
"""Values that agree to this many digits are tied."""
# Scripts that put no spaces between words are compared by their characters.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]+")


@dataclass(frozen=True)
class PoolMember:
    """A member's standing in the pool."""

    name: str
    competence: Mapping[str, Average]
    """For every niche of the run, tried or not."""
    rewards: Sequence[float] = ()
    """The latest `reward_window` of them."""
    spawned: bool = True
    active: bool = True
    """Not paused, parked or finished."""
    low_streak: int = 0
    speciality: str | None = None
    holds_record: bool = False

    @property
    def rolling_reward(self) -> float:
        return statistics.fmean(self.rewards) if self.rewards else 0.0

    @property
    def tried(self) -> dict[str, Average]:
        return {niche: each for niche, each in self.competence.items() if each.tasks}

    @property
    def tasks(self) -> int:
        return sum(each.tasks for each in self.competence.values())

    @property
    def best_niche(self) -> str | None:
        return max(self.tried, key=self.competence.__getitem__, default=None)


@dataclass(frozen=True)
class Team:
    names: tuple[str, ...]
    """In the order of `ROLES`."""
    figures: Mapping[str, float] = field(default_factory=dict)
    """The value that won each role."""


def updated_average(average: Average, reward: float, rate: float) -> Average:
    return Average((1 - rate) * average.value + rate * reward, average.tasks + 1)


def overlap(one: PoolMember, other: PoolMember) -> float:
    """The cosine of two members' competence vectors."""
    first, second = ([each.competence[niche].value for niche in one.competence] for each in (one, other))
    lengths = math.hypot(*first) * math.hypot(*second)
    return min(sum(a * b for a, b in zip(first, second, strict=True)) / lengths, 1) if lengths else 0


def choose_team(
    members: Sequence[PoolMember],
    niche: str,
    synergy: Mapping[frozenset[str], Average],
    settings: CoevolutionSettings,
    random: Random,
) -> Team:
    shuffled = random.sample(members, len(members))  # The first of equals wins a role, so this breaks ties.
    if settings.teams == "random":
        return Team(tuple(each.name for each in shuffled[:TEAM_SIZE]))
    chosen: list[PoolMember] = []

    def as_anchor(member: PoolMember) -> float:
        return member.competence[niche].value

    def as_complement(member: PoolMember) -> float:
        shared = synergy.get(frozenset((member.name, chosen[0].name)))
        together = shared.value if shared and shared.tasks >= settings.synergy_after else 0
        diversity = 1 - overlap(member, chosen[0])
        return as_anchor(member) + settings.synergy_weight * together + settings.diversity_weight * diversity

    def as_scout(member: PoolMember) -> float:
        novelty = settings.scout_novelty_weight / (1 + member.competence[niche].tasks)
        diversity = 1 - statistics.fmean(overlap(member, each) for each in chosen)
        return novelty + settings.scout_diversity_weight * diversity

    figures = {}
    for role, fitness in list(zip(ROLES, (as_anchor, as_complement, as_scout), strict=True))[: len(members)]:
        values = [round(fitness(each), _TIE_DIGITS) for each in shuffled]
        figures[role] = max(values)
        chosen.append(shuffled.pop(values.index(max(values))))
    return Team(tuple(each.name for each in chosen), figures)


def proven(members: Sequence[PoolMember], settings: CoevolutionSettings) -> list[PoolMember]:
    """The members that have enough rewards to be judged by them."""
    return [each for each in members if len(each.rewards) >= settings.proven_after]


def mean_reward(members: Sequence[PoolMember], settings: CoevolutionSettings) -> float:
    return statistics.fmean([each.rolling_reward for each in proven(members, settings)] or [0.0])


def median_competence(members: Sequence[PoolMember], niche: str) -> float:
    return statistics.median(each.competence[niche].value for each in members)


def is_weak(competence: Average, median: float, settings: CoevolutionSettings) -> bool:
    """A member exactly at the median is weak only if it has tried the niche and mostly failed."""
    gap = round(competence.value - median, _TIE_DIGITS)
    return gap < 0 or (gap == 0 and competence.tasks > 0 and competence.value < settings.dream_below)


def rank_reward(merit: float | None, recent: Sequence[float | None]) -> float:
    """The share of recent attempts that an attempt beats, a tie counting half. A merit of None is a failure."""
    if merit is None:
        return 0.0
    wins = [1.0 if each is None or merit > each else 0.5 if merit == each else 0.0 for each in recent]
    return statistics.fmean(wins or [1.0])


def specialization(anchors: Sequence[str], pool_size: int) -> float:
    """0 when all members lead equally often, and 1 when one always leads."""
    if pool_size < 2:
        return 0.0
    shares = [count / len(anchors) for count in Counter(anchors).values()]
    return max(1 + sum(share * math.log(share) for share in shares) / math.log(pool_size), 0.0)


def similarity(one: str, other: str) -> float:
    """The cosine of two texts' sets of words. The server calls no model, so it cannot compare meanings."""
    first, second = _words(one), _words(other)
    return len(first & second) / math.sqrt(len(first) * len(second)) if first and second else float(one == other)


@lru_cache(maxsize=4096)
def _words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(unicodedata.normalize("NFKC", text).casefold())) - STOP_WORDS
