"""The names and types that DuckDB gives a query's columns. Arrow's types say less: a `hugeint` is a decimal there."""

import pyarrow as pa

from dstream.expr.database import query


def column_types(sql: str, macros: str = "", /, **schemas: pa.Schema) -> list[tuple[str, str]]:
    """Bind a query without running it. `macros` are statements to run first, on the same cursor.

    >>> column_types("SELECT sum(v) FROM t", t=pa.schema([("v", pa.int32())]))
    [('sum(v)', 'HUGEINT')]
    """
    found = query(f"{macros}DESCRIBE {sql}", **{name: schema.empty_table() for name, schema in schemas.items()})
    return list(zip(found["column_name"].to_pylist(), found["column_type"].to_pylist(), strict=True))
