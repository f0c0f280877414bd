"""YAML as other systems read it: the last of two equal keys wins, and yes, no, on and off are booleans."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.task.yaml_file import MAX_FOREIGN_BYTES, read_text

_MAX_DEPTH = 50
_MAX_EXPANDED = 2 * MAX_FOREIGN_BYTES
_VALUE_SIZE = 8
"""The size counted for each value, in addition to its characters."""
_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


class _Constructor(SafeConstructor):
    def check_mapping_key(self, *_: Any, **__: Any) -> bool:
        return True

    def text_or_boolean(self, node: ScalarNode) -> str | bool:
        value = text.storable(node.value)
        return value if node.style else _BOOLEANS.get(value.lower(), value)


_Constructor.add_constructor("tag:yaml.org,2002:str", _Constructor.text_or_boolean)
_Constructor.add_constructor("tag:yaml.org,2002:binary", _Constructor.text_or_boolean)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.text_or_boolean)


def read(file: Path) -> dict[str, Any]:
    parser = YAML(typ="safe", pure=True)
    parser.Constructor = _Constructor
    parser.allow_duplicate_keys = True
    try:
        _check_bounds(file, content := read_text(file, MAX_FOREIGN_BYTES))
        values = parser.load(content)
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        raise CoralError(f"{file}:{line}: {error.problem}. Check the indentation and the quotes.") from None
    except (YAMLError, ValueError, TypeError, LookupError, OverflowError, AssertionError, RecursionError) as error:
        raise CoralError(f"{file}: {text.one_line(str(error))}. Save it as plain YAML in UTF-8.") from None
    if not isinstance(values, dict | None):
        raise CoralError(f"{file}: expected lines of the form 'key: value'.")
    return values or {}


def _check_bounds(file: Path, content: str) -> None:
    """Refuse a file whose aliases would expand to more than fits in memory."""
    total, sizes, opened = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in YAML(typ="safe", pure=True).parse(content):
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, total))
            total, sizes[event.anchor] = total + _VALUE_SIZE, _MAX_EXPANDED  # Refuses a recursive alias.
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        elif isinstance(event, events.ScalarEvent):
            sizes[event.anchor] = _VALUE_SIZE + len(event.value)
            total += sizes[event.anchor]
        elif isinstance(event, events.AliasEvent):
            total += sizes.get(event.anchor, 0)
        if len(opened) > _MAX_DEPTH or total > _MAX_EXPANDED:
            limits = f"{_MAX_DEPTH} levels or {text.size(_MAX_EXPANDED)}"
            raise CoralError(f"{file}:{event.start_mark.line + 1}: more than {limits}, counting aliases. Flatten it.")
