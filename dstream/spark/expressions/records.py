"""Reading a column of JSON or CSV text as typed values, as `from_json` and `from_csv` do.

A value of the wrong type is a null, and leaves the rest of its record standing. Arrow reads JSON that fits the schema
exactly. It refuses anything else, and then Python reads the rows around it.
"""

import base64
import contextlib
import decimal
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from dstream.spark.expressions import json_values
from dstream.spark.expressions.casts import cast
from dstream.spark.expressions.coercion import contains
from dstream.spark.expressions.evaluation import evaluate
from dstream.spark.expressions.json_values import MALFORMED
from dstream.spark.expressions.storage import BITS, arrow_type
from dstream.spark.expressions.time_patterns import read_time
from dstream.spark.expressions.values import DATE, STRING, TIMESTAMP, TIMESTAMP_NTZ, Scope, Value
from dstream.spark.sql import types as T

_TOO_FEW_FOR_ARROW = 128
_ISO_DAY = r"\d{4}-\d\d-\d\d"
_ISO_TIME = rf"{_ISO_DAY}[T ](?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{{1,6}})?"
_NOT_FINITE = {"NaN": "nan", "Infinity": "inf", "+Infinity": "inf", "+INF": "inf", "-Infinity": "-inf", "-INF": "-inf"}
_DIGITS = decimal.Context(prec=80, rounding=decimal.ROUND_HALF_UP)

Flags = np.ndarray[Any, np.dtype[np.bool_]]
Read = tuple[pa.Array, Flags, Flags]
"""The values, which of them could not be read at all, and which of them had any fault."""


