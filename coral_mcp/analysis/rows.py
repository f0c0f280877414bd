"""The JSON rows that several commands and pages share, and the paging of long lists."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

from coral_mcp import text
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.spend import SpendSubtotal, Tokens
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask

FEEDBACK_LENGTH = 160
PAGE_ROWS = 50

Item = TypeVar("Item")


def leaderboard(task: StoredTask, attempts: Iterable[Attempt]) -> dict[str, Any]:
    """The JSON of `coral-mcp leaderboard` and of the tool `read_leaderboard`."""
    return {"direction": task.direction.value, "attempts": [leaderboard_row(attempt) for attempt in attempts]}


def leaderboard_row(attempt: Attempt) -> dict[str, Any]:
    return attempt.public() | {"feedback": text.one_line(attempt.feedback, FEEDBACK_LENGTH)}


def flags(store: Store) -> dict[str, str]:
    """The audit's note on each flagged attempt that is still ranked, by id. The best is first."""
    return {each.id: each.flag for each in store.attempts.get_many(store.audits.ranked("flagged"))}


def spend_of(subtotals: Iterable[SpendSubtotal]) -> dict[str, Any]:
    """Total tokens and cost. `cost` leaves out the `unpriced` models, and is None if no model had a price."""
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


def held_out(store: Store) -> list[dict[str, Any]]:
    """Held-out scores beside search scores, in the leaderboard's order. A negative `change` suggests overfitting."""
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


@dataclass(frozen=True)
class Page(Generic[Item]):
    """One page of a long list."""

    items: Sequence[Item]
    key: str
    """The query parameter that holds `start`. Each list on a web page has its own."""
    start: int
    rows: int
    more: bool
    """Whether there is a next page."""
    total: int | None
    """None where counting would be slow."""


def fetch_page(
    query: Mapping[str, str],
    fetch: Callable[[int, int], Sequence[Item]],
    key: str = "start",
    rows: int = PAGE_ROWS,
    total: int | None = None,
) -> Page[Item]:
    """The page that `query[key]` asks for. `fetch` takes a limit and an offset."""
    given = query.get(key, "")
    start = int(given) if given.isdecimal() and len(given) < 10 else 0
    found = fetch(rows + 1, start)
    return Page(found[:rows], key, start, rows, len(found) > rows, total)


def slice_page(
    query: Mapping[str, str], items: Sequence[Item], key: str = "start", rows: int = PAGE_ROWS
) -> Page[Item]:
    return fetch_page(query, lambda limit, start: items[start : start + limit], key, rows, len(items))
