"""Rows as the keys and values of messages. Equal keys give equal bytes, in every batch and release."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.sink.formats import Json as JsonLines
from dstream.core import codes
from dstream.expr.database import query, quote, quote_all
from dstream.expr.schemas import find_column, format_schema
from dstream.graph.contracts import IS_DELETED

NULL_KEY = b"\0"
"""Stands for a null in an updating stream, since a message without a key replaces no other."""

_VALUE_TYPES = {"text": pa.string(), "bytes": pa.binary()}


class Encoder:
    """`own_key` is that of a stream that updates, and `None` for one that appends."""

    def __init__(
        self, schema: pa.Schema, format: str, key: str | Sequence[str] | None, own_key: tuple[str, ...] | None
    ) -> None:
        self.updates, self._schema, self._key = own_key is not None, schema, _key_columns(schema, key, own_key)
        self._value: str | None = None
        if format == "json":
            return
        if not isinstance(format, str) or format not in _VALUE_TYPES:
            raise codes.INVALID_ARGUMENT(f"toKafka has no format {format!r}.", "It writes json, text and bytes.")
        others = [field for field in schema if field.name not in (self._key or ())] or list(schema)
        if [field.type for field in others] != [_VALUE_TYPES[format]]:
            raise codes.INVALID_SCHEMA(
                f"toKafka with format={format!r} needs one {'varchar' if format == 'text' else 'blob'} column "
                f"besides the key, not ({format_schema(pa.schema(others))}).",
                'Make one with select(), or write them all with format="json".',
            )
        self._value = others[0].name

    @property
    def has_keys(self) -> bool:
        """Whether messages get keys."""
        return self._key is not None

    def keys(self, rows: pa.Table) -> pa.ChunkedArray:
        """One column as its text or bytes, and any other number of them as a JSON array."""
        if not self._key:
            key = pa.scalar(None if self._key is None else b"[]", pa.large_binary())
            return pa.chunked_array([pa.repeat(key, rows.num_rows)])
        keys = rows[self._key[0]]
        if len(self._key) > 1 or keys.type not in _VALUE_TYPES.values():
            sql = quote(self._key[0]) if len(self._key) == 1 else f"json_array({quote_all(self._key)})"
            keys = query(f"SELECT {sql}::varchar FROM t", t=rows.select(self._key))[0]
        keys = keys.cast(pa.large_binary())
        return pc.fill_null(keys, NULL_KEY) if self.updates else keys

    def values(self, rows: pa.Table) -> pa.ChunkedArray:
        """Null, a tombstone, for a row that is deleted."""
        shown = rows.select(self._schema.names)
        values = shown[self._value] if self._value else JsonLines(self._schema).render(shown)[0]
        values = values.cast(pa.large_binary())
        return pc.if_else(rows[IS_DELETED], pa.scalar(None, values.type), values) if self.updates else values


def _key_columns(
    schema: pa.Schema, key: str | Sequence[str] | None, own_key: tuple[str, ...] | None
) -> list[str] | None:
    if key is None:
        return None if own_key is None else list(own_key)
    listed = [key] if isinstance(key, str) else key
    if not (isinstance(listed, list | tuple) and listed and all(isinstance(name, str) for name in listed)):
        raise codes.INVALID_ARGUMENT(f"toKafka's key is a column's name or a list of names, not {key!r}.")
    names = [find_column(schema, name, "toKafka") for name in listed]
    if own_key is not None and sorted(names) != sorted(own_key):
        raise codes.MISSING_UPSERT_KEY(
            f"this stream's upsert key is ({', '.join(own_key)}), so that must be the key of its messages.",
            "Leave out key=, or call changes() first.",
        )
    return names
