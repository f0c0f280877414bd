"""What stays out of a snapshot."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from coral_mcp.store.paths import folders_of
from coral_mcp.store.patterns import Patterns, Rule, lines_of

MAX_IGNORE_FILE = 64 * 1024
MOVED_ASIDE = ".coral-moved"
"""The folder to which a checkout moves the ignored files that are in its way."""

_EVERYWHERE = frozenset({".git", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".venv", ".DS_Store"})
# MCP clients keep their tokens and skills here.
CLIENT_FILES = (".agents", ".claude", ".codex", ".cursor", ".gemini", ".opencode", ".mcp.json", "opencode.json")
_AT_THE_TOP = frozenset({*CLIENT_FILES, "coral-runs", MOVED_ASIDE})

compiled = lru_cache(maxsize=1024)(Patterns)

Gitignores = Mapping[str, str]
"""Takes a folder (`""`, or `"src/"`) to the text of its `.gitignore`."""


class RuleFile(NamedTuple):
    text: str
    lead: str = ""
    """For a file of a folder further up: the path from there, such as `"packages/app/"`."""
    path: str = ""
    """Where it was read, if it is not a `.gitignore` of the folder itself."""


OuterRules = Mapping[str, Sequence[RuleFile]]
"""Takes a folder to the files of rules that apply in it, in git's order of precedence."""


@dataclass(frozen=True)
class Carried:
    """What a workspace remembers of its checkouts, which replace its `.gitignore` files."""

    rules: Sequence[Gitignores] = field(default_factory=list)
    """Earlier rules that were keeping files out. Each applies until the agent writes a `!` rule against it."""
    negations: Sequence[str] = field(default_factory=list)
    """The `!` rules that came with the last checkout, and so are not the agent's."""
    tracked: Sequence[str] = field(default_factory=list)
    """Files of that attempt which would otherwise be ignored."""


def always_skipped(path: str) -> bool:
    return path in _AT_THE_TOP or path.rpartition("/")[2] in _EVERYWHERE


class Ignore:
    """The seed's rules and the user's always apply, and a workspace's own can add to them. As in git, none drops
    a tracked file."""

    def __init__(
        self,
        seed_rules: Gitignores | None = None,
        tracked: Collection[str] = (),
        user_rules: Sequence[OuterRules] = (),
        ignore_case: bool = False,
        carried: Carried | None = None,
    ) -> None:
        self._seed_rules, self._user_rules, self._ignore_case = seed_rules or {}, user_rules, ignore_case
        self._carried = carried or Carried()
        files = {self._key(path) for path in (*tracked, *self._carried.tracked)}
        self._tracked = files | {folder for path in files for folder in folders_of(path)}

    def skips(self, path: str, is_folder: bool, own_rules: Gitignores) -> bool:
        """For a path whose folder is not skipped."""
        return always_skipped(path) or self.ruled_out(path, is_folder, own_rules)

    def ruled_out(self, path: str, is_folder: bool, own_rules: Gitignores) -> bool:
        """As `skips`, but by the rules alone, without the names that every snapshot leaves out."""
        if self._key(path) in self._tracked:
            return False
        return self._named(path, is_folder, own_rules) or self.carries(path, is_folder, own_rules)

    def skips_file(self, path: str, own_rules: Gitignores) -> bool:
        """For a path that was named, not reached by walking down to it."""
        return self.skips(path, False, own_rules) or any(self.skips(each, True, own_rules) for each in folders_of(path))

    def carries(self, path: str, is_folder: bool, own_rules: Gitignores) -> bool:
        """Whether nothing but a rule from before a checkout keeps this path out."""
        if not self._carried.rules:
            return False
        steps = self._steps(path, is_folder)
        if not any(self._ignoring(rules, steps) for rules in self._carried.rules):
            return False
        own = (found[1] for step in steps if (found := deciding_rule(own_rules, step, self._ignore_case)))
        taken_in = any(not rule.ignores and rule.line not in self._carried.negations for rule in own)
        return not taken_in and not self._named(path, is_folder, own_rules)

    def carried_over(self, ignored: Iterable[str], before: Gitignores, after: Gitignores) -> list[Gitignores]:
        """Cut down the rules in force to those that keep out a path which `after` would let in.

        A folder's path ends in a slash."""
        earlier = [*self._carried.rules, before]
        needed: list[set[tuple[str, str]]] = [set() for _ in earlier]
        for each in ignored:
            path, is_folder = each.removesuffix("/"), each.endswith("/")
            if not self._named(path, is_folder, after):
                steps = self._steps(path, is_folder)
                for rules, lines in zip(earlier, needed, strict=True):
                    if found := self._ignoring(rules, steps):
                        lines.add((found[0], found[1].line))
                        break
        return [_only(rules, lines) for rules, lines in zip(earlier, needed, strict=True) if lines]

    def _named(self, path: str, is_folder: bool, own_rules: Gitignores) -> bool:
        steps = self._steps(path, is_folder)
        sources: list[Gitignores | OuterRules] = [self._seed_rules, own_rules, *self._user_rules]
        return any(self._ignoring(rules, steps) for rules in sources if rules)

    def _steps(self, path: str, is_folder: bool) -> list[str]:
        """The path, and those of its folders that a walk enters even if a rule names them."""
        entered = (f"{each}/" for each in folders_of(path) if self._key(each) in self._tracked)
        return [*entered, f"{path}/" if is_folder else path]

    def _ignoring(self, rules: Gitignores | OuterRules, steps: Iterable[str]) -> tuple[str, Rule] | None:
        found = (deciding_rule(rules, step, self._ignore_case) for step in steps)
        return next((each for each in found if each and each[1].ignores), None)

    def _key(self, path: str) -> str:
        return path.lower() if self._ignore_case else path


def deciding_rule(rules: Gitignores | OuterRules, path: str, ignore_case: bool) -> tuple[str, Rule] | None:
    """The rule that git goes by for the path itself, and the folder that has it. A folder's path ends in a slash."""
    start = len(path)
    while start:
        start = path.rfind("/", 0, start - 1) + 1
        files = rules.get(path[:start], ())
        for file in [RuleFile(files)] if isinstance(files, str) else files:
            if rule := compiled(file.text, ignore_case).rule_for(file.lead + path[start:]):
                return path[:start], rule
    return None


def negations_in(rules: Gitignores) -> Iterator[str]:
    return (line for text in rules.values() for line in lines_of(text) if line.startswith("!"))


def _only(rules: Gitignores, needed: Collection[tuple[str, str]]) -> Gitignores:
    kept = {
        folder: [line for line in lines_of(text) if line.startswith("!") or (folder, line) in needed]
        for folder, text in rules.items()
    }
    return {folder: "\n".join(lines) for folder, lines in kept.items() if lines}
