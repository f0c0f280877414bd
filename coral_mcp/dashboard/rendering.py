"""Renders Markdown, pictures, diffs and scores for the templates. Agents' text must never run or load anything."""

import base64
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from markdown_it import MarkdownIt
from markupsafe import Markup

from coral_mcp import text

MAX_DIFF_LINES = 4000
MAX_TEXT = 200_000
SCORE_DIGITS = 6
_FLOAT_DIGITS = 17
_LONG_NUMBER = re.compile(r"(?<![\w.])-?\d{1,16}\.\d{7,}(?:e[-+]\d\d?)?(?!\w|\.\d)")


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:  # noqa: N802
        return url.lower().startswith(("http://", "https://"))


_MARKDOWN = _Markdown("js-default").disable("image")


def markdown(source: str) -> Markup:
    """Raw HTML stays text, an image becomes a link, and a link can only be to a web page."""
    tokens = _MARKDOWN.parse(text.cut(source, MAX_TEXT))
    for block in tokens:
        block.attrs.pop("style", None)
        for token in block.children or ():
            if token.type == "link_open":
                token.attrs |= {"rel": "noopener noreferrer", "target": "_blank", "title": token.attrs["href"]}
    return Markup(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {}))


def picture(svg: str) -> str:
    """A data URL for an `<img>`. There, a browser runs none of an SVG's scripts and loads none of its links."""
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode(errors='replace')).decode()}"


@dataclass(frozen=True)
class DiffLine:
    """The line is `start + changed + end`, with `changed` highlighted. `kind` is its CSS class."""

    kind: str
    start: str
    changed: str = ""
    end: str = ""


def diff_lines(diff: str) -> list[DiffLine]:
    """Where one line replaces one other, the part that differs is highlighted."""
    all_lines = text.printable(text.cut(diff, MAX_TEXT)).removesuffix("\n").split("\n") if diff else []
    raw = all_lines[:MAX_DIFF_LINES]
    lines = [DiffLine(_line_kind(line), line) for line in raw]
    kinds = ["", *(line.kind for line in lines), ""]
    for at in range(len(raw) - 1):
        if kinds[at + 1 : at + 3] == ["removed", "added"] and kinds[at] != "removed" and kinds[at + 3] != "added":
            lines[at : at + 2] = _highlight_difference(raw[at], raw[at + 1])
    if omitted := len(all_lines) - len(raw):
        lines.append(DiffLine("hunk", f"[... {omitted:,} more lines cut ...]"))
    return lines


def _line_kind(line: str) -> str:
    if line.startswith(("--- a/", "+++ b/", "--- /dev/null", "+++ /dev/null")):
        return "file"
    return {"+": "added", "-": "removed", "@": "hunk"}.get(line[:1], "same")


def _common_prefix_length(one: str, other: str) -> int:
    differing = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differing, min(len(one), len(other)))


def _highlight_difference(old: str, new: str) -> list[DiffLine]:
    start = 1 + _common_prefix_length(old[1:], new[1:])
    end = _common_prefix_length(old[start:][::-1], new[start:][::-1])
    return [
        DiffLine(kind, line[:start], line[start : len(line) - end], line[len(line) - end :])
        for kind, line in (("removed", old), ("added", new))
    ]


class ScoreFormat:
    """Rounds scores for display, but keeps enough digits to tell each from the `notable` scores."""

    def __init__(self, notable: Iterable[float]) -> None:
        self._notable = sorted(notable)

    def __call__(self, score: float | None, min_digits: int = SCORE_DIGITS) -> str:
        """Use at least `min_digits` significant digits, and never round the integer part."""
        if score is None:
            return text.score(score)
        below, above = bisect_left(self._notable, score), bisect_right(self._notable, score)
        nearest = [*self._notable[max(below - 1, 0) : below], *self._notable[above : above + 1]]
        integer_digits = len(f"{abs(score):.0f}")
        if integer_digits < _FLOAT_DIGITS:
            min_digits = max(min_digits, integer_digits)
        for digits in range(min_digits, _FLOAT_DIGITS):
            rounded = f"{score:.{digits}g}"
            if all(f"{other:.{digits}g}" != rounded for other in nearest):
                return text.score(float(rounded))
        return text.score(score)

    def within(self, sentence: str) -> str:
        """Round the long numbers in the text of an event or a caveat."""
        return _LONG_NUMBER.sub(lambda number: self(float(number[0])), sentence)


def metric(value: object) -> str:
    return ScoreFormat(())(value) if isinstance(value, float) else str(value)


@cache
def plotly_script() -> str:
    """Plotly's JavaScript bundle, from the installed package, so that charts need no network."""
    # Importing Plotly is slow, and most runs never draw a chart.
    from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

    script: str = get_plotlyjs()
    return script
