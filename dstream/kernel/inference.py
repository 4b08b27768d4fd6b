"""The type of a column, from a sample. It is the narrowest that reads every value of the sample unchanged."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dstream.kernel.json_records import children, extract, keys_of
from dstream.kernel.records import matches
from dstream.kernel.spelling import Spelling, is_dated, number_pattern
from dstream.kernel.text_values import read_values, without_null_words

_MAX_LEVELS = 16
_MAX_FIELDS = 200

_INTEGER = r"^-?\d+$"
_NUMBER = f"{number_pattern('.')}|{number_pattern(',')}|(?i:^[+-]?(?:inf|nan)$)"
_ZONED = r"(?i):\d\d(?:[.,]\d+)?\s*(?:z|utc|gmt|[+-]\d[\d:]*)$"


def text_type(texts: pa.Array, spelling: Spelling, *, only_times: bool = False) -> pa.DataType:
    """The type of a column of text; the null type if it has no value."""
    if texts.null_count == len(texts):
        return pa.null()
    texts = pc.replace_substring(pc.utf8_trim_whitespace(texts), "\u2212", "-")
    texts = without_null_words(texts, pa.float64()).drop_null()
    if not len(texts):
        return pa.null()
    return next(
        (
            kind
            for kind in _candidates(texts, spelling, only_times)
            if read_values(texts, kind, spelling).faults is None
        ),
        pa.string(),
    )


def lone_text(texts: pa.Array) -> str | None:
    """A value that is no number, in a column that is mostly numbers."""
    texts = without_null_words(texts, pa.float64()).drop_null()
    others = texts.filter(~matches(texts, _NUMBER))
    return others[0].as_py() if 0 < 2 * len(others) < len(texts) else None


def json_fields(objects: pa.Array, spelling: Spelling, level: int = 0) -> list[pa.Field]:
    """The fields of valid JSON objects. Keys that differ only in letter case are one field."""
    keys = [key for key in keys_of(objects) if key]
    columns: dict[str, list[pa.Array]] = {}
    names: dict[str, str] = {}
    for key, values in zip(keys, extract(objects, keys, as_json=True), strict=True):
        columns.setdefault(names.setdefault(key.lower(), key), []).append(values.drop_null())
    return [pa.field(name, _json_type(pa.concat_arrays(parts), spelling, level)) for name, parts in columns.items()]


def merge_fields(fields: Sequence[pa.Field]) -> list[pa.Field]:
    """One field for each name, of a type that holds the values of all."""
    merged: dict[str, pa.Field] = {}
    for field in fields:
        first = merged.setdefault(field.name.lower(), pa.field(field.name, field.type))
        merged[field.name.lower()] = first.with_type(_common_type(first.type, field.type))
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
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        return pa.struct(merge_fields([*one, *other]))
    if pa.types.is_list(one) and pa.types.is_list(other):
        return pa.list_(_common_type(one.value_type, other.value_type))
    if one != other and is_dated(one) and is_dated(other):
        stamps = [kind for kind in (one, other) if pa.types.is_timestamp(kind)] or [pa.timestamp("us")]
        zoned = any(kind.tz for kind in stamps)
        return (
            pa.timestamp("ns") if any(k.unit == "ns" for k in stamps) else pa.timestamp("us", "UTC" if zoned else None)
        )
    try:
        schemas = [pa.schema([("x", kind)]) for kind in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()


def _candidates(texts: pa.Array, spelling: Spelling, only_times: bool) -> Sequence[pa.DataType]:
    if matches(texts, r"(?i)^(?:true|false)$").all():
        return [] if only_times else [pa.bool_()]
    if matches(texts, _NUMBER).all():
        if only_times or matches(texts, r"^(?:-?0\d|\+\d+$)|\d \d{3}$").any():  # Postal codes and telephone numbers.
            return []
        if matches(texts, _INTEGER).all():
            return [pa.int64()]
        whole = not matches(texts, f"[a-zA-Z{spelling.marks.known or '.,'}]").any()
        return [pa.int64() if whole else pa.float64()]
    if not matches(texts, r"\d").all():
        return []
    if not matches(texts, r"\d:\d").any():
        return [pa.date32()]
    zone = "UTC" if matches(texts, _ZONED).any() else None
    return [pa.timestamp("us", zone), pa.timestamp("ns"), pa.time64("us")]


def _json_type(texts: pa.Array, spelling: Spelling, level: int) -> pa.DataType:
    texts = texts.filter(pc.not_equal(texts, "null"))
    if not len(texts):
        return pa.null()
    starts = set(pc.unique(pc.utf8_slice_codeunits(texts, 0, 1)).to_pylist())
    if starts == {"["} and level < _MAX_LEVELS:
        return pa.list_(_json_type(children(texts, "$[*]", True).flatten(), spelling, level + 1))
    if starts == {"{"} and level < _MAX_LEVELS:
        if len(keys_of(texts)) > _MAX_FIELDS:
            return pa.map_(pa.string(), _json_type(children(texts, "$.*", True).flatten(), spelling, level + 1))
        fields = json_fields(texts, spelling, level + 1)
        return pa.struct(fields) if fields else pa.null()
    if starts == {'"'}:
        kind = text_type(pc.utf8_slice_codeunits(texts, 1, -1), spelling, only_times=True)
        return pa.string() if pa.types.is_null(kind) else kind
    if starts <= set("tf"):
        return pa.bool_()
    if starts <= set("-0123456789NI"):
        if not matches(texts, _INTEGER).all():
            return pa.float64()
        return pa.int64() if read_values(texts, pa.int64(), spelling).faults is None else pa.string()
    return pa.string()
