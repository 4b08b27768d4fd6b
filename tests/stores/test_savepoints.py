"""Savepoints and replays of a job that appends to one table and updates another."""

import dataclasses
import re
import shutil

import pytest

from dstream import Checkpoint
from dstream.connectors.databases.sink import DatabaseSink
from dstream.connectors.delta.sink import DeltaSink
from tests.errors import raises
from tests.history.conftest import shell  # noqa: F401
from tests.stores import places
from tests.stores.faults import build, check, table
from tests.stores.places import bag


def go(folder, place, batches, **options):
    with build(folder, place, [table(number) for number in range(batches)], **options) as ssc:
        ssc.processAllAvailable()


def save(folder, batch=None):
    Checkpoint(folder / "ckpt").savepoint(folder / "copy/ckpt", batch)
    return folder / "copy"


def test_a_savepoint_goes_on_in_the_same_tables_only_when_told_to(place, tmp_path):
    go(tmp_path, place, 2)
    copy = save(tmp_path)
    with raises("OUTPUT_EXISTS"):
        go(copy, place, 4)
    check(place, 2)
    go(copy, place, 4, ifExists="append")
    check(place, 4)
    go(copy, place, 5)
    check(place, 5)


@pytest.mark.parametrize("old_job_publishes", [pytest.param("first", marks=pytest.mark.slow), "last"])
def test_a_batch_that_the_old_job_owes_is_written_once(place, tmp_path, monkeypatch, old_job_publishes):
    with build(tmp_path, place, [table(0), table(1)]) as old:
        old.step()
        with monkeypatch.context() as patch:
            for sink in (DatabaseSink, DeltaSink):
                patch.setattr(sink, "publish", lambda *given: None)
            old.step()
        copy = save(tmp_path)
        shutil.copytree(tmp_path / "ckpt", tmp_path / "crashed/ckpt")
    check(place, 1)
    if old_job_publishes == "first":
        go(tmp_path / "crashed", place, 2)
    go(copy, place, 4, ifExists="append")
    check(place, 4)
    if old_job_publishes == "last":
        go(tmp_path / "crashed", place, 2)
    check(place, 4)


def elsewhere(place, tmp_path):
    if isinstance(place, places.Postgres | places.MySql):
        place.sql(f"CREATE SCHEMA {place.schema}_2")
        return dataclasses.replace(place, schema=f"{place.schema}_2")
    return dataclasses.replace(place, url=str(tmp_path / "elsewhere"))


@pytest.mark.parametrize("tables", [pytest.param("new", marks=pytest.mark.slow), "emptied"])
def test_from_an_earlier_batch_empty_tables_get_later_rows_and_every_total(place, tmp_path, tables):
    go(tmp_path, place, 3)
    totals, copy = bag(place.read("totals")), save(tmp_path, 1)
    if tables == "new":
        place = elsewhere(place, tmp_path)
    else:
        for name in ("rows", "totals"):
            place.table(name).delete() if isinstance(place, places.Delta) else place.sql(f'DELETE FROM "{name}"')
    go(copy, place, 3)
    assert bag(place.read("rows")) == bag(table(2).to_pylist())
    assert bag(place.read("totals")) == totals


def test_a_replay_finds_just_what_was_edited_and_leaves_the_tables_alone(place, tmp_path, shell):  # noqa: F811
    shell.job(f"""
        from tests.stores.faults import table
        from tests.stores.places import Delta, MySql, Postgres, Sqlite
        place, ssc = {place!r}, StreamingContext()
        rows = ssc.tableStream([table(number) for number in range(3)], "id bigint, k varchar")
        place.write(rows, "rows")
        place.write(rows.groupBy("k").agg("count(*) AS n", "sum(id) AS total").where("n % 3 > 0"), "totals")
        ssc.start()
        ssc.awaitTermination()
    """)
    shell.run()
    assert "No difference" in shell.replay(first=1)
    shell.edit("n % 3", "n % 2")
    said = shell.replay(status=1)
    assert re.search(r'-rows" the same\n(.*\n)*.*-totals" differs in batches 0-2', said)
    check(place, 3)
    shell.edit("n % 2", "n % 3")
    shell.edit("range(3)", "range(4)")
    shell.run()
    check(place, 4)
