"""The arithmetic operators on dates, timestamps and intervals."""

import datetime

from dstream.spark.expressions import values as V
from dstream.spark.expressions.definitions import Invocation
from dstream.spark.expressions.literals import UNIT_US
from dstream.spark.expressions.to_text import interval_amount
from dstream.spark.expressions.values import Value, instant, let, local_time
from dstream.spark.sql import types as T

_DAYS = T.DayTimeIntervalType(T.DayTimeIntervalType.DAY)


def is_temporal(value: Value) -> bool:
    """Whether it is a date, a timestamp or an interval."""
    return isinstance(value.type, T.DatetimeType | T.AnsiIntervalType)


def add(call: Invocation, sign: str, a: Value, b: Value) -> Value:
    """`a + b` or `a - b`, of which one at least is temporal."""
    is_interval = isinstance(a.type, T.AnsiIntervalType)
    if is_interval and (isinstance(b.type, T.AnsiIntervalType) or b.type == V.NULL):
        a, b = call.unify([a, b])
        return call.result(f"({a} {sign} {b})", a.type)
    if sign == "+" and not isinstance(a.type, T.DatetimeType) and not isinstance(b.type, T.AnsiIntervalType):
        a, b = b, a
    if b.type == V.NULL and sign == "+":
        b = call.cast(b, T.DayTimeIntervalType())
    if isinstance(b.type, T.AnsiIntervalType):
        return _shift(call, sign, a, b)
    if a.type == V.DATE and b.type in (V.BYTE, V.SHORT, V.INT):
        name = f"date_{'add' if sign == '+' else 'sub'}({a.text}, {b.text})"
        return call.result(f"({a} {sign} {call.cast(b, V.INT)})", V.DATE, name=name)
    if (
        sign == "-"
        and (call.scope.ansi or b.type != V.STRING)
        and all(isinstance(each.type, T.DatetimeType | T.StringType | T.NullType) for each in (a, b))
    ):
        return _difference(call, a, b)
    raise call.mismatch("a time can be moved by an interval, and a date by an INT too")


def scale(call: Invocation, sign: str, a: Value, b: Value, divisor: str) -> Value:
    """An interval times a number, or divided by one, which `divisor` guards."""
    family = type(a.type)
    if not issubclass(family, T.AnsiIntervalType) or not isinstance(b.type, T.NumericType):
        raise call.mismatch("only an interval and a number can be multiplied or divided")
    amount = interval_amount(a, a.type)
    if sign == "*" and isinstance(b.type, T.IntegralType):
        scaled = f"{amount} * {b}"
    else:
        scaled = f"CAST(round(CAST({amount} AS DOUBLE) {sign} CAST({divisor} AS DOUBLE)) AS BIGINT)"
    maker = "to_months" if family is T.YearMonthIntervalType else "to_microseconds"
    return call.result(f"{maker}({scaled})", family(), name=f"({a.text} {sign} {b.text})")


def _shift(call: Invocation, sign: str, time: Value, by: Value) -> Value:
    name, zone, given = f"{time.text} {sign} {by.text}", call.scope.timezone, time.type
    if not isinstance(given, T.DatetimeType | T.StringType | T.NullType):
        raise call.mismatch("only a date or a timestamp can be moved by an interval")
    in_months = isinstance(by.type, T.YearMonthIntervalType)
    if given == V.DATE and (in_months or by.type == _DAYS):
        days = f"extractansiintervaldays({by.text})"
        name = name if in_months else f"date_add({time.text}, {days if sign == '+' else f'(- {days})'})"
        return call.result(f"CAST({time} {sign} {by} AS DATE)", V.DATE, name=name)
    time = call.cast(time, V.TIMESTAMP_NTZ if given == V.TIMESTAMP_NTZ else V.TIMESTAMP)
    is_short = not in_months and by.literal is not None and abs(by.literal.value) < datetime.timedelta(1)
    is_fixed = isinstance(V.tzinfo(zone), datetime.timezone)
    if time.type == V.TIMESTAMP_NTZ or is_short or (is_fixed and not in_months):
        sql = f"({time} {sign} {by})"
    elif in_months:
        sql = instant(f"({local_time(time, zone)} {sign} {by})", zone)
    else:  # Whole days follow the zone's calendar, and the rest its clock.
        days, rest = (f"epoch_us({by}) {operator} {UNIT_US['day']}" for operator in ("//", "%"))

        def move(start: str) -> str:
            moved = instant(f"({local_time(start, zone)} {sign} to_days(CAST({days} AS INTEGER)))", zone)
            return f"(if({days} = 0, {start}, {moved}) {sign} to_microseconds({rest}))"

        sql = let(time, move)
    moved = Value(sql, time.type, time.nullable or by.nullable, name)
    return call.result(call.cast(moved, V.STRING).sql, V.STRING, True, name=name) if given == V.STRING else moved


def _difference(call: Invocation, a: Value, b: Value) -> Value:
    """Spark subtracts what the clocks show, so a day on which they change still has 24 hours."""
    kinds = {a.type, b.type}
    kind = next(each for each in (V.TIMESTAMP, V.TIMESTAMP_NTZ, V.DATE) if each in kinds)
    a, b = call.cast(a, kind), call.cast(b, kind)
    x, y = (local_time(each, call.scope.timezone) if kind == V.TIMESTAMP else each.sql for each in (a, b))
    result = _DAYS if kind == V.DATE else T.DayTimeIntervalType()
    day = UNIT_US["day"]  # In microseconds alone, more than 292 years would wrap around in Arrow.
    span = f"(epoch_us({x}) - epoch_us({y}))"
    sql = let(span, lambda us: f"(to_days(CAST({us} // {day} AS INTEGER)) + to_microseconds({us} % {day}))")
    return call.result(sql, result, a.nullable or b.nullable)
