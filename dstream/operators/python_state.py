"""State of Python values by Python key: `updateStateByKey`, `mapWithState`, and windows with an inverse function.

A row is the key's encoding, which identifies it, with the key and the value pickled. Users' functions get values
that were just unpickled, and what they return is pickled before any later step sees it, so mutation harms nothing.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core import pickles
from dstream.core.errors import NO_ROW, blame
from dstream.core.keys import encode_keys
from dstream.core.task import Task
from dstream.dataset.formats import ROWS
from dstream.graph.contracts import Operator, Step
from dstream.state.layout import BATCH_DUE, Layout
from dstream.state.store import Store

_ID, _KEY, _VALUE = "id", "key", "value"
_COLUMNS = [(name, pa.large_binary()) for name in (_ID, _KEY, _VALUE)]
_GONE = object()

Function = Callable[..., Any]
Groups = dict[bytes, tuple[Any, list[Any]]]
"""By encoded key: the key, and its values in order of arrival."""


class PythonState(Operator):
    """What the three share. Each input is `(key, value)` rows, and is dealt as `(key, values)`."""

    format = ROWS
    layout = Layout(pa.schema(_COLUMNS), (_ID,))

    def __init__(self, base: str, label: str, width: int) -> None:
        self.base, self.label, self.width = base, label, width

    def view(self) -> Json:
        return {"pickled": {"key": _KEY, "value": _VALUE}}

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> Any:
        groups: dict[Any, list[Any]] = {}
        row = NO_ROW
        try:
            for row in data:
                key, value = row
                if key in groups:
                    groups[key].append(value)
                else:
                    groups[key] = [value]
        except Exception as error:
            blame(self.label, error, row, task.origin)
        return groups.items()

    def _pickle(self, values: Iterable[Any]) -> pa.Array:
        try:
            return pa.array(pickles.dumps_each(values), pa.large_binary())
        except Exception as error:
            blame(f"{self.label}, whose state must be picklable,", error)


class EveryKey(PythonState):
    """Emits `(key, value)` for all keys at every batch, and writes only those whose pickle has changed."""

    keeps_keys = True

    def update(self, key: Any, arrived: Sequence[Any], value: Any) -> Any:
        """A key's next value. `_GONE` stands for none, before or after."""
        raise NotImplementedError

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        saved = store.scan()
        ids, pickled_keys = saved[_ID].to_pylist(), saved[_KEY].to_pylist()
        keys, values = list(map(pickles.loads, pickled_keys)), list(map(pickles.loads, saved[_VALUE].to_pylist()))
        if not inputs:
            return zip(keys, values, strict=True), None
        groups = _gather(inputs[0])
        for encoded, (key, given) in (_gather(inputs[1]) if len(inputs) > 1 else {}).items():
            ids.append(encoded)
            keys.append(key)
            values.append(given[0])
        arrived = [groups.pop(encoded)[1] if encoded in groups else [] for encoded in ids]
        ids += groups
        keys += [key for key, _ in groups.values()]
        arrived += [given for _, given in groups.values()]
        values += [_GONE] * len(groups)
        key = NO_ROW
        try:
            for at, key in enumerate(keys):
                values[at] = self.update(key, arrived[at], values[at])
        except Exception as error:
            blame(self.label, error, key)
        output = [pair for pair in zip(keys, values, strict=True) if pair[1] is not _GONE]
        return output, self._changes(saved, ids, keys, values)

    def _changes(self, saved: pa.Table, ids: list[bytes], keys: list[Any], values: list[Any]) -> pa.Table:
        """The lists begin with the rows of `saved`, in order."""
        known = saved.num_rows
        stays = pa.array([value is not _GONE for value in values], pa.bool_())
        pickled = self._pickle(None if value is _GONE else value for value in values)
        before, after = saved[_VALUE], pickled[:known]
        updated = saved.set_column(saved.column_names.index(_VALUE), _VALUE, after)
        added = pa.table(
            {_ID: pa.array(ids[known:], pa.large_binary()), _KEY: self._pickle(keys[known:]), _VALUE: pickled[known:]}
        )
        return self.layout.changes(
            put=[updated.filter(pc.and_(stays[:known], pc.not_equal(before, after))), added.filter(stays[known:])],
            delete=[saved.filter(pc.invert(stays[:known]))],
        )


