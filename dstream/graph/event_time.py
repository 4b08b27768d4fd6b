"""The transform that gives rows an event time, and keeps the watermark that follows from it.

The watermark is fixed in each plan from what earlier commits saw, so a batch that is run again uses the same one.
It never passes the batch's time minus the delay. Rows ahead of the clock move it only if no others come to lead it.

Later steps are given it less the allowed lateness. So each of them accepts rows that are that much later, and keeps its
state that much longer, without knowing of it. Only windows ask for the watermark itself, to fire on time.

A bounded source holds the watermark still until it has ended. From then on, it lets it go as far as the batch's time.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json, Plan
from dstream.core.columns import EARLIEST, LATEST, TIME
from dstream.core.durations import format_us
from dstream.core.messages import count, format_time, log
from dstream.core.ordering import inputs_first
from dstream.core.task import Task
from dstream.execution.dataset import Dataset
from dstream.execution.engine import Scope
from dstream.execution.formats import materialize
from dstream.execution.functions import given
from dstream.graph.batch import Batch
from dstream.graph.contracts import Slice, Watermark
from dstream.graph.nodes import Node, Transform
from dstream.graph.rejects import reject_rows
from dstream.graph.source import SourceNode
from dstream.graph.source_partitions import SOURCE_PARTITION, PartitionedSourceNode, sources_at

SEEN, _AHEAD = "seen", "ahead"
_SKEW_US = 1_800_000_000
"""Rows that are further ahead of the clock than this suggest a wrong clock or time zone."""

_DAY_US = 86_400_000_000
_US_PER_UNIT = {"s": 10**6, "ms": 1000, "us": 1, "ns": 0}
_YEAR_ONE_US = -62_135_596_800_000_000


class _InputTime(NamedTuple):
    """The greatest time that counts for an input, and when it last had a backlog or a row from the past.

    `ahead` is the greatest time that has come ahead of the clock since. From `due` on, it counts up to the clock.
    """

    seen: int | None
    active_ms: int
    ahead: int = EARLIEST
    due: int = LATEST

    @classmethod
    def of(cls, saved: Json) -> "_InputTime":
        pending = (saved["ahead"], saved["due"]) if "due" in saved else ()
        return cls(saved["seen"], saved["active_ms"], *pending)

    def after(self, times: Sequence[int], time_ms: int, *, backlog: bool, active: bool = False) -> "_InputTime":
        """The same after a batch with these `times`. A `backlog` may hold rows that say how far the input has got."""
        now = time_ms * 1000
        known = [time for time in (self.seen, *times) if time is not None and time <= now + _DAY_US]
        seen, early = max((time for time in known if time <= now), default=None), [time for time in known if time > now]
        has_past = any(time <= now for time in times)
        active_ms = time_ms if has_past or active else self.active_ms
        ahead, due = (EARLIEST, LATEST) if has_past else (self.ahead, self.due)
        if early and not (has_past and max(early) > now + _SKEW_US):
            # A feed that lags gets there after the clock. The cap keeps one very old row from stalling a live feed.
            lag = 0 if seen is None else min(max(active_ms * 1000 - seen, 0), min(early) - now)
            ahead, due = max(ahead, *early), min(due, min(early) + lag)
        if due <= now and not backlog:
            seen = min(ahead, now)
        return _InputTime(seen, active_ms) if seen == ahead else _InputTime(seen, active_ms, ahead, due)


def _input_times(saved: Json, source: str, time_ms: int) -> dict[str, _InputTime]:
    """A source that has had no range since this step began counts as one partition without rows."""
    return {name: _InputTime(*own) for name, own in saved.get("lanes", {}).get(source, {"": (None, time_ms)}).items()}


class Reach(NamedTuple):
    """How far a source, or a partition of one, lets a watermark go, and when it last had rows."""

    clock: "EventTime"
    source: str
    time_us: int
    active_ms: int
    is_unread: bool = False


class EventTime(Transform):
    """Its saved value has the `watermark`, the greatest time `seen`, and when it last had rows (`active_ms`).

    A time that the clock has yet to reach is kept as `ahead`, with when it is `due` to count.
    With `by_partition`, the key `lanes` has those for each source and partition, and the slowest decides.
    """

    role = "watermark"
    disposable = True  # Each stateful step saves the watermark that it has reached.

    def __init__(
        self,
        parent: Node,
        column: str,
        delay_us: int,
        idle_ms: int | None,
        by_partition: bool = False,
        lateness_us: int = 0,
    ) -> None:
        lateness = {"allowedLateness": lateness_us} if lateness_us else {}
        fingerprint = given(column, delay=delay_us, idleAfter=idle_ms, **lateness)
        label = f"withWatermark({column}, {format_us(delay_us)})"
        super().__init__(label, [parent], self._stamp, fingerprint=fingerprint)
        self.default_name, self.column, self.delay_us, self.idle_ms = f"watermark-{column}", column, delay_us, idle_ms
        self._logged_idle = self._logged_ahead = False
        self._rows = self._rows_ahead = 0
        self._marks: dict[int, int] = {}
        self._by_partition, self._others = sources_at(parent, by_partition)
        for node in self._by_partition:
            node.followed = True
        self.lateness_us, self.reported = lateness_us, set[str]()
        self._bounded = [node for node in self._others if node.bounded]
        self._live = [node for node in self._others if not (node.bounded or node.source.passive)]
        self._before = inputs_first([parent], lambda node: node.parents) if self._bounded else []

    def mark(self, draft: Batch, slices: Mapping[SourceNode, Slice], time_ms: int, *, flushing: bool) -> int:
        """The watermark for a batch that takes these `slices`. It lags while a source holds input back."""
        mark, saved = self._unheld_mark(draft, slices, time_ms, flushing), draft.values.get(self)
        waits = [since for node in self._others if (since := node.source.waiting_since()) is not None]
        if not waits:
            self._marks.clear()
            return mark
        since, reached = min(waits), saved["watermark"] if saved else EARLIEST
        self._marks = {batch: own for batch, own in ({draft.plan.batch: mark} | self._marks).items() if batch >= since}
        return max(reached, min(mark, self._marks.get(since, reached)))

    def _unheld_mark(self, draft: Batch, slices: Mapping[SourceNode, Slice], time_ms: int, flushing: bool) -> int:
        saved, others = draft.values.get(self), [slices[node] for node in self._others if node in slices]
        # Sources are not asked for their backlog in a flush, so it may be in the middle of one.
        is_held = flushing or any(taken.continues for taken in others) or any(node in slices for node in self._bounded)
        if saved is None or is_held or self._unread(draft.values):
            return saved["watermark"] if saved else EARLIEST
        inputs = [(_InputTime.of(saved), bool(others))] if self._follows_others(draft.values) else []
        for node in self._by_partition:
            by_name = _input_times(saved, draft.names[node], saved["time_ms"])
            if node in slices:
                parts = node.source.source_partitions(slices[node].range)
                inputs += [(by_name.get(part.name, _InputTime(None, time_ms)), part.has_input) for part in parts]
            else:
                inputs += [(own, False) for own in by_name.values()]
        last_ms = saved["time_ms"]
        reaches = (self._reach(own, has_input, last_ms, max(time_ms, last_ms)) for own, has_input in inputs)
        return max(saved["watermark"], min(reaches, default=time_ms * 1000))

    def _unread(self, values: Mapping[Node, Json]) -> list[SourceNode]:
        return [node for node in self._bounded if not node.source.is_drained(values.get(node))]

    def _follows_others(self, values: Mapping[Node, Json]) -> bool:
        """Whether rows with no source partition may come, given that the bounded sources have been read."""
        if not self._bounded or self._live:
            return bool(self._others or not self._by_partition)
        return any(node.period_ms or node.has_timers(values.get(node)) for node in self._before)

    def reaches(self, names: Mapping[Node, str], values: Mapping[Node, Json], time_ms: int) -> list[Reach]:
        """For each input that has neither ended nor gone idle."""
        if (saved := values.get(self)) is None:
            return []
        if unread := self._unread(values):
            source = f'source "{names[unread[0]]}" (it is bounded, and has not been read to its end)'
            return [Reach(self, source, saved["watermark"], saved["active_ms"], is_unread=True)]
        shared = " and ".join(f'source "{names[node]}"' for node in self._live or self._bounded) or "its input"
        inputs = {shared: _InputTime.of(saved)} if self._follows_others(values) else {}
        for node in self._by_partition:
            for part, own in _input_times(saved, names[node], time_ms).items():
                inputs[(part and f"partition {part} of ") + f'source "{names[node]}"'] = own
        return [
            Reach(self, source, self._reach(own, False, time_ms, time_ms), own.active_ms)
            for source, own in inputs.items()
            if self.idle_ms is None or time_ms - own.active_ms < self.idle_ms
        ]

    @staticmethod
    def least(plan: Plan) -> int | None:
        """The least of a plan's watermarks, once each has begun to move."""
        least = min(plan.watermarks.values(), default=EARLIEST)
        return None if least == EARLIEST else least

    def planned(self, batch: Batch) -> int:
        """The batch's watermark, before allowed lateness is taken off."""
        saved = batch.values.get(self)
        return batch.plan.watermarks.get(batch.names[self], saved["watermark"] if saved else EARLIEST)

    def watermark(self, batch: Batch) -> Watermark:
        mark = max(self.planned(batch) - self.lateness_us, EARLIEST)
        return Watermark(mark, LATEST if batch.plan.finish else mark)

    def save(self, batch: Batch, scope: Scope) -> Json:
        saved = batch.values.get(self) or {"seen": None, "active_ms": batch.time_ms}
        seen: dict[int | None, list[int]] = {}
        for part, time in scope.notes(SEEN).get(batch.names[self], []):
            seen.setdefault(part, []).append(time)
        self._log_ahead(scope.notes(_AHEAD).get(batch.names[self], []))
        backlog = any(entry["backlog"] for node in self._others if (entry := node.planned(batch)))
        own = _InputTime.of(saved).after(seen.get(None, []), batch.time_ms, backlog=backlog)
        parts = {batch.names[node]: self._save_partitions(node, batch, saved, seen) for node in self._by_partition}
        value = {"watermark": self.planned(batch), **own._asdict(), "time_ms": batch.time_ms}
        return {**value, "lanes": parts} if parts else value

    def _save_partitions(
        self, node: PartitionedSourceNode, batch: Batch, saved: Json, seen: Mapping[int | None, list[int]]
    ) -> Json:
        by_name = _input_times(saved, batch.names[node], batch.time_ms)
        if entry := node.planned(batch):
            parts = node.source.source_partitions(entry["range"])
            by_name = {
                part.name: by_name.get(part.name, _InputTime(None, batch.time_ms)).after(
                    seen.get(n, []), batch.time_ms, backlog=part.behind, active=part.behind
                )
                for n, part in enumerate(parts, node.first_number(batch))
            }
            if seen and self.idle_ms is None and not self._logged_idle:
                self._log_idle([part.name for part in parts if by_name[part.name].seen is None and not part.behind])
        return {name: list(own) for name, own in by_name.items()}

    def _log_idle(self, empty: list[str]) -> None:
        if empty:
            self._logged_idle = True
            log.info(
                "%s waits for a first row from %s%s. If a partition can stay quiet, pass idleAfter=...",
                *(self.label, empty[0], f" and {len(empty) - 1:,} more" if empty[1:] else ""),
            )

    def _log_ahead(self, counts: Sequence[tuple[int, int]]) -> None:
        self._rows += sum(rows for rows, _ in counts)
        self._rows_ahead += sum(ahead for _, ahead in counts)
        if 2 * self._rows_ahead > self._rows and not self._logged_ahead:
            self._logged_ahead = True
            log.warning(
                "%s: %s of %s so far are over %s ahead of the clock, so their windows wait for it. Times without a "
                'zone are read as UTC. If these are local times, tell the source, as in timezone="Asia/Tokyo"',
                *(self.label, f"{self._rows_ahead:,}", count(self._rows, "row"), format_us(_SKEW_US)),
            )

    def _reach(self, own: _InputTime, has_input: bool, last_ms: int, time_ms: int) -> int:
        """How far one input lets the watermark go."""
        # New input may hold rows for this step, so it is known to have been quiet only until the last batch.
        quiet_until_ms = last_ms if has_input else time_ms
        greatest = own.seen if has_input or time_ms * 1000 < own.due else own.ahead
        if self.idle_ms is not None and quiet_until_ms - own.active_ms >= self.idle_ms:
            return quiet_until_ms * 1000 - self.delay_us
        return EARLIEST if greatest is None else min(greatest, quiet_until_ms * 1000) - self.delay_us

    def _stamp(self, batch: Batch, dataset: Dataset) -> Dataset:
        clock_us = max(batch.time_ms, batch.plan.clock_ms) * 1000  # The batch's time may lag, as after a suspend.
        return dataset.map(self.label, functools.partial(stamp, batch.names[self], self.column, clock_us))


