"""Vectorised work on tables of state rows, which have keys, `HASH` and a `SLOT`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.hashing import HASH, Indices
from dstream.core.matching import Mask, bisect, column, group_rows
from dstream.operators.aggregate.columns import SLOT


def assign(table: pa.Table, columns: Mapping[str, Any]) -> pa.Table:
    """Replace or add columns, each given as an array or as one integer for all rows."""
    for name, values in columns.items():
        array = np.full(table.num_rows, values, np.int64) if isinstance(values, int) else values
        array = pa.array(array) if isinstance(array, np.ndarray) else array
        at = table.schema.get_field_index(name)
        table = table.append_column(name, array) if at < 0 else table.set_column(at, name, array)
    return table


def key_numbers(keys: Sequence[str], *tables: pa.Table) -> list[Indices]:
    """For each table, a number for each row, equal exactly where the keys are. They count from 0, without gaps."""
    order, begins = group_rows(pa.concat_tables([table.select([*keys, HASH]) for table in tables]), keys)
    return np.split(numbered(order, begins), np.cumsum([table.num_rows for table in tables])[:-1])


def numbered(order: Indices, begins: Mask) -> Indices:
    """The number of each row's group, given what `group_rows` returns."""
    numbers = np.empty(len(order), np.int64)
    numbers[order] = np.cumsum(begins) - 1
    return numbers


def headed(order: Indices, starts: Indices, groups: Indices) -> tuple[Indices, Mask]:
    """Put a row at the head of each of these rising `groups`, which begin at `starts` in `order`.

    Returns the new order, in which those rows count first, and which positions in it begin a group.
    """
    added = np.zeros(len(starts), np.int64)
    added[groups] = 1
    starts = starts + np.cumsum(added) - added
    longer, begins = np.empty(len(order) + len(groups), np.int64), np.zeros(len(order) + len(groups), bool)
    begins[heads := starts[groups]] = True
    longer[np.flatnonzero(~begins)], longer[heads] = order + len(groups), np.arange(len(groups))
    begins[starts] = True
    return longer, begins


def by_key(rows: pa.Table, keys: Sequence[str], *ranks: Indices) -> tuple[Indices, Mask]:
    """Order rows by key and then by `ranks`. Returns the order, and which positions in it begin a key."""
    [numbers] = key_numbers(keys, rows)
    order = np.lexsort([*ranks[::-1], numbers])
    return order, np.diff(numbers[order], prepend=-1) > 0


def places(begins: Mask) -> Indices:
    """Each position's distance from the beginning of its stretch."""
    positions = np.arange(len(begins))
    return positions - np.maximum.accumulate(np.where(begins, positions, 0))


def locate(
    rows: pa.Table,
    probes: pa.Table,
    keys: Sequence[str],
    low: Indices,
    high: Indices,
    by: str = SLOT,
    then: Sequence[str] = (),
) -> tuple[pa.Table, Indices, Indices]:
    """Sort `rows`, and find for each probe the range of them with its key and with `by` in `[low, high)`."""
    ours, theirs = key_numbers(keys, rows, probes)
    order = np.lexsort([*(column(rows, name) for name in (*then[::-1], by)), ours])
    ours, values = ours[order], column(rows, by)[order]
    starts, ends = np.searchsorted(ours, theirs), np.searchsorted(ours, theirs, "right")
    return rows.take(order), bisect(values, starts, ends, low), bisect(values, starts, ends, high)


def without_overlap(begins: Mask, low: Indices, high: Indices, step: int = 1) -> Indices:
    """New lows for inclusive ranges whose highs rise within each key, so that no two of one key overlap."""
    return np.where(begins, low, np.maximum(low, np.roll(high, 1) + step))
