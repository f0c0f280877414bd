"""An attempt's files as they were graded, which is what the operator sees and exports.

They differ from the stored snapshot where the attempt changed a path in `grader.protected`.
"""

import json
import re
from collections.abc import Collection, Sequence

from coral_mcp.grading.protected import NEWS, restore
from coral_mcp.store import diff
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.patterns import literal
from coral_mcp.store.snapshots import Files
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import Task


def graded_files(store: Store, attempt: Attempt) -> Files:
    task, files = store.tasks.get(attempt.task), store.snapshots.files(attempt.tree)
    patterns = _patterns(store, task, attempt, store.settings.earlier_protected)
    return restore(files, _seed(store, task), patterns)[0] if patterns else files


def graded_diff(store: Store, attempt: Attempt, base: Attempt | None = None) -> str:
    """From `base`, by default the attempt's parent."""
    if base is None and attempt.parent is not None:
        base = store.attempts.get(attempt.parent)
    if base is None:
        return ""
    old, new = (diff.Side.of(store.snapshots, graded_files(store, each)) for each in (base, attempt))
    return diff.unified(old, new)


def before_regrade(store: Store, task: Task, protected: Sequence[str], regraded: Collection[int]) -> None:
    """Record the patterns of the attempts that keep their grade, where they differ from the new ones."""
    earlier = store.settings.earlier_protected
    groups: dict[tuple[str, ...], list[int]] = {}
    for line in store.attempts.outline(task.name):
        attempt = store.attempts.get(line.number)
        keeps_grade = attempt.status != "pending" and attempt.number not in regraded
        if keeps_grade and (patterns := tuple(_patterns(store, task, attempt, earlier))) != tuple(protected):
            groups.setdefault(patterns, []).append(attempt.number)
    store.settings.earlier_protected = [{"patterns": each, "attempts": numbers} for each, numbers in groups.items()]


def _patterns(store: Store, task: Task, attempt: Attempt, earlier: list[dict[str, list[object]]] | None) -> list[str]:
    current: list[str] = json.loads(task.spec_json)["grader"].get("protected", [])
    if earlier is not None:
        return next(([*map(str, each["patterns"])] for each in earlier if attempt.number in each["attempts"]), current)
    if task.edition == 1 or attempt.status in ("pending", "void"):
        return current
    return _from_feedback(store, task, attempt, current)


def _from_feedback(store: Store, task: Task, attempt: Attempt, current: list[str]) -> list[str]:
    """A regrade by version 0.1.0 kept no earlier patterns, so the feedback is the only record of what was restored."""
    said = attempt.feedback.partition("\n")[0]
    if not said.startswith(NEWS):
        return []
    files, seed = store.snapshots.files(attempt.tree), _seed(store, task)
    if said == restore(files, seed, current)[1]:
        return current
    listed = re.sub(r"(^restored |(^|; )removed | and [\d,]+ more|\.$)", ", ", said.removeprefix(NEWS)) + ", "
    return [literal(path) for path in diff.changed(seed, files) if f", {path}, " in listed]


def _seed(store: Store, task: Task) -> Files:
    return store.snapshots.files(store.attempts.get(task.seed).tree)