class UpdateByKey(EveryKey):
    """`updateStateByKey`. A second input holds the initial states."""

    def __init__(self, base: str, label: str, width: int, fn: Function) -> None:
        super().__init__(base, label, width)
        self._fn = fn

    def update(self, key: Any, arrived: Sequence[Any], value: Any) -> Any:
        value = self._fn(arrived, None if value is _GONE else value)
        return _GONE if value is None else value


class ReduceWindow(EveryKey):
    """Each key's total over a window. Its input is the deltas of a window over batches already reduced by key."""

    def __init__(
        self, base: str, label: str, width: int, add: Function, subtract: Function, keep: Function | None
    ) -> None:
        super().__init__(base, label, width)
        self._add, self._subtract, self._keep = add, subtract, keep

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> Any:
        return super().prepare(task, step, side, ((key, (enters, value)) for enters, (key, value) in data))

    def update(self, key: Any, arrived: Sequence[Any], value: Any) -> Any:
        if arrived:
            leaving = [part for enters, part in arrived if not enters]
            if leaving and value is not _GONE and (left := functools.reduce(self._add, leaving)) is not None:
                value = self._subtract(value, left)
            if entering := [part for enters, part in arrived if enters]:
                entered = functools.reduce(self._add, entering)
                value = entered if value is _GONE else self._add(value, entered)
        return value if value is _GONE or self._keep is None or self._keep((key, value)) else _GONE


class MapWithState(PythonState):
    """Touches only the batch's keys, and those whose time is up. A second input holds the initial states.

    A row is due `ttl_us` after its key's last input, and is forgotten before the input of that batch is seen.
    """

    layout = Layout(pa.schema([*_COLUMNS, (BATCH_DUE, pa.int64())]), (_ID,))

    def __init__(self, base: str, label: str, width: int, fn: Function, ttl_us: int | None) -> None:
        super().__init__(base, label, width)
        self._fn, self._ttl_us = fn, ttl_us

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        now_us = task.batch.time_ms * 1000
        groups, initial = (_gather(inputs[side]) if side < len(inputs) else {} for side in (0, 1))
        expired = store.due(BATCH_DUE, now_us)
        found = store.get(pa.table({_ID: pa.array(list(groups), pa.large_binary())}))
        found = found.filter(pc.fill_null(pc.greater(found[BATCH_DUE], now_us), True))
        saved = dict(zip(found[_ID].to_pylist(), map(pickles.loads, found[_VALUE].to_pylist()), strict=True))
        rows = {encoded: (key, given[0]) for encoded, (key, given) in initial.items()}
        saved.update((encoded, state) for encoded, (_, state) in rows.items())
        outputs, key = [], NO_ROW
        try:
            for encoded, (key, values) in groups.items():
                result = self._fn(key, values, saved.get(encoded))
                if not isinstance(result, tuple) or len(result) != 2:
                    raise TypeError(f"the function must return (output, state), not {type(result).__name__}")
                outputs.append(result[0])
                rows[encoded] = key, result[1]
        except Exception as error:
            blame(self.label, error, key)
        kept = {encoded: row for encoded, row in rows.items() if row[1] is not None}
        due = pa.scalar(self._ttl_us and now_us + self._ttl_us, pa.int64())
        put = {
            _ID: pa.array(list(kept), pa.large_binary()),
            _KEY: self._pickle(key for key, _ in kept.values()),
            _VALUE: self._pickle(state for _, state in kept.values()),
            BATCH_DUE: pa.repeat(due, len(kept)),
        }
        forgotten = pa.array([encoded for encoded in saved if encoded not in kept], pa.large_binary())
        return outputs, self.layout.changes(put=[pa.table(put)], delete=[expired, pa.table({_ID: forgotten})])


def _gather(dealt: Iterable[tuple[Any, list[Any]]]) -> Groups:
    pairs = list(dealt)
    groups: Groups = {}
    for encoded, pair in zip(encode_keys([key for key, _ in pairs]).to_pylist(), pairs, strict=True):
        if (first := groups.setdefault(encoded, pair)) is not pair:
            first[1].extend(pair[1])
    return groups
