"""Merges partial aggregates. Sums and counts, which are all that most jobs need, are added without a query."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.core.errors import blame
from dstream.core.hashing import Indices
from dstream.core.matching import Mask, expand
from dstream.expr.database import SqlError, query
from dstream.operators.aggregate.columns import GROUP, ROW
from dstream.operators.aggregate.plan import AggregateSpec

_FAN_IN = 8
_TOP_WORD_LIMIT = 10**38 >> 96


class Merger:
    """Rows of one group are merged in their given order, which is how ties fall to the earlier arrival."""

    def __init__(self, plan: AggregateSpec) -> None:
        partials = plan.partials | {name: p for members in plan.sets.values() for name, p in members.partials.items()}
        self._label = plan.label
        self._added = {column: partial.meaning for column, partial in partials.items() if partial.merge is None}
        self._queried = {column: partial.merge for column, partial in partials.items() if partial.merge}

    def fold(self, rows: pa.Table, order: Indices, begins: Mask) -> pa.Table:
        """A row for each stretch of `order`: its first one, with the partials of them all."""
        starts = np.flatnonzero(begins)
        if len(starts) == len(order):
            return rows.take(order)
        merged = {}
        try:
            for name, meaning in self._added.items():
                merged[name] = _add(rows[name].combine_chunks(), order, starts, meaning)
            if self._queried:
                parts = rows.select(list(self._queried)).take(order).append_column(GROUP, [np.cumsum(begins)])
                listed = ", ".join(f"{sql} AS {name}" for name, sql in self._queried.items())
                sql = f"SELECT {listed} FROM t GROUP BY {GROUP} ORDER BY {GROUP}"
                results = query(sql, t=parts.append_column(ROW, [np.arange(len(order))]))
                merged |= {name: results[name] for name in self._queried}
        except (SqlError, OverflowError) as error:
            blame(self._label, error)
        first = order[starts]
        columns = [merged[name] if name in merged else rows[name].take(first) for name in rows.column_names]
        return pa.table(columns, schema=rows.schema)

    def cover(self, rows: pa.Table, starts: Indices, ends: Indices) -> pa.Table:
        """A row with the partials of each range `[start, end)` of `rows`. None is empty, and they may overlap.

        Blocks of rows are merged first, and blocks of those, so a range costs the logarithm of its length.
        """
        pieces = []
        levels, offset = [rows], 0
        while (ends - starts).sum() > 2 * _FAN_IN * len(starts) + levels[-1].num_rows:
            inner_starts = np.minimum(-(-starts // _FAN_IN) * _FAN_IN, ends)
            inner_ends = np.maximum(ends // _FAN_IN * _FAN_IN, inner_starts)
            pieces += [expand(starts + offset, inner_starts + offset), expand(inner_ends + offset, ends + offset)]
            positions = np.arange(levels[-1].num_rows)
            offset += len(positions)
            levels.append(self.fold(levels[-1], positions, positions % _FAN_IN == 0))
            starts, ends = inner_starts // _FAN_IN, inner_ends // _FAN_IN
        pieces.append(expand(starts + offset, ends + offset))
        owners, positions = map(np.concatenate, zip(*pieces, strict=True))
        order = np.argsort(owners, kind="stable")
        return self.fold(pa.concat_tables(levels), positions[order], np.diff(owners[order], prepend=-1) > 0)


def _add(values: pa.Array, order: Indices, starts: Indices, meaning: str) -> pa.Array:
    """Sum each stretch as SQL does: nulls are skipped, a sum of none is null, and nothing wraps."""
    present = None
    if values.null_count:
        present = np.logical_or.reduceat(values.is_valid().to_numpy(zero_copy_only=False)[order], starts)
        values = pc.fill_null(values, pa.scalar(0, values.type))
    if pa.types.is_decimal(values.type):
        sums = _add_decimals(values, order, starts, meaning)
    elif pa.types.is_int64(values.type):
        sums = pa.array(_add_integers(values.to_numpy().take(order), starts))
    else:
        with np.errstate(all="ignore"):
            sums = pa.array(np.add.reduceat(values.to_numpy()[order], starts))
    return sums if present is None else pc.if_else(present, sums, None)


def _add_integers(values: Indices, starts: Indices) -> Indices:
    """Faster than `reduceat` on short stretches. A running total that wraps still gives the right differences."""
    totals = np.cumsum(values).take(np.append(starts[1:], len(values)) - 1)
    totals[1:] -= totals[:-1].copy()
    return totals


def _add_decimals(values: pa.Array, order: Indices, starts: Indices, meaning: str) -> pa.Array:
    """Add 128-bit integers a 32-bit word at a time, which leaves room for the carries."""
    low, high = np.frombuffer(values.buffers()[1], "<i8", 2 * len(values), 16 * values.offset).reshape(-1, 2).T
    if (high == low >> 63).all() and max(int(low.max()), -int(low.min())) * len(order) < 2**63:  # Nothing carries.
        small = _add_integers(low.take(order), starts)
        return pa.Array.from_buffers(values.type, len(starts), [None, pa.py_buffer(np.stack([small, small >> 63], 1))])
    words = np.frombuffer(values.buffers()[1], "<u4", 4 * len(values), 16 * values.offset).reshape(-1, 4)
    sums, total = np.empty((len(starts), 4), "<u4"), np.zeros(len(starts), np.int64)
    for at in range(4):
        addends = words[:, at].view("<i4") if at == 3 else words[:, at]
        total = (total >> 32) + _add_integers(addends[order].astype(np.int64), starts)
        sums[:, at] = total & 0xFFFFFFFF
    if (np.abs(total) >= _TOP_WORD_LIMIT).any():
        raise OverflowError(f"{meaning} has outgrown 38 digits; cast its argument to double")
    return pa.Array.from_buffers(values.type, len(starts), [None, pa.py_buffer(sums)])
