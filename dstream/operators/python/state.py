"""State of Python values by Python key: `updateStateByKey`, `mapWithState`, and windows with an inverse function.

Pairs come to it as columns. Each distinct key is encoded once, on the map side, and grouping is done on integers. No
tuple or list is kept for a row or a key, since with many keys Python's garbage collector would spend as long walking
those as the job spends working.

A saved row is the key's encoding, which identifies it, with the key and the value pickled. Users' functions get values
that were just unpickled, and what they return is pickled before any later step sees it, so mutation harms nothing.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core import pickles
from dstream.core.errors import NO_ROW, JobError, blame
from dstream.core.hashing import Indices, encode_keys, hash_columns, partition_of
from dstream.core.task import Task
from dstream.execution.closures import Frozen
from dstream.execution.formats import ROWS, Format, members_of, pick
from dstream.graph.contracts import Operator, Step
from dstream.state.layout import BATCH_DUE, Layout
from dstream.state.store import Store

_ID, _KEY, _VALUE = "id", "key", "value"
_COLUMNS = [(name, pa.large_binary()) for name in (_ID, _KEY, _VALUE)]
_GONE = object()

Update = Callable[[Any, list[Any], Any], Any]

OTHER_KEYS = b"\0keys that only their own code can compare"
"""Stands for all such keys, which have no encoding. Its values are their `(key, value)` pairs."""


class Keyed(NamedTuple):
    """Row `i` is `(keys[codes[i]], values[i])`. `ids` are the keys' encodings, and may repeat."""

    ids: pa.Array
    keys: list[Any]
    codes: Indices
    values: list[Any]


class Groups(NamedTuple):
    """Distinct keys, and the values of each in order of arrival. The first ones may be known only by their `ids`."""

    ids: pa.Array
    new_keys: list[Any]
    values: Iterator[list[Any]]


def keyed(step: str, any_key: bool, task: Task, index: int, pairs: Iterable[Any]) -> Keyed:
    """One partition of `(key, value)` rows. A key with no encoding is refused, unless `any_key`."""
    numbers: dict[Any, int] = {}
    codes, values, row = [], [], NO_ROW
    try:
        for row in pairs:
            key, value = row
            codes.append(numbers.setdefault(key, len(numbers)))
            values.append(value)
    except Exception as error:
        blame(step, error, row, task.origin)
    keys = list(numbers)
    try:
        ids = encode_keys(keys)
    except JobError:
        if not any_key:
            raise
        others = [not _has_encoding(key) for key in keys]
        values = [(keys[code], value) if others[code] else value for code, value in zip(codes, values, strict=True)]
        keys = [OTHER_KEYS if is_other else key for key, is_other in zip(keys, others, strict=True)]
        ids = encode_keys(keys)
    return Keyed(ids, keys, np.array(codes, np.int64), values)


def group(rows: Keyed, known: pa.Array | None = None) -> Groups:
    """Group by key. The `known` ids, which are distinct, come first, whether or not they have rows."""
    before = 0 if known is None else len(known)
    encoded = (rows.ids if known is None else pa.concat_arrays([known, rows.ids])).dictionary_encode()
    groups = encoded.indices.to_numpy()[before:]  # Numbered in order of first appearance.
    fresh = np.flatnonzero(groups >= before)
    firsts = fresh[np.unique(groups[fresh], return_index=True)[1]]
    of_row = groups[rows.codes]
    values = pick(rows.values, np.argsort(of_row, kind="stable"))
    ends = np.cumsum(np.bincount(of_row, minlength=len(encoded.dictionary))).tolist()
    return Groups(encoded.dictionary, pick(rows.keys, firsts), map(values.__getitem__, map(slice, [0, *ends], ends)))


