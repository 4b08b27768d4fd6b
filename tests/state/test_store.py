"""The store against a dict, while its partition count changes and merges run beside it."""

import dataclasses
import random

import numpy as np
import pyarrow as pa
import pytest

from dstream.core import hashing
from dstream.core.clock import Ids
from dstream.core.hashing import partition_of, slots_of, with_hash
from dstream.core.matching import hashes_of
from dstream.core.settings import Settings
from dstream.core.storage import Storage
from dstream.core.task import BatchInfo, Task
from dstream.state.cache import CACHE
from dstream.state.compaction import choose_merge
from dstream.state.layout import EVENT_DUE, Layout
from dstream.state.manifest import Manifest
from dstream.state.store import Store
from tests.errors import raises

SCHEMA = pa.schema([("k", pa.string()), ("s", pa.int64()), ("v", pa.int64()), (EVENT_DUE, pa.int64())])
LAYOUT = Layout(SCHEMA, ("k",), ("s",))


def table(rows):
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=False)) for row in rows], SCHEMA)


def as_dict(tables):
    rows = [row for found in tables for row in found.to_pylist()]
    assert len({(row["k"], row["s"]) for row in rows}) == len(rows)
    return {(row["k"], row["s"]): (row["v"], row[EVENT_DUE]) for row in rows}


class State:
    """Does for one step what the driver does."""

    def __init__(self, storage, **settings):
        self.info = BatchInfo("job", -1, 0, storage, Settings(**settings))
        self.manifest, self.merge, self.written = Manifest(), None, 0

    def open(self, num_partitions):
        self.info = dataclasses.replace(self.info, number=self.info.number + 1)
        frozen = self.merge.layer if self.merge else -1
        self.stores = [
            Store(Task(Ids().draw(), in_batch=self.info), LAYOUT, self.manifest.slice(*slots), slots, frozen=frozen)
            for slots in (slots_of(partition, num_partitions) for partition in range(num_partitions))
        ]
        return self.stores

    def commit(self, put, delete, adopt=True):
        changes = LAYOUT.changes([put], [delete])
        places = partition_of(hashes_of(changes), len(self.stores))
        before = set(self.manifest.files)
        runs = [run for at, store in enumerate(self.stores) for run in store.write(changes.filter(places == at)).runs]
        self.manifest = Manifest.of(runs)
        if self.merge and adopt:
            self.manifest = self.merge.adopt(self.manifest, self.merge.run(self.info, Ids()), self.info)
            self.merge = None
        self.merge = self.merge or choose_merge(LAYOUT, self.manifest, Ids())
        self.written += sum(run.rows for run in self.manifest.runs if run.name not in before)
        self.manifest = Manifest.from_json(self.manifest.to_json())


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_the_store_equals_a_dict(seed, tmp_path, monkeypatch):
    rng, model = random.Random(seed), {}
    if seed % 3 == 0:  # Four hashes in all, so that nearly every key collides.
        real = hashing.hash_columns
        monkeypatch.setattr("dstream.core.hashing.hash_columns", lambda *args: real(*args) & np.uint64(3 << 62))
    monkeypatch.setattr("dstream.state.compaction._PIECE_BYTES", 4000)
    state = State(Storage(tmp_path), inline_merge_bytes=rng.choice([1, 1 << 20]))
    keys = [None, *map(str, range(25))]
    for now in range(-10, 15):
        stores = state.open(rng.randint(1, 3))
        assert as_dict(store.scan() for store in stores) == model
        asked, low = rng.sample(keys, 4), rng.randrange(-2, 4)
        probe, bounds = with_hash(table([(key,) for key in asked]), ["k"]), (np.full(4, low), np.full(4, low + 2))
        assert as_dict(store.get(probe) for store in stores) == {at: v for at, v in model.items() if at[0] in asked}
        within = {(k, s): v for (k, s), v in model.items() if k in asked and low <= s <= low + 2}
        assert as_dict(store.get(probe, bounds) for store in stores) == within
        exact = [(key, rng.randrange(-2, 6)) for key in rng.choices(keys, k=30)]
        each = [store.get_each(table(exact)) for store in stores]
        saved = {at: v for held, rows in each for at, v in zip(held, rows["v"].to_pylist(), strict=True)}
        assert saved == {at: model[row][0] for at, row in enumerate(exact) if row in model}
        due = {at: value for at, value in model.items() if value[1] is not None and value[1] <= now}
        first_due = state.manifest.next_due(EVENT_DUE)
        assert not due or first_due <= now
        assert as_dict(store.due(EVENT_DUE, now) for store in stores) == due
        deleted = [*due, *((rng.choice(keys), rng.randrange(-2, 6)) for _ in range(rng.choice([0, 3])))]
        put = [
            (rng.choice(keys), rng.randrange(-2, 6), rng.randrange(100), rng.choice([None, now + rng.randint(-1, 8)]))
            for _ in range(rng.choice([0, 1, 4, 60]))
        ]
        state.commit(table(put), table(deleted), adopt=rng.random() < 0.5)
        model = {at: value for at, value in model.items() if at not in deleted} | {row[:2]: row[2:] for row in put}


def test_runs_stay_few_and_each_row_is_rewritten_only_a_few_times(tmp_path):
    state, batches, rows = State(Storage(tmp_path), inline_merge_bytes=1), 256, 20
    for batch in range(batches):
        state.open(1)
        state.commit(table([(f"{batch}-{row}", 0, 1) for row in range(rows)]), table([]))
        assert len(state.manifest.runs) <= 12
    assert state.written <= 8 * batches * rows


def test_deleted_rows_leave_the_manifest_even_when_they_go_a_few_at_a_time(tmp_path):
    state = State(Storage(tmp_path), inline_merge_bytes=1)
    state.open(1)
    state.commit(table([(str(key), 0, 1) for key in range(1000)]), table([]))
    for first in range(0, 1020, 10):
        state.open(1)
        state.commit(table([]), table([(str(key), 0) for key in range(first, min(first + 10, 1000))]))
        assert sum(run.rows for run in state.manifest.runs) <= 3 * max(0, 990 - first) + 50
    assert state.manifest.runs == ()


@pytest.mark.parametrize("remote", [False, True])
def test_state_may_exceed_the_cache(tmp_path, remote):
    CACHE.clear()
    state = State(Storage(f"memory://{tmp_path}" if remote else tmp_path), cache_bytes=300_000, inline_merge_bytes=1)
    state.open(8)
    state.commit(table([(str(key), 0, key) for key in range(20_000)]), table([]))
    assert state.manifest.size > 3 * 300_000
    assert sum(sum(store.scan()["v"].to_pylist()) for store in state.open(3)) == sum(range(20_000))
    assert 0 < CACHE.size <= 300_000


def test_a_changed_byte_in_a_run_is_noticed(tmp_path):
    state = State(Storage(tmp_path))
    state.open(1)
    state.commit(table([("key", 0, 0x4141414141414141)]), table([]))
    file = tmp_path / state.manifest.files[0]
    file.write_bytes(file.read_bytes().replace(b"AAAA", b"AAAB", 1))
    CACHE.clear()
    with raises("CHECKPOINT_CORRUPT", f"{file.name} does not match its checksum"):
        state.open(1)[0].scan()
