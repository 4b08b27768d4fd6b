"""The transform that gives rows an event time, and keeps the watermark that follows from it.

The watermark is fixed in each plan from what earlier commits saw, so a batch that is run again uses the same one.
"""

import functools
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json, Plan
from dstream.core.columns import EARLIEST, LATEST, TIME
from dstream.core.durations import format_us
from dstream.core.messages import format_time
from dstream.core.task import Task
from dstream.dataset.dataset import Dataset
from dstream.dataset.engine import Scope
from dstream.dataset.formats import settle
from dstream.graph.batch import Batch
from dstream.graph.contracts import Watermark
from dstream.graph.nodes import Node, Transform
from dstream.graph.rejects import reject_rows

_SEEN = "seen"
_DAY_US = 86_400_000_000
_YEAR_ONE_US = -62_135_596_800_000_000


class EventTime(Transform):
    """Its saved value has the `watermark`, the greatest time `seen`, and when it last had rows (`active_ms`).

    `zoned` says that the column is a `timestamptz`, as the bounds of windows over it then are.
    """

    role = "watermark"
    disposable = True  # Each stateful step saves the watermark that it has reached.

    def __init__(self, parent: Node, column: str, delay_us: int, idle_ms: int | None, zoned: bool) -> None:
        super().__init__(f"withWatermark({column}, {format_us(delay_us)})", [parent], self._stamp, trait=column)
        self.base, self.column, self.delay_us, self.idle_ms = f"watermark-{column}", column, delay_us, idle_ms
        self.zoned = zoned

    def plan(self, saved: Json, time_ms: int, *, has_input: bool, continues: bool) -> int:
        """The watermark for a batch, given whether its sources have input, and whether that `continues` a backlog."""
        if saved is None or continues:
            return saved["watermark"] if saved else EARLIEST
        watermark = (
            saved["watermark"] if saved["seen"] is None else max(saved["watermark"], saved["seen"] - self.delay_us)
        )
        quiet_until_ms = saved["time_ms"] if has_input else time_ms  # New input may hold rows for this step.
        if self.idle_ms is not None and quiet_until_ms - saved["active_ms"] >= self.idle_ms:
            return max(watermark, quiet_until_ms * 1000 - self.delay_us)
        return watermark

    @staticmethod
    def least(plan: Plan) -> int | None:
        """The least of a plan's watermarks, once each has begun to move."""
        least = min(plan.watermarks.values(), default=EARLIEST)
        return None if least == EARLIEST else least

    def watermark(self, batch: Batch) -> Watermark:
        saved = batch.values.get(self)
        planned = batch.plan.watermarks.get(batch.names[self], saved["watermark"] if saved else EARLIEST)
        return Watermark(planned, LATEST if batch.plan.finish else planned)

    def save(self, batch: Batch, scope: Scope) -> Json:
        saved = batch.values.get(self) or {"seen": None, "active_ms": batch.time_ms}
        seen = scope.notes(_SEEN).get(batch.names[self], [])
        return {
            "watermark": self.watermark(batch).start,
            "seen": max([*seen, *([] if saved["seen"] is None else [saved["seen"]])], default=None),
            "active_ms": batch.time_ms if seen else saved["active_ms"],
            "time_ms": batch.time_ms,
        }

    def _stamp(self, batch: Batch, dataset: Dataset) -> Dataset:
        return dataset.map(self.label, functools.partial(_stamp, batch.names[self], self.column))


def to_microseconds(times: pa.ChunkedArray) -> pa.ChunkedArray:
    """Timestamps or dates as int64 microseconds, rounded down. Infinite or absurd ones are clamped."""
    per_unit = (
        _DAY_US if pa.types.is_date32(times.type) else {"s": 10**6, "ms": 1000, "us": 1, "ns": 0}[times.type.unit]
    )
    counts = times.cast(pa.int32()).cast(pa.int64()) if per_unit == _DAY_US else times.cast(pa.int64())
    if not per_unit:
        whole = pc.divide(counts, 1000)
        return pc.subtract(whole, pc.greater(pc.multiply(whole, 1000), counts).cast(pa.int64()))
    low = pc.max_element_wise(counts, EARLIEST // per_unit, skip_nulls=False)
    return pc.multiply(pc.min_element_wise(low, LATEST // per_unit, skip_nulls=False), per_unit)


def _stamp(name: str, column: str, task: Task, index: int, data: Any) -> pa.Table:
    table = settle(data)
    if TIME in table.column_names:
        table = table.drop_columns([TIME])
    table = table.append_column(TIME, to_microseconds(table[column]))
    limit = task.batch.time_ms * 1000 + _DAY_US
    least, greatest = pc.min_max(table[TIME]).as_py().values()
    if table[TIME].null_count or (table.num_rows and (least < _YEAR_ONE_US or greatest > limit)):
        timeless = pc.fill_null(pc.less(table[TIME], _YEAR_ONE_US), True)
        future = pc.fill_null(pc.greater(table[TIME], limit), False)
        reject_rows(task, "no time", name, f"{column} holds no time", table.filter(timeless))
        ahead = f"{column} is over a day past the batch's time, {format_time(limit - _DAY_US)}"
        reject_rows(task, "future", name, ahead, table.filter(future))
        table = table.filter(pc.invert(pc.or_(timeless, future)))
        greatest = pc.max(table[TIME]).as_py()
    if table.num_rows:
        task.note(_SEEN, name, greatest)
    return table
