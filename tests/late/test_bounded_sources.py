"""A bounded source holds the watermark still while it is read, and lets go of it once it has ended."""

import random
import shutil

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from dstream import Checkpoint, tumbling
from dstream.testing import jobOf
from tests.aggregates.data import SEEDS, at, events, sliding_sql, timed
from tests.errors import raises
from tests.late.stepping import late_ids
from tests.oracle import NOW_MS, assert_same, context, cut, slow_after, sql


def counts(rows):
    return rows.groupBy(window=tumbling("10s")).agg("count(*) AS n")


def each_side(history, live):
    return history.withWatermark("t", "1h").dropDuplicates("id", within="1s").union(live.withWatermark("t", "0s"))


def united(history, live):
    return history.union(live).withWatermark("t", "0s")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("kind", "join"),
    slow_after(1, [("files", each_side), ("tables", each_side), ("files", united), ("tables", united)]),
)
def test_history_in_any_order_is_never_late_and_then_the_live_source_leads(kind, join, seed, tmp_path):
    rng, past = random.Random(seed), events(seed, rows=40).select(["id", "t", "k"])
    pieces = cut(past.take(rng.sample(range(40), 40)), 4, rng)
    present = [timed(second) for second in range(1000, 1049, 7)]
    (tmp_path / "in").mkdir()
    for number, piece in enumerate(pieces):
        pq.write_table(piece, tmp_path / f"in/{number}.parquet")
    for steps in (2, 3, 2):
        with context(tmp_path / "ckpt", partitions=rng.choice([1, 2, 3])) as ssc:
            if kind == "files":
                history = ssc.fileStream(tmp_path / "in", "parquet", maxFilesPerBatch=1, bounded=True)
            else:
                history = ssc.tableStream(pieces, bounded=True).named("history")
            view = counts(join(history, ssc.tableStream(present).named("live"))).toMemory()
            for _ in range(steps):
                ssc.step()
        if steps == 3:
            shutil.rmtree(tmp_path / "in")
    wanted = f"SELECT window_start, window_end, count(*) AS n FROM {sliding_sql(10, 10)} GROUP BY ALL"
    wanted = sql(wanted, t=pa.concat_tables([past, *present]))
    assert_same(view.toArrow(), wanted.filter(pc.field("window_end") <= at(1035)))
    assert not late_ids(tmp_path / "ckpt")


def two_sources(ssc, past, present, **options):
    history, live = ssc.tableStream(past, **options).named("history"), ssc.tableStream(present).named("live")
    return counts(history.withWatermark("t", "0s").union(live.withWatermark("t", "0s"))).toMemory()


def test_a_quiet_source_is_not_taken_for_ended_and_the_messages_name_it(tmp_path, caplog):
    caplog.set_level("INFO", "dstream")
    present = [timed(100)]
    with context(tmp_path) as ssc:
        view = two_sources(ssc, [timed(1)], present)
        ssc.processAllAvailable()
        assert 'held back by source "history". If it has ended, give it bounded=True' in caplog.text
        for minute in range(1, 5):
            jobOf(ssc).clock.time_ms = NOW_MS + minute * 61_000
            present.append(timed(100 + minute))
            ssc.step()
        assert caplog.text.count('held back by source "history", which has had no row for') == 1
        assert not view.toArrow()
    caplog.clear()
    with context(tmp_path) as ssc:
        view = two_sources(ssc, [timed(1)], present, bounded=True)
        ssc.processAllAvailable()
    assert view.toArrow()["n"].to_pylist() == [1]
    assert 'held back by source "live".\n' in caplog.text


def test_input_after_the_end_is_read_and_is_late_only_if_its_window_has_closed(tmp_path):
    past, present = [timed(1)], [timed(100)]
    with context(tmp_path) as ssc:
        view = two_sources(ssc, past, present, bounded=True)
        ssc.processAllAvailable()
        past.append(timed(2, 101))
        ssc.processAllAvailable(finish=True)
    assert (view.toArrow()["n"].to_pylist(), late_ids(tmp_path)) == ([1, 2], {2})


def test_files_have_not_ended_while_there_is_none_or_one_is_half_written(tmp_path, caplog):
    caplog.set_level("INFO", "dstream")
    (folder := tmp_path / "in").mkdir()
    with context() as ssc:
        history = ssc.fileStream(folder, "parquet", timed(1).schema, bounded=True)
        view = counts(united(history, ssc.tableStream([timed(100, 200)]))).toMemory()
        ssc.processAllAvailable()
        assert 'held back by source "files-in" (it is bounded, and has not been read' in caplog.text
        pq.write_table(timed(1), folder / "0.parquet")
        (folder / "1.parquet").write_bytes((folder / "0.parquet").read_bytes()[:50])
        ssc.processAllAvailable()
        assert not view.toArrow()
        pq.write_table(timed(2), folder / "1.parquet")
        ssc.processAllAvailable()
    assert view.toArrow()["n"].to_pylist() == [2, 1]


def test_a_second_watermark_waits_for_the_rows_that_earlier_steps_still_owe(tmp_path):
    with context(tmp_path) as ssc:
        first = counts(ssc.tableStream([timed(1, 2), timed(11)], bounded=True).withWatermark("t", "0s"))
        second = first.withWatermark("window_start", "0s").groupBy(window=tumbling("1m")).agg("sum(n) AS n").toMemory()
        ssc.processAllAvailable()
        with raises("INVALID_ARGUMENT", "bounded"):
            ssc.tableStream([timed(1)], bounded="no")
    assert second.toArrow()["n"].to_pylist() == [3]
    assert Checkpoint(tmp_path).rejected().empty