def nearest_clocks(nodes: Sequence[Node]) -> list[EventTime]:
    """The steps whose watermarks make up those of these nodes."""
    steps = inputs_first(nodes, lambda node: () if isinstance(node, EventTime) else node.watermark_parents)
    return [node for node in steps if isinstance(node, EventTime)]


def to_microseconds(times: pa.ChunkedArray) -> pa.ChunkedArray:
    """Timestamps or dates as int64 microseconds, rounded down. Infinite or absurd ones are clamped."""
    per_unit = _DAY_US if pa.types.is_date32(times.type) else _US_PER_UNIT[times.type.unit]
    counts = times.cast(pa.int32()).cast(pa.int64()) if per_unit == _DAY_US else times.cast(pa.int64())
    if not per_unit:
        whole = pc.divide(counts, 1000)
        return pc.subtract(whole, pc.greater(pc.multiply(whole, 1000), counts).cast(pa.int64()))
    low = pc.max_element_wise(counts, EARLIEST // per_unit, skip_nulls=False)
    return pc.multiply(pc.min_element_wise(low, LATEST // per_unit, skip_nulls=False), per_unit)


def stamp(name: str, column: str, clock_us: int, task: Task, index: int, data: Any) -> pa.Table:
    """Give rows their event time, and note the times seen."""
    table = materialize(data)
    if TIME in table.column_names:
        table = table.drop_columns([TIME])
    table = table.append_column(TIME, to_microseconds(table[column]))
    now, limit = task.batch.time_ms * 1000, clock_us + _DAY_US
    least, greatest = pc.min_max(table[TIME]).as_py().values()
    is_ahead = greatest is not None and greatest > now
    if table.num_rows:
        skewed = pc.sum(pc.greater(table[TIME], clock_us + _SKEW_US)).as_py() if is_ahead else 0
        task.note(_AHEAD, name, (table.num_rows, skewed))
    if table[TIME].null_count or (table.num_rows and (least < _YEAR_ONE_US or greatest > limit)):
        timeless = pc.fill_null(pc.less(table[TIME], _YEAR_ONE_US), True)
        future = pc.fill_null(pc.greater(table[TIME], limit), False)
        reject_rows(task, "no time", name, f"{column} holds no time", table.filter(timeless))
        ahead = f"{column} is over a day past the batch's time, {format_time(now)}"
        reject_rows(task, "future", name, ahead, table.filter(future))
        table = table.filter(pc.invert(pc.or_(timeless, future)))
        greatest = pc.max(table[TIME]).as_py()
    parts = [SOURCE_PARTITION.name] if SOURCE_PARTITION.name in table.column_names else []
    if parts or is_ahead:
        times = table.select([TIME, *parts]).append_column(_AHEAD, pc.greater(table[TIME], now))
        groups = times.group_by([_AHEAD, *parts], use_threads=False)
        for group in groups.aggregate([(TIME, "min"), (TIME, "max")]).to_pylist():
            for end in ("min", "max"):
                task.note(SEEN, name, (group.get(SOURCE_PARTITION.name), group[f"{TIME}_{end}"]))
    elif table.num_rows:
        task.note(SEEN, name, (None, greatest))
    return table.drop_columns(parts) if parts else table
