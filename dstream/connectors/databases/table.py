"""The table that a stream is written to: making it, checking one that exists, and applying a batch's changes.

A key may be null, so a table is made with a unique index and no primary key, and rows are never matched by
`ON CONFLICT`. A row that changes is updated in place, so that the user's own further columns keep their values.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from dstream.connectors.databases.dialect import SqlDialect, run
from dstream.connectors.transactional import Rule, in_range, not_null
from dstream.core import codes
from dstream.expr.database import quote, quote_all
from dstream.expr.schemas import sql_type
from dstream.graph.contracts import IS_DELETED

CHANGES = "_ds_changes"


class TargetTable:
    """`sql` is its name as SQL, and `shown` is for messages. `key` is `None` if rows are only appended."""

    def __init__(
        self, dialect: SqlDialect, names: Sequence[str], shown: str, columns: pa.Schema, key: Sequence[str] | None
    ) -> None:
        for name in (*names, *columns.names):
            if not isinstance(name, str) or not name or "\0" in name:
                raise codes.INVALID_NAME(f"toDatabase cannot use {name!r} as a name.")
        dialect.check([*names, *columns.names], columns)
        self.sql, self._name = ".".join(map(quote, names)), names[-1]
        self._dialect, self._shown, self._columns, self._key = dialect, shown, columns, key
        self._definitions = self._define(columns)
        self.rules = [*dialect.rules(columns, key or ()), *(rule for field in columns for rule in in_range(field))]

    def create(self, db: Any) -> None:
        """Make it."""
        unique = f", UNIQUE ({quote_all(self._key)})" if self._key else ""
        run(db, f"CREATE TABLE {self.sql} ({self._definitions}{unique})")

    def rows(self, db: Any) -> int:
        """How many rows it has, up to two."""
        return len(run(db, f"SELECT 1 FROM {self.sql} LIMIT 2").all())

    def inspect(self, db: Any) -> list[Rule]:
        """Refuse a table that would not keep the stream's rows as they are, or say which rows it would refuse."""
        dialect, rules = self._dialect, []
        found = {dialect.fold(column.name): column for column in dialect.columns(db, self.sql)}
        for field in self._columns:
            if (column := found.pop(dialect.fold(field.name), None)) is None:
                raise codes.INCOMPATIBLE_TARGET(
                    f"{self._shown} has no column {field.name!r}.",
                    f"Leave it out, or run: ALTER TABLE {self.sql} ADD COLUMN {self._define([field])}",
                )
            if (fit := dialect.fit(field, column)) is None:
                raise codes.INCOMPATIBLE_TARGET(
                    f"{self._shown} has {field.name} as {column.type}, which would not keep the stream's "
                    f"{sql_type(field.type).lower()} values as they are.",
                    f"Cast it in the stream, or make the column {dialect.type_of(field)}.",
                )
            rules += [*fit, not_null(field.name)] if column.not_null else fit
        for column in (column for column in found.values() if column.not_null and not column.has_default):
            raise codes.INCOMPATIBLE_TARGET(
                f"{self._shown} requires column {column.name!r}, which the stream lacks.",
                "Add it to the stream, or give it a default.",
            )
        self._check_key(db)
        return rules

    def append(self, db: Any, parts: Iterable[pa.Table]) -> None:
        """Insert rows."""
        for rows in parts:
            self._dialect.load(db, self.sql, rows)

    def upsert(self, db: Any, parts: Iterable[pa.Table]) -> None:
        """Apply changes that hold each key once. Deletions go first, to make room under the user's own constraints."""
        key, patterns, names = self._key or (), set[tuple[bool, ...]](), list[str]()
        for rows in parts:
            if not names:
                names = rows.column_names[:-1]
                run(db, f"CREATE TEMPORARY TABLE {CHANGES} ({self._define(rows.schema)})")
            self._dialect.load(db, CHANGES, rows)
            nulls = pa.table([rows[name].is_null() for name in key], names=list(key))
            patterns |= {tuple(row.values()) for row in nulls.group_by(key).aggregate([]).to_pylist()} if key else {()}
        run(db, f"ANALYZE {CHANGES}")  # Or the planner may read the whole table.
        statements = [self._statements(names, dict(zip(key, nulls, strict=True))) for nulls in patterns]
        for kind in zip(*statements, strict=True):
            for statement in filter(None, kind):
                run(db, statement)
        run(db, f"DROP TABLE {CHANGES}")

    def _statements(self, names: Sequence[str], is_null: dict[str, bool]) -> tuple[str, str, str]:
        """For the changes whose key is null in just these places: no index serves `IS NOT DISTINCT FROM`."""
        nulls, valued = ([quote(name) for name in is_null if is_null[name] == side] for side in (True, False))
        chosen = " AND ".join([*(f"c.{n} IS NULL" for n in nulls), *(f"c.{n} IS NOT NULL" for n in valued), "1 = 1"])
        gone, stays = (f"{chosen} AND {negation}c.{quote(IS_DELETED)}" for negation in ("", "NOT "))
        alike = " AND ".join([*(f"t.{name} IS NULL" for name in nulls), "1 = 1"])
        same = " AND ".join([alike, *(f"t.{name} = c.{name}" for name in valued)])
        ours, theirs = (", ".join(f"{side}.{name}" for name in valued) or "1" for side in "tc")
        values = ", ".join(f"{quote(name)} = c.{quote(name)}" for name in names if name not in is_null)
        deleted = f"SELECT {theirs} FROM {CHANGES} c WHERE {gone}"
        return (
            f"DELETE FROM {self.sql} AS t WHERE {alike} AND ({ours}) IN ({deleted})",
            values and f"UPDATE {self.sql} AS t SET {values} FROM {CHANGES} c WHERE {stays} AND {same}",
            f"INSERT INTO {self.sql} ({quote_all(names)}) SELECT {quote_all(names)} FROM {CHANGES} c "
            f"WHERE {stays} AND NOT EXISTS (SELECT 1 FROM {self.sql} t WHERE {same})",
        )

    def _define(self, fields: Iterable[pa.Field]) -> str:
        return ", ".join(f"{quote(field.name)} {self._dialect.type_of(field)}" for field in fields)

    def _check_key(self, db: Any) -> None:
        fold = self._dialect.fold
        if self._key:
            if set(map(fold, self._key)) not in (
                set(map(fold, key)) for key in self._dialect.unique_keys(db, self.sql)
            ):
                raise codes.INCOMPATIBLE_TARGET(
                    f"{self._shown} has no unique index on the stream's key.",
                    f"Run: CREATE UNIQUE INDEX {quote('_'.join([self._name, *self._key, 'unique']))} ON {self.sql} "
                    f"({quote_all(self._key)})",
                )
        elif self._key is not None and self.rows(db) > 1:
            raise codes.INCOMPATIBLE_TARGET(f"{self._shown} has several rows, and this stream has one.", "Use another.")
