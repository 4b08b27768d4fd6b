"""Batch reads and writes through a JDBC URL of PostgreSQL, MySQL, MariaDB or SQLite. Only the driver connects.

As in Spark, the options `dbtable` and `query` are SQL, and go to the database as they are written.
"""

import contextlib
import datetime
import decimal
import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote, urlencode

import pyarrow as pa

from dstream.connectors.databases.dialect import Address, run
from dstream.core import codes
from dstream.core.secrets import scrub
from dstream.execution.dataset import Dataset, from_partitions
from dstream.execution.formats import TABLES
from dstream.spark.errors import IllegalArgumentException, analysis, unsupported
from dstream.spark.expressions import values as V
from dstream.spark.expressions.storage import arrow_schema, from_python, to_python
from dstream.spark.queries.options import Options
from dstream.spark.relations.actions import arrow_table
from dstream.spark.relations.relation import Relation
from dstream.spark.relations.sources import dataset_source
from dstream.spark.sql import types as T

if TYPE_CHECKING:
    from dstream.spark.sql.session import SparkSession

_TUNING = "driver batchsize fetchsize numPartitions partitionColumn lowerBound upperBound isolationLevel queryTimeout"
_DRIVER_TUNING = (
    "stringtype rewritebatchedstatements rewritebatchedinserts useunicode characterencoding allowpublickeyretrieval "
    "autoreconnect servertimezone"
)
_COLUMN_TYPES: dict[T.DataType, tuple[str, ...]] = {
    V.BOOLEAN: ("BOOLEAN", "BIT(1)", "BOOLEAN"),
    V.BYTE: ("SMALLINT", "TINYINT", "INTEGER"),
    V.SHORT: ("SMALLINT", "SMALLINT", "INTEGER"),
    V.INT: ("INTEGER",) * 3,
    V.LONG: ("BIGINT",) * 3,
    V.FLOAT: ("FLOAT4", "FLOAT", "REAL"),
    V.DOUBLE: ("FLOAT8", "DOUBLE PRECISION", "DOUBLE PRECISION"),
    V.STRING: ("TEXT", "LONGTEXT", "TEXT"),
    V.BINARY: ("BYTEA", "BLOB", "BLOB"),
    V.DATE: ("DATE",) * 3,
    V.TIMESTAMP: ("TIMESTAMP WITH TIME ZONE", "TIMESTAMP", "TIMESTAMP"),
    V.TIMESTAMP_NTZ: ("TIMESTAMP", "DATETIME", "TIMESTAMP"),
}
_BACKENDS = ("postgresql", "mysql", "sqlite")
_READ_AS = {
    r"BOOL|BIT\b|TINYINT\(1\)": V.BOOLEAN,
    r"BIGINT UNSIGNED": T.DecimalType(20, 0),
    r"BIGINT|INTEGER UNSIGNED": V.LONG,
    r"SMALLINT$|TINYINT UNSIGNED": V.SHORT,
    r"TINYINT": V.BYTE,
    r"(SMALL|MEDIUM)?INT(EGER)?\b": V.INT,
    r"DOUBLE": V.DOUBLE,
    r"REAL|FLOAT": V.FLOAT,
    r"TIMESTAMP|DATETIME": V.TIMESTAMP,
    r"DATE": V.DATE,
    r"\w*(BYTEA|BLOB|BINARY)": V.BINARY,
    r"\w*(CHAR|TEXT|JSON|UUID|ENUM)": V.STRING,
}
_PROBE, _CHUNK_ROWS = "dstream_columns", 10_000


