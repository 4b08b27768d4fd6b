"""Small jobs that tests feed by hand, a batch at a time."""

import contextlib
from datetime import datetime, timedelta

import pyarrow as pa

from dstream import Checkpoint, DaskContext, StreamingContext
from dstream.testing import ManualClock, setClock

ZERO = datetime(2024, 1, 1)
NOW_MS = 1_750_000_000_000


def at(seconds):
    return ZERO + timedelta(seconds=seconds)


def context(checkpoint, master="local[2]", partitions=None, now_ms=NOW_MS, **conf):
    sc = DaskContext(master, conf={f"dstream.{key}": value for key, value in conf.items()})
    ssc = StreamingContext(sc, checkpoint=checkpoint, partitions=partitions)
    setClock(ssc, ManualClock(now_ms))
    return ssc


class Script:
    """Two streams of `(k, t, a)` and `(k, t, b)`, given as `(key, seconds)`. A row's `a` or `b` is its seconds."""

    def __init__(self, checkpoint, build, **options):
        self.checkpoint, self.options, self.frames = checkpoint, options, ([], [])
        self.ssc = None
        self.restart(build)

    def restart(self, build=None):
        if self.ssc:
            self.ssc.stop()
        self.build = build or self.build
        self.ssc = context(self.checkpoint, **self.options)
        left, right = (
            self.ssc.tableStream(frames, f"k varchar, t timestamp, {value} double").withWatermark("t", 0)
            for frames, value in zip(self.frames, "ab", strict=True)
        )
        self.view = self.build(left, right).toMemory()

    def feed(self, left=(), right=()):
        """Take in the rows, run until nothing is due, and return the new output as sorted `(a, b)` pairs."""
        before = self.view.toArrow().num_rows
        for frames, rows, value in zip(self.frames, (left, right), "ab", strict=True):
            if rows:
                frames.append(pa.Table.from_pylist([{"k": k, "t": at(s), value: s} for k, s in rows]))
        self.ssc.processAllAvailable()
        return self._since(before)

    def advance(self, seconds):
        """Move both watermarks, with rows that match nothing, and return the other new output."""
        pairs = self.feed([(None, seconds)], [(None, seconds)])
        return [pair for pair in pairs if pair not in [(seconds, None), (None, seconds)]]

    def finish(self):
        before = self.view.toArrow().num_rows
        self.ssc.processAllAvailable(finish=True)
        return self._since(before)

    def rejected(self):
        return Checkpoint(self.checkpoint).rejected()

    def _since(self, before):
        return sorted(((row["a"], row.get("b")) for row in self.view.toArrow().slice(before).to_pylist()), key=str)


@contextlib.contextmanager
def script(checkpoint, build, **options):
    running = Script(checkpoint, build, **options)
    try:
        yield running
    finally:
        running.ssc.stop()
