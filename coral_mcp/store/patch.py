"""A patch between two snapshots, whole and exact, for `git apply`."""

from collections.abc import Iterator
from tempfile import TemporaryDirectory

import pygit2
from pygit2.enums import DiffOption, FileMode

from coral_mcp.store import diff
from coral_mcp.store.snapshots import Files, Snapshots


def git_patch(snapshots: Snapshots, old: Files, new: Files) -> Iterator[bytes]:
    """Complete and exact, with binary files and modes."""
    # The changed files are copied, so that the patch holds what `snapshots.read` gives, which may be redacted.
    with TemporaryDirectory() as scratch:
        repository, paths = pygit2.init_repository(scratch, bare=True), diff.changed(old, new)

        def tree(files: Files) -> pygit2.Tree:
            index = pygit2.Index()
            for path in (path for path in paths if path in files):
                blob = repository.create_blob(snapshots.read(files[path].oid))
                index.add(pygit2.IndexEntry(path, blob, FileMode(files[path].mode)))
            return repository[index.write_tree(repository)].peel(pygit2.Tree)

        for patch in tree(old).diff_to_tree(tree(new), flags=DiffOption.SHOW_BINARY):
            if patch is not None:
                yield _text(patch)


def _text(patch: pygit2.Patch) -> bytes:
    """libgit2 says that a binary file differs when only its mode does, and git refuses such a patch."""
    same_content = patch.delta.old_file.id == patch.delta.new_file.id
    return patch.data.partition(b"\nBinary files ")[0].rstrip(b"\n") + b"\n" if same_content else patch.data
