"""Submitting, checking out, and reading peers."""

import shutil

import anyio
import pytest

from tests.support.live import live_run
from tests.support.runs import solution, write_files, write_task

pytestmark = pytest.mark.anyio


def edit(value):
    return [{"path": "solution.py", "content": solution(value)}]


async def files_of(member, attempt):
    listing = await member.text("read_peer_workspace", attempt=attempt)
    return {line.split()[0] for line in listing.partition("\n\n")[0].splitlines()[1:]}


async def test_lineage_follows_submissions_and_checkouts_and_a_later_edit_of_the_task_changes_no_score(tmp_path):
    async with live_run(tmp_path) as live:
        ann, bob = await live.join("ann"), await live.join("bob")
        write_files(live.task, {"grader/grade.py": "def grade(submission): return 999"})
        parents = [(await ann.score(value))["parent"] for value in (2, 3)]
        await bob.call("checkout_attempt", attempt="a1")
        assert (bob.workspace / "solution.py").read_text() == solution(2)
        result = await bob.score(4)
        assert [each.score for each in live.run.attempts()] == [2, 3, 4]
        assert (parents, result["parent"], result["agent"]) == (["a0", "a1"], "a1", "bob")
        assert [each["name"] for each in (await ann.data("read_leaderboard"))["notices"]] == ["a3"]
    log = await anyio.run_process(["git", "-C", tmp_path / "run" / "snapshots.git", "log", "--format=%an%d", "a3"])
    assert log.stdout.decode().splitlines() == ["bob (tag: a3)", "ann (tag: a1)", "seed (tag: a0)"]


async def test_the_same_files_are_a_duplicate_whoever_sends_them_but_a_failure_is_tried_again(tmp_path):
    lucky = "import random\ndef run(): return random.random() + 1"
    async with live_run(tmp_path) as live:
        ann, bob = await live.join("ann"), await live.join("bob")
        unchanged = await ann.submit()
        assert (unchanged["id"], unchanged["duplicate"], str(ann.workspace) in unchanged["hint"]) == ("a0", True, True)
        first, again = await ann.submit(lucky), await bob.submit(lucky)
        assert (again["id"], again["score"], again["duplicate"]) == ("a1", first["score"], True)
        assert [(await ann.score("1 / 0"))["id"] for _ in range(2)] == ["a2", "a3"]
        assert live.run.status().attempts == 3


async def test_files_are_laid_over_the_parent_or_the_workspace_which_stays_unchanged(tmp_path):
    async with live_run(tmp_path, seed={"solution.py": solution(1), "old.txt": "", ".gitignore": "*.log"}) as live:
        ann = await live.join("ann")
        write_files(ann.workspace, {"draft.txt": "", "noise.log": ""})
        await ann.submit(files=[*edit(2), {"path": "old.txt", "delete": True}])
        await ann.submit(files=edit(3), parent="a0")
        trees = [await files_of(ann, attempt) for attempt in ("a1", "a2")]
        assert trees == [{".gitignore", "draft.txt", "solution.py"}, {".gitignore", "old.txt", "solution.py"}]
        assert (ann.workspace / "solution.py").read_text() == solution(1)
        for path in ("../x", "/etc/x", ".git/hooks/x", "a/../../x", "solution.py/x", "a\0b", "", "x.log"):
            assert await ann.refused("submit_attempt", title="t", files=[{"path": path, "content": ""}])
        assert "either" in await ann.refused("submit_attempt", title="t", files=[{"path": "x"}])


async def test_a_checkout_keeps_unsubmitted_work_recoverable_for_its_owner(tmp_path):
    async with live_run(tmp_path) as live:
        ann, bob = await live.join("ann"), await live.join("bob")
        write_files(ann.workspace, {"ideas/draft.py": "half done"})
        assert "saved as s1" in await ann.text("checkout_attempt", attempt="a0")
        assert not (ann.workspace / "ideas").exists()
        assert "no saved work" in await bob.refused("checkout_attempt", attempt="s1")
        await ann.call("checkout_attempt", attempt="s1")
        assert (ann.workspace / "ideas" / "draft.py").read_text() == "half done"
        shutil.rmtree(bob.workspace)
        assert "Cannot open" in await bob.refused("submit_attempt", title="Gone")
        await bob.call("checkout_attempt", attempt="a0")
        assert (await bob.score(2))["score"] == 2


