"""Works out every status and record again, after the operator has changed some scores."""

import math

from coral_mcp.store.attempts import Status
from coral_mcp.store.store import Store


def status_for(gain: float) -> Status:
    return "improved" if gain > 0 else "tied" if gain == 0 else "regressed"


def replay(store: Store, task: str) -> None:
    """Judge each attempt as it would have been judged, in the order of their first grading."""
    attempts = store.attempts.outline(task)
    parents = {each.number: each.parent for each in attempts}
    merits: dict[int, float] = {}
    bests: dict[str, float] = {}
    best = -math.inf
    with store.transaction("attempts"):
        for each in attempts:
            if each.merit is None:
                continue
            ancestor = each.parent
            while ancestor is not None and ancestor not in merits:
                ancestor = parents[ancestor]
            own = bests.get(each.agent, -math.inf)
            status = status_for(each.merit - max(own, -math.inf if ancestor is None else merits[ancestor]))
            if (status, each.merit > best) != (each.status, each.record):
                store.attempts.set_standing(each.number, status, each.merit > best)
            merits[each.number], bests[each.agent], best = each.merit, max(own, each.merit), max(best, each.merit)
