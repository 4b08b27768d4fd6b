"""Where a database is, and what `DatabaseSink` needs of its kind."""

import contextlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from dstream.connectors.staged import Rule
from dstream.core import codes, secrets
from dstream.core.extras import need
from dstream.expr.database import query, quote

_EXAMPLE = 'Give a path for SQLite, or a URL such as "postgresql://user@host/database".'
_CHUNK_ROWS = 16_384


class Address:
    """`backend` is `sqlite` or `postgresql`, and `shown` a path or a URL without user, password or options.

    The password stays in this process: it is in no text made here, and in no pickled copy.
    """

    def __init__(self, given: Any) -> None:
        sqlalchemy = need("sqlalchemy", "postgres" if re.match(r"postgres\S*://", str(given)) else "sql", "toDatabase")
        url = given if isinstance(given, sqlalchemy.URL) else _parse(sqlalchemy, given)
        self.backend = re.sub("^postgres$", "postgresql", url.get_backend_name())
        hidden = {name: value for name, value in url.query.items() if re.search("password|secret|_key$", name)}
        self._secrets = {**hidden, **({"password": str(url.password)} if url.password else {})}
        secrets.declare(options=self._secrets)
        if self.backend == "sqlite":
            if url.host or url.query or url.database in (None, "", ":memory:"):
                raise codes.INVALID_ARGUMENT("toDatabase needs SQLite to be a file, with no options.", _EXAMPLE)
            self.shown = os.path.abspath(os.path.expanduser(url.database))
            self.url = sqlalchemy.URL.create("sqlite", database=self.shown)
        elif self.backend == "postgresql":
            need("psycopg", "postgres", "toDatabase")
            options = url.difference_update_query(hidden).query
            self.url = sqlalchemy.URL.create(
                "postgresql+psycopg", url.username, None, url.host, url.port, url.database, options
            )
            self.shown = str(sqlalchemy.URL.create("postgresql", host=url.host, port=url.port, database=url.database))
        else:
            raise codes.UNSUPPORTED_FEATURE(
                f"toDatabase writes to PostgreSQL and SQLite, not to {self.backend}.",
                "For another database, write a Sink and pass it to toSink().",
            )

    def engine(self, connect_args: dict[str, Any], **options: Any) -> Any:
        """A SQLAlchemy engine. The URL's own options win over `connect_args`."""
        import sqlalchemy

        defaults = {name: value for name, value in connect_args.items() if name not in self.url.query}
        return sqlalchemy.create_engine(self.url, connect_args={**defaults, **self._secrets}, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_secrets": {}}


def _parse(sqlalchemy: Any, given: Any) -> Any:
    """No error repeats the text, which may hold a password where it is not looked for."""
    if not isinstance(given, str | os.PathLike):
        raise codes.INVALID_ARGUMENT(f"toDatabase takes a path or a URL, not {type(given).__name__}.", _EXAMPLE)
    text = os.fspath(given)
    if not re.match(r"[\w+]{2,}:|\w+=\S* +\w+=", text):
        return sqlalchemy.URL.create("sqlite", database=text)
    with contextlib.suppress(sqlalchemy.exc.ArgumentError, ValueError):
        url = sqlalchemy.make_url(text)
        if url.host is None or not any("@" in part for part in (url.host, url.database or "", *url.query)):
            return url
    raise codes.INVALID_ARGUMENT("toDatabase cannot read its URL.", f"{_EXAMPLE} In a password, write @ as %40.")


class TableColumn(NamedTuple):
    """A column of an existing table."""

    name: str
    type: str
    not_null: bool
    has_default: bool


class SqlDialect(ABC):
    """`db` is a SQLAlchemy connection in a transaction. A `table` is SQL: quoted, with its schema."""

    @abstractmethod
    def engine(self, address: Address) -> Any:
        """An engine. Nothing connects yet."""

    @abstractmethod
    def begin(self, db: Any, writer: str, *, starting: bool) -> None:
        """The first thing in each transaction of `writer`. Those that are `starting` run one at a time."""

    @abstractmethod
    def is_outage(self, error: Any) -> bool:
        """Whether waiting may resolve this error of the database's own library."""

    @abstractmethod
    def check(self, names: Sequence[str], columns: pa.Schema) -> None:
        """Refuse a table that this database could not make, or with a name that it would change."""

    def fold(self, name: str) -> str:
        """The same text for names that this database takes for the same."""
        return name

    @abstractmethod
    def type_of(self, field: pa.Field) -> str:
        """The column type that holds a field's values."""

    @abstractmethod
    def rules(self, columns: pa.Schema, key: Sequence[str]) -> list[Rule]:
        """The values that those types do not hold."""

    @abstractmethod
    def fit(self, field: pa.Field, column: TableColumn) -> list[Rule] | None:
        """The further values that an existing column would refuse, or `None` if it would change some."""

    @abstractmethod
    def columns(self, db: Any, table: str) -> list[TableColumn]:
        """A table's columns; none if it is missing."""

    @abstractmethod
    def unique_keys(self, db: Any, table: str) -> list[set[str]]:
        """The sets of columns by which a table's rows are indexed and told apart."""

    @abstractmethod
    def load(self, db: Any, table: str, rows: pa.Table) -> None:
        """Insert rows in bulk."""


def run(db: Any, sql: str) -> Any:
    """Execute SQL as it stands, whatever `%`, `:` or `?` the names in it hold."""
    return db.exec_driver_sql(sql, execution_options={"no_parameters": True})


def chunks(rows: pa.Table, expressions: Sequence[str]) -> Iterator[pa.Table]:
    """The rows a few at a time, with each column replaced by its expression in DuckDB's SQL."""
    changed = {at: sql for at, sql in enumerate(expressions) if sql != quote(rows.column_names[at])}
    for start in range(0, rows.num_rows, _CHUNK_ROWS):
        chunk = rows.slice(start, _CHUNK_ROWS)
        computed = query(f"SELECT {', '.join(changed.values())} FROM t", t=chunk).columns if changed else []
        columns = dict(enumerate(chunk.columns)) | dict(zip(changed, computed, strict=True))
        yield pa.table(list(columns.values()), names=chunk.column_names)


def within(field: pa.Field, low: object, high: object, kind: str) -> Rule:
    """For a column of numbers that is narrower than the field."""
    unfit = f"{quote(field.name)} NOT BETWEEN {low} AND {high}"
    return Rule([field.name], unfit, f"{field.name} is out of range for a column of type {kind}")
