"""The gradings that are still to be done. Each job is one run of the grader."""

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
        """Whose turn it uses. All regrades and held-out gradings share one turn, so that they cannot starve agents."""
        return "operator" if self.phase == "final" or self.attempt.regrade_turn is not None else self.attempt.agent


def pending_jobs(store: Store, task: str | None, regrades: int) -> list[GradingJob]:
    """The jobs of one task, or of all. A whole run may await a regrade, so at most `regrades` of those are listed."""
    attempts = (*store.attempts.pending(), *_regrades(store, regrades))
    jobs = [GradingJob(each, "trial" if each.trial else "search") for each in attempts]
    jobs += [GradingJob(store.attempts.get(number), "final") for number in store.scores.finals_pending()]
    return [job for job in jobs if task in (None, job.attempt.task)]


def all_done(store: Store) -> bool:
    return not (store.attempts.pending() or _regrades(store, 1) or store.scores.finals_pending())


def _regrades(store: Store, limit: int) -> list[Attempt]:
    """Once the cost budget is spent, regrades that need a judge wait. The seed's does not: the run needs it."""
    waiting = store.attempts.to_regrade(limit)
    if not waiting or (cap := store.settings.budget.max_cost) is None or not store.tasks.first().spec.grader.judge:
        return waiting
    return waiting if store.spend.total() < cap else [each for each in waiting if each.agent == SEED]
