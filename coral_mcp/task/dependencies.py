"""Reads the Python packages that a repository declares."""

import configparser
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.task.yaml_file import read_text

_PACKAGE = re.compile(r"[A-Za-z0-9][\w.-]*\s*(\[[^\]]*\])?\s*([<>=!~;(].*|@\s*(git\+)?https://.*)?")


@dataclass(frozen=True)
class Declared:
    requirements: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def declared(repository: Path) -> Declared:
    """From the first file that names any."""
    notes: list[str] = []
    for name, read in (("requirements.txt", _listed), ("pyproject.toml", _project), ("setup.cfg", _configured)):
        try:
            lines = list(read(repository / name)) if (repository / name).is_file() else []
        except (CoralError, ValueError, configparser.Error, AttributeError, TypeError) as error:
            notes.append(f"{name} could not be read, so add its packages to 'requirements': {error}")
            continue
        if left := [line for line in lines if not _PACKAGE.fullmatch(line)]:
            notes.append(f"Left out of 'requirements', as they name no package: {text.one_line(', '.join(left), 300)}")
        if packages := [line for line in lines if _PACKAGE.fullmatch(line)]:
            return Declared(tuple(dict.fromkeys(packages)), (f"The requirements are from {name}.", *notes))
    if (repository / "setup.py").is_file():
        notes.append("setup.py was not run, so add the packages that it names to 'requirements'.")
    return Declared((), tuple(notes))


def _listed(file: Path, outer: tuple[Path, ...] = ()) -> Iterator[str]:
    if file.resolve() in outer:
        return
    for raw in read_text(file).replace("\\\n", " ").split("\n"):
        line = re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", raw).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", line):
            yield from _listed(file.parent / included[1], (*outer, file.resolve()))
        elif line:
            yield line


def _project(file: Path) -> Iterator[str]:
    settings = tomllib.loads(read_text(file))
    yield from map(str.strip, settings.get("project", {}).get("dependencies", ()))
    # Poetry writes versions in a syntax of its own, so only the names carry over.
    yield from (name for name in settings.get("tool", {}).get("poetry", {}).get("dependencies", ()) if name != "python")


def _configured(file: Path) -> Iterator[str]:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#",))
    parser.read_string(read_text(file))
    yield from filter(None, map(str.strip, parser.get("options", "install_requires", fallback="").split("\n")))
