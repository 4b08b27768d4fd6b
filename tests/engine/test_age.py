"""A job's commits and restarts cost the same at batch 10,000 as at batch 100, counted in bytes and requests."""

import collections
import io
from typing import NamedTuple

import pyarrow.parquet as pq
import pytest

from dstream.state.cache import CACHE
from dstream.testing import openJob
from tests.engine.support import context

CHECKPOINT = "sim://store/ckpt"
EVERY = 25
"""Every batch commits, and one in so many reads as many new files. Reading in each would only make the test slower."""

RUN_BYTES = 100
"""About what a commit says of one run of state."""

MOST_RUNS = 9
"""Each run of the ledger has over twice the rows of the next, so 400 writes leave no more."""


class Cost(NamedTuple):
    """`start_received` counts bytes read and names listed. `later_requests` takes in the batches after the start."""

    commit_bytes: int
    files: int
    start_requests: collections.Counter
    start_received: int
    later_requests: int


class Aging:
    """A count of the lines of files, whose names it must remember for ever. Input and output are taken away."""

    def __init__(self):
        self.files, self.batch, self.counted, self.sizes = {}, 0, 0, []
        self.requests, self.received = collections.Counter(), 0
        self.options = {"files": self.files, "request": self._request}

    def run(self, until):
        """Returns the requests of its start, and the bytes and names that they brought."""
        CACHE.clear()
        self.requests.clear()
        self.received = 0
        with context(CHECKPOINT, "local[1]", options=self.options, retain=3) as ssc:
            lines = ssc.fileStream("sim://store/in", "text", storageOptions=self.options)
            counts = lines.groupBy("value").agg("count(*) AS n").changes()
            counts.toFiles("sim://store/out", storageOptions=self.options)
            ssc.queueStream([]).foreachRDD(lambda rdd: None)
            openJob(ssc)
            start = self.requests.copy(), self.received
            while self.batch < until:
                self._step(ssc)
        return start

    def _step(self, ssc):
        last = self.batch + 1
        names = [] if last % EVERY else [f"store/in/{n}.txt" for n in (0, *range(last - EVERY, last))]
        self.files.update(dict.fromkeys(names, b"line\n"))  # The first file comes back each time.
        assert ssc.step().batch == self.batch
        self.sizes.append(len(self.files[f"store/ckpt/commits/{self.batch:010}"]))
        self.batch += 1
        for name in set(names):
            del self.files[name]
        for name in [name for name in self.files if name.startswith("store/out/part-")] if names else ():
            [self.counted] = pq.read_table(io.BytesIO(self.files.pop(name)))["n"].to_pylist()

    def _request(self, kind, path, act):
        self.requests[kind] += 1
        answer = act()
        self.received += len(answer) if isinstance(answer, bytes | list) else 0
        return answer

    def measure(self, age):
        """Grow to that age and restart."""
        self.run(age)
        size, files = self.sizes[-1], len(self.files)
        requests, received = self.run(age + EVERY)
        assert self.counted == age + EVERY
        return Cost(size, files, requests, received, self.requests.total())


@pytest.mark.slow
def test_a_commit_and_a_restart_cost_the_same_at_batch_100_and_at_batch_10_000():
    """What may differ is numbers' digits, the ledger's runs, and how long ago the last cleaning was."""
    job = Aging()
    young, old = job.measure(100), job.measure(10_000)
    assert old.commit_bytes < 1.1 * young.commit_bytes
    assert max(job.sizes) < young.commit_bytes + MOST_RUNS * RUN_BYTES
    assert old.start_requests == young.start_requests
    assert old.start_received < 1.1 * young.start_received
    assert old.files <= young.files + MOST_RUNS
    assert old.later_requests <= young.later_requests + MOST_RUNS
