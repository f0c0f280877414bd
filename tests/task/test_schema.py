import json
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from coral_mcp import CoralError, load_task, locations
from coral_mcp.cli.authoring import TEMPLATES
from tests.support.in_process import invoke
from tests.support.runs import write_task

HEAD = "name: 7\ndescription: Do it.\n"
SCHEMA = invoke("schema").stdout
VALIDATOR = Draft7Validator(json.loads(SCHEMA))


def verdicts(folder, source):
    (write_task(folder) / "task.yaml").write_text(source)
    try:
        loads = bool(load_task(folder))
    except CoralError:
        loads = False
    return loads, VALIDATOR.is_valid(YAML(typ="safe").load(source))


def test_the_published_schema_is_current():
    Draft7Validator.check_schema(VALIDATOR.schema)
    published = Path(__file__).parents[2] / "docs" / "task.schema.json"
    assert published.read_text() == SCHEMA, "Run: coral-mcp schema > docs/task.schema.json"


@pytest.mark.parametrize(
    "lines",
    [
        "grader: {timeout: 1H 30min, own_timeout: '90', workers: '2', show_output: Yes, final: true, trial: 'no'}",
        "grader: {use: Command, options: {command: [python, 3]}, protected: tests/}",
        "limits: {memory: 2 GiB, disk: 4096, cpus: '1.5', gpus: '0'}",
        "requirements: numpy\nsetup:\nimage: GCC:14\nsharing:\n  notes:",
        "objectives: {seconds: MIN}\nreferences: {best: '-1e3', unknown: }",
        "heartbeats: {check_in: off, reflect: false, pivot: {every: '3', trigger: Plateau}}",
    ],
)
def test_the_schema_accepts_what_the_loader_accepts(tmp_path, lines):
    assert verdicts(tmp_path, f"{HEAD}direction: Maximise\n{lines}") == (True, True)


@pytest.mark.parametrize(
    "lines",
    [
        "",
        "direction: up",
        "direction: max\ngrader: {timeout: 2 fortnights}",
        "direction: max\ngrader: {timeot: 2}",
        "direction: max\ngrader: {workers: 0}",
        "direction: max\ngrader: {use: command, options: {comand: ls}}",
        "direction: max\nlimits: {memory: lots}",
        "direction: max\nsharing: {notes: maybe}",
    ],
)
def test_the_schema_refuses_mistakes_as_the_loader_does(tmp_path, lines):
    assert verdicts(tmp_path, HEAD + lines) == (False, False)


def test_bundled_tasks_and_templates_fit_the_schema(tmp_path):
    for template in TEMPLATES:
        invoke("init", tmp_path / template, "--template", template)
    made = list(tmp_path.glob("*/task.yaml"))
    for file in (*locations.bundled("tasks").glob("*/task.yaml"), *made):
        VALIDATOR.validate(YAML(typ="safe").load(file))
    assert made[0].read_text().startswith("# yaml-language-server: $schema=task.schema.json\n")
    assert made[0].with_name("task.schema.json").read_text() == SCHEMA
