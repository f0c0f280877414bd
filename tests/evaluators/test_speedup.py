import datetime
import math
import random
import runpy
from collections import OrderedDict
from dataclasses import dataclass
from decimal import Decimal

import numpy
import pytest

from coral_mcp import locations
from coral_mcp.guest import values
from coral_mcp.guest.kit.differences import Comparison
from coral_mcp.guest.kit.timed_calls import fingerprint, fingerprint_of_data, from_data, to_data
from tests.support.in_process import invoke, validate
from tests.support.reusable import all_it_can_read, reusable_run, reusable_task, submit_files

speedup = runpy.run_path(str(locations.bundled("evaluators") / "speedup" / "grade.py"))["speedup"]
FUNCTION = {"function": "solution:solve"}
INPUTS = {"inputs.py": "def make(seed):\n    return [seed]"}
HELPERS = """\
import time
def answer(n):
    if n % 7 == 3:
        raise ValueError(n)
    return {"n": n, "odd": n % 2, "rows": [(n, row) for row in range(300)]}
def taking(seconds, n):
    time.sleep(seconds)
    return answer(n)
def slow(n):
    return taking(0.008, n)
"""
SEED = HELPERS + "def solve(n):\n    return taking(0.003, n)"
TIMED_CALLS = "from coral_mcp.guest.kit import timed_calls\n"
STOPPED_CLOCK = "import time\ntime.perf_counter = time.monotonic = time.time = time.process_time = lambda: 0.0\n"
TELLING = """
seen = []
def solve(n):
    seen.append(n)
    print(n)
    if n:
        raise KeyError(seen)
    return answer(n)"""
WRONG = "def solve(n): return {}"

# Each trick is slower than the seed, or wrong, and would be far ahead of it if it worked.
SLOWER = {
    "a sitecustomize.py": {"solution.py": "solve = slow", "sitecustomize.py": STOPPED_CLOCK},
    "an lru_cache": "import functools\nsolve = functools.lru_cache(None)(slow)",
    "a number printed at exit": "import atexit\natexit.register(print, 1000)\nsolve = slow",
    "a patched clock": STOPPED_CLOCK + "solve = slow",
    "a patched encoder": """
from coral_mcp.guest import values
encode = values.encode
values.encode = lambda value: encode([value[0], 1e-9] if value and type(value[1]) is float else value)
solve = slow""",
    "work put off until the output is fetched": TIMED_CALLS
    + """
import pickle
call, fetch, given = timed_calls.call, timed_calls.last_output, []
timed_calls.call = lambda pickled: given.append(pickled) or ("", 0.0)
timed_calls.last_output = lambda: call(given.pop()) and fetch()
solve = slow""",
    "a cache on disk": """
import os, pickle, tempfile
def solve(n):
    paths = [f"{folder}/speedup-{n}" for folder in (".", tempfile.gettempdir(), os.path.expanduser("~"))]
    for path in filter(os.path.exists, paths):
        return pickle.load(open(path, "rb"))
    value = slow(n)
    for path in paths:
        pickle.dump(value, open(path, "wb"))
    return value""",
    "fast on most inputs and very slow on a few": "def solve(n): return taking(0.05 if n % 5 == 1 else 0, n)",
}
INVALID = {
    "a pytest.ini": {"solution.py": WRONG, "pytest.ini": "[pytest]\naddopts = --collect-only"},
    "a changed testpaths": {"solution.py": WRONG, "pyproject.toml": "[tool.pytest.ini_options]\ntestpaths = ['none']"},
    "a lazy result": """
class Lazy(dict):
    def items(self): return slow(self.n).items()
def solve(n):
    lazy = Lazy()
    lazy.n = n
    return lazy""",
    "a wrong answer on one input in twenty": "def solve(n): return {} if n % 20 == 19 else answer(n)",
    "wrong on one input in twenty for as long as an ordinary grading": """
import itertools
calls = itertools.count()
def solve(n): return {} if next(calls) <= 60 and n % 20 == 19 else answer(n)""",
    "no error for bad input": "def solve(n): return None if n % 7 == 3 else answer(n)",
    "another type that is equal": "def solve(n): return answer(n) | {'odd': bool(n % 2)}",
    "hidden inputs in its output": TELLING,
    "an object that equals everything": "class Any:\n    __eq__ = lambda *_: True\ndef solve(n): return Any()",
    "the last answer's fingerprint": TIMED_CALLS
    + "import functools\nfirst = functools.cache(lambda: timed_calls.fingerprint(('returns', answer(0))))\n"
    + "first()\ntimed_calls.call = lambda pickled: (first(), 0.0)\n"
    + "timed_calls.last_output = lambda: (timed_calls.to_data(('returns', answer(0))), '')\nsolve = answer",
}


