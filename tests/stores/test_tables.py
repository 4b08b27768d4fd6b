"""What holds for PostgreSQL, SQLite and Delta alike: keys, edits, and what stops the start."""

import random
import shutil
from datetime import datetime, timedelta

import pyarrow as pa
import pytest

from dstream import Checkpoint, session, tumbling
from tests.cli.support import dstream, write
from tests.errors import raises
from tests.stores import places
from tests.stores.places import bag, context, run


def counts(rows, *keys):
    return rows.groupBy(*keys).agg("count(*) AS n")


def test_keys_that_are_null_in_any_place_are_updated_and_deleted(place, tmp_path):
    rng, tables = random.Random(1), []
    with context(tmp_path, partitions=2) as ssc:
        totals = counts(ssc.tableStream(tables, "a varchar, b double"), "a", "b").where("n % 3 > 0")
        place.write(totals.select("n", "b AS renamed", "a"))
        view = totals.select("n", "b", "a").toMemory()
        for _ in range(5):
            choices = {"a": ["x", "X", "", None], "b": [0.0, -0.0, 0.1, None]}
            tables.append(pa.table({name: rng.choices(values, k=12) for name, values in choices.items()}))
            ssc.step()
            assert bag(place.read()) == bag(view.toArrow().to_pylist())


def test_a_total_is_one_row_and_keys_alone_are_a_set(place, tmp_path):
    def job(rows):
        place.write(counts(rows).where("n <> 3"), "total")
        place.write(counts(rows, "k").where("n = 1").select("k"), "once")

    tables = [{"k": [1]}, {"k": [2]}, {"k": [1]}, {"k": [3]}]
    for batches, total, once in [(2, [(2,)], [1, 2]), (3, [], [2]), (4, [(4,)], [2, 3])]:
        run(tmp_path, tables[:batches], job)
        assert bag(place.read("total")) == bag(total)
        assert sorted(row["k"] for row in place.read("once")) == once


def test_windows_that_update_and_rankings_have_keys(sqlite, tmp_path):
    def job(rows):
        rows = rows.withWatermark("t", "1h")
        sqlite.write(
            rows.groupBy("k", window=session("3m"))
            .agg("count(*) AS n", emit="updates")
            .select("* EXCLUDE (window_end)"),
            "sessions",
        )
        hourly = rows.groupBy("k", window=tumbling("1h")).agg("count(*) AS n", emit="updates")
        sqlite.write(hourly.top(1, "n", per="window_start").select("window_start", "rank", "k"), "best")

    def at(*minutes):
        return [datetime(2024, 1, 1) + timedelta(minutes=minute) for minute in minutes]

    run(tmp_path, [{"k": ["a", "a"], "t": at(0, 4)}, {"k": ["a", *"bbbb"], "t": at(2, 9, 9, 9, 9)}], job)
    assert bag(sqlite.read("sessions")) == bag([("2024-01-01 00:00:00", "a", 3), ("2024-01-01 00:09:00", "b", 4)])
    assert bag(sqlite.read("best")) == bag([("2024-01-01 00:00:00", 1, "b")])


@pytest.mark.parametrize(
    "edit",
    [
        lambda totals: totals.select("n"),
        lambda totals: totals.withColumn("k", "upper(k)"),
        lambda totals: totals.select("* REPLACE (left(k, 1) AS k)"),
        lambda totals: totals.select("n AS k"),
        lambda totals: totals.top(2, "n").select("k", "n"),
        lambda totals: totals.top(2, "n", per="length(k)"),
    ],
)
def test_a_lost_key_is_replaced_by_row_ids(edit, sqlite, tmp_path):
    with context(tmp_path) as ssc:
        rows = edit(counts(ssc.tableStream([pa.table({"k": ["a", "A", "ab"]}), pa.table({"k": ["ab"]})]), "k"))
        sqlite.write(rows)
        view = rows.toMemory()
        ssc.processAllAvailable()
        written = sqlite.read()
        assert len({row.pop("_row_id") for row in written}) == len(written) > 1
        assert bag(written) == bag(view.toArrow().to_pylist())


