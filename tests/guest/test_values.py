import json
import math
import subprocess
import sys
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePosixPath
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coral_mcp.guest.frames import PREFIX
from coral_mcp.guest.values import decode, encode

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
ZONES = st.none() | st.sampled_from([timezone(timedelta(hours=-7, seconds=1)), ZoneInfo("Europe/Paris")])
TIMES = st.dates() | st.times(timezones=ZONES) | st.datetimes(timezones=ZONES) | st.timedeltas()
PATHS = st.sampled_from([Path("a/b"), PurePosixPath("/c")])
OTHERS = st.binary() | st.decimals() | st.uuids() | st.complex_numbers() | TIMES | PATHS
KEYS = st.sampled_from(["dict", "bytes", "set"]) | st.integers() | st.text() | st.tuples(st.binary(), st.tuples(TIMES))
VALUES = st.recursive(SCALARS | OTHERS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8)


@given(VALUES)
def test_values_cross_unchanged(value):
    assert repr(decode(encode(value))) == repr(value)


def test_tuples_become_lists_scalars_numbers_and_arrays_stay_arrays():
    grid = np.arange(6, dtype=np.float32).reshape(2, 3).T
    pair, whole, flag, array, nan, inf = decode(encode([(1, 2), np.int8(3), np.True_, grid, math.nan, -np.inf]))
    assert (pair, type(whole), flag, math.isnan(nan), inf) == ([1, 2], int, True, True, -math.inf)
    assert array.dtype == np.float32
    assert array.tolist() == grid.tolist()


@dataclass(frozen=True)
class Point:
    x: int
    tags: tuple


def test_sets_and_huge_integers_keep_their_types():
    value = [{1, (2, "b"), frozenset({b"c"})}, frozenset(), -(7**20_000), {7**20_000: None}]
    arrived = decode(encode(value))
    assert arrived == value
    assert list(map(type, arrived)) == list(map(type, value))


def test_a_repeated_hour_keeps_its_zone_and_its_moment():
    second = datetime(2024, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1)
    arrived = decode(encode(second))
    assert (arrived.tzinfo, arrived.timestamp()) == (second.tzinfo, second.timestamp())


def test_dataclasses_enums_and_fractions_arrive_as_plain_data():
    colour = Enum("Colour", {"RED": ("r", 1)})
    arrived = decode(encode([Point(1, (colour.RED,)), {Point(2, ())}, Fraction(1, 3)]))
    assert arrived == [{"x": 1, "tags": [["r", 1]]}, {(("x", 2), ("tags", ()))}, 1 / 3]


def test_plain_values_and_unknown_zones_import_no_library():
    script = """
import sys
from coral_mcp.guest.values import PREFIX, decode, encode
before = set(sys.modules)
decode(encode([1, {"a": {b"b"}}]))
assert set(sys.modules) == before
document = b'{"time": [1, 2, 3, 4, 0, 60, "Planted/Zone"]}'
print(decode(PREFIX.pack(len(document), 0) + document), "tzdata" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "01:02:03.000004+00:01 False\n"


@pytest.mark.parametrize("value", [object(), iter([1]), np.array([object()]), Point, print])
def test_anything_else_is_refused(value):
    with pytest.raises(TypeError, match="cannot be passed"):
        encode(value)


@pytest.mark.parametrize(
    "document",
    [
        {"array": ["|O8", [1], 8]},
        {"array": ["<f8", [10**12], 8]},
        [{"bytes": 8}, {"bytes": 8}],
        {"bytes": -1},
        {"dict": [[[]], [1]]},
        {"dict": [[1, 2], [1]]},
        {"set": [[]]},
        {"set": [{"decimal": ["sNaN"]}]},
        {"decimal": ["one"]},
        {"date": [2020, 13, 1]},
        {"timedelta": [1e300]},
        {"time": [1, 2, 3, 4, 0, 10**6, None]},
        {"pickle": [0, 0, 0]},
        {},
    ],
)
def test_a_forged_value_is_refused(document):
    encoded = json.dumps(document).encode()
    with pytest.raises(ValueError):  # noqa: PT011 - the wording is numpy's or Python's.
        decode(PREFIX.pack(len(encoded), 8) + encoded + bytes(8))
