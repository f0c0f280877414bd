"""Guesses, for `init --from`, how a repository is scored: the command, and which number in its output.

Start at `survey`. It only reads the repository's files, and runs none of them.
"""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.guest.kit import selection
from coral_mcp.guest.kit.readings import OutputStream, Reading
from coral_mcp.task.direction import Direction
from coral_mcp.task.project import (
    BENCHMARK_NAMES,
    Project,
    has,
    has_make_target,
    literal,
    named_files,
    npm_script,
    read_project,
    read_start,
    with_src_on_path,
)

_VALUE = "7.25"
"""A placeholder for the values that a print statement fills in."""
_PLACEHOLDER = re.compile(r"\$?\{[^{}]*\}|\$\(\(.*?\)\)|\$\(.*?\)|\$\w+|%(?:\(\w+\))?[-+ #0-9.,]*l*[dfgeisuv]")
_STATEMENT = re.compile(r"\b(?:print\w*|f?printf|echo|log|cout)\b((?:\"(?:\\.|[^\"\\\n])*\"|[^;\"\n])*)", re.IGNORECASE)
_LITERAL = re.compile(r"\"((?:\\.|[^\"\\])*)\"|'([^']*)'|`([^`]*)`")
_HELD_OUT = re.compile(r"\b(val|valid|validation|test|eval|dev|final)\b")
_RESOURCES = re.compile(r"\b(steps|size|bytes|memory|length)\b")


@dataclass(frozen=True)
class PrintedQuantity:
    reading: Reading
    pattern: str | None
    """Selects it in the script's output. None if the source does not show enough of the line."""


def printed_quantities(name: str, source: str) -> list[PrintedQuantity]:
    """The quantities that a script prints, in the order of its source."""
    found = {}
    for line in _python_lines(source) if name.endswith(".py") else _other_lines(source):
        stream = OutputStream("stdout", line)
        for reading in (each for readings in stream.lines() for each in readings):
            if reading.text.startswith(_VALUE) and not reading.incidental:
                # A line that opens with another value may be printed for each of several benchmarks.
                varies = re.match(rf"\W*{_VALUE}.*{_VALUE}", line[: reading.end])
                pattern = None if varies or not reading.label else selection.pattern_for(stream, reading)
                found[reading.name, reading.unit] = PrintedQuantity(reading, pattern)
    return list(found.values())


def likeliest(found: list[PrintedQuantity], readme: str, *, benchmark: bool) -> list[PrintedQuantity]:
    """The quantities that look most like the score. Several mean that the source does not tell."""

    def rank(each: PrintedQuantity) -> tuple[bool, ...]:
        reading = each.reading
        quality = not reading.timed and not _RESOURCES.search(reading.words)
        named = len(reading.label) > 2 and re.search(rf"[*`]{re.escape(reading.label)}[*`]", readme)
        held_out = _HELD_OUT.search(reading.words)
        return (reading.timed if benchmark else quality, bool(named), quality, bool(held_out))

    measures = [each for each in found if each.reading.direction or re.search(r"\bscore\b", each.reading.words)]
    best = max(map(rank, measures), default=())
    # A time or a size beside a quantity that is not recognised may be only a detail.
    if len(measures) < len(found) and not any(best[:2]):
        return []
    return [each for each in measures if rank(each) == best]


def _python_lines(source: str) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        yield from _other_lines(source)
        return
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    for call in sorted(calls, key=lambda each: each.lineno):
        function = getattr(call.func, "id", getattr(call.func, "attr", ""))
        if function in ("print", "print0"):
            yield " ".join(map(_printed_text, call.args))
        elif function == "info" and call.args:
            yield _filled(_printed_text(call.args[0]))


def _printed_text(node: ast.AST) -> str:
    match node:
        case ast.Constant(value=str(value)):
            return value
        case ast.JoinedStr(values=parts):
            return "".join(map(_printed_text, parts))
        case ast.BinOp(left=left, op=ast.Add(), right=right) if (
            _printed_text(left) + _printed_text(right) != 2 * _VALUE
        ):
            return _printed_text(left) + _printed_text(right)
        case ast.BinOp(left=template, op=ast.Mod()) | ast.Call(func=ast.Attribute(value=template, attr="format")):
            return _filled(_printed_text(template))
    return _VALUE


