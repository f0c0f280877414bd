"""CORAL: a `task.yaml` in sections, with `eval/grader.py` or a packaged grader."""

import os
import re
import shlex
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coral_mcp import locations, text
from coral_mcp.compat import common, lenient_yaml
from coral_mcp.compat.common import NO_TIME_LIMIT, PRIVATE, ForeignTask, as_strings, read_source, section
from coral_mcp.errors import CoralError
from coral_mcp.task.requirements import package_name
from coral_mcp.task.spec import ForeignSpec
from coral_mcp.task.yaml_file import has_top_level_key, path_from

_SHARED = ("attempts", "notes", "skills")
_USED_KEYS = (
    *("task.name", "task.description", "task.tips", "workspace.setup", "workspace.repo_path"),
    *("grader.timeout", "grader.direction", "grader.args", "grader.entrypoint", "grader.setup", "grader.private"),
    *("grader.max_pending_per_agent", "grader.parallel.max_workers", *(f"sharing.{name}" for name in _SHARED)),
)
_INSTALL = re.compile(r"\s*(?:uv pip|pip3?|python3? -m pip) install ([^&|$`]+)")
_NO_PENDING_LIMIT = 1000


@dataclass
class _Setup:
    """What a list of set-up commands would have installed."""

    requirements: list[str] = field(default_factory=list)
    projects: list[Path] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def read(file: Path) -> ForeignTask | None:
    if not file.is_file() or file.suffix == ".py":
        return None
    if not has_top_level_key(file, "task") or has_top_level_key(file, "direction"):
        return None
    values = lenient_yaml.read(file)
    task, grader, workspace, sharing = (
        section(file, values, key) for key in ("task", "grader", "workspace", "sharing")
    )
    found = _find_seed(file, workspace)
    seed = found or _empty_folder()
    for_grader, for_agents = _parse_setup(grader.get("setup"), file.parent), _parse_setup(workspace.get("setup"), seed)
    parts = _grader_parts(file, grader, for_grader.projects)
    if any(seed.is_relative_to(part) for part in parts.values()):
        raise CoralError(f"{file}: the seed lies inside the grader's files. Give the grader a folder of its own.")
    projects = (seed, *for_grader.projects, *for_agents.projects)
    declared = [requirement for project in projects for requirement in _dependencies(project)]
    requirements, notes = common.installable([*declared, *for_grader.requirements, *for_agents.requirements])
    if skipped := text.one_line("; ".join(for_grader.skipped + for_agents.skipped), 1000):
        notes.append(f"These set-up commands are not run: {skipped}. Add any packages with --with.")
    if found is None:
        notes.append("There is no seed/, and workspace.repo_path names no folder, so agents start with no files.")
    tips = f"\n\nTips:\n{task['tips']}" if task.get("tips") else ""
    spec = {
        "name": task.get("name") or file.parent.name,
        "description": f"{task.get('description') or ''}".rstrip() + tips,
        "direction": grader.get("direction") or "maximize",
        "requirements": requirements,
        "grader": _grader_settings(file, grader, parts),
        "limits": {"pending": grader.get("max_pending_per_agent", 1) or _NO_PENDING_LIMIT},
        "sharing": {name: sharing[name] for name in _SHARED if sharing.get(name) is not None},
    }
    used = [key for key in _USED_KEYS if key != "workspace.repo_path" or not (file.parent / "seed").is_dir()]
    foreign = ForeignSpec(system="CORAL", entry=str(grader.get("entrypoint") or ""))
    return common.foreign_task(file, foreign, spec, seed, parts, common.unused_keys_note(file, values, used) + notes)


def _find_seed(file: Path, workspace: dict[str, Any]) -> Path | None:
    """`repo_path` is relative to wherever CORAL was started, which is usually a folder above the task."""
    written = str(workspace.get("repo_path") or ".")
    beside, path = path_from(file.parent, written), Path(os.path.expanduser(written))
    above = [folder / path for folder in file.parents[1:]] if len(path.parts) > 1 else []
    for folder in (file.parent / "seed", beside, *above):
        if os.path.isdir(folder):
            return folder.resolve()
    return None


def _empty_folder() -> Path:
    folder = locations.cache() / "empty-seed"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _parse_setup(commands: object, folder: Path) -> _Setup:
    """Parse the pip commands among `commands`. None of them is run."""
    found = _Setup()
    for command in as_strings(commands):
        match = _INSTALL.fullmatch(command)
        try:
            words = shlex.split(match[1]) if match else []
        except ValueError:
            words = []
        if not words and command.split()[:2] != ["uv", "sync"]:
            found.skipped.append(command)
        for before, word in zip(["", *words], words, strict=False):
            if before in ("-r", "--requirement"):
                found.requirements += common.requirements_in(path_from(folder, word))
            elif (before in ("-e", "--editable") or not package_name(word)) and os.path.isdir(folder / word):
                found.projects.append((folder / word).resolve())
            elif word not in ("-e", "--editable", "-r", "--requirement"):
                found.requirements.append(word)
    return found


def _dependencies(project: Path) -> list[str]:
    file = project / "pyproject.toml"
    try:
        table = tomllib.loads(read_source(file)).get("project") if file.is_file() else None
    except (ValueError, RecursionError) as error:  # A huge number or deep nesting does not raise TOMLDecodeError.
        raise CoralError(f"{file}: {error}. Fix it.") from None
    return as_strings(table.get("dependencies")) if isinstance(table, dict) else []


def _grader_parts(file: Path, grader: dict[str, Any], projects: list[Path]) -> dict[str, Path]:
    """The grader's files, in the layout of CORAL's private folder."""
    parts = {f"packages/{index}": project for index, project in enumerate(projects)}
    for name in as_strings(grader.get("private")):
        path = path_from(file.parent, name).resolve()
        if not path.exists():
            raise CoralError(f"{file}: {path} (grader.private) does not exist. Create it, or remove the entry.")
        parts[f"{PRIVATE}{path.name}"] = path
    if (file.parent / "eval").is_dir():
        parts[f"{PRIVATE}eval"] = (file.parent / "eval").resolve()
    if not grader.get("entrypoint") and not (file.parent / "eval/grader.py").is_file():
        raise CoralError(f"{file}: there is no grader. Write eval/grader.py, or set grader.entrypoint.")
    return parts


def _grader_settings(file: Path, grader: dict[str, Any], parts: dict[str, Path]) -> dict[str, Any]:
    sources = (read_source(each) for part in parts.values() for each in part.rglob("*.py") if each.is_file())
    return {
        "options": section(file, grader, "args"),
        "timeout": grader.get("timeout", 300) or NO_TIME_LIMIT,
        "workers": section(file, grader, "parallel").get("max_workers", 1),
        # A grader that ignores `tune` would make a trial a full grading that costs no budget.
        "trial": any(re.search(r"self\.(tune|budget_class)\b", source) for source in sources),
    }
