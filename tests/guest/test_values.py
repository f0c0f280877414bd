import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coral_mcp.guest.frames import PREFIX
from coral_mcp.guest.values import decode, encode

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
KEYS = st.sampled_from(["dict", "bytes", "array"]) | st.integers() | st.text()
VALUES = st.recursive(SCALARS | st.binary(), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8)


@given(VALUES)
def test_values_cross_unchanged(value):
    assert repr(decode(encode(value))) == repr(value)


def test_tuples_become_lists_scalars_numbers_and_arrays_stay_arrays():
    grid = np.arange(6, dtype=np.float32).reshape(2, 3).T
    pair, whole, flag, array, nan, inf = decode(encode([(1, 2), np.int8(3), np.True_, grid, math.nan, -np.inf]))
    assert (pair, type(whole), flag, math.isnan(nan), inf) == ([1, 2], int, True, True, -math.inf)
    assert array.dtype == np.float32
    assert array.tolist() == grid.tolist()


@pytest.mark.parametrize("value", [object(), {1, 2}, np.array([object()]), {(1, 2): 3}, print])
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
        {"dict": [[[], 1]]},
        {"pickle": [0, 0, 0]},
        {},
    ],
)
def test_a_forged_value_is_refused(document):
    encoded = json.dumps(document).encode()
    with pytest.raises(ValueError):  # noqa: PT011 - the wording is numpy's or Python's.
        decode(PREFIX.pack(len(encoded), 8) + encoded + bytes(8))
