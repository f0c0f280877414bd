"""Finds the numbers in a command's output, each with its label and unit. Start at `OutputStream`.

The reports of common timing tools come first: for those it is known which number is the result.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from coral_mcp.guest.kit import units


class ToolFigure(NamedTuple):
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


def tool_figures(text: str) -> tuple[list[ToolFigure], list[str]]:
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
            found.append(ToolFigure(match.start("at"), label, pattern, tool.unit))
    return found, details


def _pytest_benchmark(text: str) -> Iterator[ToolFigure]:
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
                yield ToolFigure(position, f"{name} of {row[1]}", pattern, unit, name == result)


# Timestamps, addresses, paths, hashes and the like have digits, but they measure nothing.
_NOT_NUMBERS = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d(?:[T _]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:Z|[-+]\d\d:?\d\d)?)?"
    r"|^\[\d\d:\d\d:\d\d(?:[.,]\d+)?\]|^\d\d:\d\d:\d\d(?:[.,]\d+)?(?= .*\d)|(?<= at )\d\d:\d\d:\d\d"
    r"|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) \w{3} +\d+ [\d:]{8}(?: [A-Z]+)? \d{4}"
    r"|\b\w{2,8}://\S+|(?<!\S)\.{0,2}/\w[^\s/]*/\S*|\.[a-z]{1,3}:\d+(?::\d+)?(?=[:\]])|\b0x[\da-f]+|\b(?:cuda|gpu):\d"
    r"|\b(?=\d[\da-f]*[a-df][\da-f]*\d)[\da-f]{7,}\b|\b\d+(?:st|nd|rd|th)\b"
    r"|(?:(?<=INFO )|(?<=INFO\] )|(?<=DEBUG ))\d\d:\d\d:\d\d(?:[.,]\d+)?|^[IWE]\d{4} [\d:.]+ +\d+ \S+\]"
    r"|^ *\d+/\d+ [-\[\u2501].{0,80}/step|\(mean \u00b1 std\. dev\. of .{0,40}\)"
    r"|\(\d+ runs sampled\)|^\[\d+\](?=\s.*\d)"
)
_WARNING = re.compile(r"Warning: |^warning:|\bWARN(?:ING)?\b|: warning: |^\s+warnings\.warn")
_PROGRESS_BAR = re.compile(r"\d%\||\[\d+:\d\d(?:<[\d:?]+)?, ")
_BUILD_TOOL = re.compile(
    r" +(?:Finished .*target\(s\) in |Running `|Locking \d+ package|Downloaded \d+ crate)|BUILD SUCCESSFUL in "
    r"|\d+ actionable task|(?:Resolved|Prepared|Installed|Uninstalled|Audited) \d+ packages? in "
)
# Whole numbers on such a line describe the input or the machine, as in `Loaded 5000 rows`.
_SETUP_LINE = re.compile(
    r"\W*(?:(?:load(?:ing|ed)|using|running|reading|starting|compiling|building|evaluating"
    r"|(?:training|testing) (?:on|for|with)) [^:=]*$|make(?:\[\d+\])?:|(?:random )?seed[ :=]+\d+$)",
    re.IGNORECASE,
)
_COUNTER = re.compile(
    r"(?:^|[ _])(?:epoch|step|iter|iteration|batch|round|trial|fold|run|generation|gen|episode|^after)$"
)
_UNIT_IN_LABEL = re.compile(r"[(\[](?:in )?([^()\[\]]{1,20})[)\]][\s:=\"']*$")
_UNIT_ENDS_LABEL = re.compile(r"(?:(?<!per)_| in )([num]s|secs?|seconds|[kmg]i?b)[\s:=\"']*$", re.IGNORECASE)
WRAPPER = re.compile(r"(?:tensor|array|np\.\w+|Decimal)\(\[*$")
_WORDS = re.compile(r"\w[\w@^./-]*")
_PROGRESS = re.compile(r"\b(?:progress|done|completed?)\b", re.IGNORECASE)
_SPREAD = re.compile(r"[\s(]*(?:\u00b1|\+/?-|/|(?:out )?of)\s*")
_CHUNK = 1000

_DIRECTIONS = (
    ("maximize", r"throughput|speed ?up|per sec\w*|\w+/s(ec)?|[fqr]ps|[gt]?flops"),
    ("minimize", r"loss|err(or)?s?|bpb|bpc|bits per \w+|perplexity|ppl|nll|r?mse|mae|mape|wer|cer|fid|regret"),
    ("maximize", r"acc|accuracy|reward|return|f1|auc|auroc|r2|precision|recall|bleu|rouge\w*|m?iou|psnr|ssim|ndcg"),
    ("maximize", r"passed|profit|fitness|sharpe"),
    ("minimize", r"time|runtime|took|seconds?|secs?|ms|elapsed|latency|duration|real"),
    ("minimize", r"cost|cycles|length|distance|makespan|size|bytes|memory|steps"),
)
_TIMING = re.compile(rf"\b(?:{_DIRECTIONS[0][1]}|{_DIRECTIONS[4][1]})\b")


class Reading(NamedTuple):
    """A number in a command's output."""

    value: float
    unit: str = ""
    label: str = ""
    column: str = ""
    """Tells apart the numbers on one line that have the same label, or none."""
    stream: str = "stdout"
    start: int = 0
    end: int = 0
    """`start` and `end` are the number's offsets in the stream, without its unit."""
    text: str = ""
    """As printed, with its unit."""
    incidental: bool = False
    """A counter, a spread, a number in a warning or the like, which is the score only if a pattern selects it."""
    progress: bool = False
    """Its line counts epochs or steps."""
    pattern: str = ""
    """A pattern that selects it, if it is from the report of a known benchmark tool."""

    @property
    def name(self) -> str:
        """Equal for two readings of one quantity. Letter case and plurals do not matter."""
        return re.sub(r"(?<=\w\w)s\b", "", self.label.lower()) + self.column

    @property
    def words(self) -> str:
        return re.sub(r"[_.@-]", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.label)).lower()

    @property
    def timed(self) -> bool:
        return "time" in units.dimension(self.unit).split("/") or bool(_TIMING.search(self.words))

    @property
    def direction(self) -> str | None:
        """The direction that its unit or label implies."""
        above, _, below = units.dimension(self.unit).partition("/")
        if below == "time" or above in ("time", "size"):
            return "maximize" if below == "time" else "minimize"
        return next((way for way, words in _DIRECTIONS if re.search(rf"\b(?:{words})\b", self.words)), None)


