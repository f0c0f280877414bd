"""The tunable part of a workspace: its source files and their constants."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from coral_mcp.guest.tuner import lexer, python_source
from coral_mcp.guest.tuner.constants import Constant, Literal, identify, rewrite

MAX_FILE_BYTES = 200_000
MAX_SOURCE_NUMBERS = 2_000
MAX_CONFIG_NUMBERS = 200  # a file with more is data
MAX_LABEL = 60
SKIPPED_FOLDER = re.compile(
    r"\..*|(__)?tests?(__)?|testdata|spec|fixtures|vendor(ed)?|_vendor|third[_-]?party|external|node_modules"
    r"|site-packages|venv|build|dist|target|data(sets?)?|docs?|__pycache__",
    re.IGNORECASE,
)
SKIPPED_FILE = re.compile(
    r"\..*|tests?[_.].*|.*[_.](tests?|spec|min)\.\w+|.*Tests?\.\w+|conftest\.py|setup\.(py|cfg)|.*[-.]lock\..*"
    r"|(package|tsconfig)\.json|(pyproject|Cargo|ruff)\.toml|(tox|pytest|mypy)\.ini|data\.\w+"
)
# A better random seed is only luck, and versions and ports are not quantities.
SKIPPED_NAME = re.compile(r"(?:^|[_-])(?:seeds?|random_state|version|port)(?:$|[_\[-])", re.IGNORECASE)


@dataclass(frozen=True)
class Program:
    """The files that have constants, by path, and those constants, by key."""

    files: Mapping[str, str]
    constants: Mapping[str, Constant]

    @classmethod
    def read(cls, root: Path) -> "Program":
        return cls.of(dict(_sources(root)))

    @classmethod
    def of(cls, files: Mapping[str, str]) -> "Program":
        found = [c for path, text in sorted(files.items()) for c in identify(path, text, _literals(path, text))]
        uses = Counter(constant.literal.name for constant in found)
        constants = {c.key: replace(c, label=_label(c, uses[c.literal.name] == 1)) for c in found}
        return cls({c.path: files[c.path] for c in found}, constants)

    def edits(self, values: Mapping[str, float]) -> dict[str, str]:
        """The new text of each file that these values change."""
        by_path: dict[str, dict[Constant, float]] = {}
        for key, value in values.items():
            constant = self.constants[key]
            by_path.setdefault(constant.path, {})[constant] = value
        return {path: rewrite(self.files[path], changes) for path, changes in by_path.items()}


def _label(constant: Constant, unique: bool) -> str:
    """One short word, since it goes into titles and notes."""
    name = constant.literal.name
    label = name if name and unique else f"{name}@{constant.label}".lstrip("@")
    return re.sub(r"[^\w.:/#@\[\]-]", "_", label)[-MAX_LABEL:]


def _literals(path: str, text: str) -> list[Literal]:
    suffix = PurePosixPath(path).suffix.lower()
    if suffix == ".py":
        literals, limit = python_source.literals_in_python(text), MAX_SOURCE_NUMBERS
    else:
        dialect = lexer.DIALECTS[suffix]
        literals = list(lexer.literals_in_text(text, dialect))
        limit = MAX_CONFIG_NUMBERS if dialect.kind == "config" else MAX_SOURCE_NUMBERS
    return [literal for literal in literals if not SKIPPED_NAME.search(literal.name)] if len(literals) <= limit else []


def _sources(root: Path) -> Iterator[tuple[str, str]]:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not SKIPPED_FOLDER.fullmatch(name)]
        for name in names:
            path = Path(folder, name)
            relative = path.relative_to(root).as_posix()
            known = path.suffix.lower() in (".py", *lexer.DIALECTS)
            if known and relative.isprintable() and not SKIPPED_FILE.fullmatch(name) and (text := _text(path)):
                yield relative, text


def _text(path: Path) -> str:
    try:
        if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            return ""
        return path.read_bytes().decode()  # not `read_text`, which would change line endings
    except (OSError, UnicodeDecodeError):
        return ""
