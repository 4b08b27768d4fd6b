"""A function of each key's new rows and saved value, with one timeout a key. No row waits for the watermark."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dstream.core import pickles
from dstream.core.columns import visible
from dstream.core.errors import blame
from dstream.core.hashing import HASH, with_hash
from dstream.core.matching import group_rows
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.contracts import Operator, Step
from dstream.state.layout import Layout
from dstream.state.store import Store

_VALUE = "_ds_value"


class GroupCall(NamedTuple):
    """One key in one batch. It has no `rows` if it has timed out, and no `value` if nothing is saved."""

    key: pa.Table
    rows: pa.Table | None
    value: Any
    watermark_us: int
    time_us: int


GroupFunction = Callable[[GroupCall], tuple[Sequence[pa.Table], Any, int | None]]
"""Gives the rows to emit, the value to save if any, and when the key is due if ever."""


class GroupsWithState(Operator):
    """Keys are due by the `clock`, which is the name of a due column. Those with rows are called first."""

    owes_output = False

    def __init__(self, label: str, keys: pa.Schema, fn: GroupFunction, schema: pa.Schema, clock: str) -> None:
        self._label, self._fn, self.schema, self._clock = label, fn, schema, clock
        self.default_name = "-".join(["state", *keys.names])
        self._own = pa.schema([(_VALUE, pa.large_binary()), (clock, pa.int64())])
        self.layout = Layout(pa.schema([*keys, *self._own]), tuple(keys.names))

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        return with_hash(materialize(data), self.layout.keys)

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        [rows], identity, time_us = inputs, [*self.layout.keys, HASH], task.batch.time_ms * 1000
        now, outputs = self.clocks(step, time_us)[self._clock], [self.schema.empty_table()]
        due = store.due(self._clock, now).select(identity)
        order, begins = group_rows(pa.concat_tables([rows.select(identity), due]), self.layout.keys)
        keys = pa.concat_tables([rows.select(identity), due]).take(order[begins])
        places, found = store.get_each(keys)
        saved = dict(zip(places.tolist(), found[_VALUE].to_pylist(), strict=True))
        shown, values, times = rows.select(visible(rows.schema).names), [], []
        for at, (start, end) in enumerate(itertools.pairwise([*np.flatnonzero(begins), len(order)])):
            members = np.sort(order[start:end])
            own = shown.take(members[members < rows.num_rows])
            value = saved.get(at) and pickles.loads(saved[at])
            call = GroupCall(keys.slice(at, 1), own if own.num_rows else None, value, step.watermark.end, time_us)
            try:
                made, value, time = self._fn(call)
                outputs += made
                if own.num_rows and time is not None and time <= now:
                    made, value, time = self._fn(call._replace(rows=None, value=value))
                    outputs += made
            except Exception as error:
                blame(self._label, error, origin=task.origin)
            values.append(None if value is None else pickles.dumps(value))
            times.append(time)
        state = pa.table([*keys.columns, values, times], schema=pa.schema([*keys.schema, *self._own]))
        lasts = np.array([pair != (None, None) for pair in zip(values, times, strict=True)], bool)
        return pa.concat_tables(outputs), self.layout.changes([state.filter(lasts)], [keys.filter(~lasts)])
