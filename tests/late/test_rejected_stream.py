"""`rejectedStream()` gives each rejected row once, in the batch that rejected it."""

import pandas as pd
import pyarrow as pa
import pytest

from dstream import Checkpoint, tumbling
from dstream.testing import Simulation
from tests.aggregates.data import timed
from tests.history.conftest import shell  # noqa: F401
from tests.oracle import assert_same, context

FILES = ["1,2024-05-01 00:00:01\nx,y", "2,2024-05-01 00:00:30\n3,", "4,2024-05-01 00:00:02\n5,2024-05-01 00:00:31"]


def refuse_twos(frame):
    if (frame["n"] == 2).any():
        raise ValueError("two")
    return frame


def job(ssc, folder):
    """Its last row to be rejected comes from a window that only the finish closes."""
    rows = ssc.fileStream(folder, "csv", "id bigint, t timestamp", maxFilesPerBatch=1).withWatermark("t", "0s")
    counts = rows.groupBy(window=tumbling("10s")).agg("count(*) AS n")
    counts.mapPandas(refuse_twos, onError="reject-all").toMemory()
    return ssc.rejectedStream()


def write(folder, number):
    folder.mkdir(exist_ok=True)
    (folder / f"{number}.csv").write_text(f"id,t\n{FILES[number]}\n")


def test_it_has_what_the_checkpoint_has_after_every_batch(master, tmp_path):
    with context(tmp_path / "ckpt", master=master, partitions=2) as ssc:
        view = job(ssc, tmp_path / "in").toMemory()
        for number in range(len(FILES) + 1):
            if number < len(FILES):
                write(tmp_path / "in", number)
            ssc.processAllAvailable(finish=number == len(FILES))
            assert_same(view.toArrow(), pa.Table.from_pandas(Checkpoint(tmp_path / "ckpt").rejected()))
    assert view.toArrow()["reason"].to_pylist() == ["malformed", "no time", "late", "error"]


@pytest.mark.slow
def test_no_crash_loses_or_repeats_a_row(tmp_path):
    def published(point):
        with Simulation(lambda ssc: job(ssc, tmp_path), crashAt=point) as run:
            run.finish()
        assert run.crashes == (point is not None)
        return run.points, [row["reason"] for rows in run.published for row in rows]

    write(tmp_path, 0)
    (tmp_path / "1.csv").write_text("id,t\n2,2024-05-01 00:00:30\n3,2024-05-01 00:00:31\n")
    points, reasons = published(None)
    assert reasons == ["malformed", "error"]
    for point in range(0, points, 2):
        assert published(point)[1] == reasons, point


def test_what_its_own_steps_reject_is_kept_and_does_not_come_round_again(tmp_path):
    def refuse(frame):
        raise ValueError("never")

    with context(tmp_path) as ssc:
        rows = ssc.tableStream([pd.DataFrame({"n": [1, 2]})]).mapPandas(refuse_twos, onError="reject-all")
        letters = ssc.rejectedStream().select("record").union(rows.select("n::varchar AS record"))
        view = letters.toMemory()
        letters.mapPandas(refuse, "record varchar", onError="reject-all").toMemory()
        ssc.processAllAvailable()
        assert ssc.step() is None
    assert sorted(view.toArrow()["record"].to_pylist()) == ["1", '{"n":2}']
    assert len(Checkpoint(tmp_path).rejected()) == 3


def test_a_buffered_sink_gets_the_last_rows_at_a_stop(tmp_path):
    with context() as ssc:
        rows = ssc.tableStream([timed(20), timed(1)]).withWatermark("t", "0s")
        rows.groupBy(window=tumbling("10s")).agg("count(*)").toMemory()
        letters, seen = ssc.rejectedStream(), []
        letters.toFiles(tmp_path / "dead", every="1h")
        letters.foreachBatch(lambda frame, *_: seen.extend(frame["reason"]))
        stamped = letters.withColumn("t", "now()").withWatermark("t", "0s")
        view = stamped.groupBy("reason", window=tumbling("1m")).agg("count(*) AS n", emit="updates").toMemory()
        assert "rejectedStream" in ssc.explain()
        ssc.step(), ssc.step()
        assert not list(tmp_path.glob("dead/*.parquet"))
    assert pd.read_parquet(tmp_path / "dead")["reason"].tolist() == seen == view.toArrow()["reason"].to_pylist()
    assert seen == ["late"]


def test_a_replay_gives_it_what_the_replayed_code_rejects(shell):  # noqa: F811
    shell.write("in/0.csv", "n\n1\nx\n")
    shell.write("in/1.csv", "n\n2\n2.5\n")
    shell.job("""
        ssc = StreamingContext()
        ssc.fileStream("in", "csv", "n bigint", maxFilesPerBatch=1).select("n::double AS n").toFiles("out")
        ssc.rejectedStream().toFiles("dead")
        ssc.start()
        ssc.awaitTermination()
    """)
    shell.run()
    assert pd.read_parquet("dead")["record"].tolist() == ["x", "2.5"]
    assert "No difference" in shell.replay()
    shell.edit("n bigint", "n double")
    shell.replay(status=1, into="again")
    assert pd.read_parquet("again/output-dead")["record"].tolist() == ["x"]