class KeyedRows(Format):
    """Hash-partitioned by their ids, as state is."""

    def encode(self, data: Keyed) -> bytes:
        return pickles.dumps(tuple(data))

    def decode(self, encoded: bytes) -> Keyed:
        return Keyed(*pickles.loads(encoded))

    def concat(self, parts: Sequence[Keyed]) -> Keyed:
        keys, codes, values = [], [np.zeros(0, np.int64)], []  # type: ignore[var-annotated]
        for part in parts:
            codes.append(part.codes + len(keys))
            keys += part.keys
            values += part.values
        ids = pa.concat_arrays([encode_keys([]), *(part.ids for part in parts)])
        return Keyed(ids, keys, np.concatenate(codes), values)

    def split(self, data: Keyed, num_partitions: int) -> list[Any]:
        if num_partitions == 1:
            return [data]
        targets = partition_of(hash_columns([data.ids], len(data.ids)), num_partitions)
        buckets, renumbered = [], np.zeros(len(targets), np.int64)
        keys_in, rows_in = members_of(targets, num_partitions), members_of(targets[data.codes], num_partitions)
        for keys, rows in zip(keys_in, rows_in, strict=True):
            renumbered[keys] = np.arange(len(keys))
            codes = renumbered[data.codes[rows]]
            buckets.append(Keyed(data.ids.take(keys), pick(data.keys, keys), codes, pick(data.values, rows)))
        return buckets


KEYED = KeyedRows()


def _has_encoding(key: Any) -> bool:
    try:
        encode_keys([key])
    except JobError:
        return False
    return True


class PythonState(Operator):
    """What the three share. Inputs are `Keyed`: the batch's pairs, if the parent has output, then initial states."""

    format = ROWS
    layout = Layout(pa.schema(_COLUMNS), (_ID,))

    functions: Frozen
    """The user's, which the node sets at each batch."""

    def __init__(self, default_name: str, label: str, num_partitions: int) -> None:
        self.default_name, self.label, self.num_partitions = default_name, label, num_partitions

    def view(self) -> Json:
        return {"pickled": {"key": _KEY, "value": _VALUE}}

    def _pickle(self, values: Iterable[Any]) -> pa.Array:
        try:
            return pa.array(pickles.dumps_each(values), pa.large_binary())
        except Exception as error:
            blame(f"{self.label}, whose state must be picklable,", error)


class EveryKey(PythonState):
    """Emits `(key, value)` for all keys at every batch, and writes only those whose pickle has changed.

    It visits every key anyway, so keys with no encoding can share a row: a dict, under `OTHER_KEYS`.
    """

    keeps_keys = True

    def updater(self, *functions: Any) -> Update:
        """What gives a key's next value, from the key, what has arrived and its value. `_GONE` stands for none."""
        raise NotImplementedError

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        saved = store.scan()
        ids, keys, values = _initial(inputs[1]) if len(inputs) > 1 else _unpickled(saved)
        if not inputs:
            return _pairs(ids, keys, values), None
        groups = group(inputs[0], ids)
        keys += groups.new_keys
        values += [_GONE] * len(groups.new_keys)
        update = self.updater(*self.functions.of(task))
        if (at := _place_of_others(groups.ids)) >= 0:
            keys[at], update = OTHER_KEYS, functools.partial(self._update_any, update)
        updated = self._each(update, keys, groups.values, values)
        stays = pa.array([value is not _GONE for value in updated], pa.bool_())
        return _pairs(groups.ids, keys, updated), self._changes(saved, groups.ids, keys, updated, stays)

    def _each(self, update: Update, keys: list[Any], arrivals: Iterable[Any], values: Iterable[Any]) -> list[Any]:
        updated: list[Any] = []
        try:
            for key, arrived, value in zip(keys, arrivals, values, strict=True):
                updated.append(update(key, arrived, value))
        except Exception as error:
            blame(self.label, error, keys[len(updated)])
        return updated

    def _update_any(self, update: Update, key: Any, arrived: list[Any], value: Any) -> Any:
        if key is not OTHER_KEYS:
            return update(key, arrived, value)
        known = {} if value is _GONE else value
        arrivals: dict[Any, list[Any]] = {other: [] for other in known}
        for other, item in arrived:
            arrivals.setdefault(other, []).append(item)
        updated = self._each(update, list(arrivals), arrivals.values(), (known.get(k, _GONE) for k in arrivals))
        return {other: new for other, new in zip(arrivals, updated, strict=True) if new is not _GONE} or _GONE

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

    def updater(self, *functions: Any) -> Update:
        [fn] = functions

        def update(key: Any, arrived: list[Any], value: Any) -> Any:
            value = fn(arrived, None if value is _GONE else value)
            return _GONE if value is None else value

        return update


