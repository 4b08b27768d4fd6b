"""Schema inference and evolution: a column's type is the narrowest that reads every value of a sample unchanged.

The one exception is a few odd cells among numbers. Those are malformed records, and leave the column its type.
For values that come later, the `for_` functions give the type that a column then needs: its own, if that holds them.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from dstream.expr.database import query
from dstream.formats.json_records import children, extract, keys_of, texts_under, twin_keys, unknown_key_faults
from dstream.formats.locale import PLAIN, Locale, is_dated, is_number, number_pattern
from dstream.formats.records import Mask, is_sequence, mask, matches
from dstream.formats.twin_names import distinct, stems
from dstream.formats.values import CODE, IncompatibleType, convert, read_values, without_null_words

_NUMBER_TYPES = (pa.int64(), pa.decimal128(38, 0), pa.float64(), pa.decimal128(38, 9), pa.decimal128(38, 18))

_ODD_ONE_IN = 50
_MOST_DIGITS = 38
_MAX_LEVELS = 16
_MAX_FIELDS = 200

_NOT_FINITE = '^"(?:NaN|-?Infinity)"$'
_NUMBER = f"{number_pattern('.')}|{number_pattern(',')}|(?i:^[+-]?(?:inf|infinity|nan)$)"
_ZONED = r"(?i):\d\d(?:[.,]\d+)?\s*(?:z|utc|gmt|[+-]\d[\d:]*)$"


def text_type(texts: pa.Array, locale: Locale, *, only_times: bool = False) -> pa.DataType:
    """The type of a column of text; the null type if it has no value."""
    if not len(texts := _trimmed(texts)):
        return pa.null()
    if not only_times and _mostly(matches(texts, _NUMBER)) and _mostly(numbers := _are_numbers(texts, locale)):
        return _number_type(texts.filter(numbers), locale)
    return _first_fit(_candidates(texts, locale, only_times), pc.unique(texts), locale)


def _trimmed(texts: pa.Array) -> pa.Array:
    """The texts that would not be null in a column of floats."""
    texts = pc.replace_substring(pc.utf8_trim_whitespace(texts), "\u2212", "-")
    return without_null_words(texts, pa.float64()).drop_null()


def _are_few(odd: int, total: int) -> bool:
    """Whether so many values that do not fit a column are malformed, and say nothing of its type."""
    return odd <= max(1, total // _ODD_ONE_IN)


def _are_numbers(texts: pa.Array, locale: Locale) -> Mask:
    """Which texts have one reading as a number."""
    return mask(read_values(texts, pa.float64(), locale).array.is_valid())


def _number_type(numbers: pa.Array, locale: Locale, least: pa.DataType = _NUMBER_TYPES[0]) -> pa.DataType:
    """The first type that changes none of these numbers, nor any that `least` holds."""
    if matches(numbers, rf"{CODE}|\d \d{{3}}$").any():
        return pa.string()
    whole = not matches(numbers, f"[a-zA-Z{locale.marks.known or '.,'}]").any()
    kinds = [kind for kind in _wider_numbers(least) if whole or kind not in _NUMBER_TYPES[:2]]
    return _first_fit(kinds, pc.unique(numbers), locale)


def _wider_numbers(least: pa.DataType) -> list[pa.DataType]:
    """`least`, and the types to try after it. A decimal never becomes a float, which would round it."""
    if pa.types.is_decimal(least):
        return [least, *(kind for kind in _NUMBER_TYPES if getattr(kind, "scale", -1) >= least.scale)]
    return [least, *_NUMBER_TYPES[2 if pa.types.is_floating(least) else 0 :]]


def _timestamp_type(texts: pa.Array, locale: Locale) -> pa.DataType:
    """With a zone if any text has one, or is given one."""
    return pa.timestamp("us", "UTC" if locale.timezone or matches(texts, _ZONED).any() else None)


def lone_text(texts: pa.Array) -> str | None:
    """A value that is no number, in a column that is mostly numbers."""
    texts = without_null_words(texts, pa.float64()).drop_null()
    others = texts.filter(~matches(texts, _NUMBER))
    return others[0].as_py() if 0 < 2 * len(others) < len(texts) else None


def json_fields(objects: pa.Array, locale: Locale, level: int = 0, known: Sequence[str] = ()) -> list[pa.Field]:
    """The fields of valid JSON objects. Keys that differ only in letter case are one, unless an object has both."""
    keys = [key for key in keys_of(objects) if key]
    columns: dict[str, list[pa.Array]] = {}
    twins, firsts = twin_keys(objects, keys), {key.lower(): key for key in reversed(keys)}
    own = [key for key in keys if key in twins or firsts[key.lower()] == key]
    names = dict(zip(own, distinct(own, known), strict=True))
    for key, values in zip(keys, extract(objects, keys, as_json=True), strict=True):
        columns.setdefault(names.get(key) or firsts[key.lower()], []).append(values.drop_null())
    return [pa.field(name, _json_type(pa.concat_arrays(parts), locale, level)) for name, parts in columns.items()]


def merge_fields(fields: Sequence[pa.Field]) -> list[pa.Field]:
    """One field for each name, of a type that holds the values of all."""
    merged: dict[str, pa.Field] = {}
    twins = stems(sorted(field.name for field in fields))
    for field in fields:
        name = twins.get(field.name, field.name)
        first = merged.setdefault(name.lower(), pa.field(name, field.type))
        merged[name.lower()] = first.with_type(_common_type(first.type, field.type))
    return list(merged.values())


def as_text_if_unknown(kind: pa.DataType) -> pa.DataType:
    """Give text, which loses nothing, to whatever had no value."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(as_text_if_unknown(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, as_text_if_unknown(kind.item_type))
    if pa.types.is_list(kind):
        return pa.list_(as_text_if_unknown(kind.value_type))
    return pa.string() if pa.types.is_null(kind) else kind


