"""Contexts on a manual clock. Each new one is a restart on the same checkpoint."""

import pytest

from dstream import Checkpoint, DaskContext, StreamingContext
from dstream.testing import ManualClock, setClock

START_MS = 1_700_000_040_000


@pytest.fixture
def context(tmp_path):
    def make(master="local[2]", partitions=None, now_ms=START_MS, **settings):
        conf = {f"dstream.{key}": value for key, value in {"retries": 0, **settings}.items()}
        ssc = StreamingContext(DaskContext(master, conf=conf), 1, checkpoint=tmp_path / "ckpt", partitions=partitions)
        setClock(ssc, ManualClock(now_ms))
        return ssc

    return make


@pytest.fixture
def ssc(context):
    with context() as ssc:
        yield ssc


@pytest.fixture
def saved(tmp_path):
    return lambda: Checkpoint(tmp_path / "ckpt")


def finished(stream):
    """The rows of a stream that is run to its end, as tuples."""
    view = stream.toMemory()
    stream._ssc.processAllAvailable(finish=True)
    return tuples(view)


def tuples(view):
    return [tuple(row.values()) for row in view.toArrow().to_pylist()]
