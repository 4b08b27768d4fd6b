"""Sorting and searching hashes, against NumPy's plain routines."""

import numpy as np
import pytest

from dstream.core import matching


def hashes(rng, count):
    """Some are equal, and some differ only in their lowest bits."""
    distinct = rng.integers(0, 2**64, max(count // 3, 1), np.uint64)
    return rng.choice(distinct, count) ^ rng.integers(0, 3, count, np.uint64)


@pytest.mark.parametrize("count", [0, 1, 999, 1023, 1024, 1025, 20_000])
def test_the_order_of_hashes_is_stable(count):
    values = hashes(np.random.default_rng(count), count)
    for given in (values, np.sort(values), np.concatenate([np.sort(values)] * 3)):
        assert np.array_equal(matching.by_hash(given), np.argsort(given, kind="stable"))


@pytest.mark.parametrize("count", [0, 1, 2, 3, 255, 256, 257, 5000])
@pytest.mark.parametrize("in_step", [False, True])
def test_ranges_hold_exactly_the_equal_hashes(count, in_step, monkeypatch):
    monkeypatch.setattr(matching, "_CACHED_HASHES", 0 if in_step else 1 << 30)
    rng = np.random.default_rng(count)
    stored = np.sort(hashes(rng, count))
    wanted = np.concatenate([stored, stored + 1, hashes(rng, 1000), np.array([0, 2**64 - 1], np.uint64)])
    starts, ends = np.searchsorted(stored, wanted), np.searchsorted(stored, wanted, "right")
    held = np.flatnonzero(starts < ends)
    assert np.array_equal(matching.hash_ranges(stored, wanted), [held, starts[held], ends[held]])
