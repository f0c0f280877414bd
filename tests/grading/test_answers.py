import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coral_mcp.coevolution.meeting import answer_in
from coral_mcp.guest.kit.answers import canonical
from coral_mcp.run.create import create_run
from coral_mcp.run.grading import harness_for, open_run_backend
from coral_mcp.store.store import Store
from coral_mcp.task.streams.definitions import task_of
from coral_mcp.task.streams.load import load_stream
from coral_mcp.workspace.snapshots import FILE, LINK, FileEntry

GROUPS = [
    ("1/2", "0.50", " .5\r\n", r"\frac{1}{2}", r"$\boxed{\dfrac12}$.", "2 / 4", "5e-1", r"\(\frac{ 1 }{ 2 }\)"),
    ("-1/2", r"-\frac{1}{2}", r"\frac{-1}{2}", "\u22120.5"),
    ("1234567", "1,234,567", "1{,}234{,}567", r"1,\!234,\!567", "+1234567.0", "**1234567**"),
    ("12", "12.", "\uff11\uff12", "012"),
    ("1 2",),
    ("1,2", "1, 2"),
    ("22",),
    ("2\u00b2",),
    ("Évariste", "E\u0301VARISTE.", r"\text{évariste}"),
    (r"(3,\frac{\pi}{2})", r"\left( 3, \frac{\pi}{2} \right)"),
    ("1/3",),
    ("0.3333333333333333",),
    ("9007199254740993",),
    ("9007199254740992",),
    ("1/0",),
    ("1e999999999",),
    ("12 or 22",),
    (r"\boxed{12} \boxed{22}",),
    ("", " \n", "$$", r"\boxed{}"),
]


def test_answers_match_within_a_group_and_never_between_groups():
    forms = [set(map(canonical, group)) for group in GROUPS]
    assert [each for each in forms if len(each) > 1] == []
    assert len(set.union(*forms)) == len(GROUPS)


PIECES = [
    "9" * 490,
    "1",
    "0",
    ".",
    "e999",
    "e-999",
    "/",
    "-",
    ",",
    "$",
    r"\frac{",
    r"\boxed{",
    "}",
    "}{",
    " ",
    "\u0663",
]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_has_a_short_form_that_padding_does_not_change(answer):
    assert len(canonical(answer)) < 6000
    assert canonical(f"\t{answer}\r\n") == canonical(answer)


@contextmanager
def run_of(folder, **line):
    """Neither the stream's file nor the scratch folder is there when it grades."""
    file = folder / "stream.jsonl"
    file.write_text(json.dumps({"niche": "toy", "problem": "Solve it.", **line}))
    (problem,) = load_stream(str(file)).problems
    file.unlink()
    with tempfile.TemporaryDirectory() as scratch:
        run = create_run(task_of(problem.name, problem.kind, problem.definition, file, Path(scratch)), folder / "run")
    with Store(run) as store:
        yield store


async def grade(harness, path, content, mode=FILE):
    tree = harness.snapshots.add_tree({path: FileEntry(mode, harness.snapshots.add_blob(content), len(content))})
    async with harness.prepare() as ready:
        return await ready.grade(tree, "search")


@pytest.mark.anyio
async def test_a_written_answer_is_graded_with_no_sandbox_and_the_hidden_one_stays_hidden(tmp_path):
    with run_of(tmp_path, answer=[70001, "many"]) as store:
        task = store.tasks.first()
        harness = await harness_for(store, None, task, print)
        seed = store.snapshots.files(store.attempts.get(task.seed).tree)
        assert {path: entry.size for path, entry in seed.items()} == {"answer.txt": 0}
        right = [await grade(harness, "answer.txt", each) for each in (b"70,001\n", "Many.".encode("utf-16"))]
        wrong = [await grade(harness, "answer.txt", each) for each in (b"7", b"", b"ab\0\xff", b"70001" + b" " * 9000)]
        wrong += [await grade(harness, "other.txt", b"70001"), await grade(harness, "answer.txt", b"70001", LINK)]
        assert [each.score for each in right + wrong] == [1] * 2 + [0] * 6
        assert "70001" not in repr(wrong) + task.spec_json
        (task.grader / "accepted.json").unlink()
        assert (await grade(harness, "answer.txt", b"7")).failure == "grader_error"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("key", "source"),
    [("function", b"def twice(n):\n    return 2 * abs(n)"), ("ignored", b"print(2 * abs(int(input())))")],
    ids=["function", "program"],
)
async def test_code_scores_the_share_of_cases_passed(tmp_path, key, source):
    cases = [{"input": each, "output": 2 * each, "public": each == 21} for each in (21, 70001, -3, 0)]
    with run_of(tmp_path, cases=cases, **{key: "twice"}) as store:
        task = store.tasks.first()
        async with open_run_backend(store, "process") as backend:
            outcome = await grade(await harness_for(store, backend, task, print), "solution.py", source)
        assert outcome.score == 0.75, outcome
        assert "42" in task.spec.description
        assert "70001" not in task.spec_json + outcome.feedback


@pytest.mark.anyio
async def test_an_answer_that_a_draft_may_hold_is_not_wrong_for_its_length(tmp_path):
    with run_of(tmp_path, answer=["1/2", "猫" * 1000]) as store:
        harness = await harness_for(store, None, store.tasks.first(), print)
        for answer in ("0.5" + "0" * 1500, "0.5" + "0" * 7000, "猫" * 1000):
            content = answer.encode()
            tree = store.snapshots.add_tree(
                {"answer.txt": FileEntry(FILE, store.snapshots.add_blob(content), len(content))}
            )
            assert answer_in(store, tree) == answer
            assert (await grade(harness, "answer.txt", content)).score == 1
