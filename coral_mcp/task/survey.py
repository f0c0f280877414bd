"""Guesses how a repository is measured, from its files alone. Nothing in it is run."""

import re
import shlex
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from coral_mcp.errors import CoralError
from coral_mcp.task.dependencies import declared
from coral_mcp.task.direction import Direction

_MEASURES = ("benchmark", "bench", "evaluate", "eval", "score", "measure", "perf")
_PLACES = ("", "scripts/", "benchmarks/", "benchmark/", "bench/", "tools/")
_RUNNERS = {".py": "python", ".sh": "bash", ".js": "node"}
_FOLDERS = ("tests", "test", "testdata", "spec", "__tests__", "benchmarks", "benchmark", "benches", "bench", "eval")
_TEST_FILES = ("conftest.py", "pytest.ini", "test_*.py", "*_test.py", "*_test.go", "*.test.js", "*.test.ts")
_JUDGING = re.compile(r"bench|eval|scor|measur|perf|test|grade|check|verif|metric", re.IGNORECASE)
_PRINTING = re.compile(r"\b(print|printf|echo|log|write)\b.*", re.IGNORECASE)
_RATE = re.compile(r"throughput|speed.?up|per.sec|/s(ec)?\b", re.IGNORECASE)
_TIME = re.compile(r"time|seconds|elapsed|latency|\b(ms|secs?)\b", re.IGNORECASE)
_MORE = re.compile(r"accura|reward|\b(f1|auc|acc)\b|precision|recall|passed|profit", re.IGNORECASE)
_LESS = re.compile(r"loss|err|cost|cycles|length|distance|size|bytes|perplexity|mse\b|\bmae\b|steps", re.IGNORECASE)
_PYTEST = "python -m pytest -q; test $? -le 1"  # Exit code 1 means only that some tests failed.


@dataclass(frozen=True)
class Toolchain:
    marks: tuple[str, ...]
    program: str
    packages: str = ""
    image: str = ""


_TOOLCHAINS = (
    Toolchain(("Cargo.toml",), "cargo", image="rust:1"),
    Toolchain(("go.mod",), "go", image="golang:1"),
    Toolchain(("*.cpp", "*.cc", "src/*.cpp", "src/*.cc"), "c++", "g++"),
    Toolchain(("*.c", "src/*.c"), "cc", "gcc libc6-dev"),
    Toolchain(("package.json", "*.js"), "node", "nodejs npm"),
)


@dataclass(frozen=True)
class Survey:
    command: str
    pattern: str | None
    direction: Direction
    timed: bool
    requirements: tuple[str, ...]
    protected: tuple[str, ...]
    toolchain: Toolchain | None
    notes: tuple[str, ...]


def survey(root: Path, command: str | None, direction: Direction | None) -> Survey:
    given = "\n".join((command or "").strip().splitlines())
    command = given or _command(root)
    named, packages = _named_files(root, command), declared(root)
    guess, timed = (Direction.MAXIMIZE, False) if command == _PYTEST else _direction(root, command, named)
    notes = [] if given else [f"The command is a guess: {command}"]
    notes += [] if direction else [f"The direction is a guess: {guess}, so {guess.phrase}."]
    if exposed := [name for name in named if not _JUDGING.search(name)]:
        notes.append(f"Agents may edit {', '.join(exposed)}. If that works out the score, add it to 'protected'.")
    requirements = packages.requirements
    if "pytest" in command and not any(re.match(r"pytest(?![\w-])", each) for each in requirements):
        requirements += ("pytest",)
    in_python = bool(re.search(r"\b(python3?|pytest)\b", command))
    toolchain = next((each for each in _TOOLCHAINS if any(_has(root, mark) for mark in each.marks)), None)
    # The repository is not installed, so a package under src/ would not be found.
    prefix = "export PYTHONPATH=src; " if _has(root, "src/*/__init__.py") and "PYTHONPATH" not in command else ""
    return Survey(
        command=prefix + command,
        pattern=r"(\d+) passed" if command == _PYTEST else None,
        direction=direction or guess,
        timed=timed,
        requirements=requirements,
        protected=_protected(root, command, named),
        toolchain=None if in_python else toolchain,
        notes=(*notes, *packages.notes),
    )


def _command(root: Path) -> str:
    for name in _MEASURES:
        for script in (f"{place}{name}{suffix}" for place in _PLACES for suffix in _RUNNERS):
            if (root / script).is_file():
                runner = _RUNNERS[Path(script).suffix]
                return (
                    f"PYTHONPATH=.:src python {script}"
                    if runner == "python" and "/" in script
                    else f"{runner} {script}"
                )
        if re.search(rf"^{name}\s*:(?!=)", _text(root / "Makefile"), re.MULTILINE):
            return f"make -s {name}"
        if re.search(rf'"scripts"\s*:\s*{{[^}}]*"{name}"\s*:', _text(root / "package.json")):
            return f"npm run -s {name}"
    if program := next((name for name in ("train.py", "main.py", "run.py") if (root / name).is_file()), None):
        return f"python {program}"
    if _has(root, "test_*.py") or _has(root, "test*/**/test_*.py"):
        return _PYTEST
    raise CoralError(
        f"{root} has no benchmark or tests that init knows. Name the command that prints the score, "
        'as in --command "python bench.py".'
    )


def _named_files(root: Path, command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    words += [f"{word.replace('.', '/')}.py" for flag, word in pairwise(words) if flag == "-m"]
    paths = [Path(word.rstrip(";")) for word in words if len(word) < 200]
    inside = [path for path in paths if not path.is_absolute() and ".." not in path.parts]
    return list(dict.fromkeys(path.as_posix() for path in inside if (root / path).is_file()))


def _direction(root: Path, command: str, named: list[str]) -> tuple[Direction, bool]:
    """By the words of the last line that prints, since the last number is the score. Also whether it is timed."""
    printed = [match[0] for name in named for match in _PRINTING.finditer(_text(root / name))]
    for line in (*reversed(printed), command):
        for words, direction, timed in (
            (_RATE, Direction.MAXIMIZE, True),
            (_MORE, Direction.MAXIMIZE, False),
            (_TIME, Direction.MINIMIZE, True),
            (_LESS, Direction.MINIMIZE, False),
        ):
            if words.search(line):
                return direction, timed
    return (Direction.MINIMIZE if re.search("bench|perf", command) else Direction.MAXIMIZE), False


def _protected(root: Path, command: str, named: list[str]) -> tuple[str, ...]:
    folders = [f"/{name}/" for name in _FOLDERS if (root / name).is_dir()]
    files = [name for name in named if _JUDGING.search(name)]
    files += [file for tool, file in (("make", "Makefile"), ("npm", "package.json")) if tool in command.split()]
    files += sorted(path.name for path in root.iterdir() if path.is_file() and path.stem.lower() in _MEASURES)
    literal = [re.sub(r"[][*?\\]", r"\\\g<0>", f"/{name}") for name in files]
    found = [*folders, *(name for name in literal if not name.startswith(tuple(folders)))]
    found += [mark for mark in _TEST_FILES if _has(root, mark) or _has(root, f"*/{mark}")]
    # A new conftest.py could change what the tests do.
    return tuple(dict.fromkeys([*found, *(["conftest.py"] if "pytest" in command else [])]))


def _has(root: Path, pattern: str) -> bool:
    return any(root.glob(pattern))


def _text(file: Path) -> str:
    if not file.is_file():
        return ""
    with file.open(encoding="utf-8", errors="replace") as stream:
        return stream.read(200_000)
