"""Turns what agents wrote into things that a page can hold without running or loading anything."""

import base64
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from markdown_it import MarkdownIt
from markupsafe import Markup

from coral_mcp import text

MAX_LINES = 4000
MAX_TEXT = 200_000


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
    """The address for an `img`, inside which a browser gives SVG no scripts and no network."""
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode(errors='replace')).decode()}"


@dataclass(frozen=True)
class DiffLine:
    kind: str
    start: str
    changed: str = ""
    end: str = ""


def diff_lines(diff: str) -> list[DiffLine]:
    """Where one line replaces one other, the part that differs is set apart."""
    every = text.printable(text.cut(diff, MAX_TEXT)).removesuffix("\n").split("\n") if diff else []
    raw = every[:MAX_LINES]
    lines = [DiffLine(_kind(line), line) for line in raw]
    kinds = ["", *(line.kind for line in lines), ""]
    for at in range(len(raw) - 1):
        if kinds[at + 1 : at + 3] == ["removed", "added"] and kinds[at] != "removed" and kinds[at + 3] != "added":
            lines[at : at + 2] = _marked(raw[at], raw[at + 1])
    cut = [DiffLine("hunk", f"[... {len(every) - len(raw):,} more lines cut ...]")] if len(every) > len(raw) else []
    return lines + cut


def _kind(line: str) -> str:
    if line.startswith(("--- a/", "+++ b/", "--- /dev/null", "+++ /dev/null")):
        return "file"
    return {"+": "added", "-": "removed", "@": "hunk"}.get(line[:1], "same")


def _shared(one: str, other: str) -> int:
    differing = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differing, min(len(one), len(other)))


def _marked(old: str, new: str) -> list[DiffLine]:
    start = 1 + _shared(old[1:], new[1:])
    end = _shared(old[start:][::-1], new[start:][::-1])
    return [
        DiffLine(kind, line[:start], line[start : len(line) - end], line[len(line) - end :])
        for kind, line in (("removed", old), ("added", new))
    ]


# Shortens scores for display, but never so far that two records or leaders look the same.


DIGITS = 6
ALL_DIGITS = 17
_LONG_NUMBER = re.compile(r"(?<![\w.])-?\d{1,16}\.\d{7,}(?:e[-+]\d\d?)?(?!\w|\.\d)")


class ScoreFormat:
    def __init__(self, rivals: Iterable[float]) -> None:
        self._rivals = sorted(rivals)

    def __call__(self, score: float | None, least: int = DIGITS) -> str:
        """With the fewest significant digits that tell it from its nearest rivals. Whole digits are all kept."""
        if score is None:
            return text.score(score)
        below, above = bisect_left(self._rivals, score), bisect_right(self._rivals, score)
        nearest = [*self._rivals[max(below - 1, 0) : below], *self._rivals[above : above + 1]]
        whole = len(f"{abs(score):.0f}")
        for digits in range(max(least, whole) if whole < ALL_DIGITS else least, ALL_DIGITS):
            rounded = f"{score:.{digits}g}"
            if all(f"{rival:.{digits}g}" != rounded for rival in nearest):
                return text.score(float(rounded))
        return text.score(score)

    def within(self, sentence: str) -> str:
        """For an event or caveat, which was written with every digit."""
        return _LONG_NUMBER.sub(lambda number: self(float(number[0])), sentence)


def metric(value: object) -> str:
    return ScoreFormat(())(value) if isinstance(value, float) else str(value)


# Plotly's JavaScript bundle, from the installed package, so that charts need no network.


@cache
def plotly_script() -> str:
    # Importing Plotly is slow, and most runs never draw a chart.
    from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

    script: str = get_plotlyjs()
    return script
