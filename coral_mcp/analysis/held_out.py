"""Held-out scores beside search scores, so that overfitting to feedback shows."""

from typing import Any

from coral_mcp.store.store import Store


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
