"""The run's own copies of its tasks."""

import json
import re
import shutil
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from coral_mcp.errors import CoralError
from coral_mcp.store.database import Database
from coral_mcp.task.direction import Direction

if TYPE_CHECKING:
    from coral_mcp.task.load import TaskSource
    from coral_mcp.task.spec import TaskSpec


@dataclass(frozen=True)
class Task:
    name: str
    folder: Path
    source: Path
    hidden: tuple[Path, ...]
    """The author's own task file and grader folders."""
    seed: int
    spec_json: str

    @cached_property
    def spec(self) -> "TaskSpec":
        from coral_mcp.task.spec import TaskSpec  # Commands that only read start faster without pydantic.

        return TaskSpec.model_validate_json(self.spec_json)

    @cached_property
    def direction(self) -> Direction:
        return Direction(json.loads(self.spec_json)["direction"])

    @property
    def grader(self) -> Path:
        return self.folder / "grader"


def slug(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_]+", "-", plain).strip("-")[:60] or "task"


class Tasks:
    def __init__(self, db: Database, folder: Path) -> None:
        self._db = db
        self._folder = folder
        self._known: dict[str, Task] = {}

    def add(self, source: "TaskSource", seed: int) -> Task:
        name = source.spec.name
        folder = slug(name) if seed == 0 else f"{slug(name)}-{seed}"
        for each in source.grader_folders:
            _copy(each, self._folder / folder / "grader")
        row = {
            "name": name,
            "folder": folder,
            "spec": source.spec.model_dump_json(),
            "source": str(source.file),
            "hidden": json.dumps([str(path) for path in source.hidden]),
            "seed": seed,
        }
        self._db.insert("tasks", row)
        return self.get(name)

    def get(self, name: str) -> Task:
        if name not in self._known:
            (row,) = self._db.rows("SELECT * FROM tasks WHERE name = ?", name)
            hidden = tuple(map(Path, json.loads(row["hidden"])))
            folder = self._folder / row["folder"]
            self._known[name] = Task(name, folder, Path(row["source"]), hidden, row["seed"], row["spec"])
        return self._known[name]

    def first(self) -> Task:
        return self.get(self._db.value("SELECT name FROM tasks ORDER BY seed LIMIT 1"))


def _copy(source: Path, target: Path) -> None:
    """Copy through links, and make it readable to a sandbox's user. The run folder itself is private."""
    try:
        shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__", ".git"))
    except OSError as error:
        raise CoralError(f"Cannot copy the grader from {source}: {error}. Fix or remove that file.") from None
    for path in (target, *target.rglob("*")):
        path.chmod(0o755 if path.is_dir() or path.stat().st_mode & 0o100 else 0o644)
