"""The reports of common timing tools: which number in each is the result, and which lines are only detail."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple


class Figure(NamedTuple):
    """A number in a tool's report."""

    position: int
    label: str
    pattern: str
    """A value for the option `pattern` that selects it."""
    unit: str = ""
    """Set if the tool does not print the unit after the number."""
    result: bool = True
    """False for the other numbers in the report, such as the minimum or the number of rounds."""


class _Tool(NamedTuple):
    marker: str
    """Text that every report has. It saves searching long output."""
    result: str
    """A pattern whose group `at` is where the result starts, and whose optional group `name` names the benchmark."""
    label: str
    pattern: str
    details: str
    """A pattern for the report's other lines, whose numbers are never the score."""
    unit: str = ""


_CARGO = r"\s+(Compiling|Finished|Running|Downloaded|Locking|Updating) |running \d+ test|test result:|test .* \.\.\. "
_PYTEST = (
    r"[-=]{3}|platform |benchmark: |rootdir:|configfile:|plugins:|cachedir:|collect|\s+(Outliers|OPS):"
    r"|.*\[ *\d+%\]$|\d+ passed"
)
_TOOLS = (
    _Tool("best of", r"^\d+ loops?, best of \d+: (?P<at>)", "best time", r"best of \d+: (\S+)", r"raw times:|\d+ loop"),
    _Tool("real", r"^real[ \t]+(?P<at>)\d.*\nuser\s", "real", r"^real\s+(\S+)", r"(user|sys)\s", "s"),
    _Tool(" real ", r"^ +(?P<at>)\S+ real +\S+ user +\S+ sys$", "real", r"(\S+) real ", r" +\d+  [a-z]", "s"),
    _Tool("% cpu ", r"s system \d+% cpu (?P<at>)\S+ total$", "real", r"cpu (\S+) total$", r".*% cpu ", "s"),
    _Tool("elapsed", r"\dsystem (?P<at>)[\d:.]+elapsed", "real", r"(\S+)elapsed", r"\d+inputs\+"),
    _Tool("(wall clock)", r"^\tElapsed \(wall clock\).*: (?P<at>)", "real", r"wall clock.*: (\S+)", r"\t"),
    _Tool(
        "Time (",
        r"^Benchmark #?(?P<name>\d+)\b.*\n(?:(?!Benchmark ).*\n)*?  Time \(.*?\): +(?P<at>)",
        "mean time of benchmark NAME",
        r"^Benchmark #?NAME\b[\s\S]*?Time \(.*?\): +(\S+)",
        r"Benchmark #?\d|  Range \(|  .* ran$|.* times (faster|slower) than ",
    ),
    _Tool(
        "ns/op",
        r"^(?P<name>Benchmark\S*?)(?P<suffix>-\d+)?\s+\d+\s+(?P<at>)\S+ ns/op",
        "NAME",
        r"^NAME(?:-\d+)?\s+\d+\s+(\S+) ns/op",
        r"(goos|goarch|pkg|cpu|go): |ok\s|\?\s|Benchmark|--- |=== |coverage:",
    ),
    _Tool(
        "CPU   Iterations",
        r"^(?P<name>\S+) +(?P<at>)\S+ [num]?s +\S+ [num]?s +\d+\b",
        "NAME",
        r"^NAME +(\S+) [num]?s ",
        r"Run on \(|  L\d |Load Average: ",
    ),
    _Tool("bench:", r"^test (?P<name>\S+) +\.\.\. bench: +(?P<at>)", "NAME", r"^test NAME .*bench: +(\S+)", _CARGO),
    _Tool(
        "time:   [",
        r"^(?P<name>\S(?:.*?\S)??)\s+time:   \[\S+ \S+ (?P<at>)\S+ \S+ \S+ \S+\]",
        "NAME",
        r"^NAME\s+time: +\[\S+ \S+ (\S+)",
        rf"{_CARGO}|Benchmarking |\s*(change|thrpt|time):|Found \d+ outliers|  \d+ \(|(slope|mean|median) +\[|\S+$",
    ),
)


def figures(text: str) -> tuple[list[Figure], list[str]]:
    """The figures of every report in the text, and patterns for the lines of detail that those tools print."""
    found = list(_pytest_benchmark(text))
    details = [_PYTEST] if found else []
    for tool in _TOOLS:
        matches = list(re.finditer(tool.result, text, re.MULTILINE)) if tool.marker in text else []
        details += [tool.details] if matches else []
        # Go appends the number of processors, which is part of a name only where it differs between lines.
        suffixes = {match.groupdict().get("suffix") for match in matches}
        for match in matches:
            name = match.groupdict().get("name", "") + (match.groupdict("")["suffix"] if len(suffixes) > 1 else "")
            label, pattern = tool.label.replace("NAME", name), tool.pattern.replace("NAME", re.escape(name))
            found.append(Figure(match.start("at"), label, pattern, tool.unit))
    return found, details


def _pytest_benchmark(text: str) -> Iterator[Figure]:
    """The unit is in the table's heading, and it changes with the speed. The mean is the result."""
    for table in re.finditer(r"^Name \(time in (\w+)\) +(.*)\n-+\n((?:(?!--).+\n)+)", text, re.MULTILINE):
        columns = re.findall(r"(\w+)(?: \((\S+)\))?", table[2])
        names = [name for name, _ in columns]
        result = next((name for name in ("Mean", "Median", "Min") if name in names), names[0])
        for row in re.finditer(r"^(\S.*?)(  .*)", table[3], re.MULTILINE):
            cells = re.finditer(r"(?<= )[^\s(]\S*", row[2])
            for index, ((name, unit), cell) in enumerate(zip(columns, cells)):  # noqa: B905 - Python 3.9.
                unit = "" if name in ("Outliers", "Rounds", "Iterations") else unit or table[1]
                unit = "ops/s" if name == "OPS" and unit == table[1] else unit
                pattern = rf"^{re.escape(row[1])}(?: +\S+(?: \(\S+\))?){{{index}}} +(\d\S*)"
                position = table.start(3) + row.start(2) + cell.start()
                yield Figure(position, f"{name} of {row[1]}", pattern, unit, name == result)
