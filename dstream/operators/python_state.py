"""State of Python values by Python key: `updateStateByKey`, `mapWithState`, and windows with an inverse function.

A row is the key's encoding, which identifies it, with the key and the value pickled. Users' functions get values
that were just unpickled, and what they return is pickled before any later step sees it, so mutation harms nothing.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core import pickles
from dstream.core.errors import NO_ROW, blame
from dstream.core.task import Task
from dstream.dataset.formats import ROWS
from dstream.graph.contracts import Operator, Step
from dstream.operators.keyed_rows import KEYED, Keyed, group
from dstream.state.layout import BATCH_DUE, Layout
from dstream.state.store import Store

_ID, _KEY, _VALUE = "id", "key", "value"
_COLUMNS = [(name, pa.large_binary()) for name in (_ID, _KEY, _VALUE)]
_GONE = object()

Function = Callable[..., Any]


class PythonState(Operator):
    """What the three share. Inputs are `Keyed`: the batch's pairs, if the parent has output, then initial states."""

    format = ROWS
    layout = Layout(pa.schema(_COLUMNS), (_ID,))

    def __init__(self, base: str, label: str, width: int) -> None:
        self.base, self.label, self.width = base, label, width

    def view(self) -> Json:
        return {"pickled": {"key": _KEY, "value": _VALUE}}

    def _pickle(self, values: Iterable[Any]) -> pa.Array:
        try:
            return pa.array(pickles.dumps_each(values), pa.large_binary())
        except Exception as error:
            blame(f"{self.label}, whose state must be picklable,", error)


class EveryKey(PythonState):
    """Emits `(key, value)` for all keys at every batch, and writes only those whose pickle has changed."""

    keeps_keys = True

    def update(self, key: Any, arrived: list[Any], value: Any) -> Any:
        """A key's next value. `_GONE` stands for none, before or after."""
        raise NotImplementedError

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        saved = store.scan()
        if len(inputs) > 1:
            ids, keys, values = _initial(inputs[1])
        else:
            ids, keys, values = saved[_ID].combine_chunks(), _unpickle(saved[_KEY]), _unpickle(saved[_VALUE])
        if not inputs:
            return zip(keys, values, strict=True), None
        groups = group(inputs[0], ids)
        keys += groups.new_keys
        values += [_GONE] * len(groups.new_keys)
        updated: list[Any] = []
        try:
            for key, arrived, value in zip(keys, groups.values, values, strict=True):
                updated.append(self.update(key, arrived, value))
        except Exception as error:
            blame(self.label, error, keys[len(updated)])
        stays = [value is not _GONE for value in updated]
        changes = self._changes(saved, groups.ids, keys, updated, pa.array(stays, pa.bool_()))
        return itertools.compress(zip(keys, updated, strict=True), stays), changes

    def _changes(self, saved: pa.Table, ids: pa.Array, keys: list[Any], values: list[Any], stays: pa.Array) -> pa.Table:
        """The columns begin with the rows of `saved`, in order."""
        known = saved.num_rows
        pickled = self._pickle([None if value is _GONE else value for value in values])
        differs = pc.and_(stays[:known], pc.not_equal(saved[_VALUE], pickled[:known]))
        updated = saved.set_column(saved.column_names.index(_VALUE), _VALUE, pickled[:known])
        added = pa.table({_ID: ids[known:], _KEY: self._pickle(keys[known:]), _VALUE: pickled[known:]})
        return self.layout.changes(
            put=[updated.filter(differs), added.filter(stays[known:])], delete=[saved.filter(pc.invert(stays[:known]))]
        )


class UpdateByKey(EveryKey):
    """`updateStateByKey`."""

    def __init__(self, label: str, width: int, fn: Function) -> None:
        super().__init__("updateStateByKey", label, width)
        self._fn = fn

    def update(self, key: Any, arrived: list[Any], value: Any) -> Any:
        value = self._fn(arrived, None if value is _GONE else value)
        return _GONE if value is None else value


class ReduceWindow(EveryKey):
    """Each key's total over a window. A value is `(whether it enters, one batch's total)`."""

    def __init__(
        self, base: str, label: str, width: int, add: Function, subtract: Function, keep: Function | None
    ) -> None:
        super().__init__(base, label, width)
        self._add, self._subtract, self._keep = add, subtract, keep

    def update(self, key: Any, arrived: list[Any], value: Any) -> Any:
        if arrived:
            leaving = [part for enters, part in arrived if not enters]
            if leaving and value is not _GONE and (left := functools.reduce(self._add, leaving)) is not None:
                value = self._subtract(value, left)
            if entering := [part for enters, part in arrived if enters]:
                entered = functools.reduce(self._add, entering)
                value = entered if value is _GONE else self._add(value, entered)
        return value if value is _GONE or self._keep is None or self._keep((key, value)) else _GONE


class MapWithState(PythonState):
    """Touches only the batch's keys, and those whose time is up.

    A row is due `ttl_us` after its key's last input, and is forgotten before the input of that batch is seen.
    """

    layout = Layout(pa.schema([*_COLUMNS, (BATCH_DUE, pa.int64())]), (_ID,))

    def __init__(self, label: str, width: int, fn: Function, ttl_us: int | None) -> None:
        super().__init__("mapWithState", label, width)
        self._fn, self._ttl_us = fn, ttl_us

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        now_us, rows = task.batch.time_ms * 1000, inputs[0] if inputs else KEYED.concat([])
        expired = store.due(BATCH_DUE, now_us)
        found = store.get(pa.table({_ID: rows.ids.unique()}))
        found = found.filter(pc.fill_null(pc.greater(found[BATCH_DUE], now_us), True))
        if len(inputs) > 1:
            ids, keys, states = _initial(inputs[1])
        else:
            ids, keys, states = found[_ID].combine_chunks(), _unpickle(found[_KEY]), _unpickle(found[_VALUE])
        groups = group(rows, ids)
        keys += groups.new_keys
        states += [None] * len(groups.new_keys)
        outputs, key = [], NO_ROW
        try:
            for at, (key, values) in enumerate(zip(keys, groups.values, strict=True)):
                if values:
                    result = self._fn(key, values, states[at])
                    if not isinstance(result, tuple) or len(result) != 2:
                        raise TypeError(f"the function must return (output, state), not {type(result).__name__}")
                    output, states[at] = result
                    outputs.append(output)
        except Exception as error:
            blame(self.label, error, key)
        due = pa.repeat(pa.scalar(self._ttl_us and now_us + self._ttl_us, pa.int64()), len(keys))
        touched = pa.table({_ID: groups.ids, _KEY: self._pickle(keys), _VALUE: self._pickle(states), BATCH_DUE: due})
        stays = pa.array([state is not None for state in states], pa.bool_())
        forgotten = found.filter(pc.invert(stays[: found.num_rows]))
        return outputs, self.layout.changes(put=[touched.filter(stays)], delete=[expired, forgotten])


def _initial(rows: Keyed) -> tuple[pa.Array, list[Any], list[Any]]:
    """Ids, keys and states. Of several for one key, the first counts."""
    groups = group(rows)
    return groups.ids, groups.new_keys, [states[0] for states in groups.values]


def _unpickle(column: pa.ChunkedArray) -> list[Any]:
    return list(map(pickles.loads, column.to_numpy()))
