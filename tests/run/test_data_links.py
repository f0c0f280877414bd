"""Data that also appears at a path inside the workspace."""

import json
import os
import shutil

import pytest

from coral_mcp import Run, load_task
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError
from coral_mcp.run.create import create_run
from tests.support.live import live_run
from tests.support.runs import invoke, write_files, write_task

pytestmark = pytest.mark.anyio
READING = "def run():\n    return int(open('data/a.txt').read()) + int(open('more/deep/b.txt').read())\n"
DATA = {"train": {"path": "seed/data", "at": "data"}, "extra": {"path": "b.txt", "at": "./more/deep/b.txt"}}
GRADER = """
def grade(submission):
    for path in ("data/a.txt", "data/new.txt", "more/deep/b.txt"):
        assert submission.run(["sh", "-c", f"echo 0 > {path}"]).exit_code
    assert submission.baseline.call("solution:run") == 12
    return submission.call("solution:run")
"""


def task_with_data(folder, data=DATA, seed=None, **settings):
    seed = {"solution.py": READING, ".gitignore": "data/\n", "data/a.txt": "10", **(seed or {})}
    return write_files(write_task(folder / "task", grade=GRADER, seed=seed, data=data, **settings), {"b.txt": "2"})


def graded_paths(live, attempt):
    return sorted(live.store.snapshots.files(live.run.attempt(attempt).tree))


@pytest.mark.full("docker")
async def test_gradings_and_spawned_agents_read_the_data_at_its_path_and_cannot_change_it(tmp_path, backend_name):
    script = "echo 0 > data/a.txt; echo 0 > more/deep/b.txt; cat data/a.txt more/deep/b.txt > ~/read"
    brand = {"description": "Reads", "command": "sh", "arguments": ["-c", script], "finished_codes": [0]}
    options = {"agents": str(write_files(tmp_path, {"reader.yaml": json.dumps(brand)}) / "reader.yaml")}
    task = task_with_data(tmp_path, grader={"tests": "test -s data/a.txt && test -s more/deep/b.txt"})
    async with live_run(tmp_path, task=task, sandbox=backend_name, options=options) as live:
        await in_thread(live.run.wait)
        assert (live.store.folder.home("reader-1") / "read").read_text() == "102"
        assert live.run.attempt("a0").score == 12, live.shown("a0")
        assert graded_paths(live, "a0") == [".gitignore", "solution.py"]
        assert not live.store.settings.ignored_files["toy"]


async def test_an_agent_has_the_data_and_cannot_have_its_own_files_graded_in_its_place(tmp_path):
    async with live_run(tmp_path, task=task_with_data(tmp_path)) as live:
        ann = await live.join("ann")
        assert "linked at more/deep/b.txt" in await ann.text("read_task")
        assert (ann.workspace / "data/a.txt").read_text() == "10"
        (ann.workspace / "data").unlink()
        shutil.rmtree(ann.workspace / "more")
        write_files(ann.workspace, {"data/a.txt": "100", "mine/deep/b.txt": "100", ".gitignore": ""})
        (ann.workspace / "more").symlink_to("mine")
        result = await ann.call("submit_attempt", title="My own data")
        assert result.structured_content["score"] == 12
        assert "data (gradings have the task's data in its place)" in result.content[0].text
        assert graded_paths(live, "a1") == [".gitignore", "mine/deep/b.txt", "solution.py"]
        for path in ("more/deep/b.txt", "more/deep", "more/deep/b.txt/c"):
            refusal = await ann.refused("submit_attempt", title="Sent", files=[{"path": path, "content": "100"}])
            assert "in the place of the task's data" in refusal

        shutil.rmtree(ann.workspace / "data")
        (ann.workspace / "more").unlink()
        for attempt in ("a0", "a1"):
            await ann.call("checkout_attempt", attempt=attempt)
            assert [(ann.workspace / each).read_text() for each in ("data/a.txt", "more/deep/b.txt")] == ["10", "2"]
        exported = live.run.export("folder", tmp_path / "out", attempt="a1").path
        assert sorted(os.listdir(exported)) == [".gitignore", "mine", "solution.py"]


async def test_the_data_in_a_users_own_folder_is_left_as_it_is_even_if_git_does_not_ignore_it(tmp_path):
    task = task_with_data(tmp_path, seed={".gitignore": "", "data/large": "x" * 5000}, limits={"snapshot_size": 4000})
    async with live_run(tmp_path, task=task) as live:
        ann = await live.join("ann", workspace=task / "seed")
        assert (task / "seed/more/deep/b.txt").read_text() == "2"
        write_files(ann.workspace, {"solution.py": READING.replace("return", "return 1 +")})
        result = await ann.call("submit_attempt", title="More")
        assert (result.structured_content["score"], "Left out" in result.content[0].text) == (13, False)
        await ann.call("checkout_attempt", attempt="a0")
    assert not (task / "seed/data").is_symlink()
    assert sorted(os.listdir(task / "seed/data")) == ["a.txt", "large"]
    write_files(task, {"b.txt": "30"})
    assert "'extra'" in invoke("resume", tmp_path / "run", check=False).output


@pytest.mark.parametrize(
    ("data", "why"),
    [
        *(({"a": {"path": "b.txt", "at": at}}, "relative path") for at in ("/data", "../x", ".", "", "~/x", "a\\b")),
        ({"a": {"path": "b.txt", "at": ".git/x"}}, "not in .git"),
        ({"a": {"at": "x"}}, "'data.a.path' is missing"),
        ({"a": {"path": "b.txt", "to": "x"}}, "unknown key"),
        ({"a": {"path": "nowhere", "at": "x"}}, "does not exist"),
        ({"a": {"path": "seed", "at": "x"}}, "holds the seed"),
        ({"a": {"path": "grader/grade.py", "at": "x"}}, "overlaps the grader's"),
        ({"a": {"path": "seed/data", "at": "x"}, "b": {"path": "b.txt", "at": "X/y"}}, "'X/y' overlaps 'x'"),
        ({"a": {"path": "b.txt", "at": "solution.py"}}, "seed's file 'solution.py'"),
        ({"a": {"path": "b.txt", "at": "solution.py/b"}}, "seed's file 'solution.py'"),
    ],
)
def test_a_bad_place_for_data_is_refused(tmp_path, data, why):
    with pytest.raises(CoralError, match=why):
        create_run(load_task(task_with_data(tmp_path, data)), tmp_path / "run")


def test_a_placeholder_gives_way_to_the_data(tmp_path):
    task = task_with_data(tmp_path, {"a": {"path": "seed/data", "at": "raw"}}, seed={"raw/.gitkeep": ""})
    run = Run.open(create_run(load_task(task), tmp_path / "run").path)
    with run:
        assert sorted(os.listdir(run.export("folder", tmp_path / "out", attempt="a0").path)) == [
            ".gitignore",
            "solution.py",
        ]
