"""What is particular to SQL databases: types, existing tables, constraints, outages and passwords."""

import json
import logging
import math
import pickle
import random
import traceback
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from dstream import Checkpoint, StreamingContext
from dstream.connectors.databases import sink
from dstream.connectors.databases.sink import TargetTable
from dstream.testing import ManualClock, jobOf, setClock
from tests.errors import raises
from tests.stores import places, server
from tests.stores.places import bag, context, run

TEXT = 'a,"b"\r\n\\.\n\\N\t漢 '
VALUES = [  # SQL, and what PostgreSQL and SQLite give back.
    ("true", True, 1),
    ("(-128)::tinyint", -128, -128),
    ("4294967295::uinteger", 2**32 - 1, 2**32 - 1),
    ("9223372036854775807::ubigint", Decimal(2**63 - 1), 2**63 - 1),
    ("(-9223372036854775808)::bigint", -(2**63), -(2**63)),
    ("0.5::float", 0.5, 0.5),
    ("0.1::double + 0.2", 0.1 + 0.2, 0.1 + 0.2),
    ("5e-324", 5e-324, 5e-324),
    ("'-inf'::double", -math.inf, -math.inf),
    ("12.34", Decimal("12.34"), 12.34),
    ("0.00000000000000000001", Decimal("1e-20"), "0.00000000000000000001"),
    (f"{10**37 + 1}::hugeint", Decimal(10**37 + 1), str(10**37 + 1)),
    (f"'{TEXT}'", TEXT, TEXT),
    ("''", "", ""),
    ("'007'", "007", "007"),
    ("'b'::enum('a', 'b')", "b", "b"),
    (r"'\x00\xFF\x5C'::blob", b"\0\xff\\", b"\0\xff\\"),
    ("''::blob", b"", b""),
    ("date '0001-01-01'", date(1, 1, 1), "0001-01-01"),
    ("time '23:59:59.000001'", time(23, 59, 59, 1), "23:59:59.000001"),
    ("timestamp '9999-12-31 23:59:59.999999'", datetime.max, "9999-12-31 23:59:59.999999"),
    ("'2024-05-01 10:00:01'::timestamp_s", datetime(2024, 5, 1, 10, 0, 1), "2024-05-01 10:00:01"),
    ("timestamptz '2024-05-01 10:00:00+02'", datetime(2024, 5, 1, 8, tzinfo=UTC), "2024-05-01 08:00:00+00:00"),
    ("interval '-1 day' + interval '2 hours'", timedelta(-1, 7200), "-1 day 02:00:00"),
    ("[9007199254740993, NULL]", [2**53 + 1, None], "[9007199254740993,null]"),
    (r"{a: 'NaN \u0000', b: map {'k': 1.5}}", *[{"a": r"NaN \u0000", "b": {"k": 1.5}}] * 2),
    ("NULL", None, None),
]


def rejected(folder):
    return sorted(Checkpoint(folder / "ckpt").rejected()["detail"])


