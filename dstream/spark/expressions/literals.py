"""Constants: the Spark type of a Python value, and its SQL and name."""

import datetime
import decimal
import math
import struct
from typing import Any

from dstream.expr.database import literal as quoted
from dstream.spark.errors import PySparkTypeError
from dstream.spark.expressions import tree
from dstream.spark.expressions import values as V
from dstream.spark.expressions.storage import sql_type
from dstream.spark.sql import types as T

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
UNIT_US = {"day": 86_400_000_000, "hour": 3_600_000_000, "minute": 60_000_000, "second": 1_000_000}


def literal_of(value: Any) -> tree.Node:
    """What `lit(value)` means."""
    if type(value).__module__ == "numpy":
        kinds = {"int8": V.BYTE, "int16": V.SHORT, "int32": V.INT, "int64": V.LONG, "float32": V.FLOAT}
        kind = None if value.ndim else kinds.get(value.dtype.name)
        return tree.Literal(value.item(), kind) if kind else literal_of(list(value) if value.ndim else value.item())
    match value:
        case None:
            return tree.Literal(None, V.NULL)
        case bool():
            return tree.Literal(value, V.BOOLEAN)
        case int() if -(2**63) <= value < 2**63:
            return tree.Literal(int(value), V.INT if -(2**31) <= value < 2**31 else V.LONG)
        case float():
            return tree.Literal(value, V.DOUBLE)
        case str():
            return tree.Literal(str.__str__(value), V.STRING)
        case bytes() | bytearray():
            return tree.Literal(bytes(value), V.BINARY)
        case decimal.Decimal() if value.is_finite() and decimal_type(value).precision <= 38:
            return tree.Literal(value, decimal_type(value))
        case datetime.datetime():
            return tree.Literal(value.astimezone(datetime.UTC), V.TIMESTAMP)
        case datetime.date():
            return tree.Literal(value, V.DATE)
        case datetime.timedelta():
            return tree.Literal(value, T.DayTimeIntervalType())
        case list() | tuple():
            return tree.Call("array", tuple(map(literal_of, value)))
    raise PySparkTypeError(f"{value!r}, of the class {type(value).__name__}, cannot be a literal.")


def decimal_type(value: decimal.Decimal) -> T.DecimalType:
    """The narrowest type that holds it as it is written."""
    _, digits, exponent = value.as_tuple()
    scale = max(-int(exponent), 0)
    return T.DecimalType(max(len(digits) + max(int(exponent), 0), scale), scale)


def constant(node: tree.Literal, zone: str = "UTC") -> V.Value:
    """A literal, resolved. A year-month interval's value is its months, and a calendar one's (months, days, µs)."""
    value, kind = node.value, node.type
    sql, name = (f"CAST(NULL AS {sql_type(kind)})", "NULL") if value is None else _spell(value, kind, zone)
    return V.Value(sql, kind, value is None, name, name, literal=node, is_constant=True)


def java_number(value: float, *, single: bool = False) -> str:
    """A double, or a float, as Java prints it.

    >>> java_number(1e7), java_number(0.001), java_number(0.1, single=True)
    ('1.0E7', '0.001', '0.1')
    """
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if single:
        candidates = (float(f"{value:.{digits}g}") for digits in range(2, 10))
        value = next(c for c in candidates if abs(c) < 3.4028236e38 and struct.pack("f", c) == struct.pack("f", value))
    if value == 0 or 1e-3 <= abs(value) < 1e7:
        return repr(value)
    exact = decimal.Decimal(repr(value)).normalize()
    first, *rest = exact.as_tuple().digits
    return f"{'-' * (value < 0)}{first}.{''.join(map(str, rest)) or 0}E{exact.adjusted()}"


def _spell(value: Any, kind: T.DataType, zone: str) -> tuple[str, str]:
    match kind:
        case T.StringType():
            return f"({quoted(value)})" if "\0" in value else quoted(value), value
        case T.BooleanType():
            return str(value).upper(), str(value).lower()
        case T.IntegerType() if value >= 0:
            return str(value), str(value)
        case T.IntegralType():
            return f"CAST({value} AS {sql_type(kind)})", str(value)
        case T.DecimalType():
            return f"CAST('{value:f}' AS {sql_type(kind)})", f"{value:f}"
        case T.FractionalType():
            return f"CAST('{value!r}' AS {sql_type(kind)})", java_number(value, single=kind == V.FLOAT)
        case T.BinaryType():
            return f"unhex('{value.hex()}')", f"X'{value.hex().upper()}'"
        case T.DateType():
            return f"DATE '{value}'", f"DATE '{value}'"
        case T.TimestampNTZType():
            return f"TIMESTAMP '{value}'", f"TIMESTAMP_NTZ '{_clock(value)}'"
        case T.TimestampType():
            shown = _clock(value.astimezone(V.tzinfo(zone)))
            return f"make_timestamptz({(value - _EPOCH) // _MICROSECOND})", f"TIMESTAMP '{shown}'"
        case T.DayTimeIntervalType():
            return f"to_microseconds({value // _MICROSECOND})", interval_text(value // _MICROSECOND, kind)
        case T.YearMonthIntervalType():
            return f"to_months({value})", interval_text(value, kind)
    months, days, micros = value
    return f"(to_months({months}) + to_days({days}) + to_microseconds({micros}))", f"INTERVAL '{_calendar(*value)}'"


def interval_text(amount: int, kind: T.AnsiIntervalType) -> str:
    """So many microseconds, or months, as Spark prints an interval."""
    sizes = {**UNIT_US, "year": 12, "month": 1}
    text, rest = "-" * (amount < 0), abs(amount)
    for at, unit in enumerate(kind.units[kind.startField : kind.endField + 1]):
        count, rest = divmod(rest, sizes[unit])
        separator = {"hour": " ", "month": "-"}.get(unit, ":") if at else ""
        text += f"{separator}{count:0{2 if unit in ('hour', 'minute', 'second') else 1}}"
    if kind.units[kind.endField] == "second":
        text += f".{rest:06}".rstrip("0").rstrip(".")
    return f"INTERVAL '{text}' {kind.simpleString().removeprefix('interval ').upper()}"


def _calendar(months: int, days: int, micros: int) -> str:
    sign, rest = (-1 if micros < 0 else 1), abs(micros)
    seconds = decimal.Decimal(sign * (rest % 60_000_000)).scaleb(-6).normalize()
    counts = [int(months / 12), int(math.fmod(months, 12)), days]
    counts += [sign * (rest // UNIT_US["hour"]), sign * (rest // UNIT_US["minute"] % 60)]
    parts = zip(
        [*map(str, counts), f"{seconds:f}"], ["years", "months", "days", "hours", "minutes", "seconds"], strict=True
    )
    return " ".join(f"{count} {unit}" for count, unit in parts if count != "0") or "0 seconds"


def _clock(value: datetime.datetime) -> str:
    text = str(value.replace(tzinfo=None))
    return text.rstrip("0") if value.microsecond else text
