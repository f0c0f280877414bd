"""Lays submitted files into a sandbox's scratch folder."""

from __future__ import annotations

import os
import stat

from coral_mcp.guest.frames import Header


def unpack(root: str, header: Header, payload: bytes) -> None:
    """Write a batch of files. The host has checked their paths."""
    view = memoryview(payload)
    for path, mode, size in header["files"]:
        target = os.path.join(root, path)
        data, view = view[:size], view[size:]
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if stat.S_ISLNK(mode):
            os.symlink(bytes(data), target)
        else:
            with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777), "wb") as stream:
                stream.write(data)
