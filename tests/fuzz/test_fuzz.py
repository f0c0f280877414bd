"""Only the documented errors come out of what reads untrusted bytes.

These are short and seeded. `CORAL_MCP_FUZZ=10000` tries that many fresh inputs on each target instead, and
`python -m tests.fuzz` is guided by coverage.
"""

import os

import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from coral_mcp.compat import lenient_yaml
from coral_mcp.errors import CoralError
from coral_mcp.workspace.ignore import IgnorePatterns
from tests.fuzz.mutations import mutated
from tests.fuzz.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore::ruamel.yaml.error.YAMLWarning")

LONGER = int(os.environ.get("CORAL_MCP_FUZZ", "0"))
TASK = b"name: toy\ndescription: A toy.\ndirection: maximize\n"
CORAL = b"task: {name: toy, description: A toy.}\n"
BAD_PATHS = {"too long": b"9" * 400, "with a null": rb'"a\0"', "in nobody's home": b"~nobody-x/a"}
PLACES = {
    "seed": ("task", TASK + b"seed: %s"),
    "data": ("task", TASK + b"data: {a: %s}"),
    "grader": ("task", TASK + b"grader: {path: %s}"),
    "repository": ("coral", CORAL + b"workspace: {repo_path: %s}"),
    "private file": ("coral", CORAL + b"grader: {private: [%s]}"),
}
FOUND = {
    **{
        f"a {place} {how}": (target, form % path)
        for place, (target, form) in PLACES.items()
        for how, path in BAD_PATHS.items()
    },
    "a long name to install": ("coral", CORAL + b"grader: {setup: [pip install -e %s]}" % (b"9" * 400)),
    "a switch that is none": ("coral", b"task: !!bool a"),
    "a number of no digits": ("openevolve", b"prompt: !!float _"),
    "a huge number": ("project", b"a = " + b"9" * 5000),
    "deep lists": ("project", b"a = " + b"[" * 900 + b"]" * 900),
    "a deep time zone": ("events", b'{"type": "error", "message": "usage limit, resets 3pm (%sa)"}' % (b"a/" * 1500)),
    "a module for a time zone": ("events", b'{"type": "error", "message": "usage limit, resets 3pm (__init__/a)"}'),
}


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@settings(max_examples=LONGER or 20, derandomize=not LONGER, suppress_health_check=[HealthCheck.too_slow])
@given(chance=st.randoms(use_true_random=True))
def test_nearly_right_input_is_read_or_refused(target, chance):
    data = mutated(chance.choice(target.samples), chance)
    note(repr(data))
    target.read(data)


@pytest.mark.parametrize(("target", "data"), FOUND.values(), ids=FOUND)
def test_what_once_crashed_a_reader_is_read_or_refused(target, data):
    TARGETS[target].read(data)


def test_brackets_that_nothing_closes_are_plain_and_hold_nobody_up():
    rules = IgnorePatterns("[" * 30_000 + "\n[ab][c")
    assert [rules.ignores(each) for each in ("[" * 30_000, "a[c", "ac")] == [True, True, False]


@pytest.mark.parametrize(
    "source",
    [
        "a: " + "[" * 60 + "]" * 60,
        "a: &a [*a]",
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
    ],
    ids=["deep", "holds itself", "doubles"],
)
def test_another_systems_yaml_cannot_stand_for_endless_values(tmp_path, source):
    (tmp_path / "task.yaml").write_text(source)
    with pytest.raises(CoralError, match="counting aliases"):
        lenient_yaml.read(tmp_path / "task.yaml")
