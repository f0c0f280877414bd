"""Reads an agent's transcript, which may still be growing."""

import json
import os
from dataclasses import dataclass
from typing import BinaryIO

from coral_mcp.store.folder import RunFolder

_BLOCK = 256 * 1024


@dataclass(frozen=True)
class TranscriptLine:
    agent: str
    time: float
    kind: str
    text: str
    tool: str = ""
    failed: bool = False


class TranscriptReader:
    def __init__(self, folder: RunFolder, agent: str) -> None:
        self._file = folder.transcript(agent)
        self._agent = agent
        self._position = 0
        self._inode: int | None = None

    def read(self, latest: int | None = None) -> list[TranscriptLine]:
        """What was added since the last call, or only the `latest` lines of that."""
        try:
            with self._file.open("rb") as stream:
                status = os.fstat(stream.fileno())
                if status.st_ino != self._inode or status.st_size < self._position:  # It was rotated.
                    self._inode, self._position = status.st_ino, 0
                start = self._position if latest is None else self._start_of(stream, status.st_size, latest)
                stream.seek(start)
                whole, newline, _ = stream.read().rpartition(b"\n")
        except FileNotFoundError:
            return []
        self._position = start + len(whole) + len(newline)
        lines = [line for raw in whole.split(b"\n") if (line := self._parse(raw))]
        return lines if latest is None else lines[max(len(lines) - latest, 0) :]

    def _start_of(self, stream: BinaryIO, end: int, count: int) -> int:
        """An offset before the last `count` lines. It may be in mid-line, and that fragment fails to parse."""
        while end > self._position and count >= 0:
            start = max(end - _BLOCK, self._position)
            stream.seek(start)
            count -= stream.read(end - start).count(b"\n")
            end = start
        return end

    def _parse(self, raw: bytes) -> TranscriptLine | None:
        try:
            found = json.loads(raw)
            extras = {key: found[key] for key in ("tool", "failed") if key in found}
            return TranscriptLine(self._agent, found["time"], found["kind"], found["text"], **extras)
        except (ValueError, LookupError, TypeError):  # Cut short by a kill.
            return None
