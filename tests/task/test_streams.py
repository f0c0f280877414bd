import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from coral_mcp.cli import main
from coral_mcp.errors import CoralError
from coral_mcp.task.load import load_task
from coral_mcp.task.streams.definitions import task_of
from coral_mcp.task.streams.load import load_stream, niche_name
from tests.support.reusable import reusable_task
from tests.support.runs import write_task

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "reference/streams.md").read_text() + (DOCS / "guides/coevolution.md").read_text()
GOOD = {"niche": "sums", "problem": "What is 2 + 2? Café {{ x }}", "answer": 4}
CASE = {"args": [1], "expected": 2}
CODE = {"niche": "code", "problem": "Double it.", "cases": [CASE]}


def written(folder, *lines, name="stream.jsonl"):
    (folder / name).write_text("\n".join(each if isinstance(each, str) else json.dumps(each) for each in lines))
    return str(folder / name)


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_stream_reads_the_same_however_it_was_saved(tmp_path, encoding):
    loose = {"Question": GOOD["problem"], "Subject": "SUMS ", "final-answer": "4", "id": None, "level": float("nan")}
    (tmp_path / "s.NDJSON").write_bytes(f"{json.dumps(loose, ensure_ascii=False)} \r\n\r\n".encode(encoding))
    assert load_stream(str(tmp_path / "s.NDJSON")).problems == load_stream(written(tmp_path, GOOD)).problems


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("{'niche': 'a'}", "not JSON"),
        ('{"problem": "\\sqrt{2}"}', "backslash twice"),
        ('{"problem": "What is \\frac{1}{2}?", "niche": "a", "answer": 1}', "backslash twice"),
        ('{"problem": "x", "niche": "a", "answer": "\\frac{1}{2}"}', "backslash twice"),
        ("[{}]", "jq -c"),
        ("7", "not a JSON object"),
        pytest.param('{"a":' * 100_000, "nested", id="deep"),
        ('{"answer": 1, "Answer": 2}', "'answer' comes twice"),
        ({"nich": "a", "problem": "x", "answer": 1}, "If 'nich' holds it"),
        ({"niche": "a", "problem": "x", "anwser": 1}, "If 'anwser' holds it"),
        (GOOD | {"problem": " "}, "'problem' is missing or empty"),
        (GOOD | {"problem": "x" * 20_001}, "20,000"),
        (GOOD | {"niche": "_"}, "'niche' is missing or empty"),
        (GOOD | {"niche": ["a"]}, "must be text"),
        (GOOD | {"id": "FIRST"}, "on line 1 too"),
        (GOOD | {"id": "a\x1b[2Jb"}, "one line"),
        (GOOD | {"answer": float("nan")}, "finite"),
        (GOOD | {"answer": "$ $"}, "empty"),
        (GOOD | {"answer": []}, "1 to 100"),
        (GOOD | {"answer": "Two and two.\n#### 4"}, "worked solution"),
        (GOOD | CODE, "not both"),
        (CODE | {"cases": ["assert f(1) == 2"]}, "list of cases"),
        (CODE | {"cases": [CASE, {"args": [1], "expect": 1}]}, "case 2: 'expected' is missing"),
        (CODE | {"cases": [{"args": 1, "expected": 1}]}, "must be a list"),
        (CODE | {"cases": [{"input": [1], "expected": 1}]}, "add 'function'"),
        (CODE | {"cases": [CASE | {"expected": [float("inf")]}]}, "infinity"),
        (CODE | {"cases": [CASE | {"public": True}]}, "every case is public"),
        (CODE | {"cases": [CASE] * 1001}, "1,000"),
        (CODE | {"function": "f(x)"}, "Python function"),
        (CODE | {"timeout": 0}, "above 0"),
        (CODE | {"compare": "floats"}, "Did you mean 'float'"),
        ({"task": "erdoss"}, "Did you mean 'erdos'"),
        ({"task": "erdos", "worst": 0, "best": 1}, "no better"),
        ({"task": "erdos", "best": "nan"}, "finite"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(tmp_path, line, said):
    with pytest.raises(CoralError, match=rf"stream\.jsonl:3: .*{re.escape(said)}"):
        load_stream(written(tmp_path, GOOD | {"id": "first"}, "", line))


def test_a_stream_is_refused_past_its_limits(tmp_path):
    with pytest.raises(CoralError, match=r":65: .*64 niches"):
        load_stream(written(tmp_path, *(GOOD | {"niche": f"n{number}"} for number in range(65))))
    with pytest.raises(CoralError, match=r":10001: .*10,000 problems"):
        load_stream(written(tmp_path, *[GOOD] * 10_001))
    with pytest.raises(CoralError, match="holds no problems"):
        load_stream(file := written(tmp_path, ""))
    with open(file, "wb") as stream:
        stream.truncate(129 * 1024**2)
    with pytest.raises(CoralError, match="128 MB"):
        load_stream(file)


def test_a_task_is_no_stream(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_task(tmp_path / "puzzles")
    for reference in ("erdos", "absent", "puzzles", str(folder / "task.yaml"), "x" * 5000):
        assert load_stream(reference) is None


def test_a_task_of_a_users_cannot_name_the_answer_grader(tmp_path):
    with pytest.raises(CoralError, match="no bundled grader 'answer'"):
        load_task(str(reusable_task(tmp_path, "answer", {})))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.yaml", "tasks:\n  - task\n  - {task: ./task/}\n  - erdos"),
        ("list.YML", "- task\n- task/task.yaml\n- Erdos"),
        ("list.txt", '# Mine\n"task"\n\n.\\task\nerdos\n'),
        ("list.jsonl", '{"task": "task"}\n{"task": "task"}\n{"task": "erdos"}'),
    ],
)
def test_task_folders_get_names_niches_and_reward_ranges(tmp_path, name, content):
    reusable_task(tmp_path, "cases", {"command": "cat"}, hidden={"cases/1.in": "1", "cases/1.out": "1"})
    problems = load_stream(written(tmp_path, content, name=name)).problems
    lowest = min(load_task("erdos").spec.references.values())
    expected = [("toy", "toy", 0, 1), ("toy-2", "toy", 0, 1), ("erdos", "erdos", None, lowest)]
    assert [(each.name, each.niche, each.worst, each.best) for each in problems] == expected
    assert [each.source.spec.name for each in problems] == ["toy", "toy-2", "erdos"]


