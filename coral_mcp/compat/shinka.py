"""ShinkaEvolve: `initial.EXT` and `evaluate.py`. The launch script is read for its prompt, and never run."""

import ast
from collections.abc import Iterator
from pathlib import Path

from coral_mcp.compat import common, lenient_yaml
from coral_mcp.compat.common import ForeignTask, first_file
from coral_mcp.task.spec import ForeignSpec

_DEFAULT_TIMEOUT = 300


def read(path: Path) -> ForeignTask | None:
    folder, config = common.folder_and_config(path)
    program, evaluator = first_file(folder, "initial.py", "initial.*"), folder / "evaluate.py"
    if not program or not evaluator.is_file():
        return None
    config, launcher = config or first_file(folder, "shinka*.y*ml"), first_file(folder, "run_evo*.py")
    file, values = config or evaluator, lenient_yaml.read(config) if config else {}
    strings = dict(_named_strings(launcher)) if launcher else {}
    message = common.section(file, values, "evo_config").get("task_sys_msg")
    message = message or next((value for name, value in strings.items() if name.endswith("sys_msg")), None)
    time = common.section(file, values, "job_config").get("time") or strings.get("time")
    requirements, notes = common.installable(common.requirements_in(folder / "requirements.txt"))
    if launcher:
        notes.append(f"Only the task's message and time limit are taken from {launcher.name}.")
    spec = {
        "name": folder.name,
        "description": common.describe_program(program, message),
        "direction": "maximize",
        "requirements": requirements,
        "grader": {"timeout": _as_duration(str(time)) if time else _DEFAULT_TIMEOUT, "workers": 1},
    }
    notes = common.unused_keys_note(file, values, ("evo_config.task_sys_msg", "job_config.time")) + notes
    foreign = ForeignSpec(system="ShinkaEvolve", entry=evaluator.name, program=program.name)
    return common.foreign_task(file, foreign, spec, program, common.grader_files(folder), notes)


def _named_strings(script: Path) -> Iterator[tuple[str, str]]:
    """Each string literal that is assigned to a variable or passed as a keyword argument, with that name."""
    try:
        tree = ast.parse(common.read_source(script))
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # Deep nesting gives the last two.
        return
    for node in ast.walk(tree):
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(value)))
                | ast.keyword(arg=str(name), value=ast.Constant(value=str(value)))
            ):
                yield name.lower(), value


def _as_duration(written: str) -> str:
    """Turn `01:30:00` into a duration."""
    parts = written.split(":")
    return "".join(count + unit for count, unit in zip(parts, "hms"[-len(parts) :], strict=False))
