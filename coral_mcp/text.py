"""Makes text from users and agents safe to store and show, and writes quantities for people."""

import difflib
import re
from collections.abc import Iterable, Sequence

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def storable(text: str) -> str:
    """Replace what SQLite and JSON encoders cannot hold."""
    return _UNSTORABLE.sub("\ufffd", text)


def printable(text: str) -> str:
    """Escape control characters, so that the text cannot send commands to a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, limit: int = 200) -> str:
    line = printable(" ".join(text.split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def cut(text: str, limit: int) -> str:
    """Keep both ends of a long text, and mark the gap."""
    if len(text) <= limit:
        return text
    half = max(limit // 2 - 20, 1)
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters cut ...]\n{text[-half:]}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    choices = list(known)
    if near := difflib.get_close_matches(word[:100].lower(), choices, n=1):
        return f"Did you mean '{near[0]}'?"
    more = f", and {len(choices) - 40:,} more" if len(choices) > 40 else ""
    return f"Known: {', '.join(choices[:40])}{more}." if choices else "There are none."


def size(count: float) -> str:
    for unit in ("bytes", "KB", "MB", "GB"):
        if count < 1024 or unit == "GB":
            break
        count /= 1024
    return f"{round(count, 1):g} {unit}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 1):g}s"
    hours, rest = divmod(round(seconds), 3600)
    parts = ((hours, "h"), (rest // 60, "m"), (0 if hours else rest % 60, "s"))
    return "".join(f"{count}{unit}" for count, unit in parts if count)


def interval(ends: Sequence[float]) -> str:
    return f"{ends[0]:.5g} to {ends[1]:.5g}"


def score(value: float | None) -> str:
    """Format a score with every digit, since records can differ in the last one."""
    return "none" if value is None else repr(value).removesuffix(".0")


def dollars(amount: float) -> str:
    """Small amounts keep enough digits not to look free."""
    return f"${amount:.4f}" if 0 < amount < 0.1 and round(amount, 2) != amount else f"${amount:,.2f}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
