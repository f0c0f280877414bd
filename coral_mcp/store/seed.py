"""Takes a task's seed into the store."""

from collections.abc import Collection
from pathlib import Path

import pygit2

from coral_mcp.errors import CoralError, Refused
from coral_mcp.store import paths
from coral_mcp.store.git_rules import read_git_rules
from coral_mcp.store.ignore import MAX_IGNORE_FILE, Ignore
from coral_mcp.store.live_folder import Bounds, Identify, LiveFolder, Scan
from coral_mcp.store.snapshots import LINK, Entry, Files, Snapshots


def read_seed(
    identify: Identify, folder: Path, bounds: Bounds, hidden: Collection[Path], ignore: Ignore | None = None
) -> Scan:
    """A folder or a repository's working tree as it is now, or the head of a bare repository. Never its history.

    By default it leaves out what git ignores for the user."""
    if folder.is_file():
        return _one_file(identify, folder, bounds)
    try:
        repository = _repository(folder)
        if repository and repository.is_bare:
            return _head(identify, repository, bounds)
        return LiveFolder(folder, bounds, hidden).scan(ignore or read_git_rules(folder, hidden).ignore(), identify)
    except (Refused, pygit2.GitError) as error:
        raise CoralError(f"Cannot take {folder}: {error}") from None


def gitignores_in(snapshots: Snapshots, files: Files) -> dict[str, str]:
    return {
        path.removesuffix(".gitignore"): snapshots.read(entry.oid)[:MAX_IGNORE_FILE].decode("utf-8-sig", "replace")
        for path, entry in files.items()
        if path.rpartition("/")[2] == ".gitignore" and entry.mode != LINK
    }


def _one_file(identify: Identify, file: Path, bounds: Bounds) -> Scan:
    try:
        status = file.stat()
        bounds.check({file.name: status.st_size}, status.st_size)
        data = file.read_bytes()
    except (Refused, OSError) as error:
        raise CoralError(f"Cannot take {file}: {error}") from None
    mode = pygit2.enums.FileMode.BLOB_EXECUTABLE if status.st_mode & 0o100 else pygit2.enums.FileMode.BLOB
    return Scan({file.name: Entry(int(mode), identify(data), len(data))}, ())


def _repository(folder: Path) -> pygit2.Repository | None:
    try:
        return pygit2.Repository(str(folder), pygit2.enums.RepositoryOpenFlag.NO_SEARCH)
    except pygit2.GitError:
        return None


def _head(identify: Identify, repository: pygit2.Repository, bounds: Bounds) -> Scan:
    index = pygit2.Index()
    index.read_tree(repository.head.peel(pygit2.Tree))
    ignore = Ignore({}, ())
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
            bounds.check(sizes, total)
            files[path] = Entry(int(item.mode), identify(data), len(data))
    return Scan(files, tuple(left_out))
