"""Where a database is, and what `DatabaseSink` needs of its kind."""

import contextlib
import inspect
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from dstream.connectors.staged import Rule
from dstream.core import codes, secrets
from dstream.core.extras import need
from dstream.expr.database import query, quote, quote_all

CHANGES = "_ds_changes"
MARKERS = "dstream_markers"
TRIED = "_ds_tried"
KEYS = "_ds_keys"
NUMBER = "_ds_number"

_EXAMPLE = 'Give a path for SQLite, or a URL such as "postgresql://user@host/database".'
_EXTRAS = {"postgres": "postgres", "mysql": "mysql", "mariadb": "mysql"}
_DRIVERS = {"postgresql": ("psycopg", "postgres"), "mysql": ("pymysql", "mysql")}
_CHUNK_ROWS = 16_384


class Address:
    """`backend` is `sqlite`, `postgresql` or `mysql`, and `shown` a path or a URL without user, password or options.

    The password stays in this process: it is in no text made here, and in no pickled copy.
    """

    def __init__(self, given: Any) -> None:
        extra = next((name for start, name in _EXTRAS.items() if re.match(rf"{start}\S*://", str(given))), "sql")
        sqlalchemy = need("sqlalchemy", extra, "toDatabase")
        url = given if isinstance(given, sqlalchemy.URL) else _parse(sqlalchemy, given)
        self.backend = {"postgres": "postgresql", "mariadb": "mysql"}.get(name := url.get_backend_name(), name)
        hidden = {name: value for name, value in url.query.items() if re.search("passw|secret|(?<!ssl)_key$", name)}
        self._secrets = {**hidden, **({"password": str(url.password)} if url.password else {})}
        secrets.declare(options=self._secrets)
        if self.backend == "sqlite":
            if url.host or url.query or url.database in (None, "", ":memory:"):
                raise codes.INVALID_ARGUMENT("toDatabase needs SQLite to be a file, with no options.", _EXAMPLE)
            self.shown = os.path.abspath(os.path.expanduser(url.database))
            self.url = sqlalchemy.URL.create("sqlite", database=self.shown)
        elif self.backend in _DRIVERS:
            driver, extra = _DRIVERS[self.backend]
            library = need(driver, extra, "toDatabase")
            if self.backend == "mysql":
                _check_mysql(url, library)
            options = url.difference_update_query([*hidden, "charset"]).query
            self.url = sqlalchemy.URL.create(
                f"{self.backend}+{driver}", url.username, None, url.host, url.port, url.database, options
            )
            self.shown = str(sqlalchemy.URL.create(self.backend, host=url.host, port=url.port, database=url.database))
        else:
            raise codes.UNSUPPORTED_FEATURE(
                f"toDatabase writes to PostgreSQL, MySQL, MariaDB and SQLite, not to {self.backend}.",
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


def _check_mysql(url: Any, pymysql: Any) -> None:
    if not url.database:
        raise codes.INVALID_ARGUMENT("a MySQL URL needs a database.", 'Write it as "mysql://user@host/shop".')
    for option in sorted({*url.query} - {*inspect.signature(pymysql.Connection).parameters, "ssl_check_hostname"}):
        raise codes.INVALID_ARGUMENT(
            f"a MySQL URL cannot have the option {option}.", "Use those of pymysql.connect, such as ssl_ca."
        )


class TableColumn(NamedTuple):
    """A column of an existing table. Of a domain or an array, `type` is that of the values within."""

    name: str
    type: str
    not_null: bool
    has_default: bool
    position: int = 0
    declared: str = ""
    wide: str = ""
    """Its type without a length, a precision or a domain."""
    category: str = ""
    default: str | None = None
    generated: str | None = None
    identity: str = ""
    collate: str = ""
    is_loose: bool = False
    """Whether it takes some different texts for equal."""


class Target(NamedTuple):
    """A table, and the stream that goes there. `given` has the table's column for each of the stream's `fields`."""

    namespace: str | None
    name: str
    sql: str
    shown: str
    fields: pa.Schema
    key: tuple[str, ...] | None
    columns: Sequence[TableColumn] = ()
    given: Mapping[str, TableColumn] = {}


class Check(NamedTuple):
    """As a `Rule`, but in the server's SQL, and over the table's columns."""

    columns: set[str]
    unfit: str
    why: str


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
        """The further values that an existing column would refuse or change, or `None` if it is of the wrong kind."""

    @abstractmethod
    def stream_type(self, column: TableColumn) -> str | None:
        """For a remedy: a type of the stream's that fits the column."""

    @abstractmethod
    def columns(self, db: Any, target: Target) -> list[TableColumn]:
        """A table's columns; none if it is missing."""

    @abstractmethod
    def unique_keys(self, db: Any, target: Target) -> list[set[str]]:
        """The sets of columns by which a table's rows are indexed and told apart."""

    @abstractmethod
    def load(self, db: Any, table: str, rows: pa.Table, columns: Sequence[TableColumn | None]) -> None:
        """Insert rows in bulk, spelled for these columns of the user's table."""

    def authorized(self, db: Any, target: Target, *, reads: bool) -> contextlib.AbstractContextManager[None]:
        """Around a start: refuse a user who lacks privileges, and name them. `reads` says that rows will be counted."""
        return contextlib.nullcontext()

    def inspect(self, db: Any, target: Target) -> list[Rule]:
        """Refuse what only this database's tables can have wrong, or give rules that follow from the server."""
        return []

    def prepare(self, db: Any, target: Target, statements: Sequence[str]) -> None:
        """Refuse a table on which the server would not run these."""
        for statement in statements:
            run(db, f"EXPLAIN {statement}").all()

    def value_checks(self, field: pa.Field, column: TableColumn, *, is_key: bool) -> list[Check]:
        """What only the server can say of one value."""
        return []

    def row_checks(self, db: Any, target: Target) -> list[Check]:
        """What the table's constraints ask of a row on its own."""
        return []

    def evaluate(self, db: Any, target: Target, checks: Sequence[Check], rows: pa.Table) -> Sequence[Any]:
        """The `NUMBER` and the fault of each row that fails a check. A dialect that gives checks has this."""
        raise NotImplementedError

    def create(self, db: Any, target: Target) -> None:
        """A key may be null, so it gets a unique index and no primary key."""
        unique = f", UNIQUE ({quote_all(target.key)})" if target.key else ""
        run(db, f"CREATE TABLE {target.sql} ({self.define_like(target.fields, [None] * len(target.fields))}{unique})")

    def append(self, db: Any, target: Target, rows: pa.Table, columns: Sequence[TableColumn | None]) -> None:
        """Insert rows into the user's table."""
        self.load(db, target.sql, rows, columns)

    def define_like(self, fields: Iterable[pa.Field], columns: Sequence[TableColumn | None]) -> str:
        """Definitions of columns that hold and compare values as the user's do, without their constraints."""
        pairs = zip(fields, columns, strict=True)
        return ", ".join(f"{quote(f.name)} {self.like(f, c) if c else self.type_of(f)}" for f, c in pairs)

    def like(self, field: pa.Field, column: TableColumn) -> str:
        """The type of one of those."""
        return self.type_of(field)

    def same(self, name: str, column: TableColumn | None) -> str:
        """SQL for the rows `t` and `c` having the very same value, which an index can serve."""
        ours, theirs = f"t.{quote(name)}", f"c.{quote(name)}"
        is_loose = column is not None and column.is_loose
        return f"{ours} = {theirs}" + f" AND {self.exact(ours)} = {self.exact(theirs)}" * is_loose

    def exact(self, sql: str) -> str:
        """SQL for a text as a value that is equal to no other text's."""
        return sql

    def analyze(self, db: Any, table: str) -> None:
        """For a temporary table, or a join with it may read the whole of the user's."""
        run(db, f"ANALYZE {table}")

    def drop(self, db: Any, table: str) -> None:
        """For a temporary table."""
        run(db, f"DROP TABLE {table}")

    def delete(self, table: str, chosen: str, alike: str, same: str, valued: Sequence[str]) -> str:
        """SQL that deletes each row `t` with the `same` key as a `chosen` change `c`. Its nulls are `alike`."""
        ours, theirs = (", ".join(f"{side}.{name}" for name in valued) or "1" for side in "tc")
        return (
            f"DELETE FROM {table} AS t WHERE {alike} AND ({ours}) IN (SELECT {theirs} FROM {CHANGES} c WHERE {chosen})"
        )

    def update(self, table: str, chosen: str, same: str, names: Sequence[str]) -> str:
        """SQL that gives those rows the changes' values."""
        values = ", ".join(f"{name} = c.{name}" for name in names)
        return f"UPDATE {table} AS t SET {values} FROM {CHANGES} c WHERE {chosen} AND {same}"

    def insert(self, table: str, names: Sequence[str]) -> str:
        """SQL for an insert, up to its rows."""
        return f"INSERT INTO {table} ({quote_all(names)})"

    def shown(self, name: str) -> str:
        """A name as the user would quote it in a statement."""
        return quote(name)

    def shown_table(self, target: Target) -> str:
        """The same for the table, with its schema."""
        return ".".join(map(self.shown, filter(None, [target.namespace, target.name])))

    def index_remedy(self, target: Target) -> str:
        """For a table that has no unique index on the key."""
        key = target.key or ()
        index = self.shown("_".join([target.name, *key, "unique"])[-60:])
        return f"Run: CREATE UNIQUE INDEX {index} ON {self.shown_table(target)} ({', '.join(map(self.shown, key))})"


def mentioned(sql: str, columns: Sequence[TableColumn]) -> set[str]:
    """The columns that an expression, as the server prints it, may read."""
    names = {column.name for column in columns}
    words = re.findall(
        r"""'(?:[^']|'')*'|::\w+(?: with(?:out)? time zone)?|"((?:[^"]|"")+)"|`((?:[^`]|``)+)`|(\w+\(?|\.\*)""", sql
    )
    found = {quoted.replace('""', '"') or ticked.replace("``", "`") or bare for quoted, ticked, bare in words}
    return {*names, "the whole row"} if ".*" in found else names & found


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
