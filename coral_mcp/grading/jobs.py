"""The gradings that the store says are owed. Each job is one run of the grader."""

from dataclasses import dataclass

from coral_mcp.store.attempts import SEED, Attempt
from coral_mcp.store.store import Store
from coral_mcp.task.spec import Phase


@dataclass(frozen=True)
class GradingJob:
    attempt: Attempt
    phase: Phase

    @property
    def owner(self) -> str:
        """Whose turn it uses. The operator's work takes one turn among the agents', however much there is."""
        return "operator" if self.phase == "final" or self.attempt.regrade_turn is not None else self.attempt.agent


def pending_jobs(store: Store, task: str | None, regrades: int) -> list[GradingJob]:
    """There may be a whole run to regrade, so only the first few of those are listed."""
    attempts = (*store.attempts.pending(), *_regrades(store, regrades))
    jobs = [GradingJob(each, "trial" if each.trial else "search") for each in attempts]
    jobs += [GradingJob(store.attempts.get(number), "final") for number in store.scores.finals_pending()]
    return [job for job in jobs if task in (None, job.attempt.task)]


def all_done(store: Store) -> bool:
    return not (store.attempts.pending() or _regrades(store, 1) or store.scores.finals_pending())


def _regrades(store: Store, limit: int) -> list[Attempt]:
    """At the cost budget, those that a judge would charge for stay in line. A run cannot open without its seed's."""
    waiting = store.attempts.to_regrade(limit)
    if not waiting or (cap := store.settings.budget.max_cost) is None or not store.tasks.first().spec.grader.judge:
        return waiting
    return waiting if store.spend.total() < cap else [each for each in waiting if each.agent == SEED]
