"""The periodic review that changes who is in the pool: merge, prune, seed, fork and specialize.

`review` decides, from figures alone. `review_if_due` carries the decisions out.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from coral_mcp.agents.population import MAX_AGENTS, AgentSpec
from coral_mcp.coevolution import lessons
from coral_mcp.coevolution.formulas import TEAM_SIZE, PoolMember, mean_reward, overlap, proven
from coral_mcp.coevolution.member_tables import Average, Decision
from coral_mcp.coevolution.membership import is_present, read_members
from coral_mcp.coevolution.pool import LivePool, Pool
from coral_mcp.coevolution.settings import CoevolutionSettings
from coral_mcp.run.members import spawn
from coral_mcp.store.agents import Agent

UNNAMED = ""
"""The `member` of a decision that creates one. The decision's `other` is the member whose brand it gets."""
Members = Mapping[str, PoolMember]


@dataclass(frozen=True)
class PoolBounds:
    """How many members the pool may have."""

    least: int
    most: int


def pool_bounds(pool: Pool) -> PoolBounds:
    """By default this follows the number of members that the operator added, less those it removed and those away."""
    settings = pool.settings
    present = list(filter(is_present, pool.store.agents.all()))
    dropped = {each.member for each in pool.members.decisions() if each.operator in ("prune", "merge")}
    founders = sum(
        pool.members.get(each.name).origin == "founder" and (each.state != "removed" or each.name in dropped)
        for each in present
    )
    most = settings.max_size or min(max(2 * founders, settings.min_size or 1), MAX_AGENTS)
    least = settings.min_size or max(min(TEAM_SIZE, founders, most), 1)
    if (gpu_room := pool.store.settings.gpu_agents) is not None:  # A member with no GPU would stall its team.
        most = max(min(most, gpu_room + sum(not each.spawned for each in present)), 1)
    return PoolBounds(min(least, most), most)


def review(members: Sequence[PoolMember], limits: PoolBounds, settings: CoevolutionSettings) -> list[Decision]:
    state = _Review(members, limits, settings)
    return [*state.merge(), *state.prune(), *state.seed(), *state.fork(), *state.specialize()]


class _Review:
    """Each operator sees the pool as the earlier ones left it."""

    def __init__(self, members: Sequence[PoolMember], limits: PoolBounds, settings: CoevolutionSettings) -> None:
        self._members = list(members)
        self._limits = limits
        self._settings = settings
        self._mean = mean_reward(members, settings)
        self._added = 0

    def merge(self) -> Iterator[Decision]:
        """At most one pair. Both must have tried several niches, since with one niche every overlap is 1."""
        experienced = [
            each
            for each in self._ranked()
            if each.active and each.tasks >= self._settings.merge_after and len(each.tried) > 1
        ]
        pairs = [(overlap(*pair), *pair) for pair in combinations(experienced, 2) if self._is_removable(pair[1])]
        if pairs and (closest := max(pairs, key=lambda pair: pair[0]))[0] > self._settings.merge_above:
            value, kept, removed = closest
            self._members.remove(removed)
            figures = {
                "overlap": value,
                "rolling_reward": removed.rolling_reward,
                "kept_rolling_reward": kept.rolling_reward,
                "tasks": removed.tasks,
                "kept_tasks": kept.tasks,
            }
            yield Decision("merge", removed.name, kept.name, None, figures)

    def prune(self) -> Iterator[Decision]:
        for member in reversed(self._ranked()):
            if member.low_streak >= self._settings.prune_after and self._is_removable(member):
                self._members.remove(member)
                yield Decision("prune", member.name, None, None, self._standing(member) | {"streak": member.low_streak})

    def seed(self) -> Iterator[Decision]:
        template = next((each for each in self._ranked() if each.spawned and each.active), None)
        if template is None:
            return
        best = {niche: max(each.competence[niche].value for each in self._members) for niche in template.competence}
        weakest = sorted(best, key=best.__getitem__)
        wanted = [niche for niche in weakest if best[niche] < self._settings.seed_below]
        missing = self._limits.least - len(self._members) - len(wanted)
        for niche in wanted + [weakest[index % len(weakest)] for index in range(missing if weakest else 0)]:
            figures = {"best_competence": best[niche], "pool": len(self._members) + self._added}
            if self._reserve_place():
                yield Decision("seed", UNNAMED, template.name, niche, figures | {"min_size": self._limits.least})

    def fork(self) -> Iterator[Decision]:
        top = math.ceil(round(self._settings.fork_top * len(self._members), 9))
        for rank, member in enumerate(proven(self._ranked(), self._settings)[:top], 1):
            if member.spawned and member.active and member.rolling_reward > 0 and self._reserve_place():
                figures = self._standing(member) | {"rank": rank, "pool": len(self._members)}
                yield Decision("fork", UNNAMED, member.name, member.best_niche, figures)

    def specialize(self) -> Iterator[Decision]:
        for member in proven(self._members, self._settings):
            niche = member.best_niche
            if niche is None or niche == member.speciality or member.rolling_reward < self._mean:
                continue
            if (value := member.competence[niche].value) >= self._settings.specialize_above:
                yield Decision("specialize", member.name, None, niche, self._standing(member) | {"competence": value})

    def _ranked(self) -> list[PoolMember]:
        return sorted(self._members, key=lambda each: (-each.rolling_reward, not each.holds_record))

    def _is_removable(self, member: PoolMember) -> bool:
        remaining = sum(each.active for each in self._members if each is not member)
        return member.spawned and member.active and not member.holds_record and remaining >= self._limits.least

    def _reserve_place(self) -> bool:
        has_room = len(self._members) + self._added < self._limits.most
        self._added += has_room
        return has_room

    def _standing(self, member: PoolMember) -> dict[str, float]:
        return {"rolling_reward": member.rolling_reward, "pool_mean": self._mean}


