"""Runs submitted code on request. That code can take this process over, so the host trusts none of its replies.

A module that is already loaded hides a submitted file of the same name. So `traceback` and `command` are imported
only when needed: they would load modules with likely names, such as `tokenize`.
"""

from __future__ import annotations

import errno
import importlib
import os
import stat
import sys
import time

from coral_mcp.guest import project, values
from coral_mcp.guest.frames import Header, HostConnection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MTIME = int(time.time())
"""All files get the same time, so that what `make` rebuilds does not depend on the order in which they arrive."""


def main() -> None:
    host, root = HostConnection(), os.getcwd()
    sys.dont_write_bytecode = True
    # As in the processes that it starts: after the standard library, and before installed packages.
    installed = next((index for index, path in enumerate(sys.path) if path.endswith("site-packages")), len(sys.path))
    sys.path[installed:installed] = [folder for folder in project.set_import_path(root) if folder != root]
    host.send({"op": "ready"})
    last = ""
    while True:
        request, payload = host.receive()
        if last == "files" != request["op"]:
            project.link_node_modules(root)
        last = request["op"]
        try:
            reply = _handle(request, payload, root)
        except BaseException as error:  # noqa: BLE001 - whatever submitted code raises is its result.
            reply = _error_reply(error, root)
        host.send(*reply)


def _handle(request: Header, payload: bytes, root: str) -> tuple[Header, bytes]:
    if request["op"] == "files":
        write_files(root, request, payload)
        return {"op": "done"}, b""
    if request["op"] == "run":
        from coral_mcp.guest import command

        return command.run(request, payload, root)
    if request["op"] in ("save", "restore"):
        from coral_mcp.guest import checkpoint

        return checkpoint.handle(request, payload, os.path.dirname(root))
    if request["op"] in ("list", "piece"):
        from coral_mcp.guest import artifacts

        return {"op": "value"}, artifacts.handle(request, root)
    function = _load(request["target"], root)
    if request["op"] == "load":
        return {"op": "done"}, b""
    args, kwargs = values.decode(payload)
    return {"op": "value"}, values.encode(function(*args, **kwargs))


def write_files(root: str, request: Header, payload: bytes) -> None:
    """Write one batch of submitted files. A large file comes in pieces, in order. The host has checked the paths."""
    rest = memoryview(payload)
    for name, mode, size in request["files"]:
        path, piece, rest = f"{root}/{name}", rest[:size], rest[size:]
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if stat.S_ISLNK(mode):
            os.symlink(bytes(piece), path)
        else:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
            with open(os.open(path, flags, mode & 0o777), "ab") as file:
                file.write(piece)
        os.utime(path, (_MTIME, _MTIME), follow_symlinks=False)


def add_to_path(folder: str, reserved: set[str]) -> None:
    """Put a folder first on the import path. Its files cannot replace the `reserved` standard modules."""
    for name in reserved.intersection(entry.partition(".")[0] for entry in os.listdir(folder)):
        importlib.import_module(name)
    sys.path.insert(0, folder)


def _load(target: str, root: str) -> Any:
    if root not in sys.path:
        add_to_path(root, reserved={"typing"})
    module, _, names = target.partition(":")
    module = module.removesuffix(".py").replace("/", ".")
    top, src = module.partition(".")[0], f"{root}/src"
    if src not in sys.path and _has_module(src, top) and not _has_module(root, top):
        add_to_path(src, reserved={"typing"})
    found = importlib.import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    return found


def _has_module(folder: str, name: str) -> bool:
    from importlib.machinery import PathFinder

    spec = PathFinder.find_spec(name, [folder])
    # A plain folder counts only under src/. At the top, it is more likely to hold data than to be a namespace package.
    return spec is not None and (spec.origin is not None or folder.endswith("/src"))


def _error_reply(error: BaseException, root: str) -> tuple[Header, bytes]:
    """The traceback starts at the first frame of submitted code."""
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    own = [index for index, frame in enumerate(frames) if frame.filename.startswith(root + os.sep)]
    lines = traceback.format_exception_only(type(error), error)
    if own:
        lines = ["Traceback (most recent call last):\n", *traceback.format_list(frames[own[0] :]), *lines]
    reply = {"op": "error", "limit": limit_behind(error)}
    return reply, "".join(lines).replace(root + os.sep, "").encode(errors="replace")


def limit_behind(error: BaseException) -> str | None:
    """The name of the resource limit that probably caused an exception, if one did."""
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError) or number == errno.ENOMEM:
        return "memory"
    if number in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
        return "disk"
    if number == errno.EAGAIN or (isinstance(error, RuntimeError) and "new thread" in str(error)):
        return "processes"
    return None
