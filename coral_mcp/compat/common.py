"""What the readers of other systems' tasks share."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.guest.decoding import likeliest_text
from coral_mcp.task.requirements import NEVER_INSTALLED, package_name, requirement_lines
from coral_mcp.task.spec import ForeignSpec, TaskSpec
from coral_mcp.task.task import IsIgnored, Task, copy_for_sandbox

NO_TIME_LIMIT = 7 * 86400
PRIVATE = "private/"
"""The prefix of the grader parts that the author named one by one. These are copied even if git ignores them."""
_NOT_GRADER_FILES = (
    *(".*", "__pycache__", "venv", "coral-runs"),
    *("openevolve_output*", "best_program*", "results", "results_*"),
)
"""Keys, environments and the results of earlier searches, none of which a candidate should find."""
_API_KEY = re.compile(rb"""(api[_-]?key["']?[ \t]*:\s*(?:[>|][-+]?\s+)?["']?)[\w.+/=-]{8,}+(?!:)""", re.IGNORECASE)


@dataclass(frozen=True)
class ForeignTask(Task):
    """A task whose grader runs in the candidate's sandbox, so that the candidate can read the grader's folder."""

    def copy_grader(self, target: Path, is_ignored: IsIgnored) -> None:
        """Leave out files that git ignores, and API keys: either could be the author's secret."""
        entry = self.spec.grader.foreign and self.spec.grader.foreign.entry
        for name, part in self.grader_parts.items():
            root = self.seed.parent if self.seed.is_file() else part
            if name.startswith(PRIVATE):
                copy_for_sandbox(part, target / name)
            elif part in (root, self.seed, self.file) or name == entry or not is_ignored(root, part):
                copy_for_sandbox(part, target / name, partial(is_ignored, root))
        _remove_api_keys(target)


def foreign_task(
    file: Path, foreign: ForeignSpec, values: dict[str, Any], seed: Path, parts: dict[str, Path], notes: Iterable[str]
) -> ForeignTask:
    """`values` are the task's settings, under the keys of our `task.yaml`."""
    name, grader = text.one_line(str(values["name"]), 95), values["grader"] | {"foreign": foreign}
    try:
        spec = TaskSpec.model_validate(values | {"name": name, "grader": grader})
    except ValidationError as error:
        lines = (f"{file}: {each['loc'][-1]}: {each['msg'].removeprefix('Value error, ')}." for each in error.errors())
        raise CoralError("\n".join(lines)) from None
    warning = f"{foreign.gap} To prevent that, port it: see docs/guides/other-systems.md."
    return ForeignTask(spec, file, seed, (), parts, (warning, *notes))


def folder_and_config(path: Path) -> tuple[Path, Path | None]:
    """The user may name the task's folder, a script in it, or one of its several configuration files."""
    if path.is_dir():
        return path, None
    return path.parent, None if path.suffix == ".py" else path


def first_file(folder: Path, *patterns: str) -> Path | None:
    return next((path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()), None)


def grader_files(folder: Path) -> dict[str, Path]:
    """Nearly everything in the folder, since an evaluator may use any file beside it."""
    paths = (path for path in sorted(folder.iterdir()) if path.exists())
    return {path.name: path for path in paths if not any(fnmatch(path.name, pattern) for pattern in _NOT_GRADER_FILES)}


def read_source(file: Path) -> str:
    try:
        return likeliest_text(file.read_bytes()).replace("\r\n", "\n")
    except OSError as error:
        raise CoralError(f"Cannot read {file}: {error.strerror}. Check the path.") from None


def describe_program(program: Path, prompt: object) -> str:
    """The task's prompt plus the program's file name, which these systems never show to their models."""
    rules = Path(__file__).with_name("one_program.md").read_text(encoding="utf-8").format(program=program.name)
    return text.storable(f"{str(prompt or '').strip()}\n\n{rules}".strip())


def section(file: Path, values: dict[str, Any], key: str) -> dict[str, Any]:
    found = values.get(key) or {}
    if not isinstance(found, dict):
        raise CoralError(f"{file}: {key}: expected indented lines of the form 'key: value' under it.")
    return found


def as_strings(value: object) -> list[str]:
    """A setting that may be a list, a single value or empty."""
    return [str(item) for item in (value if isinstance(value, list) else [value] if value else [])]


def unused_keys_note(file: Path, values: dict[str, Any], used: Collection[str]) -> list[str]:
    """A note that names the keys not in `used`, if there are any. A wholly unused section is named once."""

    def unused(mapping: dict[str, Any], prefix: str) -> Iterator[str]:
        for key, value in mapping.items():
            name = f"{prefix}{key}"
            if any(used_key.startswith(f"{name}.") for used_key in used):
                yield from unused(value if isinstance(value, dict) else {}, f"{name}.")
            elif name not in used:
                yield f"{name}.*" if isinstance(value, dict) else name

    names = text.one_line(", ".join(unused(values, "")), 1000)
    return [f"These keys of {file.name} have no effect here: {names}."] if names else []


def requirements_in(file: Path) -> list[str]:
    return requirement_lines(read_source(file)) if file.is_file() else []


def installable(declared: Iterable[str]) -> tuple[list[str], list[str]]:
    """The requirements to install, and a note on the entries that are not packages."""
    names = {requirement: package_name(requirement) for requirement in declared}
    rest = text.one_line(", ".join(requirement for requirement, name in names.items() if name is None), 500)
    notes = [f"These name no package, and are not installed: {rest}. Add what is needed with --with."] if rest else []
    return [requirement for requirement, name in names.items() if name not in (None, NEVER_INSTALLED)], notes


def _remove_api_keys(folder: Path) -> None:
    """These systems keep model keys in YAML files beside the evaluator. Graders have no network, so none is needed."""
    for file in folder.rglob("*"):
        if file.suffix.lower() in (".yaml", ".yml") and file.is_file():
            content, count = _API_KEY.subn(rb"\1removed", file.read_bytes())
            if count:
                file.write_bytes(content)
