"""The sink behind `toDatabase`. Only the driver connects, and it publishes a batch in one transaction.

Markers are the rows of `dstream_markers`, beside the table: one for each job, table and sink. A transaction locks its
marker before it reads it, so of two drivers that publish the same batch at once, the second finds it done.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.connectors.databases import fitting, preflight
from dstream.connectors.databases.dialect import (
    CHANGES,
    KEYS,
    MARKERS,
    NUMBER,
    TRIED,
    Address,
    Check,
    SqlDialect,
    TableColumn,
    Target,
    run,
)
from dstream.connectors.databases.mysql import MySql
from dstream.connectors.databases.postgres import Postgres
from dstream.connectors.databases.sqlite import Sqlite
from dstream.connectors.staged import NOTHING, Rule, TransactionalSink, in_range, not_null, reject_unfit
from dstream.core import codes
from dstream.core.secrets import scrub
from dstream.core.task import Task
from dstream.expr.database import quote, quote_all
from dstream.expr.schemas import sql_type
from dstream.graph.contracts import IS_DELETED
from dstream.graph.graph import digest

_DIALECTS: dict[str, type[SqlDialect]] = {"sqlite": Sqlite, "postgresql": Postgres, "mysql": MySql}
_DUPLICATE = re.compile("unique constraint|duplicate entry", re.IGNORECASE)
_UNIQUE_REMEDY = (
    "If a unique value has only moved to another row, make its constraint DEFERRABLE INITIALLY DEFERRED in "
    "PostgreSQL, or a plain index in MySQL or SQLite."
)


class TargetTable:
    """`sql` is its name as SQL, and `shown` is for messages. `key` is `None` if rows are only appended.

    A key may be null, so rows are never matched by `ON CONFLICT`. A row that changes is updated in place, so that the
    user's own further columns keep their values.
    """

    target: Target
    """From `find`, at each start."""
    needs_preflight = False
    """Whether some rows can be judged only by the server."""

    def __init__(
        self, dialect: SqlDialect, names: Sequence[str], shown: str, columns: pa.Schema, key: tuple[str, ...] | None
    ) -> None:
        for name in (*names, *columns.names):
            if not isinstance(name, str) or not name or "\0" in name:
                raise codes.INVALID_NAME(f"toDatabase cannot use {name!r} as a name.")
        dialect.check([*names, *columns.names], columns)
        self.sql, self._name = ".".join(map(quote, names)), names[-1]
        self._dialect, self._shown, self._columns, self._key = dialect, shown, columns, key
        for field in columns:
            dialect.type_of(field)
        self.rules = [*dialect.rules(columns, key or ()), *(rule for field in columns for rule in in_range(field))]

    def find(self, namespace: str | None) -> Target:
        """What is known of it without the server."""
        self.target = Target(namespace, self._name, self.sql, self._shown, self._columns, self._key)
        return self.target

    def rows(self, db: Any) -> int:
        """How many rows it has, up to two."""
        return len(run(db, f"SELECT 1 FROM {self.sql} LIMIT 2").all())

    def inspect(self, db: Any) -> list[Rule]:
        """Refuse a table that would not keep the stream's rows as they are, or say which rows it would refuse."""
        dialect, columns = self._dialect, self._dialect.columns(db, self.target)
        found, given, rules = {dialect.fold(column.name): column for column in columns}, {}, []
        for field in self._columns:
            if (column := found.pop(dialect.fold(field.name), None)) is None:
                added = f"{dialect.shown(field.name)} {dialect.type_of(field)}"
                raise codes.INCOMPATIBLE_TARGET(
                    f"{self._shown} has no column {field.name!r}.",
                    f"Leave it out, or run: ALTER TABLE {dialect.shown_table(self.target)} ADD COLUMN {added}",
                )
            given[field.name] = column
            rules += [*self._fit(field, column), *[not_null(field.name)] * column.not_null]
        for column in (column for column in found.values() if column.not_null and not column.has_default):
            raise codes.INCOMPATIBLE_TARGET(
                f"{self._shown} requires column {column.name!r}, which the stream lacks.",
                "Add it to the stream, or give it a default.",
            )
        self.target = self.target._replace(columns=columns, given=given)
        rules += dialect.inspect(db, self.target)
        self._check_key(db)
        self._dry_run(db)
        return rules

    def faults(self, db: Any, parts: Iterable[pa.Table]) -> tuple[dict[int, str], set[int]]:
        """Of `numbered` rows: why the server would refuse each that it would, and which have a key it cannot hold."""
        checks, of_key = self._checks(db), self._value_checks(self._key or ())
        faults, bad_keys, keys = dict[int, str](), set[int](), []
        judged = functools.partial(preflight.faults, db, self._dialect, self.target)
        for rows in parts:
            if self._key is None:
                faults |= judged(checks, rows)
                continue
            faults |= (unfit := judged(checks, rows.filter(pc.invert(rows[IS_DELETED]))))
            deleted = pc.or_(rows[IS_DELETED], preflight.among(rows, unfit))
            bad_keys |= set(judged(of_key, rows.filter(deleted)))
            if self._has_loose_key:
                changed = rows.select([*self._key, NUMBER]).append_column(IS_DELETED, deleted)
                keys.append(changed.filter(pc.invert(preflight.among(rows, bad_keys))))
        return faults | (preflight.collisions(db, self._dialect, self.target, keys) if keys else {}), bad_keys

    def append(self, db: Any, parts: Iterable[pa.Table]) -> None:
        for rows in parts:
            self._dialect.append(db, self.target, rows, self._columns_for(rows.column_names))

    def upsert(self, db: Any, parts: Iterable[pa.Table]) -> None:
        """Apply changes that hold each key once. Deletions go first, to make room under the user's own constraints."""
        key, patterns, names = self._key or (), set[tuple[bool, ...]](), list[str]()
        for rows in parts:
            columns = [*self._columns_for(rows.column_names[:-1]), None]
            if not names:
                names = rows.column_names[:-1]
                run(db, f"CREATE TEMPORARY TABLE {CHANGES} ({self._dialect.define_like(rows.schema, columns)})")
            self._dialect.load(db, CHANGES, _bare_deletions(rows, key) if self.needs_preflight else rows, columns)
            nulls = pa.table([rows[name].is_null() for name in key], names=list(key))
            patterns |= {tuple(row.values()) for row in nulls.group_by(key).aggregate([]).to_pylist()} if key else {()}
        self._dialect.analyze(db, CHANGES)
        statements = [self._statements(names, dict(zip(key, nulls, strict=True))) for nulls in patterns]
        for kind in zip(*statements, strict=True):
            for statement in filter(None, kind):
                run(db, statement)
        self._dialect.drop(db, CHANGES)

    def _statements(self, names: Sequence[str], is_null: dict[str, bool]) -> tuple[str, str, str]:
        """For the changes whose key is null in just these places: no index serves `IS NOT DISTINCT FROM`."""
        dialect, compared = self._dialect, [name for name in is_null if not is_null[name]]
        nulls, valued = ([quote(name) for name in is_null if is_null[name] == side] for side in (True, False))
        chosen = " AND ".join([*(f"c.{n} IS NULL" for n in nulls), *(f"c.{n} IS NOT NULL" for n in valued), "1 = 1"])
        gone, stays = (f"{chosen} AND {negation}c.{quote(IS_DELETED)}" for negation in ("", "NOT "))
        alike = " AND ".join([*(f"t.{name} IS NULL" for name in nulls), "1 = 1"])
        same = " AND ".join([alike, *map(dialect.same, compared, self._columns_for(compared))])
        values = [quote(name) for name in names if name not in is_null]
        return (
            dialect.delete(self.sql, gone, alike, same, valued),
            dialect.update(self.sql, stays, same, values) if values else "",
            f"{dialect.insert(self.sql, names)} SELECT {quote_all(names)} FROM {CHANGES} c "
            f"WHERE {stays} AND NOT EXISTS (SELECT 1 FROM {self.sql} t WHERE {same})",
        )

    def _columns_for(self, names: Iterable[str]) -> list[TableColumn | None]:
        """Staged rows may have columns that the stream has lost since."""
        found = {self._dialect.fold(column.name): column for column in self.target.columns}
        return [found.get(self._dialect.fold(name)) for name in names]

    def _fit(self, field: pa.Field, column: TableColumn) -> list[Rule]:
        name, is_updated = field.name, self._key is not None and field.name not in self._key
        if column.generated or (column.identity == "a" and is_updated):
            rest = f"* EXCLUDE ({quote(name)})"
            raise codes.INCOMPATIBLE_TARGET(
                f"{self._shown} generates {name} itself.", f"Leave it out: .select({rest!r})"
            )
        if (rules := self._dialect.fit(field, column)) is not None:
            return rules
        remedy = f"Leave it out, or make the column {self._dialect.type_of(field)}."
        if cast := _cast(field, self._dialect.stream_type(column)):
            keyed = f" and pass key={list(self._key)}" if self._key and not is_updated else ""
            remedy = f"{remedy} Or cast it in the stream{keyed}: .withColumn({name!r}, {cast!r})"
        raise codes.INCOMPATIBLE_TARGET(
            f"{self._shown} has {name} as {column.declared or column.type}, which would not keep the stream's "
            f"{sql_type(field.type).lower()} values as they are.",
            remedy,
        )

    def _value_checks(self, names: Sequence[str]) -> list[Check]:
        check, given, key = self._dialect.value_checks, self.target.given, self._key or ()
        return [each for name in names for each in check(self._columns.field(name), given[name], is_key=name in key)]

    def _checks(self, db: Any) -> list[Check]:
        """Read again for each batch, since partitions come and go while a job runs."""
        return [*self._value_checks(self._columns.names), *self._dialect.row_checks(db, self.target)]

    @property
    def _has_loose_key(self) -> bool:
        return any(self.target.given[name].is_loose for name in self._key or ())

    def _dry_run(self, db: Any) -> None:
        """Have the server plan what a batch will run, so that what it would never run stops the start."""
        dialect, names, checks = self._dialect, self._columns.names, self._checks(db)
        self.needs_preflight = bool(checks) or self._has_loose_key
        blank = pa.table([pa.nulls(1, field.type) for field in self._columns], names=names)
        preflight.faults(db, dialect, self.target, checks, preflight.numbered(blank, 0))
        if self._key is None:
            nulls = ", ".join(["NULL"] * len(names))
            dialect.prepare(db, self.target, [f"{dialect.insert(self.sql, names)} VALUES ({nulls})"])
            return
        fields = self._columns.append(pa.field(IS_DELETED, pa.bool_()))
        run(db, f"CREATE TEMPORARY TABLE {CHANGES} ({dialect.define_like(fields, [*self._columns_for(names), None])})")
        statements = self._statements(names, dict.fromkeys(self._key, False))
        dialect.prepare(db, self.target, list(filter(None, statements)))
        dialect.drop(db, CHANGES)

    def _check_key(self, db: Any) -> None:
        fold, unique_keys = self._dialect.fold, self._dialect.unique_keys
        if self._key and set(map(fold, self._key)) not in (set(map(fold, k)) for k in unique_keys(db, self.target)):
            raise codes.INCOMPATIBLE_TARGET(
                f"{self._shown} has no unique index on the stream's key, ({', '.join(self._key)}).",
                f"To upsert by other columns, pass key=. {self._dialect.index_remedy(self.target)}",
            )
        if self._key == () and self.rows(db) > 1:
            raise codes.INCOMPATIBLE_TARGET(f"{self._shown} has several rows, and this stream has one.", "Use another.")


