"""One copy of the parts of /etc that a sandbox sees. Each mount adds to the time that bwrap takes to start."""

import os
import shutil
import tempfile
from pathlib import Path

from coral_mcp.sandbox import cache
from coral_mcp.sandbox.mounts import Mount

ETC = Path("/etc")


def as_one_mount(mounts: list[Mount], system: list[Path]) -> list[Mount]:
    """Blocks. The mounts are unchanged if one in /etc is not a system file, or if the copy fails."""
    parts = [each for each in mounts if each.path.parts[1:2] == ("etc",)]
    if not parts or any(each.access != "read_only" or each.path not in system for each in parts):
        return mounts
    try:
        stamps = [(str(each.path), str(each.source), os.stat(each.source).st_ctime_ns) for each in parts]
        if not (copy := cache.folder("etc") / cache.digest(stamps)).is_dir():
            _write(parts, copy)
    except OSError:
        return mounts
    if copy.is_relative_to("/usr"):  # It would be taken for a link, as /bin is.
        return mounts
    return [Mount(ETC, "read_only", copy), *(each for each in mounts if each not in parts)]


def _write(parts: list[Mount], copy: Path) -> None:
    with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
        for part in parts:
            target = Path(scratch, "etc", part.path.relative_to(ETC))
            target.parent.mkdir(parents=True, exist_ok=True)
            if part.source.is_dir():
                shutil.copytree(part.source, target, symlinks=True)
            else:
                shutil.copy2(part.source, target)
        Path(scratch, "etc").rename(copy)
