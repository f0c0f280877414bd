"""Finds where a candidate's output first differs from the seed's."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from coral_mcp.guest.kit.files import plain_number
from coral_mcp.guest.kit.timed_calls import Instance


class Difference(NamedTuple):
    path: str
    """Where it is, such as `['rows'][3]`."""
    expected: Any
    given: Any


@dataclass(frozen=True)
class Comparison:
    """The options `compare` and `tolerance`. The order of a dictionary's keys never counts."""

    mode: str
    tolerance: float

    def difference(self, expected: Any, given: Any, path: str = "") -> Difference | None:
        if self.mode == "float" and {type(expected), type(given)} in ({float}, {float, int}):
            return None if self._close(expected, given) else Difference(path, expected, given)
        if type(expected) is not type(given):
            return Difference(path, expected, given)
        if (parts := self._parts(expected, given)) is not None:
            return next(filter(None, (self.difference(one, other, path + step) for step, one, other in parts)), None)
        return None if self._same(expected, given) else Difference(path, expected, given)

    def _parts(self, expected: Any, given: Any) -> Iterable[tuple[str, Any, Any]] | None:
        """Each part's step in the path, and its two values. None for values that can only be compared whole."""
        if isinstance(expected, Instance) and expected.name == given.name and not isinstance(expected.state, str):
            return [("", expected.state, given.state)]
        if isinstance(expected, (list, tuple)):
            return _paired("[{}]", expected, given)
        if isinstance(expected, (set, frozenset)):
            return _paired("{{{}}}", sorted(expected, key=repr), sorted(given, key=repr))
        if isinstance(expected, dict):
            keys = (".keys()", set(expected), set(given))
            return [keys, *((f"[{key!r}]", value, given.get(key)) for key, value in expected.items())]
        if hasattr(expected, "dtype"):
            kinds = [] if self.mode == "float" else [(".dtype", expected.dtype.name, given.dtype.name)]
            return [*kinds, (".shape", expected.shape, given.shape), ("", expected.tolist(), given.tolist())]
        return None

    def _same(self, expected: Any, given: Any) -> bool:
        if isinstance(expected, float):  # NaN is the same as NaN, and 0.0 is not the same as -0.0.
            return repr(expected) == repr(given)
        if isinstance(expected, str) and self.mode != "exact":
            wanted, found = expected.split(), given.split()
            return len(wanted) == len(found) and all(map(self._same_token, wanted, found))
        return bool(expected == given)

    def _same_token(self, expected: str, given: str) -> bool:
        if expected == given or self.mode != "float" or re.fullmatch(r"[-+]?\d+ [-+]?\d+", f"{expected} {given}"):
            return expected == given
        one, other = plain_number(expected), plain_number(given)
        return one is not None and other is not None and self._close(one, other)

    def _close(self, expected: float, given: float) -> bool:
        try:
            both_nan = math.isnan(expected) and math.isnan(given)
            return both_nan or math.isclose(expected, given, rel_tol=self.tolerance, abs_tol=self.tolerance)
        except OverflowError:
            return False


def _paired(step: str, expected: Any, given: Any) -> Iterator[tuple[str, Any, Any]]:
    for index in range(min(len(expected), len(given))):
        yield step.format(index), expected[index], given[index]
    yield "'s length", len(expected), len(given)
