"""What git ignores and tracks in a folder of the user's.

Git's configuration and index are read once, when the operator names the folder, since an agent that works there
can rewrite them afterwards. No git program runs.
"""

import os
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Any

import pygit2
from pygit2.enums import RepositoryOpenFlag

from coral_mcp.errors import CoralError
from coral_mcp.workspace.ignore import (
    CLIENT_FILES,
    MAX_IGNORE_FILE,
    IgnoreRules,
    OuterRules,
    RuleFile,
    always_skipped,
    deciding_rule,
    lines_of,
    parse_gitignore,
)
from coral_mcp.workspace.paths import folders_of
from coral_mcp.workspace.scan import read_file

_MAX_RULE_FILE = 4 * 1024**2
_MAX_BLANKET_RULES = 20
_MAX_FOLDERS = 500_000
_ANY_NAME = "\x01"
"""Only a rule that matches every name matches this one."""


@dataclass
class GitRules:
    """It is stored in the run as JSON."""

    rules: dict[str, list[RuleFile]] = field(default_factory=dict)
    tracked: list[str] = field(default_factory=list)
    ignore_case: bool = False

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "GitRules":
        rules = {folder: [RuleFile(*each) for each in files] for folder, files in stored["rules"].items()}
        return cls(rules, stored["tracked"], stored["ignore_case"])

    def ignore(self, also_tracked: Collection[str] = (), also_ignored: str = "") -> IgnoreRules:
        return IgnoreRules(
            {"": also_ignored} if also_ignored else {}, [*self.tracked, *also_tracked], [self.rules], self.ignore_case
        )

    def reread(self, root: Path) -> OuterRules:
        """The rules as the same files have them now, since the user may have added some."""

        def reread_file(file: RuleFile) -> RuleFile:
            limit = len(file.text.encode()) + MAX_IGNORE_FILE  # An agent may be writing it.
            return file._replace(text=_read_text(Path(file.path), limit)) if file.path else file

        latest = {folder: [*map(reread_file, files)] for folder, files in self.rules.items()}
        return latest | {"": _without_blanket_rules(root, latest[""], self)}


def read_git_rules(root: Path, hidden: Collection[Path] = ()) -> GitRules:
    """The global rules apply even outside a repository. `root` need not exist."""
    found, root = GitRules(), root.resolve()
    top = next((each for each in (root, *root.parents) if _git_folder(each)), root)
    outer = _add_repository(found, top, root, "", hidden)
    between = (each for each in root.parents if each.is_relative_to(top))
    above = [
        RuleFile(_read_text(file := each / ".gitignore"), _relative_prefix(each, root), str(file)) for each in between
    ]
    found.rules[""] = _without_blanket_rules(root, [RuleFile(_read_text(root / ".gitignore")), *above, *outer], found)
    ignore = found.ignore()
    for parent, folders, files in islice(os.walk(root), _MAX_FOLDERS):
        here, prefix = Path(parent), _relative_prefix(root, Path(parent))
        if prefix and ".gitignore" in files:
            found.rules[prefix] = [RuleFile(_read_text(here / ".gitignore"))]
        if prefix and ".git" in (*folders, *files) and _git_folder(here):
            found.rules.setdefault(prefix, []).extend(_add_repository(found, here, here, prefix, hidden))
            ignore = found.ignore()
        # No snapshot holds a client's folder, but a Dockerfile's context can, so its rules are read too.
        wanted = (name for name in folders if prefix + name in CLIENT_FILES or not always_skipped(prefix + name))
        folders[:] = [
            name for name in wanted if here / name not in hidden and not ignore.ignores(prefix + name, True, {})
        ]
    return found


def _add_repository(found: GitRules, top: Path, root: Path, prefix: str, hidden: Collection[Path]) -> list[RuleFile]:
    """Note what the repository at `top` tracks in `root`. Returns its `info/exclude` and the global rules."""
    git, root_in_repository = _git_folder(top), _relative_prefix(top, root)
    # A linked worktree uses the main worktree's settings.
    shared = git / _read_text(git / "commondir").strip() if git else None
    repository = _open(git) if git else None
    excludes, ignore_case = _ignore_settings(repository, shared)
    found.ignore_case |= ignore_case and not prefix
    if git:
        inside = (path for path in _tracked_files(git, repository) if path.startswith(root_in_repository))
        found.tracked += [prefix + path.removeprefix(root_in_repository) for path in inside]
    named = [*([shared / "info" / "exclude"] if shared else []), top / excludes]
    # An agent could learn what a rule file says from which files it drops, so a hidden file is never read as one.
    files = (Path(os.path.realpath(each)) for each in named)
    return [
        RuleFile(_read_text(each), root_in_repository, str(each))
        for each in files
        if not any(map(each.is_relative_to, hidden))
    ]


def _git_folder(top: Path) -> Path | None:
    """Found without libgit2, which opens no repository of another owner or of a newer format."""
    git = top / ".git"
    if (pointer := _read_text(git)).startswith("gitdir:"):
        git = top / pointer.removeprefix("gitdir:").strip()
    return Path(os.path.realpath(git)) if os.path.isfile(git / "HEAD") else None


def _open(git: Path) -> pygit2.Repository | None:
    try:
        return pygit2.Repository(str(git), RepositoryOpenFlag.NO_SEARCH | RepositoryOpenFlag.FROM_ENV)
    except (pygit2.GitError, OSError, ValueError, KeyError):
        return None


def _ignore_settings(repository: pygit2.Repository | None, shared: Path | None) -> tuple[str, bool]:
    """`core.excludesFile` and `core.ignoreCase`."""
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", "ignore")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            configs = [repository.config] if repository else _configs_without_repository(shared, scratch)
            configs = [*(config for each in configs for config in _included_by_remote(each)), *configs]
            excludes = next((each["core.excludesfile"] for each in configs if "core.excludesfile" in each), default)
            ignore_case = next(
                (each.get_bool("core.ignorecase") for each in configs if "core.ignorecase" in each), False
            )
    except (pygit2.GitError, OSError, ValueError) as error:
        advice = "Fix it, so that the files that git ignores can be kept from agents."
        raise CoralError(f"Cannot read your git configuration: {error}. {advice}") from None
    for name, key in os.environ.items():  # libgit2 does not read these.
        if name.startswith("GIT_CONFIG_KEY_") and key.lower() == "core.excludesfile":
            excludes = os.environ.get(name.replace("KEY", "VALUE"), excludes)
    return os.path.expanduser(excludes or ""), ignore_case


def _included_by_remote(config: pygit2.Config) -> Iterator[pygit2.Config]:
    """The files of `includeIf "hasconfig:remote.*.url:GLOB"`, which libgit2 does not support."""
    entries = [(entry.name, entry.value or "") for entry in config if entry.name.endswith((".url", ".path"))]
    urls = [value for name, value in entries if fnmatch(name, "remote.*.url")]
    beside = Path(os.environ.get("GIT_CONFIG_GLOBAL") or os.path.expanduser("~/.gitconfig")).parent
    for name, value in reversed(entries):
        condition = re.fullmatch(r"includeif\.hasconfig:remote\.\*\.url:(.*)\.path", name)
        file = beside / os.path.expanduser(value)
        if condition and any(fnmatch(url, condition[1]) for url in urls) and os.path.isfile(file):
            yield pygit2.Config(str(file))


def _configs_without_repository(shared: Path | None, scratch: str) -> list[pygit2.Config]:
    """libgit2 finds all of the user's config files only for a repository, so this makes an empty one."""
    pygit2.init_repository(scratch, bare=True)
    local = [pygit2.Config(str(shared / "config"))] if shared and (shared / "config").is_file() else []
    return [*local, pygit2.Repository(scratch, RepositoryOpenFlag.FROM_ENV).config]


def _tracked_files(git: Path, repository: pygit2.Repository | None) -> Iterator[str]:
    index = pygit2.Index()
    try:
        index = pygit2.Index(str(git / "index"))
    except (pygit2.GitError, OSError):  # libgit2 reads no split or sparse index.
        if repository and not repository.head_is_unborn:
            index.read_tree(repository.head.peel(pygit2.Tree))
    return (str(entry.path) for entry in index)


def _without_blanket_rules(root: Path, files: list[RuleFile], found: GitRules) -> list[RuleFile]:
    """Drop the outer rules that ignore `root` as a whole. The operator named it, so they are not meant for it."""
    for _ in range(_MAX_BLANKET_RULES):
        if not (blanket := _blanket_rule(root, files, found)):
            break
        index, line = blanket
        text = "\n".join(each for each in lines_of(files[index].text) if each != line)
        files = [*files[:index], files[index]._replace(text=text), *files[index + 1 :]]
    return files


def _blanket_rule(root: Path, files: list[RuleFile], found: GitRules) -> tuple[int, str] | None:
    """A rule that ignores `root`, a folder above it, or all that is in it. With the position of its file."""
    patterns = [parse_gitignore(file.text, found.ignore_case) for file in files]

    def first_ignoring_rule(paths: list[str]) -> tuple[int, str] | None:
        """`paths` spells one path as each file sees it, or is empty where the file does not apply."""
        rules = ((at, rule) for at, path in enumerate(paths) if path and (rule := patterns[at].rule_for(path)))
        return next(((at, rule.line) if rule.ignores else None for at, rule in rules), None)

    folders_above = [[f"{each}/" for each in reversed(folders_of(file.prefix))] for file in files]
    for up in reversed(range(max(map(len, folders_above)))):
        if blanket := first_ignoring_rule([each[up] if up < len(each) else "" for each in folders_above]):
            return blanket
    blanket = first_ignoring_rule([file.prefix + _ANY_NAME if file.prefix else "" for file in files])
    if not blanket or found.tracked:
        return None
    with suppress(FileNotFoundError), os.scandir(root) as items:
        for item in items:
            decided = deciding_rule({"": files}, item.name + "/" * item.is_dir(), found.ignore_case)
            if not (decided and decided[1].ignores):
                return None
    return blanket


def _relative_prefix(outer: Path, inner: Path) -> str:
    return "".join(f"{part}/" for part in inner.relative_to(outer).parts)


def _read_text(file: Path, limit: int = _MAX_RULE_FILE) -> str:
    """Empty unless it is a regular file, with no link on the way to it."""
    try:
        found = read_file(None, str(file), limit) if os.path.realpath(file) == str(file) else None
    except OSError:
        return ""
    return found[1].decode("utf-8-sig", "replace") if found else ""
