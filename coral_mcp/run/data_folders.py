"""Notices when a task's data folders have changed. A run does not copy them, and its scores depend on them."""

import hashlib
import os
import shlex
import stat
from pathlib import Path

from coral_mcp.errors import CoralError
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import Task

_MOST_READ = 1024**3
"""A larger folder is compared only by its files' names, sizes and times."""
_NO_DATA = {".git", "__pycache__", ".DS_Store", "coral-runs"}


def check_unchanged(store: Store, task: Task) -> None:
    """The first call records the folders as they are."""
    known = store.settings.data_digests[task.name]
    found = {}
    for name, path in task.spec.data.items():
        folder, before = Path(path), known.get(name)
        if folder.is_relative_to(task.folder):
            continue
        if not folder.is_dir():
            raise CoralError(f"The data folder '{name}', {folder}, is gone. Put it back.")
        files = _files(folder, store.folder.path)
        stamps = _digest([(each, status.st_size, status.st_mtime_ns) for each, status in files.items()])
        if before and before["stamps"] == stamps:
            found[name] = before
            continue
        content = _content(folder, files)
        found[name] = {"stamps": stamps, "content": content}
        if before and (content is None or content != before["content"]):
            regrade = f"grade every attempt on the new data: coral-mcp regrade {shlex.quote(str(store.folder.path))}"
            otherwise = "start a new run." if store.problems.count() else regrade
            raise CoralError(
                f"The data folder '{name}', {folder}, has changed since the run's attempts were graded, so new scores "
                f"would not compare with theirs. Put it back, or {otherwise}"
            )
    if found != known:
        store.settings.data_digests[task.name] = found


def accept_changes(store: Store, task: Task) -> None:
    """For when every attempt is about to be graded again."""
    store.settings.data_digests[task.name] = {}


def _files(folder: Path, run: Path) -> dict[str, os.stat_result]:
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name not in _NO_DATA and Path(parent, name) != run)
        for file in (Path(parent, name) for name in sorted(set(files) - _NO_DATA)):
            try:
                found[str(file.relative_to(folder))] = file.stat()
            except OSError:  # A broken link holds no data.
                continue
    return {path: status for path, status in found.items() if stat.S_ISREG(status.st_mode)}


def _content(folder: Path, files: dict[str, os.stat_result]) -> str | None:
    if sum(status.st_size for status in files.values()) > _MOST_READ:
        return None
    return _digest([(path, _file_digest(folder / path)) for path in files])


def _file_digest(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return "unreadable"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
