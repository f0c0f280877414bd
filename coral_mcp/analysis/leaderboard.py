"""The leaderboard, in the one shape that every front shows."""

from typing import Any

from coral_mcp import text
from coral_mcp.store.attempts import Attempt, View
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import Task

FEEDBACK_IN_A_ROW = 160


def leaderboard(store: Store, task: Task, view: View, limit: int, offset: int = 0) -> dict[str, Any]:
    attempts = store.attempts.view(task.name, view, limit, offset)
    return {"direction": task.direction.value, "attempts": [_row(attempt) for attempt in attempts]}


def _row(attempt: Attempt) -> dict[str, Any]:
    return attempt.public() | {"feedback": text.one_line(attempt.feedback, FEEDBACK_IN_A_ROW)}
