"""What a task's Dockerfile may see: its own folder and what it names of the seed, without anything hidden."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.task.dockerfile import Dockerfile
from coral_mcp.task.task import IsIgnored, TaskSource
from coral_mcp.task.yaml_file import path_from

# Git history and earlier runs can contain the grader.
_NEVER_IN_CONTEXT = ("**/.git", "**/coral-runs", "**/.venv", "**/__pycache__")


def dockerfile_of(task: TaskSource) -> Path | None:
    if task.spec.dockerfile is None:
        return None
    named = path_from(task.file.parent, task.spec.dockerfile)
    file = named.parent.resolve() / named.name
    if not file.is_file():
        raise CoralError(f"{task.file}: the Dockerfile {file} does not exist. Check the key 'dockerfile'.")
    if _inside(file, task.hidden) or _inside(file.resolve(), task.hidden):
        raise CoralError(f"{task.file}: agents get the image, so move {file} out of the grader's folder.")
    return file


def keep(task: TaskSource, target: Path, is_ignored: IsIgnored) -> Path | None:
    """Copy the Dockerfile and its context into `target`, and return the Dockerfile's new path."""
    if (dockerfile := dockerfile_of(task)) is None:
        return None
    paths = _context(task, dockerfile, lambda root: _allowed_files(task, dockerfile, root, target, is_ignored))
    limit = task.spec.limits.snapshot_size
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


def _context(task: TaskSource, dockerfile: Path, files: Callable[[Path], dict[Path, Path]]) -> dict[Path, Path]:
    """Maps each name in the context to its file. What the Dockerfile's own folder lacks is looked for in the seed."""
    own = files(dockerfile.parent)
    named = {pattern for _, pattern in Dockerfile.read(dockerfile).sources()}
    missing = [pattern for pattern in named - {"."} if not _matching(own, pattern)]
    copies_nothing = "." in named and all("dockerfile" in name.name.lower() for name in own)
    if not (missing or copies_nothing) or not task.seed.is_dir():
        return own
    seed = files(task.seed)
    found = [pattern for pattern in missing if _matching(seed, pattern)]
    needs_own = any(_matching(own, pattern) and not _matching(seed, pattern) for pattern in named - {"."})
    if "." in named and (found or copies_nothing) and not needs_own:
        return seed  # It was written for a build from the repository's top, where `COPY .` means all of that.
    written = (part for part in Path(task.spec.seed).parts if part not in ("..", "/"))
    prefixes = (Path(), Path("seed"), Path(task.seed.name), Path(*written))
    for pattern in missing:
        places = ({prefix / name: path for name, path in seed.items()} for prefix in prefixes)
        own |= next((taken for place in places if (taken := _matching(place, pattern))), {})
    return own


def _matching(files: Mapping[Path, Path], pattern: str) -> dict[Path, Path]:
    """The files that match the pattern, or are in a folder that does."""
    parts = pattern.split("/")
    return {
        name: path
        for name, path in files.items()
        if len(name.parts) >= len(parts) and all(map(fnmatchcase, name.parts, parts))
    }


def _allowed_files(
    task: TaskSource, dockerfile: Path, root: Path, target: Path, is_ignored: IsIgnored
) -> dict[Path, Path]:
    from docker.utils.build import exclude_paths

    ignored = [*_dockerignore_patterns(dockerfile, root), *_NEVER_IN_CONTEXT]
    found = [root / name for name in exclude_paths(str(root), ignored, dockerfile.name)]
    linked = [path.resolve() for folder in task.grader_folders for path in folder.rglob("*") if path.is_symlink()]
    runs = [path.parent for path in found if path.name == "run.db"]
    left_out = {*task.hidden, *linked, *runs, *map(Path, task.spec.data.values()), dockerfile, target.resolve()}
    kept = {}
    for path in sorted(found):  # A folder comes before what is in it.
        if left_out.isdisjoint((path, *path.parents)):
            if is_ignored(root, path):
                left_out.add(path)
            else:
                kept[path.relative_to(root)] = path
    return kept


def _dockerignore_patterns(dockerfile: Path, root: Path) -> list[str]:
    own = dockerfile.with_name(f"{dockerfile.name}.dockerignore")
    file = own if own.is_file() else root / ".dockerignore"
    lines = file.read_text("utf-8-sig", "replace").splitlines() if file.is_file() else []
    return [line.strip() for line in lines if line.strip() and not line.startswith("#")]


def _inside(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)
