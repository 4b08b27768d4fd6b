"""A query that is run again reuses its set-up, and nothing else."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from dstream.expr import database
from dstream.expr.database import SqlError, fetch, query


def test_each_run_sees_its_own_rows_types_and_time():
    sql = "SELECT max(v), epoch_ms(now()) FROM t"
    for time_ms, values in enumerate([[1, 2], [7], ["a", "b"], [0.5], [3]]):
        assert [c[0].as_py() for c in query(sql, time_ms, t=pa.table({"v": values}))] == [max(values), time_ms]


def test_threads_do_not_see_each_others_rows():
    def total(value):
        return query("SELECT sum(v) FROM t", t=pa.table({"v": [value] * 100}))[0][0].as_py()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(100))) == list(range(0, 10_000, 100))


def test_a_failure_does_not_spoil_the_next_run():
    for _ in range(2):
        assert query("SELECT v::int FROM t", t=pa.table({"v": ["1"]}))[0].to_pylist() == [1]
        with pytest.raises(SqlError, match="convert"):
            query("SELECT v::int FROM t", t=pa.table({"v": ["one"]}))


def test_idle_statements_are_few_and_hold_no_rows(monkeypatch):
    monkeypatch.setattr(database, "_IDLE_STATEMENTS", 4)
    query("SELECT 0")
    [(connections,)], allocated = fetch("FROM duckdb_connection_count()"), pa.total_allocated_bytes()
    for number in range(20):
        query(f"SELECT count(v) + {number} FROM t", t=pa.table({"v": pa.repeat(1, 1 << 20)}))
    assert fetch("FROM duckdb_connection_count()")[0][0] <= connections + 4
    assert pa.total_allocated_bytes() < allocated + (4 << 20)
