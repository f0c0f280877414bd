"""Parses a task's Dockerfile, and assembles its build context, which must contain nothing hidden."""

import json
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_FLAG = re.compile(r"(--[\w-]+)(?:=((?:\"[^\"]*\"|\S)*))?\s+")
_HEREDOC = re.compile(r"(?<!<)<<-?([\"']?)([A-Za-z_][\w.-]*)\1")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")
_WORD = re.compile(r"(?:\"[^\"]*\"|'[^']*'|\S)+")


@dataclass(frozen=True)
class Instruction:
    name: str
    flags: tuple[tuple[str, str], ...]
    arguments: str
    heredocs: tuple[str, ...] = ()
    """The lines that follow it, with the terminators."""

    @property
    def json_form(self) -> list[str] | None:
        try:
            words = json.loads(self.arguments)
        except ValueError:
            return None
        return words if isinstance(words, list) and all(isinstance(word, str) for word in words) else None

    @property
    def words(self) -> list[str]:
        return self.json_form or [re.sub("[\"']", "", word) for word in _WORD.findall(self.arguments)]

    @property
    def mounts(self) -> list[dict[str, str]]:
        """The options of each `--mount`, under their main names."""
        aliases = {"src": "source", "dst": "target", "destination": "target"}
        found = []
        for value in (value for flag, value in self.flags if flag == "--mount"):
            pairs = (option.partition("=") for option in value.replace('"', "").split(","))
            found.append({"type": "bind", "source": "."} | {aliases.get(key, key): each for key, _, each in pairs})
        return found

    def __str__(self) -> str:
        flags = (f"{flag}={value}" if value else flag for flag, value in self.flags)
        return "\n".join([" ".join([self.name, *flags, self.arguments]), *self.heredocs])


@dataclass(frozen=True)
class Dockerfile:
    escape: str
    instructions: tuple[Instruction, ...]

    @classmethod
    def read(cls, file: Path) -> "Dockerfile":
        content = file.read_text("utf-8-sig", "surrogateescape")
        directive = re.match(r"(?:#\s*\w+\s*=.*\n)*?#\s*escape\s*=\s*([`\\])", content, re.IGNORECASE)
        escape = directive[1] if directive else "\\"
        return cls(escape, tuple(_instructions(content.split("\n"), escape)))

    def sources(self) -> Iterator[tuple[Instruction, str]]:
        """Each path or pattern that is taken from the context, with variables at their defaults."""
        variables: dict[str, str] = {}
        for each in self.instructions:
            named = []
            if each.name in ("ARG", "ENV"):
                pairs = (word.partition("=") for word in each.words if "=" in word)
                variables |= {name: _expand(value, variables) for name, _, value in pairs}
            elif each.name in ("COPY", "ADD") and "--from" not in dict(each.flags) and not each.heredocs:
                named = [word for word in each.words[:-1] if not re.match(r"\w+://|git@", word)]
            elif each.name == "RUN":
                named = [mount["source"] for mount in each.mounts if mount["type"] == "bind" and "from" not in mount]
            for path in (_expand(path, variables) for path in named):
                if "$" not in path:
                    yield each, posixpath.normpath(f"/{path}").lstrip("/") or "."


def _expand(word: str, variables: dict[str, str]) -> str:
    return _VARIABLE.sub(lambda found: variables.get(found[1] or found[2]) or found[3] or found[0], word)


def _instructions(lines: list[str], escape: str) -> Iterator[Instruction]:
    joined = ""
    while lines:
        line = lines.pop(0)
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        if line.rstrip(" \t").endswith(escape):
            joined += line.rstrip(" \t")[:-1]
        else:
            yield _instruction(joined + line, lines)
            joined = ""
    if joined.strip():
        yield _instruction(joined, lines)


def _instruction(line: str, following: list[str]) -> Instruction:
    """Parse one instruction, and remove its here-documents from `following`."""
    word, *rest = line.split(None, 1)
    name, arguments, flags, heredocs = word.upper(), "".join(rest).strip(), [], []
    while name in ("FROM", "RUN", "COPY", "ADD") and (flag := _FLAG.match(arguments)):
        flags.append((flag[1], flag[2] or ""))
        arguments = arguments[flag.end() :]
    for _, terminator in _HEREDOC.findall(arguments) if name in ("RUN", "COPY", "ADD") else ():
        end = next((at + 1 for at, each in enumerate(following) if each.lstrip("\t") == terminator), 0)
        heredocs += following[:end]
        del following[:end]
    return Instruction(name, tuple(flags), arguments, tuple(heredocs))
