"""The lock files and manifests that a task's `dependencies` can name."""

from pathlib import Path, PurePosixPath
from typing import Literal

Ecosystem = Literal["python", "node", "rust", "go"]

_FILES: dict[Ecosystem, tuple[str, ...]] = {
    "python": ("uv.lock", "pyproject.toml", "setup.cfg", "setup.py", "requirements.txt"),
    "node": ("package-lock.json", "npm-shrinkwrap.json", "package.json"),
    "rust": ("Cargo.lock", "Cargo.toml"),
    "go": ("go.sum", "go.mod"),
}
"""The most exact first."""
_GENERATED: dict[Ecosystem, tuple[str, ...]] = {
    "python": ("*.egg-info/", "*.cpython-*.so", "*.abi3.so", "**/build/lib/", "**/build/lib.*/", "**/build/temp.*/"),
    "node": ("node_modules",),
    "rust": ("/{folder}target/",),
    "go": (),
}


def dependency_files(repository: Path) -> tuple[str, ...]:
    """What `init --from` writes: the most exact file of each ecosystem that the repository uses."""
    present = ([name for name in names if (repository / name).is_file()] for names in _FILES.values())
    found = [names[0] for names in present if names]
    if "uv.lock" not in found:
        lists = ("requirements.txt", "requirements-test.txt", "test-requirements.txt", "tests/requirements.txt")
        found += [name for name in lists if (repository / name).is_file()]
    return tuple(dict.fromkeys(found))


def ecosystem_of(file: str) -> Ecosystem:
    if file.endswith(".txt"):
        return "python"
    for ecosystem, names in _FILES.items():
        if PurePosixPath(file).name in names:
            return ecosystem
    known = ", ".join(name for names in _FILES.values() for name in names)
    raise ValueError(f"'{file}' is not a lock file or manifest that can be installed; name one of {known}")


def generated_files(files: tuple[str, ...]) -> str:
    """What these tools install and build inside a project, as a `.gitignore`. Snapshots leave it out."""
    patterns = (
        pattern.format(folder=file[: file.rfind("/") + 1])
        for file in files
        for pattern in _GENERATED[ecosystem_of(file)]
    )
    return "".join(f"{pattern}\n" for pattern in patterns)


def checked_files(files: tuple[str, ...]) -> tuple[str, ...]:
    """Validates the key. Python's files add up, while each other tool takes one project."""
    paths = [PurePosixPath(file) for file in files]
    if any(path.is_absolute() or ".." in path.parts for path in paths):
        raise ValueError("give each file's path from the top of the seed, such as uv.lock")
    ecosystems = [ecosystem_of(file) for file in files]
    if repeated := next((each for each in ecosystems if each != "python" and ecosystems.count(each) > 1), None):
        raise ValueError(f"name only one file for {repeated.title()}: its lock file, if it has one")
    return tuple(map(str, paths))