@pytest.mark.parametrize("upserts", [False, True])
@pytest.mark.parametrize("name", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def test_every_type_comes_back_unchanged(name, upserts, request, tmp_path):
    database = request.getfixturevalue(name)

    def job(rows):
        rows = rows.groupBy("n").agg("count(*)") if upserts else rows
        database.write(rows.select("n", *(f"if(n = 1, {sql}, NULL) AS c{at}" for at, (sql, *_) in enumerate(VALUES))))

    run(tmp_path, [{"n": [1, 2]}], job)
    full, empty = (list(row.values())[1:] for row in sorted(database.read(), key=lambda row: row["n"]))
    is_sqlite = isinstance(database, places.Sqlite)
    for got, (sql, *wanted) in zip(full, VALUES, strict=True):
        want = wanted[is_sqlite]
        got = json.loads(got) if is_sqlite and isinstance(want, dict) else got
        assert (got, type(got)) == (want, type(want)), sql
    assert set(empty) == {None}


def test_sqlite_rejects_what_it_would_change(sqlite, tmp_path):
    table = {"x": [math.nan, 1.0, 2.0], "n": pa.array([1, 2**63, 3], pa.uint64()), "s": ["", "", "a\0b"]}
    run(tmp_path, [table], sqlite.write)
    assert bag(sqlite.read()) == bag([(2.0, 3, "a\0b")])
    assert [detail.split()[0] for detail in rejected(tmp_path)] == ["n", "x"]


@pytest.mark.slow
def test_postgres_rejects_what_it_could_never_take(postgres, tmp_path):
    long = random.Random(0).randbytes(1500).hex()
    keys, lists = ["ok", "a\0", long, long[:2400], "nan", "nul"], [[1.0], [1.0], [1.0], [1.0], [math.nan], [1.0]]
    table = {"k": keys, "l": lists, "s": [{"a": "\\\0" if key == "nul" else ""} for key in keys]}
    run(tmp_path, [table], lambda rows: postgres.write(rows.groupBy("k").agg("first(l) AS l", "first(s) AS s")))
    assert {row["k"]: row["l"] for row in postgres.read()} == {"ok": [1.0], long[:2400]: [1.0], "nan": ["NaN"]}
    assert [detail.split()[0] for detail in rejected(tmp_path)] == ["k", "s", "the"]


@pytest.mark.slow
def test_a_narrower_table_rejects_only_the_rows_that_do_not_fit(postgres, tmp_path):
    postgres.sql("CREATE TABLE t (id serial, n integer NOT NULL, s varchar(2), d numeric(4,2))")
    table = {"n": [1, 2**31, None, 4, 5], "s": ["漢字", "", "", "ab ", ""], "d": ["99.9", "0", "0", "0", "-100"]}
    run(tmp_path, [table], lambda rows: postgres.write(rows.withColumn("d", "d::decimal(9,1)")))
    assert bag(postgres.read()) == bag([(1, 1, "漢字", Decimal("99.9"))])
    assert [detail.split()[0] for detail in rejected(tmp_path)] == ["d", "n", "n", "s"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("k varchar(9) UNIQUE", r"(?s)no column 'n'.*ADD COLUMN"),
        ("k integer UNIQUE, n bigint", r"(?si)has k as int.*make the column (long)?text"),
        ("k varchar(9) UNIQUE, n float(9)", r"(?i)has n as (real|float)"),
        ("k varchar(9) UNIQUE, n bigint, more text NOT NULL", r"requires column 'more'"),
        ("k varchar(9), n bigint, UNIQUE (k, n)", r"(?s)no unique index.*CREATE UNIQUE INDEX"),
    ],
)
def test_an_unsuitable_table_stops_the_start(database, columns, message, tmp_path):
    database.sql(f"CREATE TABLE t ({columns})")
    with raises("INCOMPATIBLE_TARGET", message):
        run(tmp_path, [{"k": ["a"]}], lambda rows: database.write(rows.groupBy("k").agg("count(*) AS n")))
    assert not (tmp_path / "ckpt/commits").exists()


def test_the_users_own_columns_and_primary_key_are_kept(database, tmp_path):
    database.sql("CREATE TABLE t (note varchar(9) DEFAULT 'new', n bigint, k integer PRIMARY KEY)")
    tables = [{"k": [1, None]}, {"k": [1, 2]}]
    for batches in (1, 2):
        database.sql("UPDATE t SET note = 'seen'")
        run(tmp_path, tables[:batches], lambda rows: database.write(rows.groupBy("k").agg("count(*) AS n")))
    assert bag(database.read()) == bag([("seen", 2, 1), ("new", 1, 2)])
    assert rejected(tmp_path) == ["k is null, which the table does not allow"]


@pytest.mark.parametrize("gives_up", [False, True])
def test_a_users_constraint_stops_the_job_and_loses_nothing(database, gives_up, tmp_path, reset):
    database.sql("CREATE TABLE t (n bigint UNIQUE)")
    tables = [{"n": [1]}, {"n": [2, 1]}, {"n": [3]}]
    for _ in range(2):
        with raises("WRITE_FAILED", r"(?si)refused batch 1: .*(unique|duplicate).*--reset table-t"):
            run(tmp_path, tables, database.write)
    assert database.read() == [{"n": 1}]
    reset("table-t") if gives_up else database.sql("DELETE FROM t")
    run(tmp_path, tables, database.write)
    assert sorted(row["n"] for row in database.read()) == ([1, 3] if gives_up else [1, 2, 3])


