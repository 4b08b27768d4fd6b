"""Dates, times and timestamps in the spellings that people use, or as counts since 1970. A zone offset is applied.

The only digits that are dropped are those past the microsecond, in a type that counts microseconds.
"""

import functools
import re
from datetime import datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dstream.core import codes
from dstream.expr.database import SqlError, literal, query
from dstream.formats.locale import EITHER_ORDER, EPOCH_UNITS, Locale
from dstream.formats.records import Values, fault_where, first_fault, joined, mask, matches

_NAME = "[a-z]{3,9}"
_DAY = (
    rf"\d{{4}}[-/.](?:\d\d?|{_NAME})[-/.]\d\d?|\d{{8}}|\d\d?[-/.]\d\d?[-/.]\d{{4}}"
    rf"|\d\d?(?:st|nd|rd|th)?[-/. ]+{_NAME}[-/., ]+\d{{4}}|{_NAME}[-/. ]+\d\d?(?:st|nd|rd|th)?[-/, ]+\d{{4}}"
)
_CLOCK = r"(\d\d?)(?::(\d\d)(?::(\d\d)(?:[.,](\d{1,9})0*)?)?)?\s*(?:([ap])\.?m\.?)?"
_ZONE = r"\s*(z|utc|gmt)?(?:([+-])([01]?\d|2[0-3])(?::?([0-5]\d))?)?"
_STAMP = rf"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?({_DAY})(?:(?:t|,? +){_CLOCK}{_ZONE})?$"
_PARTS = ["day", "hour", "minute", "second", "fraction", "half", "utc", "sign", "zone_hours", "zone_minutes"]
_YEAR_FIRST = ["%Y-%m-%d", "%Y-%b-%d"]
_YEAR_LAST = ["%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y"]
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_ORDER_CAUSE = "may have the day or the month first"
_ORDER_REMEDY = 'Say which, with timestampFormat="%d/%m/%Y" or "%m/%d/%Y"'

_COUNT = r"^[+-]?(?:\d+(?:\.\d*)?(?:[eE][+-]?\d\d?)?|\d{4,},\d+)$"
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}

# These queries give whole `seconds` since the epoch, `nanos`, and whether the text is `zoned`.
# A part that a text lacks is ''.
_SPELLED = r"""
    WITH parts AS (SELECT unnest(regexp_extract(lower(x), {pattern}, {parts})) FROM t),
    numbers AS (
        SELECT {day} AS day, half, fraction, utc || sign <> '' AS zoned,
            ('0' || hour)::int AS h, ('0' || minute)::int AS m,
            ('0' || second)::int AS s, if(sign = '-', -60, 60) AS turn,
            ('0' || zone_hours)::int * 60 + ('0' || zone_minutes)::int AS zone
        FROM parts)
    SELECT CASE WHEN m < 60 AND s < 60 AND if(half = '', h < 24, h BETWEEN 1 AND 12)
        THEN day + if(half = '', h, h % 12 + if(half = 'p', 12, 0)) * 3600 + m * 60 + s - turn * zone END AS seconds,
        rpad(fraction, 9, '0')::bigint AS nanos, zoned
    FROM numbers"""
_FORMATTED = """
    WITH parsed AS (SELECT try_strptime(x, {format}) AS v FROM t),
    split AS (SELECT v, epoch_ms(date_trunc('second', v::timestamp)) // 1000 AS seconds FROM parsed)
    SELECT if(year(v) >= 1000, seconds, NULL) AS seconds, nanosecond(v) % 1000000000 AS nanos, {zoned} AS zoned
    FROM split"""
_COUNTED = """
    WITH exact AS (SELECT if(regexp_matches(x, {pattern}), try_cast(replace(x, ',', '.') AS decimal(38, 9)), NULL) AS v
        FROM t),
    scaled AS (SELECT replace(v::varchar, '.', '')::hugeint AS n, 1000000000::hugeint * {per_second} AS second
        FROM exact),
    split AS (SELECT n, second, (n % second + second) % second AS rest FROM scaled)
    SELECT CASE WHEN (n - rest) // second BETWEEN {first} AND {last} THEN ((n - rest) // second)::bigint END AS seconds,
        (rest // {per_second})::bigint AS nanos, true AS zoned
    FROM split"""

