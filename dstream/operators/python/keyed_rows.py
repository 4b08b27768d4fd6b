"""Python pairs on their way to state, held as columns.

Each distinct key is encoded once, on the map side, and grouping is done on integers. No tuple or list is kept for a row
or a key, since with many keys Python's garbage collector would spend as long walking those as the job spends working.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dstream.core import pickles
from dstream.core.errors import NO_ROW, JobError, blame
from dstream.core.hashing import Indices, hash_columns, partition_of
from dstream.core.keys import encode_keys
from dstream.core.task import Task
from dstream.execution.formats import Format, members_of, pick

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