def _cast(field: pa.Field, wanted: str | None) -> str | None:
    """SQL for the field as that type, if such values can be cast to it."""
    kind, name = field.type, quote(field.name)
    if wanted == "varchar":
        return f"to_json({name})::varchar" if pa.types.is_nested(kind) else f"{name}::varchar"
    if wanted is None or (wanted.endswith("[]") != pa.types.is_list(kind) and not fitting.is_text(kind)):
        return None
    kind = kind.value_type if pa.types.is_list(kind) else kind
    numeric = bool(re.match("bigint|decimal|float|double|boolean", wanted))
    is_alike = (fitting.is_number(kind) or pa.types.is_boolean(kind)) if numeric else pa.types.is_timestamp(kind)
    return f"{name}::{wanted}" if is_alike or fitting.is_text(kind) or wanted == "varchar[]" else None


def _bare_deletions(rows: pa.Table, key: Sequence[str]) -> pa.Table:
    """Without the old values of deleted rows, which the table may never have taken."""
    kept = pa.array(np.arange(rows.num_rows), mask=np.asarray(rows[IS_DELETED]))
    columns = [rows[name] if name in (*key, IS_DELETED) else rows[name].take(kept) for name in rows.column_names]
    return pa.table(columns, names=rows.column_names)


def _table_name(table: Any, *, may_have_schema: bool) -> Any:
    """A name with a dot may be in double quotes, which says that the dot is part of it."""
    if not isinstance(table, str) or "." not in table:
        return table
    if found := re.fullmatch(r'"((?:[^"]|"")+)"', table):
        return found[1].replace('""', '"')
    if may_have_schema:
        schema, _, name = (part.strip('"') for part in table.rpartition("."))
        raise codes.INVALID_NAME(
            f"toDatabase was given the table {table!r}. Is {schema!r} its schema?",
            f"If so, pass {name!r} with schema={schema!r}. If the dot is part of its name, pass {quote(table)!r}.",
        )
    return table


