"""Schema evolution: the type that a column needs for values that came after its type was inferred.

Each function returns `kind` itself if that still holds them, apart from a few odd cells, which are malformed records.
"""

import contextlib
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dstream.formats import inference
from dstream.formats.json_records import children, texts_under, unknown_key_faults
from dstream.formats.locale import PLAIN, Locale, is_dated, is_number
from dstream.formats.nested import is_sequence
from dstream.formats.records import mask, matches
from dstream.formats.text_values import read_values
from dstream.formats.typed_values import IncompatibleType, convert


def for_texts(kind: pa.DataType, texts: pa.Array, locale: Locale) -> pa.DataType:
    """For the fields of a CSV column."""
    if (faults := read_values(texts, kind, locale).faults) is None:
        return kind
    unread, wider = texts.filter(faults.is_valid()), kind
    if is_number(kind) and inference.are_numbers(unread, locale).any():
        values = inference.trimmed(texts)
        wider = inference.number_type(values.filter(inference.are_numbers(values, locale)), locale, kind)
    elif is_dated(kind):
        stamp = inference.timestamp_type(unread, locale)
        wider = stamp if read_values(unread, stamp, locale).array.null_count < len(unread) else kind
    if wider != kind and (faults := read_values(texts, wider, locale).faults) is None:
        return wider
    return wider if inference.are_few(len(faults) - faults.null_count, len(texts) - texts.null_count) else pa.string()


def for_objects(
    fields: Sequence[pa.Field], objects: pa.Array, locale: Locale, closed: bool, names: Sequence[str] = ()
) -> list[pa.Field]:
    """For valid JSON objects, whose known keys are `names`. If `closed`, a value under another key adds fields."""
    names = names or [field.name for field in fields]
    texts = texts_under(objects, [field.name for field in fields], True, names)
    wider = [field.with_type(_for_json(field.type, texts[field.name], locale, closed)) for field in fields]
    if not closed or (unknown := unknown_key_faults(objects, names)) is None:
        return wider
    found = inference.json_fields(objects.filter(unknown.is_valid()), locale, known=names)
    known = set(map(str.lower, names))
    return inference.merge_fields([*wider, *(field for field in found if field.name.lower() not in known)])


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
    common = inference.common_type(kind, given)
    kinds = inference.wider_numbers(common) if is_number(common) else [common]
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
        return for_texts(kind, inference.unquoted(texts), locale)
    if not matches(texts, r"^\[" if is_sequence(kind) else r"^\{").all():
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct(for_objects(list(kind), texts, locale, closed))
    if pa.types.is_map(kind):
        items = children(texts, "$.*", True).flatten()
        return pa.map_(kind.key_type, _for_json(kind.item_type, items, locale, closed))
    items = children(texts, "$[*]", True).flatten()
    return pa.list_(kind.value_field.with_type(_for_json(kind.value_type, items, locale, closed)))
