"""Values that already have a type, as another type. One that would change is a fault of its row."""

import pyarrow as pa
import pyarrow.compute as pc

from dstream.expr.database import SqlError, json_text, query
from dstream.expr.schemas import canonical, sql_type
from dstream.formats.locale import PLAIN, is_dated, is_number
from dstream.formats.nested import entries_of, is_sequence, list_of, struct_of
from dstream.formats.records import Values, concat, fault_where, first_fault, mask, not_utf8
from dstream.formats.text_times import without_nanos
from dstream.formats.text_values import read_values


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
        return struct_of(fields, mask(array.is_null()), kind)
    if is_sequence(given) and is_sequence(kind):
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
    garbled = not_utf8(raw)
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
