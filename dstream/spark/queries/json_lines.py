"""JSON records in files. Unlike `from_json`, a string column gets any other value exactly as the file spells it."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.expr.database import SqlError
from dstream.formats.json_records import extract
from dstream.formats.records import all_begin_with, first_bytes, joined, mask, matches, slices
from dstream.spark.expressions.coercion import parts_of
from dstream.spark.expressions.records import Reader
from dstream.spark.expressions.storage import arrow_type
from dstream.spark.sql import types as T

_FLAT = (T.StringType, T.IntegralType, T.DoubleType, T.BooleanType, T.DatetimeType)
_TRAILING_COMMA = r",\s*[}\]]"
_GAP = re.compile(r"[\s,:]*")
_decode = json.JSONDecoder().raw_decode


def read(reader: Reader, texts: pa.Array) -> dict[str, pa.Array]:
    """The columns of `reader.kind`. A text may have its line ending."""
    kind = reader.kind
    assert isinstance(kind, T.StructType)
    if not reader.corrupt and all(isinstance(field.dataType, _FLAT) for field in kind):
        with contextlib.suppress(SqlError, pa.ArrowInvalid):
            return _read_flat(reader, kind, texts)
    quoted = texts = pc.ascii_rtrim(texts, "\n")
    if names := "|".join(map(re.escape, _text_names(kind))):
        doubtful = matches(texts, rf'"(?:{names})"\s*:\s*[\[{{\d-]')
        respelled = [_with_quotes(text, kind) for text in texts.filter(doubtful).to_pylist()]
        quoted = pc.replace_with_mask(texts, doubtful, pa.array(respelled, pa.string())) if respelled else texts
    columns = dict(zip(kind.names, reader.json(quoted).flatten(), strict=True))
    if reader.corrupt:
        columns[reader.corrupt] = pc.if_else(columns[reader.corrupt].is_valid(), texts, None)
    return columns


def _read_flat(reader: Reader, kind: T.StructType, texts: pa.Array) -> dict[str, pa.Array]:
    """DuckDB parses several times faster than Arrow. This raises unless each value is of its column's own type."""
    if not all_begin_with(texts, b"{") or _has_trailing_comma(texts):
        raise pa.ArrowInvalid
    columns = {}
    for field, values in zip(kind, extract(texts, kind.names, as_json=True), strict=True):
        if isinstance(field.dataType, T.StringType | T.DatetimeType):
            if ((first_bytes(values) != ord('"')) & mask(values.is_valid())).any():
                raise pa.ArrowInvalid
            has_escapes = (np.frombuffer(joined(values), np.uint8) == ord("\\")).any()
            plain = pc.binary_slice(values.view(pa.binary()), 1, -1).view(pa.string())
            values = extract(texts, [field.name], as_json=False)[0] if has_escapes else plain
        elif field.dataType == T.BooleanType() and (first_bytes(values) - ord("0") < 10).any():
            raise pa.ArrowInvalid
        is_time = isinstance(field.dataType, T.DatetimeType)
        columns[field.name] = (
            reader._times(values, field.dataType) if is_time else values.cast(arrow_type(field.dataType))
        )
    return columns


def _has_trailing_comma(texts: pa.Array) -> bool:
    """Only DuckDB allows one. Where nothing is nested, a look at the end of each line spares a search of it."""
    data = joined(texts)
    whole = slices(data, np.array([0, data.size]))
    view, ends = np.frombuffer(data, np.uint8), np.cumsum(pc.binary_length(texts).to_numpy())
    before_brace = view.take(ends - 3, mode="clip")
    is_plain = (
        len(texts) > 1 and view[-1] == ord("\n") and not ((before_brace == ord(",")) | (before_brace <= ord(" "))).any()
    )
    if is_plain and not (matches(whole, r"\]").any() or matches(whole, r"\}[^\n]").any()):
        return False
    return bool(matches(texts, _TRAILING_COMMA).any())


def _text_names(kind: T.DataType) -> Iterator[str]:
    for field in kind if isinstance(kind, T.StructType) else ():
        if (field.dataType.valueType if isinstance(field.dataType, T.MapType) else field.dataType) == T.StringType():
            yield field.name
    for part in parts_of(kind):
        yield from _text_names(part)


def _with_quotes(text: str, kind: T.DataType) -> str:
    """The record, with each value that is to be read as a string made one. If it is not valid, it stays as it is."""
    try:
        return _quoted(text.lstrip(), 0, kind)[0]
    except (ValueError, RecursionError):
        return text


def _quoted(text: str, start: int, kind: Any) -> tuple[str, int]:
    value, end = _decode(text, start)
    if kind == T.StringType() and not isinstance(value, str | None):
        return json.dumps(text[start:end]), end
    is_object = isinstance(value, dict) and isinstance(kind, T.StructType | T.MapType)
    if not (is_object or (isinstance(value, list) and isinstance(kind, T.ArrayType))):
        return text[start:end], end
    parts, at = [], _after_gap(text, start + 1)
    while at < end - 1:
        inner, key = parts_of(kind)[-1], ""
        if is_object:
            name, after = _decode(text, at)
            key, at = f"{text[at:after]}:", _after_gap(text, after)
            if isinstance(kind, T.StructType):
                inner = kind[name].dataType if name in kind.names else T.NullType()
        part, at = _quoted(text, at, inner)
        parts.append(key + part)
        at = _after_gap(text, at)
    return text[start] + ",".join(parts) + text[end - 1], end


def _after_gap(text: str, at: int) -> int:
    return gap.end() if (gap := _GAP.match(text, at)) else at
