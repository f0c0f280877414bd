"""Lists and reads the files that a grading left in the candidate's sandbox, for `grader.keep`."""

from __future__ import annotations

import json
import os

from coral_mcp.guest.frames import Header


def handle(request: Header, root: str) -> bytes:
    if request["op"] == "list":
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names)
        return json.dumps({os.path.relpath(path, root): _size(path, root) for path in paths}).encode()
    with open(os.open(os.path.join(root, request["path"]), os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return os.pread(file.fileno(), request["size"], request["offset"])


def _size(path: str, root: str) -> int | None:
    """None for a pipe, or for a link that leads out of the folder, as one to the task's data does."""
    return os.path.getsize(path) if os.path.isfile(path) and os.path.realpath(path).startswith(root + os.sep) else None
