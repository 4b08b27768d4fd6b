"""A job with every kind of state, and every kind of source that needs no broker. It lives in `memory://`.

The samples were made by this job, so its steps and input must stay as they are. Saved steps are named, and keep plain
values, so that nothing depends on the version of Python.
"""

import contextlib
import json
import random
import socket
from datetime import datetime, timedelta
from operator import add, sub

import fsspec
import pandas as pd
import pyarrow as pa

from dstream import Source, counted, session, sliding, trailing, tumbling
from dstream.testing import openJob
from tests.engine.support import START_MS, context

ROOT = "memory://format-sample"
BATCHES, COMMITTED = 10, 6
FILES = fsspec.filesystem("memory")

_rng, _START = random.Random(1), datetime(2023, 1, 1)
SALES = [
    [
        {"id": n, "k": "abc"[int(_rng.random() * 3)], "v": int(_rng.random() * 9), "t": _START + timedelta(seconds=n)}
        for n in range(4 * batch, 4 * batch + 4)
    ]
    for batch in range(BATCHES)
]
QUOTES = [
    [{"k": k, "q": 10 * batch + at, "u": _START + timedelta(seconds=4 * batch + at)} for at, k in enumerate("ab")]
    for batch in range(BATCHES)
]
AGGREGATES = [
    *("count(*) AS n", "sum(v) AS total", "avg(v) AS mean", "min(v) AS least", "max(v, 2) AS best"),
    *("var_pop(v) AS spread", "corr(v, id) AS trend", "arg_max(v, id) AS latest", "bool_or(v > 7) AS high"),
    *("count(DISTINCT v) AS kinds", "median(v) AS middle", "list(v ORDER BY id) AS all_values"),
]
WINDOWS = {
    "tumbling": tumbling("10s"),
    "calendar": tumbling("1 day", timezone="Europe/Paris"),
    "sliding": sliding("20s", every="10s"),
    "session": session("3s"),
    "counted": counted(5),
}


class Prices:
    """A loader, with other prices in each run."""

    def __init__(self, price):
        self.price = price

    def __call__(self):
        return pa.table({"k": list("abc"), "price": [self.price] * 3})


class Echo:
    """Five seconds after each row, tells how many rows its key has had."""

    def process(self, key, frame, state):
        state.value = (state.value or 0) + len(frame)
        state.setTimer("5s")
        if state.value == 1:
            state.setTimer("1h", clock="batch")

    def onTimer(self, key, time, state):
        return pd.DataFrame({"k": [key], "clock": [state.clock], "seen": [state.value]})


class Numbers(Source):
    name, schema, end = "numbers", "n bigint", 0

    def latest(self):
        return self.end

    def read(self, start, end):
        return pa.table({"n": range(start, end)})


class Run:
    """One run of the job. `step(batch)` first brings that batch's input."""

    def __init__(self, ssc, server, price):
        self.ssc, self.numbers, self.fails = ssc, Numbers(), False
        self.seen = ssc.sparkContext.accumulator(0)
        self._tables(price)
        self._rows(server.getsockname()[1])

    def step(self, batch):
        # The last files of the sample come together, so it stops in the middle of them.
        together = range(COMMITTED - 1, COMMITTED + 2)
        for number in together if batch in together else [batch]:
            write_sales(number)
        self.numbers.end = 3 * (batch + 1)
        return self.ssc.step()

    def _tables(self, price):
        ssc, schema = self.ssc, "id bigint, k varchar, v bigint, t timestamp"
        sales = ssc.fileStream(f"{ROOT}/sales", "json", schema, maxFilesPerBatch=1).named("sales")
        sales = sales.withWatermark("t", "2s").named("sales time")
        quotes = ssc.tableStream([pa.Table.from_pylist(rows) for rows in QUOTES]).named("quotes")
        quotes = quotes.withWatermark("u", "2s").named("quotes time")
        totals = sales.groupBy("k").agg(*AGGREGATES).named("running")
        self.view = totals.toMemory()
        recent = sales.groupBy("k", window=trailing("20s", every="10s")).agg("sum(v) AS total").named("trailing")
        steps = {
            **{name: sales.groupBy("k", window=window).agg(*AGGREGATES[:2]) for name, window in WINDOWS.items()},
            "kept values": sales.groupBy("k", window=tumbling("30s")).agg(*AGGREGATES),
            "best rows": sales.top(2, by=["v", "id"], per="k"),
            "best totals": totals.select("k", "total").top(2, by=["total", "k"]),
            "interval": sales.join(quotes, on="k", how="full", within="3s"),
            "as of": sales.asofJoin(quotes, on="k", within="5s"),
            "distinct": sales.dropDuplicates("k", "v"),
            "spaced": sales.dropDuplicates("k", within="6s"),
            "process": sales.groupBy("k").process(Echo(), "k varchar, clock varchar, seen bigint", ttl="1d"),
            "numbers": ssc.sourceStream(self.numbers),
            "rate": ssc.rateStream(2),
        }
        for name, stream in {
            **{name: stream.named(name) for name, stream in steps.items()},
            "trailing": recent,
        }.items():
            stream.changes().toFiles(f"{ROOT}/out/{name}")
        prices = ssc.table(Prices(price), "1h", "k varchar, price bigint").named("prices")
        sales.join(prices, on="k").toFiles(f"{ROOT}/out/lookup", every="1h")

    def _rows(self, port):
        ssc, seen = self.ssc, self.seen

        def count(pair):
            seen.add(1)
            return pair

        def total(key, values, state):
            state = {"total": sum(values) + (state["total"] if state else 0)}
            return (key, state["total"]), state

        queue = ssc.queueStream([[((row["k"], None, 1.5), row["v"]) for row in rows] for rows in SALES]).named("queue")
        pairs = queue.map(count)
        steps = {
            "by key": pairs.updateStateByKey(lambda new, old: sum(new) + (old or 0)),
            "with state": pairs.mapWithState(total, ttl="1h"),
            "window": pairs.window(7, 1),
            "inverse": pairs.reduceByKeyAndWindow(add, sub, 6, 1),
        }
        for name, stream in steps.items():
            rows = stream.named(name).map(lambda pair: (pair[0][0], pair[1]))
            rows.toTable("k varchar, v bigint").changes().toFiles(f"{ROOT}/out/{name}")
        ssc.socketTextStream("127.0.0.1", port).named("socket").saveAsTextFiles(f"{ROOT}/lines/batch")
        queue.foreachRDD(lambda rdd: 1 / (not self.fails))


def write_sales(batch):
    lines = [json.dumps(row, default=str) for row in SALES[batch]] + ['{"id": ', '{"id": 0}'] * (batch % 5 == 0)
    FILES.pipe(f"{ROOT}/sales/{batch}.json", "".join(f"{line}\n" for line in lines).encode())


@contextlib.contextmanager
def running(first_batch, price, **settings):
    """The job, and a socket whose lines it reads."""
    now_ms = START_MS + 1000 * first_batch
    with socket.create_server(("127.0.0.1", 0)) as server, context(f"{ROOT}/ckpt", now_ms=now_ms, **settings) as ssc:
        run = Run(ssc, server, price)
        openJob(ssc)
        with server.accept()[0] as sender:
            yield run, sender


def clear():
    if FILES.exists(ROOT):
        FILES.rm(ROOT, recursive=True)
