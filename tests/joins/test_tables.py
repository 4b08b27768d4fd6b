"""The join of a stream with a table that the program holds."""

import random
from datetime import UTC, date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

from dstream.core import pickles
from tests import oracle
from tests.errors import raises
from tests.joins.scripts import context


def joined(checkpoint, left, right, *args, **options):
    with context(checkpoint) as ssc:
        view = ssc.tableStream([left]).join(right, *args, **options).toMemory()
        ssc.processAllAvailable()
    return view.toArrow()


def random_table(rng, rows, value):
    return pa.table(
        {
            "k": pa.array(rng.choices([None, "", "a", "b", "a long key, é"], k=rows), pa.string()),
            "n": pa.array(rng.choices([None, 0.0, -0.0, 1.5, float("nan")], k=rows), pa.float64()),
            value: pa.array([[{"id": n}] * (n % 3) for n in range(rows)], pa.list_(pa.struct([("id", pa.int64())]))),
        }
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_it_equals_sql(tmp_path, seed):
    rng = random.Random(seed)
    how, on = ["inner", "left", "semi", "anti"][seed % 4], [["k"], ["n"], ["k", "n"]][seed % 3]
    table = pa.concat_tables(random_table(rng, rng.choice([0, 8]), "b") for _ in range(3))
    table = table.rename_columns([name if name in on else f"its_{name}" for name in table.column_names])
    stream = random_table(rng, 60, "a")
    result = oracle.run(lambda ssc, s: s.join(table, on, how), seed, tmp_path, batches=3, s=stream)
    using = f"JOIN t USING ({', '.join(on)})"
    result.check(f"FROM s {how} {using}", t=table)
    assert result.checkpoint.batches()["unmatched"].sum() == len(oracle.sql(f"FROM s ANTI {using}", s=stream, t=table))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [  # The first keys are equal. The second would be, after a cast that loses something.
        (pa.array([1, 2]), pa.array([1.0, 1.7])),
        (pa.array([1, 2**53 + 1]), pa.array([1.0, 2.0**53])),
        (pa.array([1.0, 2.0**53]), pa.array([1, 2**53 + 1])),
        (pa.array([1, 0], pa.int32()), pa.array([1, 2**32])),
        (pa.array([1, -1]), pa.array([1, 2**64 - 1], pa.uint64())),
        (pa.array([0.5, 0.1], pa.float32()), pa.array([0.5, 0.1])),
        (pa.array([Decimal("1.5"), Decimal("2.3")]), pa.array([Decimal("1.50"), Decimal("2.25")])),
        (pa.array([date(2024, 1, 1), date(2024, 1, 2)]), pa.array([datetime(2024, 1, 1), datetime(2024, 1, 2, 9)])),
        (pa.array([1, 2], pa.timestamp("us")), pa.array([1000, 2001], pa.timestamp("ns", "Asia/Tokyo"))),
        (pa.array([0, 1], pa.timestamp("ns", "UTC")), pa.array([0, 1], pa.timestamp("s"))),
        (pa.array([datetime(2024, 1, d, tzinfo=UTC) for d in (1, 2)]), pa.array([date(2024, 1, d) for d in (1, 3)])),
        (pa.array(["a", "b"]), pa.array(["a", "B"], pa.large_string()).dictionary_encode()),
    ],
)
def test_keys_of_different_types_match_only_if_exactly_equal(tmp_path, ours, theirs):
    rows = joined(tmp_path, pa.table({"k": ours}), pa.table({"k": theirs, "v": [1, 2]}), "k", "left")
    assert rows.to_pydict() == {"k": ours.to_pylist(), "v": [1, None]}


def test_no_column_is_lost(tmp_path):
    left, right = pd.DataFrame({"id": [1], "Day": [2], "v": [3]}), pd.DataFrame({"ref": [1], "day": [2], "V": [4]})
    rows = joined(tmp_path / "a", left, right, {"ID": "ref", "day": "day"})
    assert rows.to_pylist() == [{"id": 1, "Day": 2, "v": 3, "ref": 1, "V_right": 4}]
    assert (
        joined(tmp_path / "b", left, right.set_index("day"), "day", "left_outer", suffix="2").column_names[-1] == "V2"
    )


def test_an_empty_frame_has_no_say_in_the_type_of_the_key(tmp_path):
    rows = joined(tmp_path, pd.DataFrame({"k": ["a"]}), pd.DataFrame({"k": []}), "k", "anti")
    assert rows.to_pylist() == [{"k": "a"}]


def test_later_changes_to_the_frame_do_not_show(tmp_path):
    table = pd.DataFrame({"k": [1], "v": [1]})
    with context(tmp_path) as ssc:
        view = ssc.tableStream([pa.table({"k": [1]})]).join(table, "k").toMemory()
        table.loc[0, "v"] = 2
        ssc.step()
    assert view.toArrow()["v"].to_pylist() == [1]


def test_only_keys_and_demanded_columns_are_parsed(tmp_path):
    with context(tmp_path) as ssc:
        stream = ssc.tableStream([pd.DataFrame({"k": [1], "a": [2], "b": [3]})])
        view = stream.join(pd.DataFrame({"k": [1], "b": [4], "c": [5]}), "k").select("a", "b_right").toMemory()
        assert "parses a, k]" in ssc.explain()
        ssc.step()
    assert view.toArrow().to_pylist() == [{"a": 2, "b_right": 4}]


def test_the_table_is_not_sent_with_each_batch(tmp_path, client, monkeypatch):
    table = pa.table({"k": range(100_000), "v": range(100_000)})
    with context(tmp_path, client, partitions=2) as ssc:
        view = ssc.tableStream([pa.table({"k": [5, 99_999]})] * 2).join(table, "k").toMemory()
        ssc.step()
        sent, dumps = [], pickles.dumps_code
        monkeypatch.setattr(pickles, "dumps_code", lambda value: sent.append(dumps(value)) or sent[-1])
        ssc.step()
    assert view.toArrow()["v"].to_pylist() == [5, 99_999] * 2
    assert 0 < sum(map(len, sent)) < table.nbytes / 20


@pytest.mark.parametrize(
    ("table", "options", "code", "message"),
    [
        ({"k": [1]}, {"how": "sideways"}, "INVALID_ARGUMENT", "not a kind of join"),
        ({"k": [1]}, {"within": "1m"}, "INVALID_ARGUMENT", "a table has no event time"),
        ({"k": [1]}, {"on": []}, "INVALID_ARGUMENT", "needs the columns to match on"),
        ({"key": [1]}, {}, "COLUMN_NOT_FOUND", "right side finds no column 'k'"),
        ({"k": ["1"]}, {}, "TYPE_MISMATCH", r"cannot match k \(bigint\) with k \(varchar\)"),
        ({"k": [True]}, {}, "TYPE_MISMATCH", r"cannot match k \(bigint\) with k \(boolean\)"),
        ({"k": [[1]]}, {}, "UNSUPPORTED_TYPE", "cannot match on k"),
        ({"k": [1], "v": [1], "v_right": [1]}, {}, "DUPLICATE_COLUMN", "has v on both sides"),
        ({"k": [1], "_ds_time": [1]}, {}, "INVALID_NAME", "cannot be a column's name"),
    ],
)
def test_what_cannot_work_is_refused_when_the_job_is_built(tmp_path, table, options, code, message):
    with context(tmp_path) as ssc, raises(code, message):
        ssc.tableStream([], "k bigint, v bigint").join(pa.table(table), **{"on": "k", **options})
