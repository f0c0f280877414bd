"""Takes tokens out of what leaves a run. An agent knows its own, and can write it anywhere."""

import re
from pathlib import Path

from coral_mcp.store.snapshots import Snapshots

_TOKEN = r"coral-[a-z]+-[0-9a-f]{40}"
_TOKEN_IN_TEXT, _TOKEN_IN_BYTES = re.compile(_TOKEN), re.compile(_TOKEN.encode())
_TOKEN_REMOVED = "[token removed]"


def redact(words: str) -> str:
    """Remove tokens from text that leaves the run. An agent knows its own, and can write it anywhere."""
    return _TOKEN_IN_TEXT.sub(_TOKEN_REMOVED, words)


class RedactedSnapshots(Snapshots):
    """For reading only. Removes tokens from contents, and sets `altered` if it found one."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.altered = False

    def read(self, oid: str) -> bytes:
        data, count = _TOKEN_IN_BYTES.subn(_TOKEN_REMOVED.encode(), super().read(oid))
        self.altered |= count > 0
        return data
