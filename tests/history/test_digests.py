"""A digest changes with the rows, and with nothing else."""

import dataclasses
import random
import threading
from collections import Counter
from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dstream.graph.row_fingerprints import agree, combined, digest_of
from dstream.history.compare import unmatched


@dataclasses.dataclass
class Visit:
    pages: set
    seconds: float


def same(one, other):
    verdict = agree(digest_of(one), digest_of(other))
    assert verdict == (not sum(map(len, unmatched(one, other))))
    return verdict


COLUMNS = {
    pa.int32(): lambda rng: rng.randrange(-3, 3),
    pa.uint64(): lambda rng: rng.choice([0, 2**63, 2**64 - 1]),
    pa.bool_(): lambda rng: rng.random() < 0.5,
    pa.string(): lambda rng: rng.choice(["", "a", "ab", "é" * 9]),
    pa.float64(): lambda rng: rng.choice([0.0, 1.5, -1.5, 1e300, 0.001, float("inf"), float("-inf"), float("nan")]),
    pa.decimal128(9, 2): lambda rng: Decimal(rng.randrange(3)) / 4,
    pa.timestamp("us"): lambda rng: datetime(2024, 1, 1) + timedelta(microseconds=rng.randrange(3)),
    pa.month_day_nano_interval(): lambda rng: (rng.randrange(2), rng.randrange(2), 0),
    pa.list_(pa.float64()): lambda rng: [rng.choice([1.0, 2.0, None]) for _ in range(rng.randrange(3))],
    pa.struct({"x": pa.float64(), "y": pa.string()}): lambda rng: {"x": rng.choice([1.0, None]), "y": "a"},
    pa.map_(pa.string(), pa.float64()): lambda rng: [(k, rng.choice([1.0, 2.0])) for k in "ab"[: rng.randrange(3)]],
}


@pytest.mark.parametrize("seed", range(20))
def test_tables_agree_exactly_when_they_hold_the_same_rows(seed):
    rng = random.Random(seed)
    schema = pa.schema({f"c{at}": kind for at, kind in enumerate(rng.choices(list(COLUMNS), k=rng.randint(1, 4)))})

    def value(field):
        return None if rng.random() < 0.2 else COLUMNS[field.type](rng)

    rows = [{field.name: value(field) for field in schema} for _ in range(rng.randint(2, 30))]
    table = pa.Table.from_pylist(rows, schema)
    shuffled, cut = table.take(rng.sample(range(len(rows)), len(rows))), rng.randrange(1, len(rows))
    assert agree(digest_of(table), combined([digest_of(shuffled[:cut]), digest_of(shuffled[cut:])]))
    for _ in range(5):
        edited, field = [dict(row) for row in rows], rng.choice(list(schema))
        one, other = rng.sample(edited, 2)
        if rng.random() < 0.5:
            one[field.name], other[field.name] = other[field.name], one[field.name]
        else:
            one[field.name] = value(field)
        assert same(table, pa.Table.from_pylist(edited, schema)) == (
            Counter(map(str, rows)) == Counter(map(str, edited))
        )


def test_rounding_is_no_difference_and_one_cent_in_many_rows_is():
    rng = np.random.default_rng(0)
    terms, keys = rng.normal(0, 500, (50_000, 8)), np.arange(50_000)
    sums, backwards = terms.cumsum(axis=1)[:, -1], terms[:, ::-1].cumsum(axis=1)[:, -1]
    sums[0] = backwards[0] = 1e200  # It must not hide the others.
    assert (sums != backwards).any()
    assert same(pa.table({"k": keys, "v": sums}), pa.table({"v": backwards, "k": keys}))
    backwards[7] += 0.01
    assert not same(pa.table({"k": keys, "v": sums}), pa.table({"k": keys, "v": backwards}))


def test_a_column_counts_by_its_name():
    assert not same(pa.table({"a": [1], "b": [2]}), pa.table({"a": [2], "b": [1]}))
    assert not same(pa.table({"a": [1]}), pa.table({"b": [1]}))


def test_python_values_that_are_equal_agree_however_they_were_made():
    word = "shared"
    ours = [{"a": 1, "b": 2}, {8, 0}, [word, word], Visit({8, 0}, 0.1 + 0.2), Counter("ab"), 7, 2**70]
    theirs = [{"b": 2, "a": 1}, {0, 8}, [word, word[:2] + word[2:]], Visit({0, 8}, 0.3), Counter("ba"), np.int8(7)]
    assert same(ours, [2**70, *reversed(theirs)])
    assert agree(digest_of(ours), combined([digest_of([value]) for value in ours]))


def test_python_values_that_differ_do_not_agree():
    values = [
        *(None, 0, -1, 2**64 - 1, 2**70, 0.5, float("nan"), "", "a", "\ud800", (), [], {}, set(), (1, 2), (2, 1)),
        *([1, 2], [[1], 2], [1, [2]], {1: 2}, {2: 1}, (0.5, 1.5), (1.5, 0.5), {"a": 0.5, "b": 1.5}),
        *({"a": 1.5, "b": 0.5}, date(2024, 1, 1), date(2024, 1, 2), Decimal(1), Decimal(2), Visit({1}, 1.0)),
        *(Visit({2}, 1.0), Visit({1}, 2.0), np.eye(2), np.ones((2, 2)), pd.DataFrame({"a": [1]})),
        *(
            pd.DataFrame({"a": [2]}),
            pd.DataFrame({"b": [1]}),
            pd.Series([1]),
            pd.Timestamp(1),
            pd.Timestamp(2),
            int,
            str,
        ),
    ]
    digests = [digest_of([value]) for value in values]
    assert [(a, b) for a in range(len(values)) for b in range(a) if agree(digests[a], digests[b])] == []


def test_a_row_may_hold_itself_or_what_cannot_be_pickled():
    def knot():
        row = [threading.Lock(), (n for n in [1])]
        row += [row, row, row]
        return row

    rows = [knot()]
    assert same(rows, [knot()])
    assert list(rows[0][1]) == [1]


def test_digests_are_part_of_the_format():
    table = pa.table({"k": ["tea", None], "n": [1, 2], "mean": [0.5, 2.0], "tags": [["a"], []]})
    assert agree(digest_of(table), [2, "82e82903f97076ee", 1.210597290602, -0.09687175511])
    assert agree(digest_of([("tea", 1, 0.5), {"a": [None]}]), [2, "128b55aa8052ff4b", -0.550860694478, 0.170708171186])
