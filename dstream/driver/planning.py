"""Step 1 of a batch: decide its time, input and watermarks, or that there is nothing to do."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass

from dstream.checkpoint.records import Json, Plan
from dstream.connectors.first_input import RecordSource, checked
from dstream.graph.batch import Batch
from dstream.graph.contracts import Request, Slice
from dstream.graph.event_time import EventTime
from dstream.graph.graph import Graph
from dstream.graph.source import SourceNode

_DOWNTIME_MS = 60_000
_DOWNTIME_INTERVALS = 10
_AHEAD_INTERVALS = 10


class Trigger(enum.Enum):
    """Why a batch is being asked for."""

    TICK = enum.auto()
    """An interval has passed. DStream steps run whether or not there is input."""

    BACKLOG = enum.auto()
    """A backlog is being drained. It is a tick only if a DStream source has some."""

    FLUSH = enum.auto()
    """The job is pausing or stopping: take only input that would be lost, and empty buffers."""

    LAST_SLIDE = enum.auto()
    """The job is finishing, and a DStream window may hold rows that no slide has shown."""

    FINISH = enum.auto()
    """No input will ever come: close every window."""


@dataclass(frozen=True)
class BatchRequest:
    """A request for one batch. `look`, `final` and `live` are passed to sources.

    A timer in batch time wakes the job only if it is due by `timers_ms`, or else by the batch's own time.
    A watermark that follows the clock goes no further than that either.
    """

    trigger: Trigger
    look: bool = True
    final: bool = False
    live: bool = False
    timers_ms: int | None = None


def make_plan(
    graph: Graph, draft: Batch, call: BatchRequest, max_bytes: int, instant_ms: int, last_rows: Mapping[str, int]
) -> Batch | None:
    """Complete `draft`, whose plan so far has only a number and the next tick's time. `None` if no batch is needed.

    A batch that turns out not to be a tick gets the time `instant_ms`. The sources share `max_bytes`, and
    `last_rows` says how much each gave the batch before.
    """
    trigger, slices = call.trigger, {}
    if trigger not in (Trigger.LAST_SLIDE, Trigger.FINISH):
        request = Request(draft.task(), max_bytes, call.look, call.final, trigger is Trigger.FLUSH, call.live)
        slices = _share(graph, draft, request, last_rows)
    tick = trigger in (Trigger.TICK, Trigger.LAST_SLIDE) or graph.bridges or any(node.period_ms for node in slices)
    time_ms = draft.time_ms if tick else instant_ms
    if tick and trigger is Trigger.FINISH:  # The last rows of tables must pass through every DStream window at once.
        time_ms += (draft.plan.zero_ms - time_ms) % math.lcm(*(node.period_ms or 1 for node in graph.nodes))
    flushing, due_ms = trigger is Trigger.FLUSH, time_ms if call.timers_ms is None else min(time_ms, call.timers_ms)
    watermarks = {
        draft.names[clock]: clock.mark(draft, slices, due_ms, flushing=flushing) for clock in graph.of_kind(EventTime)
    }
    plan = dataclasses.replace(
        draft.plan,
        time_ms=time_ms,
        inputs=_entries(draft, slices),
        watermarks=watermarks,
        tick=tick,
        flush=trigger in (Trigger.FLUSH, Trigger.LAST_SLIDE, Trigger.FINISH),
        finish=trigger is Trigger.FINISH,
    )
    batch = dataclasses.replace(draft, plan=plan, info=dataclasses.replace(draft.info, time_ms=time_ms))
    if slices or plan.finish or (trigger is Trigger.TICK and graph.ticks):
        return batch
    graph.set_watermarks(batch)
    plan = dataclasses.replace(plan, time_ms=due_ms)
    # A DStream step's timers are in batch time, which stands still between ticks.
    waiting = (node for node in graph.nodes if node.period_ms is None or (tick and node.role == "window"))
    return batch if any(node.is_due(dataclasses.replace(batch, plan=plan)) for node in waiting) else None


def with_passive_inputs(graph: Graph, batch: Batch, max_bytes: int) -> Plan:
    """The plan of a batch that is going to run, with the sources that only go along with one."""
    request, inputs = Request(batch.task(), max_bytes), batch.plan.inputs
    asked = (node for node in graph.of_kind(SourceNode) if node.source.passive and batch.names[node] not in inputs)
    slices = {node: taken for node in asked if (taken := node.source.plan(batch.values.get(node), request))}
    return dataclasses.replace(batch.plan, inputs={**inputs, **_entries(batch, slices)})


def _share(graph: Graph, batch: Batch, request: Request, last_rows: Mapping[str, int]) -> dict[SourceNode, Slice]:
    """Each source may take an equal part of what is left. The quiet ones go first, so the busy ones get their part."""
    asked = [node for node in graph.of_kind(SourceNode) if not node.source.passive]
    slices, left = {}, request.max_bytes
    for at, node in enumerate(sorted(asked, key=lambda node: last_rows.get(batch.names[node], 0))):
        part = max(left // (len(asked) - at), 1)
        if taken := node.source.plan(batch.values.get(node), dataclasses.replace(request, max_bytes=part)):
            if isinstance(node.source, RecordSource):
                taken = checked(node.source, taken, batch.values.get(node), batch.required_columns[node], batch.info)
            slices[node], left = taken, left - min(taken.size, part)
    return slices


def _entries(batch: Batch, slices: dict[SourceNode, Slice]) -> dict[str, Json]:
    return {
        batch.names[node]: {"origin": node.origin, "range": taken.range, "size": taken.size, "backlog": taken.backlog}
        for node, taken in slices.items()
    }


@dataclass
class BatchTimes:
    """Batch times strictly increase, even when the clock goes back.

    `last_ms` is the time of the last batch, or of the last tick with nothing to do; `seen_ms`, the clock then.
    """

    interval_ms: int
    ticks: bool
    last_ms: int | None = None
    seen_ms: int = 0

    def next_tick(self, now_ms: int) -> int:
        """The next multiple of the interval; or, after long downtime, the latest one that has passed.

        A DStream job that is merely slow keeps every tick, since its windows count them. A table job has no use for old
        ticks, and its `now()` should stay near the clock.
        """
        present = now_ms // self.interval_ms * self.interval_ms
        if self.last_ms is None:
            return present
        following = (self.last_ms // self.interval_ms + 1) * self.interval_ms
        away_ms = now_ms - (self.seen_ms if self.ticks else self.last_ms)
        is_downtime = away_ms > max(_DOWNTIME_MS, _DOWNTIME_INTERVALS * self.interval_ms)
        return max(following, present) if is_downtime else following

    def next_instant(self, now_ms: int) -> int:
        """For a batch that is not a tick. It stays near the clock, and for a DStream job before the next tick."""
        if self.last_ms is None:
            return now_ms
        return self.last_ms + 1 if self.ticks else max(self.last_ms + 1, now_ms)

    def wait_ms(self, now_ms: int) -> int:
        """How long a live job waits for its next tick. One that is ahead of the clock keeps running.

        A stop may run a tick before its time, and a clock may be set back for good. So that the job does not stay ahead
        for ever, every tenth tick waits one interval longer, and so does each of a DStream job that is a little ahead.
        """
        tick_ms, edge_ms = self.next_tick(now_ms), self.interval_ms - now_ms % self.interval_ms
        early_ms, span_ms = tick_ms - now_ms, _AHEAD_INTERVALS * self.interval_ms
        if (self.last_ms is not None or not self.ticks) and early_ms <= 0:
            return 0
        gives_back = edge_ms < early_ms and (tick_ms % span_ms == 0 or (self.ticks and early_ms <= span_ms))
        return edge_ms + self.interval_ms if gives_back else edge_ms

    def skip_to(self, now_ms: int) -> None:
        """Make the latest tick that has passed the next one, with no catching up on those before it."""
        self.passed((now_ms // self.interval_ms - 1) * self.interval_ms, now_ms)

    def passed(self, time_ms: int, now_ms: int) -> None:
        """Record that the batch time `time_ms` has been used."""
        self.last_ms, self.seen_ms = max(time_ms, self.last_ms or time_ms), now_ms
