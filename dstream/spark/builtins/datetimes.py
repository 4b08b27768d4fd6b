"""Dates and timestamps: their parts, arithmetic, conversions and text."""

import zoneinfo

from dstream.core import codes
from dstream.expr.database import literal
from dstream.spark.errors import analysis, unsupported
from dstream.spark.expressions.definitions import (
    ANY,
    ANY_TIMESTAMP,
    INTEGRAL,
    NUMERIC,
    Family,
    Invocation,
    builder,
    define,
)
from dstream.spark.expressions.fallbacks import invalid, is_strict
from dstream.spark.expressions.templates import attempt, fill
from dstream.spark.expressions.time_patterns import print_time, read_time
from dstream.spark.expressions.values import (
    BOOLEAN,
    DATE,
    DOUBLE,
    INT,
    LONG,
    STRING,
    TIMESTAMP,
    TIMESTAMP_NTZ,
    Value,
    fail,
    instant,
    let,
    local_time,
    tzinfo,
)
from dstream.spark.sql import types as T

_DEFAULT = "yyyy-MM-dd HH:mm:ss"
_DAYS = Family("a number of days", (T.ByteType, T.ShortType, T.IntegerType))
_TIME = Family("a time or text", (T.StringType, T.DatetimeType), (STRING,))
_DAY_US = 86_400_000_000
_UNIT_US = {"microsecond": 1, "millisecond": 1000, "second": 10**6, "minute": 60 * 10**6, "hour": 3600 * 10**6}
_UNIT_US |= {"day": _DAY_US, "dayofyear": _DAY_US, "week": 7 * _DAY_US}
_UNIT_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_DATE_UNITS = {"yyyy": "year", "yy": "year", "mon": "month", "mm": "month"} | {u: u for u in (*_UNIT_MONTHS, "week")}
_WEEKDAYS = ["MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY", "SUNDAY"]
_FIELDS = {
    name: function
    for function, names in {
        "year": "year y years yr yrs",
        "quarter": "quarter qtr",
        "month": "month mon mons months",
        "weekofyear": "week w weeks",
        "day": "day d days",
        "dayofweek": "dayofweek dow",
        "dayofyear": "doy",
        "hour": "hour h hours hr hrs",
        "minute": "minute m min mins minutes",
        "second": "second s sec seconds secs",
    }.items()
    for name in names.split()
}


def _floor(number: str, size: int) -> str:
    return fill("(({0} - ({0} % {size} + {size}) % {size}) // {size})", number, size=size)


def _local(call: Invocation, time: Value) -> str:
    return time.sql if time.type == TIMESTAMP_NTZ else local_time(time, call.scope.timezone)


def _zone(call: Invocation, at: int) -> str:
    zone = call.constant(at)
    zone = {"PST": "America/Los_Angeles", "CST": "America/Chicago", "IST": "Asia/Kolkata", "EST": "-05:00"}.get(
        zone, zone
    )
    try:
        tzinfo(zone)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise unsupported(f"the time zone {zone!r}", "Give a region such as Europe/Paris, or an offset.") from None
    return str(zone)


for _names, _sql in {
    "year": "year({0})",
    "quarter": "quarter({0})",
    "month": "month({0})",
    "day dayofmonth": "day({0})",
    "dayofyear": "dayofyear({0})",
    "dayofweek": "dayofweek({0}) + 1",
    "weekday": "isodow({0}) - 1",
    "weekofyear": "weekofyear({0})",
    "unix_date": "{0} - DATE '1970-01-01'",
}.items():
    define(_names, [DATE], INT, f"CAST({_sql} AS INTEGER)")

define("dayname", [DATE], STRING, "strftime({0}, '%a')")
define("monthname", [DATE], STRING, "strftime({0}, '%b')")
define("last_day", [DATE], DATE, "last_day({0})")
define("date_from_unix_date", [INT], DATE, "(DATE '1970-01-01' + {0})")
define("datediff date_diff", [DATE, DATE], INT, "CAST({0} - {1} AS INTEGER)")
define("add_months", [DATE, INT], DATE, "CAST({0} + to_months({1}) AS DATE)")
define("timestamp_millis", [INTEGRAL], TIMESTAMP, "make_timestamptz(CAST({0} AS BIGINT) * 1000)")
define("timestamp_micros", [INTEGRAL], TIMESTAMP, "make_timestamptz(CAST({0} AS BIGINT))")
define("current_timestamp now", [], TIMESTAMP, "now()", foldable=False)