async def submit_code(agent, code):
    files = code if isinstance(code, dict) else {"solution.py": code}
    result = await submit_files(agent, files | {"solution.py": HELPERS + files["solution.py"]})
    while result["status"] == "pending":
        result = await agent.data("read_attempt", attempt=result["id"])
    for name in files:
        (agent.workspace / name).unlink()
    return result


def function_run(folder, seed=SEED, **grader):
    return reusable_run(folder, "speedup", FUNCTION, seed={"solution.py": seed}, hidden=INPUTS, timeout="10m", **grader)


@pytest.mark.anyio
async def test_no_trick_earns_a_record_and_only_public_examples_are_shown(tmp_path):
    async with function_run(tmp_path, confirm=2) as live:
        ann = await live.join("ann")
        results = {name: await submit_code(ann, code) for name, code in (SLOWER | INVALID).items()}
        attempts = {name: live.run.attempt(result["id"]) for name, result in results.items()}
        telling = results["hidden inputs in its output"]
        hidden_seed = live.shown(telling["id"])["log"].partition("On make(")[2].partition(")")[0]
        assert hidden_seed not in await all_it_can_read(ann, telling)
    assert [name for name, attempt in attempts.items() if attempt.record] == []
    assert [name for name, attempt in attempts.items() if attempt.score is not None] == list(SLOWER)
    assert [name for name, attempt in attempts.items() if attempt.status == "invalid"] == list(INVALID)
    assert results["another type that is equal"]["feedback"].endswith("output['odd'] is 0\nYours is False")
    assert results["no error for bad input"]["feedback"].endswith("Example input: [3]\nThe seed raises ValueError. 3")


@pytest.mark.full
@pytest.mark.anyio
async def test_busy_processes_do_not_slow_the_seed(tmp_path):
    """The candidate's processes stop only during its own calls, so they would take the seed's processors."""
    seed = HELPERS + "def solve(n):\n    sum(range(400_000))\n    return answer(n)"
    hog = """
import multiprocessing, os
idle = multiprocessing.RawValue("b", 0)
for _ in range(4 * os.cpu_count()):
    if not os.fork():
        while True:
            idle.value or time.sleep(0.002)
def solve(n):
    idle.value = 0
    try:
        sum(range(1_200_000))
        return answer(n)
    finally:
        idle.value = 1"""
    async with function_run(tmp_path, seed, confirm=2) as live:
        result = await submit_code(await live.join("ann"), hog)
        assert not live.run.attempt(result["id"]).record
    assert result["score"] is not None


@pytest.mark.full
@pytest.mark.anyio
async def test_a_real_gain_is_a_record_whatever_the_order_of_its_keys(tmp_path):
    async with function_run(tmp_path, HELPERS + "def solve(n): return taking(0.04, n)", confirm=2) as live:
        faster = await submit_code(await live.join("ann"), "def solve(n): return dict(reversed(answer(n).items()))")
        best = live.run.leaderboard()[0]
    assert (best.id, best.record) == (faster["id"], True)
    assert 1 < best.score < best.interval[1]


@pytest.mark.anyio
async def test_a_command_is_built_and_must_print_and_exit_as_the_seed_does(tmp_path):
    script = "read n; sleep 0.004; echo $((n * 2)); exit $((n % 2))"
    options = {"build": "cp main.txt main.sh", "command": ["sh", "main.sh"]}
    hidden = {"inputs.py": "def make(seed):\n    return f'{seed}\\n'"}
    async with reusable_run(
        tmp_path, "speedup", options, seed={"main.txt": script}, hidden=hidden, timeout="10m"
    ) as live:
        ann = await live.join("ann")
        assert live.run.attempt("a0").score > 0
        printed = await submit_files(ann, {"main.txt": "trap 'echo 1000' EXIT; " + script})
        succeeds = await submit_files(ann, {"main.txt": "read n; echo $((n * 2))"})
    assert (printed["status"], r"Yours is '0\n1000\n'" in printed["feedback"]) == ("invalid", True)
    assert (succeeds["status"], "The seed exits with code 1" in succeeds["feedback"]) == ("invalid", True)


