"""Exports an attempt or a run's knowledge, always to a new file, folder or branch. A failed export is removed."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from coral_mcp.errors import CoralError


def free_name(stem: str, suffix: str = "", taken: Callable[[str], bool] = os.path.lexists) -> str:
    names = (f"{stem}{suffix}" if number == 1 else f"{stem}-{number}{suffix}" for number in count(1))
    return next(name for name in names if not taken(name))


def write_new_file(path: Path, chunks: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        stream = path.open("xb")
    except FileExistsError:
        raise CoralError(f"{path} already exists. Give --output a new name, or remove it first.") from None
    try:
        with stream:
            stream.writelines(chunks)
    except BaseException as error:
        path.unlink()
        if isinstance(error, OSError):
            raise CoralError(f"Cannot write {path}: {error.strerror}. Fix that and try again.") from None
        raise


def check_free(folder: Path) -> None:
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise CoralError(f"{folder} already exists and is not an empty folder. Give --output a new name.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    check_free(folder)
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=existed)
    try:
        yield folder.resolve()
    except BaseException:
        if not existed:
            shutil.rmtree(folder, ignore_errors=True)
        raise
