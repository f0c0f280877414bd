"""The arithmetic of competence, teams, routing and specialization. Nothing here touches the store."""

import math
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from random import Random

from coral_mcp.coevolution.settings import CoevolutionSettings
from coral_mcp.coevolution.tables import Average
from coral_mcp.store.search import STOP_WORDS

TEAM_SIZE = 3
ROLES = ("anchor", "complement", "scout")
_DIGITS = 12
"""Values that agree this far are a tie."""


@dataclass(frozen=True)
class Member:
    name: str
    competence: Mapping[str, Average]
    """For every niche of the run, tried or not."""
    rewards: Sequence[float] = ()
    """Its latest."""
    spawned: bool = True
    able: bool = True
    """Not paused, parked or finished."""
    low_streak: int = 0
    speciality: str | None = None
    holds_record: bool = False

    @property
    def rolling(self) -> float:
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


def moved(average: Average, reward: float, rate: float) -> Average:
    return Average((1 - rate) * average.value + rate * reward, average.tasks + 1)


def overlap(one: Member, other: Member) -> float:
    """The cosine of their competence vectors."""
    first, second = ([each.competence[niche].value for niche in one.competence] for each in (one, other))
    lengths = math.hypot(*first) * math.hypot(*second)
    return min(sum(a * b for a, b in zip(first, second, strict=True)) / lengths, 1) if lengths else 0


def choose_team(
    members: Sequence[Member],
    niche: str,
    synergy: Mapping[frozenset[str], Average],
    rules: CoevolutionSettings,
    chance: Random,
) -> Team:
    shuffled = chance.sample(members, len(members))  # `max` keeps the first of equals, so this breaks ties.
    if rules.teams == "random":
        return Team(tuple(each.name for each in shuffled[:TEAM_SIZE]))
    chosen: list[Member] = []

    def as_anchor(member: Member) -> float:
        return member.competence[niche].value

    def as_complement(member: Member) -> float:
        shared = synergy.get(frozenset((member.name, chosen[0].name)))
        together = shared.value if shared and shared.tasks >= rules.synergy_after else 0
        unlike = 1 - overlap(member, chosen[0])
        return as_anchor(member) + rules.synergy_weight * together + rules.diversity_weight * unlike

    def as_scout(member: Member) -> float:
        unlike = 1 - statistics.fmean(overlap(member, each) for each in chosen)
        return rules.scout_novelty_weight / (1 + member.competence[niche].tasks) + rules.scout_diversity_weight * unlike

    figures = {}
    for role, worth in list(zip(ROLES, (as_anchor, as_complement, as_scout), strict=True))[: len(members)]:
        values = [round(worth(each), _DIGITS) for each in shuffled]
        figures[role] = max(values)
        chosen.append(shuffled.pop(values.index(max(values))))
    return Team(tuple(each.name for each in chosen), figures)


def median_on(members: Sequence[Member], niche: str) -> float:
    return statistics.median(each.competence[niche].value for each in members)


def is_weak(competence: Average, median: float, rules: CoevolutionSettings) -> bool:
    """A member at the median is weak only if it has tried the niche and mostly failed."""
    gap = round(competence.value - median, _DIGITS)
    return gap < 0 or (gap == 0 and competence.tasks > 0 and competence.value < rules.dream_below)


def rank_reward(merit: float | None, recent: Sequence[float | None]) -> float:
    """The share of recent attempts that it beats, a tie counting half. None is a failure."""
    if merit is None:
        return 0.0
    wins = [1.0 if each is None or merit > each else 0.5 if merit == each else 0.0 for each in recent]
    return statistics.fmean(wins or [1.0])


def specialization(anchors: Sequence[str], pool: int) -> float:
    """0 when all lead equally often, and 1 when one always does."""
    if pool < 2:
        return 0.0
    shares = [count / len(anchors) for count in Counter(anchors).values()]
    return max(1 + sum(share * math.log(share) for share in shares) / math.log(pool), 0.0)


# How alike two texts are. The server calls no model, so this goes by their words.


# Scripts that put no spaces between words are compared by their characters.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]+")


def similarity(one: str, other: str) -> float:
    """The cosine of their sets of words."""
    first, second = _words(one), _words(other)
    return len(first & second) / math.sqrt(len(first) * len(second)) if first and second else float(one == other)


@lru_cache(maxsize=4096)
def _words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(unicodedata.normalize("NFKC", text).casefold())) - STOP_WORDS
