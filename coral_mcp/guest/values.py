"""How values cross between a candidate and a grader: as data of a fixed set of types, and nothing that runs.

The layout is a frame's: a JSON document, then the raw buffers that it points into. Every JSON object in the
document is a tag, so no value can be mistaken for one.
"""

from __future__ import annotations

import importlib
import json
import numbers
import os
import sys
from collections.abc import Iterable, Mapping

from coral_mcp.guest.frames import PREFIX

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NUMERIC = frozenset(
    order + kind + size for order in "<>|" for kind in "biufc" for size in ("1", "2", "4", "8", "12", "16", "24", "32")
)
_SCALARS = (type(None), bool, int, float, str)
_PLAIN = frozenset(_SCALARS) - {int}
_HUGE = 1 << 2000
"""Python may refuse to write or read a larger integer in decimal."""
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_FROM_TEXT = {
    "decimal": ("decimal", "Decimal"),
    "uuid": ("uuid", "UUID"),
    "path": ("pathlib", "PosixPath"),
    "pure_path": ("pathlib", "PurePosixPath"),
}
"""The classes that are rebuilt from their `str`."""


def encode(value: Any) -> bytes:
    """Raises `TypeError` for what cannot cross."""
    buffers = bytearray()
    document = json.dumps(_flatten(value, buffers), separators=(",", ":"), check_circular=False).encode()
    return PREFIX.pack(len(document), len(buffers)) + document + buffers


def decode(data: bytes) -> Any:
    """Raises `ValueError` for anything that `encode` would not have written."""
    try:
        start = PREFIX.size + int.from_bytes(data[:4], "big")
        buffers = memoryview(data)[start:]
        position = [0]
        return json.loads(data[PREFIX.size : start].decode(), object_hook=lambda tag: _restore(tag, buffers, position))
    except (TypeError, LookupError, RecursionError, ArithmeticError, ImportError, OSError) as error:
        raise ValueError(str(error)) from error


def _flatten(value: Any, buffers: bytearray, hashable: bool = False) -> Any:
    """`hashable` is for a key or a member of a set, where a tuple must stay one."""
    if isinstance(value, (list, tuple, range)):
        items = _flatten_all(value, buffers, hashable)
        return {"tuple": items} if hashable else items
    if isinstance(value, (dict, Mapping)) and not hashable:
        return {"dict": [_flatten_all(value, buffers, True), _flatten_all(value.values(), buffers, False)]}
    if isinstance(value, int) and not -_HUGE < value < _HUGE:
        return {"int": hex(value)}
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, (bytes, bytearray)):
        buffers += value
        return {"bytes": len(value)}
    if isinstance(value, (set, frozenset)):
        return {"set" if isinstance(value, set) else "frozenset": _flatten_all(value, buffers, True)}
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray) and value.dtype.str in _NUMERIC:
        buffers += numpy.asarray(value).tobytes()
        return {"array": [value.dtype.str, list(value.shape), value.nbytes]}
    if numpy and isinstance(value, numpy.bool_):
        return bool(value)
    if tag := _library_tag(value):
        return tag
    return _flatten(_plainer(value, hashable), buffers, hashable)


def _flatten_all(values: Iterable[Any], buffers: bytearray, hashable: bool) -> list[Any]:
    """Encoding is part of a timed call, so the usual items cost no call of their own."""
    flat = []
    for item in values:
        is_plain = (kind := type(item)) in _PLAIN or (kind is int and -_HUGE < item < _HUGE)
        flat.append(item if is_plain else _flatten(item, buffers, hashable))
    return flat


def _is(value: Any, module: str, name: str) -> bool:
    """Imports nothing: there is no instance of a class whose module is not loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _library_tag(value: Any) -> dict[str, Any] | None:
    if _is(value, "datetime", "datetime"):
        return {"datetime": [value.year, value.month, value.day, *_time_fields(value)]}
    if _is(value, "datetime", "date"):
        return {"date": [value.year, value.month, value.day]}
    if _is(value, "datetime", "time"):
        return {"time": _time_fields(value)}
    if _is(value, "datetime", "timedelta"):
        return {"timedelta": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, complex) or _is(value, "numpy", "complexfloating"):
        return {"complex": [float(value.real), float(value.imag)]}
    return next(({kind: [str(value)]} for kind, source in _FROM_TEXT.items() if _is(value, *source)), None)


def _time_fields(value: Any) -> list[Any]:
    offset = value.utcoffset()
    zone = value.tzinfo.key if _is(value.tzinfo, "zoneinfo", "ZoneInfo") else None
    seconds = None if offset is None else offset.total_seconds()
    return [value.hour, value.minute, value.second, value.microsecond, value.fold, seconds, zone]


def _plainer(value: Any, hashable: bool) -> Any:
    """The data in a value whose class the other side does not have."""
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if _is(value, "enum", "Enum"):
        return value.value
    if hasattr(type(value), "__dataclass_fields__"):
        fields = [(each.name, getattr(value, each.name)) for each in sys.modules["dataclasses"].fields(value)]
        return fields if hashable else dict(fields)
    kind = f"an array of {value.dtype}" if _is(value, "numpy", "ndarray") else type(value).__name__
    raise TypeError(
        f"{kind} cannot be passed: use numbers, text, bytes, lists, dicts, sets, dates, dataclasses and numeric arrays"
    )


def _restore(tag: dict[str, Any], buffers: memoryview, position: list[int]) -> Any:
    ((kind, content),) = tag.items()
    if kind not in ("bytes", "int") and type(content) is not list:
        raise ValueError("a tag has no fields")
    if kind == "dict":
        keys, items = content
        if len(keys) != len(items):
            raise ValueError("a key has no value")
        return dict(zip(keys, items))  # noqa: B905 - Python 3.9 has no `strict`.
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](content)
    if kind == "int":
        return int(content, 16)
    if kind not in ("bytes", "array"):
        return _from_fields(kind, content)
    size = content if kind == "bytes" else content[2]
    # Buffers are read once and in order, so a small message cannot expand by pointing at one many times.
    start = position[0]
    if type(size) is not int or not 0 <= size <= len(buffers) - start:
        raise ValueError("a buffer is missing")
    position[0] += size
    if kind == "bytes":
        return bytes(buffers[start : start + size])
    if content[0] not in _NUMERIC:
        raise ValueError("unknown kind of array")
    import numpy

    return numpy.frombuffer(buffers[start : start + size], dtype=content[0]).reshape(content[1]).copy()


def _from_fields(kind: str, fields: list[Any]) -> Any:
    if kind == "complex":
        return complex(*fields)
    if kind in _FROM_TEXT:
        (written,), (module, name) = fields, _FROM_TEXT[kind]
        return getattr(importlib.import_module(module), name)(str(written))
    import datetime

    if kind in ("date", "timedelta"):
        return getattr(datetime, kind)(*fields)
    *parts, fold, seconds, zone = fields
    fixed = None if seconds is None else datetime.timezone(datetime.timedelta(seconds=seconds))
    moment = {"datetime": datetime.datetime, "time": datetime.time}[kind](*parts, tzinfo=fixed, fold=fold)
    if zone and (rules := _named_zone(zone)) and moment.replace(tzinfo=rules).utcoffset() == moment.utcoffset():
        return moment.replace(tzinfo=rules)
    return moment


def _named_zone(name: str) -> Any:
    """Only one that is in the system's database, since `ZoneInfo` would otherwise import a package named after it."""
    import zoneinfo

    if ".." not in name and any(os.path.isfile(f"{folder}/{name}") for folder in zoneinfo.TZPATH):
        return zoneinfo.ZoneInfo(name)
    return None
