"""Tells another system's task from one of ours by its layout."""

from dataclasses import replace
from pathlib import Path

from coral_mcp.task.formats import coral, lenient_yaml, openevolve, shinka
from coral_mcp.task.formats.reading import Reading


def read_foreign(path: Path) -> Reading | None:
    """`path` is a task's folder, or a file in it. None if it is no other system's."""
    found = _read(path)
    if found is None or (foreign := found.spec.grader.foreign) is None:
        return None
    return replace(found, notes=(f"{foreign.gap} To close that, port it: see docs/other-systems.md.", *found.notes))


def _read(path: Path) -> Reading | None:
    folder, config = path if path.is_dir() else path.parent, None
    if path.is_file() and path.suffix != ".py":
        if lenient_yaml.has_top_level_key(path, "direction"):
            return None
        if coral.recognises(path):
            return coral.read(path)
        if path.stem == "task":
            return None
        config = path
    return openevolve.read(folder, config) or shinka.read(folder, config)