def _other_lines(source: str) -> Iterator[str]:
    for statement in _STATEMENT.finditer(source):
        literals = list(_LITERAL.finditer(statement[1]))
        if len(literals) > 1:
            continue
        text = "".join(literals[0].groups("")) if literals else statement[1].strip()
        line = _filled(text.replace("\\n", "\n").replace("\\t", "\t"))
        appended = literals and _VALUE not in line and re.match(r"\s*(,|\+|<<)", statement[1][literals[0].end() :])
        yield f"{line} {_VALUE}" if appended else line


def _filled(template: str) -> str:
    return _PLACEHOLDER.sub(_VALUE, template).replace("%%", "%")


_SCRIPT_FOLDERS = ("", "scripts/", "benchmarks/", "benchmark/", "bench/", "tools/")
_RUNNERS = {".py": "python", ".sh": "bash", ".js": "node"}
_PROTECTED_FOLDERS = (
    "tests",
    "test",
    "testdata",
    "spec",
    "__tests__",
    "benchmarks",
    "benchmark",
    "benches",
    "bench",
    "eval",
)
_SCORING_NAME = re.compile(r"bench|eval|scor|measur|perf|test|grade|check|verif|metric", re.IGNORECASE)
_TIMING_TOOLS = re.compile(r"\b(hyperfine|timeit|cargo bench)\b|\s-bench\b|--benchmark-|^(/usr/bin/)?time\s")
_TEST_RUNNERS = re.compile(
    r"\b(pytest|unittest|tox|ctest|jest|vitest|mocha|node --test|(npm|cargo|go|make)( run)?( -s)? (test|check))\b"
)
_PYTEST = "python -m pytest -q; test $? -le 1"  # Exit code 1 means only that some tests failed.


@dataclass(frozen=True)
class ScoreGuess:
    name: str = ""
    pattern: str | None = None
    direction: Direction | None = None
    timed: bool = False
    choices: tuple[PrintedQuantity, ...] = ()
    """What the score may be, where the source does not tell."""


@dataclass(frozen=True)
class Survey:
    command: str
    measure: ScoreGuess
    direction: Direction
    project: Project
    protected: tuple[str, ...]
    counts_tests: bool
    """Whether passing tests is itself the measure."""
    notes: tuple[str, ...]


def survey(root: Path, command: str | None, direction: Direction | None) -> Survey:
    given = "\n".join((command or "").strip().splitlines())
    command = given or _guess_command(root)
    named = named_files(root, command)
    measure = _guess_score(root, command, named, direction)
    guess = measure.direction or (Direction.MINIMIZE if re.search("bench|perf", command) else Direction.MAXIMIZE)
    notes = [] if given else [f"The command is a guess: {command}"]
    notes += _notes(measure, direction or guess, given=direction is not None)
    if exposed := [name for name in named if not _SCORING_NAME.search(name)]:
        notes.append(f"Agents may edit {', '.join(exposed)}. If that works out the score, add it to 'protected'.")
    notes += _script_notes(root, named)
    project = read_project(root, command, exposed, with_settings=True)
    return Survey(
        command=with_src_on_path(root, command),
        measure=measure,
        direction=direction or guess,
        project=project,
        protected=tuple(dict.fromkeys([*_protected(root, command, named), *project.test_patterns])),
        counts_tests=bool(_TEST_RUNNERS.search(command)) and not measure.timed,
        notes=tuple(notes),
    )


def _guess_command(root: Path) -> str:
    for name in BENCHMARK_NAMES:
        scripts = [f"{place}{name}{suffix}" for place in _SCRIPT_FOLDERS for suffix in _RUNNERS]
        for script in (*scripts, f"{name}/run.py", f"{name}s/run.py"):
            if (root / script).is_file():
                runner = _RUNNERS[Path(script).suffix]
                return (
                    f"PYTHONPATH=.:src python {script}"
                    if runner == "python" and "/" in script
                    else f"{runner} {script}"
                )
        if has_make_target(root, name):
            return f"make -s {name}"
        if npm_script(root, name):
            return f"npm run -s {name}"
    if program := next((name for name in ("train.py", "main.py", "run.py") if (root / name).is_file()), None):
        return f"python {program}"
    if has(root, "go.mod") and any("func Benchmark" in read_start(file) for file in root.glob("*_test.go")):
        return "go test -bench ."
    if has(root, "Cargo.toml") and has(root, "benches/*.rs"):
        return "cargo bench"
    if has(root, "test_*.py") or has(root, "test*/**/test_*.py"):
        return _PYTEST
    raise CoralError(
        f"{root} has no benchmark or tests that init knows. Name the command that prints the score, "
        'as in --command "python bench.py".'
    )


