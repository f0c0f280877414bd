"""Finds a program on the host's PATH, and the files that a sandbox needs to run it."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from coral_mcp import text
from coral_mcp.errors import SandboxError
from coral_mcp.sandbox import cache
from coral_mcp.sandbox.protocol import Environment, Program


def add(environment: Environment, programs: Iterable[Program]) -> Environment:
    commands: dict[str, Path] = {}
    for program in programs:
        commands |= _commands(program)
    return with_commands(environment, commands) if commands else environment


def with_commands(environment: Environment, commands: dict[str, Path]) -> Environment:
    """Put these files on the PATH, under these names."""
    links = _link_folder(commands)
    needed = [links, *(path for file in commands.values() for path in _files_needed(file))]
    return dataclasses.replace(
        environment, path=(*environment.path, str(links)), read_only=(*environment.read_only, *dict.fromkeys(needed))
    )


def check(programs: Iterable[Program]) -> None:
    """Raise `SandboxError` for one that is not on this machine's PATH, or whose Node is too old."""
    for program in programs:
        _commands(program)


def _commands(program: Program) -> dict[str, Path]:
    """The program, and the interpreter that its first line names."""
    file = _find(program.command)
    if file is None:
        raise SandboxError(f"'{program.command}' is not on this machine's PATH. {program.hint}")
    commands = {Path(program.command).name: file}
    if _interpreter(file) == "node":
        if (node := _find("node")) is None:
            raise SandboxError(f"'{program.command}' needs 'node', which is not on this machine's PATH. Install Node.")
        _check_node(program.command, file, node)
        commands["node"] = node
    return commands


def _check_node(command: str, file: Path, node: Path) -> None:
    """On an older Node than its package asks for, a CLI fails with a syntax error, or only in the middle of a turn."""
    package = _npm_package(file)
    engines = _manifest(package).get("engines") if package else None
    wanted = str(engines.get("node", "")) if isinstance(engines, dict) else ""
    oldest = min(_version(alternative) for alternative in wanted.split("||"))
    if not oldest:
        return
    try:
        found = subprocess.run([node, "--version"], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise SandboxError(f"'{command}' needs Node, and {node} does not run. Install Node again.") from error
    if _version(found) < oldest:
        raise SandboxError(
            f"'{command}' needs Node {'.'.join(map(str, oldest))} or later, and {node} is {text.one_line(found, 40)}. "
            "Put a newer Node first on your PATH, or use --sandbox docker, where CLIs bring their own."
        )


def _version(written: str) -> tuple[int, ...]:
    """A version, or the lower bound of an npm range such as `>=20.1 <23`. Empty if there is none."""
    found = re.match(r"[\s>=^~v]*(\d+(?:\.\d+)*)", written)
    return tuple(map(int, found[1].split("."))) if found else ()


def _find(command: str) -> Path | None:
    found = shutil.which(command)
    return Path(found).resolve() if found else None


def _interpreter(file: Path) -> str | None:
    with contextlib.suppress(PermissionError), file.open("rb") as content:
        line = content.readline(256)
        if line.startswith(b"#!"):
            names = (Path(word).name for word in os.fsdecode(line[2:]).split() if not word.startswith("-"))
            return next((name for name in names if name != "env"), None)
    return None


def _files_needed(file: Path) -> Iterable[Path]:
    package = _npm_package(file)
    return _with_dependencies(package) if package else [file]


def _npm_package(file: Path) -> Path | None:
    for folder in file.parents:
        holder = folder.parent.parent if folder.parent.name.startswith("@") else folder.parent
        if holder.name == "node_modules":
            return folder
    return None


def _manifest(package: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((package / "package.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def _with_dependencies(package: Path) -> list[Path]:
    """An npm package and those that it uses, among them the one that holds this platform's binary."""
    found = [package]
    for each in found:
        found += [dependency for dependency in _dependencies(each.resolve()) if dependency not in found]
    return found


def _dependencies(package: Path) -> Iterator[Path]:
    manifest = _manifest(package)
    for kind in ("dependencies", "optionalDependencies", "peerDependencies"):
        for name in manifest.get(kind) or ():
            places = (folder / "node_modules" / name for folder in (package, *package.parents))
            if place := next((place for place in places if (place / "package.json").is_file()), None):
                yield place


def _link_folder(commands: dict[str, Path]) -> Path:
    """A folder for PATH that holds these commands and nothing else from their folders."""
    folder = cache.folder(f"programs/{cache.digest(commands)}")
    for name, file in commands.items():
        with cache.writing(), contextlib.suppress(FileExistsError):
            (folder / name).symlink_to(file)
    return folder
