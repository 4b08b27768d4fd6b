"""Remedies that name a call or an option of RDDs, DStreams, models, connectors and a checkpoint's history."""

import re

import pandas as pd
import pyarrow as pa
import pytest
from sklearn.linear_model import LinearRegression

from dstream import Checkpoint, DaskContext, DStreamError, StorageLevel, StreamingContext
from dstream.ml import FittedModel, StreamingKMeans
from tests.engine.support import context, totals
from tests.stores import places


def refused(pattern, mistake):
    """The part of the remedy that `pattern` picks."""
    with pytest.raises(DStreamError) as raised:
        mistake()
    return re.search(pattern, str(raised.value).partition("\n")[2], re.DOTALL)[1]


def test_rdds(tmp_path):
    with DaskContext("local[1]") as sc:
        rdd, out = sc.parallelize([1, 2], 2).cache(), str(tmp_path / "out")
        getattr(rdd, refused(r"Call (\w+)\(\)", lambda: rdd.persist(StorageLevel.DISK_ONLY)))()
        assert rdd.persist(StorageLevel.DISK_ONLY).sum() == 3

        getattr(sc, refused(r"Call sc\.(\w+)", rdd.checkpoint))(str(tmp_path / "rdds"))
        rdd.checkpoint()
        assert rdd.sum() == 3

        other = sc.parallelize("abc", 2)
        index = refused(r"keys with (\w+)", lambda: rdd.zip(other).collect())
        left, right = (getattr(each, index)().map(lambda pair: pair[::-1]) for each in (rdd, other))
        assert sorted(left.join(right).values().collect()) == [(1, "a"), (2, "b")]

        exact = refused(r"use (.*)\.", lambda: rdd.countApproxDistinct(0))
        assert eval(f"rdd.{exact}", {"rdd": rdd}) == 2

        refused("(a list of edges)", lambda: sc.emptyRDD().histogram(2))
        assert sc.emptyRDD().histogram([0, 1]) == ([0, 1], [0])

        rdd.saveAsTextFile(f"{out}/a", refused(r"Use ([\w.]+)", lambda: rdd.saveAsTextFile(f"{out}/a", "lzo")))
        glob = refused(r"such as folder(\S+)\.", lambda: sc.textFile(out).collect())
        assert sorted(sc.textFile(out + glob).collect()) == ["1", "2"]


def test_a_context_that_is_kept_for_another_job():
    StreamingContext(stopped := DaskContext("local[1]")).stop()
    call = refused(r"use (ssc\.stop\(.*\))", lambda: stopped.parallelize([1]).count())
    with DaskContext("local[1]") as sc:
        eval(call, {"ssc": StreamingContext(sc)})
        assert sc.parallelize([1]).count() == 1


def test_dstreams(tmp_path):
    with context(tmp_path) as ssc:
        rdd, seen = ssc.sparkContext.parallelize([1]), []
        lines = ssc.queueStream(eval(refused(r"pass (\[rdd\])", lambda: ssc.queueStream(rdd)), {"rdd": rdd}))
        refused(r"(toFiles\(\), toMemory\(\), pprint\(\))", ssc.step)
        getattr(ssc, refused(r"Call ssc\.(\w+)", lambda: lines.slice(0, 1)))("1m")
        slow = lines.window(2, 2)
        refused("(a window that slides)", lambda: slow.union(lines))
        slow.union(lines.window(2, 2)).foreachRDD(lambda rdd: seen.extend(rdd.collect()))
        first, second = ssc.step(), ssc.step()
        assert seen == [1, 1]
        assert [rdd.collect() for rdd in lines.slice(first.time_ms / 1000, second.time_ms / 1000)] == [[1], []]


def test_a_bad_point_is_set_aside_by_the_printed_option(tmp_path):
    def train(**options):
        with context(tmp_path, retries=0) as ssc:
            model = StreamingKMeans(1).setInitialCenters([[0.0]], [0.0])
            model.trainOn(ssc.queueStream([[[2.0], [1.0, 1.0]]]), **options)
            return ssc.step().rejected

    assert train(onError=refused('onError="(.*?)"', train)) == {"error": 1}


def test_a_model_is_told_its_columns(tmp_path):
    model = LinearRegression().fit([[0, 0], [1, 0], [0, 1]], [0, 1, 2])
    option = refused(r"as (\w+)=", lambda: FittedModel(model))
    with context(tmp_path) as ssc:
        rows = ssc.tableStream([pa.table({"v": [[1.0, 1.0]], "w": [1.0]})])
        cast = refused(r"as in (\S+),", lambda: FittedModel(model, **{option: ["w"]}).predictOn(rows))
        view = FittedModel(model, **{option: "v"}).predictOn(rows.withColumn("v", cast)).toMemory()
        ssc.step()
    assert view.toPandas()["prediction"].tolist() == pytest.approx([3])


def test_a_type_that_delta_lacks_is_cast(tmp_path):
    delta = places.Delta(str(tmp_path / "out"))
    with context(tmp_path / "ckpt") as ssc:
        rows = ssc.tableStream([pa.table({"n": [1]})]).select("INTERVAL 1 DAY AS gap")
        delta.write(rows.withColumn("gap", refused(r"as in (.*)\.", lambda: delta.write(rows))))
        ssc.step()
    assert delta.read() == [{"gap": "1 day"}]


def test_a_lookup_table_that_changes_its_types_is_given_a_schema(tmp_path):
    def join(loads, **options):
        with context(tmp_path / str(len(options)), retries=0) as ssc:
            table = ssc.table(lambda: pd.DataFrame({"k": [1], "v": [next(loads)]}), "1s", **options)
            view = ssc.tableStream([pa.table({"k": [1]})] * 3).join(table, on="k").toMemory()
            for _ in range(3):
                ssc.step()
        return view.toPandas()["v"].tolist()

    option = refused(r"with (schema)=", lambda: join(iter([1, *["one"] * 9])))
    assert join(iter([1, *["one"] * 9]), **{option: "k bigint, v varchar"})[-1] == "one"


def test_a_longer_retention_keeps_the_batch(tmp_path):
    def state(name, settings):
        with context(tmp_path / name, **settings) as ssc:
            totals(ssc, 4).toMemory()
            ssc.processAllAvailable()
        return Checkpoint(tmp_path / name).state("takings", batch=0)

    setting = refused(r"setting dstream\.(\w+)", lambda: state("short", {"retain": 1}))
    assert len(state("long", {setting: 9})) == 1
