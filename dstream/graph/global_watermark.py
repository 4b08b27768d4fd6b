"""Event time by the rules of Spark's Structured Streaming, which has one watermark for a whole query.

It follows the greatest time seen, in milliseconds and whatever the clock says. A batch closes what its own watermark
has passed, but finds rows late by the watermark of the batch before it.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import LATEST, PREFIX, TIME
from dstream.core.messages import format_time
from dstream.core.task import Task
from dstream.execution.dataset import Dataset
from dstream.execution.engine import Scope
from dstream.execution.formats import materialize
from dstream.graph.batch import Batch
from dstream.graph.contracts import Slice, Watermark
from dstream.graph.event_time import SEEN, EventTime, stamp, to_microseconds
from dstream.graph.nodes import Node, Transform
from dstream.graph.rejects import reject_rows
from dstream.graph.source import SourceNode

_FILLED = f"{PREFIX}filled"


@dataclass
class WatermarkGroup:
    """The watermarks of one query, of which the least counts, or else the `greatest`.

    With `runs_without_data`, a batch runs whenever that has moved.
    """

    greatest: bool = False
    runs_without_data: bool = True
    members: list["GlobalWatermark"] = field(default_factory=list)


class GlobalWatermark(EventTime):
    """Its saved value also has the `greatest` time seen. A row with no time passes, as if it were at the epoch."""

    def __init__(self, parent: Node, column: str, delay_us: int, by_partition: bool, group: WatermarkGroup) -> None:
        super().__init__(parent, column, delay_us, None, by_partition)
        self._group = group
        group.members.append(self)

    def mark(self, draft: Batch, slices: Mapping[SourceNode, Slice], time_ms: int, *, flushing: bool) -> int:
        if not (slices or self._group.runs_without_data):
            return self._previous(draft)
        marks = [EventTime.mark(each, draft, slices, time_ms, flushing=flushing) for each in self._group.members]
        return max((max if self._group.greatest else min)(marks) // 1000 * 1000, self._previous(draft))

    def _unheld_mark(self, draft: Batch, slices: Mapping[SourceNode, Slice], time_ms: int, flushing: bool) -> int:
        """Backpressure cuts what Spark would take as one batch. Until the last piece, the slowest partition decides."""
        saved = draft.values.get(self)
        if saved is None or flushing or any(taken.continues for taken in slices.values()):
            return super()._unheld_mark(draft, slices, time_ms, flushing)
        return int(saved["greatest"] - self.delay_us)

    def watermark(self, batch: Batch) -> Watermark:
        return Watermark(self._previous(batch), super().watermark(batch).end)

    def is_due(self, batch: Batch) -> bool:
        return self._group.runs_without_data and self.planned(batch) > self._previous(batch)

    def save(self, batch: Batch, scope: Scope) -> Json:
        times = [time for _, time in scope.notes(SEEN).get(batch.names[self], [])]
        return {**super().save(batch, scope), "greatest": max([self._saved(batch, "greatest"), *times])}

    def _previous(self, batch: Batch) -> int:
        return self._saved(batch, "watermark")

    def _saved(self, batch: Batch, name: str) -> int:
        return int(saved[name]) if (saved := batch.values.get(self)) else 0

    def _stamp(self, batch: Batch, dataset: Dataset) -> Dataset:
        return dataset.map(self.label, functools.partial(_stamp_all, batch.names[self], self.column))


def _stamp_all(name: str, column: str, task: Task, index: int, data: Any) -> pa.Table:
    rows = materialize(data)
    rows = rows.append_column(_FILLED, pc.fill_null(rows[column], pa.scalar(0, rows[column].type)))
    return stamp(name, _FILLED, LATEST // 2, task, index, rows).drop_columns([_FILLED])


class NoWatermark(Transform):
    """Rows without event time, which hold back no watermark where they meet rows that have one."""

    def __init__(self, label: str, parent: Node) -> None:
        super().__init__(label, [parent], lambda batch, rows: rows.map(label, _untimed), needs=lambda need, _: need)

    def watermark(self, batch: Batch) -> Watermark:
        return Watermark(LATEST, LATEST)


def _untimed(task: Task, index: int, data: Any) -> pa.Table:
    rows = materialize(data)
    return rows.drop_columns([TIME]) if TIME in rows.column_names else rows


@dataclass(frozen=True)
class TimeColumn:
    """Where rows have their event time: `shift_us` after the time at a `path` of a column and its fields.

    A row is late once the watermark has reached that time plus `late_after_us`. One with no time is rejected, unless
    the step `keeps_nulls`, and it is then never late.
    """

    path: tuple[str, ...]
    shift_us: int = 0
    late_after_us: int | None = None
    keeps_nulls: bool = False

    def step(self, label: str, parent: Node) -> Node:
        """The step that gives rows this event time, under the watermark that they have."""

        def compute(batch: Batch, rows: Dataset) -> Dataset:
            return rows.map(label, functools.partial(self._assign, label, batch.watermarks[parent].start))

        return Transform(label, [parent], compute)

    def _assign(self, label: str, watermark: int, task: Task, index: int, data: Any) -> pa.Table:
        rows, (name, *fields) = _untimed(task, index, data), self.path
        times = to_microseconds(pc.struct_field(rows[name], fields) if fields else rows[name])
        if times.null_count and not self.keeps_nulls:
            reject_rows(task, "no time", label, f"{name} holds no time", rows.filter(times.is_null()))
            rows, times = rows.filter(times.is_valid()), times.drop_null()
        times = pc.fill_null(times, LATEST // 2)
        rows = rows.append_column(TIME, pc.add(times, self.shift_us) if self.shift_us else times)
        if self.late_after_us is None:
            return rows
        late = pc.less_equal(times, watermark - self.late_after_us)
        reject_rows(task, "late", label, f"the watermark was {format_time(watermark)}", rows.filter(late))
        return rows.filter(pc.invert(late))
