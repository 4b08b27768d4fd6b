"""Wide shuffles give the same rows in the same order, and no task's load grows with the square of the width."""

import itertools
import pickle
import random

import numpy as np
import pyarrow as pa
import pytest
from dask.task_spec import Task, TaskRef

from dstream.core.hashing import SLOTS, partition_of, slots_of, with_hash
from dstream.core.matching import hashes_of
from dstream.core.settings import Settings
from dstream.core.storage import Storage
from dstream.core.task import BatchInfo
from dstream.execution import exchange
from dstream.execution.cluster.speculation import repeats
from dstream.execution.dataset import from_partitions
from dstream.execution.engine import Engine
from dstream.execution.executors import Threads
from dstream.execution.formats import ROWS, TABLES
from dstream.state.manifest import Manifest, RunRef


class Spilling(Threads):
    spills, direct_edges = True, 16

    def run(self, graph, fetch, hold):
        self.results, handles = super().run(graph, fetch, hold)
        return self.results, handles


@pytest.fixture
def engine(tmp_path):
    engine = Engine(Spilling(1))
    with engine.batch(BatchInfo("job", 0, 0, Storage(tmp_path), Settings())) as engine.scope:
        yield engine
    engine.executor.close()


@pytest.mark.parametrize("seed", range(8))
def test_every_route_keeps_rows_in_order(engine, seed, monkeypatch):
    monkeypatch.setattr(exchange, "_DIRECT_BYTES", 1000)
    rng = random.Random(seed)
    maps, num_partitions = rng.choice([1, 3, 11]), rng.choice([2, 5, 19])
    parts = [[(rng.randrange(50), rng.random()) for _ in range(rng.choice([0, 5, 200]))] for _ in range(maps)]
    rows = [row for part in parts for row in part]
    by_key = from_partitions("rows", ROWS, parts).shuffle("deal", num_partitions)
    assert [list(part) for part in engine.collect(by_key)] == ROWS.split(rows, num_partitions)

    schema = pa.schema([("k", pa.int64()), ("v", pa.float64())])
    tables = [with_hash(pa.table([[k for k, _ in p], [v for _, v in p]], schema=schema), ["k"]) for p in parts]
    whole = pa.concat_tables(tables)
    wanted = [whole.filter(partition_of(hashes_of(whole), num_partitions) == index) for index in range(num_partitions)]
    assert engine.collect(from_partitions("tables", TABLES, tables).shuffle("deal", num_partitions)) == wanted


def test_a_reader_fetches_a_piece_for_each_relay_and_returns_a_short_ledger(engine, monkeypatch):
    reads, read = [], Storage.read
    monkeypatch.setattr(Storage, "read", lambda *args: reads.append(args) or read(*args))
    engine.collect(from_partitions("rows", ROWS, [[(key, 1)] for key in range(64)]).shuffle("deal", 64))
    assert (len(reads), len(engine.scope.notes(exchange.SCRATCH)[None])) == (64 * 8, 8)
    assert max(len(pickle.dumps(result)) for result in engine.executor.results[:64]) < 1000
    assert sum(kind not in ("dstream-relay", "dstream-barrier") for kind, *_ in engine.scope.ledger) == 128
    assert list(engine.scope.stage_ms()) == ["rows -> shuffle", "collect"]


@pytest.mark.parametrize("seed", range(5))
def test_dealing_a_manifest_is_slicing_it(seed):
    rng, runs = random.Random(seed), []
    for layer in range(4):
        edges = np.linspace(0, SLOTS, rng.randrange(2, 9)).astype(int).tolist() if layer else [0, 1, SLOTS - 1, SLOTS]
        slots = itertools.pairwise(edges)
        runs += [RunRef(f"{layer}-{a}", layer, a, b, b - a, 1, 0, 1, 0, None, None) for a, b in slots]
    manifest, num_partitions = Manifest.of(runs), rng.randrange(1, 40)
    assert manifest.partition(num_partitions) == [
        manifest.slice(*slots_of(index, num_partitions)) for index in range(num_partitions)
    ]


@pytest.mark.parametrize(
    ("late", "usable", "again"),
    [("r1", "m1 m2 r2", "r1"), ("m1", "m2 r1 r2", "m1 r1 r2"), ("r1", "m2 r2", "m1 r1 r2"), ("m1", "", "m1 m2 r1 r2")],
)
def test_a_copy_never_shares_a_reader_with_the_original(late, usable, again):
    graph = {key: Task(key, print) for key in ("m1", "m2", "other")}
    graph |= {key: Task(key, print, TaskRef("m1"), TaskRef("m2"), TaskRef("held")) for key in ("r1", "r2")}
    assert repeats(graph, [late], usable.split()) == set(again.split())
