"""Tokens and dollars, with a row for each model request."""

import json
import time
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Literal

from coral_mcp.store.database import Database, Row

if TYPE_CHECKING:
    from coral_mcp.task.spec import GraderSpec

JudgeRole = Literal["judge", "audit"]
"""Whether a grader or the audit asks the judge. It is the `brand` of the request's row."""


@dataclass(frozen=True)
class Tokens:
    input: int = 0
    """Neither read from a cache nor written to one."""
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0
    reasoning: int = 0
    """A part of `output`."""

    @property
    def context(self) -> int:
        return self.input + self.cache_read + self.cache_write


@dataclass(frozen=True)
class Charge:
    model: str
    tokens: Tokens
    cost: float | None
    """In US dollars, or None where the price is unknown."""
    estimated: bool = False


@dataclass(frozen=True)
class SpendSubtotal:
    agent: str
    brand: str
    requests: int
    charge: Charge


_KINDS = tuple(field.name for field in fields(Tokens))
_UNPRICED = "FROM spend WHERE in_flight = 0 AND cost IS NULL"


class Spend:
    def __init__(self, db: Database) -> None:
        self._db = db

    def begin(self, agent: str, brand: str, estimate: Charge) -> int:
        """Call this before a request leaves, so that no kill can lose it."""
        return self._insert(agent, brand, estimate, "gateway", in_flight=True)

    def add_reported(self, agent: str, brand: str, charge: Charge) -> None:
        with self._db.transaction("spend"):
            self._insert(agent, brand, charge, "cli", in_flight=False)

    def swap_reported_totals(self, agent: str, conversation: str, totals: dict[str, float]) -> dict[str, float]:
        """Store the running totals that a CLI reported, and return the previous ones."""
        key = (agent, conversation)
        before = self._db.value("SELECT totals FROM reported_totals WHERE agent = ? AND conversation = ?", *key)
        self._db.execute("INSERT OR REPLACE INTO reported_totals VALUES (?, ?, ?)", *key, json.dumps(totals))
        return dict(json.loads(before or "{}"))

    def settle(self, number: int, charge: Charge) -> None:
        with self._db.transaction("spend"):
            self._db.update("spend", _columns(charge) | {"in_flight": False}, id=number)

    def cancel(self, number: int) -> None:
        """The request was rejected or never arrived, so nobody bills it."""
        self._db.execute("DELETE FROM spend WHERE id = ?", number)

    def settle_abandoned(self) -> None:
        """Keep the estimate as the cost of each request that a killed server left in flight."""
        self._db.execute("UPDATE spend SET in_flight = 0 WHERE in_flight = 1")

    def total(self) -> float:
        """Without requests in flight, whose estimates take no account of caching and could end a run early."""
        return round(float(self._db.value("SELECT total(cost) FROM spend_totals")), 9)

    def grading_is_paid(self, grader: "GraderSpec") -> bool:
        """Whether gradings ask the judge. It may be there only for the audit, which the seed's grading shows."""
        if grader.judge and grader.audit:
            return bool(self._db.row("SELECT 1 FROM spend_totals WHERE agent = 'operator' AND brand = 'judge'"))
        return grader.judge is not None

    def unpriced(self) -> dict[int, Charge]:
        return {row["id"]: _charge(row) for row in self._db.rows(f"SELECT * {_UNPRICED}")}

    def has_unpriced(self, model: str | None = None) -> bool:
        return bool(self._db.row(f"SELECT 1 {_UNPRICED} AND model = coalesce(?, model) LIMIT 1", model))

    def subtotals(self, *, in_flight: bool) -> list[SpendSubtotal]:
        """By agent and model. Requests with no price get a subtotal of their own."""
        sums = ", ".join(f"sum({kind}) AS {kind}" for kind in _KINDS)
        columns = f"agent, brand, model, {', '.join(_KINDS)}, cost, estimated"
        rows = self._db.rows(
            f"SELECT agent, brand, model, sum(requests) AS requests, {sums}, sum(cost) AS cost,"
            f" max(estimated) AS estimated FROM (SELECT {columns}, requests FROM spend_totals"
            f" UNION ALL SELECT {columns}, 1 FROM spend WHERE in_flight = 1 AND ?) AS part"
            " GROUP BY agent, brand, model, part.cost IS NULL",
            in_flight,
        )
        return [SpendSubtotal(row["agent"], row["brand"], row["requests"], _charge(row)) for row in rows]

    def _insert(
        self, agent: str, brand: str, charge: Charge, source: Literal["gateway", "cli"], in_flight: bool
    ) -> int:
        row = {"created": time.time(), "agent": agent, "brand": brand, "source": source, "in_flight": in_flight}
        return self._db.insert("spend", row | _columns(charge))


def _columns(charge: Charge) -> Row:
    return {"model": charge.model, "cost": charge.cost, "estimated": charge.estimated, **asdict(charge.tokens)}


def _charge(row: Row) -> Charge:
    return Charge(row["model"], Tokens(*(row[kind] for kind in _KINDS)), row["cost"], bool(row["estimated"]))
