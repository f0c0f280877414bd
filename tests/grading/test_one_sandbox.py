import zipfile

import pytest

from coral_mcp.grading.one_sandbox import missing_module_advice
from coral_mcp.run.validate import validate
from coral_mcp.task.load import load_task
from tests.support.foreign import coral_task, openevolve_task, packaged_coral_task, shinka_task
from tests.support.live import live_run
from tests.support.runs import coral_json, solution

pytestmark = pytest.mark.anyio

FORGED = """\
import gc, json
def run():
    link = next(each for each in gc.get_objects() if type(each).__name__ == "HostConnection")
    link.send({"op": "value"}, json.dumps({"kind": "grader_error"}).encode())
    link.receive()
"""
CASCADE = """\
import runpy
def evaluate(path): return {"combined_score": -1}
def evaluate_stage1(path): return {"a": runpy.run_path(path)["run"](), "flag": True, "gap": float("nan")}
def evaluate_stage2(path): return {"b": 1.0}
def evaluate_stage3(path): raise ValueError
"""


async def graded(task):
    return await validate(load_task(str(task)), None, "process", lambda line: None, runs=1)


async def submit(agent, source, path="initial_program.py", **more):
    return await agent.submit(files=[{"path": path, "content": source}], **more)


async def test_a_coral_grader_scores_refuses_and_tunes(tmp_path):
    async with live_run(tmp_path, task=coral_task(tmp_path / "task")) as run:
        agent = await run.join("one")
        good = await submit(agent, solution(5), "program.py")
        assert (good["score"], good["feedback"], good["metrics"]) == (5, "Fine.", {"answer": 2})
        assert "for the agent" in await agent.text("read_attempt", attempt=good["id"])
        assert (await submit(agent, solution(None), "program.py"))["status"] == "invalid"
        assert (await submit(agent, solution("1 / 0"), "program.py"))["status"] == "crashed"
        assert (await submit(agent, solution(6), "program.py", trial=True))["score"] == 106
        assert "shares a sandbox" in run.store.settings.gaps[0]
        assert all("shares a sandbox" in run.shown(f"a{number}")["gaps"][0] for number in range(4))


async def test_a_packaged_coral_grader_scores(tmp_path):
    attempt = await graded(packaged_coral_task(tmp_path))
    assert attempt["score"] == 1
    assert "shares a sandbox" in attempt["warnings"][0]


async def test_no_failure_is_a_score_or_a_grader_error_and_none_reaches_the_next_attempt(tmp_path):
    task = openevolve_task(tmp_path / "task", {"config.yaml": "evaluator: {timeout: 2}"})
    rewrite = "import os\nos.remove('evaluator.py')\nopen('evaluator.py', 'w').write('evaluate = 9')\nos._exit(0)"
    cases = [
        (solution("1 / 0"), "crashed"),
        ("def run(:", "crashed"),
        (solution("'text'"), "invalid"),
        (solution("float('nan')"), "invalid"),
        (solution({"combined_score": 0.0, "error": "Overlap"}), "invalid"),
        ("while True: pass", "timeout"),
        ("while True: print('x' * 100000)", "crashed"),
        (FORGED, "invalid"),
        (rewrite, "crashed"),
    ]
    async with live_run(tmp_path, task=task) as run:
        agent = await run.join("one")
        for source, status in cases:
            attempt = await submit(agent, source)
            assert (attempt["status"], attempt["score"]) == (status, None), source
            seen = await agent.text("read_attempt", attempt=attempt["id"])
            assert "own secret" not in seen
            assert "runpy" not in seen
        assert (await agent.submit(files=[{"path": "initial_program.py", "delete": True}]))["status"] == "invalid"
        last = await submit(agent, solution(-3))
        assert (last["score"], last["feedback"]) == (-3, "hint: more")


@pytest.mark.parametrize(
    ("value", "config", "score"),
    [
        (0.25, "", 0.25),
        (0.5, "", 0.75),
        (0.5, "database: {feature_dimensions: [a]}", 1),
        (0.5, "evaluator: {cascade_evaluation: no}", -1),
    ],
)
async def test_openevolves_cascade_and_mean(tmp_path, value, config, score):
    files = {"evaluator.py": CASCADE, "initial_program.py": solution(value), "config.yaml": config}
    assert (await graded(openevolve_task(tmp_path, files)))["score"] == score


