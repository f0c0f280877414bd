"""Copies a candidate's working folder and HOME out of its sandbox, and into the one that replaces it.

Modes and modification times are kept, so that a build tool finds nothing to do again.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from coral_mcp.guest.frames import Header

_BATCH_BYTES = 1 << 19
_ENTRY_BYTES = 256
_unsent: Iterator[tuple[Header, bytes]] = iter(())


def handle(request: Header, payload: bytes, scratch: str) -> tuple[Header, bytes]:
    global _unsent
    if request["op"] == "restore":
        _restore(scratch, request, payload)
        return {"op": "done"}, b""
    if request["first"]:
        _unsent = _save(scratch)
    return next(_unsent)


def _save(scratch: str) -> Iterator[tuple[Header, bytes]]:
    """Replies for the host, which keeps them for `_restore`. A large file comes in pieces, in order."""
    entries: list[tuple[str, int, int, int, int]] = []
    payload = bytearray()
    for name, found in _walk(scratch, ["work", "home"]):
        for index, piece in enumerate(_pieces(f"{scratch}/{name}", found.st_mode)):
            entries.append((name, found.st_mode, found.st_mtime_ns, index, len(piece)))
            payload += piece
            if len(payload) + _ENTRY_BYTES * len(entries) >= _BATCH_BYTES:
                yield {"op": "saved", "entries": entries, "more": True}, bytes(payload)
                entries, payload = [], bytearray()
    yield {"op": "saved", "entries": entries}, bytes(payload)


def _restore(scratch: str, request: Header, payload: bytes) -> None:
    rest = memoryview(payload)
    for name, mode, modified, index, size in request["entries"]:
        path, piece, rest = f"{scratch}/{name}", rest[:size], rest[size:]
        os.makedirs(path if stat.S_ISDIR(mode) else os.path.dirname(path), exist_ok=True)
        if stat.S_ISLNK(mode):
            if os.path.lexists(path):
                os.unlink(path)
            os.symlink(bytes(piece), path)
        else:
            if index:
                os.chmod(path, 0o600)  # The piece before may have made it read-only.
            if stat.S_ISREG(mode):
                with open(path, "ab" if index else "wb") as file:
                    file.write(piece)
            os.chmod(path, stat.S_IMODE(mode))
        os.utime(path, ns=(modified, modified), follow_symlinks=False)


def _walk(scratch: str, names: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    """A folder comes after its contents, since writing those changes its time. Mounted data is left out."""
    device = os.stat(scratch).st_dev
    for name in names:
        path = f"{scratch}/{name}"
        found = os.lstat(path)
        if found.st_dev != device:
            continue
        if stat.S_ISDIR(found.st_mode):
            yield from _walk(scratch, [f"{name}/{entry}" for entry in os.listdir(path)])
        if stat.S_IFMT(found.st_mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
            yield name, found


def _pieces(path: str, mode: int) -> Iterator[bytes]:
    """There is always one."""
    if not stat.S_ISREG(mode):
        yield os.readlink(os.fsencode(path)) if stat.S_ISLNK(mode) else b""
        return
    with open(path, "rb") as file:
        yield file.read(_BATCH_BYTES)
        yield from iter(lambda: file.read(_BATCH_BYTES), b"")
