"""The grader API, and what each kind of failure comes to."""

import hashlib
import json
import random

import anyio
import pytest

from tests.support.backends import require
from tests.support.live import live_run
from tests.support.runs import coral_json, solution, write_files, write_task

pytestmark = pytest.mark.anyio

OBEDIENT = """
from coral_mcp.grader import CandidateError, GraderError, Invalid, Score

def grade(submission):
    HIDDEN = "s3cret"
    scope = {**globals(), **locals()}
    exec(submission.read("grading.txt"), scope)
    return scope["result"]
"""
"""Lets one run try many gradings."""


async def graded(agent, grading, source="", **files):
    write_files(agent.workspace, {"grading.txt": grading, **files})
    return await agent.submit(source)


async def read_by(agent, result):
    return (await agent.call("read_attempt", attempt=result["id"])).model_dump_json()


def obedient(tmp_path, **settings):
    return live_run(tmp_path, grade=OBEDIENT, seed={"grading.txt": "result = 0"}, **settings)


@pytest.fixture(scope="module")
async def live(tmp_path_factory):
    async with obedient(tmp_path_factory.mktemp("shared")) as shared:
        yield shared


@pytest.fixture(scope="module")
async def ann(live):
    return await live.join("ann")


CALL = "result = submission.call('solution:run')"


async def test_calls_share_a_process_and_commands_and_files_work(tmp_path, backend_name):
    grading = """
        first, second = submission.call("solution:add", 2), submission.call("solution:add", amount=3)
        ran = submission.run(["sh", "-c", "cat; cat data.txt; echo no >&2; sleep 0.2; exit 3"], stdin="in,")
        slow = submission.run(["sleep", "100"], timeout=0.1)
        missing = submission.run(["no-such-program"])
        seen = [ran.exit_code, ran.stdout, ran.stderr, ran.seconds >= 0.2, slow.timed_out, missing.exit_code]
        result = Score(second, metrics={"seen": seen, "read": submission.read("data.txt"), **submission.options})
    """
    source = """
        amounts = []
        def add(amount):
            amounts.append(amount)
            open("data.txt", "w").write("new")
            return sum(amounts)
    """
    async with obedient(tmp_path, sandbox=backend_name, grader={"options": {"size": 7}}) as live:
        result = await graded(await live.join("ann"), grading, source, **{"data.txt": "old"})
    assert result["score"] == 5
    assert result["metrics"] == {"seen": [3, "in,new", "no\n", True, True, 127], "read": "old", "size": 7}


async def test_a_score_that_is_not_a_finite_number_is_never_ranked(ann):
    ids = set()
    for value in ("float('nan')", "float('inf')", "True", "'9'", "None", "[5]", "10**400"):
        result = await graded(ann, CALL, solution(value))
        assert (result["status"], result["score"], result["record"]) == ("invalid", None, False), value
        ids.add(result["id"])
    assert ids.isdisjoint(row["id"] for row in (await ann.data("read_leaderboard"))["attempts"])


async def test_metrics_come_back_as_given_and_private_ones_reach_no_agent(live, ann):
    grading = "result = Score(2, metrics={'a': 1, 'b': 0.5, 'c': 'x', 'd': float('nan')}, private={'key': HIDDEN})"
    result = await graded(ann, grading)
    assert result["metrics"] == {"a": 1, "b": 0.5, "c": "x", "d": None}
    calls = {"read_attempt": {"attempt": result["id"]}, "read_leaderboard": {}, "search_knowledge": {"query": "s3cret"}}
    for tool, arguments in calls.items():
        assert "s3cret" not in (await ann.call(tool, **arguments)).model_dump_json()
    assert live.shown(result["id"])["private"] == {"key": "s3cret"}


async def test_a_picture_is_kept_for_the_operator_and_a_bad_one_never_costs_the_score(live, ann):
    def picture(result):
        return live.run.views.picture(live.run.attempt(result["id"]))

    result = await graded(ann, "result = Score(2, picture=f'<svg>{HIDDEN}</svg>')")
    assert picture(result) == "<svg>s3cret</svg>"
    assert "s3cret" not in str(result) + await read_by(ann, result)
    for bad, why in [("'x' * 200_001", "200,000 characters"), ("b'<svg/>'", "not text")]:
        result = await graded(ann, f"result = Score(3, picture={bad})")
        assert (result["score"], picture(result), why in live.shown(result["id"])["log"]) == (3, "", True)