def test_the_table_follows_edits_and_resets(place, tmp_path, reset):
    tables = [{"k": [*"abbccc"]}]
    run(tmp_path, tables, lambda rows: counts(rows, "k").named("totals").toMemory())

    def expect(condition, rows):
        run(tmp_path, tables, lambda stream: place.write(counts(stream, "k").named("totals").where(condition)))
        assert bag(place.read()) == bag(rows)

    expect("n < 3", [("a", 1), ("b", 2)])
    expect("n > 1", [("b", 2), ("c", 3)])
    expect("n > 5", [])
    tables.append({"k": ["d"]})
    expect("true", [("a", 1), ("b", 2), ("c", 3), ("d", 1)])
    reset("totals")
    tables.append({"k": ["b"]})
    expect("true", [("b", 1)])


def test_another_key_needs_a_reset(sqlite, tmp_path):
    run(tmp_path, [{"k": [1]}], lambda rows: sqlite.write(counts(rows, "k")))
    with raises("INCOMPATIBLE_STATE", r"by appending, and did so by the key \(k\)"):
        run(tmp_path, [{"k": [1]}], lambda rows: sqlite.write(counts(rows, "k").changes()))


def test_another_jobs_rows_stop_the_start(place, tmp_path):
    run(tmp_path / "a", [{"n": [1]}], place.write)
    with raises("OUTPUT_EXISTS", r'(?s)did not write.*ifExists="append"'):
        run(tmp_path / "b", [{"n": [2]}], place.write)
    run(tmp_path / "b", [{"n": [2]}], lambda rows: place.write(rows, ifExists="append"))
    run(tmp_path / "a", [{"n": [1]}, {"n": [3]}], place.write)
    assert bag(place.read()) == bag([(1,), (2,), (3,)])


def test_two_sinks_of_a_job_share_a_table(place, tmp_path):
    def job(rows):
        place.write(rows)
        place.write(rows.select("-n AS n"))

    for tables in ([{"n": [1]}], [{"n": [1]}, {"n": [2]}]):
        run(tmp_path, tables, job)
    assert bag(place.read()) == bag([(1,), (-1,), (2,), (-2,)])


def test_an_old_copy_of_the_checkpoint_stops_the_start(place, tmp_path):
    tables = [{"n": [1]}, {"n": [2]}]
    run(tmp_path / "new", tables[:1], place.write)
    shutil.copytree(tmp_path / "new", tmp_path / "old")
    run(tmp_path / "new", tables, place.write)
    with raises("STALE_CHECKPOINT", r"up to batch 1, but the checkpoint would go on from batch 1"):
        run(tmp_path / "old", tables, place.write)


def test_a_table_that_has_lost_batches_stops_the_start_until_a_reset(place, tmp_path, reset):
    tables = [{"k": [1]}, {"k": [2]}, {"k": [3]}]

    def job(rows):
        place.write(counts(rows, "k"))

    run(tmp_path, tables, job)
    if isinstance(place, places.Delta):
        shutil.rmtree(place.url)
    else:
        place.sql("DROP TABLE t")
    with raises("OUTPUT_MISSING", r"(?s)no longer has it.*--reset \w+-t") as refusal:
        run(tmp_path, tables, job)
    reset(str(refusal.value).partition("--reset ")[2])
    run(tmp_path, tables, job)
    assert bag(place.read()) == bag([(1, 1), (2, 1), (3, 1)])


def test_a_database_restored_from_a_backup_is_noticed_while_running(sqlite, tmp_path):
    with context(tmp_path) as ssc:
        sqlite.write(ssc.tableStream([pa.table({"n": [n]}) for n in range(3)]))
        ssc.step()
        shutil.copy(sqlite.url, tmp_path / "backup")
        ssc.step()
        shutil.copy(tmp_path / "backup", sqlite.url)
        with raises("OUTPUT_MISSING", "took batch 1 of this job, and no longer has it"):
            ssc.step()