def _guess_score(root: Path, command: str, named: list[str], given: Direction | None) -> ScoreGuess:
    """Which of the quantities that the command prints is the score, as far as its scripts' source tells."""
    if command == _PYTEST:
        return ScoreGuess("the number of tests that pass", r"(\d+) passed", Direction.MAXIMIZE)
    if _TIMING_TOOLS.search(command):  # The grader knows their reports.
        return ScoreGuess("the time", direction=Direction.MINIMIZE, timed=True)
    found = [each for name in named for each in printed_quantities(name, read_start(root / name))]
    fitting = [each for each in found if given is None or each.reading.direction in (None, given)]
    readme = "".join(read_start(file) for file in root.glob("README*"))
    likely = likeliest(fitting, readme, benchmark=bool(re.search("bench|perf", command)))
    if len(likely) == 1:
        reading = likely[0].reading
        direction = Direction(reading.direction) if reading.direction else None
        return ScoreGuess(reading.label or f"the number in {reading.unit}", likely[0].pattern, direction, reading.timed)
    ways = {each.reading.direction for each in likely}
    direction = Direction(way) if len(ways) == 1 and (way := ways.pop()) else None
    return ScoreGuess(direction=direction, choices=tuple(each for each in likely if each.pattern))


def _notes(measure: ScoreGuess, direction: Direction, *, given: bool) -> list[str]:
    notes = [f"The score is a guess: {measure.name}."] if measure.name else []
    if measure.choices:
        names = ", ".join(each.reading.label for each in measure.choices)
        notes.append(f"Cannot tell which is the score: {text.one_line(names, 300)}. Choose a 'pattern' in task.yaml.")
    elif not (measure.name or given):
        notes.append("Cannot tell what the command prints. If it is several quantities, validate lists them.")
    if not given and measure.direction:
        notes.append(f"The direction is a guess: {direction}, so {direction.phrase}.")
    elif not given:
        notes.append(f"Cannot tell which way is better. The task says '{direction}', so check that in task.yaml.")
    return notes


def _script_notes(root: Path, named: list[str]) -> list[str]:
    source = "\n".join(read_start(root / name) for name in named)
    notes = [
        f"{module}.py has {function}. Unless agents should edit that file, add it to 'protected'."
        for module, function in re.findall(r"^from (\w+) import .*?\b(eval\w*|score\w*)", source, re.MULTILINE)
        if (root / f"{module}.py").is_file() and module.lower() not in BENCHMARK_NAMES
    ]
    if re.search(r"\bcuda\b", source):
        notes.append("It uses CUDA. Sandboxes have no GPU until task.yaml says 'limits: {gpus: 1}'.")
    if re.search(r"download=True|from_pretrained\(|load_dataset\(|get_kernel\(", source):
        notes.append("It downloads files, and gradings have no network. Fetch them first, and list them under 'data'.")
    return notes


def _protected(root: Path, command: str, named: list[str]) -> tuple[str, ...]:
    folders = [f"/{name}/" for name in _PROTECTED_FOLDERS if (root / name).is_dir()]
    files = [name for name in named if _SCORING_NAME.search(name)]
    files += [file for tool, file in (("make", "Makefile"), ("npm", "package.json")) if tool in command.split()]
    files += sorted(path.name for path in root.iterdir() if path.is_file() and path.stem.lower() in BENCHMARK_NAMES)
    found = [*folders, *(name for name in map(literal, files) if not name.startswith(tuple(folders)))]
    # A new conftest.py could change what the tests do.
    return (*found, *(["conftest.py"] if "pytest" in command else []))
