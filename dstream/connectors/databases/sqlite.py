"""SQLite, through Python's own `sqlite3`. Its types are few, so dates, long decimals and nested values are text."""

import os
import re
import sqlite3
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from dstream.connectors.databases.dialect import Address, SqlDialect, TableColumn, Target, chunks, run, within
from dstream.connectors.staged import Rule
from dstream.core import codes
from dstream.expr.database import json_text, quote, quote_all

_DOUBLE_DIGITS = 15
_MOST_COLUMNS = 1_999
_ROW_BYTES = 900_000_000
_PASSING_CODES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)

_AFFINITIES = {"INTEGER": "INT", "TEXT": "CHAR|CLOB|TEXT", "BLOB": "BLOB|^$", "REAL": "REAL|FLOA|DOUB", "NUMERIC": ""}
"""SQLite gives a column the first of these that its declared type matches, and converts values to it where it can."""

_KEPT_BY = {"INTEGER": ("INTEGER", "NUMERIC"), "REAL": ("REAL", "INTEGER", "NUMERIC"), "TEXT": ("TEXT",)}


class Sqlite(SqlDialect):
    """Each transaction has a connection of its own, so a file that has been replaced is noticed."""

    def engine(self, address: Address) -> Any:
        from sqlalchemy import NullPool

        os.makedirs(os.path.dirname(address.shown), exist_ok=True)
        return address.engine({"timeout": 10, "isolation_level": None}, poolclass=NullPool)

    def begin(self, db: Any, writer: str, *, starting: bool) -> None:
        run(db, "PRAGMA synchronous = EXTRA")
        run(db, "BEGIN IMMEDIATE")

    def is_outage(self, error: Any) -> bool:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF in _PASSING_CODES

    def check(self, names: Sequence[str], columns: pa.Schema) -> None:
        if len(columns) > _MOST_COLUMNS:
            raise codes.LIMIT_EXCEEDED(f"SQLite takes up to {_MOST_COLUMNS:,} columns.", "Put some in a struct.")

    def fold(self, name: str) -> str:
        return name.encode().lower().decode()  # ASCII letters only.

    def type_of(self, field: pa.Field) -> str:
        kind = field.type
        if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            return "INTEGER"
        if pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.precision <= _DOUBLE_DIGITS):
            return "REAL"
        return "BLOB" if pa.types.is_binary(kind) else "TEXT"

    def rules(self, columns: pa.Schema, key: Sequence[str]) -> list[Rule]:
        rules, sizes = [], {}
        for field in columns:
            name, kind = field.name, field.type
            if pa.types.is_floating(kind):
                rules.append(Rule([name], f"isnan({quote(name)})", f"{name} is NaN, which SQLite would store as null"))
            elif kind == pa.uint64():
                rules.append(within(field, 0, 2**63 - 1, "INTEGER"))
            elif pa.types.is_binary(kind) or pa.types.is_string(kind) or pa.types.is_nested(kind):
                length = "octet_length" if pa.types.is_binary(kind) else "strlen"
                sizes[name] = f"coalesce({length}({self._stored(field)}), 0)"
        if sizes:
            unfit = f"list_sum([{', '.join(sizes.values())}]) > {_ROW_BYTES}"
            rules.append(Rule(list(sizes), unfit, f"the row is over {_ROW_BYTES:,} bytes long"))
        return rules

    def fit(self, field: pa.Field, column: TableColumn) -> list[Rule] | None:
        never_converted = pa.types.is_temporal(field.type) or field.type in (pa.binary(), pa.null())
        return [] if never_converted or _affinity(column) in ("BLOB", *_KEPT_BY[self.type_of(field)]) else None

    def stream_type(self, column: TableColumn) -> str | None:
        return {"TEXT": "varchar", "INTEGER": "bigint"}.get(_affinity(column), "double")

    def columns(self, db: Any, target: Target) -> list[TableColumn]:
        found = run(db, f"PRAGMA table_info({target.sql})").all()
        primary = [row for row in found if row.pk]
        row_id = primary[0] if [row.type.upper() for row in primary] == ["INTEGER"] else None  # A null gets a number.
        return [
            TableColumn(
                row.name, row.type, bool(row.notnull) or row is row_id, row.dflt_value is not None or row is row_id
            )
            for row in found
        ]

    def unique_keys(self, db: Any, target: Target) -> list[set[str]]:
        table = target.sql
        indexes = run(db, f"PRAGMA index_list({table})").all()
        has_row_id_key = not any(index.origin == "pk" for index in indexes)
        keys = [{row.name for row in run(db, f"PRAGMA table_info({table})") if row.pk}] if has_row_id_key else []
        for index in (index for index in indexes if index.unique and not index.partial):
            parts = [part for part in run(db, f"PRAGMA index_xinfo({quote(index.name)})") if part.key]
            if all(part.name and part.coll == "BINARY" for part in parts):  # NOCASE would make one row of two keys.
                keys.append({part.name for part in parts})
        return keys

    def load(self, db: Any, table: str, rows: pa.Table, columns: Sequence[TableColumn | None]) -> None:
        statement = f"INSERT INTO {table} ({quote_all(rows.column_names)}) VALUES ({', '.join('?' * rows.num_columns)})"
        for chunk in chunks(rows, [self._stored(field) for field in rows.schema]):
            values = zip(*(column.to_pylist() for column in chunk.columns), strict=True)
            db.connection.driver_connection.executemany(statement, values)

    def _stored(self, field: pa.Field) -> str:
        name, kind, stored = quote(field.name), field.type, self.type_of(field)
        if pa.types.is_nested(kind):
            return json_text(name, kind)
        if getattr(kind, "tz", None):  # SQLite's date functions need the offset's minutes.
            return f"{name}::varchar || ':00'"
        if pa.types.is_decimal(kind) and stored == "REAL":
            return f"{name}::varchar::double"
        return f"{name}::varchar" if stored == "TEXT" and not pa.types.is_string(kind) else name


def _affinity(column: TableColumn) -> str:
    return next(name for name, words in _AFFINITIES.items() if re.search(words, column.type.upper()))
