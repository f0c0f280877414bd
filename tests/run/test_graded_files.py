"""What is exported and shown is what was graded."""

import hashlib
import json
import re
import shutil
import sqlite3
from contextlib import closing

import httpx2
import pytest

from coral_mcp import Run
from coral_mcp.concurrency import in_thread
from tests.support.live import live_run
from tests.support.repositories import commit_all, git
from tests.support.runs import solution, write_files, write_task
from tests.support.stored_runs import cli

pytestmark = pytest.mark.anyio
SEED = {"solution.py": solution(1), "bench.py": "honest\n", "tests/a.py": "kept\n"}


def texts(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


async def test_an_edit_of_a_protected_file_is_in_no_export_or_diff_even_after_a_regrade(tmp_path):
    task = write_task(tmp_path / "task", seed=SEED, grader={"protected": ["bench.py", "tests/"]})
    commit_all(task)
    run, graded = tmp_path / "run", SEED | {"solution.py": solution(3)}
    async with live_run(tmp_path, task=task) as live:
        ann = await live.join("ann")
        write_files(ann.workspace, {"bench.py": "rigged\n", "tests/conftest.py": "rigged\n"})
        (ann.workspace / "tests/a.py").unlink()
        await ann.score(3)
        await ann.score(2)
        headers = {"Authorization": f"Bearer {live.run.operator_token}"}
        async with httpx2.AsyncClient(headers=headers, trust_env=False) as http:
            page = (await http.get(live.url.replace("/mcp", "/dashboard/api/pages/attempt?id=a1&file=bench.py"))).text
    assert "honest" in page
    assert texts(run / "best") == graded
    cli("export", run, "--branch", "best")
    assert git(task, "log", "--format=", "--name-only", "main..best") == "seed/solution.py"
    cli("report", run, "-o", tmp_path / "report.html")
    patch = cli("export", run, "--as", "patch", "-o", "-").stdout
    shown = json.loads(cli("show", run, "--json").stdout)["diff"]
    for each in (page, patch, shown, (tmp_path / "report.html").read_text()):
        assert ("return 3" in re.sub(r"<[^>]*>", "", each), "rigged" in each) == (True, False)

    write_task(task, seed=SEED, grader={"protected": ["tests/"]})
    with Run.open(run) as stopped:
        await in_thread(stopped.regrade, "a2")
    shutil.copytree(run, earlier := tmp_path / "earlier")
    with closing(sqlite3.connect(earlier / "run.db")) as db, db:  # The first release kept no record of the patterns.
        db.execute("DELETE FROM settings WHERE key = 'earlier_protected'")
    for folder in (run, earlier):
        for attempt in ("a1", "a2"):
            cli("export", folder, attempt, "-o", tmp_path / f"{folder.name}-{attempt}")
        assert texts(tmp_path / f"{folder.name}-a1") == graded
        assert texts(tmp_path / f"{folder.name}-a2") == SEED | {"solution.py": solution(2), "bench.py": "rigged\n"}


async def test_a_branch_follows_the_repositorys_settings_for_line_ends_and_large_files(tmp_path):
    attributes = "*.txt text eol=crlf\n*.raw -text\n*.bin filter=lfs -text\n"
    seed = {"solution.py": solution(1), "a.txt": b"1\r\n2\r\n", "b.md": b"1\r\n2\r\n", "c.raw": b"1\r\n2\r\n"}
    task = write_files(write_task(tmp_path / "task", seed=seed), {".gitattributes": attributes})
    git(task, "init", "-q", "-b", "main")
    git(task, "config", "core.autocrlf", "true")
    commit_all(task)
    async with live_run(tmp_path, task=task) as live:
        ann = await live.join("ann")
        write_files(ann.workspace, dict.fromkeys(["a.txt", "b.md", "c.raw"], b"1\r\n2\r\n3\r\n") | {"w.bin": b"\0w"})
        await ann.score(2)
    cli("export", tmp_path / "run", "--branch", "best")
    changes = git(task, "diff", "--numstat", "main", "best", "--", "*.txt", "*.md", "*.raw")
    assert changes.splitlines() == [f"1\t0\tseed/{name}" for name in ("a.txt", "b.md", "c.raw")]
    digest = hashlib.sha256(b"\0w").hexdigest()
    assert f"oid sha256:{digest}\nsize 2" in git(task, "show", "best:seed/w.bin")
    assert (task / ".git/lfs/objects" / digest[:2] / digest[2:4] / digest).read_bytes() == b"\0w"
