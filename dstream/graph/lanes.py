"""Sources whose input comes in lanes, such as Kafka's partitions, each of which has its own order and pace.

A hidden column says which lane each row came by, as far as the first `withWatermark`. Its numbers mean something
only within one batch; what is saved is a lane's name.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import PREFIX
from dstream.core.ordering import inputs_first
from dstream.core.task import Task
from dstream.dataset.dataset import Dataset
from dstream.dataset.formats import settle
from dstream.graph.batch import Batch
from dstream.graph.contracts import Source
from dstream.graph.nodes import Node, Transform
from dstream.graph.source import SourceNode

LANE = pa.field(f"{PREFIX}lane", pa.int64())
"""Null for a row that came by no lane."""


class Lane(NamedTuple):
    """One lane in one batch. It is `behind` if the batch leaves some of its input unread."""

    name: str
    has_input: bool
    behind: bool


class LanedSource(Source):
    """Its tables have the column `LANE`, with each row's place in `lanes(range)`."""

    @abstractmethod
    def lanes(self, range: Json) -> list[Lane]:
        """Every lane, with or without input in the range."""


class LanedNode(SourceNode):
    """Until a watermark is known to follow its lanes, rows carry none, and so cost no later step anything."""

    source: LanedSource
    followed = False

    def first_number(self, batch: Batch) -> int:
        """The number of its first lane, which sets its lanes apart from those of other sources."""
        return list(batch.names).index(self) << 32

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        dataset, first = super().compute(batch), self.first_number(batch) if self.followed else None
        return dataset and dataset.map("", functools.partial(_renumber, first))


class NoLane(Transform):
    """Gives the column to rows that have no lane, so that they can be in a union with rows that have one."""

    def __init__(self, parent: Node) -> None:
        super().__init__("cast", [parent], lambda batch, rows: rows.map("", _without_lane), needs=lambda d, side: d)


def lanes_at(node: Node, laned: bool) -> tuple[list[LanedNode], list[SourceNode]]:
    """The sources whose rows reach `node` with their lanes, and those whose rows reach it without."""
    carriers = inputs_first([node], lambda step: () if isinstance(step, NoLane) else step.parents) if laned else []
    others = [step for step in carriers if isinstance(step, NoLane)] if laned else [node]
    sources = (step for step in inputs_first(others, lambda step: step.parents) if isinstance(step, SourceNode))
    return [step for step in carriers if isinstance(step, LanedNode)], list(sources)


def lane_by_lane(step: Callable[[Task, int, Any], pa.Table], task: Task, index: int, data: Any) -> pa.Table:
    """Apply a step that keeps no hidden column to each lane's rows in turn, and give its results that lane."""
    rows = settle(data)
    lanes = pc.fill_null(rows[LANE.name], -1).to_numpy()
    if (np.diff(lanes) < 0).any():
        rows, lanes = rows.take(order := np.argsort(lanes, kind="stable")), lanes[order]
    starts, results = [0, *(np.flatnonzero(np.diff(lanes)) + 1)], []
    for start, end in zip(starts, [*starts[1:], len(lanes)], strict=True):
        result = step(task, index, rows.slice(start, end - start))
        lane = rows[LANE.name][start] if len(lanes) else pa.scalar(None, LANE.type)
        results.append(result.append_column(LANE, pa.repeat(lane, result.num_rows)))
    return pa.concat_tables(results)


def _renumber(first: int | None, task: Task, index: int, rows: pa.Table) -> pa.Table:
    numbers = pa.nulls(rows.num_rows, LANE.type) if first is None else pc.add(rows[LANE.name], first)
    return rows.set_column(rows.schema.get_field_index(LANE.name), LANE, numbers)


def _without_lane(task: Task, index: int, data: Any) -> pa.Table:
    rows = settle(data)
    return rows.append_column(LANE, pa.nulls(rows.num_rows, LANE.type))
