"""How values cross between a candidate and a grader: bytes, JSON values and numeric arrays, and nothing that runs.

The layout is a frame's: a JSON document, then the raw buffers that it points into. Every JSON object in the
document is a tag, so no value can be mistaken for one.
"""

from __future__ import annotations

import json
import numbers
import sys
from collections.abc import Mapping

from coral_mcp.guest.frames import PREFIX

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NUMERIC = frozenset(
    order + kind + size for order in "<>|" for kind in "biufc" for size in ("1", "2", "4", "8", "12", "16", "24", "32")
)
_SCALARS = (type(None), bool, int, float, str)


def encode(value: Any) -> bytes:
    """Raises `TypeError` for what cannot cross."""
    buffers = bytearray()
    document = json.dumps(_flatten(value, buffers), separators=(",", ":")).encode()
    return PREFIX.pack(len(document), len(buffers)) + document + buffers


def decode(data: bytes) -> Any:
    """Raises `ValueError` for anything that `encode` would not have written."""
    try:
        start = PREFIX.size + int.from_bytes(data[:4], "big")
        buffers = memoryview(data)[start:]
        position = [0]
        return json.loads(data[PREFIX.size : start].decode(), object_hook=lambda tag: _restore(tag, buffers, position))
    except (TypeError, LookupError, RecursionError, OverflowError, ImportError) as error:
        raise ValueError(str(error)) from error


def _flatten(value: Any, buffers: bytearray) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, (list, tuple, range)):
        return [_flatten(item, buffers) for item in value]
    if isinstance(value, Mapping):
        return {"dict": [[_key(key, buffers), _flatten(item, buffers)] for key, item in value.items()]}
    if isinstance(value, (bytes, bytearray)):
        buffers += value
        return {"bytes": len(value)}
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray) and value.dtype.str in _NUMERIC:
        buffers += numpy.asarray(value).tobytes()
        return {"array": [value.dtype.str, list(value.shape), value.nbytes]}
    if numpy and isinstance(value, numpy.bool_):
        return bool(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    kind = f"an array of {value.dtype}" if numpy and isinstance(value, numpy.ndarray) else type(value).__name__
    raise TypeError(f"{kind} cannot be passed: use numbers, text, bytes, lists, dicts and numeric numpy arrays")


def _key(key: Any, buffers: bytearray) -> Any:
    flat = _flatten(key, buffers)
    if not isinstance(flat, _SCALARS):
        raise TypeError(f"{type(key).__name__} cannot be passed as a key: use text or a number")
    return flat


def _restore(tag: dict[str, Any], buffers: memoryview, position: list[int]) -> Any:
    ((kind, content),) = tag.items()
    if kind == "dict":
        return dict(content)
    size = content if kind == "bytes" else content[2]
    # Buffers are read once and in order, so a small message cannot expand by pointing at one many times.
    start = position[0]
    if type(size) is not int or not 0 <= size <= len(buffers) - start:
        raise ValueError("a buffer is missing")
    position[0] += size
    if kind == "bytes":
        return bytes(buffers[start : start + size])
    if kind != "array" or content[0] not in _NUMERIC:
        raise ValueError("unknown kind of value")
    import numpy

    return numpy.frombuffer(buffers[start : start + size], dtype=content[0]).reshape(content[1]).copy()
