"""Users' own sources and sinks: rate control, and what their mistakes are called."""

import threading

import dask
import numpy as np
import pyarrow as pa
import pytest

from dstream import Sink, Source, StreamingContext, Unavailable
from dstream.testing import ManualClock, setClock
from tests.errors import raises
from tests.stores.places import context, run


class Numbers(Source):
    name, schema = "numbers", "n bigint"

    def __init__(self, end=5, **members):
        self.end = end
        vars(self).update(members)

    def latest(self):
        return self.end

    def split(self, start, end):
        return range(start, end)

    def read(self, start, end):
        return pa.table({"n": range(start, end)})


class Kept(Sink):
    name = "kept"

    def __init__(self):
        self.published, self.closed = [], False

    def publish(self, writer, batch, receipts):
        self.lock = threading.Lock()  # It cannot be pickled from here on.
        self.published.append(receipts)

    def close(self):
        self.closed = True


def drain(folder, source, master="local[2]"):
    with context(folder, master) as ssc:
        setClock(ssc, ManualClock(10**12))
        view = ssc.sourceStream(source).toMemory()
        ssc.processAllAvailable()
        return view.toArrow()["n"].to_pylist()


def test_a_backlog_is_taken_in_capped_batches_up_to_the_first_look(tmp_path):
    class Endless(Numbers):
        def latest(self):
            self.end += 7
            return self.end

    batches = []
    with (
        dask.config.set({"dstream.first-batch-size": "8MB", "dstream.max-batch-size": "8MB"}),
        context(tmp_path) as ssc,
    ):
        ssc.sourceStream(Endless(0, start=2)).foreachBatch(lambda frame, batch: batches.append(list(frame["n"])))
        ssc.processAllAvailable()
    assert batches == [[2, 3], [4, 5], [6]]


@pytest.mark.parametrize("method", ["latest", "split", "read"])
def test_an_error_is_blamed_on_the_class_and_method(method, tmp_path):
    with raises("BATCH_FAILED", rf"Numbers\.{method} failed.*ZeroDivisionError", cause="USER_CODE_FAILED") as failure:
        drain(tmp_path, Numbers(**{method: lambda *positions: 1 / 0}))
    assert "test_custom.py" in failure.value.__cause__.trace
    assert drain(tmp_path, Numbers()) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("members", "code", "message"),
    [
        ({"name": ""}, "INVALID_CONNECTOR", "has no name"),
        ({"schema": None}, "INVALID_CONNECTOR", "has no schema"),
        ({"end": (1, 2)}, "INVALID_CONNECTOR", r"latest gave \(1, 2\), which a checkpoint cannot hold"),
        ({"end": np.int64(3)}, "INVALID_CONNECTOR", "cannot hold"),
        ({"split": lambda start, end: [3, 2]}, "INPUT_CHANGED", "do not go up"),
        (
            {"read": lambda start, end: [1]},
            "SCHEMA_MISMATCH",
            "numbers from . to .: it must be a pandas or Arrow table",
        ),
        ({"read": lambda start, end: pa.table({"n": [1.5]})}, "SCHEMA_MISMATCH", "holds double, not bigint"),
    ],
)
def test_mistakes_are_named(members, code, message, tmp_path):
    with raises(code, message):
        drain(tmp_path, Numbers(**members))


def test_input_that_shrinks_stops_the_job(tmp_path):
    drain(tmp_path, Numbers(5))
    with raises("INPUT_CHANGED", "read up to 5"):
        drain(tmp_path, Numbers(3))


def test_an_outage_is_waited_out(tmp_path):
    away = list(range(6))

    def latest():
        if away:
            raise Unavailable(f"away {away.pop()}")
        return 2

    assert drain(tmp_path, Numbers(latest=latest)) == [0, 1]


def test_only_an_object_of_the_right_kind_is_taken():
    with StreamingContext() as ssc:
        with raises("INVALID_CONNECTOR", "not the class Numbers"):
            ssc.sourceStream(Numbers)
        with raises("INVALID_CONNECTOR", r"dstream\.Sink, not builtin"):
            ssc.sourceStream(Numbers()).toSink(print)
        with raises("UPDATING_INPUT_UNSUPPORTED", "^Kept "):
            ssc.sourceStream(Numbers()).groupBy().agg("count(*)").toSink(Kept())


@pytest.mark.parametrize("master", ["threads", pytest.param("cluster", marks=pytest.mark.slow)], indirect=True)
def test_receipts_come_in_order_and_the_drivers_object_stays_there(master, tmp_path):
    class Counting(Kept):
        def stage(self, rows, taskId):
            return {"n": rows["n"].to_pylist()}

    sink = Counting()
    run(tmp_path, [{"n": [1, 2, 3]}, {"n": [4]}], lambda rows: rows.toSink(sink), master, partitions=2)
    assert (sink.published, sink.closed) == ([[{"n": [1, 2]}, {"n": [3]}], [{"n": [4]}]], True)


def test_get_or_create_finds_a_password_in_a_users_connector(tmp_path):
    def set_up():
        ssc = StreamingContext()
        ssc.sourceStream(Numbers(password="hunter2")).pprint()
        return ssc

    with StreamingContext.getOrCreate(tmp_path, set_up) as ssc:
        ssc.step()
    assert (tmp_path / "commits").exists() and not (tmp_path / "graph").exists()
