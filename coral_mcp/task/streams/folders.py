"""A stream's problems that are whole tasks."""

import os
from collections.abc import Sequence
from pathlib import Path

from coral_mcp import locations, text
from coral_mcp.errors import CoralError
from coral_mcp.task.readers import bundled_names, read_task
from coral_mcp.task.spec import TaskSpec
from coral_mcp.task.streams.fields import Keys, number_of
from coral_mcp.task.task import TaskSource


class Folders:
    """Reads each task once, however often it is listed."""

    def __init__(self, base: Path, extras: Sequence[str]) -> None:
        self._base = base
        self._extras = extras
        self._known: dict[str, TaskSource] = {}

    def load(self, written: str) -> TaskSource:
        if written not in self._known:
            try:
                self._known[written] = read_task(str(self._find(written)), self._extras)
            except CoralError as error:
                raise ValueError(str(error)) from None
        return self._known[written]

    def _find(self, written: str) -> Path:
        paths = [self._base / os.path.expanduser(each) for each in (written, written.replace("\\", "/"))]
        if found := next(filter(os.path.exists, paths), None):
            return found
        names = bundled_names()
        if (name := written.lower().replace("-", "_")) in names:
            return locations.bundled("tasks") / name
        beside = sorted(file.parent.name for file in self._base.glob("*/task.y*ml"))
        advice = f"Paths start from the stream's folder. {text.did_you_mean(written, [*beside, *names])}"
        raise ValueError(f"'{written}' is no folder or bundled task. {advice}")


def reward_range(keys: Keys, spec: TaskSpec) -> tuple[float | None, float | None]:
    """The scores that earn 0 and 1."""
    merit = spec.direction.merit
    share = spec.grader.use == "cases" and spec.grader.options.get("score") == "passed"
    worst, best = number_of(keys, "worst"), number_of(keys, "best")
    if worst is None and share:
        worst = 0.0
    if best is None:
        best = 1.0 if share else max(spec.references.values(), key=merit, default=None)
    if worst is not None and best is not None and merit(best) <= merit(worst):
        scores = f"'best' ({text.score(best)}) is no better than 'worst' ({text.score(worst)})"
        raise ValueError(f"{scores}, since {spec.direction.phrase} in this task. Set both.")
    return worst, best
