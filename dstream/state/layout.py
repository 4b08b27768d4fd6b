"""The columns of one operator's state, and which of them identify a row."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.columns import DELETED
from dstream.core.hashing import HASH, with_hash
from dstream.core.matching import group_rows

EVENT_DUE = "_ds_due_event"
BATCH_DUE = "_ds_due_batch"
"""Optional int64 columns: a row's timer, in microseconds of event time or processing (batch) time, or null."""

CLOCKS = (EVENT_DUE, BATCH_DUE)


@dataclass(frozen=True)
class Layout:
    """A row is identified by its `keys`, which are hashed, and its `subkeys`, which are ordered, null-free int64s.

    If it `widens`, it allows schema evolution: nothing is computed from its other columns, so saved rows may lack some,
    or have narrower types. They may always lack the columns that are `optional`.
    """

    schema: pa.Schema
    keys: tuple[str, ...]
    subkeys: tuple[str, ...] = ()
    widens: bool = False
    optional: frozenset[str] = frozenset()

    @cached_property
    def stored(self) -> pa.Schema:
        """The columns of a run."""
        return pa.schema([*self.schema, (HASH, pa.uint64()), (DELETED, pa.bool_())])

    @cached_property
    def empty(self) -> pa.Table:
        return self.stored.empty_table()

    @property
    def clocks(self) -> list[str]:
        """The due columns in use."""
        return [clock for clock in CLOCKS if clock in self.schema.names]

    def changes(self, put: Sequence[pa.Table] = (), delete: Sequence[pa.Table] = ()) -> pa.Table:
        """Combine rows to write and rows to remove, of which only keys and subkeys are read.

        A put beats a delete of the same row, and a later put beats an earlier one. Missing columns are null.
        """
        identity = [*self.keys, *self.subkeys, HASH]
        removed = [rows.select([name for name in identity if name in rows.column_names]) for rows in delete]
        parts = [self._mark(rows, True) for rows in removed] + [self._mark(rows, False) for rows in put]
        return pa.concat_tables(parts) if parts else self.empty

    def conform(self, rows: pa.Table) -> pa.Table:
        """Give rows exactly the `stored` columns. A run may have been written under an earlier, compatible layout."""
        if rows.schema.equals(self.stored):
            return rows
        names = set(rows.column_names)
        columns = [rows[f.name] if f.name in names else pa.nulls(rows.num_rows, f.type) for f in self.stored]
        return pa.table(
            [c if c.type == f.type else c.cast(f.type, safe=False) for c, f in zip(columns, self.stored, strict=True)],
            schema=self.stored,
        )

    def newest(self, versions: Sequence[pa.Table], *, tombstones: bool) -> pa.Table:
        """The last version of each row among tables of `stored` columns, in run order."""
        if not any(map(len, versions)):
            return self.empty
        rows = pa.concat_tables(versions)
        order, begins = group_rows(rows, self.keys, self.subkeys)
        last = order if begins.all() else order[np.append(begins[1:], True)]
        if not tombstones:
            last = last[~rows[DELETED].to_numpy()[last]]
        return rows if np.array_equal(last, np.arange(rows.num_rows)) else rows.take(last)

    def to_json(self) -> dict[str, Any]:
        schema = base64.b64encode(self.schema.serialize()).decode()
        return {"schema": schema, "keys": list(self.keys), "subkeys": list(self.subkeys)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Layout":
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(saved["schema"])))
        return cls(schema, tuple(saved["keys"]), tuple(saved["subkeys"]))

    def incompatibility(self, saved: "Layout") -> str | None:
        """Why runs written under `saved` cannot be read under this layout, if they cannot."""
        if (self.keys, self.subkeys) != (saved.keys, saved.subkeys):
            return f"is now keyed by ({', '.join(self.keys)}), but its saved state by ({', '.join(saved.keys)})"
        for field in self.schema:
            if self.widens and (field.name not in saved.schema.names or _fits(saved.schema.field(field.name), field)):
                continue
            if field.name not in saved.schema.names:
                if field.name in self.optional:
                    continue
                return f"now keeps {field.name}, which its saved state lacks"
            before = saved.schema.field(field.name).type
            widened = (
                all(map(pa.types.is_signed_integer, (before, field.type))) and before.bit_width < field.type.bit_width
            )
            if before != field.type and not widened:
                return f"now keeps {field.name} as {field.type}, but its saved state has it as {before}"
        return None

    def _mark(self, rows: pa.Table, deleted: bool) -> pa.Table:
        if HASH not in rows.column_names:
            rows = with_hash(rows, self.keys)
        if DELETED in rows.column_names:
            rows = rows.drop_columns([DELETED])
        return self.conform(rows.append_column(DELETED, pa.repeat(deleted, rows.num_rows)))


def _fits(saved: pa.Field, field: pa.Field) -> bool:
    """Whether a cast keeps the meaning of every saved value. A double may round an integer of over 15 digits."""
    before, now, types = saved.type, field.type, pa.types
    if types.is_struct(before) and types.is_struct(now):
        return all(each.name in now.names and _fits(each, now.field(each.name)) for each in before)
    if types.is_list(before) and types.is_list(now):
        return _fits(before.value_field, now.value_field)
    if types.is_map(before) and types.is_map(now):
        return before.key_type == now.key_type and _fits(before.item_field, now.item_field)
    if before == now or now == pa.string():
        kinds = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean, types.is_date)
        return before == now or any(test(before) for test in kinds)
    if types.is_integer(before) and types.is_decimal(now):
        before = pa.decimal128(20, 0)
    if types.is_decimal(before) and types.is_decimal(now):
        return bool(now.scale >= before.scale and now.precision - now.scale >= before.precision - before.scale)
    if types.is_timestamp(now):
        return now.unit == "us" and (types.is_date(before) or types.is_timestamp(before))
    return now == pa.float64() and (types.is_integer(before) or types.is_floating(before))