def test_an_upsert_into_sqlite_costs_the_same_in_a_large_table(sqlite, tmp_path):
    import sqlalchemy

    def steps_of_last_batch(size):
        steps, place = [], places.Sqlite(f"{sqlite.url}{size}")
        tables = [
            pa.table({"a": range(size), "b": [None, "x"] * (size // 2)}),
            pa.table({"a": [0, 1, 1, -1], "b": [None, "x", "x", "y"]}),
        ]
        with context(tmp_path / str(size)) as ssc:
            place.write(ssc.tableStream(tables).groupBy("a", "b").agg("count(*) AS n").where("n < 3"))
            ssc.step()
            engine = jobOf(ssc).outputs[0].sink._engine
            sqlalchemy.event.listen(
                engine, "connect", lambda db, _: db.set_progress_handler(lambda: steps.append(1), 1)
            )
            ssc.step()
        return len(steps)

    assert steps_of_last_batch(4000) <= 1.2 * steps_of_last_batch(200)


@pytest.mark.slow
def test_an_upsert_into_postgres_never_scans_a_large_table(postgres, tmp_path, monkeypatch):

    def explaining(db, sql):
        if sql.startswith(("INSERT", "UPDATE", "DELETE")):
            plans.append(str(real(db, f"EXPLAIN {sql}").all()))
        return real(db, sql)

    tables = [pa.table({"a": range(30_000), "b": [None, "x"] * 15_000}), pa.table({"a": [0, 1], "b": [None, "x"]})]
    plans, real = [], sink.run
    with context(tmp_path) as ssc:
        postgres.write(ssc.tableStream(tables).groupBy("a", "b").agg("count(*) AS n"))
        ssc.step()
        monkeypatch.setattr(sink, "run", explaining)
        ssc.step()
    assert len(plans) == 6
    assert not [plan for plan in plans if "Seq Scan on t" in plan]


@pytest.mark.parametrize(
    ("url", "name", "code", "message"),
    [
        ("oracle://me:hunter2@127.0.0.1/shop", "t", "UNSUPPORTED_FEATURE", "not to oracle"),
        ("mysql://me:hunter2@127.0.0.1", "t", "INVALID_ARGUMENT", "needs a database"),
        ("mysql://me:hunter2@127.0.0.1/shop?sslmode=require", "t", "INVALID_ARGUMENT", "option sslmode"),
        ("mariadb://me:hunter2@127.0.0.1/shop", "t" * 65, "INVALID_NAME", "64 characters"),
        ("postgresql://me:hun@ter2@127.0.0.1/shop", "t", "INVALID_ARGUMENT", "%40"),
        ("postgresql://me:hunter2/shop", "t", "INVALID_ARGUMENT", "cannot read"),
        ("postgresql:/me:hunter2@127.0.0.1/shop", "t", "INVALID_ARGUMENT", "cannot read"),
        ("host=127.0.0.1 password=hunter2", "t", "INVALID_ARGUMENT", "cannot read"),
        ("postgresql://me:hunter2@127.0.0.1/shop", "é" * 32, "INVALID_NAME", "63 bytes"),
        (":memory:", "t", "INVALID_ARGUMENT", "to be a file"),
        ("sqlite://", "t", "INVALID_ARGUMENT", "to be a file"),
        ("a.db", "", "INVALID_NAME", "as a name"),
        ("a.db", "DSTREAM_markers", "INVALID_NAME", "another table"),
        (7, "t", "INVALID_ARGUMENT", "not int"),
    ],
)
def test_bad_arguments_are_refused_when_the_job_is_built(url, name, code, message, tmp_path):
    with context(tmp_path) as ssc, raises(code, message) as refusal:
        ssc.tableStream([], "n int").toDatabase(url, name)
    assert "ter2" not in str(refusal.value)
    assert refusal.value.__context__ is None


def test_a_file_that_is_no_database_is_left_alone(sqlite, tmp_path):
    (tmp_path / "out.db").write_text("notes " * 100)
    with raises("WRITE_FAILED", "not a database"):
        run(tmp_path, [{"n": [1]}], sqlite.write)
    assert (tmp_path / "out.db").read_text() == "notes " * 100


@pytest.mark.slow
@pytest.mark.parametrize("name", ["postgres", "mysql"])
def test_a_password_reaches_no_file_log_error_or_task(name, request, tmp_path, caplog):
    place = request.getfixturevalue(name)
    caplog.set_level(logging.DEBUG)
    with context(tmp_path) as ssc:
        place.write(ssc.tableStream([pa.table({"k": [1]})]).groupBy("k").agg("count(*) AS n"))
        ssc.step()
        seen = [ssc.explain().encode(), pickle.dumps(jobOf(ssc).outputs[0].sink)]
    wrong = type(place)(place.url.replace("Word", "Wrong"), place.schema)
    with raises("WRITE_FAILED", "password authentication failed|Access denied") as refusal:
        run(tmp_path / "other", [{"n": [1]}], wrong.write)
    seen += ["".join(traceback.format_exception(refusal.value)).encode(), caplog.text.encode()]
    seen += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not [data for data in seen if server.PASSWORD[:6].encode() in data]


@pytest.mark.parametrize("url", ["postgresql://me:a/b@127.0.0.1:1/shop", "postgresql://127.0.0.1:1/shop?password=ab"])
def test_get_or_create_saves_no_password(url, tmp_path, caplog):
    def set_up():
        ssc = StreamingContext()
        ssc.tableStream([], "n int").toDatabase(url, "t")
        return ssc

    StreamingContext.getOrCreate(tmp_path / "ckpt", set_up).stop()
    assert "saves no graph" in caplog.text


def test_get_or_create_recovers_a_job_without_a_password(place, tmp_path, monkeypatch):
    if isinstance(place, places.Postgres):
        monkeypatch.setenv("PGPASSWORD", server.PASSWORD)
        place.url = "postgresql://tester@" + place.url.partition("@")[2]
    if isinstance(place, places.MySql):
        (tmp_path / "my.cnf").write_text(f"[client]\npassword={server.PASSWORD}")
        place.url = f"mysql://tester@{place.url.partition('@')[2]}?read_default_file={tmp_path}/my.cnf"

    def set_up():
        (tmp_path / "set up").touch(exist_ok=False)
        ssc = StreamingContext()
        place.write(ssc.tableStream([pa.table({"k": [1]})] * 2).groupBy("k").agg("count(*) AS n"))
        return ssc

    for _ in range(2):
        with StreamingContext.getOrCreate(tmp_path / "ckpt", set_up) as ssc:
            ssc.step()
    assert place.read() == [{"k": 1, "n": 2}]


class Outage(ManualClock):
    """Stops a server, and starts it once the job has waited a few times."""

    def __init__(self, time_ms, server):
        super().__init__(time_ms)
        self.server, self.waits_left = server, 0

    def begin(self):
        self.server.stop()
        self.waits_left = 5  # More than a batch has retries.

    def wait(self, ms, interrupt):
        super().wait(ms, interrupt)
        self.waits_left -= 1
        if self.waits_left == 0:
            self.server.start()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["postgres", "mysql"])
def test_an_outage_is_waited_out_at_the_start_and_later(name, request, tmp_path, caplog):
    place, clock = request.getfixturevalue(name), Outage(10**12, request.getfixturevalue(f"{name}_server"))
    place.sql("CREATE TABLE t (n bigint CHECK (n >= 0))")
    with context(tmp_path) as ssc:
        setClock(ssc, clock)
        place.write(ssc.tableStream([pa.table({"n": [n]}) for n in range(2)]))
        for _ in range(2):
            clock.begin()
            ssc.step()
            assert clock.waits_left <= 0
    assert bag(place.read()) == bag([(0,), (1,)])
    assert "is not available" in caplog.text


def test_a_refused_start_neither_ends_nor_awaits_the_running_drivers_transaction(database, tmp_path, monkeypatch):
    tables, append, refusals = [{"n": [1]}, {"n": [2]}], TargetTable.append, []

    def append_while_another_starts(table, db, parts):
        append(table, db, parts)
        with raises("INCOMPATIBLE_TARGET", "has no column 'm'") as refusal:
            run(tmp_path, tables, lambda rows: database.write(rows.withColumn("m", "n")))
        refusals.append(refusal)

    monkeypatch.setattr(TargetTable, "append", append_while_another_starts)
    run(tmp_path, tables, database.write)
    assert (bag(database.read()), len(refusals)) == (bag([(1,), (2,)]), 2)