class ReduceWindow(EveryKey):
    """Each key's total over a window. What arrives is `(whether it enters, one batch's total)`."""

    def updater(self, *functions: Any) -> Update:
        add, subtract, keep = functions

        def update(key: Any, arrived: list[Any], value: Any) -> Any:
            if arrived:
                leaving = [part for enters, part in arrived if not enters]
                if leaving and value is not _GONE and (left := functools.reduce(add, leaving)) is not None:
                    value = subtract(value, left)
                if entering := [part for enters, part in arrived if enters]:
                    entered = functools.reduce(add, entering)
                    value = entered if value is _GONE else add(value, entered)
            return value if value is _GONE or not keep or keep((key, value)) else _GONE

        return update


class MapWithState(PythonState):
    """Touches only the batch's keys, and those whose TTL has expired.

    A row is due `ttl_us` after its key's last input, and is forgotten before the input of that batch is seen.
    """

    layout = Layout(pa.schema([*_COLUMNS, (BATCH_DUE, pa.int64())]), (_ID,))

    def __init__(self, label: str, num_partitions: int, ttl_us: int | None) -> None:
        super().__init__("mapWithState", label, num_partitions)
        self._ttl_us = ttl_us

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        now_us, rows = task.batch.time_ms * 1000, inputs[0] if inputs else KEYED.concat([])
        expired = store.due(BATCH_DUE, now_us)
        found = store.get(pa.table({_ID: rows.ids.unique()}))
        found = found.filter(pc.fill_null(pc.greater(found[BATCH_DUE], now_us), True))
        ids, keys, states = _initial(inputs[1]) if len(inputs) > 1 else _unpickled(found)
        groups = group(rows, ids)
        keys += groups.new_keys
        states += [None] * len(groups.new_keys)
        [fn], outputs, key = self.functions.of(task), [], NO_ROW
        try:
            for at, (key, values) in enumerate(zip(keys, groups.values, strict=True)):
                if values:
                    result = fn(key, values, states[at])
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
    at = _place_of_others(groups.ids)
    states = [dict(reversed(given)) if index == at else given[0] for index, given in enumerate(groups.values)]
    return groups.ids, groups.new_keys, states


def _unpickled(rows: pa.Table) -> tuple[pa.Array, list[Any], list[Any]]:
    """Ids, keys and states."""
    loads = pickles.loader_of(chunk.buffers()[2] for column in (_KEY, _VALUE) for chunk in rows[column].chunks)
    keys, states = (list(map(loads, rows[column].to_numpy())) for column in (_KEY, _VALUE))
    return rows[_ID].combine_chunks(), keys, states


def _place_of_others(ids: pa.Array) -> int:
    """Where `OTHER_KEYS` is, or -1."""
    return pc.index(ids, encode_keys([OTHER_KEYS])[0]).as_py()


def _pairs(ids: pa.Array, keys: list[Any], values: list[Any]) -> Iterable[tuple[Any, Any]]:
    present, others = [value is not _GONE for value in values], {}
    if (at := _place_of_others(ids)) >= 0 and present[at]:
        present[at], others = False, values[at]
    return itertools.chain(itertools.compress(zip(keys, values, strict=True), present), others.items())
