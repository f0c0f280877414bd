"""A check that cannot fail would prove nothing, so each is shown a damaged copy of a sound run."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import replace

import anyio
import psutil
import pytest

from benchmarks.faults import checks, processes
from benchmarks.faults.clients import SharedState, Worker
from benchmarks.faults.ledger import Ledger
from benchmarks.faults.server import TASK
from coral_mcp.run import members
from tests.support.live import live_run

pytestmark = pytest.mark.anyio

DAMAGE = [
    ("database", "UPDATE note_entries SET note = 99"),
    (
        "database",
        "PRAGMA writable_schema = 1;"
        "UPDATE sqlite_master SET sql = replace(sql, '(tree)', '(title)') WHERE name = 'attempts_by_tree'",
    ),
    ("attempts", "DELETE FROM attempts WHERE number = 2"),
    ("attempts", "UPDATE attempts SET title = 'Level 1' WHERE number = 2"),
    ("attempts", "UPDATE attempts SET tree = (SELECT tree FROM attempts WHERE number = 0) WHERE number = 1"),
    ("notes", "DELETE FROM note_entries"),
    ("notes", "INSERT INTO note_entries SELECT id + 99, note, agent, title, body, created FROM note_entries"),
    ("notes", "UPDATE note_entries SET body = substr(body, 2)"),
    ("skills", "DELETE FROM skills"),
    ("skills", "UPDATE skills SET version = 2"),
    ("skills", "UPDATE skills SET tree = (SELECT tree FROM attempts WHERE number = 0)"),
    ("grades", "UPDATE attempts SET status = 'pending' WHERE number = 0"),
    ("grades", "UPDATE attempts SET score = score + 1 WHERE number = 0"),
    ("grades", "UPDATE attempts SET status = 'crashed', score = NULL WHERE number = 0"),
    ("heartbeats", "DELETE FROM notices WHERE name = 'reflect' AND attempt = 1"),
    ("heartbeats", "INSERT INTO notices SELECT id + 99, agent, kind, name, text, attempt, 0, NULL, NULL FROM notices"),
    ("heartbeats", "UPDATE notices SET delivered = NULL"),
    ("budget", "UPDATE attempts SET counted = 0 WHERE number = 1"),
    ("budget", "DELETE FROM attempts WHERE number = 1"),
    ("budget", "UPDATE settings SET value = json_set(value, '$.max_attempts', 1) WHERE key = 'budget'"),
    ("budget", "INSERT INTO periods (started) SELECT started FROM periods"),
    ("snapshots", 'UPDATE attempts SET "commit" = tree WHERE number = 1'),
    ("snapshots", "UPDATE attempts SET parent = NULL WHERE number = 1"),
]


async def sound_run(folder):
    ledger = Ledger()
    async with live_run(folder, task=TASK) as live:
        agent = members.admit(live.store, "ada")
        worker = Worker(SharedState(live.url, ledger), "ada", agent.token, live.store.agents.workspace(agent).path, "1")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(worker.work)
            await live.store.changes.until(lambda: ledger.skills, "attempts")
            tasks.cancel_scope.cancel()
    return ledger


async def test_each_check_passes_a_sound_run_and_fails_a_damaged_one(tmp_path):
    ledger, sound, copy = await sound_run(tmp_path), tmp_path / "run", tmp_path / "copy"
    assert checks.problems(sound, ledger, 2) == {}
    assert {name for name, _ in DAMAGE} == {each.__name__ for each in checks.CHECKS}
    for name, sql in DAMAGE:
        shutil.rmtree(copy, ignore_errors=True)
        with closing(sqlite3.connect(shutil.copytree(sound, copy) / "run.db")) as db:
            db.executescript(sql)
        assert name in checks.problems(copy, ledger, 2), sql
    assert "grades" in checks.problems(sound, replace(ledger, grades=[(1, -1.0)]), 2)

    git = sound / "snapshots.git"
    for file in (
        git / "refs/tags/a1",
        git / "refs/tags/skill-1",
        *map(in_objects(git), ("a1", "a1:", "a1:solution.py")),
    ):
        whole = file.read_bytes()
        file.unlink()
        file.write_bytes(b"")
        assert "snapshots" in checks.problems(sound, ledger, 2), file
        file.write_bytes(whole)


def in_objects(git):
    def file_of(name):
        oid = subprocess.check_output(["git", "-C", git, "rev-parse", name], text=True).strip()
        return git / "objects" / oid[:2] / oid[2:]

    return file_of


def test_a_process_that_is_left_is_named_and_a_dead_one_is_no_hit(monkeypatch):
    monkeypatch.setattr(processes, "_reap_orphans", lambda: None)  # This process has other tests' children.
    with subprocess.Popen(["sleep", "60"]) as child:
        (found,) = processes.descendants(lambda each: each.pid == child.pid)
        with pytest.raises(processes.CheckFailed, match=r"Left running: \d+ sleep 60"):
            processes.check_gone([found], timeout=0)
        assert processes.kill(found)
        processes.check_gone([found])
        assert not processes.kill(found)
    assert psutil.Process().parent() not in processes.descendants()