def test_a_key_whose_new_row_is_unfit_loses_its_old_row(place, tmp_path):
    def job(rows):
        place.write(rows.groupBy("k").agg("max(d) AS d"))

    days = [["2020-01-01", "2020-01-02"], ["infinity", "2021-01-01"]]
    run(tmp_path, [{"k": [1, 2], "d": d} for d in days], lambda rows: job(rows.withColumn("d", "d::date")))
    assert [(row["k"], str(row["d"])) for row in place.read()] == [(2, "2021-01-01")]
    [rejected] = Checkpoint(tmp_path / "ckpt").rejected().itertuples()
    assert (rejected.detail, rejected.record) == ("d is outside the years 1 to 9999", '{"k":1,"d":"infinity"}')


def test_a_number_that_overflows_its_column_is_rejected(place, tmp_path):
    most = 10**38 - 1
    run(tmp_path, [{"n": [f"{-most}", f"{most + 1}"]}], lambda rows: place.write(rows.withColumn("n", "n::hugeint")))
    assert [int(row["n"]) for row in place.read()] == [-most]
    assert list(Checkpoint(tmp_path / "ckpt").rejected()["detail"]) == ["n has over 38 digits"]


def test_names_are_only_names(place, tmp_path):
    key, value = 'a "b"; DROP TABLE t --', "100% :x ? %s `y`.Z"
    name = "t" if isinstance(place, places.Delta) else 'Order "x".y %(z)s :a'

    def job(rows):
        place.write(rows, name)
        place.write(rows.groupBy(key).agg(f'max("{value}") AS "{value}"'), f"{name}2")

    tables = [{key: [1], value: ["x"]}, {key: [1], value: ["y"]}]
    for batches in (1, 2):
        run(tmp_path, tables[:batches], job)
    assert bag(place.read(name)) == bag([(1, "x"), (1, "y")])
    assert place.read(f"{name}2") == [{key: 1, value: "y"}]


def test_staged_rows_are_cleaned_and_missed(sqlite, tmp_path):
    tables = [{"n": [n]} for n in range(12)]
    run(tmp_path, tables, sqlite.write)
    staged = sorted((tmp_path / "ckpt/staged").iterdir())
    assert 1 <= len(staged) < len(tables)
    sqlite.sql("UPDATE dstream_markers SET batch = 10")
    staged[-1].unlink()
    with raises("CHECKPOINT_CORRUPT", "lacks staged/"):
        run(tmp_path, tables, sqlite.write)


@pytest.mark.slow
def test_on_a_cluster(place, client, tmp_path):
    def job(rows):
        place.write(rows, "rows")
        place.write(counts(rows, "k"))

    run(tmp_path, [{"k": [1, 2, 2]}, {"k": [1, 3, 1]}], job, client, partitions=2)
    assert bag(place.read()) == bag([(1, 3), (2, 2), (3, 1)])
    assert len(place.read("rows")) == 6


@pytest.mark.slow
def test_a_replay_touches_no_table_and_a_savepoint_goes_on_in_a_new_one(sqlite, tmp_path):
    job = """
        import sys, pyarrow as pa, dstream
        ssc = dstream.StreamingContext()
        rows = ssc.tableStream([pa.table({"k": [k]}) for k in (1, 2, 1)][: int(sys.argv[2])])
        rows.groupBy("k").agg("count(*) AS n").toDatabase(sys.argv[1], "t")
        ssc.start()
        ssc.awaitTermination()
    """
    write(tmp_path / "job.py", job)
    dstream(tmp_path, "run", "job.py", "--checkpoint", "ckpt", "--until-idle", "--", "first.db", 2)
    (tmp_path / "first.db").unlink()
    replay = ["--from", 1, "--into", "again", "--diff"]
    dstream(tmp_path, "replay", "job.py", "--checkpoint", "ckpt", *replay, "--", "first.db", 2)
    assert not (tmp_path / "first.db").exists()
    dstream(tmp_path, "savepoint", "ckpt", "copy")
    dstream(tmp_path, "run", "job.py", "--checkpoint", "copy", "--until-idle", "--", sqlite.url, 3)
    assert bag(sqlite.read()) == bag([(1, 2), (2, 1)])
