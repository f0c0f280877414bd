"""Takes a reward into the figures of those who earned it."""

import time
from collections.abc import Sequence
from itertools import combinations

from coral_mcp.coevolution import formulas, membership, operators
from coral_mcp.coevolution.context import Context
from coral_mcp.coevolution.tables import Average, Outcome
from coral_mcp.store.attempts import Attempt


def record(context: Context, attempt: Attempt, niche: str, team: Sequence[str], reward: float) -> None:
    """The first of the team led it."""
    pool, rules = context.store.pool, context.rules
    _move_averages(context, niche, team, (), reward)
    size = len({*team, *(each.name for each in membership.read_members(context))})
    anchors = [*(each.anchor for each in pool.outcomes(rules.anchor_window - 1)), team[0]]
    index = formulas.specialization(anchors, size)
    number = pool.outcome_count() + 1
    pool.add_outcome(Outcome(number, attempt.number, niche, team[0], reward, size, index, time.time()), team)
    _count_streaks(context)


def share(context: Context, outcome: Outcome, team: Sequence[str]) -> None:
    """Extend a member's reward for a draft to the rest of the team that then handed it in."""
    pool = context.store.pool
    rewarded = pool.earners(outcome)
    _move_averages(context, outcome.niche, team, rewarded, outcome.reward)
    pool.add_earners(outcome, [name for name in team if name not in rewarded])


def of_same_files(context: Context, attempt: Attempt, since: float) -> Outcome | None:
    """The outcome of an attempt with these files, this one included, that was submitted at `since` or later."""
    twins = (each for each in context.store.attempts.with_tree(attempt.task, attempt.tree) if each.submitted >= since)
    return next(filter(None, (context.store.pool.outcome_of(each.number) for each in twins)), None)


def rewarded_in_a_round(context: Context, attempt: Attempt) -> bool:
    """Whether the author has had its share for these files. They are graded twice if they failed or were hidden."""
    store = context.store
    twins = [
        each.number for each in store.attempts.with_tree(attempt.task, attempt.tree) if each.number != attempt.number
    ]
    if not any(map(store.pool.was_handed_in, twins)):
        return False
    return any(attempt.agent in store.pool.earners(each) for each in filter(None, map(store.pool.outcome_of, twins)))


def _move_averages(context: Context, niche: str, team: Sequence[str], rewarded: Sequence[str], reward: float) -> None:
    pool, rules = context.store.pool, context.rules
    untried, competence, synergy = Average(rules.start, 0), pool.competence(), pool.synergy(niche)
    for name in (each for each in team if each not in rewarded):
        before = competence.get(name, {}).get(niche, untried)
        pool.set_competence(name, niche, formulas.moved(before, reward, rules.rate))
    for pair in combinations(team, 2):
        before = synergy.get(frozenset(pair), untried)
        pool.set_synergy(pair, niche, formulas.moved(before, reward, rules.synergy_rate))


def rank_of(context: Context, attempt: Attempt) -> float:
    """The reward for an attempt at an open-ended task."""
    store = context.store
    recent = {each.attempt for each in store.pool.outcomes(context.rules.rank_window)} - {attempt.number}
    others = recent or {store.tasks.get(attempt.task).seed}
    return formulas.rank_reward(attempt.merit, [store.attempts.get(number).merit for number in others])


def _count_streaks(context: Context) -> None:
    members, rules = membership.read_members(context), context.rules
    floor = rules.prune_below * operators.mean_reward(members, rules)
    for member in operators.proven(members, rules):
        if (streak := member.low_streak + 1 if member.rolling < floor else 0) != member.low_streak:
            context.store.pool.update(member.name, low_streak=streak)
