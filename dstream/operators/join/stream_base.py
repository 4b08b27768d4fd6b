"""What the joins of two streams share: how a row waits in state, and how rows are found by key and time.

Both sides live in one state, so that a key's rows meet in one partition. Under its key a row is ordered by side, then
event time, so a search touches only what it finds. A key is in one partition in any batch, so the batch's number and
the row's place in it tell equal rows apart, however the number of partitions changes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import TIME
from dstream.core.durations import format_us
from dstream.core.hashing import HASH, Indices, with_hash
from dstream.core.matching import bisect, column, group_rows
from dstream.core.messages import format_time
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.contracts import Operator, Step
from dstream.graph.rejects import UNMATCHED, reject_rows
from dstream.operators.join.spec import LEFT, RIGHT, JoinSpec
from dstream.state.layout import Layout
from dstream.state.runs import Bounds

SIDE, BATCH, PLACE = "_ds_side", "_ds_batch", "_ds_place"
SIDES = ("left", "right")


class Spans(NamedTuple):
    """Row `i` of a probe matches the rows `order[starts[i]:ends[i]]`, which are in time order."""

    order: Indices
    starts: Indices
    ends: Indices


class StreamJoin(Operator):
    """A left row and a right row match if `low <= right time - left time <= high`.

    `marks` are the columns that the kind of join adds to every waiting row.
    """

    def __init__(self, kind: str, spec: JoinSpec, low_us: int, high_us: int, marks: Sequence[pa.Field]) -> None:
        self.default_name, self.spec = f"{kind}-{'-'.join(spec.on[LEFT])}", spec
        self.reach = (low_us, high_us), (-high_us, -low_us)
        """For each side, the bounds of a partner's time, from the row's own."""
        self.keys = tuple(spec.key_schema.names)
        self.schema = pa.schema([*spec.schema, (TIME, pa.int64())])
        subkeys = (SIDE, TIME, BATCH, PLACE)
        shared = [*spec.key_schema, *(pa.field(name, pa.int64()) for name in subkeys), *marks]
        own = [[field.with_name(saved(side, field.name)) for field in spec.sides[side]] for side in (LEFT, RIGHT)]
        self.layout = Layout(pa.schema([*shared, *own[LEFT], *own[RIGHT]]), self.keys, subkeys)
        self._columns = [[HASH, *(field.name for field in [*shared, *fields])] for fields in own]

    def signature(self) -> Json:
        return {"on": list(self.spec.on), "within_us": list(self.reach[LEFT])}

    def incompatibility(self, saved: Json) -> str | None:
        now = self.signature()
        if (saved["on"], saved["within_us"]) == (now["on"], now["within_us"]):
            return None
        return f"now matches {_describe(now)}, but its saved rows waited for {_describe(saved)}"

    def view(self) -> Json:
        side = f"CASE {SIDE} WHEN {LEFT} THEN 'left' ELSE 'right' END"
        return {"sql": f"SELECT {side} AS side, make_timestamp({TIME}) AS time, * FROM state ORDER BY 1, 2"}

    def closed_before(self, step: Step, side: int) -> int:
        """The event time below which a row of that side is late."""
        raise NotImplementedError

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows = materialize(data)
        if (late := column(rows, TIME) < self.closed_before(step, side)).any():
            self.reject_late(task, step, side, rows.filter(late))
            rows = rows.filter(~late)
        own = {saved(side, name): rows[name] for name in self.spec.sides[side].names}
        keys = with_hash(self.spec.keys(rows, side), self.keys)
        return pa.table({**dict(zip(keys.column_names, keys.columns, strict=True)), TIME: rows[TIME], **own})

    def reject_late(self, task: Task, step: Step, side: int, rows: pa.Table) -> None:
        """Set aside rows of that side from before `closed_before`."""
        detail = f"the join has closed for {SIDES[side]} rows before {format_time(self.closed_before(step, side))}"
        reject_rows(task, "late", step.name, detail, rows)

    def admit(self, task: Task, side: int, rows: pa.Table, marks: dict[str, Any]) -> tuple[pa.Table, pa.Table]:
        """Make prepared rows into rows of state: those that can match, and those with a null key."""
        count = rows.num_rows
        numbers = {SIDE: np.full(count, side), BATCH: np.full(count, task.batch.number), PLACE: np.arange(count)}
        for name, values in {**numbers, **marks}.items():
            rows = rows.append_column(name, pa.array(values, self.layout.schema.field(name).type))
        rows, usable = self.own(rows, side), self.spec.can_match(rows)
        return (rows, rows.slice(0, 0)) if usable.all() else (rows.filter(usable), rows.filter(~usable))

    def own(self, rows: pa.Table, side: int) -> pa.Table:
        """One side's rows of state, without the other side's columns."""
        return rows.select(self._columns[side])

    def sought(self, rows: pa.Table, side: int) -> tuple[Bounds, Bounds]:
        """The side and the times of the partners of each of `rows`, as bounds for the store."""
        other, times, (low, high) = np.full(rows.num_rows, 1 - side), column(rows, TIME), self.reach[side]
        return (other, other), (times + low, times + high)

    def spans(self, probe: pa.Table, others: pa.Table, side: int = LEFT) -> Spans:
        """The partners among `others` of each row of `probe`, which is from that `side`."""
        keys = pa.concat_tables([rows.select([*self.keys, HASH]) for rows in (probe, others)])
        order, begins = group_rows(keys, self.keys)
        groups = np.empty(len(order), np.int64)
        groups[order] = np.cumsum(begins)
        ours, theirs, times = groups[: probe.num_rows], groups[probe.num_rows :], column(others, TIME)
        order = np.lexsort([times, theirs])
        theirs, times = theirs[order], times[order]
        starts, ends = np.searchsorted(theirs, ours), np.searchsorted(theirs, ours, "right")
        _, (low, high) = self.sought(probe, side)
        return Spans(order, bisect(times, starts, ends, low), bisect(times, starts, ends, high + 1))

    def output(self, lefts: pa.Table | None, rights: pa.Table | None) -> pa.Table:
        """`side_by_side`, with the event time of the row that leads."""
        rows, leading = side_by_side(self.spec, lefts, rights), (lefts, rights)[_leading(self.spec, lefts)]
        assert leading is not None
        return rows.append_column(TIME, leading[TIME]) if TIME in self.schema.names else rows


def side_by_side(spec: JoinSpec, lefts: pa.Table | None, rights: pa.Table | None) -> pa.Table:
    """A join's output for rows of state, with nulls for a side that is missing. Merged keys are the leading row's."""
    columns: dict[str, pa.ChunkedArray] = {}
    if lefts is not None:
        columns |= {name: lefts[saved(LEFT, name)] for name in spec.sides[LEFT].names}
    if rights is not None:
        shown = {name: theirs for theirs, name in spec.renamed.items()}
        shown |= spec.merged if _leading(spec, lefts) == RIGHT else {}
        columns |= {name: rights[saved(RIGHT, theirs)] for name, theirs in shown.items()}
    count = max(len(rows) for rows in (lefts, rights) if rows is not None)
    filled = [columns[field.name] if field.name in columns else pa.nulls(count, field.type) for field in spec.schema]
    return pa.table(filled, schema=spec.schema)


def _leading(spec: JoinSpec, lefts: pa.Table | None) -> int:
    return RIGHT if lefts is None or spec.how == "right" else LEFT


def saved(side: int, name: str) -> str:
    """The name in state of one side's column."""
    return f"{SIDES[side]}.{name}"


def of_side(rows: pa.Table, side: int) -> pa.Table:
    """The rows of state that came from one side."""
    return rows.filter(pc.equal(rows[SIDE], side))


def count_unmatched(task: Task, step: Step, count: int) -> None:
    """Report rows that will never have a partner."""
    if count:
        task.note(UNMATCHED, step.name, count)


def format_bounds(low_us: int, high_us: int) -> str:
    """An interval in words.

    >>> format_bounds(-60_000_000, 0)
    '-1m to 0s'
    """
    return " to ".join(f"{'-' * (bound < 0)}{format_us(abs(bound))}" for bound in (low_us, high_us))


def _describe(signature: Json) -> str:
    keys = ", ".join(f"{ours} = {theirs}" for ours, theirs in zip(*signature["on"], strict=True))
    bounds = signature["within_us"]
    return f"{keys} within {format_bounds(*bounds)}" if bounds else f"{keys} at any time"
