"""Text, or values of another type, as typed values. One that would change on the way is a fault, never rounded or cut.

A clean column of text takes one Arrow cast. Any other is examined value by value, which gives the same answers for the
clean ones, so a row's value never depends on the rows read with it.
"""

import contextlib
import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.expr.database import SqlError, json_text, query
from dstream.expr.schemas import canonical, sql_type
from dstream.formats import records
from dstream.formats.locale import EITHER_MARK, GROUP_MARKS, PLAIN, Locale, is_dated, is_number, number_pattern
from dstream.formats.records import Mask, Values, concat, entries_of, fault_where, first_fault, list_of, mask, matches
from dstream.formats.text_times import cast_times, has_letters, read_times, without_nanos

CODE = r"^\s*(?:-?0\d[\d.,]*|\+\d+)\s*$"
"""A number that is text, since its first character would be lost."""

_NULL_WORDS = ["", "NA", "N/A", "n/a", "na", "#N/A", "<NA>", "null", "NULL", "Null", "None", "none", "NaT", "\\N", "-"]
_NANS = ["NaN", "nan", "NAN"]
_TRUTHS = {"true": True, "false": False}
_CSV_TRUTHS = {**_TRUTHS, **dict.fromkeys(["t", "yes", "y", "1"], True), **dict.fromkeys(["f", "no", "n", "0"], False)}
_NOT_FINITE = r"(?i)^[+-]?(?:inf|infinity|nan)$"
_MARK_CAUSE = "may have a decimal mark or a thousands mark"
_MARK_REMEDY = 'Name the decimal mark: decimal="." or decimal=","'


def read_values(texts: pa.Array, kind: pa.DataType, locale: Locale) -> Values:
    """Read a column of a type that is not nested."""
    if pa.types.is_string(kind):
        return Values(texts)
    values = _read(texts, kind, locale)
    if not (locale.inferred and is_number(kind)):
        return values
    altered = _rounded(texts, values.array) if pa.types.is_floating(kind) else _padded(texts)
    if not altered.any():
        return values
    reasons = concat('"', pc.utf8_slice_codeunits(texts, 0, 80), f'" would change as {sql_type(kind).lower()}')
    return Values(values.array, first_fault([values.faults, fault_where(altered, reasons)]))


def _read(texts: pa.Array, kind: pa.DataType, locale: Locale) -> Values:
    texts = texts if pa.types.is_binary(kind) else without_null_words(texts, kind)
    if texts.null_count == len(texts):
        return Values(pa.nulls(len(texts), kind))
    if (clean := _cast_clean(texts, kind, locale)) is not None:
        return Values(clean)
    texts = texts if pa.types.is_binary(kind) else without_null_words(pc.utf8_trim_whitespace(texts), kind)
    if is_number(kind):
        array, reasons = _numbers(texts, kind, locale)
    elif is_dated(kind) or pa.types.is_time(kind):
        array, reasons = read_times(texts, kind, locale)
    elif pa.types.is_boolean(kind):
        truths = _TRUTHS if locale.json else _CSV_TRUTHS
        array, reasons = pa.array(truths.values()).take(pc.index_in(pc.ascii_lower(texts), pa.array(truths))), None
    else:
        array, reasons = try_cast(texts, kind), None
    lost = mask(texts.is_valid()) & mask(array.is_null())
    if not lost.any():
        return Values(array)
    reasons = first_fault([reasons, fault_where(lost, f"does not fit {sql_type(kind).lower()}")])
    return Values(array, fault_where(lost, concat('"', pc.utf8_slice_codeunits(texts, 0, 80), '" ', reasons)))


