"""The key hash is part of the checkpoint format, and finding rows must never rest on it alone."""

import collections
import dataclasses
import enum
import itertools
import random
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dstream.core.hashing import HASH, SLOTS, encode_keys, hash_columns, hash_keys, partition_of, slots_of
from dstream.core.matching import group_rows, match
from tests.errors import raises

GOLDEN = [
    (1, 0x910A2DEC89025CC1, 0xA064DF04CD0BB1D3),
    (-1, 0xE4D971771B652C20, 0xA8125D0172D9E948),
    ("", 0xE220A8397B1DCDAF, 0x26C1755F6750EEA0),
    ("tea", 0x9E525801B8DDD971, 0x4B0D3040A2ABD97F),
    ("a longer key than eight bytes", 0x439D6D43F6787FBE, 0x2E6CAB7020CE69B4),
    (b"\0", 0x2A98F501AF37E97F, 0xC624FA70794D4274),
    (1.5, 0xD6DAB18E1392608A, 0x0AB536E9981F350C),
    (None, 0x492B8D6066C09227, 0x6224C9328EC45B82),
    (datetime(2020, 1, 2), 0x8E69BC092FB8317A, 0xE50B585224BFC52D),
    (date(2020, 1, 2), 0xFDDC04162B035AF9, 0x311E09691A3B4E0B),
    (Decimal("1.50"), 0xF3C3AA72047188EE, 0x0AB536E9981F350C),
]


@dataclasses.dataclass(frozen=True)
class Point:
    x: object
    label: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass(frozen=True)
class Caseless:
    text: str

    def __eq__(self, other):
        return self.text.lower() == other.text.lower()

    def __hash__(self):
        return hash(self.text.lower())


Suit = enum.Enum("Suit", "HEARTS SPADES")
Pair = collections.namedtuple("Pair", "left right")


def hashes(array):
    return hash_columns([array], len(array)).tolist()


@pytest.mark.parametrize(("value", "in_a_table", "in_python"), GOLDEN)
def test_hashes_never_change(value, in_a_table, in_python):
    assert hashes(pa.array([value])) == [in_a_table]
    assert hash_keys([value]).tolist() == [in_python]


def test_hashes_of_compound_keys_never_change():
    assert hash_columns([pa.array([1]), pa.array(["a"])], 1).tolist() == [0xB9EE3B5B2BD9756E]
    assert hash_keys([(1, "a", None, frozenset([2, 3]))]).tolist() == [0x47CFD8D42F8F4C26]


def test_a_value_hashes_alike_however_arrow_holds_it():
    words = ["", "a", None, "exactly8", "nine byte", "é" * 20]
    alone = [hashes(pa.array([word], pa.string()))[0] for word in words]
    assert len(set(alone)) == len(words)
    padded = pa.array(["x", *words, "y"])
    for array in (padded[1:-1], pa.array(words, pa.large_string()), pa.array(words).dictionary_encode()):
        assert hashes(array) == alone
    assert hashes(pa.chunked_array([words[:2], [], words[2:]], pa.string())) == alone
    assert hashes(pa.array([-1, None], pa.int8())) == hashes(pa.array([-1, None], pa.int64()))
    assert hashes(pa.array([-0.0, -np.nan], pa.float32())) == hashes(pa.array([0.0, np.nan]))


def test_python_keys_have_the_same_bytes_exactly_when_they_are_equal():
    noon = datetime(2020, 1, 2, 12, tzinfo=UTC)
    keys = [1, 1.0, True, np.int8(1), np.float32(1), Decimal("1.0"), Fraction(1), 1 + 0j, 0, -0.0, False, 0.5, 1j]
    keys += [Decimal("0.5"), Decimal("0.1"), 0.1, 2**70, float(2**70), 2**70 + 1, float("inf"), Decimal("Infinity")]
    keys += ["1", np.str_("1"), b"1", "\ud800", None, "None", (), (1,), ((1,),), (1.0, None), Pair(1, None), ("a", "b")]
    keys += [("ab",), ("ab", ""), frozenset([1, 2]), frozenset([2.0, True]), Point(1, "a"), Point(1.0, "b"), Point(2)]
    keys += [noon, noon.astimezone(timezone(timedelta(hours=2))), pd.Timestamp(noon), noon.replace(tzinfo=None)]
    keys += [noon.date(), datetime(2020, 1, 2), timedelta(1), timedelta(hours=24), Suit.HEARTS, Suit.SPADES]
    for (left, ours), (right, theirs) in itertools.combinations(zip(keys, encode_keys(keys), strict=True), 2):
        plain = [key.item() if isinstance(key, np.generic) else key for key in (left, right)]
        assert (ours == theirs) == (plain[0] == plain[1]), (left, right)
    assert len(set(encode_keys([float("nan"), np.float64("nan"), Decimal("NaN")]))) == 1


def test_text_keys_have_the_same_bytes_alone_as_among_others():
    texts = ["", "tea", "é\0"]
    assert encode_keys(texts).to_pylist() == encode_keys([*texts, 1]).to_pylist()[:-1]
    assert encode_keys([*texts, "\ud800"]).to_pylist()[:-1] == encode_keys(texts).to_pylist()


def test_a_key_with_its_own_equality_can_be_shuffled_but_not_saved():
    assert len(set(hash_keys([Caseless("a"), Caseless("A")]))) == 1
    with raises("UNSUPPORTED_TYPE", "Caseless cannot be saved"):
        encode_keys([Caseless("a")])
    with pytest.raises(TypeError, match="unhashable type: 'list'"):
        hash_keys([[1]])


@pytest.mark.parametrize("num_partitions", [1, 2, 3, 7, 1000])
def test_partitions_are_even_ranges_of_slots(num_partitions):
    edges = [slots_of(partition, num_partitions) for partition in range(num_partitions)]
    assert [low for low, _ in edges] + [SLOTS] == [0] + [high for _, high in edges]
    ends = np.array([[low << 32, (high << 32) - 1] for low, high in edges], np.uint64)
    assert partition_of(ends.ravel(), num_partitions).tolist() == np.repeat(range(num_partitions), 2).tolist()
    sizes = np.bincount(
        partition_of(hash_columns([pa.array(np.arange(400 * num_partitions))], 400 * num_partitions), num_partitions)
    )
    assert 300 < sizes.min() <= sizes.max() < 500


@pytest.mark.parametrize("seed", range(10))
def test_keys_are_told_apart_when_their_hashes_collide(seed):
    rng = random.Random(seed)

    def table(size):
        keys = [rng.choice([None, *"abcdef"]) for _ in range(size)]
        weak = [ord(key or "0") % 2 for key in keys]
        return keys, pa.table({"k": pa.array(keys, pa.string()), HASH: pa.array(weak, pa.uint64())})

    keys, rows = table(40)
    order, begins = group_rows(rows, ["k"])
    groups = [group.tolist() for group in np.split(order, np.flatnonzero(begins)[1:])]
    assert sorted(groups) == sorted([i for i, k in enumerate(keys) if k == key] for key in set(keys))
    asked, probe = table(10)
    found = sorted(zip(*match(rows.take(order), probe, ["k"]), strict=True))
    assert found == [(i, j) for i, key in enumerate(asked) for j, row in enumerate(order) if keys[row] == key]
