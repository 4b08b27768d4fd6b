"""How rows keep their lane through the steps that would otherwise drop it, or refuse it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa

from dstream.api.tables.base import Shape, TableBase
from dstream.core.task import Task
from dstream.graph.source_partitions import SOURCE_PARTITION, NoSourcePartition, per_source_partition

S = TypeVar("S", bound=TableBase)
Step = Callable[[Task, int, Any], pa.Table]


def has_source_partitions(stream: TableBase) -> bool:
    """Whether the stream's rows say which lane they came by."""
    return SOURCE_PARTITION.name in stream._shape.schema.names


def alike_in_source_partitions(*streams: S) -> list[S]:
    """The sides of a union, of which all have lanes or none does."""
    by_partition = any(map(has_source_partitions, streams))
    return [
        stream._derive(NoSourcePartition(stream._node), _by_partition(stream._shape))
        if by_partition and not has_source_partitions(stream)
        else stream
        for stream in streams
    ]


def keeping_source_partitions(stream: TableBase, step: Step, shape: Shape) -> tuple[Step, Shape]:
    """A step that makes new rows from any share of the stream's, and the shape of its output."""
    return (
        (functools.partial(per_source_partition, step), _by_partition(shape))
        if has_source_partitions(stream)
        else (step, shape)
    )


def _by_partition(shape: Shape) -> Shape:
    return dataclasses.replace(shape, schema=shape.schema.append(SOURCE_PARTITION))
