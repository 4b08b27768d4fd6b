"""The schema that Spark infers for text, CSV and JSON, from every record."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from dstream.spark.expressions import json_values
from dstream.spark.expressions import values as V
from dstream.spark.queries.decoding import Decoder
from dstream.spark.queries.options import Options
from dstream.spark.sql import types as T

_NUMBER = r"(?i)\s*[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?\s*|NaN|-?Inf(inity)?"


def schema_of(format: str, contents: Iterable[bytes], given: Mapping[str, Any], zone: str) -> T.StructType:
    """`contents` has each file's, in UTF-8, and `given` the reader's options."""
    if format == "text":
        return T.StructType().add("value", V.STRING)
    options = Options(given, "")
    decoder = Decoder.of(format, T.StructType(), options, zone)
    files = (decoder.texts(data, is_start=False).to_pylist() for data in contents)
    if format == "csv":
        return _of_csv(decoder, files, options.flag("inferSchema"))
    as_text, corrupt = options.flag("primitivesAsString"), decoder.reader.corrupt
    values = (json_values.load(text) for texts in files for text in texts)
    rows = (
        each if isinstance(each, dict) else {corrupt: ""} if decoder.mode == "PERMISSIVE" else {} for each in values
    )
    schema = _settled(_of_json([*rows], as_text))
    return schema if isinstance(schema, T.StructType) else T.StructType()


def _of_csv(decoder: Decoder, files: Iterable[list[str]], infers: bool) -> T.StructType:
    csv, first, rows = decoder.csv, list[str](), list[list[str]]()
    assert csv is not None
    for lines in filter(None, files):
        first = first or csv.fields(lines[0])
        if not infers:
            break
        rows += map(csv.fields, lines[csv.has_header :])
    names = [name if csv.has_header and name != csv.null else "" for name in first]
    counts = Counter(map(str.lower, names))
    names = [f"{name or '_c'}{at}" if not name or counts[name.lower()] > 1 else name for at, name in enumerate(names)]
    columns = (list({row[at] for row in rows if at < len(row)} - {"", csv.null}) for at in range(len(names)))
    return T.StructType(
        [T.StructField(name, _of_texts(own, decoder)) for name, own in zip(names, columns, strict=True)]
    )


def _of_texts(texts: Sequence[str], decoder: Decoder) -> T.DataType:
    def all_match(pattern: str) -> bool:
        return bool(texts) and all(map(re.compile(pattern).fullmatch, texts))

    if all_match(r"[+-]?\d{1,38}"):
        return _whole([int(text) for text in texts], V.INT)
    if all_match(_NUMBER) or all_match("(?i)true|false"):
        return V.DOUBLE if all_match(_NUMBER) else V.BOOLEAN
    reader = decoder.reader
    spellings = {V.DATE: reader.date_format or r"\d{4}-\d\d-\d\d", V.TIMESTAMP: reader.timestamp_format or r"\d.*"}
    for kind, spelling in spellings.items():
        is_spelled = spelling in (reader.date_format, reader.timestamp_format) or all_match(spelling)
        if texts and is_spelled and not reader._times(pa.array(texts), kind).null_count:
            return kind
    return V.STRING


def _whole(numbers: Sequence[int], least: T.DataType) -> T.DataType:
    bits = max((~number if number < 0 else number).bit_length() for number in numbers)
    digits = max(20, *(len(str(abs(number))) for number in numbers))
    return least if bits < 32 else V.LONG if bits < 64 else T.DecimalType(digits, 0) if digits <= 38 else V.DOUBLE


def _of_json(values: Sequence[Any], as_text: bool) -> T.DataType:
    """The type that holds all these values of one place in the records. Where they conflict, that is a string."""
    values = [value for value in values if value is not None]
    kinds = set(map(type, values))
    if kinds == {dict}:
        names = sorted({name for value in values for name in value})
        return T.StructType([T.StructField(n, _of_json([value.get(n) for value in values], as_text)) for n in names])
    if kinds == {list}:
        return T.ArrayType(_of_json([element for value in values for element in value], as_text))
    if kinds and kinds <= {int, float} and not as_text:
        return V.DOUBLE if float in kinds else _whole(values, V.LONG)
    return V.BOOLEAN if kinds == {bool} and not as_text else V.STRING


def _settled(kind: T.DataType) -> T.DataType | None:
    """Without the structs that have no fields."""
    if isinstance(kind, T.ArrayType):
        return None if (element := _settled(kind.elementType)) is None else T.ArrayType(element)
    if not isinstance(kind, T.StructType):
        return kind
    fields = [T.StructField(f.name, own) for f in kind if f.name and (own := _settled(f.dataType)) is not None]
    return T.StructType(fields) if fields else None
