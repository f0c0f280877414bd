"""Records where in the user's git repository a seed came from, and writes snapshots back there as a new branch.

Only objects (those of Git LFS too) and one new reference are written, through libgit2, so no hook runs and no
checkout changes.
"""

from dataclasses import dataclass
from pathlib import Path

import pygit2
from pygit2.enums import FileMode, FileStatus

from coral_mcp.store.snapshots import Files


@dataclass(frozen=True)
class Origin:
    repository: str
    commit: str | None
    """None in a repository that had no commit yet."""
    prefix: str
    """The seed's folder in the repository: `""`, or such as `"src/"`."""
    deleted: list[str]
    """Files of the commit that the user had deleted. Any other that the seed lacks was only left out of it."""
    filtered: list[str]
    """Files that differ from the commit only by what git does on checkout, such as to line ends."""


def find_origin(seed: Path, files: Files) -> Origin | None:
    """None if the seed lies in no repository that can be read."""
    folder = (seed.parent if seed.is_file() else seed).resolve()
    try:
        repository = pygit2.Repository(str(folder))
        root = Path(repository.workdir or repository.path).resolve()
        prefix = "".join(f"{part}/" for part in folder.relative_to(root).parts)
        commit = None if repository.head_is_unborn else str(repository.head.target)
        if commit is None or repository.is_bare:
            return Origin(str(root), commit, prefix, [], [])
        committed = _committed(repository, prefix)
        is_complete = seed.is_dir() and not _is_sparse(repository)
        deleted = [path for path in committed.keys() - files.keys() if is_complete and not _is_there(folder / path)]
        differing = (path for path, entry in files.items() if committed.get(path, entry[:2]) != entry[:2])
        filtered = [path for path in differing if repository.status_file(prefix + path) == FileStatus.CURRENT]
    except (pygit2.GitError, KeyError, ValueError, OSError):
        return None
    return Origin(str(root), commit, prefix, sorted(deleted), sorted(filtered))


def _committed(repository: pygit2.Repository, prefix: str) -> dict[str, tuple[int, str]]:
    index = pygit2.Index()
    index.read_tree(repository.head.peel(pygit2.Tree))
    files = {str(item.path): (int(item.mode), str(item.id)) for item in index if item.mode != FileMode.COMMIT}
    return {path.removeprefix(prefix): entry for path, entry in files.items() if path.startswith(prefix)}


def _is_sparse(repository: pygit2.Repository) -> bool:
    return Path(repository.path, "info", "sparse-checkout").exists()


def _is_there(file: Path) -> bool:
    return file.is_symlink() or file.is_file()
