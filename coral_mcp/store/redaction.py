"""Takes tokens out of what leaves a run. An agent knows its own, and can write it anywhere."""

import re
from pathlib import Path

from coral_mcp.store.snapshots import Snapshots

_TOKEN = r"coral-[a-z]+-[0-9a-f]{40}"
_IN_TEXT, _IN_BYTES = re.compile(_TOKEN), re.compile(_TOKEN.encode())
MARK = "[token removed]"


def redact(words: str) -> str:
    return _IN_TEXT.sub(MARK, words)


class RedactedSnapshots(Snapshots):
    """For reading only."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.altered = False

    def read(self, oid: str) -> bytes:
        data, count = _IN_BYTES.subn(MARK.encode(), super().read(oid))
        self.altered |= count > 0
        return data
