"""Turns a Python project's lock file or manifests into input for `uv pip install`. None of its code is run.

The project is never installed. An editable stand-in takes its place: a wheel with its name, version and entry points,
which adds the code in the sandbox to the import path. It also satisfies any package that depends on the project.
"""

import ast
import configparser
import io
import json
import posixpath
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from coral_mcp.errors import CoralError
from coral_mcp.guest import build_in_place
from coral_mcp.sandbox.launcher import output_tail
from coral_mcp.sandbox.protocol import FileContents
from coral_mcp.task.requirements import NEVER_INSTALLED, package_name, requirement_lines
from coral_mcp.workspace.diff import FileSet

_TEST_GROUPS = ("test", "tests", "testing")
_INDEX_OPTION = re.compile(r"(-i|--index-url|--extra-index-url)\b")
_PTH = 'import os, sys; sys.path[-1:-1] = filter(None, os.environ.get("CORAL_IMPORT_PATH", "").split(os.pathsep))\n'
"""Just before site-packages, so after the standard library."""

Table = dict[str, Any]


def install_files(files: Sequence[str], seed: FileSet) -> tuple[FileContents, tuple[str, ...]]:
    """`requirements.txt`, `overrides.txt` and the wheels that they name; and the seed's folders to import from."""
    requirements: list[str] = []
    projects: dict[str, Table] = {}
    for file in files:
        try:
            requirements += _requirements(file, seed, projects)
        except (ValueError, SyntaxError, LookupError, TypeError, AttributeError, configparser.Error) as error:
            raise CoralError(f"Cannot read {file}, or a manifest beside it: {error!r}. Fix that file.") from error
    projects = projects or {"": _manifest("", seed)}
    overrides, wheels = [f'{NEVER_INSTALLED}; sys_platform == "never"'], {}
    for index, (folder, manifest) in enumerate(projects.items()):
        name, wheel_name, wheel = _stand_in(manifest, builds=folder if index == 0 else None)
        wheels[wheel_name] = wheel
        requirements += [name, *manifest.get("build-system", {}).get("requires", ())]
        overrides += [f"{name} @ ./{wheel_name}", *_uv(manifest).get("override-dependencies", ())]
    texts = {"requirements.txt": "\n".join(requirements), "overrides.txt": "\n".join(overrides)}
    contents = (*((name, content.encode()) for name, content in texts.items()), *wheels.items())
    return contents, tuple(each for folder in projects for each in _import_folders(folder, seed))


def _requirements(file: str, seed: FileSet, projects: dict[str, Table]) -> Iterable[str]:
    """Adds the projects that it reads to `projects`, by folder."""
    if file.endswith(".txt"):
        return _listed(file, seed)
    folder = posixpath.dirname(file)
    manifest = projects[folder] = _manifest(folder, seed)
    indexes = [f"--extra-index-url {index['url']}" for index in _uv(manifest).get("index", ())]
    extras = manifest["project"].get("optional-dependencies", {})
    groups = manifest.get("dependency-groups", {})
    wanted = [name for name in _TEST_GROUPS if name in extras or name in groups] or ["dev"]
    extras, groups = [name for name in wanted if name in extras], [name for name in wanted if name in groups]
    if not file.endswith("uv.lock"):
        if _uv(manifest).get("sources"):
            raise CoralError(f"{file} has [tool.uv.sources]. Run 'uv lock', and name uv.lock under 'dependencies'.")
        own = f"{manifest['project']['name']}[{','.join(extras)}]"
        return [*indexes, *_expand([own, *({"include-group": name} for name in groups)], manifest, set())]
    options = [*(f"--extra={name}" for name in extras), *(f"--group={name}" for name in groups)]
    for package in tomllib.loads(_text(file, seed)).get("package", ()):
        source = package["source"]
        if local := source.get("editable") or source.get("directory") or source.get("virtual"):
            member = posixpath.relpath(posixpath.join(folder, local)).removesuffix(".")
            if _join(member, "pyproject.toml") not in seed.files and _join(member, "setup.py") not in seed.files:
                raise CoralError(f"{file} needs the folder {local}, which is not in the seed. Widen the task's 'seed'.")
            projects[member] = _manifest(member, seed)
            options.append(f"--no-emit-package={package['name']}")
    return [*indexes, _export(seed.read(_join(folder, "pyproject.toml")), seed.read(file), tuple(options))]


