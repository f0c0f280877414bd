"""The path from the seed to the best attempt."""

from collections.abc import Sequence
from dataclasses import dataclass

from coral_mcp.store.attempts import SEED, Attempt, Outline
from coral_mcp.store.store import Store


@dataclass(frozen=True)
class PathStep:
    attempt: Attempt
    gain: float | None
    """Over the nearest earlier step that is ranked, so that the gains add up across a void, a failure or a trial."""
    taken_from: str | None
    """The author of its parent, if that is a peer."""


def path_to(store: Store, last: Attempt) -> list[PathStep]:
    """The seed first."""
    steps: list[PathStep] = []
    merit, author = None, SEED
    for attempt in store.attempts.listed(store.history.ancestry(last.number)):
        gain = None if merit is None or attempt.merit is None else attempt.merit - merit
        steps.append(PathStep(attempt, gain, None if author in (SEED, attempt.agent) else author))
        merit, author = merit if attempt.merit is None else attempt.merit, attempt.agent
    return steps


def descendants_of(store: Store, attempts: Sequence[Attempt]) -> list[Outline]:
    family = {each.number for each in attempts}
    found = []
    for each in sorted(line for task in {each.task for each in attempts} for line in store.attempts.outline(task)):
        if each.parent in family and each.number not in family:
            family.add(each.number)
            found.append(each)
    return found


def ranked_descendants(store: Store, attempts: Sequence[Attempt]) -> list[str]:
    """The ids of the descendants that still have a score."""
    return [f"a{each.number}" for each in descendants_of(store, attempts) if each.merit is not None]