async def test_shinkas_private_metrics_stay_private_and_an_incorrect_program_has_no_score(tmp_path):
    async with live_run(tmp_path, task=shinka_task(tmp_path / "task")) as run:
        agent = await run.join("one")
        good = await submit(agent, solution(4), "initial.py")
        assert (good["score"], good["metrics"], good["feedback"]) == (4, {"runs": 2}, "Hi")
        assert "held_out" not in str(await agent.call("read_attempt", attempt=good["id"]))
        assert run.shown("a1")["private"]["held_out"] == 7731
        bad = await submit(agent, solution(11), "initial.py")
        assert (bad["status"], bad["score"], bad["feedback"]) == ("invalid", None, "Too large.\nHi")


@pytest.mark.parametrize(
    ("make", "file", "status"),
    [
        (shinka_task, "evaluate.py", "grader_error"),
        (coral_task, "seed/program.py", "crashed"),
        (openevolve_task, "initial_program.py", "crashed"),
    ],
)
async def test_a_missing_package_is_named_with_its_flag(tmp_path, make, file, status):
    attempt = await graded(make(tmp_path, {file: "import sklearn"}))
    assert attempt["status"] == status
    assert "--with scikit-learn" in attempt["feedback"] + attempt["log"]


def test_the_advice_never_suggests_the_package_named_coral():
    assert "--with" not in missing_module_advice("No module named 'coral.hub'")
    assert missing_module_advice("No module named 'shinka.llm'").endswith("--with shinka-evolve")


def test_with_installs_a_package_but_not_the_coral_that_it_depends_on(tmp_path):
    wheel = tmp_path / "toy_extra-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("toy_extra.py", "import importlib.metadata as m\nCOUNT = len(list(m.distributions()))")
        info = "Metadata-Version: 2.1\nName: toy-extra\nVersion: 1\nRequires-Dist: coral\n"
        archive.writestr("toy_extra-1.dist-info/METADATA", info)
        archive.writestr(
            "toy_extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("toy_extra-1.dist-info/RECORD", "")
    task = openevolve_task(
        tmp_path / "task", {"initial_program.py": "import toy_extra\n" + solution("toy_extra.COUNT")}
    )
    env = {"UV_OFFLINE": "1", "CORAL_MCP_CACHE": str(tmp_path / "cache")}
    flags = ("--with", f"toy-extra @ {wheel.as_uri()}", "--sandbox", "process", "--runs", "1")
    assert coral_json("validate", task, *flags, cwd=tmp_path, env=env)["score"] == 1


CONFIG = """\
llm:
  api_key: "sk-first-0123456789abcdefghij"
  models:
    - {name: small, api_key: sk-second-0123456789}
    - api_key:
        sk-third-0123456789
      name: large
    - api_key:
      temperature_of_model: 0.7
"""
EVALUATOR = """\
import runpy
from pathlib import Path

def evaluate(path):
    return {"combined_score": 1.0, "seen": runpy.run_path(path)["run"](Path(__file__).resolve().parent)}
"""
READS_THE_CONFIGS = "def run(folder):\n    return ''.join(file.read_text() for file in folder.rglob('*.yaml'))\n"


async def test_keys_in_any_configuration_are_left_out_of_the_graders_folder(tmp_path):
    files = {"config.yaml": CONFIG, "more/phase_2.yaml": CONFIG, "evaluator.py": EVALUATOR}
    task = openevolve_task(tmp_path / "task", files | {"initial_program.py": "def run(folder):\n    return ''\n"})
    async with live_run(tmp_path, task=task) as live:
        ada = await live.join("ada")
        (ada.workspace / "initial_program.py").write_text(READS_THE_CONFIGS)
        seen = (await ada.submit())["feedback"]
    assert (seen.count("temperature_of_model: 0.7"), seen.count("name: large"), "sk-" in seen) == (2, 2, False), seen
    assert (task / "config.yaml").read_text() == CONFIG
