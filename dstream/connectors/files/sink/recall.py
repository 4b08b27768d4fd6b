"""The rows of files that a sink has published, read back so that a replay can show how its own differ."""

from collections.abc import Iterable

import pyarrow as pa

from dstream.connectors.files.listing import folder_values
from dstream.connectors.files.sink.formats import unescaped
from dstream.core.storage import Storage
from dstream.formats.rereading import from_json, from_text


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
        rows = from_text(rows, own)
    else:
        lines = pa.array(data.split(b"\n")[:-1], pa.string())
        rows = from_json(lines, own) if name.endswith(".json") else pa.table([lines], own.names[:1])
    if values:
        typed = from_text(pa.table({column: pa.array([text], pa.string()) for column, text in values.items()}), schema)
        for column in values:
            rows = rows.append_column(column, pa.repeat(typed[column][0], rows.num_rows))
    return rows
