"""An attempt's other scores: repeated gradings, the held-out grading, and grades from before a regrade or void."""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from coral_mcp.store.attempts import Attempt
from coral_mcp.store.database import Database


@dataclass(frozen=True)
class ScoreSample:
    """The result of one of several repeated gradings."""

    score: float
    metrics: Mapping[str, Any]


@dataclass(frozen=True)
class FinalGrade:
    """The result of an attempt's held-out grading."""

    attempt: int
    status: str
    """`pending`, `scored`, or how it failed."""
    score: float | None = None
    spread: float | None = None
    feedback: str = ""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    log: str = ""


class Scores:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add_sample(self, attempt: int, phase: str, sample: ScoreSample) -> None:
        row = {"attempt": attempt, "phase": phase, "score": sample.score, "metrics": json.dumps(sample.metrics)}
        self._db.insert("samples", row)

    def samples(self, attempt: int, phase: str) -> list[ScoreSample]:
        sql = "SELECT score, metrics FROM samples WHERE attempt = ? AND phase = ? AND current ORDER BY id"
        return [ScoreSample(row["score"], json.loads(row["metrics"])) for row in self._db.rows(sql, attempt, phase)]

    def retire_samples(self, attempt: int) -> None:
        self._db.execute("UPDATE samples SET current = 0 WHERE attempt = ?", attempt)

    def lost_a_confirmed_record(self) -> bool:
        """Whether a void or a regrade has taken away the score of an attempt that had its `confirm` grading."""
        revised = "SELECT attempt FROM revisions"
        sql = f"SELECT 1 FROM samples WHERE attempt IN ({revised}) AND phase = 'confirm' AND NOT current LIMIT 1"
        return bool(self._db.row(sql))

    def queue_finals(self, attempts: Iterable[int]) -> None:
        """One that is done is not repeated, unless the grader failed."""
        with self._db.transaction("attempts"):
            for number in attempts:
                self._db.execute("DELETE FROM finals WHERE attempt = ? AND status = 'grader_error'", number)
                self._db.execute("INSERT OR IGNORE INTO finals (attempt, status) VALUES (?, 'pending')", number)

    def restart_finals(self, *, wanted: bool) -> None:
        """For a new grader: the unfinished ones start again, or are dropped if it has no held-out grading."""
        unfinished = "SELECT attempt FROM finals WHERE status IN ('pending', 'grader_error')"
        with self._db.transaction("attempts"):
            self._db.execute(f"UPDATE samples SET current = 0 WHERE phase = 'final' AND attempt IN ({unfinished})")
            if not wanted:
                self._db.execute("DELETE FROM finals WHERE status = 'pending'")

    def save_final(self, final: FinalGrade) -> None:
        values = (final.status, final.score, final.spread, final.feedback, json.dumps(final.metrics), final.log)
        with self._db.transaction("attempts"):
            self._db.execute("INSERT OR REPLACE INTO finals VALUES (?, ?, ?, ?, ?, ?, ?)", final.attempt, *values)

    def finals(self) -> dict[int, FinalGrade]:
        rows = self._db.rows("SELECT * FROM finals ORDER BY attempt")
        for row in rows:
            row["metrics"] = json.loads(row["metrics"])
        return {row["attempt"]: FinalGrade(**row) for row in rows}

    def finals_pending(self) -> list[int]:
        return [row["attempt"] for row in self._db.rows("SELECT attempt FROM finals WHERE status = 'pending'")]

    def archive_grade(self, attempt: Attempt, action: Literal["regrade", "void"], reason: str) -> None:
        """Move an attempt's grades into its history."""
        with self._db.transaction("attempts"):
            final = self._db.value("SELECT score FROM finals WHERE attempt = ?", attempt.number)
            was = {"status": attempt.status, "score": attempt.score, "record": attempt.record, "final_score": final}
            was |= {"feedback": attempt.feedback, "metrics": json.dumps(attempt.metrics)}
            about = {"attempt": attempt.number, "action": action, "reason": reason, "created": time.time()}
            self._db.insert("revisions", about | was)
            self._db.execute("DELETE FROM finals WHERE attempt = ?", attempt.number)
            self._db.execute("UPDATE artifacts SET attempt = NULL WHERE attempt = ?", attempt.number)
            self.retire_samples(attempt.number)

    def voided(self) -> list[int]:
        """The attempts that are void now. Starting from the revisions avoids reading every attempt."""
        voided = "SELECT attempt FROM revisions WHERE action = 'void'"
        sql = f"SELECT number FROM attempts WHERE number IN ({voided}) AND +status = 'void' ORDER BY number"
        return [number for (number,) in self._db.tuples(sql)]

    def history(self, attempt: int) -> list[dict[str, Any]]:
        columns = "action, reason, created, status, score, record, final_score, feedback, metrics"
        rows = self._db.rows(f"SELECT {columns} FROM revisions WHERE attempt = ? ORDER BY id", attempt)
        return [row | {"record": bool(row["record"]), "metrics": json.loads(row["metrics"])} for row in rows]