def without_null_words(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    """Make `NA` and the like null."""
    if (pc.min(pc.binary_length(texts)).as_py() or 0) > max(map(len, _NULL_WORDS)):
        return texts
    words = pc.is_in(texts, pa.array(_NULL_WORDS if pa.types.is_floating(kind) else _NULL_WORDS + _NANS))
    return pc.if_else(words, None, texts) if words.true_count else texts


def try_cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """DuckDB's cast, with null where it fails. It may round, so the caller checks that it cannot."""
    return query(f"SELECT try_cast(x AS {sql_type(kind)}) FROM t", t=pa.table({"x": values}))[0].combine_chunks()


def _cast_clean(texts: pa.Array, kind: pa.DataType, locale: Locale) -> pa.Array | None:
    if pa.types.is_timestamp(kind):
        return cast_times(texts, kind, locale)
    if pa.types.is_integer(kind):
        if has_letters(texts):
            return None
    elif is_number(kind):
        if not locale.marks.point_is_decimal:
            return None
    elif not is_dated(kind) or locale.timestamp_format:
        return None
    with contextlib.suppress(pa.ArrowInvalid):
        texts.slice(0, 64).cast(kind)  # A cast that fails is slow, as it goes on to the end.
        array = texts.cast(kind)
        return None if pa.types.is_floating(kind) and pc.is_inf(array).true_count else array
    return None


def _rounded(texts: pa.Array, floats: pa.Array) -> Mask:
    """The integers that are not what their floats would be written as."""
    large = mask(pc.greater_equal(pc.abs(floats), 2.0**53))
    if large.any():
        large &= matches(texts, r"^\s*[+-]?\d{1,3}(?:[^\deE]?\d{3})+(?:\.0*)?\s*$")
        pairs = zip(texts.filter(large).to_pylist(), pc.abs(floats.filter(large)).to_pylist(), strict=True)
        digits = ((Decimal(re.sub(r"\.0{0,2}\s*$|\D", "", text)), value) for text, value in pairs)
        large[large] = [exact not in (Decimal(repr(value)), Decimal(value)) for exact, value in digits]
    return large


def _padded(texts: pa.Array) -> Mask:
    """The numbers that look like postal codes or telephone numbers. Their first bytes rule out most columns quickly."""
    offsets = np.frombuffer(texts.buffers()[1], np.int32)[texts.offset : texts.offset + len(texts) + 1]
    starts = offsets[:-1][np.diff(offsets) > 1] - offsets[0]
    firsts = np.frombuffer(records.joined(texts), np.uint8)[starts]
    return matches(texts, CODE) if np.isin(firsts, list(b"0+ ")).any() else np.zeros(len(texts), bool)


def _numbers(texts: pa.Array, kind: pa.DataType, locale: Locale) -> Values:
    plain, reasons = _plain_numbers(pc.replace_substring(texts, "\u2212", "-"), locale)
    if pa.types.is_floating(kind):
        special = matches(texts, _NOT_FINITE)
        array = pc.if_else(special, texts, plain).cast(kind)
        return Values(pc.if_else(mask(pc.is_inf(array)) & ~special, pa.scalar(None, kind), array), reasons)
    # JSON's parser has passed a number with a point or an exponent through a double.
    precise = "NOT (regexp_matches(x, '[.eE]') AND abs(try_cast(x AS double)) >= 2 ** 53)"
    sql = rf"""
        SELECT CASE WHEN length(regexp_extract(x, '\.(\d*?)0*(?:[eE]|$)', 1))
                - coalesce(try_cast(regexp_extract(x, '[eE](.*)', 1) AS int), 0) <= {getattr(kind, "scale", 0)}
            AND {precise if locale.json and pa.types.is_integer(kind) else "true"}
        THEN try_cast(x AS {sql_type(kind)}) END FROM t"""
    return Values(query(sql, t=pa.table({"x": plain}))[0].combine_chunks(), reasons)


def _plain_numbers(texts: pa.Array, locale: Locale) -> Values:
    """Numbers with a decimal point and no groups; null for what is no number, or is one of two."""
    simple = matches(texts, r"^[+-]?\d+$")
    if locale.json or (simple.sum() + texts.null_count == len(texts)):
        numeric = matches(texts, r"^[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,4})?$")
        return Values(pc.if_else(numeric, texts, None))
    known, point_is_decimal = locale.marks
    point, comma = (matches(texts, number_pattern(mark)) & (known in (None, mark)) for mark in ".,")
    unclear = point & comma & matches(texts, EITHER_MARK)
    if point_is_decimal:
        unclear &= mask(pc.match_substring(texts, ","))
    locale.refuse_habit(texts, unclear, EITHER_MARK, _MARK_CAUSE, _MARK_REMEDY)
    plain = pc.if_else(point & ~unclear, pc.replace_substring_regex(texts, f"[,{GROUP_MARKS}]", ""), None)
    if (comma & ~point).any():
        ungrouped = pc.replace_substring_regex(texts, f"[.{GROUP_MARKS}]", "")
        plain = pc.if_else(comma & ~point, pc.replace_substring(ungrouped, ",", "."), plain)
    return Values(plain, fault_where(unclear, f"{_MARK_CAUSE}. {_MARK_REMEDY}"))


class IncompatibleType(Exception):
    """No value of a column's type can be read as the wanted one."""


def convert(array: pa.Array, kind: pa.DataType, closed: bool = False) -> Values:
    """Read `array` as `kind`. If `closed`, a struct may have no field that `kind` lacks."""
    if array.null_count == len(array):
        return Values(pa.nulls(len(array), kind))
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_float16(array.type):
        array = array.cast(pa.float32())
    given = array.type
    if pa.types.is_string(given) or pa.types.is_large_string(given) or pa.types.is_string_view(given):
        return _from_text(array.cast(pa.binary()), kind)
    if pa.types.is_struct(given) and pa.types.is_struct(kind):
        found = {field.name.lower(): values for field, values in zip(given, array.flatten(), strict=True)}
        if closed and not found.keys() <= {field.name.lower() for field in kind}:
            raise IncompatibleType
        fields = {f.name: convert(found.get(f.name.lower(), pa.nulls(len(array))), f.type, closed) for f in kind}
        return records.struct_of(fields, mask(array.is_null()), kind)
    if records.is_sequence(given) and records.is_sequence(kind):
        return list_of(array, convert(array.flatten(), kind.value_type, closed), kind)
    if pa.types.is_map(given) and pa.types.is_map(kind):
        shape = array.cast(pa.list_(given.field(0)))
        keys, items = shape.flatten().flatten()
        return list_of(shape, entries_of(convert(keys, kind.key_type), convert(items, kind.item_type, closed)), kind)
    if given == kind:
        return Values(array)
    if pa.types.is_binary(given) and pa.types.is_string(kind):  # Some writers do not mark text as text.
        return _from_text(array, kind)
    if pa.types.is_string(kind):
        text = json_text("x", given) if pa.types.is_nested(given) else "x::varchar"
        return Values(query(f"SELECT {text} FROM t", t=pa.table({"x": array}))[0].combine_chunks())
    return _recast(without_nanos(array, kind), kind)


def _from_text(raw: pa.Array, kind: pa.DataType) -> Values:
    if pa.types.is_nested(kind):
        raise IncompatibleType
    if pa.types.is_binary(kind):
        return Values(raw)
    garbled = records.not_utf8(raw)
    raw = pc.if_else(garbled, pa.scalar(None, pa.binary()), raw) if garbled.any() else raw
    values = read_values(raw.view(pa.string()), kind, PLAIN)
    return Values(values.array, first_fault([fault_where(garbled, "the value is not UTF-8 text"), values.faults]))


def _recast(array: pa.Array, kind: pa.DataType) -> Values:
    """A cast is sound where casting back gives the value again."""
    if pa.types.is_timestamp(array.type):  # Arrow holds every timestamp in UTC, so this changes none.
        array = array.view(pa.timestamp(array.type.unit))
        if pa.types.is_timestamp(kind) and kind.tz:
            values = convert(array, pa.timestamp(kind.unit))
            return Values(values.array.view(kind), values.faults)
    if array.type == kind:
        return Values(array)
    given = canonical(pa.schema([("x", array.type)]))[0].type
    if given != kind and not any(family(given) and family(kind) for family in (is_number, is_dated, pa.types.is_time)):
        raise IncompatibleType
    cast = f"try_cast(x AS {sql_type(kind)})"
    changed = f"try_cast({cast} AS {sql_type(given)}) IS DISTINCT FROM x"
    try:
        table = query(f"SELECT {cast}, if({changed}, x::varchar, NULL) FROM t", t=pa.table({"x": array}))
    except SqlError:
        raise IncompatibleType from None
    typed, lost = (column.combine_chunks() for column in table.columns)
    return Values(typed, fault_where(mask(lost.is_valid()), concat(lost, f" does not fit {sql_type(kind).lower()}")))
