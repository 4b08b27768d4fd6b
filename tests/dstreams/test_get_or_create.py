"""A context from `getOrCreate`'s saved graph behaves as one that was set up afresh."""

import functools
import operator
import subprocess
import sys
import threading
from operator import add, sub

import pandas as pd
import pytest

from dstream import DaskContext, StreamingContext, StreamingListener
from dstream.checkpoint.records import decode_graph, encode_graph
from dstream.testing import jobOf
from tests.dstreams.cases import total
from tests.errors import raises


def saved_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def one_step(path, setup):
    with StreamingContext.getOrCreate(path, setup) as ssc:
        ssc.step()
    ssc.sparkContext.stop()


def test_state_accumulators_broadcasts_rdds_and_listeners_come_back(tmp_path, master, capsys):
    seen, lock = [], threading.Lock()

    def setup():
        print("set up")
        sc = DaskContext(master, "mine", {"spark.default.parallelism": 3})
        ssc = StreamingContext(sc, 2)
        rows, scale = sc.accumulator(100), sc.broadcast(10)
        names = sc.parallelize([("a", "Ann")]).map(lambda pair: pair).cache()
        names.count()

        class Sizes(StreamingListener):
            def onBatchCompleted(self, event):
                seen.append(event.batchInfo().numRecords())

        def keep(rdd):
            with lock:
                seen.append((rdd.collect(), rows.value, rdd.getNumPartitions(), rdd.context.appName))

        pairs = ssc.queueStream([[("a", 1)], [("a", 2), ("a", 3)]]).mapValues(lambda n: rows.add(1) or n * scale.value)
        totals = pairs.reduceByKeyAndWindow(add, sub, 10).updateStateByKey(total)
        totals.transform(lambda rdd: rdd.join(names, 3)).foreachRDD(keep)
        ssc.addStreamingListener(Sizes())
        return ssc

    one_step(tmp_path, setup)
    one_step(tmp_path, setup)
    assert capsys.readouterr().out == "set up\n"
    assert seen == [([("a", (10, "Ann"))], 101, 3, "mine"), 1, ([("a", (70, "Ann"))], 103, 3, "mine"), 2]


def test_what_was_made_before_set_up_is_used_again_and_what_it_changed_is_restored(tmp_path):
    def program():
        with DaskContext() as sc:
            count, options = sc.accumulator(0), {}

            def setup():
                options["step"] = 5
                ssc = StreamingContext(sc)
                ssc.queueStream([[1], [2]]).foreachRDD(lambda rdd: rdd.foreach(lambda _: count.add(options["step"])))
                return ssc

            with StreamingContext.getOrCreate(tmp_path, setup) as ssc:
                ssc.step()
            return ssc.sparkContext is sc, count.value, options

    assert [program(), program()] == [(True, 5, {"step": 5}), (True, 10, {})]


def test_other_arguments_mean_a_new_set_up_with_the_old_state(tmp_path, capsys):
    def setup(label):
        print("set up")
        ssc = StreamingContext(checkpoint=tmp_path / "overridden")
        totals = ssc.queueStream([[("a", 1)]] * 3).updateStateByKey(total)
        totals.foreachRDD(lambda rdd: print(label, rdd.values().sum()))
        return ssc

    for label in "xyy":
        one_step(tmp_path / "ckpt", functools.partial(setup, label))
    assert capsys.readouterr().out.splitlines() == ["set up", "x 1", "set up", "y 2", "y 3"]
    assert not (tmp_path / "overridden").exists()


@pytest.mark.slow
def test_a_checkpoint_on_s3_keeps_no_key(minio, bucket):
    calls, seen = 0, []

    def setup():
        nonlocal calls
        calls += 1
        ssc = StreamingContext()
        ssc.queueStream([[1], [2]]).window(2).foreachRDD(lambda rdd: seen.append(rdd.collect()))
        return ssc

    for _ in range(2):
        with StreamingContext.getOrCreate(f"{bucket}/ckpt", setup, storageOptions=minio) as ssc:
            ssc.step()
    assert (calls, seen) == (1, [[1], [1, 2]])
    assert minio["secret"].encode() not in jobOf(ssc).storage.read("graph")