@builder("current_date curdate localtimestamp", [], foldable=False)
def _today(call: Invocation) -> Value:
    kind = TIMESTAMP_NTZ if call.name == "localtimestamp" else DATE
    name = "current_date()" if kind == DATE else ""
    return call.result(call.cast(call.invoke("now"), kind).sql, kind, name=name)


@builder("current_timezone", [])
def _current_timezone(call: Invocation) -> Value:
    return call.result(literal(call.scope.timezone), STRING)


@builder("hour minute second", [ANY_TIMESTAMP])
def _clock_part(call: Invocation) -> Value:
    return call.result(f"CAST({call.name}({_local(call, call[0])}) AS INTEGER)", INT)


@builder("extract date_part datepart", [STRING, ANY])
def _extract(call: Invocation) -> Value:
    function = _FIELDS.get(str(call.constant(0)).lower())
    if function is None or not isinstance(call[1].type, T.DatetimeType | T.StringType):
        raise unsupported(f"extracting {call[0].text} from {call[1].type.simpleString()}")
    name = f"{call.name}({call[0].text}{',' if call.name == 'date_part' else ' FROM'} {call[1].text})"
    if function != "second":
        part = call.invoke(function, call[1])
        return call.result(part.sql, INT, part.nullable, name=name)
    time = call.coerce(call[1], ANY_TIMESTAMP)
    sql = f"CAST(CAST(microsecond({_local(call, time)}) AS DECIMAL(8,0)) * 0.000001 AS DECIMAL(8,6))"
    return call.result(sql, T.DecimalType(8, 6), time.nullable, name=name)


@builder("date_add dateadd date_sub", [DATE, ANY])
def _date_add(call: Invocation) -> Value:
    name = f"{call.name.replace('dateadd', 'date_add')}({call[0].text}, {call[1].text})"
    days = call.coerce(call[1], INT if isinstance(call[1].type, T.StringType | T.NullType) else _DAYS)
    return call.result(f"({call[0]} {'-' if call.name == 'date_sub' else '+'} {days})", DATE, name=name)


@builder("next_day", [DATE, STRING], nullable=True)
def _next_day(call: Invocation) -> Value:
    names = [day[:length] for day in _WEEKDAYS for length in (2, 3, None)]
    unknown = invalid(call, "ILLEGAL_DAY_OF_WEEK", "{1}", "' is not a day of the week.'")
    wanted = f"coalesce((list_position({names}, upper({{1}})) + 2) // 3, {unknown})"
    sql = f"if({{0}} IS NULL OR {{1}} IS NULL, NULL, {{0}} + CAST(({wanted} - isodow({{0}}) + 6) % 7 + 1 AS INTEGER))"
    return call.result(fill(sql, *call.args), DATE)


@builder("months_between", [TIMESTAMP, TIMESTAMP, BOOLEAN], defaults=(True,))
def _months_between(call: Invocation) -> Value:
    months = "CAST((year({0}) - year({1})) * 12 + month({0}) - month({1}) AS DOUBLE)"
    # The time of day is the time since midnight, which is not what the clocks show after they change.
    zone, day = call.scope.timezone, literal("day")
    a, b = (f"(epoch_us({{{at + 2}}}) - epoch_us({instant(f'date_trunc({day}, {{{at}}})', zone)}))" for at in (0, 1))
    exact = f"{months} + ((day({{0}}) - day({{1}})) * 86400 + {a} // 1000000 - {b} // 1000000) / 2678400"
    times = call.args[:2]
    is_whole = "day({0}) = day({1}) OR (day({0}) = day(last_day({0})) AND day({1}) = day(last_day({1})))"
    part = f"floor(({exact}) * 1e8 + 0.5) / 1e8" if call.constant(2) else exact
    return call.result(
        fill(f"if({is_whole}, {months}, {part})", *(_local(call, time) for time in times), *times), DOUBLE
    )


@builder("trunc", [DATE, STRING], nullable=True)
def _trunc(call: Invocation) -> Value:
    unit = _DATE_UNITS.get(str(call.constant(1)).lower())
    return call.result(f"CAST({f'date_trunc({unit!r}, {call[0]})' if unit else 'NULL'} AS DATE)", DATE)


