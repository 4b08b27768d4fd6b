"""Sorting and searching hashes, against NumPy's plain routines."""

import numpy as np
import pyarrow as pa
import pytest

from dstream.core import matching
from dstream.core.hashing import HASH, with_hash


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


@pytest.mark.parametrize("seed", range(20))
def test_groups_are_in_order_of_hash_then_subkeys_then_arrival(seed):
    rng = np.random.default_rng(seed)
    count, scales = rng.choice([0, 1, 50, 3000]), rng.choice([0, 1, 2**20, 2**40, 2**61], 4)
    columns = {f"s{at}": rng.integers(-4, 4, count) * scale for at, scale in enumerate(scales)}
    table = with_hash(pa.table({"k": rng.integers(0, rng.choice([1, 9, 2000]), count), **columns}), ["k"])
    order, begins = matching.group_rows(table, ["k"], list(columns))
    rows = list(zip(*(table[name].to_pylist() for name in (HASH, *columns)), strict=True))
    assert order.tolist() == sorted(range(count), key=rows.__getitem__)
    assert begins.tolist() == [at == 0 or rows[order[at]] != rows[order[at - 1]] for at in range(count)]


def test_a_search_within_ranges_equals_one_of_each_range_alone():
    rng = np.random.default_rng(0)
    values = np.sort(rng.integers(0, 40, 70))
    starts, ends = np.sort(rng.integers(0, 71, (2, 3000)), axis=0)
    targets = rng.integers(-1, 42, 3000)
    wanted = [s + np.searchsorted(values[s:e], target) for s, e, target in zip(starts, ends, targets, strict=True)]
    assert matching.bisect(values, starts, ends, targets).tolist() == wanted
