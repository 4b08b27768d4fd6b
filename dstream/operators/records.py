"""A table's rows as named tuples, which pickle as their column names and values, so state can hold them."""

import copyreg
import functools
from collections import namedtuple
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import pyarrow as pa

from dstream.core.task import Task
from dstream.execution.formats import materialize

_CHUNK_ROWS = 1 << 14


def records(columns: tuple[str, ...], task: Task, index: int, data: Any) -> Iterator[Any]:
    """One partition's rows."""
    make = functools.partial(tuple.__new__, _row_type(columns))
    for chunk in materialize(data).select(list(columns)).to_batches(_CHUNK_ROWS):
        yield from map(make, zip(*(column.to_pylist() for column in chunk.columns), strict=True))


def make_row(columns: tuple[str, ...], values: Sequence[Any]) -> Any:
    """Saved state calls this by name, so it cannot move."""
    return _row_type(columns)(*values)


def make_interval(*parts: int) -> Any:
    """Arrow's own class for intervals cannot be pickled. Saved state calls this by name too."""
    return pa.MonthDayNano(parts)


copyreg.pickle(pa.MonthDayNano, lambda interval: (make_interval, tuple(interval)))


@functools.cache
def _row_type(columns: tuple[str, ...]) -> Any:
    fields = namedtuple("Row", columns, rename=True)  # type: ignore[misc]
    marks = {name: property(itemgetter(at)) for at, name in enumerate(columns) if name in ("_batch", "_deleted")}
    pickling = {"__slots__": (), "__reduce__": lambda row: (make_row, (columns, tuple(row)))}
    return type("Row", (fields,), marks | pickling)
