"""A regrade that is interrupted, overtaken by another, or brings a grader that differs in more than its code."""

from dataclasses import replace

import anyio
import pytest

from coral_mcp import Run, RunConfig
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError
from coral_mcp.run import corrections, grading
from coral_mcp.run.create import create_run
from coral_mcp.run.validate import checked_source
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.scores import ScoreSample
from coral_mcp.store.store import Store
from coral_mcp.task.datasets import Datasets
from coral_mcp.task.load import load_task
from tests.support.live import live_run
from tests.support.runs import write_files, write_task

pytestmark = pytest.mark.anyio


def quiet(*_):
    pass


def new_store(folder, **settings):
    return Store(create_run(load_task(str(write_task(folder / "task", **settings))), folder / "run"))


def begin(store, task, *references):
    source = load_task(str(task))
    store.tasks.stage_grader(store.tasks.first(), task / "grader")
    corrections.begin_regrade(store, source, references, None, "")


@pytest.mark.parametrize("seed_failed", [False, True])
async def test_a_regrade_that_resume_finishes_keeps_the_seed_first_in_the_order_of_records(tmp_path, seed_failed):
    async with live_run(tmp_path) as live:
        await (await live.join("ann")).score(0.5)
    with Store(RunFolder(tmp_path / "run")) as store:
        begin(store, live.task, *["a0"] * seed_failed)
        if seed_failed:
            failed = replace(store.attempts.get(0), status="grader_error", regrade_turn=None)
            store.attempts.save_grade(failed, store.attempts.details(0))
            store.attempts.set_standing(1, "improved", True, 0.5)
        await in_thread(lambda: Run(store).serve(RunConfig(sandbox="process", max_attempts=1)).wait())
        assert [(each.status, each.record) for each in store.attempts.each()] == [
            ("improved", True),
            ("regressed", False),
        ]


async def test_a_command_that_is_grading_takes_up_a_grader_that_another_brings(tmp_path, monkeypatch):
    harness_for = grading.current_harness

    async def overtaken(store, *more):
        harness = await harness_for(store, *more)
        if harness.task.edition == 1:
            write_files(tmp_path / "task", {"grader/grade.py": "def grade(submission):\n    return 7\n"})
            with Store(store.folder) as other:
                begin(other, tmp_path / "task")
        return harness

    monkeypatch.setattr(grading, "current_harness", overtaken)
    with new_store(tmp_path, grader={"workers": 1}) as store, anyio.fail_after(60):
        await grading.grade_outstanding(store, "process", quiet)
        assert store.attempts.get(0).score == 7


def test_a_regrade_that_was_overtaken_leaves_the_grader_in_use_alone(tmp_path):
    with new_store(tmp_path) as store:
        before = store.tasks.first()
        begin(store, tmp_path / "task")
        late = write_files(tmp_path / "late", {"grade.py": "late"})
        with pytest.raises(CoralError, match="Another regrade"):
            store.tasks.stage_grader(before, late)
        assert "def grade" in (store.tasks.first().grader / "grade.py").read_text()


@pytest.mark.parametrize(("grader", "pending"), [({"final": True}, [0]), ({}, [])])
def test_an_unfinished_held_out_grading_starts_afresh_or_goes_with_its_grader(tmp_path, grader, pending):
    with new_store(tmp_path, grader={"final": True, "repeats": 2}) as store:
        store.attempts.set_standing(0, "improved", True, 1)
        other = store.attempts.add(1, task="toy", agent="ann", title="t", parent=0, tree="t", commit="c")
        store.scores.queue_finals([0])
        for phase in ("search", "final"):
            store.scores.add_sample(0, phase, ScoreSample(1, {}))
        begin(store, write_task(tmp_path / "task", grader=grader), other.id)
        assert store.scores.finals_pending() == pending
        assert [len(store.scores.samples(0, phase)) for phase in ("search", "final")] == [1, 0]


async def test_a_new_judge_that_the_cost_budget_cannot_hold_is_refused_before_any_change(tmp_path, monkeypatch):
    monkeypatch.setenv("CORAL_JUDGE_API_KEY", "dummy")
    monkeypatch.setenv("CORAL_JUDGE_BASE_URL", "https://judge.invalid/v1")
    with new_store(tmp_path) as store:
        store.settings.budget = replace(store.settings.budget, max_cost=5)
        write_task(tmp_path / "task", grader={"judge": {"api": "openai", "model": "unheard-of"}})
        with pytest.raises(CoralError, match="price is unknown"):
            await checked_source(store, None, "process", quiet)


async def test_a_regraded_run_can_be_moved_with_the_data_made_from_its_datasets(tmp_path, monkeypatch):
    def split(files, grader, data):
        write_files(data, {"train/rows.txt": "1"})

    rows = write_files(tmp_path / "given", {"rows.txt": "1"}) / "rows.txt"
    monkeypatch.setattr("coral_mcp.run.create.fetch_datasets", lambda grader: Datasets({"rows.txt": rows}, (), split))
    with new_store(tmp_path) as store:
        corrections.begin_regrade(store, await checked_source(store, None, "process", quiet), [], None, "")
    with Store(RunFolder((tmp_path / "run").rename(tmp_path / "moved"))) as store:
        assert store.tasks.first().spec.data["train"].path.startswith(str(tmp_path / "moved"))
