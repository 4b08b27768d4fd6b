"""The sink behind `toDatabase`. Only the driver connects, and it publishes a batch in one transaction.

Markers are the rows of `dstream_markers`, beside the table: one for each job, table and sink. A transaction locks its
marker before it reads it, so of two drivers that publish the same batch at once, the second finds it done.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.connectors.databases.address import Address
from dstream.connectors.databases.dialect import SqlDialect
from dstream.connectors.databases.postgres import Postgres
from dstream.connectors.databases.sqlite import Sqlite
from dstream.connectors.databases.table import CHANGES, TargetTable
from dstream.connectors.transactional import NOTHING, TransactionalSink
from dstream.core import codes
from dstream.core.secrets import scrub
from dstream.graph.graph import digest

MARKERS = "dstream_markers"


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
