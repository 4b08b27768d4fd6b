"""Rows back from the text or files that were made of them, as when a replay shows how its own differ from a sink's.

Input from elsewhere needs the readers instead.
"""

from collections.abc import Iterable

import pyarrow as pa

from dstream.connectors.files.listing import folder_values
from dstream.connectors.files.sink.formats import unescaped
from dstream.core.storage import Storage
from dstream.expr.database import literal, query, quote
from dstream.expr.schemas import sql_type


def read_back(storage: Storage, names: Iterable[str], schema: pa.Schema, escaped: bool = False) -> pa.Table:
    """Text takes the types of `schema`, which are the sink's columns now. CSV may have `escaped` formulas."""
    return pa.concat_tables(_read(storage.read(name), name, schema, escaped) for name in names)


def read_lines(storage: Storage, names: Iterable[str]) -> list[str]:
    """Of files with a line for each Python row."""
    return [line for name in names for line in storage.read(name).decode(errors="backslashreplace").split("\n")[:-1]]


def _read(data: bytes, name: str, schema: pa.Schema, escaped: bool) -> pa.Table:
    import pyarrow.csv
    import pyarrow.parquet as pq

    values = folder_values(name)
    own = pa.schema([field for field in schema if field.name not in values])
    if name.endswith(".parquet"):
        rows = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    elif name.endswith(".csv"):
        types = dict.fromkeys([*own.names, *(f"'{name}" for name in own.names)], pa.string())
        texts = pyarrow.csv.ConvertOptions(
            column_types=types, null_values=[""], strings_can_be_null=True, quoted_strings_can_be_null=False
        )
        records = pyarrow.csv.ParseOptions(newlines_in_values=True)
        rows = pyarrow.csv.read_csv(pa.BufferReader(data), None, records, texts)
        if escaped:
            columns = [unescaped(column.cast(pa.string())) for column in rows.columns]
            rows = pa.table(columns, unescaped(pa.array(rows.column_names)).to_pylist())
        rows = _from_text(rows, own)
    else:
        lines = pa.array(data.split(b"\n")[:-1], pa.string())
        rows = from_json(lines, own) if name.endswith(".json") else pa.table([lines], own.names[:1])
    if values:
        typed = _from_text(pa.table({column: pa.array([text], pa.string()) for column, text in values.items()}), schema)
        for column in values:
            rows = rows.append_column(column, pa.repeat(typed[column][0], rows.num_rows))
    return rows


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


def _from_text(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """The inverse of casting to text, for the columns that `schema` has."""
    types = {field.name: sql_type(field.type) for field in schema}
    columns = (f"{quote(name)}::{types.get(name, 'varchar')} AS {quote(name)}" for name in rows.column_names)
    return query(f"SELECT {', '.join(columns)} FROM t", t=rows)
