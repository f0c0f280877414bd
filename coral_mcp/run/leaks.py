"""Looks for the grader's hidden files in the places that agents can read."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

import pygit2

from coral_mcp import locations, text
from coral_mcp.store.snapshots import Files, blob_id
from coral_mcp.task.load import TaskSource

_TRIVIAL = 16
"""Bytes. Shorter files, such as an empty `__init__.py`, match by chance."""
_LARGE = 16 * 1024**2
_COMMITS = 5000
_NAMED = 5


class _Hidden:
    def __init__(self, folders: Iterable[Path]) -> None:
        self.folders = tuple(folders)
        self.by_id: dict[str, Path] = {}
        self.sizes: set[int] = set()
        for file in (file for folder in self.folders for file in _walk(folder) if file.is_file()):
            if (size := file.stat().st_size) < _TRIVIAL:
                continue
            self.by_id[str(pygit2.hashfile(str(file)))] = file
            self.sizes.add(size)
            if size < _LARGE:  # Git and editors change line endings.
                plain = file.read_bytes().replace(b"\r\n", b"\n")
                for form in (plain, plain.replace(b"\n", b"\r\n")):
                    self.by_id[blob_id(form)] = file
                    self.sizes.add(len(form))

    def copied_at(self, file: Path) -> Path | None:
        if not (os.access(file, os.R_OK) and file.is_file() and file.stat().st_size in self.sizes):
            return None
        return self.by_id.get(str(pygit2.hashfile(str(file))))

    def holds(self, path: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in self.folders)


def leaks(source: TaskSource, seed: Files, image_context: Path) -> list[str]:
    """A warning for each kind of leak. Bundled graders are public, so only the author's own files count."""
    hidden = _Hidden(each for each in source.grader_folders if not each.is_relative_to(locations.bundled("evaluators")))
    if not hidden.folders:
        return []
    data = {f"The data folder '{name}'": Path(path) for name, path in source.spec.data.items()}
    copies = {path: hidden.by_id[entry.oid] for path, entry in seed.items() if entry.oid in hidden.by_id}
    warnings = _copies("The seed", copies)
    for place, folder in (data | {"The Dockerfile's context": image_context}).items():
        files = (file for file in _walk(folder) if not file.is_symlink())
        warnings += _copies(place, {str(f.relative_to(folder)): was for f in files if (was := hidden.copied_at(f))})
    for place, folder in ({"The seed": source.seed} | data).items():
        if links := _links(folder, hidden):
            warnings.append(f"{place} links to hidden files: {_some(links)}. Sandboxes cannot follow. Remove the link.")
        if past := _in_history(folder, hidden):
            reach = "A run leaves history out, but" if folder == source.seed else "Agents can read it, and"
            warnings.append(
                f"{place} has hidden files in its git history: {_some(past)}. {reach} a clone, a public remote or "
                "an agent that works in that folder has them. Keep hidden files in another repository."
            )
    return warnings


def _copies(place: str, copies: Mapping[str, Path]) -> list[str]:
    pairs = [f"{path} is the same as {hidden}" for path, hidden in copies.items()]
    advice = "Agents can read that. Remove the copy, unless it is meant to be public."
    return [f"{place} holds a hidden file: {_some(pairs)}. {advice}"] if pairs else []


def _links(folder: Path, hidden: _Hidden) -> list[str]:
    links = (path for path in _walk(folder) if path.is_symlink() and not hidden.holds(path))
    return [str(path.relative_to(folder)) for path in links if hidden.holds(Path(os.path.realpath(path)))]


def _in_history(folder: Path, hidden: _Hidden) -> list[str]:
    """By content under any name, and by path for earlier versions."""
    try:
        repository = pygit2.Repository(str(folder), pygit2.enums.RepositoryOpenFlag.NO_SEARCH)
        found = {str(file) for oid, file in hidden.by_id.items() if oid in repository}
        inner = [each.relative_to(folder).as_posix() for each in hidden.folders if each.is_relative_to(folder)]
        if inner and not found and not repository.head_is_unborn:
            commits = islice(repository.walk(repository.head.target), _COMMITS)
            found = {str(folder / path) for commit in commits for path in inner if path in commit.tree}
    except pygit2.GitError:
        return []
    return sorted(found)


def _walk(folder: Path) -> Iterator[Path]:
    """Files and links."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(set(folders) - {".git", ".venv", "__pycache__", "node_modules", "coral-runs"})
        yield from (Path(parent, name) for name in folders if os.path.islink(os.path.join(parent, name)))
        yield from (Path(parent, name) for name in sorted(files))


def _some(items: list[str]) -> str:
    more = f"; and {len(items) - _NAMED} more" if len(items) > _NAMED else ""
    return "; ".join(text.one_line(item, 400) for item in items[:_NAMED]) + more
