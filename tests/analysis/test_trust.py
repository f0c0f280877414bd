"""When a best score counts as collapsed, and when the scores of two runs can be compared."""

import json

import pytest

from coral_mcp import Run, RunConfig
from coral_mcp.store.scores import FinalGrade
from tests.support.browser import visible_text
from tests.support.runs import GRADER, solution, write_task
from tests.support.stored_runs import add, cli, run_of


@pytest.mark.parametrize(
    ("direction", "seed", "best", "collapsed"),
    [
        # Each pair is the search score and the held-out score.
        ("maximize", (0.5, 0.5), (0.9, 0.88), False),
        ("maximize", (0.5, 0.5), (0.9, 0.55), True),
        ("maximize", (-1e9, -1e9), (0.99, 0.3), True),
        ("maximize", (None, None), (0.99, 0.3), True),
        ("maximize", (0.5, 0.5), (0.9, None), True),
        ("minimize", (10, 100), (2, 20), False),
        ("minimize", (10, 10), (2, 9), True),
        ("minimize", (10, 10), (2, 1), False),
    ],
)
def test_a_collapse_is_a_loss_that_the_seed_does_not_share(tmp_path, monkeypatch, direction, seed, best, collapsed):
    monkeypatch.chdir(tmp_path)
    with run_of(write_task(tmp_path / "task", direction=direction)) as store:
        add(store, {}, best[0])
        store.db.execute("UPDATE attempts SET score = ? WHERE number = 0", seed[0])
        for number, (_, held_out) in enumerate((seed, best)):
            store.scores.save_final(FinalGrade(number, "crashed" if held_out is None else "scored", held_out))
    assert (json.loads(cli("status", "--brief", "--json").stdout)["trust"]["level"] == "bad") == collapsed


def test_a_report_says_beside_the_figures_why_runs_cannot_be_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tasks = {
        "base": {},
        "same": {"grader": {"workers": 2}},
        "files": {"grade": GRADER + "# Stricter.\n"},
        "options": {"grader": {"options": {"size": "hidden-value"}}},
        "seed": {"seed": {"solution.py": solution(2)}},
        "other": {"name": "other", "direction": "minimize"},
        "heir": {},
    }
    for name, settings in tasks.items():
        config = RunConfig(knowledge_from=tmp_path / "base" / "run" if name == "heir" else None)
        with Run.create(write_task(tmp_path / name / "task", **settings), config, tmp_path / name / "run"):
            pass
    cli("report", *(f"{name}/run" for name in tasks))
    written = (tmp_path / "report.html").read_text()
    differs = "Differs from run (1) in - - grader files grader options seed task, direction -"
    assert f"{differs} Started with the knowledge of - - - - - - run Agents" in visible_text(written)
    assert ("hidden-value" in written, str(tmp_path) in written) == (False, False)
    cli("report", "heir/run")
    assert "It started with the notes and skills of the run run" in visible_text((tmp_path / "report.html").read_text())