@dataclass(frozen=True)
class Reader:
    """A schema and options. `corrupt` names the field that gets the text of a malformed record."""

    kind: T.DataType
    zone: str
    date_format: str | None = None
    timestamp_format: str | None = None
    ntz_format: str | None = None
    corrupt: str | None = None
    fails_fast: bool = False

    def json(self, texts: pa.Array) -> pa.Array:
        """Each text as JSON."""
        if len(texts) <= _TOO_FEW_FOR_ARROW or self.corrupt or (plain := _plain_type(self.kind)) is None:
            return self._json_by_row(texts)
        is_object = pc.fill_null(pc.and_(pc.starts_with(texts, "{"), pc.ends_with(texts, "}")), False)
        if is_object.false_count == len(texts) or not isinstance(self.kind, T.StructType):
            return self._json_by_row(texts)
        if is_object.false_count:
            parts = [self._json_by_row(texts.filter(pc.invert(is_object))), self.json(texts.filter(is_object))]
            return pa.concat_arrays(parts).take(pc.sort_indices(pc.sort_indices(is_object)))
        with contextlib.suppress(pa.ArrowInvalid):
            return self._with_times(_read_objects(texts, plain), self.kind)
        try:
            _read_objects(texts[:1], plain)
        except pa.ArrowInvalid:  # Then it is likely that no row fits, as when numbers are read as strings.
            return self._json_by_row(texts)
        return pa.concat_arrays([self.json(texts[: len(texts) // 2]), self.json(texts[len(texts) // 2 :])])

    def _with_times(self, array: pa.Array, kind: T.DataType) -> pa.Array:
        if isinstance(kind, T.DatetimeType):
            times = self._times(array, kind)
            if times.null_count > array.null_count:
                raise pa.ArrowInvalid("A time is malformed.")
            return times
        if not (isinstance(kind, T.StructType) and contains(kind, T.DatetimeType)):
            return array
        parts = [self._with_times(part, field.dataType) for part, field in zip(array.flatten(), kind, strict=True)]
        return pa.StructArray.from_arrays(parts, kind.names, mask=array.is_null())

    def _json_by_row(self, texts: pa.Array) -> pa.Array:
        has_decimals, kind = contains(self.kind, T.DecimalType), self.kind
        wraps = isinstance(kind, T.ArrayType) and isinstance(kind.elementType, T.StructType)
        values: list[Any] = []
        for text in texts.to_pylist():
            if not text or not text.strip(" \t\r\n"):
                values.append(None)
            else:
                value = json_values.load(text, decimals=has_decimals)
                values.append(MALFORMED if value is None else [value] if wraps and type(value) is dict else value)
        return self._records(texts, values)

    def csv(self, texts: pa.Array, separator: str, null: str) -> pa.Array:
        """Each text as a line of CSV."""
        assert isinstance(self.kind, T.StructType)
        fields = [
            (each.name, _csv_reader(each.dataType, bool(self.date_format)))
            for each in self.kind
            if each.name != self.corrupt
        ]
        rows = [None if text is None else _csv_tokens(text, separator) for text in texts.to_pylist()]
        values = [
            row
            and {
                name: read(token)
                for (name, read), token in zip(fields, row, strict=False)
                if token is not None and token != null
            }
            for row in rows
        ]
        return self._records(
            texts, values, np.array([row is not None and len(row or ()) != len(fields) for row in rows], bool)
        )

    def _records(self, texts: pa.Array, values: list[Any], is_misshapen: Flags | bool = False) -> pa.Array:
        array, _, is_faulty = self._read(values, self.kind)
        is_faulty = is_faulty | is_misshapen
        if self.fails_fast and is_faulty.any():
            raise ValueError(
                "[MALFORMED_RECORD_IN_PARSING] The record does not fit the schema, and the mode is FAILFAST."
            )
        if not isinstance(self.kind, T.StructType):
            return array
        parts = dict(zip(self.kind.names, array.flatten(), strict=True))
        if self.corrupt:
            parts[self.corrupt] = pc.if_else(pc.and_(pa.array(is_faulty), pc.not_equal(texts, "")), texts, None)
        return pa.StructArray.from_arrays(
            [*parts.values()], [*parts], mask=pa.array([v is None for v in values], pa.bool_())
        )

    def _read(self, values: Sequence[Any], kind: T.DataType) -> Read:
        if isinstance(kind, T.StructType):
            objects = [value if type(value) is dict else {} for value in values]
            parts = [self._read([each.get(field.name) for each in objects], field.dataType) for field in kind]
            is_absent = pa.array([type(value) is not dict for value in values], pa.bool_())
            array = pa.StructArray.from_arrays([part[0] for part in parts], kind.names, mask=is_absent)
            return _judged(array, values, np.any([part[2] for part in parts], axis=0))
        if isinstance(kind, T.ArrayType | T.MapType):
            return self._collections(values, kind)
        if isinstance(kind, T.DatetimeType):
            array = self._times(
                pa.array([json_values.as_text(v) if type(v) is str else None for v in values], pa.string()), kind
            )
            if kind == TIMESTAMP:
                micros = [v * 10**6 if type(v) is int and abs(v) < 2**63 // 10**6 else None for v in values]
                array = pc.coalesce(array, pa.array(micros, array.type))
            elif kind == DATE and self.date_format is None:
                days = [int(v) if type(v) is str and re.fullmatch(r"[+-]?\d{1,9}", v) else None for v in values]
                array = pc.coalesce(array, pa.array(days, array.type))
            return _judged(array, values)
        read = _json_reader(kind)
        return _judged(pa.array([None if value is None else read(value) for value in values], arrow_type(kind)), values)

    def _collections(self, values: Sequence[Any], kind: T.ArrayType | T.MapType) -> Read:
        """One element that cannot be read makes the whole a null."""
        shape: type = list if isinstance(kind, T.ArrayType) else dict
        groups: list[Any] = [value if type(value) is shape else shape() for value in values]
        offsets = np.cumsum([0, *map(len, groups)], dtype=np.int32)
        members = list(itertools.chain.from_iterable(groups))
        if isinstance(kind, T.ArrayType):
            items, is_lost, is_faulty = self._read(members, kind.elementType)
        else:
            items, is_lost, is_faulty = self._read([item for each in groups for item in each.values()], kind.valueType)

        def in_any(flags: Flags) -> Any:
            return np.diff(np.concatenate([[0], np.cumsum(flags)])[offsets]) > 0

        mask = pa.array(in_any(is_lost) | np.array([type(value) is not shape for value in values], bool))
        if isinstance(kind, T.ArrayType):
            array = pa.ListArray.from_arrays(offsets, items, mask=mask)
        else:
            keys = pa.array(map(json_values.as_text, members), pa.string())
            array = pa.MapArray.from_arrays(offsets, keys, items, mask=mask)
        return _judged(array, values, in_any(is_faulty))

    def time_value(self, kind: T.DataType) -> Value:
        """What reads the column `s` as this kind of time."""
        return _time_value(kind.simpleString(), self._pattern(kind), self.zone)

    def _pattern(self, kind: T.DataType) -> str | None:
        return self.date_format if kind == DATE else self.timestamp_format if kind == TIMESTAMP else self.ntz_format

    def _times(self, texts: pa.Array, kind: T.DataType) -> pa.Array:
        """A query has a cost of its own, which Arrow saves where all the times are in one of ISO's forms."""
        forms = [(_ISO_DAY, pa.date32())] if kind == DATE else []
        forms += [(f"{_ISO_TIME}(?:Z|[+-](?:0\\d|1[0-7]):[0-5]\\d)", arrow_type(kind))] * (kind == TIMESTAMP)
        if kind == TIMESTAMP_NTZ or (kind == TIMESTAMP and self.zone in ("UTC", "Etc/UTC")):
            forms.append((_ISO_TIME, pa.timestamp("us")))
        for form, read_as in forms if self._pattern(kind) is None else ():
            if pc.all(pc.match_substring_regex(texts, f"^{form}$"), min_count=0).as_py():
                with contextlib.suppress(pa.ArrowInvalid):
                    return texts.cast(read_as).cast(arrow_type(kind))
        return evaluate([self.time_value(kind)], pa.table({"s": texts}))[0].combine_chunks()


@functools.lru_cache(64)
def _time_value(name: str, pattern: str | None, zone: str) -> Value:
    kind = {each.simpleString(): each for each in (DATE, TIMESTAMP, TIMESTAMP_NTZ)}[name]
    if pattern is None:
        unzoned = r"if(regexp_matches(s, ':[\d.]+\s*[^\s\d.:]'), NULL, s)"
        return cast(Value(unzoned if kind == TIMESTAMP_NTZ else "s", STRING), kind, Scope(timezone=zone), safe=True)
    sql = read_time("s", pattern, zone if kind == TIMESTAMP else None)
    return Value(f"CAST({sql} AS DATE)" if kind == DATE else sql, kind)


def _judged(array: pa.Array, values: Sequence[Any], has_faulty_part: Any = False) -> Read:
    is_lost = array.is_null().to_numpy(zero_copy_only=False)
    if array.null_count:
        is_lost = is_lost & np.array([value is not None for value in values], bool)
    return array, is_lost, is_lost | has_faulty_part


def _plain_type(kind: T.DataType) -> pa.DataType | None:
    """The type as which Arrow reads it just as Spark does, with times as text. None if there is none."""
    if isinstance(kind, T.StructType):
        parts = [_plain_type(field.dataType) for field in kind]
        return None if None in parts else pa.struct(zip(kind.names, parts, strict=True))
    if isinstance(kind, T.ArrayType):
        element = None if contains(kind, T.DatetimeType) else _plain_type(kind.elementType)
        return None if element is None else pa.list_(element)
    if isinstance(kind, T.DatetimeType):
        return pa.string()
    is_plain = isinstance(kind, T.StringType | T.BooleanType | T.IntegralType | T.FloatType | T.DoubleType)
    return arrow_type(kind) if is_plain else None


def _read_objects(texts: pa.Array, kind: pa.StructType) -> pa.Array:
    """Each text starts and ends with a brace, so none runs on into the next, and the count shows one with two."""
    lines = pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts.cast(pa.string())), "\n")[0].as_buffer()
    table = pyarrow.json.read_json(
        pa.BufferReader(lines),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
        pyarrow.json.ParseOptions(pa.schema(kind), unexpected_field_behavior="ignore"),
    )
    table.validate(full=True)
    if len(table) != len(texts):
        raise pa.ArrowInvalid("A text has several objects.")
    if not all(map(_is_finite, table.columns)):
        raise pa.ArrowInvalid("Arrow has spellings of NaN and infinity that Spark refuses.")
    return table.to_struct_array().combine_chunks()


def _is_finite(column: pa.ChunkedArray) -> bool:
    if pa.types.is_struct(column.type):
        return all(map(_is_finite, column.flatten()))
    if pa.types.is_list(column.type):
        return _is_finite(pc.list_flatten(column))
    return not pa.types.is_floating(column.type) or pc.all(pc.is_finite(column), min_count=0).as_py()


def _json_reader(kind: T.DataType) -> Callable[[Any], Any]:
    """What gives the value to store for one of JSON's, or None."""
    if isinstance(kind, T.StringType):
        return json_values.as_text
    if isinstance(kind, T.ByteType):  # Spark takes an unsigned byte too.
        return lambda value: (value + 128) % 256 - 128 if type(value) is int and -128 <= value < 256 else None
    if isinstance(kind, T.IntegralType):
        half = 1 << BITS[type(kind)] - 1
        return lambda value: value if type(value) is int and -half <= value < half else None
    if isinstance(kind, T.DecimalType):
        return functools.partial(_decimal, kind)
    if isinstance(kind, T.FractionalType):
        return _float
    if isinstance(kind, T.BinaryType):
        return _binary
    return lambda value: value if type(value) is bool else None


def _float(value: Any) -> float | None:
    if type(value) is float:
        return value
    text = (
        _NOT_FINITE.get(value) if type(value) is str else str(value) if type(value) in (int, decimal.Decimal) else None
    )
    return None if text is None else float(text)


def _decimal(kind: T.DecimalType, value: Any) -> decimal.Decimal | None:
    if type(value) is str and re.fullmatch(r"[+-]?[\d,]*\.?\d*(?:[eE][+-]?\d+)?", value, re.ASCII):
        value = value.replace(",", "")
    elif type(value) not in (int, decimal.Decimal):
        return None
    with contextlib.suppress(decimal.InvalidOperation):
        rounded = decimal.Decimal(value).quantize(decimal.Decimal(1).scaleb(-kind.scale), context=_DIGITS)
        return rounded if rounded.adjusted() < kind.precision - kind.scale or not rounded else None
    return None


def _binary(value: Any) -> bytes | None:
    with contextlib.suppress(ValueError):
        return base64.b64decode("".join(value.split()), validate=True) if type(value) is str else None
    return None


def _csv_tokens(line: str, separator: str) -> list[str | None]:
    """The fields. One that is empty is None, unless it is quoted."""
    if '"' not in line:
        return [token or None for token in line.split(separator)]
    end = f"(?={re.escape(separator)}|\\Z)"
    field = (
        rf'(?:\A|(?<={re.escape(separator)}))(?:"((?:[^"\\]|\\.)*)(?:"\s*?{end}|\Z)|("(?:[^"\\]|\\.)*".*?|.*?){end})'
    )
    tokens, at = [], 0
    while at <= len(line) and (found := re.compile(field, re.DOTALL).match(line, at)):
        tokens.append((found[2] or None) if found[1] is None else re.sub(r'\\(["\\])', r"\1", found[1]))
        at = found.end() + len(separator)
    return tokens


def _csv_reader(kind: T.DataType, has_pattern: bool) -> Callable[[str], Any]:
    """What gives the JSON value that a field of this type would be read from."""
    if isinstance(kind, T.IntegralType):
        is_byte = isinstance(kind, T.ByteType)
        return lambda text: (
            int(text) if re.fullmatch(r"[+-]?\d{1,40}", text) and not (is_byte and int(text) > 127) else text
        )
    if isinstance(kind, T.BooleanType):
        return lambda text: {"true": True, "false": False}.get(text.lower(), text)
    if isinstance(kind, T.FloatType | T.DoubleType):
        number = re.compile(
            r"\s*([+-]?(?:NaN|Infinity|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?))[dDfF]?\s*|(-?Inf)", re.ASCII
        )
        return lambda text: float(found[1] or found[2]) if (found := number.fullmatch(text)) else MALFORMED
    if kind == DATE and not has_pattern:  # Unlike JSON, CSV has no count of days.
        return lambda text: MALFORMED if re.fullmatch(r"[+-]?(?:\d{1,3}|\d{8,})", text) else text
    return str
