"""Compares two sets of files: a diff for people and agents to read, or an exact patch for `git apply`."""

from collections.abc import Callable
from dataclasses import dataclass

import pygit2

from coral_mcp import text
from coral_mcp.store.snapshots import Files, Snapshots

MAX_FILE = 1024 * 1024
MAX_DIFF = 2_000_000


@dataclass(frozen=True)
class Side:
    """Files, and a way to read each by its path. They may be a snapshot's or a live workspace's."""

    files: Files
    read: Callable[[str], bytes]

    @classmethod
    def stored(cls, snapshots: Snapshots, tree: str) -> "Side":
        return cls.of(snapshots, snapshots.files(tree))

    @classmethod
    def of(cls, snapshots: Snapshots, files: Files) -> "Side":
        return cls(files, lambda path: snapshots.read(files[path].oid))


def changed(old: Files, new: Files, under: str = "") -> list[str]:
    paths = (path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
    return sorted(path for path in paths if not under or f"{path}/".startswith(f"{under}/"))


def unified(old: Side, new: Side, under: str = "") -> str:
    """A diff for reading. Binary and very large files are only named."""
    parts: list[str] = []
    paths = changed(old.files, new.files, under)
    remaining = MAX_DIFF
    for index, path in enumerate(paths):
        if remaining < 0:
            parts.append(f"[... {text.plural(len(paths) - index, 'more changed file')} cut ...]\n")
            break
        parts.append(_file_diff(path, old, new))
        remaining -= len(parts[-1])
    return "".join(parts)


def between(snapshots: Snapshots, old_tree: str, new_tree: str) -> str:
    return unified(Side.stored(snapshots, old_tree), Side.stored(snapshots, new_tree))


def _file_diff(path: str, old: Side, new: Side) -> str:
    before, after = old.files.get(path), new.files.get(path)
    head = f"--- {f'a/{path}' if before else '/dev/null'}\n+++ {f'b/{path}' if after else '/dev/null'}\n"
    if before and after and before.mode != after.mode:
        head += f"Mode changed from {before.mode:o} to {after.mode:o}\n"
    sizes = [entry.size if entry else 0 for entry in (before, after)]
    summary = f"{text.size(sizes[0])} before, {text.size(sizes[1])} after"
    if max(sizes) > MAX_FILE:
        return f"{head}Too large to show: {summary}\n"
    contents = (old.read(path) if before else b"", new.read(path) if after else b"")
    if any(b"\0" in content for content in contents):
        return f"{head}Binary file: {summary}\n"
    _, mark, hunks = pygit2.Patch.create_from(*contents).data.partition(b"\n@@")
    return head + (mark[1:] + hunks).decode(errors="replace")