@lru_cache(maxsize=16)
def _export(manifest: bytes, lock: bytes, options: tuple[str, ...]) -> str:
    """Versions and hashes without addresses, so that the user's own index serves them."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pyproject.toml").write_bytes(manifest)
        Path(folder, "uv.lock").write_bytes(lock)
        fixed = ["--frozen", "--offline", "--no-cache", "--no-config", "--no-header", "--no-annotate", "--color=never"]
        command = [find_uv_bin(), "export", *fixed, *options]
        done = subprocess.run(command, cwd=folder, env={"UV_PYTHON": sys.executable}, capture_output=True, check=False)
    if done.returncode:
        raise CoralError(f"Cannot read uv.lock. Run 'uv lock' in the seed. uv said:\n{output_tail(done.stderr)}")
    return done.stdout.decode()


def _expand(entries: Iterable[str | Table], manifest: Table, seen: set[tuple[str, str]]) -> Iterator[str]:
    """Replace each reference to a group, or to the project itself, by what that lists."""
    project = manifest["project"]
    for entry in entries:
        if not isinstance(entry, str):
            lists = {("group", entry["include-group"]): manifest["dependency-groups"][entry["include-group"]]}
        elif package_name(entry) == package_name(project["name"]):
            extras = re.findall(r"[\w.-]+", entry.partition("[")[2].partition("]")[0])
            lists = {("extra", name): project.get("optional-dependencies", {}).get(name, ()) for name in extras}
            lists["extra", ""] = project.get("dependencies", ())
        else:
            yield entry
            continue
        for key in sorted(lists.keys() - seen):
            seen.add(key)
            yield from _expand(lists[key], manifest, seen)


def _listed(file: str, seed: FileSet, included_by: tuple[str, ...] = ()) -> Iterator[str]:
    for line in requirement_lines(_text(file, seed)):
        if included := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", line):
            if (other := _join(posixpath.dirname(file), included[1])) not in seed.files:
                raise CoralError(f"{file} includes {other}, which is not in the seed. Add it, or remove that line.")
            if other not in included_by:
                yield from _listed(other, seed, (*included_by, file))
        elif package_name(line) or _INDEX_OPTION.match(line):  # Not `-e .`, which is the project.
            yield line


def _manifest(folder: str, seed: FileSet) -> Table:
    """Its `pyproject.toml`, with a `project` table from the older formats if it has none."""
    manifest = tomllib.loads(_text(_join(folder, "pyproject.toml"), seed))
    if _join(folder, "setup.py") in seed.files:
        manifest.setdefault("build-system", {"requires": ["setuptools"]})
    if "project" not in manifest:
        poetry = manifest.get("tool", {}).get("poetry", {})
        found = {**poetry, **_setup_cfg(folder, seed), **_setup_py(folder, seed)}
        # Poetry writes versions in a syntax of its own, so only the names carry over.
        names = [name for name in poetry.get("dependencies", ()) if name != "python"]
        manifest["project"] = {
            "name": found.get("name", "coral-project"),
            "version": found.get("version"),
            "dependencies": found.get("install_requires", names),
            "optional-dependencies": found.get("extras_require", {}),
        }
    return manifest


def _setup_cfg(folder: str, seed: FileSet) -> Table:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#",))
    parser.read_string(_text(_join(folder, "setup.cfg"), seed))
    tables = {name: dict(section) for name, section in parser.items()}
    found: Table = tables.get("metadata", {})
    if listed := tables.get("options", {}).get("install_requires"):
        found["install_requires"] = requirement_lines(listed)
    extras = tables.get("options.extras_require", {})
    return found | {"extras_require": {name: requirement_lines(listed) for name, listed in extras.items()}}


def _setup_py(folder: str, seed: FileSet) -> Table:
    """The arguments of `setup()` that are written out."""
    found = {}
    for node in ast.walk(ast.parse(_text(_join(folder, "setup.py"), seed))):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("setup"):
            for argument in node.keywords:
                with suppress(ValueError):
                    found[argument.arg or ""] = ast.literal_eval(argument.value)
    return found


def _stand_in(manifest: Table, builds: str | None) -> tuple[str, str, bytes]:
    """The project's name, and its wheel's name and content. `builds` is the folder for `coral-build`, if it has it."""
    project = manifest["project"]
    name = package_name(project["name"]) or "coral-project"
    known = re.fullmatch(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?", str(project.get("version")))
    version = known[0] if known else "0.0.0"
    stem = f"{name.replace('-', '_')}-{version}"
    points = {**project.get("entry-points", {}), "console_scripts": dict(project.get("scripts", {}))}
    files = {}
    if builds is not None:
        points["console_scripts"]["coral-build"] = "_coral_build:main"
        files["_coral_project.pth"] = _PTH
        files["_coral_build.py"] = Path(build_in_place.__file__).read_text("utf-8")
        files["_coral_build.json"] = json.dumps({**manifest.get("build-system", {}), "folder": builds})
    about = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "".join(_section(group, entries) for group, entries in points.items()),
        "RECORD": "",
    }
    files |= {f"{stem}.dist-info/{file}": content for file, content in about.items()}
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{file},,\n" for file in files)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for file, content in files.items():
            wheel.writestr(zipfile.ZipInfo(file), content)  # It has a fixed date, so the cache's key does not change.
    return name, f"{stem}-py3-none-any.whl", buffer.getvalue()


def _section(group: str, entries: Mapping[str, str]) -> str:
    return f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())


def _import_folders(folder: str, seed: FileSet) -> Iterator[str]:
    for name in ("src", "lib", "python"):
        inner = _join(folder, name)
        code = re.compile(rf"{re.escape(inner)}/" + (".+" if name == "src" else r"[^/]+/__init__\.py"))
        if f"{inner}/__init__.py" not in seed.files and any(map(code.fullmatch, seed.files)):
            yield inner
    yield folder or "."


def _uv(manifest: Table) -> Table:
    return dict(manifest.get("tool", {}).get("uv", {}))


def _join(folder: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(folder, name))


def _text(path: str, seed: FileSet) -> str:
    return seed.read(path).decode("utf-8-sig", "replace") if path in seed.files else ""
