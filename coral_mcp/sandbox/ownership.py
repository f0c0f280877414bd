"""A root server's folders, for sandboxes that have none of root's power over other users' files."""

import contextlib
import os
import stat
from collections.abc import Collection, Sequence
from pathlib import Path

from coral_mcp.errors import SandboxError
from coral_mcp.sandbox.view import Mount

STAND_IN = 65532
"""The user and group that a root server's containers run as. By convention it is nobody's account."""


def lend(mounts: Sequence[Mount], hidden: Sequence[Path], user: tuple[int, int]) -> None:
    """Make root's folders usable by a container's user."""
    for mount in mounts:
        status = mount.source.stat()
        closed = mount.access == "read_only" and status.st_uid == 0 and not status.st_mode & stat.S_IROTH
        if closed and not any(folder in mount.source.parents for folder in hidden):
            raise SandboxError(f"Containers do not run as root, and so cannot read {mount.path}. Use chmod -R a+rX.")
        if closed or mount.access == "writable":
            _transfer(mount.source, 0, user, hidden)


def take_back(mounts: Sequence[Mount], hidden: Sequence[Path]) -> None:
    """Undo `lend`, for a run that carries on under another back end."""
    for mount in mounts:
        if mount.access != "hidden" and mount.source.stat().st_uid == STAND_IN:
            _transfer(mount.source, STAND_IN, (0, 0), hidden)


def _transfer(root: Path, old: int, new: tuple[int, int], hidden: Collection[Path]) -> None:
    skipped = set(map(str, hidden))
    try:
        for path, folders, files, descriptor in os.fwalk(root):
            folders[:] = [name for name in folders if f"{path}/{name}" not in skipped]
            for name in (*folders, *files):
                if f"{path}/{name}" not in skipped:
                    _chown(name, descriptor, old, new)
        _chown(str(root), None, old, new)
    except (OSError, RecursionError) as error:
        raise SandboxError(f"Cannot give {root} to the sandbox's user: {error}. Run as an ordinary user.") from error


def _chown(name: str, folder: int | None, old: int, new: tuple[int, int]) -> None:
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        # A file with a second name may also lie somewhere that is not the sandbox's.
        if status.st_uid == old and (stat.S_ISDIR(status.st_mode) or status.st_nlink == 1):
            os.chown(name, *new, dir_fd=folder, follow_symlinks=False)