@builder("date_trunc", [STRING, TIMESTAMP], nullable=True)
def _date_trunc(call: Invocation) -> Value:
    unit, zone = str(call.constant(0)).lower(), call.scope.timezone
    if unit in _DATE_UNITS or unit in ("day", "dd"):
        sql = instant(f"date_trunc('{_DATE_UNITS.get(unit, 'day')}', {local_time(call[1], zone)})", zone)
    elif _UNIT_US.get(unit, _DAY_US) < _DAY_US:
        # Taking away what is past the hour keeps the offset, where clocks show one hour twice.
        past = f"(epoch_us({local_time('{0}', zone)}) % {{size}} + {{size}}) % {{size}}"
        sql = fill(f"make_timestamptz(epoch_us({{0}}) - {past})", call[1], size=_UNIT_US[unit])
    else:
        sql = "CAST(NULL AS TIMESTAMPTZ)"
    return call.result(sql, TIMESTAMP)


def _unit(call: Invocation) -> str:
    unit = str(call.constant(0)).lower()
    if unit not in _UNIT_US and unit not in _UNIT_MONTHS:
        remedy = f"Use one of: {', '.join([*_UNIT_US, *_UNIT_MONTHS])}."
        raise analysis(codes.INVALID_ARGUMENT, f"{call.name} has no unit {unit!r}.", remedy)
    return unit


@builder("timestampadd", [STRING, LONG, ANY_TIMESTAMP])
def _timestampadd(call: Invocation) -> Value:
    unit, count, time = _unit(call), call[1], call[2]
    if _UNIT_US.get(unit, _DAY_US) < _DAY_US:
        return call.result(f"({time} + to_microseconds({count} * {_UNIT_US[unit]}))", time.type)
    step = (
        f"to_months({count} * {_UNIT_MONTHS[unit]})"
        if unit in _UNIT_MONTHS
        else f"to_days({count} * {_UNIT_US[unit] // _DAY_US})"
    )
    local = f"({_local(call, time)} + {step})"
    return call.result(local if time.type == TIMESTAMP_NTZ else instant(local, call.scope.timezone), time.type)


@builder("timestampdiff", [STRING, TIMESTAMP, TIMESTAMP])
def _timestampdiff(call: Invocation) -> Value:
    unit = _unit(call)
    if unit in _UNIT_US:
        sql = f"((epoch_us({{1}}) - epoch_us({{0}})) // {_UNIT_US[unit]})"
    else:
        within = "epoch_us({0}) - epoch_us(date_trunc('month', {0}))"
        place = f"((year({{0}}) * 12 + month({{0}})) * {{month}} + {within})"
        between = f"{place.replace('{0}', '{1}')} - {place}"
        sql = f"CAST(({between}) // {{month}} // {_UNIT_MONTHS[unit]} AS BIGINT)"
    return call.result(fill(sql, _local(call, call[1]), _local(call, call[2]), month=32 * _DAY_US), LONG)


@builder("from_utc_timestamp to_utc_timestamp", [TIMESTAMP, STRING])
def _shift(call: Invocation) -> Value:
    source, target = ("UTC", _zone(call, 1))[:: 1 if call.name.startswith("to") else -1]
    return call.result(instant(local_time(call[0], source), target), TIMESTAMP)


@builder("timestamp_seconds", [NUMERIC])
def _timestamp_seconds(call: Invocation) -> Value:
    if isinstance(call[0].type, T.IntegralType):
        return call.result(f"make_timestamptz(CAST({call[0]} AS BIGINT) * 1000000)", TIMESTAMP)
    if isinstance(call[0].type, T.DecimalType):
        inexact = fail("ARITHMETIC_OVERFLOW", "{0}", "' seconds is not a whole number of microseconds.'")
        micros = f"if(round({{0}}, 6) != {{0}}, {inexact}, CAST(CAST({{0}} AS DECIMAL(30,6)) * 1000000 AS BIGINT))"
        return call.result(f"make_timestamptz({fill(micros, call[0])})", TIMESTAMP)
    sql = "make_timestamptz(if(isfinite({0}), CAST(trunc(CAST({0} AS DOUBLE) * 1e6) AS BIGINT), NULL))"
    return call.result(fill(sql, call[0]), TIMESTAMP, True)


@builder("unix_seconds unix_millis unix_micros", [Family("a timestamp", (T.TimestampType,))])
def _unix(call: Invocation) -> Value:
    size = {"unix_seconds": 10**6, "unix_millis": 1000}.get(call.name)
    return call.result(_floor(f"epoch_us({call[0]})", size) if size else f"epoch_us({call[0]})", LONG)


@builder("make_date", [INT, INT, INT])
def _make_date(call: Invocation) -> Value:
    if is_strict(call):
        return call.result(f"make_date({call[0]}, {call[1]}, {call[2]})", DATE)
    return call.result(attempt("make_date({0}, {1}, {2})", *call.args), DATE, True)


