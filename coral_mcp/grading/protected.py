"""Restores the paths in `grader.protected` to the seed's version before a grading.

So an attempt's files as graded, which the operator sees and exports, can differ from its stored snapshot.
"""

import json
import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from coral_mcp import text
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask
from coral_mcp.workspace import diff
from coral_mcp.workspace.ignore import IgnorePatterns, literal_pattern
from coral_mcp.workspace.paths import folders_of
from coral_mcp.workspace.snapshots import Files

RESTORED_PREFIX = "Protected paths are graded as the seed has them: "
_MAX_LISTED = 8
_compiled = lru_cache(maxsize=4)(IgnorePatterns)


def restore_protected(files: Files, seed: Files, globs: Sequence[str]) -> tuple[Files, str]:
    """Return the files to grade, and feedback for the agent if they differ from those that it sent."""
    patterns = _compiled("\n".join(glob[1:] if glob.startswith("./") else glob for glob in globs))
    originals = {path: entry for path, entry in seed.items() if patterns.ignores(path)}
    # A file or link in the place of a protected file's folder would block it, or redirect it.
    folders = {folder for path in originals for folder in folders_of(path)}
    kept = {path: entry for path, entry in files.items() if not (patterns.ignores(path) or path in folders)}
    restored = [path for path, entry in originals.items() if files.get(path) != entry]
    removed = [path for path in files if path not in kept and path not in originals]
    changes = [f"{verb} {_listed(paths)}" for verb, paths in (("restored", restored), ("removed", removed)) if paths]
    feedback = f"{RESTORED_PREFIX}{'; '.join(changes)}." if changes else ""
    return dict(sorted((kept | originals).items())), feedback


def _listed(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - _MAX_LISTED:,} more" if len(paths) > _MAX_LISTED else ""
    return ", ".join(text.one_line(path, 80) for path in paths[:_MAX_LISTED]) + more


def graded_files(store: Store, attempt: Attempt) -> Files:
    task, files = store.tasks.get(attempt.task), store.snapshots.files(attempt.tree)
    patterns = _patterns_for(store, task, attempt, store.settings.earlier_protected)
    return restore_protected(files, _seed(store, task), patterns)[0] if patterns else files


def graded_diff(store: Store, attempt: Attempt, base: Attempt | None = None) -> str:
    """The diff from `base`, by default the attempt's parent."""
    if base is None and attempt.parent is not None:
        base = store.attempts.get(attempt.parent)
    if base is None:
        return ""
    old, new = (diff.FileSet.of(store.snapshots, graded_files(store, each)) for each in (base, attempt))
    return diff.unified(old, new)


def before_regrade(store: Store, task: StoredTask, protected: Sequence[str], regraded: Collection[int]) -> None:
    """Record the patterns of the attempts that keep their grade, where they differ from the new ones."""
    earlier = store.settings.earlier_protected
    groups: dict[tuple[str, ...], list[int]] = {}
    for outline in store.attempts.outline(task.name):
        attempt = store.attempts.get(outline.number)
        keeps_grade = attempt.status != "pending" and attempt.number not in regraded
        if keeps_grade and (patterns := tuple(_patterns_for(store, task, attempt, earlier))) != tuple(protected):
            groups.setdefault(patterns, []).append(attempt.number)
    store.settings.earlier_protected = [{"patterns": each, "attempts": numbers} for each, numbers in groups.items()]


def _patterns_for(
    store: Store, task: StoredTask, attempt: Attempt, earlier: list[dict[str, list[object]]] | None
) -> list[str]:
    current: list[str] = json.loads(task.spec_json)["grader"].get("protected", [])
    if earlier is not None:
        return next(([*map(str, each["patterns"])] for each in earlier if attempt.number in each["attempts"]), current)
    if task.edition == 1 or attempt.status in ("pending", "void"):
        return current
    return _from_feedback(store, task, attempt, current)


def _from_feedback(store: Store, task: StoredTask, attempt: Attempt, current: list[str]) -> list[str]:
    """A regrade by version 0.1.0 kept no earlier patterns, so only the feedback says what was restored."""
    first_line = attempt.feedback.partition("\n")[0]
    if not first_line.startswith(RESTORED_PREFIX):
        return []
    files, seed = store.snapshots.files(attempt.tree), _seed(store, task)
    if first_line == restore_protected(files, seed, current)[1]:
        return current
    changes = first_line.removeprefix(RESTORED_PREFIX)
    listed = re.sub(r"(^restored |(^|; )removed | and [\d,]+ more|\.$)", ", ", changes) + ", "
    return [literal_pattern(path) for path in diff.changed(seed, files) if f", {path}, " in listed]


def _seed(store: Store, task: StoredTask) -> Files:
    return store.snapshots.files(store.attempts.get(task.seed).tree)
