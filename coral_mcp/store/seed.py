"""Reads a task's seed, and works out the ignore rules of the workspaces that start from it."""

from collections.abc import Collection
from pathlib import Path

import pygit2

from coral_mcp.errors import CoralError, Refused
from coral_mcp.store import paths
from coral_mcp.store.git_rules import read_git_rules
from coral_mcp.store.ignore import MAX_IGNORE_FILE, Ignore
from coral_mcp.store.live_folder import Bounds, Identify, LiveFolder, Scan
from coral_mcp.store.snapshots import FILE, LINK, PROGRAM, Entry, Files, Snapshots


def read_seed(
    identify: Identify, folder: Path, limits: Bounds, hidden: Collection[Path], ignore: Ignore | None = None
) -> Scan:
    """A folder or a repository's working tree as it is now, or the head of a bare repository. Never its history.

    By default it leaves out what git ignores for the user."""
    if folder.is_file():
        return _read_one_file(identify, folder, limits)
    try:
        repository = _open_repository(folder)
        if repository and repository.is_bare:
            return _read_head(identify, repository, limits)
        return LiveFolder(folder, limits, hidden).scan(ignore or read_git_rules(folder, hidden).ignore(), identify)
    except (Refused, pygit2.GitError) as error:
        raise CoralError(f"Cannot read {folder}: {error}") from None


def gitignores_in(snapshots: Snapshots, files: Files) -> dict[str, str]:
    return {
        path.removesuffix(".gitignore"): snapshots.read(entry.oid)[:MAX_IGNORE_FILE].decode("utf-8-sig", "replace")
        for path, entry in files.items()
        if path.rpartition("/")[2] == ".gitignore" and entry.mode != LINK
    }


def _read_one_file(identify: Identify, file: Path, limits: Bounds) -> Scan:
    try:
        status = file.stat()
        limits.check({file.name: status.st_size}, status.st_size)
        data = file.read_bytes()
    except (Refused, OSError) as error:
        raise CoralError(f"Cannot read {file}: {error}") from None
    mode = PROGRAM if status.st_mode & 0o100 else FILE
    return Scan({file.name: Entry(mode, identify(data), len(data))})


def _open_repository(folder: Path) -> pygit2.Repository | None:
    try:
        return pygit2.Repository(str(folder), pygit2.enums.RepositoryOpenFlag.NO_SEARCH)
    except pygit2.GitError:
        return None


def _read_head(identify: Identify, repository: pygit2.Repository, limits: Bounds) -> Scan:
    index = pygit2.Index()
    index.read_tree(repository.head.peel(pygit2.Tree))
    ignore = Ignore()
    files: dict[str, Entry] = {}
    sizes: dict[str, int] = {}
    left_out, total = [], 0
    for item in index:
        path = str(item.path)
        if item.mode == pygit2.enums.FileMode.COMMIT:
            left_out.append(f"{path} (a submodule)")
        elif not ignore.skips_file(paths.clean_path(path), {}):
            data = repository[item.id].read_raw()
            if item.mode == LINK and not paths.stays_inside(path, data.decode(errors="replace")):
                left_out.append(f"{path} (a link that may lead out of the folder)")
                continue
            sizes[path], total = len(data), total + len(data)
            limits.check(sizes, total)
            files[path] = Entry(int(item.mode), identify(data), len(data))
    return Scan(files, tuple(left_out))
