"""This process's one DuckDB database. A query has a cursor to itself, and runs on the calling thread alone."""

import contextlib
import functools
import os
import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from dstream.expr import udfs

_lock = threading.Lock()
_IDLE_STATEMENTS = 128
_FEW_OVERLOADS = 8

# Macros hide the built-in functions of the same name, so that a retried batch sees the same time.
_BATCH_TIME = "getvariable('batch_time')::timestamptz"
_CLOCK_MACROS = {
    **dict.fromkeys(["now", "get_current_timestamp", "transaction_timestamp"], _BATCH_TIME),
    **dict.fromkeys(["current_date", "today"], f"{_BATCH_TIME}::date"),
    "current_localtimestamp": f"{_BATCH_TIME}::timestamp",
    "current_localtime": f"{_BATCH_TIME}::timestamp::time",
    "get_current_time": f"{_BATCH_TIME}::timetz",
}
CLOCK_WORDS = frozenset([*_CLOCK_MACROS, "ago", "current_timestamp", "current_time", "localtime", "localtimestamp"])
"""The functions and keywords whose value is the batch's time."""

_MENTIONS_CLOCK = re.compile(rf"\b(?:{'|'.join(CLOCK_WORDS)})\b", re.IGNORECASE)


class SqlError(Exception):
    """DuckDB refused or failed a query. The message is DuckDB's, without the query's text."""


def quote(name: str) -> str:
    """A column name as SQL."""
    return '"' + name.replace('"', '""') + '"'


def quote_all(names: Sequence[str]) -> str:
    """A list of columns as SQL."""
    return ", ".join(map(quote, names))


def literal(text: str) -> str:
    """Text as an SQL constant."""
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


@contextlib.contextmanager
def cursor() -> Iterator[duckdb.DuckDBPyConnection]:
    """A private cursor, whose errors become `SqlError`."""
    with _as_sql_error(), contextlib.closing(_new_cursor()) as private:
        yield private


def query(sql: str, time_ms: int = 0, /, **tables: pa.Table) -> pa.Table:
    """Run one query over named Arrow tables, with `now()` at `time_ms`.

    >>> query("SELECT sum(v)::bigint AS total FROM t", t=pa.table({"v": [1, 2]})).to_pydict()
    {'total': [3]}
    """
    functions = udfs.signatures(sql)
    schemas = ((name, table.schema.serialize().to_pybytes()) for name, table in tables.items())
    key = (os.getpid(), sql, functions, *schemas)
    with _lock:
        at = next((at for at, (known, _) in enumerate(_idle) if known == key), None)
        statement = None if at is None else _idle.pop(at)[1]
    with _as_sql_error():
        statement = statement or _Statement(sql, functions)
        result = statement.run(time_ms, tables)
    with _lock:
        _idle.insert(0, (key, statement))
        del _idle[_IDLE_STATEMENTS:]
    return result


def json_lines(table: pa.Table, *, strict: bool = True) -> pa.ChunkedArray:
    """Each row as a JSON object. Floats that are not finite are the strings "NaN", "Infinity" and "-Infinity".

    Unless it is `strict`, they are bare, which is not JSON.

    >>> json_lines(pa.table({"NaN": [float("nan")]})).to_pylist()
    ['{"NaN":"NaN"}']
    """
    row = f"struct_pack({quote_all(table.column_names)})"
    is_plain = not strict or all(map(_is_finite, table.columns))
    sql = f"to_json({row})::varchar" if is_plain else json_text(row, pa.struct(table.schema))
    return query(f"SELECT {sql} FROM t", t=table)[0]


def json_text(sql: str, kind: pa.DataType) -> str:
    """SQL for a value of this type as JSON, spelled as by `json_lines`."""
    text = f"to_json({sql})::varchar"
    if not has_floats(kind):
        return text
    # Strings are matched too, so as to be passed over. JSON has no raw control character, so one can mark the places.
    marked = r"""regexp_replace(j, '("(?:[^"\\]|\\.)*")|(NaN|-?Infinity)', '\1' || chr(1) || '\2' || chr(1), 'g')"""
    quoted = f"""replace(replace({marked}, chr(1) || chr(1), ''), chr(1), '"')"""
    return f"list_transform([{text}], lambda j: if(contains(j, 'NaN') OR contains(j, 'Infinity'), {quoted}, j))[1]"


