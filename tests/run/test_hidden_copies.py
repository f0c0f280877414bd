"""A task whose answers agents could read is refused, and so is a run whose data has changed."""

import json
import os
import shlex

import pytest

from coral_mcp.errors import CoralError
from coral_mcp.run.create import create_run
from coral_mcp.store.store import Store
from coral_mcp.task.load import load_task
from tests.support.runs import coral, coral_json, started, write_files, write_task

LABELS = "id,label\n1,cat\n2,dog\n3,cat\n"
HELPER = "def shared():\n    return 'on purpose'\n"
PREDICTIONS = {"use": "predictions", "options": {"target": "label", "metric": "accuracy", "file": "out.csv"}}
CASES = {"use": "cases", "options": {"command": "cat"}}
PAIR = {"grader/cases/1.in": "1 2\n", "grader/cases/1.out": "3\n"}


def task_with(folder, grader, files):
    spec = {"name": "t", "description": "d", "direction": "maximize", "grader": grader, "data": {"train": "data"}}
    return write_files(folder, {"task.yaml": json.dumps(spec), "seed/a.py": "", "data/readme": ""} | files)


def test_run_refuses_a_copy_of_the_labels_and_prints_the_line_that_allows_it(tmp_path):
    files = {"grader/labels.csv": LABELS, "seed/test.csv": LABELS}
    task = task_with(tmp_path / "task", PREDICTIONS, files)
    done = coral("run", task, "--agents", "tuner", "--sandbox", "process", "--max-time", 1, cwd=tmp_path, check=False)
    assert (done.returncode, "test.csv is the same as" in done.stderr) == (1, True)
    assert not list(tmp_path.rglob("run.db"))
    task_with(task, PREDICTIONS | {"public": json.loads(done.stderr.partition("public: ")[2])}, files)
    assert create_run(load_task(str(task)), tmp_path / "run").database.is_file()


@pytest.mark.parametrize(
    ("grader", "files"),
    [
        (PREDICTIONS, {"grader/labels.csv": LABELS, "data/x.csv": "\ufeffid,label\r\n3,cat\r\n1,cat\r\n2,dog"}),
        (
            PREDICTIONS | {"final": {"options": {"labels": "last.csv"}}},
            {
                "grader/labels.csv": LABELS,
                "grader/last.csv": LABELS.replace("t", "r"),
                "seed/x": LABELS.replace("t", "r"),
            },
        ),
        (CASES, PAIR | {"seed/tests/a.in": "1 2\n", "seed/tests/a.out": "3\n"}),
        (
            {"use": "rubric", "judge": {"api": "openai", "model": "m"}},
            {"grader/rubric.md": "- It names its sources\n", "seed/notes.md": "- It names its sources\n"},
        ),
    ],
)
def test_a_copy_of_any_reusable_graders_answers_is_refused(tmp_path, grader, files):
    with pytest.raises(CoralError, match="holds a hidden file"):
        create_run(load_task(str(task_with(tmp_path, grader, files))), tmp_path / "run")


def test_public_cases_chance_matches_and_a_shared_helper_are_allowed(tmp_path):
    example = {"2.in": "a long enough public input\n", "2.out": "a long enough public output\n"}
    files = {f"{place}/{name}": each for place in ("grader/cases/public", "seed") for name, each in example.items()}
    files |= PAIR | {"seed/a.in": "0 3\n", "seed/a.out": "3\n", "grader/helper.py": HELPER, "seed/helper.py": HELPER}
    with Store(create_run(load_task(str(task_with(tmp_path, CASES, files))), tmp_path / "run")) as store:
        (warning,) = (event.text for event in store.events.after(0) if event.kind == "warning")
    assert f"file: helper.py is the same as {tmp_path}/grader/helper.py. " in warning


@pytest.mark.full
def test_a_run_whose_data_has_changed_resumes_only_once_it_is_regraded(tmp_path):
    reads = "import os\ndef run(): return int(open(os.environ['CORAL_DATA_TRAIN'] + '/n').read())"
    task = write_task(tmp_path / "task", seed={"solution.py": reads}, data={"train": "data"})
    write_files(task, {"data/n": "1"})
    with started("serve", task, "--sandbox", "process", cwd=tmp_path) as server:
        run = server.folder
    os.utime(task / "data/n", (1, 1))
    coral("resume", run, "--target", 1, cwd=tmp_path)
    write_files(task, {"data/n": "2"})
    refused = coral("resume", run, cwd=tmp_path, check=False)
    assert (refused.returncode, "'train'" in refused.stderr) == (1, True)
    coral(*shlex.split(refused.stderr.rpartition("coral-mcp ")[2]), cwd=tmp_path)
    assert coral_json("resume", run, cwd=tmp_path)["best"]["score"] == 2
