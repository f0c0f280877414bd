"""Turns bytes into text, on the host and in a grader's sandbox alike. The host's detector names the encoding."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from itertools import islice

from coral_mcp.guest import submission

_WIDE = re.compile(rb"\xff\xfe|\xfe\xff|[^\0]{0,4096}\0")
_BETWEEN_WORDS = re.compile(rb"[\0-/:;]+")
_MAX_SAMPLE = 64 * 1024
_MAX_LINES = 5000
_NAMES = {"cp932": "Shift-JIS", "euc_jis_2004": "EUC-JP", "gb18030": "GBK", "big5hkscs": "Big5", "cp949": "EUC-KR"}
_FIX = "Save it as UTF-8; from a spreadsheet, as CSV UTF-8."


class Unreadable(ValueError):
    """A file cannot be read. The message names the file, the fault and the fix."""


def to_text(raw: bytes, name: str) -> str:
    """Decode, and drop any byte-order mark. Raises `Unreadable` unless the encoding is clear."""
    encodings = _detect(raw)
    if not encodings:
        raise Unreadable(f"{name} is not text. Save it as UTF-8; from a spreadsheet, as CSV.")
    if len(encodings) > 1:
        likely = ", ".join(map(_usual_name, encodings))
        raise Unreadable(f"{name} is not UTF-8, and its encoding is not clear: {likely}, or another. {_FIX}")
    try:
        return raw.decode(encodings[0]).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encodings[0], "replace").count("\n") + 1
        raise Unreadable(f"{name} is in {_usual_name(encodings[0])}, but line {line} is not. {_FIX}") from None


def likeliest_text(raw: bytes) -> str:
    """Decode with the best guess. For text that is only searched, or that was checked when its task loaded."""
    return raw.decode((*_detect(raw), "utf-8")[0], "replace").removeprefix("\ufeff")


def _detect(raw: bytes) -> Sequence[str]:
    if submission.current:
        return submission.current.detect_encoding(_sample(raw))
    from coral_mcp.charsets import detect  # Only the host has this module.

    return detect(_sample(raw))


def _sample(raw: bytes) -> bytes:
    """The words that tell encodings apart. In a whole table, the digits and the repeats drown them out."""
    if _WIDE.match(raw):  # UTF-16 and UTF-32 cannot be cut into words before they are decoded.
        return raw[:_MAX_SAMPLE]
    lines = () if raw.isascii() else islice((line for line in io.BytesIO(raw) if not line.isascii()), _MAX_LINES)
    words = dict.fromkeys(word for line in lines for word in _BETWEEN_WORDS.split(line) if not word.isascii())
    # Without any Latin letters, the detector mistakes a lone accented letter for a Cyrillic or Greek word.
    return b",".join([b"id,label", *words, b""])[:_MAX_SAMPLE]


def _usual_name(encoding: str) -> str:
    return _NAMES.get(encoding) or encoding.upper().replace("CP", "Windows-").replace("ISO", "ISO-")
