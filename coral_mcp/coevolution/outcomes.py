"""What an attempt is worth, from 0 to 1, and how that reward updates the members who earned it."""

import time
from collections.abc import Sequence
from itertools import combinations

from coral_mcp.coevolution import formulas
from coral_mcp.coevolution.meeting_tables import Problem
from coral_mcp.coevolution.member_tables import Average, PoolOutcome
from coral_mcp.coevolution.membership import read_members
from coral_mcp.coevolution.pool import Pool
from coral_mcp.store.attempts import Attempt


def problem_reward(pool: Pool, problem: Problem, attempt: Attempt) -> float:
    """On a stream: how far the score went from the problem's `worst` to its `best`. No score is worth 0."""
    if attempt.score is None:
        return 0.0
    task = pool.store.tasks.get(attempt.task)
    worst = pool.store.attempts.get(task.seed).score if problem.worst is None else problem.worst
    merit = task.direction.merit
    if problem.best is not None and merit(attempt.score) >= merit(problem.best):
        return 1.0
    if worst is None:  # The seed has no score, so any score is a gain.
        return 1.0 if problem.best is None else 0.0
    if merit(attempt.score) <= merit(worst):
        return 0.0
    return 1.0 if problem.best is None else (attempt.score - worst) / (problem.best - worst)


def ranked_reward(pool: Pool, attempt: Attempt) -> float:
    """On a single task: how the attempt ranks among the recent ones."""
    store = pool.store
    recent = {each.attempt for each in pool.outcomes.latest(pool.settings.rank_window)} - {attempt.number}
    others = recent or {store.tasks.get(attempt.task).seed}
    return formulas.rank_reward(attempt.merit, [store.attempts.get(number).merit for number in others])


def record(pool: Pool, attempt: Attempt, niche: str, team: Sequence[str], reward: float) -> None:
    """Add an outcome. The first member of the team is its anchor."""
    _update_averages(pool, niche, team, reward)
    size = len({*team, *(each.name for each in read_members(pool))})
    anchors = [*(each.anchor for each in pool.outcomes.latest(pool.settings.anchor_window - 1)), team[0]]
    index = formulas.specialization(anchors, size)
    number = pool.outcomes.count() + 1
    pool.outcomes.add(PoolOutcome(number, attempt.number, niche, team[0], reward, size, index, time.time()), team)
    _update_low_streaks(pool)


def share(pool: Pool, outcome: PoolOutcome, team: Sequence[str]) -> None:
    """A member submitted its draft before its team did. Give the rest of the team the same reward."""
    rewarded = pool.outcomes.earners(outcome)
    _update_averages(pool, outcome.niche, team, outcome.reward, rewarded)
    pool.outcomes.add_earners(outcome, [name for name in team if name not in rewarded])


def of_same_files(pool: Pool, attempt: Attempt, since: float) -> PoolOutcome | None:
    """The outcome of any attempt with these files, this one included, that was submitted at `since` or later."""
    same = (each for each in pool.store.attempts.with_tree(attempt.task, attempt.tree) if each.submitted >= since)
    return next(filter(None, (pool.outcomes.of_attempt(each.number) for each in same)), None)


def rewarded_in_a_round(pool: Pool, attempt: Attempt) -> bool:
    """Whether the author has already shared a team's reward for these files.

    The same files become a second attempt if the first one failed, or if the author may not see it.
    """
    same = pool.store.attempts.with_tree(attempt.task, attempt.tree)
    others = [each.number for each in same if each.number != attempt.number]
    if not any(each.reward is not None for number in others for each in pool.meetings.rounds_of_attempt(number)):
        return False
    rewarded = filter(None, map(pool.outcomes.of_attempt, others))
    return any(attempt.agent in pool.outcomes.earners(each) for each in rewarded)


def _update_averages(
    pool: Pool, niche: str, team: Sequence[str], reward: float, already_rewarded: Sequence[str] = ()
) -> None:
    members, settings = pool.members, pool.settings
    untried, competence, synergy = Average(settings.start, 0), members.competence(), members.synergy(niche)
    for name in (each for each in team if each not in already_rewarded):
        before = competence.get(name, {}).get(niche, untried)
        members.set_competence(name, niche, formulas.updated_average(before, reward, settings.rate))
    for pair in combinations(team, 2):
        before = synergy.get(frozenset(pair), untried)
        members.set_synergy(pair, niche, formulas.updated_average(before, reward, settings.synergy_rate))


def _update_low_streaks(pool: Pool) -> None:
    members, settings = read_members(pool), pool.settings
    floor = settings.prune_below * formulas.mean_reward(members, settings)
    for member in formulas.proven(members, settings):
        streak = member.low_streak + 1 if member.rolling_reward < floor else 0
        if streak != member.low_streak:
            pool.members.update(member.name, low_streak=streak)