async def test_unsaved_work_in_a_folder_of_the_users_is_never_overwritten(tmp_path):
    mine = write_files(tmp_path / "my repo", {"solution.py": solution(7), ".gitignore": "data.txt", "data.txt": "mine"})
    async with live_run(tmp_path) as live:
        ann, bob = await live.join("ann", workspace=mine), await live.join("bob")
        assert "Submit them first" in await ann.refused("checkout_attempt", attempt="a0")
        assert (await ann.submit())["score"] == 7
        await bob.submit(files=[{"path": "data.txt", "content": "bob's"}])
        assert "overwrite data.txt" in await ann.refused("checkout_attempt", attempt="a2")
        await ann.call("checkout_attempt", attempt="a0")
    assert ((mine / "solution.py").read_text(), (mine / "data.txt").read_text()) == (solution(1), "mine")


async def test_a_grader_and_a_run_inside_the_seed_or_a_workspace_stay_out_of_snapshots(tmp_path):
    task = write_task(tmp_path)
    (task / "task.yaml").write_text("name: t\ndescription: d\ndirection: maximize\nseed: .\n")
    write_files(task, {"solution.py": solution(2)})
    async with live_run(tmp_path, task=task) as live:
        ann, bob = await live.join("ann", workspace=task), await live.join("bob")
        assert await files_of(bob, "a0") == {"seed/solution.py", "solution.py"}
        assert (await bob.text("read_peer_workspace", agent="ann")).startswith("2 files")
        assert (await ann.submit())["id"] == "a0"


async def test_peers_can_be_listed_read_and_compared_but_not_escaped_from(tmp_path):
    async with live_run(tmp_path, hidden={"answer.txt": "s3cret"}) as live:
        ann, bob = await live.join("ann"), await live.join("bob")
        write_files(ann.workspace, {"solution.py": solution(8), "src/a.bin": b"\0", ".mcp.json": ann.token})
        (ann.workspace / "out").symlink_to(live.task / "grader")
        (ann.workspace / "answer").symlink_to("../../tasks/toy/grader/answer.txt")
        assert (ann.workspace / "answer").read_text() == "s3cret"
        listing = await bob.text("read_peer_workspace", agent="ann")
        assert [line.split()[0] for line in listing.splitlines()] == ["2", "solution.py", "src/a.bin"]
        assert await bob.text("read_peer_workspace", agent="ann", path="solution.py") == solution(8)
        assert "binary" in await bob.text("read_peer_workspace", agent="ann", path="src/a.bin")
        assert "-    return 1\n+    return 8\n" in await bob.text("read_peer_workspace", agent="ann", diff=True)
        for path in ("answer", "out/answer.txt", "../../run.db", str(live.run.path / "run.db"), ".mcp.json"):
            assert "s3cret" not in await bob.refused("read_peer_workspace", agent="ann", path=path)
        assert "answer (a link" in (await ann.submit())["hint"]
        assert await bob.refused("read_peer_workspace", attempt="a1", path="answer")
        assert "Your peers: ann" in await bob.refused("read_peer_workspace")


async def test_a_snapshot_past_a_limit_is_refused_and_the_run_goes_on(tmp_path):
    async with live_run(tmp_path, limits={"snapshot_size": "1KB", "snapshot_files": 3}) as live:
        ann = await live.join("ann")
        write_files(ann.workspace, {"big": "x" * 2000})
        assert "limits.snapshot_size" in await ann.refused("submit_attempt", title="Big")
        write_files(ann.workspace, {".gitignore": "big"})
        many = [{"path": f"f{count}", "content": ""} for count in range(2)]
        assert "limits.snapshot_files" in await ann.refused("submit_attempt", title="Many", files=many)
        assert (await ann.score(2))["score"] == 2
