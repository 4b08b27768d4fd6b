"""The dates, times and decimals that Avro, Kafka Connect and Debezium write as integers, bytes or text."""

import functools
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.expr.database import query
from dstream.expr.schemas import sql_type
from dstream.formats.records import Values, as_array, concat, fault_where, first_fault, joined, mask
from dstream.formats.values import IncompatibleType, convert

INSTANT = pa.timestamp("us", "UTC")
ANY_DECIMAL = pa.decimal128(38, 18)
"""For a decimal that has no fixed scale, as in Spark."""

_MICROS = {"ms": 1000, "us": 1}
_FIRST_US, _LAST_US = -62_135_596_800_000_000, 253_402_300_799_999_999
_DAY_US = 86_400_000_000
_MOST_DECIMAL_BYTES = 1000

# Debezium writes PostgreSQL's infinities as numbers beyond these. They are read as the first and the last time.
_INFINITE_TIMES, _INFINITE_DATES = 9_223_372_036_000_000_000, 2_146_000_000
_INFINITE_TEXTS = {"-infinity": "0001-01-01T00:00:00Z", "infinity": "9999-12-31T23:59:59.999999Z"}


class Logical(NamedTuple):
    """The `type` of a column that holds such values, and how to `read` them, as that type or as text."""

    type: pa.DataType
    read: Callable[[pa.Array], Values]


def find(name: str, raw: pa.DataType, precision: int | None = None, scale: int = 0) -> Logical | None:
    """The logical type of this name. One that is unknown, or does not suit the `raw` type, is ignored."""
    if name in ("decimal", "org.apache.kafka.connect.data.Decimal") and pa.types.is_binary(raw):
        digits = precision or 38
        if 0 <= scale <= digits <= 38:
            return Logical(kind := pa.decimal128(digits, scale), functools.partial(decimals, kind))
        return Logical(pa.string(), lambda unscaled: decimal_texts(unscaled, pa.repeat(scale, len(unscaled))))
    if name == "io.debezium.data.VariableScaleDecimal" and pa.types.is_struct(raw):
        return Logical(ANY_DECIMAL, scaled_decimals) if sorted(raw.names) == ["scale", "value"] else None
    if name == "uuid" and pa.types.is_binary(raw):
        return Logical(pa.string(), _uuids)
    if pa.types.is_integer(raw):
        return _OF_INTEGERS.get(name)
    return _OF_TEXT.get(name) if pa.types.is_string(raw) else None


def fitted(values: Values, kind: pa.DataType) -> Values:
    """Values as another type, with a fault for each that would change."""
    if values.array.type == kind:
        return values
    try:
        array, faults = convert(values.array, kind)
    except IncompatibleType:
        reason = f"{sql_type(values.array.type).lower()} does not fit {sql_type(kind).lower()}"
        array, faults = pa.nulls(len(values.array), kind), fault_where(mask(values.array.is_valid()), reason)
    return Values(array, first_fault([values.faults, faults]))


