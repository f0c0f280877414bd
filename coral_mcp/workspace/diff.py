"""Compares two sets of files: a diff for people and agents to read, or an exact patch for `git apply`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from coral_mcp import text
from coral_mcp.workspace.snapshots import Files, Snapshots

if TYPE_CHECKING:
    import pygit2  # Loaded only when a diff is made, so that `status` starts quickly.

MAX_FILE = 1024 * 1024
MAX_DIFF = 2_000_000


@dataclass(frozen=True)
class FileSet:
    """Files, and a way to read each by its path. They may be a snapshot's or a live workspace's."""

    files: Files
    read: Callable[[str], bytes]

    @classmethod
    def stored(cls, snapshots: Snapshots, tree: str) -> "FileSet":
        return cls.of(snapshots, snapshots.files(tree))

    @classmethod
    def of(cls, snapshots: Snapshots, files: Files) -> "FileSet":
        return cls(files, lambda path: snapshots.read(files[path].oid))


def changed(old: Files, new: Files, under: str = "") -> list[str]:
    paths = (path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
    return sorted(path for path in paths if not under or f"{path}/".startswith(f"{under}/"))


def unified(old: FileSet, new: FileSet, under: str = "") -> str:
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
    return unified(FileSet.stored(snapshots, old_tree), FileSet.stored(snapshots, new_tree))


def only_named(old: FileSet, new: FileSet) -> list[str]:
    """The added or changed files whose content `unified` does not show."""
    return [path for path in changed(old.files, new.files) if path in new.files and _why_not_shown(path, old, new)]


def _why_not_shown(path: str, old: FileSet, new: FileSet) -> str | None:
    sides = [side for side in (old, new) if path in side.files]
    if any(side.files[path].size > MAX_FILE for side in sides):
        return "Too large to show"
    return "Binary file" if any(b"\0" in side.read(path) for side in sides) else None


def _file_diff(path: str, old: FileSet, new: FileSet) -> str:
    import pygit2

    before, after = old.files.get(path), new.files.get(path)
    head = f"--- {f'a/{path}' if before else '/dev/null'}\n+++ {f'b/{path}' if after else '/dev/null'}\n"
    if before and after and before.mode != after.mode:
        head += f"Mode changed from {before.mode:o} to {after.mode:o}\n"
    if why := _why_not_shown(path, old, new):
        sizes = [text.size(entry.size if entry else 0) for entry in (before, after)]
        return f"{head}{why}: {sizes[0]} before, {sizes[1]} after\n"
    contents = (old.read(path) if before else b"", new.read(path) if after else b"")
    _, mark, hunks = pygit2.Patch.create_from(*contents).data.partition(b"\n@@")
    return head + (mark[1:] + hunks).decode(errors="replace")


def git_patch(snapshots: Snapshots, old: Files, new: Files) -> Iterator[bytes]:
    """Complete and exact, with binary files and modes."""
    import pygit2
    from pygit2.enums import DiffOption, FileMode

    # The changed files are copied, so that the patch holds what `snapshots.read` gives, which may be redacted.
    with TemporaryDirectory() as scratch:
        repository, paths = pygit2.init_repository(scratch, bare=True), changed(old, new)

        def tree(files: Files) -> pygit2.Tree:
            index = pygit2.Index()
            for path in (path for path in paths if path in files):
                blob = repository.create_blob(snapshots.read(files[path].oid))
                index.add(pygit2.IndexEntry(path, blob, FileMode(files[path].mode)))
            return repository[index.write_tree(repository)].peel(pygit2.Tree)

        for patch in tree(old).diff_to_tree(tree(new), flags=DiffOption.SHOW_BINARY):
            if patch is not None:
                yield _patch_text(patch)


def _patch_text(patch: "pygit2.Patch") -> bytes:
    """libgit2 says that a binary file differs when only its mode does, and git refuses such a patch."""
    same_content = patch.delta.old_file.id == patch.delta.new_file.id
    return patch.data.partition(b"\nBinary files ")[0].rstrip(b"\n") + b"\n" if same_content else patch.data
