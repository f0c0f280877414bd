"""Before a grading, puts back what an attempt may not change: `grader.protected`, and all outside `grader.editable`.

So an attempt's files as graded, which the operator sees and exports, can differ from its stored snapshot.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

from coral_mcp import text
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask
from coral_mcp.workspace import diff
from coral_mcp.workspace.ignore import IgnorePatterns, literal_pattern
from coral_mcp.workspace.paths import folders_of
from coral_mcp.workspace.snapshots import Files

RESTORED_PREFIX = "Protected paths are graded as the seed has them: "
AUTOLOADED = (
    "conftest.py",
    "pytest.ini",
    ".pytest.ini",
    "sitecustomize*",
    "usercustomize*",
    "*.dist-info",
    "*.egg-info",
)
"""Python or pytest loads these unasked. So they are editable only by name, not for lying in an editable folder."""
_MAX_LISTED = 8


@dataclass(frozen=True)
class Protection:
    """Which paths are graded as the seed has them. False if there are none."""

    protected: tuple[str, ...] = ()
    editable: tuple[str, ...] = ()
    """Empty if every path that is not protected is editable."""

    @classmethod
    def of(cls, task: StoredTask) -> "Protection":
        grader = json.loads(task.spec_json)["grader"]
        return cls(tuple(grader.get("protected", ())), tuple(grader.get("editable") or ()))

    def __bool__(self) -> bool:
        return bool(self.protected or self.editable)

    def covered(self, paths: Collection[str]) -> set[str]:
        protected, editable = _compiled(self.protected), _allow_list(self.editable)
        return {path for path in paths if protected.ignores(path) or (self.editable and not editable.selects(path))}


def warnings_about(task: StoredTask, seed: Collection[str]) -> list[str]:
    """For a task's author: where its rules cannot do what was probably meant."""
    protection = Protection.of(task)
    if task.spec.grader.tests and not protection:
        return ["Agents can edit the tests that grader.tests runs. List what they may change in grader.editable."]
    unused = [
        f"grader.editable: '{text.one_line(pattern, 200)}' matches nothing in the seed. "
        "Unless agents are to create it, correct it to a path from the seed's folder."
        for pattern in protection.editable
        if not pattern.startswith("!") and not any(map(_compiled((pattern,)).ignores, seed))
    ]
    if protection.editable and not unused and len(protection.covered(seed)) == len(seed):
        return ["Agents can change none of the seed's files. Widen grader.editable, or narrow grader.protected."]
    return unused


@lru_cache(maxsize=8)
def _compiled(patterns: tuple[str, ...]) -> IgnorePatterns:
    return IgnorePatterns("\n".join(re.sub(r"^(!?)\./", r"\1/", pattern) for pattern in patterns))


@lru_cache(maxsize=8)
def _allow_list(editable: tuple[str, ...]) -> IgnorePatterns:
    named = [pattern for pattern in editable if any(PurePosixPath(pattern).match(name) for name in AUTOLOADED)]
    return _compiled((*editable, *(f"!{name}" for name in AUTOLOADED), *named))


def restore_protected(files: Files, seed: Files, protection: Protection) -> tuple[Files, str]:
    """Return the files to grade, and feedback for the agent if they differ from those that it sent."""
    if not protection:
        return files, ""
    covered = protection.covered(files.keys() | seed.keys())
    originals = {path: entry for path, entry in seed.items() if path in covered}
    # A file or link in the place of a protected file's folder would block or redirect it. So would a folder in its own.
    folders = {folder for path in originals for folder in folders_of(path)}
    kept = {
        path: entry
        for path, entry in files.items()
        if path not in covered and path not in folders and originals.keys().isdisjoint(folders_of(path))
    }
    restored = [path for path, entry in originals.items() if files.get(path) != entry]
    removed = [path for path in files if path not in kept and path not in originals]
    changes = [f"{verb} {_listed(paths)}" for verb, paths in (("restored", restored), ("removed", removed)) if paths]
    feedback = f"{RESTORED_PREFIX}{'; '.join(changes)}." if changes else ""
    if changes and protection.editable:
        feedback += f" You may edit only: {_listed(protection.editable)}."
    return dict(sorted((kept | originals).items())), feedback


def _listed(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - _MAX_LISTED:,} more" if len(paths) > _MAX_LISTED else ""
    return ", ".join(text.one_line(path, 80) for path in paths[:_MAX_LISTED]) + more


def graded_files(store: Store, attempt: Attempt) -> Files:
    files, protection = store.snapshots.files(attempt.tree), protection_when_graded(store, attempt)
    return restore_protected(files, _seed(store, store.tasks.get(attempt.task)), protection)[0] if protection else files


def restoration_notice(store: Store, task: StoredTask, tree: str) -> str:
    """What the feedback would say was put back, if these files were graded."""
    return restore_protected(store.snapshots.files(tree), _seed(store, task), Protection.of(task))[1]


def graded_diff(store: Store, attempt: Attempt, base: Attempt | None = None) -> str:
    """The diff from `base`, by default the attempt's parent."""
    if base is None and attempt.parent is not None:
        base = store.attempts.get(attempt.parent)
    if base is None:
        return ""
    old, new = (diff.FileSet.of(store.snapshots, graded_files(store, each)) for each in (base, attempt))
    return diff.unified(old, new)


def protection_when_graded(store: Store, attempt: Attempt) -> Protection:
    return _protection_for(store, store.tasks.get(attempt.task), attempt, store.settings.earlier_protected)


def before_regrade(store: Store, task: StoredTask, new: Protection, regraded: Collection[int]) -> None:
    """Record the patterns of the attempts that keep their grade, where they differ from the new ones."""
    earlier = store.settings.earlier_protected
    groups: dict[Protection, list[int]] = {}
    for outline in store.attempts.outline(task.name):
        attempt = store.attempts.get(outline.number)
        keeps_grade = attempt.status != "pending" and attempt.number not in regraded
        if keeps_grade and (protection := _protection_for(store, task, attempt, earlier)) != new:
            groups.setdefault(protection, []).append(attempt.number)
    store.settings.earlier_protected = [
        {"patterns": each.protected, "editable": each.editable, "attempts": numbers} for each, numbers in groups.items()
    ]


def _protection_for(
    store: Store, task: StoredTask, attempt: Attempt, earlier: Sequence[Mapping[str, Any]] | None
) -> Protection:
    for each in earlier or ():
        if attempt.number in each["attempts"]:
            return Protection(tuple(each["patterns"]), tuple(each.get("editable", ())))
    if earlier is not None or task.edition == 1 or attempt.status in ("pending", "void"):
        return Protection.of(task)
    return _from_feedback(store, task, attempt)


def _from_feedback(store: Store, task: StoredTask, attempt: Attempt) -> Protection:
    """A regrade by version 0.1.0 kept no earlier patterns, so only the feedback says what was restored."""
    first_line = attempt.feedback.partition("\n")[0]
    if not first_line.startswith(RESTORED_PREFIX):
        return Protection()
    if first_line == restoration_notice(store, task, attempt.tree):
        return Protection.of(task)
    changes = first_line.removeprefix(RESTORED_PREFIX)
    listed = re.sub(r"(^restored |(^|; )removed | and [\d,]+ more|\.$)", ", ", changes) + ", "
    changed = diff.changed(_seed(store, task), store.snapshots.files(attempt.tree))
    return Protection(tuple(literal_pattern(path) for path in changed if f", {path}, " in listed))


def _seed(store: Store, task: StoredTask) -> Files:
    return store.snapshots.files(store.attempts.get(task.seed).tree)