def dates(days: pa.Array) -> Values:
    """Days since 1970."""
    found = _counted(days, _FIRST_US // _DAY_US, _LAST_US // _DAY_US, 1, "date", _INFINITE_DATES)
    return Values(found.array.cast(pa.int32()).view(pa.date32()), found.faults)


def times(unit: str, counts: pa.Array) -> Values:
    """Times since midnight."""
    found = _counted(*_coarse(counts, unit, 0, _DAY_US), "time of day")
    return Values(found.array.view(pa.time64("us")), found.faults)


def timestamps(unit: str, kind: pa.DataType, counts: pa.Array) -> Values:
    """Times since 1970. `kind` counts microseconds, unless both count nanoseconds."""
    if kind.unit == "ns":
        return Values(counts.cast(pa.int64()).view(kind))
    found = _counted(*_coarse(counts, unit, _FIRST_US, _LAST_US), "timestamp", _INFINITE_TIMES)
    return Values(found.array.view(kind), found.faults)


def has_micros(counts: pa.Array, kind: pa.DataType) -> bool:
    """Whether any of these counts would be no time of this kind, were it in milliseconds."""
    return (times("ms", counts) if pa.types.is_time(kind) else timestamps("ms", kind, counts)).faults is not None


def zoned_texts(texts: pa.Array) -> Values:
    """ISO 8601 timestamps, still as text."""
    infinite = pa.array(_INFINITE_TEXTS.values()).take(pc.index_in(texts, pa.array(_INFINITE_TEXTS)))
    return Values(pc.coalesce(infinite, texts))


def intervals(micros: pa.Array) -> Values:
    """Microseconds."""
    return Values(as_array(query("SELECT to_microseconds(x::bigint) FROM t", t=pa.table({"x": micros}))[0]))


def decimals(kind: pa.DataType, unscaled: pa.Array) -> Values:
    """Big-endian integers in two's complement."""
    filled = pc.fill_null(unscaled, b"\0") if unscaled.null_count else unscaled
    sizes, data = pc.binary_length(filled).to_numpy(), np.append(np.frombuffer(joined(filled), np.uint8), np.uint8(0))
    ends = np.cumsum(sizes)
    signs = np.where((data[ends - sizes] > 127) & (sizes > 0), 255, 0).astype(np.uint8)
    octets, unfit = np.repeat(signs, 16).reshape(-1, 16), sizes > _MOST_DECIMAL_BYTES
    for place in range(min(sizes.max(initial=0), _MOST_DECIMAL_BYTES)):
        octet = np.where(place < sizes, data.take(ends - 1 - place, mode="clip"), signs)
        if place < 16:
            octets[:, place] = octet
        else:
            unfit |= octet != signs
    array = pa.Array.from_buffers(kind, len(sizes), [None, pa.py_buffer(octets)])
    most = pa.scalar(Decimal(f"{10**kind.precision - 1}e-{kind.scale}"), kind)
    unfit |= (octets[:, 15] > 127) != (signs > 0)
    unfit |= mask(pc.greater(array, most)) | mask(pc.less(array, pc.negate(most)))
    if (absent := unfit | mask(unscaled.is_null())).any():
        array = pc.if_else(absent, pa.scalar(None, kind), array)
    return Values(array, fault_where(unfit, f"the number does not fit {sql_type(kind).lower()}"))


def scaled_decimals(structs: pa.Array) -> Values:
    """Structs of a `scale` and an unscaled `value`, as text."""
    parts = dict(zip(structs.type.names, structs.flatten(), strict=True))
    return decimal_texts(parts["value"], parts["scale"])


def decimal_texts(unscaled: pa.Array, scales: pa.Array) -> Values:
    """Decimals of any size as text, which a cast can check against any type."""
    sizes = pc.max_element_wise(pc.binary_length(unscaled).cast(pa.int64()), pc.abs(scales.cast(pa.int64())))
    huge = mask(pc.greater(sizes, _MOST_DECIMAL_BYTES))
    texts = [
        None if skip or data is None else f"{Decimal(f'{int.from_bytes(data, signed=True)}e{-(scale or 0)}'):f}"
        for data, scale, skip in zip(unscaled.to_pylist(), scales.to_pylist(), huge.tolist(), strict=True)
    ]
    return Values(pa.array(texts, pa.string()), fault_where(huge, "the number has too many digits"))


def _uuids(octets: pa.Array) -> Values:
    texts = query("SELECT try_cast(hex(x) AS uuid)::varchar FROM t", t=pa.table({"x": octets}))[0]
    return Values(as_array(texts), fault_where(mask(pc.not_equal(pc.binary_length(octets), 16)), "it is no UUID"))


def _coarse(counts: pa.Array, unit: str, first_us: int, last_us: int) -> tuple[pa.Array, int, int, int]:
    """Counts of microseconds or longer units, their least and greatest, and the microseconds in each."""
    if unit == "ns":
        counts, unit = pa.array(pc.fill_null(counts, 0).to_numpy() // 1000, mask=mask(counts.is_null())), "us"
    return counts, first_us // _MICROS[unit], last_us // _MICROS[unit], _MICROS[unit]


def _counted(counts: pa.Array, least: int, most: int, factor: int, what: str, infinite: int | None = None) -> Values:
    numbers = pc.fill_null(counts.cast(pa.int64()), 0).to_numpy()
    if (unfit := (numbers < least) | (numbers > most)).any():
        unfit &= (numbers > -infinite) & (numbers < infinite) if infinite else True
        numbers = numbers.clip(least, most)
    absent = unfit | mask(counts.is_null()) if counts.null_count else unfit
    faults = fault_where(unfit, concat(counts.cast(pa.string()), f" is no {what}")) if unfit.any() else None
    return Values(pa.array(numbers * factor, mask=absent if absent.any() else None), faults)


def _time(unit: str) -> Logical:
    return Logical(pa.time64("us"), functools.partial(times, unit))


def _timestamp(unit: str, kind: pa.DataType) -> Logical:
    return Logical(kind, functools.partial(timestamps, unit, kind))


_CONNECT, _DEBEZIUM = "org.apache.kafka.connect.data.", "io.debezium.time."
_LOCAL = pa.timestamp("us")
_OF_INTEGERS = {
    **dict.fromkeys(["date", f"{_CONNECT}Date", f"{_DEBEZIUM}Date"], Logical(pa.date32(), dates)),
    **dict.fromkeys(["time-millis", f"{_CONNECT}Time", f"{_DEBEZIUM}Time"], _time("ms")),
    **dict.fromkeys(["time-micros", f"{_DEBEZIUM}MicroTime"], _time("us")),
    f"{_DEBEZIUM}NanoTime": _time("ns"),
    "timestamp-millis": _timestamp("ms", INSTANT),
    "timestamp-micros": _timestamp("us", INSTANT),
    "timestamp-nanos": _timestamp("ns", INSTANT),
    "local-timestamp-millis": _timestamp("ms", _LOCAL),
    **dict.fromkeys([f"{_CONNECT}Timestamp", f"{_DEBEZIUM}Timestamp"], _timestamp("ms", _LOCAL)),
    **dict.fromkeys(["local-timestamp-micros", f"{_DEBEZIUM}MicroTimestamp"], _timestamp("us", _LOCAL)),
    **dict.fromkeys(["local-timestamp-nanos", f"{_DEBEZIUM}NanoTimestamp"], _timestamp("ns", pa.timestamp("ns"))),
    f"{_DEBEZIUM}MicroDuration": Logical(pa.month_day_nano_interval(), intervals),
}
_OF_TEXT = {
    f"{_DEBEZIUM}ZonedTimestamp": Logical(INSTANT, zoned_texts),
    f"{_DEBEZIUM}IsoTimestamp": Logical(_LOCAL, zoned_texts),
    f"{_DEBEZIUM}IsoDate": Logical(pa.date32(), lambda texts: Values(pc.utf8_rtrim(texts, "Z"))),
    f"{_DEBEZIUM}IsoTime": Logical(pa.time64("us"), lambda texts: Values(pc.utf8_rtrim(texts, "Z"))),
}