class OutputStream:
    """Standard output or standard error. Lines are parsed on demand, since the score is near the end."""

    def __init__(self, name: str, text: str, decimal: str | None = None) -> None:
        self.name = name
        self.text = _apply_backspaces(text).replace("\r\n", "\n").replace("\r", "\n").replace("\u2212", "-")
        self.decimal = decimal
        figures, self.details = tool_figures(self.text)
        self._figures = {figure.position: figure for figure in figures}

    def lines(self, start: int = 0, end: int | None = None, matching: str = "") -> Iterator[list[Reading]]:
        """The readings of each line that touches this range and has any, the last line first.

        Lines that do not match `matching` are skipped unparsed. A very long line is read in pieces.
        """
        end = len(self.text) if end is None else end
        limit = min(end + _CHUNK, len(self.text))
        end = stop if (stop := self.text.find("\n", end, limit)) >= 0 else limit
        wanted = re.compile(matching, re.IGNORECASE)
        while end >= start:
            floor = max(end - 4 * _CHUNK, 0)
            begin = self.text.rfind("\n", floor, end) + 1
            if floor and not begin:
                begin = self.text.find(" ", floor, floor + _CHUNK) + 1 or floor
            if wanted.search(self.text, begin, end) and (readings := self._read(self.text[begin:end], begin)):
                yield readings
            end = begin - 1

    def _read(self, printed: str, offset: int) -> list[Reading]:
        line = _NOT_NUMBERS.sub(lambda match: "|" * len(match[0]), printed)
        matches = list(units.NUMBER.finditer(line))
        while len(matches) > 1 and _is_in_label(line, matches[0]):
            del matches[0]
        above = self.text[max(offset - 500, 0) : max(offset - 1, 0)].rpartition("\n")[2]
        noise = any(offset + match.start() in self._figures for match in matches) or self._is_noise(printed, above)
        found: list[Reading] = []
        columns: Counter[str] = Counter()
        done, progress = 0, False
        for index, match in enumerate(matches):
            before = line[done : match.start()][-200:]
            unit, end, before = _unit_of(line, match, before)
            following = matches[index + 1].start() if index + 1 < len(matches) else len(line)
            after = line[end : end + 200]
            label, done = _label(before, after[: max(following - end, 0)], end, last=following == len(line))
            whole = not unit and match[0].replace(",", "").isdigit()
            opens = not found and following < len(line)
            counts = whole and _is_counter(label, after, opens=opens, progress=progress)
            counts = counts or (unit == "%" and bool(_PROGRESS.search(label) if label else progress))
            counts = counts or (not found and _counts_rows(line, above))
            progress = progress or counts
            spread = bool(found and _SPREAD.fullmatch(before))
            incidental = bool(noise or spread or counts or match["word"] or (whole and _SETUP_LINE.match(line)))
            if spread or counts:
                name, column = f"({label})", ""
            else:
                name = label or next((each.label for each in reversed(found) if not each.incidental), "")
                column = "#" * columns[name]
                columns[name] += 1
            value, span = units.number(match, self.decimal), (offset + match.start(), offset + match.end())
            reading = Reading(value, unit, name, column, self.name, *span, line[match.start() : end], incidental)
            if figure := self._figures.get(reading.start):
                reading = reading._replace(label=figure.label, unit=unit or figure.unit, pattern=figure.pattern)
                reading = reading._replace(column="", incidental=not figure.result)
            found.append(reading)
        # Bare numbers are known only by their place, so lines of another shape hold other quantities.
        shape = f"/{columns['']}" if columns[""] > 1 else ""
        return [
            each._replace(progress=progress, column=each.column + ("" if each.label or each.unit else shape))
            for each in found
        ]

    def _is_noise(self, line: str, above: str) -> bool:
        # Python follows a warning with the line of source that caused it.
        quoted = line.startswith("  ") and "Warning: " in above
        if _WARNING.search(line) or quoted or _PROGRESS_BAR.search(line) or _BUILD_TOOL.match(line):
            return True
        return any(re.match(detail, line) for detail in self.details)