def read(session: "SparkSession", options: Options) -> Relation:
    """A table or a query, which is read again for each action."""
    table, text = options.text("dbtable"), options.text("query")
    if (table is None) == (text is None):
        raise IllegalArgumentException("JDBC needs one of the options dbtable and query.")
    address, sql = _address(options), f"SELECT * FROM {table or f'({text}) q'}"
    with _connected(address, codes.READ_FAILED) as db:
        schema = _schema(db, table, sql)

    def rows() -> Dataset:
        with _connected(address, codes.READ_FAILED) as db:
            found = run(db, sql).all()
        columns = [
            from_python((_read(row[at], f.dataType) for row in found), f.dataType) for at, f in enumerate(schema)
        ]
        return from_partitions("jdbc", TABLES, [pa.table(columns, schema=arrow_schema(schema))])

    return dataset_source(session, schema, rows, "jdbc")


def write(relation: Relation, mode: str, options: Options) -> None:
    """All rows go in one transaction."""
    import sqlalchemy

    table, truncates, suffix = options.text("dbtable"), options.flag("truncate"), options.text("createTableOptions", "")
    if table is None:
        raise IllegalArgumentException("JDBC needs the option dbtable.")
    address, schema = _address(options), relation.schema
    kinds = [_column_type(field.dataType, address.backend) + " NOT NULL" * (not field.nullable) for field in schema]
    rows, names = arrow_table(relation), None
    with _connected(address, codes.WRITE_FAILED) as db:
        with contextlib.suppress(sqlalchemy.exc.ProgrammingError, sqlalchemy.exc.OperationalError):
            names = {name.lower(): name for name in run(db, f"SELECT * FROM {table} WHERE 1 = 0").keys()}  # noqa: SIM118
        db.rollback()
        if names is not None and mode in ("error", "ignore"):
            if mode == "error":
                raise analysis(codes.OUTPUT_EXISTS, f"The table {table} exists.", 'Use mode("append") or "overwrite".')
            return
        if address.backend == "sqlite":
            run(db, "BEGIN IMMEDIATE")
        if names is not None and mode == "overwrite":
            run(db, f"DELETE FROM {table}" if truncates else f"DROP TABLE {table}")
        quoted = db.dialect.identifier_preparer.quote_identifier
        if names is None or (mode == "overwrite" and not truncates):
            columns = (
                f"{quoted(name).replace('%%', '%')} {kind}" for name, kind in zip(schema.names, kinds, strict=True)
            )
            run(db, f"CREATE TABLE {table} ({', '.join(columns)}) {suffix}")
            names = {name.lower(): name for name in schema.names}
        for name in (name for name in schema.names if name.lower() not in names):
            raise analysis(codes.COLUMN_NOT_FOUND, f"The table {table} has no column {name}.", "Leave it out.")
        marks = ", ".join(["?" if address.backend == "sqlite" else "%s"] * len(schema))
        insert = f"INSERT INTO {table} ({', '.join(quoted(names[n.lower()]) for n in schema.names)}) VALUES ({marks})"
        for chunk in filter(len, rows.to_batches(_CHUNK_ROWS)):
            values = (_written(column, f.dataType, address.backend) for column, f in zip(chunk, schema, strict=True))
            db.exec_driver_sql(insert, list(zip(*values, strict=True)))
        db.commit()


def _address(options: Options) -> Address:
    found = re.fullmatch(r"jdbc:(sqlite|postgresql|mysql|mariadb):(.*?)(?:\?(.*))?", options.text("url", ""), re.DOTALL)
    if found is None:
        raise unsupported("this JDBC URL", "Give one of PostgreSQL, MySQL, MariaDB or SQLite as the option url.")
    given = dict(parse_qsl(found[3] or ""))
    user, password = (options.text(name, given.pop(name, "")) for name in ("user", "password"))
    given |= {name: value for name in ("sslmode", "sslrootcert") if (value := options.text(name))}
    options.finish(f"{_TUNING} {_DRIVER_TUNING}")
    if found[1] == "sqlite":
        return Address(found[2])
    idle = [name for name, value in given.items() if (name.lower(), value.lower()) == ("usessl", "false")]
    kept = {
        name: value for name, value in given.items() if name not in idle and name.lower() not in _DRIVER_TUNING.split()
    }
    login = f"{quote(user, safe='')}:{quote(password, safe='')}@" if user else ""
    return Address(f"{found[1]}://{login}{found[2].removeprefix('//')}?{urlencode(kept)}")


