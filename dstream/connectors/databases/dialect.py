"""What `DatabaseSink` needs of one kind of database."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from dstream.connectors.databases.address import Address
from dstream.connectors.transactional import Rule
from dstream.expr.database import query, quote

_CHUNK_ROWS = 16_384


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
