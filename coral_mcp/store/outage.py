"""A full or failing disk, which a run sits out. Every write is a transaction, so trying again is safe."""

import errno
import shutil
import sqlite3
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import anyio

from coral_mcp.log import log

PAUSE = 2.0
_FULL_BELOW_BYTES = 1 << 20
_OUTAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EIO)
_OUTAGE_SQLITE_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN)
Result = TypeVar("Result")


def is_outage(error: BaseException) -> bool:
    """Whether the error comes from a full or failing disk."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_outage, error.exceptions))
    if isinstance(error, sqlite3.OperationalError):
        return getattr(error, "sqlite_errorcode", 0) & 0xFF in _OUTAGE_SQLITE_CODES
    return isinstance(error, OSError) and error.errno in _OUTAGE_ERRNOS


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _FULL_BELOW_BYTES


async def outlast(work: Callable[..., Awaitable[Result]], *arguments: object) -> Result:
    """Start `work` again after each outage. Every write is a transaction, so this is safe if its state is all rows."""
    while True:
        try:
            return await work(*arguments)
        except (OSError, sqlite3.OperationalError, ExceptionGroup) as error:
            if not is_outage(error):
                raise
            log.warning("Waiting for the run's disk: %s", error)
        await anyio.sleep(PAUSE)
