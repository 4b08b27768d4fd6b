"""Schemas as users give them. Every stream's types are those that DuckDB returns, so a query changes none."""

import functools
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from dstream.core import codes
from dstream.core.columns import PREFIX
from dstream.expr.database import SqlError, cursor, describe, fetch, query, quote

SchemaLike: TypeAlias = str | pa.Schema

_FIELD_NAME = re.compile(r"""'[^']*'|"[^"]*"|([(,]\s*)(\w+)(?=\s+\w)""")


def parse_schema(schema: SchemaLike) -> pa.Schema:
    """Read DuckDB column text or an Arrow schema.

    >>> parse_schema("id int, tags varchar[]").types
    [DataType(int32), ListType(list<l: string>)]
    """
    if isinstance(schema, pa.Schema):
        return canonical(schema)
    if not isinstance(schema, str):
        raise codes.INVALID_SCHEMA(
            f"a schema is text or an Arrow schema, not {type(schema).__name__}.",
            'For example: "id bigint, name varchar".',
        )
    text = _FIELD_NAME.sub(_quote_if_reserved, f"STRUCT({schema.strip().rstrip(',')}\n)")
    try:
        with cursor() as private:
            fields = private.sqltype(text).children
        columns = ", ".join(f"NULL::{kind} AS {quote(name)}" for name, kind in fields)
        return canonical(describe(f"SELECT {columns}"))
    except SqlError as error:
        raise codes.INVALID_SCHEMA(
            f"cannot read the schema {schema!r}: {error}",
            """Write it like 'id bigint, name varchar, "unit price" double'.""",
        ) from None


def _quote_if_reserved(found: re.Match[str]) -> str:
    """Before a type, `end` or `order` can only be a name."""
    return found[1] + quote(found[2]) if found[2] and found[2].lower() in _reserved_words() else found[0]


@functools.cache
def _reserved_words() -> frozenset[str]:
    rows = fetch("SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category IN ('reserved', 'type_function')")
    return frozenset(word for (word,) in rows)


def canonical(schema: pa.Schema) -> pa.Schema:
    """The types that DuckDB gives back for `schema`, with categories as their values."""
    check_names(schema.names)
    plain = pa.schema([(f.name, _plain(f.type)) for f in schema])
    try:
        return describe("SELECT * FROM t", t=plain).remove_metadata()
    except SqlError as error:
        raise codes.UNSUPPORTED_TYPE(
            f"a column of ({format_schema(schema, sql=False)}) has a type that SQL lacks: {error}"
        ) from None


def _plain(kind: pa.DataType) -> pa.DataType:
    """DuckDB has no half-precision floats, at any depth."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if "halffloat" not in str(kind):
        return kind
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_plain(kind.key_type), _plain(kind.item_type))
    return pa.list_(_plain(kind.value_type)) if pa.types.is_nested(kind) else pa.float32()


def check_names(names: Sequence[str]) -> None:
    """Refuse column names that SQL could not tell apart, or that are dstream's own."""
    if not names:
        raise codes.INVALID_SCHEMA("a table needs at least one column.")
    for name, times in Counter(name.lower() for name in names).items():
        if times > 1:
            raise codes.DUPLICATE_COLUMN(f"two columns are named {name!r}, ignoring case.", "Rename one with AS.")
        if name.startswith(PREFIX) or not name:
            raise codes.INVALID_NAME(f"{name!r} cannot be a column's name: it is empty, or begins with {PREFIX}.")


@functools.lru_cache(maxsize=1024)
def sql_type(kind: pa.DataType) -> str:
    """An Arrow type as SQL.

    >>> sql_type(pa.timestamp("us"))
    'TIMESTAMP'
    """
    with cursor() as private:
        relation: duckdb.DuckDBPyRelation = private.from_arrow(
            pa.schema([("x", kind)]).empty_table().__arrow_c_stream__()
        )
        return str(relation.types[0])


def format_schema(schema: pa.Schema, *, sql: bool = True) -> str:
    """A schema as column text, for messages."""
    names = (name if re.fullmatch(r"[^\W\d]\w*", name) else quote(name) for name in schema.names)
    kinds = (sql_type(kind).lower() if sql else kind for kind in schema.types)
    return ", ".join(f"{name} {kind}" for name, kind in zip(names, kinds, strict=True))


def schema_option(schema: pa.Schema) -> str:
    """The argument that gives this schema, ready to be pasted into a job."""
    return f"schema={json.dumps(format_schema(schema), ensure_ascii=False)}"


def find_column(schema: pa.Schema, name: str, step: str) -> str:
    """The schema's own spelling of a column that a user named."""
    names = [column for column in schema.names if not column.startswith(PREFIX)]
    for column in names:
        if isinstance(name, str) and column.lower() == name.lower():
            return column
    raise codes.COLUMN_NOT_FOUND(f"{step} finds no column {name!r}.", f"The columns are: {', '.join(names)}")


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give a user's table exactly these columns, matched by name. A value that would change is an error, never cast."""
    if table.schema.equals(schema):
        return table
    if not table.num_rows:
        return schema.empty_table()
    given, columns = {name.lower(): name for name in table.column_names}, []
    for field in schema:
        if field.name.lower() not in given:
            raise codes.COLUMN_NOT_FOUND(
                f"it has no column {field.name!r}, only {', '.join(map(str, table.column_names))}."
            )
        column = table[given[field.name.lower()]]
        try:
            if pa.types.is_duration(column.type) and pa.types.is_interval(field.type):
                column = query("SELECT x FROM t", t=pa.table({"x": column}))[0]
            if column.null_count < len(column) and _loses_meaning(column.type, field.type):
                raise pa.ArrowInvalid("that cast would change values")
            columns.append(
                pa.nulls(len(column), field.type) if column.null_count == len(column) else column.cast(field.type)
            )
            if _rounds(column, columns[-1]):
                raise pa.ArrowInvalid("that cast would round values")
        except pa.ArrowException as error:
            raise codes.TYPE_MISMATCH(
                f"column {field.name!r} holds {column.type}, not {sql_type(field.type).lower()}: {error}"
            ) from None
    return pa.table(columns, schema=schema)


def _loses_meaning(given: pa.DataType, wanted: pa.DataType) -> bool:
    """Casts that Arrow calls safe, though they flatten numbers, guess a unit of time, or drop a field or the hour."""
    if pa.types.is_struct(given) and pa.types.is_struct(wanted):
        return any(f.name not in wanted.names or _loses_meaning(f.type, wanted.field(f.name).type) for f in given)
    if given.num_fields == wanted.num_fields == 1:  # Lists and maps.
        return _loses_meaning(given.field(0).type, wanted.field(0).type)
    if pa.types.is_integer(given) or pa.types.is_floating(given):
        return pa.types.is_boolean(wanted) or pa.types.is_temporal(wanted)
    if pa.types.is_temporal(given) and pa.types.is_integer(wanted):
        return True
    return pa.types.is_timestamp(given) and not (pa.types.is_timestamp(wanted) or pa.types.is_string(wanted))


def _rounds(before: pa.ChunkedArray, after: pa.ChunkedArray) -> bool:
    """Whether floats lost more than the noise in their last digits, as 1.239 does in decimal(5, 2)."""
    if not (pa.types.is_floating(before.type) and pa.types.is_decimal(after.type)):
        return False
    noise = 1e-12 if pa.types.is_float64(before.type) else 1e-6
    error = pc.abs(pc.subtract(after.cast(pa.float64()), before))
    return bool(pc.any(pc.greater(error, pc.multiply(pc.max_element_wise(pc.abs(before), 1.0), noise))).as_py())
