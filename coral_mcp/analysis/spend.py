"""Tokens and cost, added up for an agent, a brand or a run."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from coral_mcp.store.spend import Subtotal, Tokens


def spend_of(subtotals: Iterable[Subtotal]) -> dict[str, Any]:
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


def spend_by_brand(subtotals: list[Subtotal]) -> dict[str, dict[str, Any]]:
    brands = sorted({part.brand for part in subtotals})
    return {brand: spend_of(part for part in subtotals if part.brand == brand) for brand in brands}
