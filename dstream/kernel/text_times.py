"""Dates, times and timestamps in the spellings that people use. A zone offset is applied, and no digit is dropped."""

import pyarrow as pa
import pyarrow.compute as pc

from dstream.core.errors import JobError
from dstream.kernel.database import SqlError, literal, query
from dstream.kernel.records import Values, fault_where, first_fault, mask, matches
from dstream.kernel.spelling import EITHER_ORDER, Spelling

_NAME = "[a-z]{3,9}"
_DAY = (
    rf"\d{{4}}[-/.](?:\d\d?|{_NAME})[-/.]\d\d?|\d{{8}}|\d\d?[-/.]\d\d?[-/.]\d{{4}}"
    rf"|\d\d?(?:st|nd|rd|th)?[-/. ]+{_NAME}[-/., ]+\d{{4}}|{_NAME}[-/. ]+\d\d?(?:st|nd|rd|th)?[-/, ]+\d{{4}}"
)
_CLOCK = r"(\d\d?)(?::(\d\d)(?::(\d\d)(?:[.,](\d{1,9})0*)?)?)?\s*(?:([ap])\.?m\.?)?"
_ZONE = r"\s*(?:z|utc|gmt)?(?:([+-])([01]?\d|2[0-3])(?::?([0-5]\d))?)?"
_STAMP = rf"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?({_DAY})(?:(?:t|,? +){_CLOCK}{_ZONE})?$"
_PARTS = ["day", "hour", "minute", "second", "fraction", "half", "sign", "zone_hours", "zone_minutes"]
_YEAR_FIRST = ["%Y-%m-%d", "%Y-%b-%d"]
_YEAR_LAST = ["%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y"]
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_ORDER_CAUSE = "may have the day or the month first"
_ORDER_REMEDY = 'Say which, with timestampFormat="%d/%m/%Y" or "%m/%d/%Y"'

# Both queries give whole `seconds` since the epoch, and `nanos`. A part that a text lacks is ''.
_SPELLED = r"""
    WITH parts AS (SELECT unnest(regexp_extract(lower(x), {pattern}, {parts})) FROM t),
    numbers AS (
        SELECT {day} AS day, half, fraction, ('0' || hour)::int AS h, ('0' || minute)::int AS m,
            ('0' || second)::int AS s, if(sign = '-', -60, 60) AS turn,
            ('0' || zone_hours)::int * 60 + ('0' || zone_minutes)::int AS zone
        FROM parts)
    SELECT CASE WHEN m < 60 AND s < 60 AND if(half = '', h < 24, h BETWEEN 1 AND 12)
        THEN day + if(half = '', h, h % 12 + if(half = 'p', 12, 0)) * 3600 + m * 60 + s - turn * zone END AS seconds,
        rpad(fraction, 9, '0')::bigint AS nanos
    FROM numbers"""
_FORMATTED = """
    WITH parsed AS (SELECT try_strptime(x, {format}) AS v FROM t),
    split AS (SELECT v, epoch_ms(date_trunc('second', v::timestamp)) // 1000 AS seconds FROM parsed)
    SELECT if(year(v) >= 1000, seconds, NULL) AS seconds, nanosecond(v) % 1000000000 AS nanos FROM split"""


def check_format(format: str) -> None:
    """Refuse a `timestampFormat` that DuckDB cannot use, or that has no directive."""
    remedy = 'Write it with the directives of strptime, such as "%d/%m/%Y %H:%M".'
    if not isinstance(format, str) or "%" not in format:
        raise JobError(f"timestampFormat {format!r} has no % directive.", remedy)
    try:
        query(_FORMATTED.format(format=literal(format)), t=pa.table({"x": [""]}))
    except SqlError as error:
        raise JobError(f"timestampFormat {format!r} cannot be used: {error}", remedy) from None


def read_times(texts: pa.Array, kind: pa.DataType, spelling: Spelling) -> Values:
    """Null where a text is not of that kind, with the reason if there is more to say than that."""
    encoded = texts.dictionary_encode()
    distinct, unclear = encoded.dictionary, None
    if pa.types.is_time(kind):
        moments = _moments(distinct, rf"^(){_CLOCK}()()()$", "if(minute = '' AND half = '', NULL, 0::bigint)")
    else:
        day_first = spelling.day_first if matches(distinct, r"^\d\d?[-/]\d\d?[-/]\d{4}").any() else None
        moments = _moments(distinct, _STAMP, _day_sql(day_first))
        if spelling.timestamp_format:
            given = query(_FORMATTED.format(format=literal(spelling.timestamp_format)), t=pa.table({"x": distinct}))
            fits = given["seconds"].is_valid()
            moments = pa.table({name: pc.if_else(fits, given[name], moments[name]) for name in given.column_names})
        if day_first is None:
            either = matches(distinct, EITHER_ORDER) & mask(moments["seconds"].combine_chunks().is_null())
            unclear = mask(pa.array(either).take(encoded.indices))
            spelling.refuse_habit(texts, unclear, EITHER_ORDER, _ORDER_CAUSE, _ORDER_REMEDY)
    array = _as_kind(moments, kind)
    read = mask(moments["seconds"].combine_chunks().is_valid())
    reasons = first_fault(
        [
            fault_where(read & mask(array.is_null()), "is too precise or too far off for this type"),
            fault_where(~read, "is no date or time in a known spelling. For another, pass timestampFormat=..."),
        ]
    )
    reasons = None if reasons is None else reasons.take(encoded.indices)
    doubts = None if unclear is None else fault_where(unclear, f"{_ORDER_CAUSE}. {_ORDER_REMEDY}")
    return Values(array.take(encoded.indices), first_fault([doubts, reasons]))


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
        sql = f"CASE WHEN nanos % {step} = 0 THEN try_cast({count} AS bigint) END"
    return query(f"SELECT {sql} FROM t", t=moments)[0].combine_chunks().view(kind)
