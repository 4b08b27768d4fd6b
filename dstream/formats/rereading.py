"""Rows back from the text that DuckDB itself has made of them. Input from elsewhere needs the readers instead."""

import pyarrow as pa

from dstream.expr.database import literal, query, quote
from dstream.expr.schemas import sql_type


def from_json(records: pa.Array | pa.ChunkedArray, schema: pa.Schema) -> pa.Table:
    """The inverse of `to_json` for each row. A key that is absent is null.

    >>> from_json(pa.array(['{"day":"2024-01-05"}']), pa.schema({"day": pa.date32()})).to_pylist()
    [{'day': datetime.date(2024, 1, 5)}]
    """
    columns = []
    for field in schema:
        pointer = literal("/" + field.name.replace("~", "~0").replace("/", "~1"))
        value = f"record {'->' if pa.types.is_nested(field.type) else '->>'} {pointer}"
        columns.append(f"({value})::{sql_type(field.type)} AS {quote(field.name)}")
    return query(f"SELECT {', '.join(columns)} FROM t", t=pa.table({"record": records}))


def from_text(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """The inverse of casting to text, for the columns that `schema` has."""
    types = {field.name: sql_type(field.type) for field in schema}
    columns = (f"{quote(name)}::{types.get(name, 'varchar')} AS {quote(name)}" for name in rows.column_names)
    return query(f"SELECT {', '.join(columns)} FROM t", t=rows)
