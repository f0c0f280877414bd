"""Calls a function for the `speedup` grader, in the candidate's sandbox and in the seed's.

Submitted code can replace whatever runs in its process, so any work of ours within a timed call is a gain that it
could claim. A timed call therefore leaves that work to C: the arguments arrive pickled, and only a hash of the output
goes back. Nothing that a candidate made is ever unpickled. Where two hashes differ, `last_output` gives the data.
"""

from __future__ import annotations

import copyreg
import hashlib
import os
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from coral_mcp.guest import candidate

PICKLE_PROTOCOL = 3
"""The last that writes a set as a call of its class, which `_SetInOrder` relies on."""
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, dict)}

_function: Callable[..., Any]
_output: tuple[str, Any]
_error: BaseException | None = None


@dataclass(frozen=True)
class Instance:
    """An object of a class that the grader does not import, as its class's name and its state."""

    name: str
    state: Any

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return self.state if isinstance(self.state, str) else f"{self.name}({self.state!r})"


def load(target: str) -> None:
    global _function
    _function = candidate._load(target, os.getcwd())


def call(pickled_arguments: bytes) -> tuple[str, float]:
    """The output's fingerprint, and the function's time by this process's clock. Trust that only from the seed."""
    global _output, _error
    arguments = pickle.loads(pickled_arguments)
    started = time.perf_counter()
    try:
        value = _function(*arguments)
        _output, _error = ("yields", list(value)) if isinstance(value, Iterator) else ("returns", value), None
    except (Exception, SystemExit) as error:  # noqa: BLE001 - a failure is an output, which both sides must share.
        _output, _error = ("raises", type(error).__name__), error
    seconds = time.perf_counter() - started
    return fingerprint(_output), seconds


def last_output() -> tuple[Any, str]:
    """The last call's output for `from_data`, and the message of its exception, if any."""
    return to_data(_output), str(_error or "")


def fingerprint(value: Any) -> str:
    """Equal fingerprints mean equal values, of the same types and in the same order."""
    digest = hashlib.sha256()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update), PICKLE_PROTOCOL)
    pickler.fast = True  # Otherwise the bytes depend on which equal objects are also identical.
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"the output cannot be compared ({error}). Return what pickle takes, with no cycles") from None
    return digest.hexdigest()


def to_data(value: Any) -> Any:
    """A form that crosses to the grader with every type intact. Each list in it starts with a tag."""
    kind = type(value)
    if kind is int and value.bit_length() > 10_000:  # Too long for Python to write in decimal.
        return ["int", hex(value)]
    if kind in (type(None), bool, int, float, str, bytes):
        return value
    if kind in _CONTAINERS.values():
        return [kind.__name__, *map(to_data, value.items() if kind is dict else value)]
    if kind.__module__ == "numpy" and getattr(getattr(value, "dtype", None), "kind", "O") in "biuf":
        return value
    return ["instance", kind.__name__, to_data(_state(value))]


def _state(value: Any) -> Any:
    if isinstance(value, type):
        return value.__name__
    if type(value).__module__ in ("datetime", "decimal"):
        return repr(value)
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(PICKLE_PROTOCOL)
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]


def from_data(data: Any, containers: Mapping[str, Callable[..., Any]] = _CONTAINERS) -> Any:
    """Raises `TypeError`, `ValueError` or `LookupError` for what `to_data` would not have written."""
    if not isinstance(data, list):
        return data
    if data[0] == "int":
        return int(data[1], 16)
    items = [from_data(item, containers) for item in data[1:]]
    return Instance(*items) if data[0] == "instance" else containers[data[0]](items)


def fingerprint_of_data(data: Any) -> str:
    """The fingerprint that the output had in its own process, unless it holds an `Instance`."""
    sets = {kind.__name__: partial(_SetInOrder, kind) for kind in (set, frozenset)}
    return fingerprint(from_data(data, {**_CONTAINERS, **sets}))


class _SetInOrder:
    """Pickles as a set does whose items come in this order. A real set's order differs between processes."""

    def __init__(self, kind: type, items: list[Any]) -> None:
        self._reduced = kind, (items,)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced
