"""The jobs that are simulated, each with an answer worked out by brute force."""

import collections
import itertools
import random
from operator import add

import pyarrow as pa
import pyarrow.parquet as pq

from dstream import Checkpoint, tumbling
from dstream.checkpoint.log import Log
from dstream.core.storage import Storage
from dstream.core.task import running
from dstream.testing import jobOf
from tests.simulation.world import CHECKPOINT

SECOND_US = 1_000_000


def published(files, folder):
    """The rows that a plain glob finds."""
    names = sorted(name for name in files if name.startswith(f"store/{folder}/") and name.endswith(".parquet"))
    return [row for name in names for row in pq.ParquetFile(pa.BufferReader(files[name])).read().to_pylist()]


def open_checkpoint(files):
    """The checkpoint, once every state that it claims to retain has been read."""
    checkpoint = Checkpoint(CHECKPOINT, {"files": files})
    batches = checkpoint.batches()["batch"].tolist()
    newest = Log(Storage(CHECKPOINT, {"files": files})).newest()  # `Checkpoint` passes over what it cannot read.
    assert batches == list(range(newest.oldest, newest.batch + 1))
    for batch, name in itertools.product(batches, checkpoint.steps().query("role == 'state'")["name"]):
        checkpoint.state(name, batch)
    return checkpoint


class Windows:
    """Tables: windows behind a watermark, with late and timeless rows, and a running total.

    A lookup table that changes at each load gives the plans files of their own to name.
    """

    def __init__(self, seed, batches):
        rng, ids = random.Random(seed), itertools.count()
        self.batches = [
            [
                {"id": next(ids), "k": rng.choice([None, *range(30)]), "t": _time(rng, number)}
                for _ in range(rng.choice([0, 1, 2, 30] if number else [30]))
            ]
            for number in range(batches)
        ]

    def build(self, ssc, options, rng):
        schema = pa.schema([("id", pa.int64()), ("k", pa.int64()), ("t", pa.timestamp("us"))])
        rows = ssc.tableStream([pa.Table.from_pylist(batch, schema) for batch in self.batches], schema)
        windows = rows.withWatermark("t", "5s").groupBy("k", window=tumbling("10s")).agg("sum(id) AS total")
        windows.toFiles("sim://store/windows", storageOptions=options)
        loads = itertools.count()
        lookup = ssc.table(lambda: pa.table({"id": [-1 - next(loads)]}), "1ms", schema="id bigint")
        totals = rows.join(lookup, "id", "anti").groupBy("k").agg("count(*) AS n").named("totals")
        totals.changes().toFiles("sim://store/totals", storageOptions=options)

    def check(self, files):
        windows, rejected, changes, counts = collections.Counter(), [], [], collections.Counter()
        watermark = float("-inf")
        for number, batch in enumerate(self.batches):
            for row in batch:
                start = None if row["t"] is None else row["t"] // (10 * SECOND_US) * 10
                if start is None or (start + 10) * SECOND_US <= watermark:
                    rejected.append((number, "no time" if start is None else "late"))
                else:
                    windows[start, row["k"]] += row["id"]
            watermark = max([watermark, *(row["t"] - 5 * SECOND_US for row in batch if row["t"] is not None)])
            counts.update(row["k"] for row in batch)
            changes += [(number, k, counts[k]) for k in {row["k"] for row in batch}]
        got = [(_seconds(row["window_start"]), row["k"], row["total"]) for row in published(files, "windows")]
        assert collections.Counter(got) == collections.Counter((*key, total) for key, total in windows.items())
        got = [(row["_batch"], row["k"], row["n"]) for row in published(files, "totals")]
        assert collections.Counter(got) == collections.Counter(changes)
        checkpoint = open_checkpoint(files)
        assert sorted(checkpoint.rejected()[["batch", "reason"]].itertuples(index=False)) == sorted(rejected)
        assert sorted(checkpoint.state("totals")["n"]) == sorted(counts.values())


class Lottery:
    """Python rows that a function deals to random keys, so that no two executions of a task agree.

    There is no one right answer, but the tickets, the state, the window and the accumulator must tell the same story.
    """

    def __init__(self, seed, batches):
        rng, ids = random.Random(seed), itertools.count()
        self.batches = [[next(ids) for _ in range(rng.choice([0, 1, 2, 30] if n else [30]))] for n in range(batches)]

    def build(self, ssc, options, rng):
        sc = ssc.sparkContext
        drawn = sc.accumulator(0)

        def draw(ticket):
            drawn.add(1)
            # A generator in the closure would be copied for each task, and give every execution the same numbers.
            return random.Random(f"{running.get().token} {ticket}").randrange(40), ticket

        tickets = ssc.queueStream([sc.parallelize(batch, 2) for batch in self.batches]).map(draw)
        tickets.groupByKey(2).flatMapValues(list).toTable("k int, ticket int").changes().toFiles(
            "sim://store/tickets", storageOptions=options
        )
        held = tickets.mapValues(lambda ticket: 1).reduceByKey(add, 2)
        held = held.updateStateByKey(lambda new, old: sum(new) + (old or 0)).named("held")
        held.toTable("k int, n int").changes().toFiles("sim://store/held", storageOptions=options)
        tickets.window(2, 1).toTable("k int, ticket int").changes().toFiles(
            "sim://store/recent", storageOptions=options
        )
        self.accumulators = [*getattr(self, "accumulators", []), (ssc, drawn)]

    def check(self, files):
        tickets = sorted((row["ticket"], row["_batch"], row["k"]) for row in published(files, "tickets"))
        assert [row[:2] for row in tickets] == [(t, number) for number, batch in enumerate(self.batches) for t in batch]
        numbers = range(len(self.batches))
        held = [
            (n, *item) for n in numbers for item in collections.Counter(k for _, at, k in tickets if at <= n).items()
        ]
        assert sorted((row["_batch"], row["k"], row["n"]) for row in published(files, "held")) == sorted(held)
        recent = [(n, ticket, k) for n in numbers for ticket, at, k in tickets if n - 2 < at <= n]
        assert sorted((row["_batch"], row["ticket"], row["k"]) for row in published(files, "recent")) == sorted(recent)
        assert sum(open_checkpoint(files).state("held")["value"]) == len(tickets)
        finished = [drawn.value for ssc, drawn in self.accumulators if jobOf(ssc).ended.is_set()]
        assert set(finished) == {len(tickets)}


def _time(rng, batch):
    return None if rng.random() < 0.05 else (100 + 6 * batch + rng.randint(-15, 3)) * SECOND_US


def _seconds(time):
    return pa.scalar(time, pa.timestamp("s")).value
