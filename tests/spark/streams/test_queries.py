"""What PySpark cannot be the oracle for: rejected rows, checkpoints, refusals, and sources that follow the clock."""

import socket
from pathlib import Path

import pandas as pd
import pytest

from dstream import Checkpoint, DaskContext, StreamingContext
from dstream.spark import SQLContext
from dstream.spark.errors import AnalysisException, StreamingQueryException
from dstream.spark.queries.generated import _number_stream
from dstream.spark.sql import SparkSession
from tests.spark.streams.harness import rows


def test_a_dropped_record_is_among_the_rejected_rows(kit):
    kit.drop(['{"n": 1}', "broken"])
    frame = kit.spark.readStream.json(kit.folder(), "n int", mode="DROPMALFORMED")
    assert kit.drained(frame) == [[0, [{"n": 1}]]]
    assert Checkpoint(kit.path("state")).rejected()["record"].tolist() == ["broken"]


@pytest.mark.parametrize("line", ['{"n": 1,}', '{"n": 1, }', '{"n": 1, "o": {"p": 1,}}', '{"n": 1, "a": [1,]}'])
def test_a_trailing_comma_is_malformed_among_sound_records(kit, line):
    kit.drop([line, '{"n": 2}'])
    assert kit.drained(kit.spark.readStream.json(kit.folder(), "n int")) == [[0, [{"n": 2}, {"n": None}]]]


def test_a_checkpoint_of_sparks_is_refused_untouched(kit):
    Path(kit.folder("state/offsets")).with_name("metadata").write_text('{"id": "x"}')
    with pytest.raises(AnalysisException, match="Spark has written"):
        kit.drained(kit.spark.readStream.text(kit.folder()))
    assert sorted(path.name for path in Path(kit.path("state")).iterdir()) == ["metadata", "offsets"]


def test_an_unknown_option_is_named(kit):
    with pytest.raises(AnalysisException, match="option maxFiles of the text source"):
        kit.spark.readStream.text(kit.folder(), maxFiles=1)
    with pytest.raises(AnalysisException, match="option rows of the console sink"):
        kit.spark.readStream.text(kit.folder()).writeStream.start(format="console", rows=1)
    assert kit.spark.streams.active == []


def test_a_failed_batch_runs_again_after_a_restart_with_its_id_and_rows(kit):
    def fail(frame, number):
        kit.keep(frame, number)
        raise KeyError

    frame = kit.spark.readStream.text(kit.folder())
    with pytest.raises(StreamingQueryException):
        kit.feed(kit.writer(frame, "append").foreachBatch(fail).start(), ["a"])
    kit.drop(["b"])
    assert kit.drained(frame) == [[0, [{"value": "a"}]], [0, [{"value": "a"}]], [1, [{"value": "b"}]]]


def test_a_deleted_file_runs_no_batch(kit):
    query = kit.spark.readStream.text(kit.folder()).writeStream.foreachBatch(kit.keep).start()
    kit.drop(["a"])
    query.processAllAvailable()
    next(Path(kit.folder()).iterdir()).unlink()
    query.processAllAvailable()
    assert kit.feed(query, ["b"]) == [[0, [{"value": "a"}]], [1, [{"value": "b"}]]]


def test_rate_gives_whole_seconds():
    with StreamingContext(batchDuration="400ms") as ssc:
        view = _number_stream(3, 1000, None, ssc).toMemory()
        counts = [progress and progress.rows_in["rate"] for progress in (ssc.step() for _ in range(4))]
        times = view.toPandas()["timestamp"]
    assert counts == [0, None, None, 3]
    assert ((times - times[0]) / pd.Timedelta("1ms")).tolist() == [0, 333, 667]


def test_socket_lines(kit):
    with socket.create_server(("127.0.0.1", 0)) as server:
        options = {"host": "127.0.0.1", "port": server.getsockname()[1], "includeTimestamp": True}
        lines = kit.spark.readStream.load(format="socket", **options).where("timestamp IS NOT NULL").select("value")
        query = lines.writeStream.foreachBatch(kit.keep).start()
        query.processAllAvailable()
        with server.accept()[0] as connection:
            connection.sendall(b"a\nb\n")
            query.processAllAvailable()
            query.stop()
    assert kit.batches == [[0, []], [1, [{"value": "a"}, {"value": "b"}]]]


def test_an_interval_runs_its_first_batch_at_once_and_a_stop_does_not_wait_for_the_next(kit):
    kit.drop(["a"])
    writer = kit.spark.readStream.text(kit.folder()).writeStream.trigger(processingTime="10 hours")
    query = writer.foreachBatch(lambda frame, number: kit.spark.streams.active[0].stop()).start()
    assert query.awaitTermination(100)
    assert query.lastProgress.numInputRows == 1


@pytest.mark.slow
def test_delta_to_delta(kit):
    events = kit.spark.readStream.json(kit.folder(), "k string, t timestamp")
    first = events.writeStream.partitionBy("k").option("checkpointLocation", kit.path("first")).format("delta")
    for keys in ("ab", "a"):
        kit.feed(first.start(kit.path("table")), [{"k": k, "t": "2024-05-01"} for k in keys])
        totals = kit.spark.readStream.load(kit.path("table"), "delta").groupBy("k", "t").count()
        kit.writer(totals, "complete").trigger(availableNow=True).start(kit.path("out"), "delta").awaitTermination()
    found = rows(kit.spark.read.load(kit.path("out"), "delta").select("k", "count").orderBy("k"))
    assert found == [{"k": "a", "count": 2}, {"k": "b", "count": 1}]


@pytest.mark.slow
def test_a_query_on_a_cluster(kit, client):
    kit.drop(['{"k": "a", "n": 1}', '{"k": "a", "n": 2}'])
    with SparkSession(DaskContext(client)) as spark:
        totals = spark.readStream.json(kit.folder(), "k string, n int").groupBy("k").sum("n")
        assert kit.drained(totals, "complete") == [[0, [{"k": "a", "sum(n)": 3}]]]


def test_sql_context_shares_the_session(kit):
    old = SQLContext(kit.spark.sparkContext)
    old.registerDataFrameAsTable(old.createDataFrame([(1,)], ["n"]), "t")
    assert rows(kit.spark.table("t")) == [{"n": 1}]
