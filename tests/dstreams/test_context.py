"""What a context does besides computing batches."""

import functools
import threading
from datetime import datetime

import pytest

from dstream import StreamingContext, StreamingListener
from dstream.testing import ManualClock, Simulation, setClock
from tests.errors import raises


@pytest.fixture
def ssc():
    with StreamingContext() as ssc:
        setClock(ssc, ManualClock(1_000_000))
        yield ssc


def test_pprint_prints_what_pyspark_prints(ssc, capsys):
    ssc.queueStream([["a", ("b", 1), 3], ["c", "d"]]).pprint(2)
    for _ in range(3):
        ssc.step()
    rule = "-------------------------------------------\n"
    head = [f"{rule}Time: {datetime.fromtimestamp(second)}\n{rule}" for second in (1000, 1001, 1002)]
    assert capsys.readouterr().out == f"{head[0]}a\n('b', 1)\n...\n\n{head[1]}c\nd\n\n{head[2]}\n"


def test_any_callable_gets_the_time_only_if_it_needs_it(ssc):
    counts = []

    class Methods:
        def one(self, rdd):
            counts.append(1)

        def two(self, time, rdd):
            counts.append(2 if time == datetime.fromtimestamp(1000) else None)

    stream, methods = ssc.queueStream([[1]]), Methods()
    for fn in (methods.one, methods.two, functools.partial(Methods.one, methods), lambda *a: counts.append(len(a))):
        stream.foreachRDD(fn)
    ssc.step()
    assert counts == [1, 2, 1, 2]


def test_a_stream_with_two_readers_is_computed_once(ssc):
    calls = ssc.sparkContext.accumulator(0)
    stream = ssc.queueStream([[1, 2, 3]]).map(lambda n: calls.add(1))
    stream.foreachRDD(lambda rdd: (rdd.count(), rdd.take(1)))
    stream.window(2).foreachRDD(lambda rdd: rdd.count())
    ssc.step()
    ssc.step()
    assert calls.value == 3


def test_slice_gives_remembered_batches(master):
    streams, inside = [], []

    def build(ssc):
        streams.append(ssc.queueStream([[n] for n in range(5)]).map(str))
        ssc.remember(2)
        streams[0].foreachRDD(lambda time, rdd: inside.append(len(streams[0].slice(0, time))))
        return streams[0].count()

    with Simulation(build, start=datetime(1970, 1, 2), master=master) as run:
        for _ in range(5):
            run.step()
        assert [rdd.collect() for rdd in streams[0].slice(86_400, 86_403.9)] == [["2"], ["3"]]
        assert [rdd.collect() for rdd in streams[0].slice(86_404.5, datetime.now())] == [["4"]]
    assert inside == [1, 2, 3, 3, 3]


@pytest.mark.parametrize(
    ("misuse", "code", "message"),
    [
        (lambda ssc, s: s.slice(0, 1), "INVALID_STATE", r"ssc\.remember"),
        (lambda ssc, s: s.map("upper"), "INVALID_ARGUMENT", "needs a function"),
        (lambda ssc, s: s.window(0), "INVALID_DURATION", "windowDuration"),
        (lambda ssc, s: s.reduceByKey(max, 0), "INVALID_ARGUMENT", "numPartitions"),
        (lambda ssc, s: s.join(ssc.sparkContext.range(1)), "CONTEXT_MISMATCH", "DStreams of one context"),
        (
            lambda ssc, s: s.union(StreamingContext(ssc.sparkContext).queueStream([])),
            "CONTEXT_MISMATCH",
            "DStreams of one context",
        ),
        (lambda ssc, s: ssc.queueStream([1, 2]), "INVALID_ARGUMENT", "an RDD or a list"),
        (lambda ssc, s: ssc.queueStream(ssc.sparkContext.range(1)), "INVALID_ARGUMENT", r"\[rdd\]"),
        (lambda ssc, s: ssc.addStreamingListener(print), "INVALID_ARGUMENT", "StreamingListener"),
    ],
)
def test_misuse_is_refused_as_the_job_is_built(ssc, misuse, code, message):
    with raises(code, message):
        misuse(ssc, ssc.queueStream([[1]]))


def test_a_default_does_not_keep_a_job_from_finishing(ssc):
    seen = []
    ssc.queueStream([[1]], default=[9]).foreachRDD(lambda rdd: seen.append(rdd.collect()))
    ssc.processAllAvailable()
    ssc.step()
    assert seen == [[1], [9]]


def test_a_restarted_queue_goes_on_only_with_the_same_list():
    with Simulation(lambda ssc: ssc.queueStream([[1], [2]])) as run:
        assert [run.step(), run.step(), run.step()] == [[1], [2], []]
        run.restart(lambda ssc: ssc.queueStream([[3], [4], [5]]))
        with raises("INCOMPATIBLE_STATE", "other rows"):
            run.step()
        run.restart(lambda ssc: ssc.queueStream([[1]]))
        with raises("INPUT_CHANGED", "has taken 2"):
            run.step()
        run.restart(lambda ssc: ssc.queueStream([[1], [2], [3]]))
        assert run.step() == [3]


def test_files_in_and_files_out(tmp_path, master):
    (tmp_path / "in").mkdir()

    def build(ssc):
        ssc.textFileStream(tmp_path / "in").map(str.upper).saveAsTextFiles(tmp_path / "out/lines", "txt")

    with Simulation(build, start=datetime(2020, 1, 1), master=master) as run:
        for name in "ab":
            (tmp_path / "in" / name).write_text(f"{name}\n")
            run.step()
            run.restart()
    written = {file.parent.name: file.read_text() for file in tmp_path.glob("out/*/part-*")}
    assert written == {"lines-1577836800000.txt": "A\n", "lines-1577836801000.txt": "B\n"}


def test_a_listener_hears_each_event_in_order_and_cannot_break_the_job(ssc):
    heard = []

    class Everything(StreamingListener):
        def __getattribute__(self, name):
            return (lambda event: heard.append((name, event)) or 1 / 0) if name.startswith("on") else type(self)

    ssc.addStreamingListener(Everything())
    ssc.queueStream([[1, 2]]).union(ssc.queueStream([[3]])).foreachRDD(lambda rdd: None)
    ssc.step()
    assert [name.removeprefix("on") for name, _ in heard] == [
        "StreamingStarted",
        "BatchSubmitted",
        "BatchStarted",
        "OutputOperationStarted",
        "OutputOperationCompleted",
        "BatchCompleted",
    ]
    submitted, done = heard[1][1].batchInfo(), heard[-1][1].batchInfo()
    assert (submitted.processingStartTime(), submitted.totalDelay(), done.totalDelay()) == (-1, -1, 0)
    assert (done.batchTime().milliseconds(), done.numRecords()) == (1_000_000, 3)
    assert {key: info.numRecords() for key, info in done.streamIdToInputInfo().items()} == {0: 2, 1: 1}
    assert done.outputOperationInfos()[0].failureReason() is None


def test_a_live_context_is_active_until_it_stops_or_fails():
    go, ssc = threading.Event(), StreamingContext(batchDuration="10ms")
    setClock(ssc, ManualClock(0))
    ssc.queueStream([]).foreachRDD(lambda rdd: go.wait() / 0)
    assert StreamingContext.getActive() is None
    ssc.start()
    assert StreamingContext.getActive() is StreamingContext.getActiveOrCreate("unused", pytest.fail) is ssc
    go.set()
    with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
        ssc.awaitTermination()
    assert StreamingContext.getActive() is None
    ssc.stop()