def test_a_graph_that_no_longer_loads_can_be_deleted(tmp_path):
    def setup():
        ssc = StreamingContext()
        ssc.queueStream([]).map(operator.neg).pprint()
        return ssc

    one_step(tmp_path, setup)
    graph = tmp_path / "graph"
    header, pickled = decode_graph(graph.read_bytes())
    graph.write_bytes(encode_graph(header, pickled.replace(b"_operator", b"_gone_now")))
    with raises("GRAPH_UNREADABLE", r"(?s)_gone_now.*Delete"):
        one_step(tmp_path, setup)
    graph.unlink()
    one_step(tmp_path, setup)


def test_a_job_of_tables_comes_back(tmp_path):
    (tmp_path / "in").mkdir()

    def setup():
        (tmp_path / "set up").touch(exist_ok=False)
        ssc = StreamingContext()
        rows = ssc.fileStream(tmp_path / "in", "json", "k varchar").join(pd.DataFrame({"k": ["a"], "n": [2]}), on="k")
        rows.groupBy("k").agg("sum(n) AS total").changes().toFiles(tmp_path / "out")
        return ssc

    for name in "12":
        (tmp_path / "in" / name).write_text('{"k": "a"}\n')
        one_step(tmp_path / "ckpt", setup)
    assert sorted(pd.read_parquet(tmp_path / "out")["total"]) == [2, 4]


SCRIPT = """
import sys
from dataclasses import dataclass
from dstream import StreamingContext

@dataclass(frozen=True)
class Word:
    text: str

def show(rdd):
    print([(key == Word("a"), count * {factor}) for key, count in rdd.collect()])

def setup():
    print("set up")
    ssc = StreamingContext()
    words = ssc.queueStream([["a"]] * 3).map(lambda text: (Word(text), 1))
    words.updateStateByKey(lambda new, old: len(new) + (old or 0)).foreachRDD(show)
    return ssc

with StreamingContext.getOrCreate(sys.argv[1], setup) as ssc:
    ssc.step()
"""


@pytest.mark.slow
def test_a_script_is_set_up_again_only_when_it_is_edited(tmp_path):
    outputs = []
    for factor in (1, 1, 10):
        (tmp_path / "job.py").write_text(SCRIPT.format(factor=factor))
        outputs.append(subprocess.check_output([sys.executable, "job.py", "ckpt"], cwd=tmp_path, text=True))
    assert outputs == ["set up\n[(True, 1)]\n", "[(True, 2)]\n", "set up\n[(True, 30)]\n"]


def test_a_key_never_reaches_the_checkpoint(tmp_path):
    def setup():
        ssc = StreamingContext()
        ssc.queueStream([]).saveAsTextFiles("memory://out/part", storageOptions={"secret": "hunter2"})
        return ssc

    one_step(tmp_path, setup)
    assert b"hunter2" not in saved_bytes(tmp_path) and not (tmp_path / "graph").exists()


def test_a_set_up_function_that_cannot_work_is_refused(tmp_path):
    def holds_a_lock():
        ssc, lock = StreamingContext(), threading.Lock()
        ssc.queueStream([]).foreachRDD(lambda rdd: lock.locked())
        return ssc

    with raises("NOT_SERIALIZABLE", r"(?s)cannot pickle.*checkpoint="):
        StreamingContext.getOrCreate(tmp_path, holds_a_lock)
    with raises("INVALID_ARGUMENT", "must return its StreamingContext"):
        StreamingContext.getOrCreate(tmp_path, lambda: None)
    with pytest.raises(TypeError):
        StreamingContext.getActiveOrCreate(None, None)
