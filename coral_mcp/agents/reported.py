"""Counts a CLI's own figures where the gateway cannot see its requests."""

from dataclasses import asdict, dataclass

from coral_mcp.agents.choices import choices_of
from coral_mcp.agents.credentials import Credential
from coral_mcp.agents.meter import warn_if_unpriced
from coral_mcp.agents.model_replies import count
from coral_mcp.agents.prices import Bill, Prices
from coral_mcp.store.agents import Agent
from coral_mcp.store.spend import Charge, Tokens
from coral_mcp.store.store import Store

_KINDS = ("input", "cache_read", "cache_write", "output")


@dataclass(frozen=True)
class Usage:
    """A CLI's own account of what it used. The four counts of tokens do not overlap."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost: float | None = None
    """In US dollars."""
    cumulative: bool = False
    """The figures cover the whole conversation, resumes included, and not just what followed the last ones."""


def record_usage(store: Store, name: str, credential: Credential | None, usage: Usage) -> None:
    """Blocks. Call it with every report: it ignores those of an agent that the gateway meters."""
    if credential and credential.metered:
        return
    agent, prices = store.agents.get(name), Prices(choices_of(store).prices)
    model = agent.model or f"{agent.brand}-default"
    prices.knows(model)  # Loads the list before the database is locked.
    figures: dict[str, float] = {kind: count(asdict(usage), kind) for kind in _KINDS}
    figures["cost"] = usage.cost if usage.cost and 0 < usage.cost < 1e9 else 0
    with store.transaction():
        if usage.cumulative:
            figures = _since_last(store, agent, figures)
        if not any(figures.values()):
            return
        tokens = Tokens(*(int(figures[kind]) for kind in _KINDS))
        # A CLI reports a cost of 0 for a model that it does not know.
        own = figures["cost"] and not prices.given(model)
        charge = Charge(model, tokens, figures["cost"] if own else prices.cost(model, Bill(tokens)), estimated=True)
        warn_if_unpriced(store, name, charge)
        store.spend.add_reported(name, agent.brand, charge)


def _since_last(store: Store, agent: Agent, totals: dict[str, float]) -> dict[str, float]:
    if not any(totals.values()):  # A turn that failed at once.
        return totals
    before = store.spend.swap_reported_totals(agent.name, agent.conversation or "", totals)
    if any(totals[key] < figure for key, figure in before.items()):  # The CLI has begun to count afresh.
        return totals
    return {key: figure - before.get(key, 0) for key, figure in totals.items()}
