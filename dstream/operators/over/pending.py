"""Rows that wait for the watermark. They are soon deleted again, so a key's neighbours share one saved row."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dstream.core.columns import TIME
from dstream.core.hashing import HASH, Indices
from dstream.core.matching import Mask, column, group_rows, same_keys
from dstream.operators.aggregate.rows import assign, places
from dstream.state.layout import EVENT_DUE

PENDING_ROWS = "_ds_pending"

_MOST_ROWS = 64
"""What is left of a bundle is written again whenever some of it settles, so none may be large."""


def pending_field(columns: pa.Schema) -> pa.Field:
    """The column that holds a bundle's rows."""
    return pa.field(PENDING_ROWS, pa.list_(pa.struct([*columns, (TIME, pa.int64())])))


def bundled(rows: pa.Table, keys: Sequence[str], field: pa.Field) -> pa.Table:
    """Rows with their `HASH`, as bundles: a key, some of its rows in order of time, and when the first settles."""
    order = group_rows(rows, keys, [TIME])[0]
    begins = np.ones(len(order), bool)
    begins[1:] = ~same_keys(rows, order[1:], rows, order[:-1], keys)
    return _bundles(rows.take(order), places(begins) % _MOST_ROWS == 0, keys, field)


def split(bundles: pa.Table, keys: Sequence[str], now: int) -> tuple[pa.Table, pa.Table]:
    """The rows from before `now`, with their `HASH`, and what is left of each bundle."""
    lists = bundles[PENDING_ROWS].combine_chunks()
    owners: Indices = np.repeat(np.arange(len(lists)), lists.value_lengths().to_numpy())
    rows = pa.Table.from_struct_array(lists.flatten()).append_column(HASH, bundles[HASH].take(owners))
    waits = column(rows, TIME) >= now
    left = _bundles(rows.filter(waits), np.diff(owners[waits], prepend=-1) > 0, keys, bundles.field(PENDING_ROWS))
    return rows.filter(~waits), left


def _bundles(rows: pa.Table, begins: Mask, keys: Sequence[str], field: pa.Field) -> pa.Table:
    starts, parts = np.flatnonzero(begins), field.type.value_type
    values = pa.StructArray.from_arrays([rows[part.name].combine_chunks() for part in parts], fields=list(parts))
    lists = pa.ListArray.from_arrays(np.append(starts, len(begins)).astype(np.int32), values, field.type)
    return assign(
        rows.select([*keys, HASH]).take(starts), {PENDING_ROWS: lists, EVENT_DUE: column(rows, TIME)[starts] + 1}
    )
