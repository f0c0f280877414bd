import shutil

import pygit2
import pytest

from coral_mcp.run.validate import extra_runs, noise_warnings
from coral_mcp.task.spec import GraderSpec
from tests.support.runs import invoke_json, solution, write_files, write_task

LABELS = b"id,label\n1,cat\n2,dog\n"


def warnings(task, runs=1):
    flags = [f"--runs={runs}"] if runs else []
    return "\n".join(invoke_json("validate", task, "--sandbox=process", *flags)["warnings"])


def commit(folder):
    repository = pygit2.init_repository(folder)
    repository.index.add_all()
    repository.index.write()
    author = pygit2.Signature("test", "test@example.org")
    parents = [] if repository.head_is_unborn else [repository.head.target]
    repository.create_commit("HEAD", author, author, "Work", repository.index.write_tree(), parents)


def test_copies_of_hidden_files_and_links_to_them_are_named(tmp_path):
    seed = {"solution.py": solution(1), "notes.txt": LABELS.replace(b"\n", b"\r\n"), "__init__.py": ""}
    hidden = {"labels.csv": LABELS, "__init__.py": ""}
    write_task(tmp_path, seed=seed, hidden=hidden, data={"train": "data"}, dockerfile="image/Dockerfile")
    write_files(tmp_path, {"data/all.csv": LABELS, "image/Dockerfile": "FROM scratch", "image/x.csv": LABELS})
    (tmp_path / "seed" / "peek").symlink_to("../grader")
    said = warnings(tmp_path)
    assert f"The seed holds a hidden file: notes.txt is the same as {tmp_path}/grader/labels.csv." in said
    assert "'train' holds a hidden file: all.csv" in said
    assert "context holds a hidden file: x.csv" in said
    assert "The seed links to hidden files: peek." in said
    assert "__init__" not in said


def test_a_hidden_file_that_was_once_committed_is_found(tmp_path):
    write_task(tmp_path, hidden={"labels.csv": LABELS})
    commit(tmp_path / "seed")
    assert warnings(tmp_path) == ""
    commit(write_files(tmp_path / "seed", {"old.csv": LABELS}))
    (tmp_path / "seed" / "old.csv").unlink()
    commit(tmp_path / "seed")
    assert f"git history: {tmp_path}/grader/labels.csv." in warnings(tmp_path)


def test_an_earlier_version_of_a_grader_inside_the_seed_is_found(tmp_path):
    write_task(tmp_path, grader={"path": "seed/judge"})
    commit(write_files(tmp_path / "seed", {"judge/grade.py": "# The first version.\n"}))
    shutil.copy(tmp_path / "grader" / "grade.py", tmp_path / "seed" / "judge")
    assert f"git history: {tmp_path}/seed/judge." in warnings(tmp_path)


def test_a_score_that_varies_is_reported_unless_the_check_is_skipped(tmp_path):
    noisy = write_task(tmp_path / "noisy", seed={"solution.py": "import random\nrun = random.random\n"})
    assert "grader.repeats" in warnings(noisy, runs=None)
    assert warnings(noisy, runs=1) == ""
    assert warnings(write_task(tmp_path / "steady"), runs=2) == ""
    assert "no score in 1 of 3" in noise_warnings([1, None, 1])[0]


@pytest.mark.parametrize(("paid", "seconds"), [(True, 1), (False, 100)])
def test_a_paid_or_slow_seed_is_graded_again_only_on_request(paid, seconds):
    said = []
    assert [extra_runs(GraderSpec(), asked, seconds, said.append, paid=paid) for asked in (None, 3)] == [0, 2]
    assert "--runs 3" in said[0]
