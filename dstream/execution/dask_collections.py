"""A dataset as a Dask bag or DataFrame. It is computed first, and its partitions stay where they were made."""

import functools
from collections.abc import Callable
from typing import Any

import dask
import pyarrow as pa

from dstream.core import pickles
from dstream.core.frames import to_pandas
from dstream.execution.dataset import Dataset
from dstream.execution.engine import Engine
from dstream.execution.execution import Result
from dstream.execution.formats import ROWS, materialize


def as_bag(engine: Engine, rows: Dataset) -> Any:
    import dask.bag

    if not rows.num_partitions:
        return dask.bag.from_sequence([], npartitions=1)
    parts, _ = _delayed(engine, rows, functools.partial(_rows, pickles.build_catalog()), lambda part: 0)
    return dask.bag.from_delayed(parts)


def as_frame(engine: Engine, tables: Dataset, schema: pa.Schema) -> tuple[Any, int]:
    """The columns of `schema`, and the number of rows."""
    import dask.dataframe

    parts, count = _delayed(engine, tables, functools.partial(_frame, schema.names), lambda t: len(materialize(t)))
    return dask.dataframe.from_delayed(parts, to_pandas(schema.empty_table()), verify_meta=False), count


def _delayed(
    engine: Engine, dataset: Dataset, convert: Callable[[Result], Any], size: Callable[[Any], int]
) -> tuple[list[Any], int]:
    """A persisted partition is a future on a cluster, and the result itself on threads."""
    kept = dataset.map("", lambda task, index, data: data).persist()
    sizes = engine.collect(kept.map("", lambda task, index, data: [size(data)], ROWS))
    assert kept.held is not None
    handles = [kept.held[index] for index in range(kept.num_partitions)]
    is_remote = engine.executor.remote
    parts = [dask.delayed(convert)(h) if is_remote else dask.delayed(functools.partial(convert, h))() for h in handles]
    return parts, sum(count for [count] in sizes)


def _rows(catalog: pickles.Catalog, result: Result) -> list[Any]:
    with pickles.using(catalog):
        return list(ROWS.decode(result.value))


def _frame(columns: list[str], result: Result) -> Any:
    return to_pandas(result.value.select(columns))
