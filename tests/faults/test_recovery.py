"""What a kill, a power cut or a full disk leaves behind must not harm the next try."""

import errno
import resource
import sqlite3
from contextlib import closing

import pytest

from coral_mcp.agents.transcript import Transcript, TranscriptEntry
from coral_mcp.analysis.transcripts import TranscriptReader
from coral_mcp.errors import EngineUnavailable, Refused
from coral_mcp.grading import queue, two_sandboxes
from coral_mcp.grading.outcome import Outcome
from coral_mcp.store import disk
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store
from coral_mcp.workspace import snapshots
from coral_mcp.workspace.write import write_files
from tests.support.live import live_run
from tests.support.runs import invoke

pytestmark = pytest.mark.anyio


def test_the_lock_of_a_tag_that_was_being_written_does_not_block_it_for_ever(tmp_path):
    git = snapshots.Snapshots(tmp_path / "git")
    tree = git.add_tree({})
    (tmp_path / "git/refs/tags/a1.lock").touch()
    commit = git.commit("a1", tree, None, "ada", "A try")
    assert (tmp_path / "git/refs/tags/a1").read_text().strip() == commit


def test_an_object_that_a_power_cut_left_empty_is_written_again(tmp_path):
    git, oid = snapshots.Snapshots(tmp_path / "git"), snapshots.blob_id(b"work")
    git.add_tree({})
    (file := tmp_path / "git/objects" / oid[:2] / oid[2:]).parent.mkdir()
    file.touch()
    assert git.read(git.add_blob(b"work")) == b"work"


def test_a_file_that_does_not_fit_leaves_no_draft_in_the_workspace(tmp_path):
    git, data = snapshots.Snapshots(tmp_path / "git"), bytes(1 << 24)
    files = {"large": snapshots.FileEntry(snapshots.FILE, git.add_blob(data), len(data))}
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(data) - 1, usual[1]))
    try:
        with pytest.raises(Refused, match="Cannot write 'large'"):
            write_files(git, tmp_path / "workspace", files)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not list((tmp_path / "workspace").iterdir())


def test_half_a_line_of_a_transcript_does_not_swallow_the_next(tmp_path):
    folder = RunFolder(tmp_path)
    folder.transcript("ada").parent.mkdir()
    folder.transcript("ada").write_text('{"time": 1, "ki')
    Transcript(folder.transcript("ada"), "token").add([TranscriptEntry("text", "Back again")])
    assert [line.text for line in TranscriptReader(folder, "ada").read()] == ["Back again"]


@pytest.mark.parametrize("command", ["status", "leaderboard"])
def test_a_run_that_was_killed_as_it_was_made_says_so(tmp_path, command):
    with Store(RunFolder(tmp_path)):
        pass
    assert "was interrupted" in invoke(command, tmp_path, check=False).output


async def test_only_a_failing_disk_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "RETRY_SECONDS", 0)
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.execute("PRAGMA max_page_count = 1")
        with pytest.raises(sqlite3.OperationalError, match="full") as full:
            db.execute("CREATE TABLE t (x)")
        with pytest.raises(sqlite3.OperationalError) as mistake:
            db.execute("SELEC")
    coming = [full.value, ExceptionGroup("", [OSError(errno.ENOSPC, "")]), mistake.value]

    async def work():
        raise coming.pop(0)

    with pytest.raises(sqlite3.OperationalError, match="syntax error"):
        await disk.retry_outages(work)


async def test_an_attempt_is_graded_however_often_the_engine_fails_during_it(tmp_path, monkeypatch):
    grade, outages = two_sandboxes.SandboxPair.grade, [EngineUnavailable("It has gone.")] * 5

    async def interrupted(*arguments):
        if outages:
            raise outages.pop()
        return await grade(*arguments)

    monkeypatch.setattr(queue, "_INTERRUPTED_DELAY", 0)
    async with live_run(tmp_path) as live:
        monkeypatch.setattr(two_sandboxes.SandboxPair, "grade", interrupted)
        assert (await (await live.join("ada")).score(7))["score"] == 7
    assert not outages


async def test_a_grading_that_fails_on_a_full_disk_is_repeated_once_there_is_room(tmp_path, monkeypatch):
    grade, full, tries = two_sandboxes.SandboxPair.grade, [True] * 5, []

    async def cramped(*arguments):
        tries.append("full" if full else "room")
        return Outcome(failure="crashed", feedback="No space left") if full else await grade(*arguments)

    monkeypatch.setattr(queue, "_STORE_RETRY_SECONDS", 0)
    async with live_run(tmp_path) as live:
        monkeypatch.setattr(disk, "is_full", lambda folder: full and full.pop())
        monkeypatch.setattr(two_sandboxes.SandboxPair, "grade", cramped)
        assert (await (await live.join("ada")).score(7))["score"] == 7
    assert tries == ["full", "room"]