def has_floats(kind: pa.DataType) -> bool:
    """Whether a type is a float, or has one at any depth."""
    return pa.types.is_floating(kind) or any(has_floats(kind.field(at).type) for at in range(kind.num_fields))


def _is_finite(column: pa.ChunkedArray) -> bool:
    """Whether a quick look shows that it has no NaN or infinity."""
    if pa.types.is_float64(column.type) or pa.types.is_float32(column.type):
        return bool(pc.all(pc.is_finite(column), min_count=0).as_py())
    return not has_floats(column.type)


def describe(sql: str, /, **schemas: pa.Schema) -> pa.Schema:
    """The schema of a query's result, given those of its tables."""
    return query(sql, **{name: schema.empty_table() for name, schema in schemas.items()}).schema


def fetch(sql: str, parameters: Sequence[Any] | Mapping[str, Any] = ()) -> list[tuple[Any, ...]]:
    """The rows of a small query that reads no table."""
    with cursor() as private:
        return private.execute(sql, parameters).fetchall()


class _Scannable:
    """Shows DuckDB a plain stream. Given a table, it would load `pyarrow.dataset` and filter through that."""

    table: pa.Table = None

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.table.__arrow_c_stream__(requested_schema)


class _Statement:
    """A query to run again on other rows of the same schemas. Setting one up costs as much as a small run does."""

    def __init__(self, sql: str, functions: tuple[udfs.Signature, ...]) -> None:
        self._sql, self._cursor, self._reads_clock = sql, _new_cursor(), bool(_MENTIONS_CLOCK.search(sql))
        self._inputs: defaultdict[str, _Scannable] = defaultdict(_Scannable)
        self._relation: Any = None
        self._functions = functions

    def run(self, time_ms: int, tables: Mapping[str, pa.Table]) -> pa.Table:
        if self._reads_clock:
            micros = int(time_ms) * 1000
            self._cursor.execute(f"SET VARIABLE batch_time = make_timestamptz({micros}::bigint)").fetchall()
        for name, table in tables.items():
            self._inputs[name].table = table
        try:
            if self._relation is None:
                for name, scannable in self._inputs.items():
                    self._cursor.register(name, scannable)
                self._relation = self._bind()
            return self._relation.to_arrow_table()
        finally:
            for scannable in self._inputs.values():
                scannable.table = None

    def _bind(self) -> Any:
        """Python functions are defined in the first way that the query accepts.

        A macro for each length of `*args` takes long to make, so few are tried first. DuckDB neither moves nor folds a
        volatile call, but refuses one in `try`, in `PARTITION BY`, or behind an alias that is used.
        """
        few = tuple(function._replace(counts=function.counts[:_FEW_OVERLOADS]) for function in self._functions)
        for functions in dict.fromkeys([few, self._functions]) if few else ():
            with contextlib.suppress(duckdb.BinderException):
                return self._bind_with(functions, volatile=True)
        return self._bind_with(self._functions, volatile=False)

    def _bind_with(self, functions: Sequence[udfs.Signature], *, volatile: bool) -> Any:
        for function in functions:
            with _lock:
                _add_dispatcher(os.getpid(), function.dispatcher(volatile=volatile), function.returns, volatile)
            self._cursor.execute(function.macro(volatile=volatile)).fetchall()
        return self._cursor.sql(self._sql)


_idle: list[tuple[Hashable, _Statement]] = []
"""Statements that no thread is running, the last used first."""


@contextlib.contextmanager
def _as_sql_error() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        udfs.raise_failure()
        raise SqlError(re.sub(r"\s*\nLINE \d+:.*", "", str(error), flags=re.DOTALL).strip()) from None


def _new_cursor() -> duckdb.DuckDBPyConnection:
    with _lock:
        return _database(os.getpid()).cursor()


@functools.cache
def _add_dispatcher(pid: int, name: str, returns: str, volatile: bool) -> None:
    options: dict[str, Any] = {"type": "arrow", "null_handling": "special", "side_effects": volatile}
    _database(pid).create_function(name, udfs.dispatch, None, _database(pid).sqltype(returns), **options)


@functools.cache
def _database(pid: int) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(
        config={
            "threads": 1,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": os.path.join(tempfile.gettempdir(), f"dstream-spill-{pid}-{os.urandom(8).hex()}"),
        }
    )
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'").fetchall()
    for name, value in _CLOCK_MACROS.items():
        database.execute(f"CREATE MACRO {quote(name)}() AS {value}").fetchall()
    return database
