"""What an agent said and did, as JSON lines in one form for every brand."""

import json
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coral_mcp import text
from coral_mcp.gateway.meter import ReportedUsage

MAX_TEXT = 20_000
MAX_FILE = 256 << 20

EntryKind = Literal[
    "prompt", "conversation", "text", "thinking", "tool_call", "tool_result", "error", "stderr", "status"
]


@dataclass(frozen=True)
class TranscriptEntry:
    kind: EntryKind
    text: str
    """For `conversation`, the CLI's own id. For `tool_call`, the arguments as JSON."""
    tool: str = ""
    failed: bool = False
    status: int | None = None
    """On an `error`: the HTTP status of a failed model request, where the CLI shows it."""
    usage: ReportedUsage | None = None
    """On a `status` entry."""
    ends_turn: bool = False
    """The model is done, although the CLI may stay to wait for its background commands."""


class Transcript:
    def __init__(self, file: Path, token: str, on_write: Callable[[], None] = lambda: None) -> None:
        self._on_write = on_write
        self._file = file
        self._token = token
        self._conversation = ""

    def add(self, entries: Iterable[TranscriptEntry]) -> None:
        """Blocks. A full file becomes `NAME.jsonl.1`, in place of the one before."""
        self._file.parent.mkdir(exist_ok=True)
        with self._file.open("ab") as stream:
            if not self._at_line_start(stream.tell()):
                stream.write(b"\n")
            stream.writelines(self._line(entry).encode() for entry in entries if self._is_new(entry))
            full = stream.tell() > MAX_FILE
        if full:
            self._file.replace(f"{self._file}.1")
        self._on_write()

    def _at_line_start(self, end: int) -> bool:
        """A kill or a full disk can leave half a line, which the next entry must not be appended to."""
        with self._file.open("rb") as stream:
            stream.seek(max(end - 1, 0))
            return stream.read(1) in (b"", b"\n")

    def _is_new(self, entry: TranscriptEntry) -> bool:
        """Some CLIs repeat the conversation's id at every step."""
        known = self._conversation
        self._conversation = {"conversation": entry.text, "prompt": ""}.get(entry.kind, known)
        return entry.kind != "conversation" or entry.text != known

    def redact(self, output: str) -> str:
        """Transcripts and events get shared, and an agent that prints its environment prints its token."""
        return output.replace(self._token, "[token]")

    def _line(self, entry: TranscriptEntry) -> str:
        content = text.cut(text.storable(self.redact(entry.text)), MAX_TEXT)
        extras = {"tool": text.one_line(entry.tool), "failed": entry.failed}
        fields = {"time": round(time.time(), 3), "kind": entry.kind, "text": content}
        return json.dumps(fields | {key: value for key, value in extras.items() if value}) + "\n"