def test_a_fault_in_a_yaml_list_names_its_line(tmp_path):
    with pytest.raises(CoralError, match=r"list\.yaml:3: unknown key 'nich'\. Did you mean 'niche'"):
        load_stream(written(tmp_path, "tasks:", "- erdos", "- {task: erdos, nich: a}", name="list.yaml"))


def test_a_chosen_id_is_kept_when_a_default_name_would_take_it(tmp_path):
    problems = load_stream(written(tmp_path, GOOD, GOOD | {"id": "Problem-1"})).problems
    assert [each.name for each in problems] == ["problem-1-2", "Problem-1"]


@pytest.mark.parametrize(
    ("given", "name"),
    [(" Number \n Theory_", "number-theory"), ("数论", "数论"), ("a\x1b\u202eb", "ab"), ("x" * 99, "x" * 40)],
)
def test_a_niche_has_one_spelling(given, name):
    assert niche_name(given) == niche_name(name) == name


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5)
VALUES = SCALARS | st.lists(SCALARS, max_size=2)
CASES = st.lists(st.fixed_dictionaries({"input": VALUES, "expected": VALUES}), min_size=1, max_size=2)
KEYS = st.sampled_from(["id", "niche", "problem", "answer", "function", "starter", "timeout", "compare", "task"])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.just(GOOD) | CASES.map(lambda cases: CODE | {"cases": cases}), st.dictionaries(KEYS, VALUES, max_size=2))
def test_a_line_that_loads_makes_a_task(tmp_path_factory, line, changes):
    folder = tmp_path_factory.mktemp("line")
    try:
        (problem,) = load_stream(written(folder, line | changes)).problems
    except CoralError:
        return
    source = task_of(problem.name, problem.kind, problem.definition, folder / "gone.jsonl", folder)
    assert json.loads(source.spec.model_dump_json())["name"] == problem.name


def test_the_commands_count_problems_by_niche(tmp_path):
    file, run = written(tmp_path, GOOD, CODE, GOOD), CliRunner().invoke
    assert json.loads(run(main, ["validate", file, "--json"]).stdout)["niches"] == {"sums": 2, "code": 1}
    assert re.search(r"3 problems.*\nsums +2\ncode +1\n", run(main, ["validate", file]).stdout, re.DOTALL)
    listed = json.loads(run(main, ["tasks", "--json"]).stdout)
    assert [(each["name"], each["problems"]) for each in listed["streams"]] == [("puzzles", 72)]
    assert "erdos" in [each["name"] for each in listed["tasks"]]


def test_the_pages_examples_load(tmp_path):
    mixed = load_stream(written(tmp_path, *blocks("jsonl"))).problems
    assert [each.kind for each in mixed] == ["answer", "cases", "task"]
    last = load_stream(written(tmp_path, *blocks("yaml"), name="list.yaml")).problems[-1]
    assert (last.niche, last.worst, last.best) == ("geometry", 2, 2.636)


def converted(folder, script, *rows):
    lines = "\n".join(map(json.dumps, rows))
    done = subprocess.run([sys.executable, "-c", script], input=lines, capture_output=True, text=True, check=True)
    return load_stream(written(folder, done.stdout)).problems, done.stderr


def test_the_pages_recipes_convert_maths_benchmarks(tmp_path):
    row = {"question": "How many legs have 300 cats?", "answer": "A cat has 4.\n300*4=<<300*4=1200>>1200\n#### 1,200"}
    (problem,), _ = converted(tmp_path, blocks("python")[0], row)
    assert (problem.niche, json.loads(problem.definition)["accepted"]) == ("steps-2", ["1,200"])
    row = {"problem": "Halve $1$.", "solution": "So.", "answer": "\\frac12", "subject": "Prealgebra", "level": 1}
    assert load_stream(written(tmp_path, row | {"unique_id": "test/prealgebra/0.json"})).niches == {"prealgebra": 1}


def test_the_pages_recipe_converts_a_code_benchmark(tmp_path):
    row = {"task_id": 1, "text": "Repeat a string.", "code": "", "test_setup_code": "", "challenge_test_list": []}
    plain = row | {"test_list": ["assert again('a', 2) == 'aa'", "assert again('b', -1)==''"]}
    others = [
        row | {"task_id": 2, "test_list": [f"assert {test}"]} for test in ("f(1) == (1, 2)", "f({1}) == 1", "f()")
    ]
    (problem,), said = converted(tmp_path, blocks("python")[1], plain, *others)
    found = json.loads(problem.definition)
    assert (problem.name, problem.niche, found["function"], said.count("Left out: 2")) == (
        "mbpp-1",
        "string",
        "again",
        3,
    )
    cases = [(each["args"], each["expected"], each["public"]) for each in found["cases"]]
    assert cases == [(["a", 2], "aa", True), (["b", -1], "", False)]
