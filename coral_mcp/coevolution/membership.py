"""Reads the pool from the store."""

import time
from random import Random

from coral_mcp.agents.population import MAX_AGENTS
from coral_mcp.coevolution.attendance import is_present
from coral_mcp.coevolution.context import Context
from coral_mcp.coevolution.formulas import TEAM_SIZE, Member, Team, choose_team
from coral_mcp.coevolution.operators import Bounds
from coral_mcp.coevolution.tables import Average, Membership
from coral_mcp.store.agents import Agent

UNABLE = ("paused", "removed", "parked", "finished")


def cannot_answer(agent: Agent) -> bool:
    return agent.state in UNABLE or not is_present(agent)


def read_members(context: Context, niche: str | None = None) -> list[Member]:
    """`niche` may be one that nobody has tried yet."""
    store, rules = context.store, context.rules
    untried = dict.fromkeys(sorted({*store.pool.niches(), *([niche] if niche else [])}), Average(rules.start, 0))
    competence, memberships = store.pool.competence(), store.pool.memberships()
    record = None if context.on_stream else store.attempts.best(store.tasks.first().name)
    return [
        Member(
            agent.name,
            untried | competence.get(agent.name, {}),
            store.pool.rewards(agent.name, rules.reward_window),
            agent.spawned,
            agent.state not in UNABLE,
            membership.low_streak,
            membership.speciality,
            record is not None and record.agent == agent.name,
        )
        for agent in store.agents.all()
        if agent.state != "removed"
        and is_present(agent)
        and (membership := memberships.get(agent.name, Membership(agent.name)))
    ]


def available(context: Context) -> set[str]:
    """Those that can be asked for a step."""
    memberships = context.store.pool.memberships()

    def is_there(agent: Agent) -> bool:
        membership = memberships.get(agent.name, Membership(agent.name))
        if not agent.spawned:
            return is_present(agent) and not membership.misses
        # On a stream a silent one is parked instead. Passed over, it would never run again to report back.
        answers = context.on_stream or membership.misses < context.rules.max_misses
        return answers and context.host.takes_prompts(agent) and membership.excused_until <= time.time()

    return {each.name for each in context.store.agents.all() if each.state not in UNABLE and is_there(each)}


def form_team(context: Context, niche: str) -> Team | None:
    store, there = context.store, available(context)
    if not there:
        return None
    chance = Random(f"{context.rules.seed}:{store.pool.outcome_count()}")
    candidates = [each for each in read_members(context, niche) if each.name in there]
    return choose_team(candidates, niche, store.pool.synergy(niche), context.rules, chance)


def bounds(context: Context) -> Bounds:
    """By default they follow the number of members that the operator brought in, less those removed or away."""
    store, rules = context.store, context.rules
    culled = {each.member for each in store.pool.decisions() if each.operator in ("prune", "merge")}
    founders = sum(
        store.pool.membership(each.name).origin == "founder" and (each.state != "removed" or each.name in culled)
        for each in filter(is_present, store.agents.all())
    )
    most = rules.max_size or min(max(2 * founders, rules.min_size or 1), MAX_AGENTS)
    least = rules.min_size or max(min(TEAM_SIZE, founders, most), 1)
    if (room := store.settings.gpu_agents) is not None:  # A member with no GPU to start on would stall its team.
        outside = sum(not each.spawned for each in filter(is_present, store.agents.all()))
        most = max(min(most, room + outside), 1)
    return Bounds(min(least, most), most)
