"""The sink behind `toDatabase`. Only the driver connects, and it publishes a batch in one transaction.

Markers are the rows of `dstream_markers`, beside the table: one for each job, table and sink. A transaction locks its
marker before it reads it, so of two drivers that publish the same batch at once, the second finds it done.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.connectors.databases.dialect import Address, SqlDialect, run
from dstream.connectors.databases.postgres import Postgres
from dstream.connectors.databases.sqlite import Sqlite
from dstream.connectors.staged import NOTHING, Rule, TransactionalSink, in_range, not_null
from dstream.core import codes
from dstream.core.secrets import scrub
from dstream.expr.database import quote, quote_all
from dstream.expr.schemas import sql_type
from dstream.graph.contracts import IS_DELETED
from dstream.graph.graph import digest

CHANGES = "_ds_changes"
MARKERS = "dstream_markers"


class TargetTable:
    """`sql` is its name as SQL, and `shown` is for messages. `key` is `None` if rows are only appended.

    A key may be null, so a table is made with a unique index and no primary key, and rows are never matched by
    `ON CONFLICT`. A row that changes is updated in place, so that the user's own further columns keep their values.
    """

    def __init__(
        self, dialect: SqlDialect, names: Sequence[str], shown: str, columns: pa.Schema, key: tuple[str, ...] | None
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
        fold, unique_keys = self._dialect.fold, self._dialect.unique_keys
        if self._key and set(map(fold, self._key)) not in (set(map(fold, key)) for key in unique_keys(db, self.sql)):
            raise codes.INCOMPATIBLE_TARGET(
                f"{self._shown} has no unique index on the stream's key.",
                f"Run: CREATE UNIQUE INDEX {quote('_'.join([self._name, *self._key, 'unique']))} ON {self.sql} "
                f"({quote_all(self._key)})",
            )
        if self._key == () and self.rows(db) > 1:
            raise codes.INCOMPATIBLE_TARGET(f"{self._shown} has several rows, and this stream has one.", "Use another.")


class DatabaseSink(TransactionalSink):
    """`namespace` is a PostgreSQL schema."""

    def __init__(
        self,
        url: Any,
        table: str,
        namespace: str | None,
        schema: pa.Schema,
        key: tuple[str, ...] | None,
        if_exists: str,
    ) -> None:
        super().__init__(schema, key, if_exists)
        self._address, self._namespace = Address(url), namespace
        self._dialect: SqlDialect = Sqlite() if self._address.backend == "sqlite" else Postgres()
        if namespace is not None and isinstance(self._dialect, Sqlite):
            raise codes.INVALID_ARGUMENT("a SQLite database has no schemas.", "Leave schema= out.")
        names = [table] if namespace is None else [namespace, table]
        self.origin, self.default_name = f"table {'.'.join(map(str, names))} of {self._address.shown}", f"table-{table}"
        self._table = TargetTable(self._dialect, names, self.origin, schema, key)
        self._target, self.rules = self._dialect.fold(table), self._table.rules
        if self._target in (MARKERS, CHANGES):
            raise codes.INVALID_NAME(f"toDatabase uses the name {table} for a table of its own.", "Use another table.")
        self._engine: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None}

    def check(self, job: str, resumed: bool) -> None:
        """It only reads, so it neither ends a running driver's transaction nor waits for a frozen one's."""
        with self._connection("cannot be used") as db:
            if self._inspect(db, job, sys.maxsize, resumed):
                self._table.inspect(db)

    def open(self, job: str, next_batch: int, resumed: bool) -> None:
        markers, ours, table = _markers(self._namespace), self._ours(job), self._table
        with self._connection("cannot be used") as db:
            self._begin(db, job, starting=True)
            markers.create(db, checkfirst=True)
            if not self._inspect(db, job, next_batch, resumed):
                table.create(db)
            self.rules = [*table.rules, *table.inspect(db)]
            if db.execute(markers.select().filter_by(**ours)).first() is None:
                db.execute(markers.insert().values(**ours, batch=NOTHING))

    def publish(self, job: str, batch: int, receipts: list[Json]) -> None:
        markers, ours = _markers(self._namespace), self._ours(job)
        remedy = f"The batch is kept: fix the table or its rows, and start the job again. {self.reset_remedy}"
        with self._connection(f"refused batch {batch}", remedy) as db:
            self._begin(db, job, starting=False)
            marker = db.execute(markers.select().filter_by(**ours).with_for_update()).first()
            if marker is None:
                raise codes.OUTPUT_MISSING(
                    f"this job's row has gone from {MARKERS}, beside {self.origin}.", "Restore it."
                )
            self.check_kept(job, marker.batch)
            if marker.batch < batch:
                (self._table.append if self.key is None else self._table.upsert)(db, self.staged(receipts))
                db.execute(markers.update().filter_by(**ours).values(batch=batch))
        self.note_published(job, batch)

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.dispose()

    def _ours(self, job: str) -> dict[str, str]:
        return {"job": job, "target": self._target, "sink": self.name}

    def _inspect(self, db: Any, job: str, next_batch: int, resumed: bool) -> bool:
        """Refuse a table that does not go with the checkpoint. Returns whether there is one."""
        from sqlalchemy import inspect

        markers, marker = _markers(self._namespace), NOTHING
        if inspect(db).has_table(MARKERS, self._namespace):
            ours = db.execute(markers.select().filter_by(job=job, target=self._target))
            marker = max((row.batch for row in ours), default=NOTHING)
        exists = bool(self._dialect.columns(db, self._table.sql))
        is_foreign = exists and not resumed and marker == NOTHING and self._table.rows(db) > 0
        self.check_start(job, next_batch, marker, is_foreign=is_foreign)
        if not exists:
            self.check_kept(job, NOTHING)
        return exists

    def _begin(self, db: Any, job: str, *, starting: bool) -> None:
        self._dialect.begin(db, f"dstream {job} {digest(self.origin, self.name)}", starting=starting)

    @contextlib.contextmanager
    def _connection(self, failed: str, remedy: str | None = None) -> Iterator[Any]:
        """Its work is committed if the block ends well."""
        from sqlalchemy.exc import DBAPIError

        try:
            engine = self._engine = self._engine or self._dialect.engine(self._address)
        except OSError as error:
            raise self.refusal(failed, str(error), None) from error
        try:
            with engine.begin() as db:
                yield db
        except (DBAPIError, engine.dialect.loaded_dbapi.Error) as error:
            cause = getattr(error, "orig", error)
            text = scrub(" ".join(str(cause).split()))
            if self._dialect.is_outage(cause):
                raise codes.SERVICE_UNAVAILABLE(f"{self.origin} is not available: {text}") from None
            raise self.refusal(failed, text, remedy) from None


@functools.cache
def _markers(namespace: str | None) -> Any:
    from sqlalchemy import BigInteger, Column, MetaData, Table, Text

    names = (Column(name, Text, primary_key=True) for name in ("job", "target", "sink"))
    return Table(MARKERS, MetaData(), *names, Column("batch", BigInteger, nullable=False), schema=namespace)
