"""Stopped runs whose attempts are written straight into the store, for tests that need no grading."""

import os
import sqlite3
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import sqlite_utils
from click.testing import CliRunner

from coral_mcp.cli import main
from coral_mcp.run.create import create_run
from coral_mcp.store.attempts import AttemptDetails
from coral_mcp.store.database import MIGRATIONS
from coral_mcp.store.store import Store
from coral_mcp.task.load import load_task
from coral_mcp.workspace.snapshots import FILE, LINK, PROGRAM, FileEntry


def cli(*args, code=0):
    """Run a command in this process."""
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def run_of(task):
    return Store(create_run(load_task(str(task))))


def add(store, changes, score, *, parent=0, title="A try", details=None, **fields):
    """Add a graded attempt by `ann`. `changes` maps a path to its mode and content, or to None to delete it."""
    files = dict(store.snapshots.files(store.attempts.get(parent).tree))
    for path, change in changes.items():
        files.pop(path, None)
        if change:
            files[path] = FileEntry(change[0], store.snapshots.add_blob(change[1]), len(change[1]))
    about = {"task": "toy", "agent": "ann", "title": title, "parent": parent, "commit": ""}
    attempt = store.attempts.add(store.attempts.next_number(), tree=store.snapshots.add_tree(files), **about)
    graded = replace(attempt, status="improved", score=score, merit=score, **fields)
    store.attempts.save_grade(graded, details or AttemptDetails())


def contents(folder):
    """Maps each file's path to its mode and content."""
    return {
        str(path.relative_to(folder)): (LINK, os.readlink(path).encode())
        if path.is_symlink()
        else (PROGRAM if path.stat().st_mode & 0o100 else FILE, path.read_bytes())
        for path in Path(folder).rglob("*")
        if path.is_symlink() or path.is_file()
    }


@contextmanager
def older_database(folder, migrations):
    """A `run.db` with only the first so many migrations."""
    older = sqlite_utils.Migrations("coral")
    folder.mkdir(exist_ok=True)
    with closing(sqlite3.connect(folder / "run.db", isolation_level=None)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        for file in sorted(MIGRATIONS.glob("*.sql"))[:migrations]:
            connection.executescript(file.read_text(encoding="utf-8"))
            older(name=file.stem)(lambda db: None)
        db = sqlite_utils.Database(connection)
        older.apply(db)
        yield db
