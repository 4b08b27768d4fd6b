"""The steps through which a table's rows leave the plan: to the driver, or as Python rows."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from dstream.core.frames import to_pandas
from dstream.core.messages import count, format_time
from dstream.core.task import Task
from dstream.execution.dask_collections import as_frame
from dstream.execution.dataset import Dataset
from dstream.execution.formats import ROWS, materialize
from dstream.graph.batch import Batch
from dstream.graph.graph import Graph
from dstream.graph.nodes import Node, Transform
from dstream.graph.sink import Callback
from dstream.graph.source import SourceNode
from dstream.operators.records import records
from dstream.ui.frames import format_frame


def calling(label: str, fn: Callable[[Any, int], object], frame: str, schema: pa.Schema, parent: Node) -> Node:
    """That of `foreachBatch`."""
    sources = [node for node in Graph([parent]).of_kind(SourceNode) if not node.source.passive]

    def call(batch: Batch, dataset: Dataset) -> int:
        if frame == "dask":
            rows, total = as_frame(batch.engine, dataset, schema)
        else:
            total = len(rows := pa.concat_tables(batch.engine.collect(dataset)).select(schema.names))
        if total or any(source.planned(batch) for source in sources):
            client = getattr(batch.engine.executor, "client", None) if frame == "dask" else None
            with client.as_current() if client else contextlib.nullcontext():
                fn(to_pandas(rows) if frame == "pandas" else rows, batch.plan.batch)
        return total

    return Callback(label, parent, call)


def printing(num: int, columns: list[str], parent: Node) -> Node:
    """That of `pprint`."""
    head = functools.partial(_head, num, columns)

    def call(batch: Batch, dataset: Dataset) -> int:
        heads = [part for parts in batch.engine.collect(dataset.map("pprint", head, ROWS)) for part in parts]
        if total := sum(rows for rows, _ in heads):
            frame = to_pandas(pa.concat_tables(table for _, table in heads).slice(0, num))
            title = f"Batch {batch.plan.batch} at {format_time(batch.time_ms * 1000)}: {count(total, 'row')}"
            print(title, format_frame(frame), "...\n" if total > num else "", sep="\n", flush=True)
        return total

    return Callback("pprint", parent, call)


def as_records(columns: list[str], period_ms: int, parent: Node) -> Node:
    """That of `toDStream`."""
    convert = functools.partial(records, tuple(columns))
    return Transform("toDStream", [parent], lambda batch, rows: rows.map("toDStream", convert, ROWS), period_ms)


def _head(num: int, columns: list[str], task: Task, index: int, data: Any) -> list[tuple[int, pa.Table]]:
    table = materialize(data).select(columns)
    return [(table.num_rows, table.take(pa.array(range(min(num, table.num_rows)), pa.int64())))]
