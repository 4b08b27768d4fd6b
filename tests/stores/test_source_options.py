"""The optional methods of a `Source`: watermarks per partition, column pruning, commit callbacks and rejection."""

import json
import logging
import random
from collections import Counter
from pathlib import Path

import dask
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dstream import Checkpoint, Source, tumbling
from dstream.connectors.rate import Rate
from dstream.testing import Simulation, checkSource
from tests.cli.support import dstream
from tests.errors import raises
from tests.stores.places import context

ON_BOTH = pytest.mark.parametrize("master", ["threads", pytest.param("cluster", marks=pytest.mark.slow)], indirect=True)


class Shards(Source):
    """A file of JSON lines for each partition. It uses every optional method."""

    name, schema = "shards", "id bigint, text varchar"

    def __init__(self, folder, shards=2):
        self.folder, self.start, self.columns = Path(folder), {}, None
        self.shards = [f"shard-{n}" for n in range(shards)]

    def lines(self, name):
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []

    def append(self, name, *lines):
        with (self.folder / name).open("a") as file:
            file.writelines(f"{line}\n" for line in lines)

    def add(self, table):
        for row in table.to_pylist():
            self.append(self.shards[row["id"] % len(self.shards)], json.dumps(row))

    def acknowledged(self):
        position = json.loads(["{}", *self.lines("commits")][-1])
        return sum(line.startswith("{") for name, end in position.items() for line in self.lines(name)[:end])

    def latest(self):
        return {name: len(self.lines(name)) for name in self.shards}

    def partitionOffsets(self, position):
        return position

    def pruneColumns(self, columns):
        self.columns = columns

    def onCommit(self, position):
        self.append("commits", json.dumps(position))

    def read(self, start, end):
        rows = []
        for name in end:
            for line in self.lines(name)[start.get(name, 0) : end[name]]:
                try:
                    rows.append({column: json.loads(line)[column] for column in self.columns} | {"_partition": name})
                except ValueError:
                    self.reject(line, "not JSON")
        return pa.Table.from_pylist(rows)


class OneShardAtATime(Shards):
    def split(self, start, end):
        for name in end:
            for offset in range(start.get(name, 0) + 2, end[name] + 2, 2):
                yield (start := {**start, name: min(offset, end[name])})


def check_shards(kind, folder, **options):
    shards = kind(folder)
    checks = {"addBad": lambda: shards.append("shard-1", "oops"), "acknowledged": shards.acknowledged, "partitions": 2}
    checkSource(lambda ssc: ssc.sourceStream(kind(folder)), shards.add, **checks, **options)


@pytest.mark.slow
@ON_BOTH
def test_a_source_with_every_option_passes(master, tmp_path):
    check_shards(Shards, tmp_path, master=master)


class DropsBadRecords(Shards):
    def reject(self, record, reason):
        pass


class AcknowledgesEarly(Shards):
    def latest(self):
        self.onCommit(position := super().latest())
        return position


class NeverAcknowledges(Shards):
    def onCommit(self, position):
        pass


class PrunesTooMuch(Shards):
    def read(self, start, end):
        table = super().read(start, end)
        return table.set_column(0, "text", pa.nulls(len(table))) if self.columns == ["text"] else table


class HasOneWatermark(Shards):
    partitionOffsets = Source.partitionOffsets


class HasAPhantomPartition(Shards):
    def partitionOffsets(self, position):
        return {**position, "phantom": 0}


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        (DropsBadRecords, "has rejected 0 rows, and should have 1"),
        (AcknowledgesEarly, "before its commit"),
        (NeverAcknowledges, "has acknowledged 0 rows, and should have 4"),
        (PrunesTooMuch, "only the column text, the source lacks"),
        (HasOneWatermark, r"closed windows lacks \[\(\d+, 'partition 1'\)\]"),
        (HasAPhantomPartition, "closed windows lacks .*partition 0"),
    ],
)
@pytest.mark.slow
def test_a_source_that_gets_an_option_wrong_is_caught(kind, fault, tmp_path):
    with pytest.raises(AssertionError, match=fault):
        check_shards(kind, tmp_path, crashes=False, timeout=0)


def counted_by_second(rows):
    timed = rows.select("epoch_ms(id * 100) AS time").withWatermark("time", "0s")
    return timed.groupBy(window=tumbling("1s")).agg("count(*) AS n").select("epoch(window_start)::int AS second", "n")


@ON_BOTH
@pytest.mark.parametrize("hides_partitions", [False, True])
def test_no_row_of_a_backlog_that_is_read_unevenly_is_late(master, hides_partitions, tmp_path):
    def build(ssc):
        rows = ssc.sourceStream(OneShardAtATime(tmp_path, 3))
        return counted_by_second(rows.toDStream().toTable(Shards.schema) if hides_partitions else rows)

    rng = random.Random(7)
    ids = sorted(rng.sample(range(100), 18))
    Shards(tmp_path, 3).add(pa.table({"id": [*ids, 300, 301, 302], "text": [None] * 21}))
    with (
        dask.config.set({"dstream.first-batch-size": "4MB", "dstream.max-batch-size": "4MB"}),
        Simulation(build, master=master) as job,
    ):
        for _ in range(15):
            job.step()
            if rng.random() < 0.4:
                job.restart()
        assert len(Checkpoint(job.checkpoint).rejected()) == 0
    assert len(Shards(tmp_path).lines("commits")) > 10
    assert {row["second"]: row["n"] for rows in job.published for row in rows} == Counter(n // 10 for n in ids)


@pytest.mark.slow
def test_a_replay_reads_partitions_again_and_acknowledges_nothing(tmp_path):
    script = f"""
from dstream import StreamingContext
from tests.cli.support import dstream
from tests.stores.test_source_options import Shards, counted_by_second
ssc = StreamingContext()
counted_by_second(ssc.sourceStream(Shards({str(tmp_path)!r}))).toFiles("out")
ssc.processAllAvailable()
"""
    (tmp_path / "job.py").write_text(f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}){script}")
    Shards(tmp_path).add(pa.table({"id": [0, 1, 20, 21], "text": [None] * 4}))
    dstream(tmp_path, "run", "job.py", "--checkpoint", "ckpt")
    (tmp_path / "commits").unlink()
    dstream(tmp_path, "replay", "job.py", "--checkpoint", "ckpt", "--from", "0", "--into", "again")
    [file] = (tmp_path / "again").glob("output-out/*.parquet")
    assert pq.read_table(file).to_pylist() == [{"second": 0, "n": 2}]
    assert not (tmp_path / "commits").exists()