async def test_long_feedback_is_cut_with_a_mark_and_the_score_kept(ann):
    result = await graded(ann, "result = Score(2, feedback='start' + 'x' * 70_000 + 'end')")
    assert result["score"] == 2
    assert result["feedback"].startswith("start")
    assert result["feedback"].endswith("end")
    assert "characters cut" in result["feedback"]
    assert len(json.dumps(result)) < 10_000


@pytest.mark.parametrize(("kind", "status"), [("KeyError", "invalid"), ("GraderError", "grader_error")])
async def test_a_graders_traceback_goes_to_the_operator_only(live, ann, kind, status):
    result = await graded(ann, f"print(HIDDEN); raise {kind}(HIDDEN)")
    assert result["status"] == status
    assert "s3cret" not in await read_by(ann, result)
    assert f"{kind}: " in live.shown(result["id"])["log"]


async def test_a_refusal_and_a_missing_file_tell_the_agent_what_to_fix(ann):
    refused = await graded(ann, "raise Invalid('Circle 3 overlaps.')")
    missing = await graded(ann, "submission.read('answer.csv')")
    assert (refused["status"], refused["feedback"]) == ("invalid", "Circle 3 overlaps.")
    assert (missing["status"], "answer.csv" in missing["feedback"]) == ("invalid", True)


async def test_a_crash_comes_with_its_traceback_and_output(ann):
    result = await graded(ann, CALL, "def run():\n    print('so far')\n    return {}['key']\n")
    assert result["status"] == "crashed"
    assert 'File "solution.py", line 3' in result["feedback"]
    assert (await ann.data("read_attempt", attempt=result["id"]))["output"] == "so far\n"
    for source, words in [
        ("import os\nos._exit(3)", "exited with code 3"),
        ("import sys\nsys.exit(0)", "SystemExit"),
        ("def walk(): pass", "no attribute 'run'"),
        (solution("iter([1])"), "list_iterator cannot be passed"),
    ]:
        result = await graded(ann, CALL, source)
        assert (result["status"], words in result["feedback"]) == ("crashed", True), result


LEAKY = """
def run(answer):
    print(answer)
    raise type(answer, (LookupError,), {})(answer)
"""


async def test_hidden_inputs_cannot_be_printed_or_raised(live, ann):
    result = await graded(ann, "submission.call('solution:run', HIDDEN)", LEAKY)
    assert (result["status"], "withheld" in result["feedback"]) == ("crashed", True)
    assert "s3cret" not in await read_by(ann, result)
    assert "s3cret" in live.shown(result["id"])["log"]
    grading = "submission.run(['python', 'solution.py', HIDDEN]); result = 1"
    assert "s3cret" not in await read_by(ann, await graded(ann, grading, "import sys; print(sys.argv)"))


async def test_an_error_before_any_input_is_shown_whole(ann):
    result = await graded(ann, "submission.call('solution:run', HIDDEN)", "import nothing_here")
    assert "No module named 'nothing_here'" in result["feedback"]


async def test_files_arrive_whole_with_their_modes_and_links_and_one_date(live):
    source = """
        import hashlib, os
        def run():
            dates = {os.lstat(path).st_mtime for path in ("deep/er/large", "empty", "script", "link")}
            large = hashlib.sha256(open("link", "rb").read()).hexdigest()
            return [large, os.readlink("link"), [os.access(path, os.X_OK) for path in ("empty", "script")], len(dates)]
    """
    bob, large = await live.join("bob"), random.Random(0).randbytes(5_000_000)
    write_files(bob.workspace, {"deep/er/large": large, "empty": "", "script": "true"})
    (bob.workspace / "script").chmod(0o755)
    (bob.workspace / "link").symlink_to("deep/er/large")
    result = await graded(bob, "result = Score(1, metrics={'seen': submission.call('solution:run')})", source)
    assert result["metrics"]["seen"] == [hashlib.sha256(large).hexdigest(), "deep/er/large", [False, True], 1]


