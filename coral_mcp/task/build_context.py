"""What a task's Dockerfile may see: its own folder and what it names of the seed, without anything hidden."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.task.dockerfile import Dockerfile
from coral_mcp.task.yaml_file import path_from

if TYPE_CHECKING:
    from coral_mcp.task.task import TaskSource

# History can hold the grader, and so can an earlier run.
_NEVER = ("**/.git", "**/coral-runs", "**/.venv", "**/__pycache__")

LeavesOut = Callable[[Path, Path], bool]
"""Takes a folder of the user's and a path in it, and says whether git ignores that."""


def dockerfile_of(source: "TaskSource") -> Path | None:
    if source.spec.dockerfile is None:
        return None
    named = path_from(source.file.parent, source.spec.dockerfile)
    file = named.parent.resolve() / named.name
    if not file.is_file():
        raise CoralError(f"{source.file}: the Dockerfile {file} does not exist. Check the key 'dockerfile'.")
    if _inside(file, source.hidden) or _inside(file.resolve(), source.hidden):
        raise CoralError(f"{source.file}: agents get the image, so move {file} out of the grader's folder.")
    return file


def keep(source: "TaskSource", target: Path, leaves_out: LeavesOut) -> Path | None:
    """Copy the Dockerfile and its context into `target`, and return the Dockerfile's new path."""
    if (dockerfile := dockerfile_of(source)) is None:
        return None
    paths = _context(source, dockerfile, lambda root: _files(source, dockerfile, root, target, leaves_out))
    limit = source.spec.limits.snapshot_size
    if sum(path.lstat().st_size for path in paths.values()) > limit:
        advice = "List what the image does not need in .dockerignore."
        raise CoralError(f"The context of {dockerfile} is over {text.size(limit)}. {advice}")
    target.mkdir(parents=True, exist_ok=True)
    folders = {parent for name in paths for parent in name.parents}
    for name, path in paths.items():
        copy = target / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if name in folders or (path.is_dir() and not path.is_symlink()):  # Nothing is written through a link.
            copy.mkdir(exist_ok=True)
        elif (path.is_symlink() or path.is_file()) and name != Path(dockerfile.name):
            shutil.copy(path, copy, follow_symlinks=False)
    return Path(shutil.copyfile(dockerfile, target / dockerfile.name))


def _context(source: "TaskSource", dockerfile: Path, files: Callable[[Path], dict[Path, Path]]) -> dict[Path, Path]:
    """Each file of the context by its name there."""
    own = files(dockerfile.parent)
    named = {pattern for _, pattern in Dockerfile.read(dockerfile).sources()}
    missing = [pattern for pattern in named - {"."} if not _matching(own, pattern)]
    copies_nothing = "." in named and all("dockerfile" in name.name.lower() for name in own)
    if not (missing or copies_nothing) or not source.seed.is_dir():
        return own
    seed = files(source.seed)
    found = [pattern for pattern in missing if _matching(seed, pattern)]
    needs_own = any(_matching(own, pattern) and not _matching(seed, pattern) for pattern in named - {"."})
    if "." in named and (found or copies_nothing) and not needs_own:
        return seed  # It was written for a build from the repository's top, where `COPY .` means all of that.
    written = (part for part in Path(source.spec.seed).parts if part not in ("..", "/"))
    prefixes = (Path(), Path("seed"), Path(source.seed.name), Path(*written))
    for pattern in missing:
        places = ({prefix / name: path for name, path in seed.items()} for prefix in prefixes)
        own |= next((taken for place in places if (taken := _matching(place, pattern))), {})
    return own


def _matching(files: Mapping[Path, Path], pattern: str) -> dict[Path, Path]:
    """What the pattern names, with all that is in the folders among them."""
    parts = pattern.split("/")
    return {
        name: path
        for name, path in files.items()
        if len(name.parts) >= len(parts) and all(map(fnmatchcase, name.parts, parts))
    }


def _files(source: "TaskSource", dockerfile: Path, root: Path, target: Path, leaves_out: LeavesOut) -> dict[Path, Path]:
    from docker.utils.build import exclude_paths

    ignored = [*_ignored(dockerfile, root), *_NEVER]
    found = [root / name for name in exclude_paths(str(root), ignored, dockerfile.name)]
    linked = [path.resolve() for folder in source.grader_folders for path in folder.rglob("*") if path.is_symlink()]
    runs = [path.parent for path in found if path.name == "run.db"]
    left_out = {*source.hidden, *linked, *runs, *map(Path, source.spec.data.values()), dockerfile, target.resolve()}
    kept = {}
    for path in sorted(found):  # A folder comes before what is in it.
        if left_out.isdisjoint((path, *path.parents)):
            if leaves_out(root, path):
                left_out.add(path)
            else:
                kept[path.relative_to(root)] = path
    return kept


def _ignored(dockerfile: Path, root: Path) -> list[str]:
    own = dockerfile.with_name(f"{dockerfile.name}.dockerignore")
    file = own if own.is_file() else root / ".dockerignore"
    lines = file.read_text("utf-8-sig", "replace").splitlines() if file.is_file() else []
    return [line.strip() for line in lines if line.strip() and not line.startswith("#")]


def _inside(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)
