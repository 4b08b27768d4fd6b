"""The `column=value` folders of `partitionBy`, spelled so that DuckDB, pyarrow and Spark read each value back.

Different values get different folders, and no value reaches outside its own.
"""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.sink.formats import FORMATS
from dstream.core import codes
from dstream.core.hashing import hashable
from dstream.expr.database import query, quote
from dstream.expr.schemas import find_column, sql_type

NULL = "__HIVE_DEFAULT_PARTITION__"
NAME_BYTES = 255

# A folder must not end like a data file, which globs would match, or like a temporary one, which readers skip.
_ENDING = rf"\.(?=(?:{'|'.join(format.extension for format in FORMATS.values())}|tmp)?\Z)"
_UNSAFE = re.compile(rf"[^\w.-]|{_ENDING}")
_UNSAFE_IF_CASE_FOLDS = re.compile(rf"[^a-z0-9_.-]|{_ENDING}")


def partition_columns(schema: pa.Schema, names: str | Sequence[str] | None) -> list[str]:
    """Check the columns that a user named."""
    if not (names is None or isinstance(names, str | list | tuple)):
        raise codes.INVALID_ARGUMENT(f"partitionBy takes a column name or a list of them, not {type(names).__name__}.")
    columns = [
        find_column(schema, name, "partitionBy") for name in ([names] if isinstance(names, str) else names or ())
    ]
    for column in columns:
        kind = schema.field(column).type
        if columns.count(column) > 1:
            raise codes.INVALID_ARGUMENT(f"partitionBy names {column} twice.")
        if not hashable(kind) or pa.types.is_binary(kind):
            raise codes.UNSUPPORTED_TYPE(
                f"partitionBy cannot use {column}, which is {sql_type(kind).lower()}.", "Cast it to text."
            )
        if not re.fullmatch(r"(?!_)\w[\w -]{0,49}", column):
            raise codes.INVALID_NAME(
                f"readers would skip or misread folders named after the column {column!r}.",
                "Rename it with up to 50 letters, digits, spaces, _ and -, beginning with a letter or digit.",
            )
    if len(columns) == len(schema):
        raise codes.INVALID_ARGUMENT("partitionBy takes every column, which leaves none for the files.")
    return columns


def folders_of(rows: pa.Table, columns: Sequence[str], *, case_folds: bool) -> pa.Array:
    """Each row's folders, ending in a slash; null where no folder can stand for one of its values."""
    texts = query(f"SELECT {', '.join(f'{quote(column)}::varchar' for column in columns)} FROM t", t=rows)
    unsafe, levels = _UNSAFE_IF_CASE_FOLDS if case_folds else _UNSAFE, []
    for column, values in zip(columns, texts.columns, strict=True):
        encoded = values.combine_chunks().dictionary_encode(null_encoding="encode")
        names = [_folder(column, value, unsafe) for value in encoded.dictionary.to_pylist()]
        levels.append(pa.array(names, pa.string()).take(encoded.indices))
    return pc.binary_join_element_wise(*levels, "")


def _folder(column: str, value: str | None, unsafe: re.Pattern[str]) -> str | None:
    if value is None:
        return f"{column}={NULL}/"
    if value == NULL or len(value) > NAME_BYTES:  # However it is escaped, pyarrow reads the former as null.
        return None
    name = column + "=" + unsafe.sub(lambda found: "%" + found[0].encode().hex("%").upper(), value)
    return f"{name}/" if len(name.encode()) <= NAME_BYTES else None
