"""A job that shows any mixing of two executions of a task, and traps that spring inside its tasks."""

import os
import random
import time

from dstream import StreamingContext

ROWS = 400


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Trap:
    """Once set, the first task to pass it on the worker "two" sends itself a signal, or else waits to be let go."""

    def __init__(self, folder, signal=None):
        self.file, self.signal = folder / "trap", signal

    def set(self):
        self.file.touch()

    @property
    def sprung(self):
        return self.file.with_name("sprung").exists()

    def let_go(self):
        self.file.with_name("go").touch()

    def __call__(self, rows):
        if os.environ.get("WORKER") == "two" and self.file.exists():
            self.file.rename(self.file.with_name("sprung"))
            if self.signal:
                os.kill(os.getpid(), self.signal)
            else:
                until(self.file.with_name("go").exists)
        return rows


class Counting:
    """Rows get random keys, so a shuffle whose readers saw different executions would lose or double some."""

    def __init__(self, sc, checkpoint, before=iter, after=iter, each_batch=None):
        self.ssc, self.totals = StreamingContext(sc, checkpoint=checkpoint), {}
        batch = sc.range(ROWS, numSlices=2)
        rows = self.ssc.queueStream([batch], default=batch).mapPartitions(before)
        keyed = rows.map(lambda _: (random.SystemRandom().randrange(20), 1))
        counts = keyed.updateStateByKey(lambda new, old: sum(new) + (old or 0), numPartitions=2).mapPartitions(after)
        counts.foreachRDD(each_batch or (lambda rdd: None))
        counts.foreachRDD(lambda at, rdd: self.totals.update({at: rdd.values().sum()}))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.ssc.stop(stopSparkContext=False)

    def step(self):
        """Run a batch, and check every total so far."""
        self.ssc.step()
        assert list(self.totals.values()) == [ROWS * (batch + 1) for batch in range(len(self.totals))]
        return len(self.totals)


def statuses(sc):
    return {worker.address: worker.status for worker in sc.engine.executor.workers()}