@contextlib.contextmanager
def _connected(address: Address, failure: Any) -> Iterator[Any]:
    import sqlalchemy

    try:
        with address.engine({}, poolclass=sqlalchemy.NullPool).connect() as db:
            yield db
    except sqlalchemy.exc.DBAPIError as error:
        raise failure(f"{address.shown}: {scrub(str(error.orig))}") from None


def _schema(db: Any, table: str | None, sql: str) -> T.StructType:
    """Only a table says which types its columns have, so a query's are copied to an empty, temporary one."""
    import sqlalchemy

    if table and re.fullmatch(r"\w+(\.\w+)?", table):
        namespace, _, name = (table.lower() if db.dialect.name == "postgresql" else table).rpartition(".")
        run(db, f"{sql} WHERE 1 = 0")
    else:
        namespace, name = "", _PROBE
        run(db, f"CREATE TEMPORARY TABLE {_PROBE} AS {sql} WHERE 1 = 0")
    columns = sqlalchemy.inspect(db).get_columns(name, namespace or None)
    return T.StructType([T.StructField(each["name"], _spark_type(each["type"], db.dialect)) for each in columns])


def _spark_type(kind: Any, dialect: Any) -> T.DataType:
    if hasattr(kind, "item_type"):
        return T.ArrayType(_spark_type(kind.item_type, dialect))
    name = type(kind).__name__ + "(1)" * (getattr(kind, "display_width", 0) == 1)
    name += " UNSIGNED" * getattr(kind, "unsigned", False)
    if name.startswith(("NUMERIC", "DECIMAL")):
        return T.DecimalType(min(kind.precision, 38), kind.scale or 0) if kind.precision else T.DecimalType(38, 18)
    if dialect.name == "sqlite" and name in ("REAL", "FLOAT"):
        return V.DOUBLE
    for pattern in (pattern for pattern in _READ_AS if re.match(pattern, name)):
        return _READ_AS[pattern]
    raise unsupported(f"a database column of the type {name}", "Cast it, in the option query.")


def _read(value: Any, kind: T.DataType) -> Any:
    """SQLite holds a time as text or as milliseconds, and MySQL a bit as a byte."""
    if value is None:
        return None
    if isinstance(kind, T.DatetimeType) and isinstance(value, str | int):
        is_text = isinstance(value, str)
        return datetime.datetime.fromisoformat(value) if is_text else datetime.datetime.fromtimestamp(value / 1000)  # type: ignore[arg-type, operator]
    if kind == V.STRING and isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(kind, T.DecimalType):
        return decimal.Decimal(str(value))
    return value not in (0, b"\0") if kind == V.BOOLEAN else float(value) if kind == V.DOUBLE else value


def _column_type(kind: T.DataType, backend: str) -> str:
    if isinstance(kind, T.DecimalType):
        return f"DECIMAL({kind.precision},{kind.scale})"
    if isinstance(kind, T.ArrayType) and backend == "postgresql":
        return f"{_column_type(kind.elementType, backend)}[]"
    if kind not in _COLUMN_TYPES:
        raise analysis(codes.UNSUPPORTED_TYPE, f"JDBC has no type for {kind.simpleString()}.", "Select its parts.")
    return _COLUMN_TYPES[kind][_BACKENDS.index(backend)]


def _written(column: pa.Array, kind: T.DataType, backend: str) -> list[Any]:
    if backend == "sqlite" and isinstance(kind, T.DatetimeType | T.DecimalType):
        return column.cast(pa.string()).to_pylist()
    return column.to_pylist() if backend == "postgresql" and kind == V.TIMESTAMP else to_python(column, kind)