class DatabaseSink(TransactionalSink):
    """`namespace` is a PostgreSQL schema, or a MySQL database."""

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
        self._dialect: SqlDialect = _DIALECTS[self._address.backend]()
        if namespace is not None and isinstance(self._dialect, Sqlite):
            raise codes.INVALID_ARGUMENT("a SQLite database has no schemas.", "Leave schema= out.")
        table = _table_name(table, may_have_schema=namespace is None and not isinstance(self._dialect, Sqlite))
        names = [table] if namespace is None else [namespace, table]
        self.origin, self.default_name = f"table {'.'.join(map(str, names))} of {self._address.shown}", f"table-{table}"
        self._table = TargetTable(self._dialect, names, self.origin, schema, key)
        self._target, self.rules = self._dialect.fold(table), self._table.rules
        if self._target in (MARKERS, CHANGES, TRIED, KEYS):
            raise codes.INVALID_NAME(f"toDatabase uses the name {table} for a table of its own.", "Use another table.")
        self._engine: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None}

    def check(self, job: str, resumed: bool) -> None:
        """It only reads, so it neither ends a running driver's transaction nor waits for a frozen one's."""
        with self._starting(resumed) as db:
            if self._inspect(db, job, sys.maxsize, resumed):
                self._table.inspect(db)

    def open(self, job: str, next_batch: int, resumed: bool) -> None:
        markers, ours, table = _markers(self._namespace), self._ours(job), self._table
        with self._starting(resumed) as db:
            self._begin(db, job, starting=True)
            markers.create(db, checkfirst=True)
            if not self._inspect(db, job, next_batch, resumed):
                self._dialect.create(db, table.target)
            self.rules = [*table.rules, *table.inspect(db)]
            if db.execute(markers.select().filter_by(**ours)).first() is None:
                db.execute(markers.insert().values(**ours, batch=NOTHING))
            if not db.execute(markers.update().filter_by(**ours).values(batch=markers.c.batch)).rowcount:
                raise codes.INCOMPATIBLE_TARGET(
                    f"this job cannot update its row in {MARKERS}, beside {self.origin}.",
                    f"Remove the policy or trigger on {MARKERS} that prevents it.",
                )

    def pre_commit(self, task: Task, receipts: list[Json]) -> tuple[list[Json], int]:
        if not self._table.needs_preflight:
            return receipts, 0

        def parts() -> Iterator[pa.Table]:
            first = 0
            for rows in self.staged(receipts):
                yield preflight.numbered(rows, first)
                first += rows.num_rows

        with self._connection(f"cannot check batch {task.batch.number}") as db:
            self._begin(db, task.batch.job, starting=False)
            faults, bad_keys = self._table.faults(db, parts())
        if not (faults or bad_keys):
            return receipts, 0
        kept, dropped = [], 0
        for receipt, rows in zip(sorted(receipts), parts(), strict=True):
            why = pa.array(map(faults.get, rows[NUMBER].to_pylist()), pa.string())
            fit = reject_unfit(task, self.default_name, rows.drop_columns([NUMBER]), self.key, why)
            fit = fit if self.key is None else fit.filter(pc.invert(preflight.among(rows, bad_keys)))
            kept.append([receipt[0], *self.stage(fit, task)[1:]])
            dropped += rows.num_rows - fit.num_rows
        return kept, dropped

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
        exists = bool(self._dialect.columns(db, self._table.target))
        is_foreign = exists and not (resumed or self.appends) and marker == NOTHING and self._table.rows(db) > 0
        self.check_start(job, next_batch, marker, is_foreign=is_foreign)
        if not exists:
            self.check_kept(job, NOTHING)
        return exists

    def _begin(self, db: Any, job: str, *, starting: bool) -> None:
        self._dialect.begin(db, f"dstream {job} {digest(self.origin, self.name)}", starting=starting)

    @contextlib.contextmanager
    def _starting(self, resumed: bool) -> Iterator[Any]:
        target, reads = self._table.find(self._namespace), not (resumed or self.appends)
        with self._connection("cannot be used") as db, self._dialect.authorized(db, target, reads=reads):
            yield db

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
            if remedy and self.key and _DUPLICATE.search(text):
                remedy = f"{_UNIQUE_REMEDY} {remedy}"
            raise self.refusal(failed, text, remedy) from None


@functools.cache
def _markers(namespace: str | None) -> Any:
    from sqlalchemy import VARCHAR, BigInteger, Column, MetaData, Table, Text

    text = Text().with_variant(VARCHAR(255, collation="utf8mb4_bin"), "mysql")
    names = (Column(name, text, primary_key=True) for name in ("job", "target", "sink"))
    batch = Column("batch", BigInteger, nullable=False)
    return Table(MARKERS, MetaData(), *names, batch, schema=namespace, mysql_engine="InnoDB")