def _apply_backspaces(text: str) -> str:
    """Remove backspaces and the characters that they would erase on a terminal."""
    kept: list[str] = []
    for piece in re.split("(\b+)", text):
        kept.append(kept.pop()[: -len(piece)] if piece.startswith("\b") else piece)
    return "".join(kept)


def streams_of(texts: Mapping[str, str], decimal: str | None = None) -> list[OutputStream]:
    streams = [OutputStream(name, text, decimal) for name, text in texts.items()]
    details = [detail for stream in streams for detail in stream.details]
    for stream in streams:  # A tool may report on one stream, and show its progress on the other.
        stream.details = details
    return streams


def _label(before: str, after: str, end: int, *, last: bool) -> tuple[str, int]:
    """The words before a number, or else after it as in `5 passed`; and the offset where the next label may start."""
    phrase = re.split(r"[,;|]", WRAPPER.sub("", before).rstrip(" \t|"))[-1]
    if words := _WORDS.findall(phrase):
        return " ".join(word.rstrip("./-") for word in words), end
    trailing = re.match(r"[ \t]*([^\W\d][\w ./-]*?)(?:[,;|)]|\s+in\s" + (r"|[.!]?\s*$)" if last else ")"), after)
    return (trailing[1], end + trailing.end(1)) if trailing else ("", end)


def _counts_rows(line: str, above: str) -> bool:
    """Whether both lines start with a whole number that has risen, as `print(epoch, loss)` gives."""
    this, last = (re.match(r"\s*(\d{1,18})[\t ]+[-+.\d]", each) for each in (line, above))
    return bool(this and last and int(this[1]) > int(last[1]))


def _is_counter(label: str, after: str, *, opens: bool, progress: bool) -> bool:
    """Whether a whole number is a counter: `epoch 3`, or `[3/10]` or `3:` at the start of a line with more numbers."""
    if label:
        return bool(_COUNTER.search(label.lower())) and not re.search(r"(?:^|[ _])per[ _]", label)
    return bool((opens and after.startswith(": ")) or ((opens or progress) and re.match(r"/\d+[\]:]? ", after)))


def _is_in_label(line: str, match: re.Match[str]) -> bool:
    """Whether the number is part of a label, like the 26 in `time (n=26): 2.6` or the 5 in `Top 5: 93.1`."""
    if line[: match.start()].endswith("=") and line.startswith("):", match.end()):
        return True
    label = " ".join(_WORDS.findall(line[: match.start()])).lower()
    attached = line[match.start() - 1 : match.start()] == " " and line[match.start() - 2].isalpha()
    return attached and match[0].isdigit() and line.startswith(": ", match.end()) and not _COUNTER.search(label)


def _unit_of(line: str, match: re.Match[str], before: str) -> tuple[str, int, str]:
    """The unit, where it ends, and the text before the number without a unit in brackets."""
    if match["parts"] or match["clock"]:
        return "s", match.end(), before
    unit, end = units.unit_after(line, match.end())
    if not unit and (named := _UNIT_IN_LABEL.search(before)) and units.unit(named[1]):
        return named[1], end, before[: named.start()]
    if not unit and (named := _UNIT_ENDS_LABEL.search(before)):
        return named[1], end, before
    return unit or units.unit_after_spread(line, end), end, before
