"""Checks a reusable grader's options and hidden files when its task loads."""

from pathlib import Path
from typing import Any

from coral_mcp import text
from coral_mcp.guest.kit.files import Unreadable
from coral_mcp.task.grader_options import OPTIONS, Options
from coral_mcp.task.spec import GraderSpec, TaskSpec
from coral_mcp.task.yaml_file import Location, YamlFile, path_from


def with_checked_options(file: YamlFile, spec: TaskSpec) -> TaskSpec:
    """Check a reusable grader's options and hidden files, and normalise the options, with every default filled in."""
    grader = spec.grader
    if grader.use not in OPTIONS:
        return spec
    options = _checked(file, spec, grader.options, ("grader", "options"))
    if options.needs_judge and not grader.judge:
        advice = "Under 'grader:', add 'judge: {api: anthropic, model: NAME}', or the same with 'api: openai'."
        raise file.error(("grader", "use"), f"this grader needs a model to judge. {advice}")
    changes: dict[str, Any] = {"options": options.model_dump(mode="json"), "timed": options.timed() or grader.timed}
    for phase, section in (("trial", grader.trial), ("final", grader.final)):
        if section:
            merged = _checked(file, spec, grader.options | section.options, ("grader", phase, "options"))
            plain = merged.model_dump(mode="json", include=set(section.options))
            changes[phase] = section.model_copy(update={"options": plain})
    return spec.model_copy(update={"grader": grader.model_copy(update=changes)})


def _checked(file: YamlFile, spec: TaskSpec, values: dict[str, Any], where: Location) -> Options:
    model = OPTIONS[str(spec.grader.use)]
    for key in values:
        if key in GraderSpec.model_fields and key not in model.model_fields:
            raise file.error((*where, key), f"'{key}' is not an option. Put it directly under 'grader:'.")
    options = file.part_as_model(model, values, where)
    if (needed := options.direction()) and needed[0] != spec.direction:
        raise file.error(("direction",), f"the score is {needed[1]}, so {needed[0].phrase}. Write '{needed[0]}'.")
    folder = path_from(file.path.parent, spec.grader.path).resolve()
    for option in options.hidden_files:
        try:
            if (name := getattr(options, option)) is not None:
                _check_present(folder, name, option)
                options.read(option, folder)
        except Unreadable as error:
            raise file.error((*where, option), text.one_line(str(error), 600)) from None
    return options


def _check_present(folder: Path, name: str, option: str) -> None:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise Unreadable(f"'{name}' must lie in the grader's folder, {folder}. Move it, and give its path from there.")
    try:
        if (folder / name).exists():
            return
    except OSError as error:
        raise Unreadable(f"'{name}' cannot be read: {error.strerror}.") from None
    present = sorted(str(each.relative_to(folder)) for each in (folder / name).parent.glob("*"))
    advice = f"Create it, or set '{option}' to a path within {folder}."
    raise Unreadable(f"{folder / name} does not exist. {text.did_you_mean(name, present) if present else ''} {advice}")
