"""`mapPandas` and `mapArrow` on an updating stream: which row each of a function's results has come from.

A retraction must remove just what its row gave. One call for each row would show that, but is slow. So the function is
first given all the rows, and its answer is used if it shows where each result belongs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.columns import hidden, visible
from dstream.core.errors import blame
from dstream.core.frames import to_pandas
from dstream.core.hashing import Indices, hashable, with_hash
from dstream.core.task import Task
from dstream.operators.aggregate.rows import key_numbers
from dstream.operators.mapping import Mapping
from dstream.operators.results import BadResult, as_table

_INDEX = "_ds_index"


@dataclass(frozen=True)
class TracedMapping(Mapping):
    """Each result has the hidden columns of its row. With a `key`, it has that row's key too, and is its only one."""

    key: Sequence[str] | None = None

    def __call__(self, task: Task, index: int, data: Any) -> pa.Table:
        columns = pa.schema([*self.results.columns, *map(data.schema.field, hidden(data.schema))])
        try:
            return pa.concat_tables([columns.empty_table(), *self._results(task, data)])
        except Exception as error:
            blame(self.function.label, error, origin=task.origin)

    def _call(self, rows: pa.Table) -> pa.Table:
        given = rows.select(visible(rows.schema).names)
        result, whole = self._fitted(given)
        origins = _traced(given, whole) if self.key is None else _by_key(given, result, self.key)
        if origins is None:
            results = [self._fitted(given.slice(at, 1))[0] for at in range(len(given))]
            result, origins = pa.concat_tables(results), np.repeat(np.arange(len(given)), list(map(len, results)))
        for name in hidden(rows.schema):
            result = result.append_column(name, rows[name].take(origins))
        return result

    def _fitted(self, rows: pa.Table) -> tuple[pa.Table, pa.Table]:
        """The result, as the schema has it and as it came. A frame's index is named, so that it is known again."""
        function = self.function
        whole = as_table(function.fn(to_pandas(rows).rename_axis(_INDEX) if function.on_pandas else rows))
        return self._fit(whole.select([name for name in whole.column_names if name != _INDEX])), whole


def _traced(given: pa.Table, result: pa.Table) -> Indices | None:
    """By the frame's own index; or by place, if the result repeats enough of the given columns to tell rows apart."""
    if len(given) == 1 or not len(result):
        return np.zeros(len(result), np.int64)
    if _INDEX in result.column_names:
        index: Indices = result[_INDEX].to_numpy()
        return index if index.dtype.kind == "i" and ((index >= 0) & (index < len(given))).all() else None
    same = [name for name in given.column_names if name in result.column_names and _is_same(given[name], result[name])]
    keys = [name for name in same if hashable(given[name].type)]
    if len(same) == given.num_columns or (
        keys and key_numbers(keys, with_hash(given, keys))[0].max() + 1 == len(given)
    ):
        return np.arange(len(given))
    return None


def _is_same(given: pa.ChunkedArray, result: pa.ChunkedArray) -> bool:
    return bool(given.equals(result.cast(pa.string()) if pa.types.is_large_string(result.type) else result))


def _by_key(given: pa.Table, result: pa.Table, key: Sequence[str]) -> Indices:
    ours, theirs = key_numbers(key, with_hash(given, key), with_hash(result, key))
    places = np.full(len(given) + len(result), -1)
    places[ours] = np.arange(len(given))
    origins: Indices = places[theirs]
    for cause, is_bad in (("was not given", origins < 0), ("comes twice", np.bincount(theirs)[theirs] > 1)):
        if is_bad.any():
            [row] = result.select(key).slice(int(is_bad.argmax()), 1).to_pylist()
            raise BadResult(f"it has preservesKey=True, and returns the key {row}, which {cause}. Leave that out.")
    return origins