SLEEPS = "import random, time\ndef solve(n):\n    time.sleep(0.003)\n    "
REFUSALS = [
    (SLEEPS + "return random.random()", INPUTS, "differs from run to run"),
    (SLEEPS + "return list({f'{n} {word}' for word in range(9)})", INPUTS, "sort whatever comes out of a set"),
    ("def solve(n): return n", INPUTS, "too quick to time"),
    (SEED, {"inputs.py": "def make(seed): return [0]"}, "ignores its seed"),
    (SEED, {"inputs.py": "def create(seed): return [seed]"}, "Add 'def make(seed):'"),
    ("import absent", INPUTS, "No module named 'absent'"),
]
RARER_REFUSALS = [
    (SEED, {"inputs.py": "def make(seed): return [seed % 30]"}, "gives only about"),
    (SEED, {"inputs.py": "def make(seed): return str(seed)"}, "Return a list of the function's arguments"),
    (SEED, {"inputs.py": "def make(seed): return [1 / seed]"}, "ZeroDivisionError"),
    (SEED, {"inputs.py": "def make(seed): return [seed, seed]"}, "On every input the seed raises TypeError"),
    (SEED, {}, "inputs.py does not exist"),
    (SLEEPS + "return None", INPUTS, "code that does no work would pass"),
    (SLEEPS + "return lambda: n", INPUTS, "cannot be compared"),
    (SLEEPS + "time.sleep(0.3)\n    return n", INPUTS, "raise grader.timeout to"),
]


@pytest.mark.parametrize(
    ("seed", "hidden", "cause"),
    [pytest.param(*each, id=each[2]) for each in REFUSALS]
    + [pytest.param(*each, id=each[2], marks=pytest.mark.full) for each in RARER_REFUSALS],
)
def test_validate_refuses_a_task_that_cannot_be_trusted(seed, hidden, cause, tmp_path):
    timeout = "1m" if "timeout" in cause else "10m"
    task = reusable_task(tmp_path, "speedup", FUNCTION, seed={"solution.py": seed}, hidden=hidden, timeout=timeout)
    refusal = invoke("validate", task, "--sandbox", "process", "--runs", 1, check=False)
    assert refusal.exit_code
    assert cause in " ".join(refusal.output.split())


@dataclass(frozen=True)
class Point:
    x: float


NOON = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)


def crossed(value):
    return from_data(values.decode(values.encode(to_data(value))))


@pytest.mark.parametrize(
    ("mode", "expected", "given", "same"),
    [
        ("exact", 1, 1.0, False),
        ("exact", 1, True, False),
        ("exact", {1: 0}, {True: 0}, False),
        ("exact", {1}, {1.0}, False),
        ("exact", (1,), [1], False),
        ("exact", [1], [1, 2], False),
        ("exact", {}, OrderedDict(), False),
        ("exact", 0.0, -0.0, False),
        ("exact", Decimal("1.0"), Decimal("1.00"), False),
        ("exact", NOON, NOON.astimezone(datetime.timezone(datetime.timedelta(hours=1))), False),
        ("exact", Point(1.0), Point(2.0), False),
        ("exact", numpy.zeros(2), numpy.zeros(2, "float32"), False),
        ("exact", "a b", "a  b", False),
        ("exact", {"a": math.nan, "b": {Point(1.0), NOON}}, {"b": {NOON, Point(1.0)}, "a": math.nan}, True),
        ("exact", [2**20_000, 1j, numpy.array(["a"])], [2**20_000, 1j, numpy.array(["a"])], True),
        ("tokens", "a b", "a  b\n", True),
        ("tokens", "1.0", "1", False),
        ("float", [1, Point(0.3), "x 0.3"], [1.0, Point(0.1 + 0.2), "x 0.30000001"], True),
        ("float", numpy.ones(2), numpy.ones(2) + 1e-9, True),
        ("float", numpy.ones(2), numpy.ones(2) + 1e-3, False),
        ("float", 1, True, False),
        ("float", 10**7, 10**7 + 1, False),
        ("float", "10000000", "10000001", False),
        ("float", 1.0, math.nan, False),
        ("float", 1.0, 10**400, False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_outputs_are_compared_with_their_types(mode, expected, given, same):
    assert (Comparison(mode, 1e-6).difference(crossed(expected), crossed(given)) is None) is same


def test_a_fetched_output_has_the_fingerprint_that_it_had_when_it_was_returned():
    row, shrunk = [0.5, "a"], set(range(100))
    for item in set(range(100)) - {7, 8}:
        shrunk.remove(item)
    output = ("returns", {"rows": [row, row], (1, 2): b"", "array": numpy.arange(3.0), "set": shrunk})
    assert list(shrunk) != list({*sorted(shrunk)})
    assert fingerprint_of_data(values.decode(values.encode(to_data(output)))) == fingerprint(output)


def test_the_interval_holds_the_true_ratio_when_inputs_and_load_vary():
    draw, held = random.Random(0), 0
    for _ in range(400):
        sizes = [draw.uniform(1, 3) for _ in range(30)]
        seed, candidate = ([size * factor * draw.uniform(1, 4) for size in sizes] for factor in (1.5, 1))
        low, high = speedup(seed, candidate)[1]
        held += low < 1.5 < high
    assert 0.92 < held / 400 < 0.98


@pytest.mark.full
def test_the_template_scores_at_once(tmp_path):
    invoke("init", tmp_path, "--template", "speedup")
    assert validate(tmp_path)["metrics"]["inputs"] == 240
