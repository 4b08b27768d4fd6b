"""Watermarks per source partition, such as Kafka's partitions or Flink's splits, each of which has its own order.

A hidden column says which partition each row came from, as far as the first `withWatermark`. Its numbers mean
something only within one batch; what is saved is a partition's name.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.core.columns import PREFIX
from dstream.core.ordering import inputs_first
from dstream.core.task import Task
from dstream.execution.dataset import Dataset
from dstream.execution.formats import materialize
from dstream.graph.batch import Batch
from dstream.graph.nodes import Node, Transform
from dstream.graph.source import SourceNode

SOURCE_PARTITION = pa.field(f"{PREFIX}lane", pa.int64())
"""Each row's place in its source's `source_partitions(range)`; null if that source has no partitions."""


class PartitionedSourceNode(SourceNode):
    """Until a watermark is known to follow its partitions, the column is null, and costs no later step anything."""

    followed = False

    def first_number(self, batch: Batch) -> int:
        """The number of its first partition, which sets its partitions apart from those of other sources."""
        return list(batch.names).index(self) << 32

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        dataset, first = super().compute(batch), self.first_number(batch) if self.followed else None
        return dataset and dataset.map("", functools.partial(_renumber, first))


class NoSourcePartition(Transform):
    """Gives the column to rows that have no partition, so that they can be in a union with rows that have one."""

    def __init__(self, parent: Node) -> None:
        super().__init__("cast", [parent], lambda batch, rows: rows.map("", _add_nulls), needs=lambda d, side: d)


def sources_at(node: Node, by_partition: bool) -> tuple[list[PartitionedSourceNode], list[SourceNode]]:
    """The sources whose rows reach `node` with their partitions, and those whose rows reach it without."""
    ends = [node] if by_partition else []
    carriers = inputs_first(ends, lambda step: () if isinstance(step, NoSourcePartition) else step.parents)
    others = [step for step in carriers if isinstance(step, NoSourcePartition)] if by_partition else [node]
    sources = (step for step in inputs_first(others, lambda step: step.parents) if isinstance(step, SourceNode))
    return [step for step in carriers if isinstance(step, PartitionedSourceNode)], list(sources)


def per_source_partition(step: Callable[[Task, int, Any], pa.Table], task: Task, index: int, data: Any) -> pa.Table:
    """Apply a step that keeps no hidden column to each source partition's rows in turn, and mark its results."""
    rows = materialize(data)
    numbers = pc.fill_null(rows[SOURCE_PARTITION.name], -1).to_numpy()
    if (np.diff(numbers) < 0).any():
        rows, numbers = rows.take(order := np.argsort(numbers, kind="stable")), numbers[order]
    starts, results = [0, *(np.flatnonzero(np.diff(numbers)) + 1)], []
    for start, end in zip(starts, [*starts[1:], len(numbers)], strict=True):
        result = step(task, index, rows.slice(start, end - start))
        number = rows[SOURCE_PARTITION.name][start] if len(numbers) else pa.scalar(None, SOURCE_PARTITION.type)
        results.append(result.append_column(SOURCE_PARTITION, pa.repeat(number, result.num_rows)))
    return pa.concat_tables(results)


def _renumber(first: int | None, task: Task, index: int, rows: pa.Table) -> pa.Table:
    own = rows[SOURCE_PARTITION.name]
    numbers = pa.nulls(len(own), own.type) if first is None else pc.add(own, first)
    return rows.set_column(rows.schema.get_field_index(SOURCE_PARTITION.name), SOURCE_PARTITION, numbers)


def _add_nulls(task: Task, index: int, data: Any) -> pa.Table:
    rows = materialize(data)
    return rows.append_column(SOURCE_PARTITION, pa.nulls(rows.num_rows, SOURCE_PARTITION.type))