async def test_files_named_like_standard_modules_break_neither_side(tmp_path):
    grade = """
        import colorsys
        from coral_mcp.grader import Score
        def grade(submission):
            return Score(submission.call("tokenize:run") + colorsys.run())
    """
    shadows = dict.fromkeys(("types.py", "enum.py", "typing.py", "json.py", "numbers.py"), "")
    seed, hidden = {"tokenize.py": solution(40), **shadows}, {"colorsys.py": solution(2), "inspect.py": "", **shadows}
    task = write_task(tmp_path / "task", grade=grade, seed=seed, hidden=hidden)
    assert coral_json("validate", task, "--sandbox=process", "--runs=1", cwd=tmp_path)["score"] == 42


async def test_show_output_shows_it(tmp_path):
    async with obedient(tmp_path, grader={"show_output": True}) as live:
        ann = await live.join("ann")
        assert "s3cret" in (await graded(ann, "submission.call('solution:run', HIDDEN)", LEAKY))["feedback"]
        assert (await ann.data("read_attempt", attempt="a1"))["output"] == "s3cret\n"


async def test_a_grader_can_catch_a_failure_and_go_on(ann):
    grading = """
        try:
            submission.call("solution:run", 0)
        except CandidateError:
            result = submission.call("solution:run", 4)
    """
    assert (await graded(ann, grading, "def run(x): return 1 / x"))["score"] == 0.25


async def test_the_time_limit_is_the_total_over_calls_and_the_grader_has_its_own(tmp_path):
    async with obedient(tmp_path, grader={"timeout": 2, "own_timeout": 2}) as live:
        ann = await live.join("ann")
        many = await graded(
            ann, "while True: submission.call('solution:run')", "import time\nrun = lambda: time.sleep(0.5)"
        )
        stuck = await graded(ann, "import time; time.sleep(100)")
        assert (many["status"], "2s (grader.timeout)" in many["feedback"]) == ("timeout", True)
        assert (stuck["status"], "grader.own_timeout" in live.shown("a2")["log"]) == ("invalid", True)


async def test_each_limit_is_named_and_the_run_goes_on(tmp_path, backend_name):
    limits = {"output": "1MB", "result": "1MB", "memory": "300MB", "disk": "20MB"}
    async with live_run(tmp_path, sandbox=backend_name, limits=limits) as live:
        ann = await live.join("ann")
        for limit, body in {
            "output": "while True: print('x' * 1000)",
            "result": "return 'x' * 5_000_000",
            "memory": "return len([b'x' * 10**7 + bytes([n]) for n in range(200)])",
            "disk": "with open('big', 'wb') as f: [f.write(bytes(10**6)) for _ in range(100)]",
        }.items():
            result = await ann.submit(f"def run():\n    {body}\n")
            assert (result["status"], f"limits.{limit}" in result["feedback"]) == ("crashed", True), result
        assert (await ann.score(2))["status"] == "improved"
        write_files(ann.workspace, {"big": bytes(21_000_000)})
        assert "files do not fit. The limit is 20 MB" in (await ann.submit())["feedback"]


async def test_an_answer_that_swells_the_verdict_past_its_limit_is_no_free_attempt(tmp_path):
    async with obedient(tmp_path, limits={"result": "20MB"}) as live:
        grading = "raise Invalid('Not a number: ' + submission.call('solution:run').decode())"
        result = await graded(await live.join("ann"), grading, solution("bytes(12_000_000)"))
        assert (result["status"], live.run.views.status()["attempts"]) == ("invalid", 1)


@pytest.mark.parametrize(("backend", "in_memory"), [("docker", True), ("process", False)])
@pytest.mark.full("docker")
async def test_files_too_large_for_memory_are_no_free_attempt(tmp_path, backend, in_memory):
    await anyio.to_thread.run_sync(require, backend)
    async with live_run(tmp_path, sandbox=backend, limits={"memory": "100MB"}) as live:
        ann = await live.join("ann")
        write_files(ann.workspace, {"big": bytes(110_000_000)})
        result = await ann.submit(wait_seconds=110)
        expected = ("crashed", True) if in_memory else ("tied", False)  # On a disk they fit, and arrive in pieces.
        assert (result["status"], "limits.memory" in result["feedback"]) == expected, result
        assert live.run.views.status()["attempts"] == 1
