"""`groupBy(...).process(...)`: which keys a batch calls, with which rows, and what is saved for them.

A key has one row of its own, under the subkeys `(-1, 0)`: its pickled value, its timers and its last row's time.
Under a watermark, input rows wait beside it until the watermark passes them, under their batch and their place in it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core import pickles
from dstream.core.columns import EARLIEST, LATEST, TIME, visible
from dstream.core.errors import NO_ROW, blame
from dstream.core.frames import to_pandas
from dstream.core.hashing import HASH, Indices, with_hash
from dstream.core.matching import column, group_rows, match
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.database import quote_all
from dstream.graph.contracts import Operator, Step
from dstream.operators.lateness import without_late
from dstream.operators.process.key_state import BATCH, EVENT, KeyRunner, Rules
from dstream.operators.results import BadResult, Collector, Results
from dstream.state.layout import BATCH_DUE, EVENT_DUE, Layout
from dstream.state.store import Store

_BATCH, _PLACE, _VALUE, _SEEN = "_ds_batch", "_ds_place", "_ds_value", "_ds_seen"
_TIMERS = {EVENT: "_ds_event_timers", BATCH: "_ds_batch_timers"}
_OWN = pa.schema(
    [(_VALUE, pa.large_binary()), (_SEEN, pa.int64())]
    + [(name, pa.large_list(pa.int64())) for name in _TIMERS.values()]
    + [(EVENT_DUE, pa.int64()), (BATCH_DUE, pa.int64())]
)


class Process(Operator):
    """The output holds nothing back: once it has reached a watermark, every later call is at or after that time."""

    def __init__(self, label: str, schema: pa.Schema, keys: Sequence[str], rules: Rules, results: Results) -> None:
        self._label, self._columns, self._rules, self._results = label, visible(schema).names, rules, results
        self.default_name = "-".join(["process", *keys])
        kept = [*visible(schema), (TIME, pa.int64())] if rules.timed else [schema.field(key) for key in keys]
        subkeys = (_BATCH, _PLACE)
        self.layout = Layout(pa.schema([*kept, *_OWN, *((name, pa.int64()) for name in subkeys)]), tuple(keys), subkeys)

    def signature(self) -> Json:
        return {"clock": self._rules.main_clock}

    def incompatibility(self, saved: Json) -> str | None:
        if saved["clock"] == self._rules.main_clock:
            return None
        return f"now runs in {self._rules.main_clock} time, but its saved state is in {saved['clock']} time"

    def view(self) -> Json:
        shown = "value" if "value" not in self.layout.keys else "_value"
        sql = f"SELECT {quote_all([*self.layout.keys, _VALUE])} FROM state WHERE {_BATCH} < 0"
        return {"sql": sql, "pickled": {shown: _VALUE}}

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows = materialize(data)
        return with_hash(without_late(task, step, rows) if self._rules.timed else rows, self.layout.keys)

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        [rows], now_us = inputs, task.batch.time_ms * 1000
        due = pa.concat_tables(
            [store.due(EVENT_DUE, step.watermark.end), store.due(BATCH_DUE, LATEST if step.finish else now_us)]
        )
        is_own = pc.less(due[_BATCH], 0)
        released, waiting = due.filter(pc.invert(is_own)), []
        if self._rules.timed:
            early = pc.greater_equal(rows[TIME], step.watermark.end)
            waiting, rows = [_waiting(rows.filter(early), task)], rows.filter(pc.invert(early))
            in_turn = released.take(np.lexsort([column(released, _PLACE), column(released, _BATCH)]))
            rows = pa.concat_tables([in_turn.select(rows.column_names), rows])
        else:
            rows = rows.append_column(TIME, pa.repeat(now_us, rows.num_rows))
        output = Collector(self._results)
        put, delete = self._call_keys(task, step, store, rows, due.filter(is_own), output)
        try:
            fitted = output.finish()
        except Exception as error:
            blame(self._label, error)
        changes = self.layout.changes(put=[*waiting, put], delete=[released, delete])
        return self._results.gather(task, step.name, fitted), changes

    def _call_keys(
        self, task: Task, step: Step, store: Store, rows: pa.Table, woken: pa.Table, output: Collector
    ) -> tuple[pa.Table, pa.Table]:
        """Run each key that has `rows` or is `woken`. Returns the keys' own rows to write, and to remove."""
        keys, now_us = self.layout.keys, task.batch.time_ms * 1000
        identity = woken.select([*keys, HASH])
        touched = pa.concat_tables([rows.select(identity.column_names), identity])
        order, begins = group_rows(touched, keys)
        owners = np.empty(len(order), np.int64)
        owners[order] = np.cumsum(begins) - 1
        own = touched.take(order[begins])
        own = own.append_column(_BATCH, pa.repeat(-1, len(own))).append_column(_PLACE, pa.repeat(0, len(own)))
        saved = store.get_exact(own)
        asked, found = match(saved, own, keys)
        before = dict(zip(asked.tolist(), saved.select(_OWN.names[:4]).take(found).to_pylist(), strict=True))
        frames = self._frames(rows, owners[: rows.num_rows], own.num_rows)
        values = zip(*(own[key].to_pylist() for key in keys), strict=True) if keys else [()] * own.num_rows
        after: dict[int, tuple[Any, ...]] = {}
        key: Any = NO_ROW
        try:
            for owner, (parts, its_frames) in enumerate(zip(values, frames, strict=True)):
                key, old = parts[0] if len(keys) == 1 else parts, before.get(owner)
                timers: dict[str, list[int]] = {clock: old[name] if old else [] for clock, name in _TIMERS.items()}
                value, seen_us = (pickles.loads_saved(old[_VALUE]), old[_SEEN]) if old else (None, EARLIEST)
                runner = KeyRunner(self._rules, now_us, key, value, timers, seen_us, output.add)
                runner.run(step, its_frames)
                if not runner.empty:
                    pickled = pickles.dumps(runner.state.value)
                    after[owner] = (pickled, runner.seen_us, *timers.values(), runner.due(EVENT), runner.due(BATCH))
        except Exception as error:
            blame(self._label, error, row=NO_ROW if isinstance(error, BadResult) else key)  # It may be another key's.
        put = own.take(pa.array(after, pa.int64()))
        for at, field in enumerate(_OWN):
            put = put.append_column(field, pa.array([row[at] for row in after.values()], field.type))
        return put, own.take(pa.array(before.keys() - after.keys(), pa.int64()))

    def _frames(self, rows: pa.Table, owners: Indices, count: int) -> Iterator[Iterator[tuple[int, int, Any]]]:
        """For each of `count` keys, its frames in time order.

        A frame ends wherever something could happen between two rows. If the processor has timers, that is at every
        change of time, as only the call itself shows which it sets. So where batches are cut changes nothing.
        """
        import pandas as pd

        order = np.lexsort([column(rows, TIME), owners])
        times, owners = column(rows, TIME)[order], owners[order]
        whole = to_pandas(rows.select(self._columns).take(order)) if len(order) else None
        gap_us = 1 if self._rules.has_timers else self._rules.ttl_us or LATEST
        begins = np.ones(len(order), bool)
        begins[1:] = (np.diff(owners) != 0) | (np.diff(times) >= gap_us)
        edges = np.append(np.flatnonzero(begins), len(order))

        def frame(start: int, end: int) -> tuple[int, int, Any]:
            assert whole is not None
            part = whole.iloc[start:end]
            part.index = pd.RangeIndex(end - start)
            return int(times[start]), int(times[end - 1]), part

        bounds = edges.tolist()
        for first, last in itertools.pairwise(np.searchsorted(owners[edges[:-1]], np.arange(count + 1)).tolist()):
            yield itertools.starmap(frame, itertools.pairwise(bounds[first : last + 1]))


def _waiting(rows: pa.Table, task: Task) -> pa.Table:
    """Rows as they are saved. One is due once the watermark is past it, when no other of its time can come."""
    return (
        rows.append_column(_BATCH, pa.repeat(task.batch.number, rows.num_rows))
        .append_column(_PLACE, pa.array(np.arange(rows.num_rows)))
        .append_column(EVENT_DUE, pc.add(rows[TIME], 1))
    )
