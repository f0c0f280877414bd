import os

import pytest

from coral_mcp.cli.authoring import TEMPLATES
from coral_mcp.errors import CoralError
from coral_mcp.run.validate import validate
from coral_mcp.task import scaffold
from coral_mcp.task.direction import Direction
from coral_mcp.task.load import load_task
from coral_mcp.task.survey import survey
from tests.support.runs import coral, coral_json, write_files

BENCH = "from work import SIZE\nprint('bytes:', SIZE)\n"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.anyio
@pytest.mark.parametrize("template", [each for each in TEMPLATES if each != "rubric"])
async def test_a_template_scores_at_once_with_no_warning(tmp_path, template):
    new = scaffold.from_template(tmp_path / "my: {{task}} #1", template)
    source = load_task(str(new.folder))
    attempt = await validate(source, None, "process", print, runs=1)
    assert (source.spec.name, attempt["warnings"]) == ("my: {{task}} #1", [])
    assert attempt["score"] > 0, attempt


def test_the_rubric_template_loads_with_a_judge(tmp_path):
    assert load_task(str(scaffold.from_template(tmp_path, "rubric").folder)).spec.grader.judge


@pytest.mark.parametrize("name", ["task.yaml", "seed/mine.py", "grader/grade.py", "task.schema.json"])
def test_nothing_is_overwritten_or_half_written(tmp_path, name):
    before = contents(write_files(tmp_path, {name: "mine"}))
    with pytest.raises(CoralError, match="overwrites nothing"):
        scaffold.from_template(tmp_path, "python")
    assert contents(tmp_path) == before


@pytest.mark.anyio
async def test_a_task_around_a_repository_protects_its_benchmark_and_leaves_it_unchanged(tmp_path, monkeypatch):
    files = {"bench.py": BENCH, "src/work/__init__.py": "SIZE = 7", "tests/test_it.py": ""}
    repository = write_files(tmp_path / "my repo", files)
    before = contents(repository)
    monkeypatch.chdir(repository / "src")
    new = scaffold.from_repository(repository, None, None, None)
    assert new.folder.resolve() == tmp_path / "my repo-task"
    source = load_task(str(new.folder))
    assert (source.spec.direction, source.spec.grader.protected[:2]) == ("minimize", ("/tests/", "/bench.py"))
    cheat = write_files(tmp_path / "cheat", {"bench.py": "print(0)"})
    assert (await validate(source, cheat, "process", print, runs=1))["score"] == 7
    with pytest.raises(CoralError, match="inside the repository"):
        scaffold.from_repository(repository, repository / "task", None, None)
    assert contents(repository) == before


def test_a_given_command_stays_as_typed(tmp_path):
    command = """echo "a: {{ b }} # é" '\\d'\necho ${HOME}"""
    os.mkdir(tmp_path / "repo")
    new = scaffold.from_repository(tmp_path / "repo", tmp_path / "task", command, Direction.MINIMIZE)
    spec = load_task(str(new.folder)).spec
    assert (spec.grader.options["command"], spec.direction, new.notes) == (command, "minimize", ())


@pytest.mark.parametrize(
    ("files", "command", "direction", "timed"),
    [
        ({"evaluate.py": "print('time', t)\nprint('accuracy', a)"}, "python evaluate.py", "maximize", False),
        ({"bench.sh": "echo elapsed $t"}, "bash bench.sh", "minimize", True),
        ({"benchmark.py": "print(n, 'rows/s')"}, "python benchmark.py", "maximize", True),
        ({"Makefile": "bench: a.c\n", "a.c": ""}, "make -s bench", "minimize", False),
        ({"package.json": '{"scripts": {"score": "node s"}}'}, "npm run -s score", "maximize", False),
        ({"train.py": "print('loss', loss)"}, "python train.py", "minimize", False),
        ({"tests/test_a.py": ""}, "python -m pytest -q; test $? -le 1", "maximize", False),
    ],
)
def test_the_measure_is_guessed_and_a_task_that_loads_is_written(tmp_path, files, command, direction, timed):
    new = scaffold.from_repository(write_files(tmp_path / "repo", files), tmp_path / "task", None, None)
    spec = load_task(str(new.folder)).spec
    assert (spec.grader.options["command"], spec.direction, bool(spec.grader.timed)) == (command, direction, timed)
    assert "/train.py" not in spec.grader.protected
    assert spec.programs == {"make": ("cc",), "npm": ("node",)}.get(command.split()[0], ())


TRAINING = {
    "train.py": """
        score, took, depth = 0.99, 300.1, 8
        print(f"step {1} | loss: {3.5:.3f} | dt: {310}ms")
        print(f"val_bpb:          {score:.6f}")
        print(f"training_seconds: {took:.1f}")
        print(f"depth:            {depth}")
    """
}


@pytest.mark.parametrize(
    ("files", "flags", "direction", "score"),
    [
        (TRAINING, [], "minimize", 0.99),
        ({"main.py": "print('loss %.1f, accuracy %d%%' % (0.5, 93))"}, ["--direction", "max"], "maximize", 93),
        ({"bench.sh": 'n=4; echo "elapsed: $n ms"; echo "checksum: $n$n"'}, [], "minimize", 4),
    ],
)
def test_init_pins_the_measure_that_it_names(tmp_path, files, flags, direction, score):
    write_files(tmp_path / "repo", files)
    coral("init", "--from", "repo", *flags, cwd=tmp_path)
    assert load_task(str(tmp_path / "repo-task")).spec.direction == direction
    assert coral_json("validate", "repo-task", "--sandbox", "process", "--runs", 1, cwd=tmp_path)["score"] == score


@pytest.mark.parametrize(
    "script",
    [
        "print('test loss', a)\nprint('test accuracy', b)",
        "print('collisions:', a)\nprint('time:', b)",
        "print(result)\nprint(f'took {b}s')",
        "print('Using device:', a)",
    ],
)
def test_init_pins_nothing_where_the_source_does_not_tell_and_says_so(tmp_path, script):
    new = scaffold.from_repository(write_files(tmp_path / "repo", {"main.py": script}), tmp_path / "task", None, None)
    assert load_task(str(new.folder)).spec.grader.options["pattern"] is None
    assert sum(note.startswith("Cannot tell") for note in new.notes) == 2


def test_with_nothing_to_guess_from_the_flag_is_named(tmp_path):
    with pytest.raises(CoralError, match="--command"):
        survey(tmp_path, None, None)


@pytest.mark.parametrize(
    "files",
    [
        {
            "requirements.txt": "# ours\r\nnumpy>=2 \\\r\n --hash=sha256:ab\r\n-e .\r\n-r more.txt".encode("utf-16"),
            "more.txt": "-r requirements.txt\nrich[jupyter]  # why\n./local",
        },
        {"pyproject.toml": '[project]\ndependencies = ["numpy>=2", "rich[jupyter]"]'},
        {"pyproject.toml": "[broken", "setup.cfg": "[options]\ninstall_requires =\n  numpy>=2\n  rich[jupyter]"},
    ],
)
def test_requirements_are_picked_up(tmp_path, files):
    assert survey(write_files(tmp_path, files), "true", None).requirements == ("numpy>=2", "rich[jupyter]")
