"""The files of `grader.keep`. Each grading's are in a folder with a random name, and a row gives that to an attempt.

The files are on disk before their row, and are removed after it. So a crash can leave only folders that have no row.
"""

import json
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from coral_mcp.store.attempts import Attempts
from coral_mcp.store.database import Database
from coral_mcp.store.tasks import Tasks


@dataclass(frozen=True)
class KeptFiles:
    folder: Path
    sizes: dict[str, int]
    """By path in the folder."""


class Artifacts:
    def __init__(self, db: Database, root: Path, attempts: Attempts, tasks: Tasks) -> None:
        self._db = db
        self._root = root
        self._attempts = attempts
        self._tasks = tasks

    def of(self, attempt: int) -> KeptFiles | None:
        row = self._db.row("SELECT folder, sizes FROM artifacts WHERE attempt = ?", attempt)
        return KeptFiles(self._root / row["folder"], json.loads(row["sizes"])) if row else None

    def attach(self, attempt: int, folder: str) -> None:
        """Replace the attempt's files, in the transaction that changes its score. `folder` is empty for none."""
        self._db.execute("UPDATE artifacts SET attempt = NULL WHERE attempt = ?", attempt)
        if folder:
            top = self._root / folder
            sizes = {str(each.relative_to(top)): each.stat().st_size for each in top.rglob("*") if each.is_file()}
            row = {"folder": folder, "attempt": attempt, "sizes": json.dumps(sizes, sort_keys=True)}
            self._db.insert("artifacts", row | {"task": self._attempts.get(attempt).task})

    def prune(self, task: str) -> None:
        """Remove the files of all but the leaders, and attempts that are still being measured.

        Call this outside any transaction, since that could be undone.
        """
        if not self._db.value("SELECT 1 FROM artifacts WHERE task = ?", task):
            return
        with self._db.transaction():
            keep = self._tasks.get(task).spec.grader.keep
            leaders = {each.number for each in self._attempts.ranked(task, keep.top if keep else 0)}
            joined = "artifacts LEFT JOIN attempts ON number = attempt"
            sql = f"SELECT folder, attempt FROM {joined} WHERE artifacts.task = ? AND status IS NOT 'pending'"
            folders = [folder for folder, attempt in self._db.tuples(sql, task) if attempt not in leaders]
            for folder in folders:
                self._db.execute("DELETE FROM artifacts WHERE folder = ?", folder)
        self.discard(folders)

    def discard(self, folders: Iterable[str]) -> None:
        """Remove those of these folders that have no row."""
        for folder in filter(None, folders):
            if not self._db.value("SELECT 1 FROM artifacts WHERE folder = ?", folder):
                shutil.rmtree(self._root / folder, ignore_errors=True)

    def recover(self) -> None:
        """Remove what a crash left. Only the run's server may call this, while it is grading nothing."""
        if self._root.is_dir():
            for (task,) in self._db.tuples("SELECT DISTINCT task FROM artifacts"):
                self.prune(task)
            self.discard(os.listdir(self._root))
