"""The edges of `dropDuplicates`, and the space that keyed state takes."""

import numpy as np
import pyarrow as pa
import pytest

from dstream.state.runs import Run
from tests.errors import raises
from tests.keyed.conftest import finished, tuples
from tests.oracle import sql


def minutes(ssc, *batches, delay=0):
    frames = [pa.table({"k": [1] * len(batch), "m": pa.array(batch, pa.int64())}) for batch in batches]
    return ssc.tableStream(frames).withColumn("t", "epoch_ms(m * 60000)").withWatermark("t", delay)


def test_a_dropped_row_does_not_extend_the_span(ssc):
    kept = minutes(ssc, [0, 6], [10, 12, 30]).dropDuplicates("k", within="10m").select("m")
    assert finished(kept) == [(0,), (12,), (30,)]


@pytest.mark.parametrize("direction", [1, -1])
def test_a_long_chain_of_near_rows_is_thinned_in_order_of_arrival(ssc, direction):
    chain = list(range(30_000))[::direction]
    assert finished(minutes(ssc, chain).dropDuplicates("k", within="2m").select("m")) == [(m,) for m in chain[::3]]


def test_a_key_is_remembered_for_a_row_at_the_watermark_and_an_earlier_row_is_late(ssc, saved):
    rows = minutes(ssc, [0, 10], [], [10, 9]).dropDuplicates("k", within="10m")
    view = rows.select("m").toMemory()
    ssc.step()
    assert tuples(view) == [(0,)]
    ssc.processAllAvailable()
    assert tuples(view) == [(0,)]
    assert saved().rejected()[["reason", "record"]].to_numpy().tolist() == [
        ["late", '{"k":1,"m":9,"t":"1970-01-01 00:09:00"}']
    ]


def test_within_may_grow_and_columns_may_be_reordered(context):
    for batches, columns, within in [([[0]], ["k", "j"], "5m"), ([[0], [4, 8], [9], [21]], ["j", "k"], "20m")]:
        with context() as ssc:
            rows = minutes(ssc, *batches).withColumn("j", "2")
            view = rows.dropDuplicates(*columns, within=within).select("m").toMemory()
            ssc.processAllAvailable()
    assert tuples(view) == [(0,), (21,)]


class Remember:
    def process(self, key, frame, state):
        state.value = key


@pytest.mark.parametrize(
    ("step", "size"),
    [
        (lambda rows: rows.dropDuplicates("k", within=2), 2000),
        (lambda rows: rows.groupBy("k").process(Remember(), "k bigint", ttl=2), 50),
    ],
    ids=["within", "ttl"],
)
@pytest.mark.slow
def test_expired_state_leaves_the_disk(context, tmp_path, step, size):
    frames = [pa.table({"k": np.arange(size) + n * size, "t": pa.array([n] * size, "timestamp[s]")}) for n in range(31)]
    sizes = []
    with context(retain=1) as ssc:
        step(ssc.tableStream(frames).withWatermark("t", 0)).foreachBatch(lambda frame, batch: None)
        for _ in frames:
            ssc.step()
            sizes.append(sum(file.stat().st_size for file in (tmp_path / "ckpt" / "files").iterdir()))
    assert sizes[30] < 2 * sizes[10]  # Both are just after a cleaning. With nothing forgotten, it would be 2.8 times.


@pytest.mark.parametrize("within", [None, "1d"])
def test_a_small_batch_reads_little_of_a_large_state(ssc, monkeypatch, within):
    frames = [
        pa.table({"k": keys, "t": pa.array([0] * len(keys), "timestamp[s]")}) for keys in (range(50_000), [-1, 7])
    ]
    ssc.tableStream(frames).withWatermark("t", 0).dropDuplicates("k", within=within).foreachBatch(lambda *_: None)
    ssc.step()
    read = []
    for name in ("all", "take"):
        real = getattr(Run, name)
        monkeypatch.setattr(Run, name, lambda *args, real=real: read.append(rows := real(*args)) or rows)
    assert ssc.step().rows_out.popitem()[1] == 1
    assert sum(map(len, read)) == 1


def test_what_cannot_be_right_is_refused_when_the_job_is_built(ssc):
    rows = ssc.tableStream([pa.table({"k": [1], "tags": [["a"]]})])
    for build, code, message in [
        (lambda: rows.dropDuplicates("id"), "COLUMN_NOT_FOUND", "'id'"),
        (lambda: rows.dropDuplicates("k", within="1m"), "MISSING_WATERMARK", "withWatermark"),
        (lambda: rows.groupBy("k").agg("count(*) AS n").dropDuplicates(within=1), "UPDATING_INPUT_UNSUPPORTED", None),
    ]:
        with raises(code, message):
            build()


NESTED = {
    "varchar[]": "['a', 'b']; ['ab']; ['a, b']; ['']; [NULL]; ['-']; []; NULL",
    "double[][]": "[[0.0]]; [['-0.0'::double]]; [['nan'::double]]; [[1], [2]]; [[1, 2]]; [[]]; [NULL]; []",
    "struct(a varchar, b decimal(30, 0))": f"('x', {10**25}); ('x', {10**25 + 1}); (NULL, NULL); NULL",
    "map(varchar, blob)": "MAP {'a': 'b'}; MAP {'b': 'a'}; MAP {'a': NULL}; MAP {}; NULL",
    "interval": "'1 day'; '24 hours'; '25 hours'; NULL",
}


@pytest.mark.parametrize(("kind", "within"), [*((kind, None) for kind in NESTED), ("varchar[]", "1m")])
def test_nested_values_are_duplicates_as_in_sql(context, kind, within):
    values = ", ".join(f"({item})::{kind}" for item in NESTED[kind].split("; "))
    table = sql(f"SELECT unnest([{values}]) AS x, timestamp '2020-01-01' AS t")
    for frames in ([table], [table, table]):
        with context() as ssc:
            view = ssc.tableStream(frames).withWatermark("t", 0).dropDuplicates(within=within).toMemory()
            ssc.processAllAvailable()
    assert view.toArrow().num_rows == sql("SELECT DISTINCT * FROM t", t=table).num_rows
    assert not sql("FROM t EXCEPT FROM kept", t=table, kept=view.toArrow()).num_rows