def test_a_source_can_gain_partitions_while_a_batch_is_pending(tmp_path):
    before = type("Shards", (HasOneWatermark,), {})
    Shards(tmp_path).add(pa.table({"id": [0, 1, 20, 21], "text": [None] * 4}))
    with context(tmp_path) as ssc, raises("BATCH_FAILED"):
        counted_by_second(ssc.sourceStream(before(tmp_path))).foreachBatch(lambda frame, batch: 1 / 0)
        ssc.processAllAvailable()
    with context(tmp_path) as ssc:
        view = counted_by_second(ssc.sourceStream(Shards(tmp_path))).toMemory()
        ssc.processAllAvailable()
        assert view.toArrow().to_pylist() == [{"second": 0, "n": 2}]


@pytest.mark.parametrize(
    ("offsets", "code", "message"),
    [
        ({0: 1}, "INVALID_CONNECTOR", "under its name as text"),
        ({"other": 1}, "SCHEMA_MISMATCH", "_partition holds 'shard-0'"),
    ],
)
def test_partitions_must_have_the_names_that_rows_give(offsets, code, message, tmp_path):
    source = type("Shards", (Shards,), {"partitionOffsets": lambda self, position: offsets})(tmp_path)
    source.add(pa.table({"id": [0], "text": ["a"]}))
    with context(tmp_path) as ssc, raises(code, message):
        ssc.sourceStream(source).toMemory()
        ssc.processAllAvailable()


@pytest.mark.parametrize(
    ("job", "columns", "expected"),
    [
        (lambda rows: rows.select("TEXT AS t"), ["text"], [{"t": "a"}, {"t": "b"}]),
        (lambda rows: rows.where("id = 1").select("text"), ["id", "text"], [{"text": "b"}]),
        (lambda rows: rows.groupBy().agg("count(*) AS n"), ["id"], [{"n": 2}]),
    ],
)
def test_a_source_is_asked_for_the_columns_in_use(job, columns, expected, tmp_path):
    class Asked(Shards):
        def read(self, start, end):
            assert self.columns == columns
            return super().read(start, end)

    Shards(tmp_path).add(pa.table({"id": [0, 1], "text": ["a", "b"]}))
    with Simulation(lambda ssc: job(ssc.sourceStream(Asked(tmp_path)))) as simulation:
        assert [{name: row[name] for name in expected[0]} for row in simulation.step()] == expected


def test_a_rejected_record_is_kept_with_its_reason_and_counts_as_input(tmp_path):
    class Binary(Shards):
        def read(self, start, end):
            self.reject(b"caf\xe9", "not UTF-8")
            return super().read(start, end)

    Shards(tmp_path).append("shard-0", '{"id": 1, "text": "a"}', "oops")
    with context(tmp_path) as ssc:
        ssc.sourceStream(Binary(tmp_path)).toMemory()
        assert ssc.step().rows_in == {"source-Binary": 3}
    rejected = Checkpoint(tmp_path / "ckpt").rejected()
    assert rejected[["record", "detail"]].values.tolist() == [["caf\\xe9", "not UTF-8"], ["oops", "not JSON"]]
    with raises("INVALID_CONNECTOR", "Call it in read"):
        Binary(tmp_path).read({}, {})


def test_a_failed_commit_callback_fails_no_batch_and_is_called_again(tmp_path, caplog):
    class Flaky(Shards):
        def onCommit(self, position):
            calls.append(position["shard-0"])
            if len(calls) < 3:
                raise OSError("away")

    calls, tables = [], []
    source = Flaky(tmp_path)
    with caplog.at_level(logging.WARNING, "dstream"), context(tmp_path) as ssc:
        view = ssc.sourceStream(source).union(ssc.tableStream(tables, Shards.schema)).toMemory()
        source.add(pa.table({"id": [0], "text": ["a"]}))
        for n in range(4):
            tables.append(pa.table({"id": [n + 1], "text": ["b"]}))
            ssc.processAllAvailable()
        assert sorted(view.toArrow()["id"].to_pylist()) == [0, 1, 2, 3, 4]
    assert calls == [1, 1, 1]
    assert caplog.text.count("Flaky.onCommit failed") == 1


def test_the_source_behind_rate_stream_needs_only_the_public_contract():
    def build(ssc):
        return (
            ssc.sourceStream(Rate(700, 1000))
            .select("*", "0 AS side")
            .union(ssc.rateStream(700).select("*", "1 AS side"))
        )

    with dask.config.set({"dstream.task-size": "4kB"}), Simulation(build) as job:
        rows = [*job.step(), *(job.restart() or job.step())]
    own, built_in = ([(row["value"], row["timestamp"]) for row in rows if row["side"] == side] for side in (0, 1))
    assert own == built_in
    assert [value for value, _ in own] == list(range(1400))
