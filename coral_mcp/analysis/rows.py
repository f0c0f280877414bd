"""Tokens and cost, added up for an agent, a brand or a run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

from coral_mcp.store.spend import SpendSubtotal, Tokens
from coral_mcp.store.store import Store


def spend_of(subtotals: Iterable[SpendSubtotal]) -> dict[str, Any]:
    """`cost` leaves out the models under `unpriced`, and is null if there are no others."""
    parts = list(subtotals)
    charges = [part.charge for part in parts]
    costs = [charge.cost for charge in charges if charge.cost is not None]
    return {
        "cost": round(sum(costs, 0.0), 9) if costs or not parts else None,
        "estimated": any(charge.estimated for charge in charges),
        "unpriced": sorted({charge.model for charge in charges if charge.cost is None}),
        "requests": sum(part.requests for part in parts),
        "tokens": {kind.name: sum(getattr(each.tokens, kind.name) for each in charges) for kind in fields(Tokens)},
    }


def spend_by_brand(subtotals: list[SpendSubtotal]) -> dict[str, dict[str, Any]]:
    brands = sorted({part.brand for part in subtotals})
    return {brand: spend_of(part for part in subtotals if part.brand == brand) for brand in brands}


# Held-out scores beside search scores, so that overfitting to feedback shows.


def held_out(store: Store) -> list[dict[str, Any]]:
    """In the leaderboard's order. `change` is positive where the held-out score is the better one."""
    pairs = [(store.attempts.get(number), final) for number, final in store.scores.finals().items()]
    rows = []
    for attempt, final in sorted(pairs, key=lambda pair: (-(pair[0].merit or 0), pair[0].number)):
        direction = store.tasks.get(attempt.task).direction
        change = None if final.score is None or attempt.score is None else direction.gain(final.score, attempt.score)
        about = {"id": attempt.id, "agent": attempt.agent, "title": attempt.title, "score": attempt.score}
        rows.append(
            about
            | {"final_status": final.status, "final_score": final.score, "final_spread": final.spread, "change": change}
        )
    return rows


# One page of a long list. Each list on a page has its own key in the address.


ROWS = 50
Item = TypeVar("Item")


@dataclass(frozen=True)
class Page(Generic[Item]):
    items: Sequence[Item]
    key: str
    start: int
    rows: int
    more: bool
    total: int | None
    """None where counting would be slow."""


def fetch_page(
    query: Mapping[str, str],
    fetch: Callable[[int, int], Sequence[Item]],
    key: str = "start",
    rows: int = ROWS,
    total: int | None = None,
) -> Page[Item]:
    """`fetch` takes a limit and an offset."""
    given = query.get(key, "")
    start = int(given) if given.isdecimal() and len(given) < 10 else 0
    found = fetch(rows + 1, start)
    return Page(found[:rows], key, start, rows, len(found) > rows, total)


def slice_page(query: Mapping[str, str], items: Sequence[Item], key: str = "start", rows: int = ROWS) -> Page[Item]:
    return fetch_page(query, lambda limit, start: items[start : start + limit], key, rows, len(items))
