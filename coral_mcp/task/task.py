"""A loaded task: its settings, and where its author keeps its files."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from coral_mcp.errors import CoralError

if TYPE_CHECKING:
    from coral_mcp.task.spec import TaskSpec

_NEVER_COPIED = ("__pycache__", ".git", ".venv", "coral-runs")

IsIgnored = Callable[[Path, Path], bool]
"""Takes one of the user's folders and a path inside it, and says whether git ignores that path."""


@dataclass(frozen=True)
class Task:
    """What `load_task` returns. A run copies the files when it is created, and then uses its copy."""

    spec: "TaskSpec"
    file: Path
    """The file that defines the task, such as `task.yaml`."""
    seed: Path
    """A folder, or the one file that is the whole seed."""
    grader_folders: tuple[Path, ...]
    """Copied over each other in this order, they make the grader's folder."""
    grader_parts: Mapping[str, Path] = field(default_factory=dict)
    """More files and folders for the grader's folder, by their path in it."""
    notes: tuple[str, ...] = ()
    """What the operator should know about how the task was read."""
    users_own: bool = True
    """False if this program generated the files, so that the user's git settings do not apply to them."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def hidden(self) -> tuple[Path, ...]:
        """Paths that must never reach an agent, even if they are inside the seed."""
        return (self.file, *self.grader_folders, *(part for part in self.grader_parts.values() if part != self.seed))

    def copy_grader(self, target: Path, is_ignored: IsIgnored) -> None:
        """Assemble the grader's folder at `target`. A format whose candidates can read it applies `is_ignored`."""
        for folder in self.grader_folders:
            copy_for_sandbox(folder, target)
        for name, part in self.grader_parts.items():
            copy_for_sandbox(part, target / name)


def copy_for_sandbox(source: Path, target: Path, skip: Callable[[Path], bool] = lambda path: False) -> None:
    """Copy a grader's file or folder, following links, and let a sandbox's user read the copy."""

    def skipped(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name in _NEVER_COPIED or skip(Path(folder, name))]

    try:
        if source.is_dir():
            shutil.copytree(source, target, dirs_exist_ok=True, ignore=skipped)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
    except OSError as error:
        raise CoralError(f"Cannot copy the grader from {source}: {error}. Fix or remove that file.") from None
    make_readable(target)


def make_readable(target: Path) -> None:
    """Sandboxes may run as another user. This exposes nothing, since the run folder around `target` is private."""
    for path in (target, *target.rglob("*")):
        path.chmod(0o755 if path.is_dir() or path.stat().st_mode & 0o100 else 0o644)