def _common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """A type for the values of both. Only those show whether a float would round an integer."""
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        return pa.struct(merge_fields([*one, *other]))
    if pa.types.is_list(one) and pa.types.is_list(other):
        return pa.list_(_common_type(one.value_type, other.value_type))
    if one != other and is_dated(one) and is_dated(other):
        stamps = [kind for kind in (one, other) if pa.types.is_timestamp(kind)] or [pa.timestamp("us")]
        zone = "UTC" if any(kind.tz for kind in stamps) else None
        return pa.timestamp("ns") if all(kind.unit == "ns" for kind in stamps) else pa.timestamp("us", zone)
    if is_number(one) and is_number(other) and _MOST_DIGITS in (getattr(kind, "precision", 0) for kind in (one, other)):
        scales = (getattr(kind, "scale", 9 if pa.types.is_floating(kind) else 0) for kind in (one, other))
        return pa.decimal128(_MOST_DIGITS, max(scales))
    if pa.types.is_map(one) and pa.types.is_map(other):
        return pa.map_(_common_type(one.key_type, other.key_type), _common_type(one.item_type, other.item_type))
    try:
        schemas = [pa.schema([("x", kind)]) for kind in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()


def _candidates(texts: pa.Array, locale: Locale, only_times: bool) -> Sequence[pa.DataType]:
    if matches(texts, r"(?i)^(?:true|false)$").all():
        return [] if only_times else [pa.bool_()]
    if matches(texts, _NUMBER).all() or not matches(texts, r"\d").all():
        return []
    return [_timestamp_type(texts, locale), pa.time64("us")] if matches(texts, r"\d:\d").any() else [pa.date32()]


def _first_fit(kinds: Sequence[pa.DataType], texts: pa.Array, locale: Locale) -> pa.DataType:
    exact = locale if locale.inferred else replace(locale, inferred=True)
    return next((kind for kind in kinds if read_values(texts, kind, exact).faults is None), pa.string())


def _mostly(flags: Mask) -> bool:
    odd = len(flags) - int(flags.sum())
    return _are_few(odd, len(flags)) and 2 * odd < len(flags)


def _json_type(texts: pa.Array, locale: Locale, level: int) -> pa.DataType:
    texts = texts.filter(pc.not_equal(texts, "null"))
    if not len(texts):
        return pa.null()
    starts = set(pc.unique(pc.utf8_slice_codeunits(texts, 0, 1)).to_pylist())
    if starts == {"["} and level < _MAX_LEVELS:
        return pa.list_(_json_type(children(texts, "$[*]", True).flatten(), locale, level + 1))
    if starts == {"{"} and level < _MAX_LEVELS:
        if len(keys_of(texts)) > _MAX_FIELDS:
            return pa.map_(pa.string(), _json_type(children(texts, "$.*", True).flatten(), locale, level + 1))
        fields = json_fields(texts, locale, level + 1)
        return pa.struct(fields) if fields else pa.null()
    bare, words = matches(texts, r"^[-\dNI]"), matches(texts, _NOT_FINITE)
    if bare.any() or words.all():
        kind = text_type(_unquoted(texts), locale)
        return kind if is_number(kind) else pa.string()
    if starts == {'"'}:
        kind = text_type(pc.utf8_slice_codeunits(texts, 1, -1), locale, only_times=True)
        return pa.string() if pa.types.is_null(kind) else kind
    return pa.bool_() if starts <= set("tf") else pa.string()


def _unquoted(texts: pa.Array) -> pa.Array:
    """JSON values as a column that is not nested gets them."""
    return query("SELECT x ->> '$' FROM t", t=pa.table({"x": texts}))[0].combine_chunks()


def for_texts(kind: pa.DataType, texts: pa.Array, locale: Locale) -> pa.DataType:
    """For the fields of a CSV column."""
    if (faults := read_values(texts, kind, locale).faults) is None:
        return kind
    unread, wider = texts.filter(faults.is_valid()), kind
    if is_number(kind) and _are_numbers(unread, locale).any():
        values = _trimmed(texts)
        wider = _number_type(values.filter(_are_numbers(values, locale)), locale, kind)
    elif is_dated(kind):
        stamp = _timestamp_type(unread, locale)
        wider = stamp if read_values(unread, stamp, locale).array.null_count < len(unread) else kind
    if wider != kind and (faults := read_values(texts, wider, locale).faults) is None:
        return wider
    return wider if _are_few(len(faults) - faults.null_count, len(texts) - texts.null_count) else pa.string()


def for_objects(
    fields: Sequence[pa.Field], objects: pa.Array, locale: Locale, closed: bool, names: Sequence[str] = ()
) -> list[pa.Field]:
    """For valid JSON objects, whose known keys are `names`. If `closed`, a value under another key adds fields."""
    names = names or [field.name for field in fields]
    texts = texts_under(objects, [field.name for field in fields], True, names)
    wider = [field.with_type(_for_json(field.type, texts[field.name], locale, closed)) for field in fields]
    if not closed or (unknown := unknown_key_faults(objects, names)) is None:
        return wider
    found = json_fields(objects.filter(unknown.is_valid()), locale, known=names)
    known = set(map(str.lower, names))
    return merge_fields([*wider, *(field for field in found if field.name.lower() not in known)])


def for_array(kind: pa.DataType, array: pa.Array, closed: bool) -> pa.DataType:
    """For values that have a type of their own, as in Parquet."""
    given = array.type
    if _holds(kind, array, closed) or pa.types.is_string(kind):
        return kind
    if pa.types.is_struct(kind) and pa.types.is_struct(given):
        found = {field.name.lower(): values for field, values in zip(given, array.flatten(), strict=True)}
        own = [f.with_type(for_array(f.type, found.pop(f.name.lower(), pa.nulls(0)), closed)) for f in kind]
        return pa.struct(own + [field for field in given if closed and field.name.lower() in found])
    if is_sequence(kind) and is_sequence(given):
        return pa.list_(for_array(kind.value_type, array.flatten(), closed))
    if pa.types.is_map(kind) and pa.types.is_map(given):
        keys, items = array.cast(pa.list_(given.field(0))).flatten().flatten()
        return pa.map_(for_array(kind.key_type, keys, closed), for_array(kind.item_type, items, closed))
    if pa.types.is_string(given) and not pa.types.is_nested(kind):
        return for_texts(kind, array, PLAIN)
    common = _common_type(kind, given)
    kinds = _wider_numbers(common) if is_number(common) else [common]
    return next((wider for wider in kinds if _holds(wider, array, closed)), pa.string())


def _holds(kind: pa.DataType, array: pa.Array, closed: bool) -> bool:
    with contextlib.suppress(IncompatibleType):
        return convert(array, kind, closed).faults is None
    return False


def _for_json(kind: pa.DataType, texts: pa.Array, locale: Locale, closed: bool) -> pa.DataType:
    """Where an object or a list was, another shape is never an odd cell: it is how a format changes."""
    texts = texts.filter(mask(pc.not_equal(texts, "null")))
    if pa.types.is_string(kind) or not len(texts):
        return kind
    if not pa.types.is_nested(kind):
        return for_texts(kind, _unquoted(texts), locale)
    if not matches(texts, r"^\[" if is_sequence(kind) else r"^\{").all():
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct(for_objects(list(kind), texts, locale, closed))
    if pa.types.is_map(kind):
        items = children(texts, "$.*", True).flatten()
        return pa.map_(kind.key_type, _for_json(kind.item_type, items, locale, closed))
    items = children(texts, "$[*]", True).flatten()
    return pa.list_(kind.value_field.with_type(_for_json(kind.value_type, items, locale, closed)))
