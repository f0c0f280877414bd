"""OpenEvolve: `initial_program.EXT` and `evaluator.py`, with a configuration beside them."""

import re
from pathlib import Path
from typing import Any

from coral_mcp.compat import common, lenient_yaml
from coral_mcp.compat.common import ForeignTask, first_file, section
from coral_mcp.errors import CoralError
from coral_mcp.task.quantities import seconds
from coral_mcp.task.spec import ForeignSpec

_PROGRAMS = ("initial_program.py", "initial_program.*", "init_program.*", "initial_*.*")
_EVALUATORS = ("evaluator.py", "evaluator*.py")
_CONFIGS = ("config.y*ml", "config*.y*ml", "*config.y*ml")
_USED_KEYS = (
    *("prompt.system_message", "database.feature_dimensions", "evaluator.timeout"),
    *("evaluator.cascade_evaluation", "evaluator.cascade_thresholds", "evaluator.parallel_evaluations"),
)


def read(path: Path) -> ForeignTask | None:
    folder, config = common.folder_and_config(path)
    program, evaluator = first_file(folder, *_PROGRAMS), first_file(folder, *_EVALUATORS)
    if not program or not evaluator:
        return None
    config = config or first_file(folder, *_CONFIGS)
    file, values = config or evaluator, lenient_yaml.read(config) if config else {}
    requirements, notes = common.installable(common.requirements_in(folder / "requirements.txt"))
    spec = {
        "name": f"{folder.parent.name}-{folder.name}" if folder.name.isdigit() else folder.name,
        "description": common.describe_program(program, section(file, values, "prompt").get("system_message")),
        "direction": "maximize",
        "requirements": requirements,
        "grader": _grader_settings(file, values, evaluator),
    }
    notes = common.unused_keys_note(file, values, _USED_KEYS) + notes
    foreign = ForeignSpec(system="OpenEvolve", entry=evaluator.name, program=program.name)
    return common.foreign_task(file, foreign, spec, program, common.grader_files(folder), notes)


def _grader_settings(file: Path, values: dict[str, Any], evaluator: Path) -> dict[str, Any]:
    settings = section(file, values, "evaluator")
    cascade = bool(settings.get("cascade_evaluation", True))
    stages = set(re.findall(r"^(?:def )?evaluate_stage([123])\b", common.read_source(evaluator), re.MULTILINE))
    try:
        thresholds = [float(each) for each in common.as_strings(settings.get("cascade_thresholds", [0.5, 0.75]))]
        stage_timeout = seconds(settings.get("timeout", 300) or common.NO_TIME_LIMIT)
    except ValueError as error:
        raise CoralError(f"{file}: {error}. Check evaluator.timeout and evaluator.cascade_thresholds.") from None
    features = common.as_strings(section(file, values, "database").get("feature_dimensions"))
    return {
        "options": {"cascade": cascade, "thresholds": thresholds, "features": features},
        "timeout": stage_timeout * (len(stages) if cascade and "1" in stages else 1),
        "workers": settings.get("parallel_evaluations") or 1,
    }