_DAY_S, _SECOND, _EPOCH = 86400, timedelta(seconds=1), datetime(1970, 1, 1)
_FIRST_S, _LAST_S = ((moment - _EPOCH) // _SECOND for moment in (datetime.min, datetime.max))
"""The seconds since the epoch at which the year 1 begins, and the year 9999 ends."""


def check_format(format: str) -> None:
    """Refuse a `timestampFormat` that DuckDB cannot use, or that has no directive."""
    if isinstance(format, str) and format in EPOCH_UNITS:
        return
    remedy = f'Write it with the directives of strptime, such as "%d/%m/%Y %H:%M", or as {", ".join(EPOCH_UNITS)}.'
    if not isinstance(format, str) or "%" not in format:
        raise codes.INVALID_ARGUMENT(f"timestampFormat {format!r} has no % directive.", remedy)
    if re.search("%-?[bBdjm]", format) and not re.search("%-?[yYGcx]", format):
        raise codes.INVALID_ARGUMENT(
            f"timestampFormat {format!r} has no year, so every time would fall in 1900.",
            f"Read the column as varchar, and add the year: strptime('2026 ' || t, '%Y {format}').",
        )
    try:
        _formatted(pa.array([""]), format)
    except SqlError as error:
        raise codes.INVALID_ARGUMENT(f"timestampFormat {format!r} cannot be used: {error}", remedy) from None


def cast_times(texts: pa.Array, kind: pa.DataType, locale: Locale) -> pa.Array | None:
    """Timestamps by one Arrow cast, if all are whole counts, or all are ISO 8601 with a zone, or all without."""
    units = ["us", "ns"] if kind.unit == "us" else [kind.unit]
    routes = [pa.timestamp(unit, zone) for unit in units for zone in (None, "UTC")]
    if unit := locale.epoch_unit:
        routes = [] if has_letters(texts) else [pa.int64()]
    elif locale.timestamp_format:
        return None
    for route in routes:
        try:
            texts.slice(0, 64).cast(route)  # A cast that fails is slow, as it goes on to the end.
            array = texts.cast(route)
            if unit:
                least, most = (bound.as_py() // _PER_SECOND[unit] for bound in pc.min_max(array).values())
                if least < _FIRST_S or most > _LAST_S:
                    return None
            elif locale.timezone and not route.tz:
                array = _to_utc(array.view(pa.int64()), locale.timezone, _PER_SECOND[route.unit])
            return without_nanos(array.view(pa.timestamp(unit or route.unit)), kind).cast(kind)
        except pa.ArrowInvalid:
            continue
    return None


def has_letters(texts: pa.Array) -> bool:
    """Whether a cast to integers must be avoided, as Arrow would read hexadecimal."""
    return bool(np.frombuffer(joined(texts), np.uint8).max(initial=0) > ord("9"))


def without_nanos(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Times of day or timestamps, rounded down to microseconds if they are finer and `kind` counts those."""
    if (getattr(array.type, "unit", None), getattr(kind, "unit", None)) != ("ns", "us") or pa.types.is_duration(
        array.type
    ):
        return array
    nanos = array.view(pa.int64())
    micros = pa.array(pc.fill_null(nanos, 0).to_numpy() // 1000, mask=mask(nanos.is_null()))
    return micros.view(pa.time64("us") if pa.types.is_time(array.type) else pa.timestamp("us", array.type.tz))


def read_times(texts: pa.Array, kind: pa.DataType, locale: Locale) -> Values:
    """Null where a text is not of that kind, with the reason if there is more to say than that."""
    encoded = texts.dictionary_encode()
    distinct, unclear = encoded.dictionary, None
    if pa.types.is_time(kind):
        moments = _moments(distinct, rf"^(){_CLOCK}()()()()$", "if(minute = '' AND half = '', NULL, 0::bigint)")
    else:
        day_first = locale.day_first if matches(distinct, r"^\d\d?[-/]\d\d?[-/]\d{4}").any() else None
        moments = _moments(distinct, _STAMP, _day_sql(day_first))
        if unit := locale.epoch_unit:  # In a column of dates, 20240131 is no count.
            counted = _counted(distinct, unit)
            moments = _or_else(moments, counted) if pa.types.is_date(kind) else _or_else(counted, moments)
        elif format := locale.timestamp_format:
            if "%f" in format:  # That reads six digits at most.
                moments = _or_else(_formatted(distinct, format.replace("%f", "%n")), moments)
            moments = _or_else(_formatted(distinct, format), moments)
        if locale.timezone and pa.types.is_timestamp(kind):
            seconds = moments["seconds"].combine_chunks()
            seconds = pc.if_else(moments["zoned"], seconds, _to_utc(seconds, locale.timezone))
            moments = moments.set_column(0, "seconds", seconds)
        if day_first is None:
            either = matches(distinct, EITHER_ORDER) & mask(moments["seconds"].combine_chunks().is_null())
            unclear = mask(pa.array(either).take(encoded.indices))
            locale.refuse_habit(texts, unclear, EITHER_ORDER, _ORDER_CAUSE, _ORDER_REMEDY)
    array = _as_kind(moments, kind)
    read = mask(moments["seconds"].combine_chunks().is_valid())
    reasons = first_fault(
        [
            fault_where(read & mask(array.is_null()), "is too precise or too far off for this type"),
            None if read.all() or pa.types.is_time(kind) else _other_units(distinct),
            fault_where(~read, "is no date or time in a known spelling. For another, pass timestampFormat=..."),
        ]
    )
    reasons = None if reasons is None else reasons.take(encoded.indices)
    doubts = None if unclear is None else fault_where(unclear, f"{_ORDER_CAUSE}. {_ORDER_REMEDY}")
    return Values(array.take(encoded.indices), first_fault([doubts, reasons]))


def _other_units(texts: pa.Array) -> pa.Array | None:
    """Faults for the numbers that would be times since 1973 in another unit."""
    sizes = pc.abs(pc.if_else(matches(texts, _COUNT), pc.replace_substring(texts, ",", "."), None).cast(pa.float64()))
    faults = []
    for unit, per_second in _PER_SECOND.items():
        fits = mask(pc.and_(pc.greater_equal(sizes, 1e8 * per_second), pc.less(sizes, 1e11 * per_second)))
        reason = f'is a number. If it counts {_UNIT_NAMES[unit]} since 1970, pass timestampFormat="epoch_{unit}"'
        faults.append(fault_where(fits, reason))
    return first_fault(faults)


def _or_else(moments: pa.Table, others: pa.Table) -> pa.Table:
    fits = moments["seconds"].is_valid()
    return pa.table({name: pc.if_else(fits, moments[name], others[name]) for name in moments.column_names})


def _formatted(texts: pa.Array, format: str) -> pa.Table:
    zoned = re.search(r"%[zZ]|Z$|UTC|GMT", format) is not None
    return query(_FORMATTED.format(format=literal(format), zoned=zoned), t=pa.table({"x": texts}))


def _counted(texts: pa.Array, unit: str) -> pa.Table:
    sql = _COUNTED.format(pattern=literal(_COUNT), per_second=_PER_SECOND[unit], first=_FIRST_S, last=_LAST_S)
    return query(sql, t=pa.table({"x": texts}))


def _moments(texts: pa.Array, pattern: str, day: str) -> pa.Table:
    return query(_SPELLED.format(pattern=literal(pattern), parts=_PARTS, day=day), t=pa.table({"x": texts}))


def _day_sql(day_first: bool | None) -> str:
    """The seconds at which the day begins. A date with dots has its day first everywhere."""
    dashed = r"regexp_replace(regexp_replace(day, '(\d)(st|nd|rd|th)', '\1'), '[-/., ]+', '-', 'g')"
    dmy, mdy = (f"try_strptime({dashed}, '{format}')" for format in ("%d-%m-%Y", "%m-%d-%Y"))
    only_reading = f"if({dmy} <> {mdy}, NULL, coalesce({dmy}, {mdy}))"
    return rf"""epoch_ms(CASE
        WHEN regexp_matches(day, '^\d+$') THEN try_strptime(day, '%Y%m%d')
        WHEN regexp_matches(day, '^\d\d?\.\d') THEN {dmy}
        WHEN regexp_matches(day, '^\d\d?[-/]\d') THEN {only_reading if day_first is None else dmy if day_first else mdy}
        WHEN regexp_matches(day, '^\d{{4}}') THEN try_strptime({dashed}, {_YEAR_FIRST})
        ELSE try_strptime({dashed}, {_YEAR_LAST}) END) // 1000"""


def _as_kind(moments: pa.Table, kind: pa.DataType) -> pa.Array:
    if pa.types.is_date(kind):
        sql = "CASE WHEN seconds % 86400 = 0 AND nanos = 0 THEN (seconds // 86400)::int END"
    else:
        step = 10**9 // _PER_SECOND[kind.unit]
        count = f"seconds::hugeint * {_PER_SECOND[kind.unit]} + nanos // {step}"
        sql = f"CASE WHEN nanos % {step} = 0 OR {kind.unit == 'us'} THEN try_cast({count} AS bigint) END"
    return query(f"SELECT {sql} FROM t", t=moments)[0].combine_chunks().view(kind)


def find_zone(name: str) -> tzinfo:
    """The zone with this IANA name, or this fixed offset."""
    try:
        fixed = datetime.strptime(name, "%z").tzinfo if re.match(r"[+-]", name) else None
        return fixed or ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise codes.INVALID_ARGUMENT(
            f"timezone {name!r} is not a time zone.",
            'Give a name such as "Europe/Paris", or an offset such as "+05:30".',
        ) from None


def _to_utc(counts: pa.Array, zone: str, per_second: int = 1) -> pa.Array:
    """Counts since the epoch on the zone's clocks, as counts since the epoch in UTC.

    A time that the clocks skip or repeat takes the offset from before the change, as in Spark and in Python. So 02:30
    in a skipped hour is 03:30, and a time in a repeated hour is the first of the two.
    """
    seconds = np.clip(pc.fill_null(counts, 0).to_numpy() // per_second, _FIRST_S, _LAST_S)
    at = functools.partial(_offsets_s, find_zone(zone))
    days, places = np.unique(seconds // _DAY_S, return_inverse=True)
    first, last = at(days * _DAY_S), at((days + 1) * _DAY_S - 1)
    offsets, changing = first[places], (first != last)[places]
    distinct, places = np.unique(seconds[changing], return_inverse=True)
    offsets[changing] = at(distinct)[places]
    return pc.subtract_checked(counts, pa.array(offsets * per_second))


def _offsets_s(zone: tzinfo, seconds: NDArray[np.int64]) -> NDArray[np.int64]:
    offsets = (zone.utcoffset(_EPOCH + second * _SECOND) or timedelta() for second in seconds.tolist())
    return np.array([offset // _SECOND for offset in offsets], np.int64)
