"""How rows keep their lane through the steps that would otherwise drop it, or refuse it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa

from dstream.core.task import Task
from dstream.graph.lanes import LANE, NoLane, lane_by_lane
from dstream.streams.table.base import Shape, TableBase

S = TypeVar("S", bound=TableBase)
Step = Callable[[Task, int, Any], pa.Table]


def has_lanes(stream: TableBase) -> bool:
    """Whether the stream's rows say which lane they came by."""
    return LANE.name in stream._shape.schema.names


def alike_in_lanes(*streams: S) -> list[S]:
    """The sides of a union, of which all have lanes or none does."""
    laned = any(map(has_lanes, streams))
    return [
        stream._derive(NoLane(stream._node), _laned(stream._shape)) if laned and not has_lanes(stream) else stream
        for stream in streams
    ]


def keeping_lanes(stream: TableBase, step: Step, shape: Shape) -> tuple[Step, Shape]:
    """A step that makes new rows from any share of the stream's, and the shape of its output."""
    return (functools.partial(lane_by_lane, step), _laned(shape)) if has_lanes(stream) else (step, shape)


def _laned(shape: Shape) -> Shape:
    return dataclasses.replace(shape, schema=shape.schema.append(LANE))
