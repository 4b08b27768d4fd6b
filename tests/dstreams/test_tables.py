"""`toTable` and `toDStream`."""

from collections import namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dstream import Checkpoint, StreamingContext
from dstream.testing import simulate
from tests.errors import raises

Pair = namedtuple("Pair", "n word")
NOON = datetime(2024, 5, 1, 12)


@dataclass
class Record:
    extra: float
    word: str
    n: int


def tabled(rows, schema, folder, **options):
    run = simulate(lambda stream: stream.repartition(1).toTable(schema), [rows], checkpoint=folder, **options)
    return run.published[0], Checkpoint(folder).rejected()


KINDS = [("a", 1), ["a", 1], {"n": 1, "word": "a", "more": 0}, Pair(1, "a"), Record(0.5, "a", 1)]


@pytest.mark.parametrize("row", KINDS)
def test_rows_of_one_kind(row, tmp_path):
    assert tabled([row, row], "word varchar, n bigint", tmp_path)[0] == [{"word": "a", "n": 1}] * 2


def test_mixed_rows_keep_their_order_and_misfits_are_rejected(tmp_path, master):
    incompatible = [("a",), "a", {"other": 1}, namedtuple("Other", "word m")("a", 1), ("a", 1.7), None]
    rows, rejected = tabled([*KINDS, *incompatible, {"n": 2}], "word varchar, n bigint", tmp_path, master=master)
    assert rows == [{"word": "a", "n": 1}] * 5 + [{"word": None, "n": 2}]
    assert rejected["record"].tolist() == list(map(repr, incompatible))
    assert set(rejected["reason"]) == {"malformed"}
    assert rejected["detail"][4] == "n: 1.7 is not a bigint"


@pytest.mark.parametrize(
    ("kind", "fitting", "incompatible"),
    [
        ("bigint", {1: 1, 2.0: 2, np.int8(3): 3, pd.NA: None}, [1.7, True, "1", 2**63, float("nan"), float("inf")]),
        ("utinyint", {255: 255}, [256, -1]),
        ("double", {1: 1.0, np.float32(0.5): 0.5}, [2**53 + 1, True, "1.5", Decimal("0.1")]),
        ("float", {0.5: 0.5}, [1e300]),
        ("boolean", {True: True, np.False_: False}, [1, "true"]),
        ("varchar", {"é": "é"}, [1, b"a", "\ud800"]),
        ("blob", {b"a": b"a"}, ["a"]),
        ("decimal(4,2)", {Decimal("1.5"): Decimal("1.50"), 2: 2}, [Decimal("1.005"), 100, 0.5]),
        ("date", {NOON.date(): NOON.date(), np.datetime64("2024-05-02"): date(2024, 5, 2)}, [NOON, 1, "2024-05-01"]),
        ("time", {time(1, 2): time(1, 2)}, [NOON, 1]),
        (
            "timestamp",
            {datetime(2024, 5, 1, 14, tzinfo=timezone(timedelta(hours=2))): NOON, NOON: NOON, pd.NaT: None},
            [NOON.date(), 1714564800],
        ),
        ("timestamptz", {NOON: NOON.replace(tzinfo=UTC)}, [1.5]),
        ("interval", {timedelta(1, 2): pa.MonthDayNano([0, 1, 2 * 10**9])}, [1]),
        ("int[]", {(1, None): [1, None]}, [[1.5], "12", 1]),
        ("struct(n int, word varchar)", {Pair(1, "a"): {"n": 1, "word": "a"}}, [{"n": 1.5}, 1]),
        ("map(varchar, int)", {None: None}, [{"a": 1.5}, {None: 1}]),
    ],
)
def test_no_value_is_cast_to_fit(kind, fitting, incompatible):
    batches = [[(value,)] for value in [*fitting, *incompatible]] + [[(value,) for value in [*fitting, *incompatible]]]
    run = simulate(lambda stream: stream.toTable(f"x {kind}"), batches)
    assert [row["x"] for rows in run.published for row in rows] == list(fitting.values()) * 2


def test_scalars_and_lists_fill_a_single_column(tmp_path):
    assert tabled(["a", None], "x varchar", tmp_path / "1")[0] == [{"x": "a"}, {"x": None}]
    assert tabled([[1], [2, 3]], "x int[]", tmp_path / "2")[0] == [{"x": [1]}, {"x": [2, 3]}]


def test_a_table_has_no_rows_between_slides():
    run = simulate(lambda stream: stream.window(2, 2).toTable("n int").select("n + 1 AS m"), [[1], [2], [3]])
    assert run.published == [[], [{"m": 2}, {"m": 3}], []]


def test_named_tuples_can_be_kept_in_state(master):
    def job(table):
        rows = table.where("n > 0").toDStream().map(lambda row: (row.n, row))
        return rows.updateStateByKey(lambda new, old: old or new[0]).map(lambda pair: pair[1])

    frames = [pd.DataFrame({"n": [0, 1], "unit price": [1.5, None]})] * 2
    [row] = simulate(job, frames, restartAfter=[0], master=master).published[1]
    assert (row, row._fields, repr(row)) == ((1, None), ("n", "_1"), "Row(n=1, _1=None)")


def test_a_backlog_of_tables_reaches_the_dstream():
    seen = []
    with StreamingContext() as ssc:
        numbers = ssc.tableStream([pd.DataFrame({"n": [n]}) for n in range(3)]).toDStream()
        numbers.window(2).foreachRDD(lambda rdd: seen.append([row.n for row in rdd.collect()]))
        ssc.processAllAvailable()
    assert seen == [[0], [0, 1], [1, 2]]


def test_an_updating_table_cannot_become_a_dstream():
    with raises("UPDATING_INPUT_UNSUPPORTED", r"changes\(\)"):
        simulate(lambda table: table.groupBy("n").agg("count(*) AS c").toDStream(), [pd.DataFrame({"n": [1]})])
