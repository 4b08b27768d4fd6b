"""`dstream replay` of DStream jobs, and of sources and sinks that it knows only by their contracts."""

import socket
import threading
from pathlib import Path

import dask
import pytest

from dstream import Checkpoint
from dstream.testing import driverOf, openJob
from tests.history.conftest import contents

WORDS = """
    from dataclasses import dataclass

    @dataclass
    class Seen:
        after: set
        weight: float

    def update(new, seen):
        seen = seen or Seen(set(), 0.0)
        return Seen(seen.after | set(new), seen.weight + 0.1 * len(new))

    def setup():
        print("setting up")
        ssc = StreamingContext(DaskContext("local[2]"), 1)
        pairs = ssc.queueStream([["a b", "b c"], ["a c"], ["c a", "a d"], ["b a"]]).map(lambda s: tuple(s.split()))
        pairs.updateStateByKey(update).named("seen").mapValues(lambda seen: seen.after).saveAsTextFiles("out/seen")
        pairs.mapValues(len).reduceByKeyAndWindow(lambda a, b: a + b, None, 2, 1).pprint()
        return ssc

    ssc = StreamingContext.getOrCreate("ckpt", setup)
    ssc.start()
    ssc.awaitTermination()
"""


def test_get_or_create_is_replayed_from_its_saved_graph_and_nothing_is_written(shell):
    shell.job(WORDS)
    shell.run()
    before = contents("ckpt", "out")
    shown = shell.replay("--partitions", 3, first=1, into="again")
    assert "No difference in what could be compared" in shown
    assert "setting up" not in shown and "Time:" not in shown
    windows = sorted(line for file in Path("again/pprint").glob("*0002-*") for line in file.read_text().splitlines())
    assert windows == ["('a', 2)", "('c', 1)"]
    shell.edit("tuple(s.split())", 'tuple(s.replace("d", "ee").split())')
    shown = shell.replay(status=1)
    assert "setting up" in shown and "The first is batch 2" in shown
    assert 'state "seen" differs in batches 2-3' in shown and 'sink "textfiles-seen" differs in batches 2-3' in shown
    assert "- ('a', 1)\n+ ('a', 2)" in shown
    assert contents("ckpt", "out") == before


def test_another_interval_is_refused(shell):
    shell.job(WORDS)
    shell.run()
    shell.edit('"local[2]"), 1)', '"local[2]"), 0.5)')
    assert "Replay with that batchDuration" in shell.replay(status=1)


def test_state_of_the_jobs_own_classes_needs_the_job(shell):
    shell.job(WORDS)
    shell.run()
    shell.job("", "other.py")
    shell.run(path="other.py")  # Now `__main__` has no such class.
    assert "Add --job JOB.py" in shell("state", "ckpt", "seen", status=1)
    shown = shell("state", "ckpt", "seen", "--job", "job.py", "--where", "key = 'c'")
    assert shown == "key value\nc Seen(after={'a'}, weight=0.1)\n1 row"


@pytest.mark.parametrize(("retain", "first"), [(100, 0), (3, 10)])
@pytest.mark.slow
def test_logged_input_is_replayed_with_no_connection(shell, retain, first):
    with socket.create_server(("127.0.0.1", 0)) as server:
        shell.job(f"""
            ssc = StreamingContext()
            ssc.socketTextStream(*{server.getsockname()}).saveAsTextFiles("out/lines")
            if __name__ == "__main__":
                ssc.start()
        """)
        with dask.config.set({"dstream.retain": retain, "dstream.checkpoint": "ckpt"}):
            exec(Path("job.py").read_text(), job := {"__name__": "live"})
        with job["ssc"] as ssc:
            openJob(ssc)
            with server.accept()[0] as sender:
                receiver = driverOf(ssc).graph.nodes[0].source._receiver
                for number in range(12):
                    end = receiver.end
                    sender.sendall(b"line %d\n" % number)
                    while receiver.end == end:
                        threading.Event().wait(0.001)
                    ssc.step()
                ssc.stop()
        assert f"A replay can begin at {first}." in shell("inspect", "ckpt")
        shell.replay(first=first, into="again")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    lines = [file.read_text() for file in sorted(Path("again/textfiles-lines").iterdir())]
    assert lines == [f"line {number}\n" for number in range(first, 12)]


def test_a_source_is_only_read_and_a_sink_is_left_alone(shell):
    shell.job("""
        import pyarrow as pa
        from dstream.execution.dataset import Leaf
        from dstream.execution.formats import TABLES
        from dstream.graph import contracts, sink, source
        from dstream.testing import jobOf

        def spy(cls):
            for name in "attach open begin plan advance committed stage publish clean close".split():
                if method := getattr(cls, name, None):
                    setattr(cls, name, lambda *a, method=method, **k: print("called", method) or method(*a, **k))
            return cls

        @spy
        class Log(contracts.EngineSource):
            default_name, origin, schema = "log", "a log", pa.schema({"n": pa.int64()})

            def plan(self, position, request):
                n = position or 0
                return contracts.Slice([n, request.task.write("txt", b"%d" % n)]) if n < 12 else None

            def read(self, range, columns, width):
                return Leaf("log", TABLES, range[1:], lambda t, at: pa.table({"n": [int(t.batch.storage.read(at))]}))

            def advance(self, position, range, task):
                return range[0] + 1

        @spy
        class Away(contracts.EngineSink):
            default_name, origin = "away", "far away"
            stage = publish = lambda *arguments: 1

        ssc = StreamingContext()
        rows = ssc._table(source.SourceNode("log", Log()), Log.schema).select("n", "to_days(n::int) AS d")
        jobOf(ssc).add_output(sink.SinkNode("away", rows._node, Away()))
        ssc.start()
        ssc.awaitTermination()
    """)
    shell.run()
    shown = shell.replay(into="again")
    assert "No difference" in shown and "called" not in shown
    assert Checkpoint("again/checkpoint").batches()["rows_out"].tolist() == [1] * 12
    shell.edit('select("n"', 'select("n * n AS n"')
    assert "cannot be read back" in shell.replay("--to", 2, status=1)
