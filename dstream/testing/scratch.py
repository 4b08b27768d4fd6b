"""Streams in a scratch context, for trying one transformation in a line or two."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from dstream.api.public import DaskContext, DStream, StreamingContext, TableStream

_scratch: list[StreamingContext] = []


def stream(**columns: Any) -> TableStream:
    """A `TableStream` of one batch. Streams that are made before one call of `rows` or `batches` share a context.

    Args:
        **columns: The values of each column.

    >>> from dstream.testing import rows, stream
    >>> rows(stream(n=[1, 2]).union(stream(n=[3])).where("n > 1"))
    [{'n': 2}, {'n': 3}]
    """
    return _context().tableStream([pd.DataFrame(columns)])


def queue(*batches: Iterable[Any]) -> DStream[Any]:
    """A `DStream` of the given batches, one second apart, in the context that `stream` uses.

    Args:
        *batches: The rows of each batch.

    >>> from dstream.testing import batches, queue
    >>> batches(queue([1, 2], [3]).map(lambda n: n * 10))
    [[10, 20], [30]]
    """
    return _context().queueStream(batches)


def rows(stream: TableStream) -> list[dict[str, Any]]:
    """Run a stream's job to the end of its input, close every window, and return the stream's rows.

    Args:
        stream: A stream of any context. The job is finished afterwards, so it takes no further input.
    """
    view = stream.toMemory()
    with _used_up(stream._ssc) as ssc:
        ssc.processAllAvailable(finish=True)
        return view.toArrow().to_pylist()


def batches(dstream: DStream[Any]) -> list[list[Any]]:
    """Run a stream's job until its input is used up, and return the sorted rows of each batch.

    Args:
        dstream: A stream of any context.
    """
    found: list[list[Any]] = []
    dstream.foreachRDD(lambda rdd: found.append(sorted(rdd.collect())))
    with _used_up(dstream.context()) as ssc:
        ssc.processAllAvailable()
    return found


def _context() -> StreamingContext:
    if not _scratch:
        _scratch.append(StreamingContext(DaskContext("local[2]")))
        _scratch[0]._job.storage = None  # `rows` would seal a checkpoint that the settings name.
    return _scratch[0]


@contextlib.contextmanager
def _used_up(ssc: StreamingContext) -> Iterator[StreamingContext]:
    try:
        yield ssc
    finally:
        if ssc in _scratch:
            _scratch.pop().stop()
