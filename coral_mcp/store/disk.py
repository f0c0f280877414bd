"""The run's disk: whether its file system can hold a run, and waiting while it is full or failing."""

import errno
import fcntl
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import anyio

from coral_mcp.errors import CoralError
from coral_mcp.log import log

_NETWORK_TYPES = re.compile(
    r"nfs4?|cifs|smb3|smbfs|afpfs|webdav|afs|lustre|gpfs|beegfs|ceph|panfs|wekafs|pvfs2|gfs2|ocfs2|vboxsf"
    r"|fuse\.(sshfs|glusterfs|ceph-fuse|mfs|juicefs|s3fs|gcsfuse|rclone|goofys|seaweedfs|drive)"
)
# Some FUSE clients give no type, and show what they are only in their source.
_NETWORK_SOURCES = re.compile(r"mfs#|sshfs#|mountpoint-s3|blobfuse|s3fs|gcsfuse")
_FIX = "Choose a --run-dir on a local disk. A stopped run's folder can be copied anywhere."
RETRY_SECONDS = 2.0
_FULL_BELOW_BYTES = 1 << 20
_OUTAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EIO)
_OUTAGE_SQLITE_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN)
Result = TypeVar("Result")


def check_file_system(folder: Path) -> None:
    """Raise `CoralError` unless a run in this existing folder would be safe.

    SQLite's write-ahead log needs memory and locks that all processes share, which network file systems do not give.
    """
    if kind := network_file_system(folder):
        raise CoralError(
            f"{folder} is on a network file system ({kind}), where the run's database can be corrupted. {_FIX}"
        )
    try:
        with tempfile.TemporaryDirectory(prefix=".check-", dir=folder) as scratch:
            missing = _missing_feature(Path(scratch))
    except OSError as error:
        raise CoralError(f"Cannot write in {folder}: {error.strerror}. Choose another --run-dir.") from None
    if missing:
        raise CoralError(f"The file system of {folder} does not support {missing}, which a run needs. {_FIX}")


def network_file_system(folder: Path) -> str | None:
    """The type of the folder's file system, if it is a network file system."""
    path = folder.resolve()
    around = [mount for mount in _mounts() if path.is_relative_to(mount[1])]
    # Of several mounts at one place, the last covers the others.
    source, _, kind = max(reversed(around), key=lambda mount: len(mount[1]), default=("", "", ""))
    is_network = _NETWORK_TYPES.fullmatch(kind) or (kind.startswith("fuse") and _NETWORK_SOURCES.match(source))
    return kind if is_network else None


def _mounts() -> Iterator[tuple[str, str, str]]:
    """The source, mount point and type of each."""
    if sys.platform == "linux":
        for line in Path("/proc/self/mounts").read_text(errors="surrogateescape").split("\n")[:-1]:
            source, place, kind = line.split(" ")[:3]
            yield source, re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), place), kind
    else:
        listing = subprocess.run(["/sbin/mount"], capture_output=True, text=True, errors="replace", check=False).stdout
        yield from re.findall(r"^(.*?) on (.*) \((\w+)[^(]*$", listing, re.MULTILINE)


def _missing_feature(scratch: Path) -> str | None:
    with (scratch / "lock").open("a") as first, (scratch / "lock").open() as second:
        try:
            fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(second, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            pass
        except OSError as error:
            return f"file locks ({error.strerror})"
        else:
            return "file locks"
    try:
        with closing(sqlite3.connect(scratch / "db")) as db:
            db.execute("PRAGMA synchronous = OFF")
            if db.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
                return "SQLite's write-ahead log"
            db.execute("CREATE TABLE trial (value)")
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
            raise OSError(None, "No space left on device") from error
        return f"SQLite's write-ahead log ({error})"
    return None


def is_outage(error: BaseException) -> bool:
    """Whether the error comes from a full or failing disk."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_outage, error.exceptions))
    if isinstance(error, sqlite3.OperationalError):
        return getattr(error, "sqlite_errorcode", 0) & 0xFF in _OUTAGE_SQLITE_CODES
    return isinstance(error, OSError) and error.errno in _OUTAGE_ERRNOS


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _FULL_BELOW_BYTES


async def retry_outages(work: Callable[..., Awaitable[Result]], *arguments: object) -> Result:
    """Start `work` again after each outage. Every write is a transaction, so this is safe if its state is all rows."""
    while True:
        try:
            return await work(*arguments)
        except (OSError, sqlite3.OperationalError, ExceptionGroup) as error:
            if not is_outage(error):
                raise
            log.warning("Waiting for the run's disk: %s", error)
        await anyio.sleep(RETRY_SECONDS)
