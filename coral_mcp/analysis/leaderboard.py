"""The leaderboard, in the one shape that every front shows."""

from collections.abc import Iterable
from typing import Any

from coral_mcp import text
from coral_mcp.coevolution.figures import TeamAnswer
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask

FEEDBACK_IN_A_ROW = 160


def leaderboard(task: StoredTask, attempts: Iterable[Attempt]) -> dict[str, Any]:
    return {"direction": task.direction.value, "attempts": [_row(attempt) for attempt in attempts]}


def answer_rows(store: Store, answers: Iterable[TeamAnswer]) -> list[dict[str, Any]]:
    """What a stream has in place of a ranking."""
    return [
        _row(store.attempts.get(to.attempt))
        | {"task": to.task, "niche": to.niche, "round": f"r{to.round}", "reward": reward}
        for to, reward in answers
        if to.attempt is not None
    ]


def _row(attempt: Attempt) -> dict[str, Any]:
    return attempt.public() | {"feedback": text.one_line(attempt.feedback, FEEDBACK_IN_A_ROW)}
