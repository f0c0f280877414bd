"""Decides which files stay out of a snapshot, by `.gitignore` rules and a few fixed names."""

import fnmatch
import re
from dataclasses import dataclass
from functools import lru_cache

_NamePattern = re.Pattern[str] | None
"""Matches one name of a path. None stands for `**`: any number of names."""

_CHARACTER_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": " \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}


@dataclass(frozen=True)
class Rule:
    """One line of a `.gitignore`."""

    line: str
    names: tuple[_NamePattern, ...]
    anchored: bool
    folders_only: bool
    ignores: bool
    """False for a `!` rule."""

    def matches(self, path: list[str]) -> bool:
        if (last := self.names[-1]) and not last.match(path[-1]):
            return False
        if not self.anchored:
            return True
        reached = {0}  # How many of the path's names the pattern so far can have matched.
        for name in self.names:
            if name is None:
                reached = set(range(min(reached), len(path) + 1))
            elif not (reached := {at + 1 for at in reached if at < len(path) and name.match(path[at])}):
                return False
        return len(path) in reached


class Patterns:
    """The rules of one `.gitignore`. A folder's path ends in a slash.

    An agent writes these. As one regular expression for each rule, a few wildcards could block the server for hours,
    so paths are matched a name at a time by `fnmatch`, which does not backtrack. Unlike in git, a slash between
    brackets ends a name too.
    """

    def __init__(self, source: str, ignore_case: bool = False) -> None:
        flags = re.IGNORECASE | re.ASCII if ignore_case else re.NOFLAG
        self._rules = [rule for line in reversed(lines_of(source)) if (rule := _parse_rule(line, flags))]
        # Every snapshot asks about the same paths again.
        self.verdict = lru_cache(maxsize=100_000)(self._verdict)
        self.rule_for = lru_cache(maxsize=100_000)(self._rule_for)

    def _verdict(self, path: str) -> bool | None:
        """Whether the path or one of its folders is ignored, or None if no rule matches."""
        folder = path.rstrip("/").rpartition("/")[0]
        if folder and self.verdict(f"{folder}/"):
            return True
        return rule.ignores if (rule := self._rule_for(path)) else None

    def _rule_for(self, path: str) -> Rule | None:
        """The last rule that matches the path itself, whatever the rules say of its folders."""
        names = path.rstrip("/").split("/")
        applicable = (rule for rule in self._rules if path.endswith("/") or not rule.folders_only)
        return next((rule for rule in applicable if rule.matches(names)), None)


def lines_of(source: str) -> list[str]:
    return [line.removesuffix("\r") for line in source.split("\n")]


def literal(path: str) -> str:
    """The pattern that matches only this path."""
    return "/" + re.sub(r"[*?[\\ ]", r"\\\g<0>", path)


def _parse_rule(written: str, flags: re.RegexFlag) -> Rule | None:
    trimmed = written.rstrip(" ")
    line = written[: len(trimmed) + trimmed.endswith("\\")]
    body = line.removeprefix("!").removesuffix("/")
    if line.startswith("#") or not body:
        return None
    parts = body.removeprefix("/").split("/")
    if parts[-1] == "**":  # All that is inside a folder, but not the folder.
        parts.append("*")
    names = tuple(_name_pattern(part, flags) for part in parts)
    return Rule(written, names, "/" in body, line.endswith("/"), not line.startswith("!"))


def _name_pattern(part: str, flags: re.RegexFlag) -> _NamePattern:
    if part == "**":
        return None
    part = re.sub(r"\[:([a-z]{5,6}):\]", lambda match: _CHARACTER_CLASSES.get(match[1], match[0]), part)
    # `fnmatch` would search the rest of the name again for each bracket that nothing closes.
    closed, last, rest = re.sub(r"\\.|\[\^", _for_fnmatch, part).rpartition("]")
    return re.compile(fnmatch.translate(closed + last + rest.replace("[", "[[]")), flags)


def _for_fnmatch(match: re.Match[str]) -> str:
    if match[0] == "[^":
        return "[!"
    return f"[{match[0][1]}]" if match[0][1] in "*?[" else match[0][1]