@builder("make_timestamp", [INT, INT, INT, INT, INT, T.DecimalType(16, 6), STRING], optional=1)
def _make_timestamp(call: Invocation) -> Value:
    bad = invalid(call, "DATETIME_FIELD_OUT_OF_BOUNDS", "'A field of make_timestamp is out of range.'")
    micros = "(CAST({1} AS BIGINT) * 60 + {2}) * 60000000 + CAST({3} * 1000000 AS BIGINT)"
    is_bad = "{1} NOT BETWEEN 0 AND 23 OR {2} NOT BETWEEN 0 AND 59 OR {3} NOT BETWEEN 0 AND 60"
    day = call.invoke("make_date", *call.args[:3])
    local = fill(f"if({is_bad}, {bad}, make_timestamp(epoch_us({{0}}) + {micros}))", day, *call.args[3:6])
    zone = _zone(call, 6) if call.args[6:] else call.scope.timezone
    return call.result(instant(local, zone), TIMESTAMP, None if is_strict(call) else True)


@builder("date_format", [TIMESTAMP, STRING])
def _date_format(call: Invocation) -> Value:
    return call.result(print_time(call[0], _pattern(call), call.scope.timezone), STRING)


@builder("from_unixtime", [LONG, STRING], defaults=(_DEFAULT,), nullable=True)
def _from_unixtime(call: Invocation) -> Value:
    return call.result(
        print_time(f"make_timestamptz({call[0]} * 1000000)", _pattern(call), call.scope.timezone), STRING
    )


def _pattern(call: Invocation) -> str:
    if (pattern := call.constant(1)) is None:
        raise unsupported(f"a null pattern in {call.name}")
    return str(pattern)


def _parsed(call: Invocation, kind: T.DataType) -> Value:
    """The first argument as a timestamp, by the pattern in the second if it is text."""
    time = call.coerce(call[0], _TIME)
    if time.type == TIMESTAMP_NTZ and kind == TIMESTAMP:
        return Value(instant(time, "UTC"), kind)
    if time.type != STRING:
        return call.cast(time, kind)
    pattern = _pattern(call)

    def read(text: str) -> str:
        sql = read_time(text, pattern, call.scope.timezone if kind == TIMESTAMP else None)
        error = fail(
            "CANNOT_PARSE_TIMESTAMP", "'The text '''", text, literal(f"' does not fit the pattern {pattern!r}.")
        )
        return f"coalesce({sql}, if({text} IS NULL, NULL, {error}))" if is_strict(call) else sql

    return Value(let(time, read), kind)


@builder(
    "to_timestamp try_to_timestamp to_timestamp_ltz to_timestamp_ntz to_date try_to_date", [ANY, STRING], optional=1
)
def _to_time(call: Invocation) -> Value:
    kind = DATE if call.name.endswith("date") else TIMESTAMP_NTZ if call.name.endswith("ntz") else TIMESTAMP
    if len(call) == 2:
        time = _parsed(call, TIMESTAMP if kind == DATE else kind)
    else:
        time = call[0] if kind == TIMESTAMP and isinstance(call[0].type, T.NumericType) else call.coerce(call[0], _TIME)
    time = call.cast(time, kind, safe=call.name.startswith("try_") and time.type == STRING)
    return call.result(time.sql, kind, time.nullable or len(call) == 2)


@builder("unix_timestamp to_unix_timestamp", [_TIME, STRING], optional=2, foldable=False, nullable=True)
def _unix_timestamp(call: Invocation) -> Value:
    call.args = call.args or [call.invoke("current_timestamp")]
    call.args += [] if call.args[1:] else [Value(literal(_DEFAULT), STRING, False, text=_DEFAULT, is_constant=True)]
    return call.result(f"(epoch_us({_parsed(call, TIMESTAMP)}) // 1000000)", LONG)


@builder("window", [ANY_TIMESTAMP, STRING, STRING, STRING], optional=2, kind="time_window", display="window")
@builder("session_window", [ANY_TIMESTAMP, ANY], kind="time_window", display="session_window")
def _window(call: Invocation) -> Value:
    """The planner puts a column in its place."""
    kind = T.StructType().add("start", call[0].type).add("end", call[0].type)
    return call.result(fail("UNSUPPORTED_FEATURE", literal(f"{call.name} cannot be used here.")), kind, False)


@builder("window_time", [Family("a window", (T.StructType,))])
def _window_time(call: Invocation) -> Value:
    end = call.invoke(".", call[0], "end")
    return call.result(f"({end} - to_microseconds(1))", end.type, True)
