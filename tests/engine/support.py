"""Small jobs on a manual clock."""

import contextlib
import time

import fsspec
import pandas as pd
import pyarrow as pa

from dstream import DaskContext, StreamingContext
from dstream.testing import ManualClock, setClock
from tests.simulation.disk import Disk

fsspec.register_implementation("sim", Disk, clobber=True)

START_MS = 1_700_000_000_000


@contextlib.contextmanager
def context(checkpoint, master="local[2]", *, now_ms=START_MS, options=None, partitions=None, **settings):
    """One run of a job. `settings` are `dstream.*` keys."""
    sc = DaskContext(master, conf={f"dstream.{key}": value for key, value in settings.items()})
    try:
        with StreamingContext(sc, checkpoint=checkpoint, storageOptions=options, partitions=partitions) as ssc:
            setClock(ssc, ManualClock(now_ms))
            yield ssc
    finally:
        sc.stop()


def sales(batches):
    """Batch n sells one of each of the items 0 to n % 3, at the price n."""
    return [pa.table({"item": list(range(n % 3 + 1)), "price": [n] * (n % 3 + 1)}) for n in range(batches)]


def totals(ssc, batches):
    """Takings by item."""
    return ssc.tableStream(sales(batches)).groupBy("item").agg("sum(price) AS takings").named("takings")


def expected_totals(batches):
    return pa.concat_tables(sales(batches)).to_pandas().groupby("item")["price"].sum().to_dict()


def as_totals(frame: pd.DataFrame):
    return dict(zip(frame["item"], frame["takings"], strict=True))


class Store:
    """An object store in memory, at `sim://`. `fault(kind, path)` runs before each request, and may raise."""

    def __init__(self, fault=lambda kind, path: None):
        self.files, self.fault = {}, fault
        self.options = {"files": self.files, "request": self._request}

    def _request(self, kind, path, act):
        self.fault(kind, path)
        return act()


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
