"""Reads the Python packages that a repository declares. None of the repository's code is run."""

import configparser
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.task.yaml_file import read_text

NEVER_INSTALLED = "coral"
"""CORAL's graders depend on a package of this name, but the public one is an unrelated project."""
_REQUIREMENT = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]*)\s*(?:[\[(<>=!~;@].*)?")
_LOCAL_SOURCE = re.compile(r"[^<>=!~;(]*@(?!\s*(git\+)?https://)")


@dataclass(frozen=True)
class DeclaredPackages:
    requirements: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """For the author: where the requirements came from, and what was left out."""


def package_name(requirement: str) -> str | None:
    """The normalised name, or None if the text is a path, a URL or an option of pip."""
    match = _REQUIREMENT.fullmatch(requirement.strip())
    if not match or match[1].endswith((".whl", ".zip", ".tar.gz")):
        return None
    return re.sub(r"[-_.]+", "-", match[1]).lower()


def requirement_lines(content: str) -> list[str]:
    """The entries of a `requirements.txt`, without comments and hashes."""
    lines = content.replace("\\\n", " ").splitlines()
    return [entry for line in lines if (entry := re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", line).strip())]


def with_overrides(declared: Sequence[str], overrides: Sequence[str]) -> tuple[str, ...]:
    """Add the packages of `--with`. Each replaces a declared one of the same name, so a broken pin can be overruled."""
    names = {package_name(requirement): requirement for requirement in overrides}
    if None in names:
        raise CoralError(f"--with '{text.one_line(names[None])}' is not a package. Name one, as in --with 'numpy>=2'.")
    wanted = (*(requirement for requirement in declared if package_name(requirement) not in names), *overrides)
    if NEVER_INSTALLED in map(package_name, wanted):
        raise CoralError(
            f"The public package '{NEVER_INSTALLED}' is an unrelated project, and is never installed. "
            "Leave it out: CORAL's graders get their 'coral' imports without it."
        )
    return wanted


def declared_packages(repository: Path) -> DeclaredPackages:
    """The packages in the first of `requirements.txt`, `pyproject.toml` and `setup.cfg` that names any."""
    notes: list[str] = []
    readers = {"requirements.txt": _in_requirements_txt, "pyproject.toml": _in_pyproject, "setup.cfg": _in_setup_cfg}
    for name, read in readers.items():
        try:
            lines = list(read(repository / name)) if (repository / name).is_file() else []
        except (CoralError, ValueError, configparser.Error, AttributeError, TypeError) as error:
            notes.append(f"{name} could not be read, so add its packages to 'requirements': {error}")
            continue
        packages = [line for line in lines if package_name(line) and not _LOCAL_SOURCE.match(line)]
        if others := text.one_line(", ".join(line for line in lines if line not in packages), 300):
            notes.append(f"Left out of 'requirements', as they name no package: {others}")
        if packages:
            return DeclaredPackages(tuple(dict.fromkeys(packages)), (f"The requirements are from {name}.", *notes))
    if (repository / "setup.py").is_file():
        notes.append("setup.py was not run, so add the packages that it names to 'requirements'.")
    return DeclaredPackages((), tuple(notes))


def _in_requirements_txt(file: Path, included_by: tuple[Path, ...] = ()) -> Iterator[str]:
    if file.resolve() in included_by:
        return
    for line in requirement_lines(read_text(file)):
        if included := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", line):
            yield from _in_requirements_txt(file.parent / included[1], (*included_by, file.resolve()))
        else:
            yield line


def _in_pyproject(file: Path) -> Iterator[str]:
    settings = tomllib.loads(read_text(file))
    yield from map(str.strip, settings.get("project", {}).get("dependencies", ()))
    # Poetry writes versions in a syntax of its own, so only the names carry over.
    yield from (name for name in settings.get("tool", {}).get("poetry", {}).get("dependencies", ()) if name != "python")


def _in_setup_cfg(file: Path) -> Iterator[str]:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#",))
    parser.read_string(read_text(file))
    yield from filter(None, map(str.strip, parser.get("options", "install_requires", fallback="").split("\n")))
