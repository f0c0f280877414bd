"""The leaderboard, in the one shape that every front shows."""

from collections.abc import Iterable
from typing import Any

from coral_mcp import text
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.tasks import StoredTask

FEEDBACK_IN_A_ROW = 160


def leaderboard(task: StoredTask, attempts: Iterable[Attempt]) -> dict[str, Any]:
    return {"direction": task.direction.value, "attempts": [leaderboard_row(attempt) for attempt in attempts]}


def leaderboard_row(attempt: Attempt) -> dict[str, Any]:
    return attempt.public() | {"feedback": text.one_line(attempt.feedback, FEEDBACK_IN_A_ROW)}
