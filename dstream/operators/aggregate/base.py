"""What the aggregate operators share: their layout, their place in a checkpoint, and the stages of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import DELETED, EARLIEST, TIME, key_column, visible
from dstream.core.hashing import HASH, Indices, with_hash
from dstream.core.matching import Mask, column, group_rows
from dstream.core.messages import format_time
from dstream.core.task import Task
from dstream.expr.database import query
from dstream.graph.contracts import Operator, RequiredColumns, Step, Watermark
from dstream.graph.rejects import reject_rows
from dstream.operators.aggregate.columns import BAND, END, FIRES, HIGH, KEPT, LOW, SLOT, START
from dstream.operators.aggregate.combining import Combiner
from dstream.operators.aggregate.merging import Merger
from dstream.operators.aggregate.plan import AggregateSpec, Copies
from dstream.operators.aggregate.results import WINDOW_START, AggregateResults
from dstream.operators.aggregate.rows import assign, headed, locate
from dstream.operators.changelog import pair_up, paired, updating_schema, with_snapshot
from dstream.operators.grouping import default_step_name
from dstream.state.layout import EVENT_DUE, Layout
from dstream.state.store import Store


class Absorbed(NamedTuple):
    """The summaries that a batch touches, before and after. `partners` has the place in `new` of each of `old`.

    `added` are the values that the state lacks so far.
    """

    old: pa.Table
    new: pa.Table
    partners: Indices
    added: pa.Table


class Aggregate(Operator):
    """`window` describes the window, if there is one, and `bounds` is the type of its start and end, if it has them.

    `updates` selects the update output mode, which emits retractions; in append mode, a window is emitted once.
    With `lateness_us` too, a window has no row until it fires, which is that long before it closes.
    `more` are further columns of state, and `timers` further due columns. `schema` is that of the output, with its
    hidden columns, and `identity` names the visible ones that tell its rows apart.
    """

    copies: Copies | None = None
    """How its input repeats rows, so that a late one is rejected once."""

    closes = False
    """Whether the output has event time, which is just before the end of each row's window."""

    def __init__(
        self,
        plan: AggregateSpec,
        window: str | None,
        bounds: pa.DataType | None,
        *,
        updates: bool,
        lateness_us: int = 0,
        spans: bool = False,
        timers: Sequence[str] = (),
        more: Mapping[str, tuple[str, pa.DataType]] | None = None,
    ) -> None:
        self.plan, self.keys, self.updates = plan, [key.column for key in plan.keys], updates
        self.default_name, self.num_partitions = default_step_name("agg", plan.keys, window), None if plan.keys else 1
        self.lateness_us, self.fires = lateness_us, bool(lateness_us and self.closes)
        self.owes_output, self.snapshots_all = self.fires or not updates, bounds is None
        self.output_clock, self._timers = (FIRES, [FIRES]) if self.fires else (EVENT_DUE, list(timers))
        self._window, self._bounds, self._saved = window, bounds, {**plan.saved, **(more or {})}
        self._lay_out(has_values=plan.has_values or bool(more))
        self.combiner, self.merger = Combiner(plan, paned=window is not None, spans=spans), Merger(plan)
        self.results = AggregateResults(plan, self.layout.schema, bounds)
        self.identity = [*([] if bounds is None else [WINDOW_START]), *(key.field.name for key in plan.keys)]
        shown = self.results.schema
        self.schema = shown.append(pa.field(TIME, pa.int64())) if self.closes else shown
        if updates:
            self.schema = updating_schema(self.schema, [shown.field(name).type for name in self.identity])

    def signature(self) -> Json:
        mode = ", with allowed lateness" if self.fires else ", emitting updates" if self.updates else ""
        return {
            "window": self._window and self._window + mode,
            "keys": [key.expression.text for key in self.plan.keys],
            "layout": self.layout.to_json(),
        }

    def resume(self, saved: Json) -> None:
        if HIGH in saved["layout"]["subkeys"]:  # Values that no aggregate needs any more are still in the runs.
            self._lay_out(has_values=True)

    def incompatibility(self, saved: Json) -> str | None:
        now = self.signature()
        if now["window"] != saved["window"]:
            return f"now has the window {now['window'] or 'none'}, but its saved state has {saved['window'] or 'none'}"
        if now["keys"] != saved["keys"]:
            return f"now groups by ({', '.join(now['keys'])}), but its saved state by ({', '.join(saved['keys'])})"
        before = Layout.from_json(saved["layout"]).schema
        keys = {key.column: (f"the key {key.field.name}", key.field.type) for key in self.plan.keys}
        for name, (meaning, kind) in (keys | self._saved).items():
            if name not in before.names:
                return f"now computes {meaning}, which its saved state lacks"
            ours, theirs = (Layout(pa.schema([(meaning, of)]), ()) for of in (kind, before.field(name).type))
            if reason := ours.incompatibility(theirs):
                return reason
        return None

    def view(self) -> Json:
        return {"sql": self.results.view(self.is_summary())}

    def clocks(self, step: Step, time_us: int) -> Mapping[str, int]:
        return {EVENT_DUE: step.watermark.end} | ({FIRES: self.firing(step).end} if self.fires else {})

    def memo(self, step: Step) -> Json:
        return max(step.on_time.end, self.fired(step)) if self.lateness_us else None

    def fired(self, step: Step) -> int:
        """How far `firing` got in the last batch."""
        return EARLIEST if step.memo is None else int(step.memo)

    def firing(self, step: Step) -> Watermark:
        """The watermark before allowed lateness is taken off. It never goes back, whatever becomes of that."""
        return Watermark(*(max(mark, self.fired(step)) for mark in step.on_time))

    def snapshot(self, task: Task, step: Step, output: Any, store: Store) -> Any:
        state = store.scan()
        is_value = column(state, SLOT) > BAND // 2 if self.layout.subkeys else np.zeros(state.num_rows, bool)
        summaries = query(f"SELECT * FROM state WHERE {self.is_summary()}", state=state).cast(state.schema)
        groups = self.open_groups(step, summaries)
        groups = ended_by(groups, self.fired(step)) if self.fires else groups
        return with_snapshot(output, self.finish(task, groups, state.filter(is_value)))

    def is_summary(self) -> str:
        """The SQL condition for the rows of state that sum up an open group, or a pane."""
        return f"abs({SLOT}) < {BAND // 2}" if self.layout.subkeys else "true"

    def open_groups(self, step: Step, summaries: pa.Table) -> pa.Table:
        """A summary for each group that is still open, from all of those rows."""
        return summaries

    def columns_in_use(self) -> RequiredColumns:
        """What a step that rejects nothing needs of its input."""
        names = visible(self.plan.input).names
        return frozenset(self.plan.reads.union(*(key.expression.mentions(names) for key in self.plan.keys)))

    def on_time(self, task: Task, step: Step, rows: pa.Table, late: Mask) -> pa.Table:
        """Reject the rows that are `late`, and return the others."""
        if not late.any():
            return rows
        less = ", less the allowed lateness," if self.fires else ""
        mark = step.watermark.start if self.closes else self.firing(step).start
        detail = f"its window had closed: the watermark{less} was {format_time(mark)}"
        rejected = rows.filter(late)
        reject_rows(task, "late", step.name, detail, self.copies.once(rejected) if self.copies else rejected)
        return rows.filter(~late)

    def pack(self, *tables: pa.Table) -> pa.Table:
        """One table of the state's columns and `HASH`. A subkey that is missing is 0, and any other column null."""
        parts = []
        for table in tables:
            table = assign(table, {name: 0 for name in self.layout.subkeys if name not in table.column_names})
            parts.append(self.layout.conform(table if HASH in table.column_names else with_hash(table, self.keys)))
        return pa.concat_tables(parts or [self.layout.empty]).drop_columns([DELETED])

    def unpack(self, task: Task, rows: pa.Table) -> tuple[pa.Table, pa.Table]:
        """The summaries and the values of a partition's input. Kept rows are numbered in order of arrival."""
        if not self.plan.has_values:
            return rows, rows[:0]
        is_value = column(rows, SLOT) > BAND // 2
        values = rows.filter(is_value)
        if self.plan.over_rows:
            kept = values[KEPT].is_valid().to_numpy()
            high = np.where(kept, task.batch.number, column(values, HIGH))
            values = assign(values, {HIGH: high, LOW: np.where(kept, np.arange(len(kept)), column(values, LOW))})
        return rows.filter(~is_value), values

    def absorb(self, store: Store, fresh: pa.Table, values: pa.Table) -> Absorbed:
        """Merge a batch's summaries into the saved ones of the same key and slot."""
        if self.plan.sets and values.num_rows:
            known = store.get_exact(values) if self.plan.is_tallied else values[:0]
            values = self.unseen(known, values)
            if self.plan.is_tallied:
                fresh = pa.concat_tables([fresh, assign(values, {SLOT: column(values, SLOT) - BAND})])
        order, begins = group_rows(fresh, self.keys, self.layout.subkeys[:1])
        starts = np.flatnonzero(begins)
        partners, old = store.get_each(fresh.select([*self.keys, *self.layout.subkeys, HASH]).take(order[starts]))
        order, begins = headed(order, starts, partners)
        return Absorbed(old, self.merger.fold(pa.concat_tables([old, fresh]), order, begins), partners, values)

    def unseen(self, known: pa.Table, rows: pa.Table) -> pa.Table:
        """The first of `rows` with each key and subkeys that `known` lacks."""
        order, begins = group_rows(pa.concat_tables([known, rows]), self.keys, self.layout.subkeys)
        first = order[begins] - known.num_rows
        return rows.take(first[first >= 0])

    def saved_values(self, store: Store, summaries: pa.Table, *, to_delete: bool = False) -> pa.Table:
        """The saved values of summaries that do not overlap, if results need them or they are `to_delete`."""
        if not (self.plan.reads_values or (to_delete and HIGH in self.layout.subkeys)):
            return summaries[:0]
        low, high = self._value_slots(summaries)
        return store.get(summaries, (low, high - 1))

    def finish(self, task: Task, summaries: pa.Table, *values: pa.Table) -> pa.Table:
        """The output for whole groups, given tables that hold all their values. It lacks only what pairs its rows."""
        located = None
        if self.plan.reads_values and summaries.num_rows:
            order = [self.plan.kept[TIME]] if TIME in self.plan.kept else []
            rows = pa.concat_tables(values)
            rows = assign(rows, {name: pc.fill_null(rows[name], 0) for name in order})
            located = locate(rows, summaries, self.keys, *self._value_slots(summaries), then=[*order, HIGH, LOW])
        output = self.results.of(task, summaries, located)
        if self.closes:
            output = output.append_column(TIME, pc.subtract(summaries[END], 1))
        for index, name in enumerate(self.identity if self.updates else ()):
            output = output.append_column(key_column(index), output[name])
        return output

    def revise(
        self,
        task: Task,
        old: pa.Table,
        new: pa.Table,
        before: Sequence[pa.Table],
        after: Sequence[pa.Table],
        partners: Indices | None = None,
    ) -> pa.Table:
        """The changelog that replaces `old` groups by `new` ones, given their values `before` and `after`."""
        if self.plan.reads_values:
            outputs = self.finish(task, old, *before), self.finish(task, new, *after)
        else:
            both = self.finish(task, pa.concat_tables([old, new]))
            outputs = both[: old.num_rows], both[old.num_rows :]
        return pair_up(*outputs) if partners is None else paired(*outputs, partners)

    def nothing(self) -> tuple[Any, None]:
        """What `apply` returns for a partition with nothing to do."""
        return self.schema.empty_table(), None

    def _value_slots(self, summaries: pa.Table) -> tuple[Indices, Indices]:
        if self._bounds is None:
            return np.full(summaries.num_rows, BAND), np.full(summaries.num_rows, BAND + 1)
        return column(summaries, START) + BAND, column(summaries, END) + BAND

    def _lay_out(self, *, has_values: bool) -> None:
        subkeys = (SLOT, HIGH, LOW) if has_values else () if self._window is None else (SLOT,)
        times = [*([] if self._bounds is None else [START, END]), *([] if self._window is None else [EVENT_DUE])]
        fields = [
            *((key.column, key.field.type) for key in self.plan.keys),
            *((name, pa.int64()) for name in (*subkeys, *times, *self._timers)),
            *((name, kind) for name, (_, kind) in self._saved.items()),
        ]
        # Saved rows may lack a timer. `incompatibility` has the rule for every other column.
        self.layout = Layout(pa.schema(fields), tuple(self.keys), subkeys, widens=bool(self._timers))


def ended_by(groups: pa.Table, time: int) -> pa.Table:
    """Those whose windows end at or before `time`."""
    return groups.filter(column(groups, END) <= time)