def review_if_due(pool: LivePool) -> None:
    store, settings, count = pool.store, pool.settings, pool.outcomes.count()
    if not settings.lifecycle or count // settings.review_every <= store.settings.reviewed // settings.review_every:
        return
    store.settings.reviewed = count
    members = {each.name: each for each in read_members(pool)}
    for decision in review(list(members.values()), pool_bounds(pool), settings):
        carry_out, event = _OPERATORS[decision.operator]
        done = carry_out(pool, decision, members)
        pool.members.add_decision(replace(done, after=count))
        store.events.add("agent", event.format(other=done.other, niche=done.niche), done.member)


def _fork(pool: LivePool, decision: Decision, members: Members) -> Decision:
    store, parent = pool.store, pool.store.agents.get(str(decision.other))
    child = _spawn_like(pool, parent, parent.persona)
    if not pool.on_stream and (best := store.attempts.best(parent.task, parent.name)):
        pool.workspaces.reset(child, store.tasks.get(child.task), best)
    pool.members.add(child.name, "fork", parent.name)
    pool.members.update(child.name, speciality=decision.niche)
    # Its task counts start at 0, so that it is not merged back before it has done anything.
    for niche, average in pool.members.competence().get(parent.name, {}).items():
        pool.members.set_competence(child.name, niche, Average(average.value, 0))
    lessons.copy_all(pool, parent.name, child.name)
    return replace(decision, member=child.name)


def _seed(pool: LivePool, decision: Decision, members: Members) -> Decision:
    name = _spawn_like(pool, pool.store.agents.get(str(decision.other)), persona="").name
    pool.members.add(name, "seed")
    pool.members.update(name, speciality=decision.niche)
    return replace(decision, member=name, other=None)


def _merge(pool: LivePool, decision: Decision, members: Members) -> Decision:
    removed, kept = members[decision.member], members[str(decision.other)]
    for niche, theirs in removed.tried.items():
        own = kept.competence[niche]
        tasks = own.tasks + theirs.tasks
        mean = (own.value * own.tasks + theirs.value * theirs.tasks) / tasks
        pool.members.set_competence(kept.name, niche, Average(mean, tasks))
    lessons.copy_all(pool, removed.name, kept.name)
    pool.store.supervision.override_state(removed.name, "removed", f"merged into {kept.name}")
    _send_persona(pool, kept.name)
    return decision


def _prune(pool: LivePool, decision: Decision, members: Members) -> Decision:
    pool.store.supervision.override_state(decision.member, "removed", "pruned")
    pool.members.update(decision.member, low_streak=0)  # The operator may bring it back.
    return decision


def _specialize(pool: LivePool, decision: Decision, members: Members) -> Decision:
    pool.members.update(decision.member, speciality=decision.niche)
    _send_persona(pool, decision.member)
    return decision


def _spawn_like(pool: LivePool, template: Agent, persona: str) -> Agent:
    (agent,) = spawn(pool.store, [AgentSpec(template.brand, template.model, persona, template.options)])
    return agent


def _send_persona(pool: LivePool, name: str) -> None:
    if not pool.on_stream:  # There the member's next step shows it.
        pool.notify(name, "persona", lessons.memory_prompt(pool, pool.store.agents.get(name)))


_OPERATORS = {
    "fork": (_fork, "was forked from {other}"),
    "seed": (_seed, "was seeded for {niche}"),
    "merge": (_merge, "was merged into {other}"),
    "prune": (_prune, "was pruned"),
    "specialize": (_specialize, "now specializes in {niche}"),
}
