"""Spark's rules for which type values meet in, and which casts it adds unasked."""

import functools
from collections.abc import Iterable

from dstream.spark.expressions.values import BYTE, DATE, DOUBLE, FLOAT, INT, LONG, NULL, SHORT, STRING, TIMESTAMP
from dstream.spark.sql import types as T

_NUMBERS = [BYTE, SHORT, INT, LONG, FLOAT, DOUBLE]
_DIGITS = {BYTE: (3, 0), SHORT: (5, 0), INT: (10, 0), LONG: (20, 0), FLOAT: (14, 7), DOUBLE: (30, 15)}


def as_decimal(kind: T.DataType) -> T.DecimalType:
    """The decimal that holds a number's type."""
    return kind if isinstance(kind, T.DecimalType) else T.DecimalType(*_DIGITS[kind])  # type: ignore[index]


def as_nullable(kind: T.DataType) -> T.DataType:
    """The same type, with nulls allowed at every depth."""
    if isinstance(kind, T.ArrayType):
        return T.ArrayType(as_nullable(kind.elementType))
    if isinstance(kind, T.MapType):
        return T.MapType(as_nullable(kind.keyType), as_nullable(kind.valueType))
    return kind.toNullable() if isinstance(kind, T.StructType) else kind


def parts_of(kind: T.DataType) -> list[T.DataType]:
    """The types directly inside an array, a map or a struct."""
    if isinstance(kind, T.ArrayType):
        return [kind.elementType]
    if isinstance(kind, T.MapType):
        return [kind.keyType, kind.valueType]
    return [field.dataType for field in kind] if isinstance(kind, T.StructType) else []


def contains(kind: T.DataType, *families: type[T.DataType]) -> bool:
    """Whether a type is of one of these classes, or has one at any depth."""
    return isinstance(kind, families) or any(contains(part, *families) for part in parts_of(kind))


def common_type(kinds: Iterable[T.DataType], ansi: bool = True) -> T.DataType | None:
    """The type in which all these meet, as the branches of CASE or the sides of a union do. None if there is none."""
    ordered = list(kinds) if ansi else sorted(kinds, key=lambda kind: not contains(kind, T.StringType))
    start: T.DataType | None = NULL
    return functools.reduce(lambda a, b: None if a is None else wider(a, b, ansi), ordered, start)


def wider(a: T.DataType, b: T.DataType, ansi: bool = True) -> T.DataType | None:
    """The type in which two meet."""
    if a == b or NULL in (a, b):
        return b if a == NULL else a
    if isinstance(a, T.NumericType) and isinstance(b, T.NumericType):
        return _wider_number(a, b, ansi)
    if isinstance(a, T.DatetimeType) and isinstance(b, T.DatetimeType):
        return TIMESTAMP if TIMESTAMP in (a, b) else b if a == DATE else a
    if isinstance(a, T.AnsiIntervalType) and isinstance(b, type(a)):
        return type(a)(min(a.startField, b.startField), max(a.endField, b.endField))
    if STRING in (a, b):
        return _with_string(b if a == STRING else a, ansi)
    return _wider_nested(a, b, ansi)


def can_coerce(given: T.DataType, wanted: T.DataType, ansi: bool = True) -> bool:
    """Whether Spark casts an argument to the type that a function wants."""
    if given in (wanted, NULL):
        return True
    if STRING in (given, wanted):
        other = wanted if given == STRING else given
        is_refused = not ansi and given == STRING and isinstance(other, T.BooleanType | T.AnsiIntervalType)
        return isinstance(other, T.AtomicType) and not is_refused
    families = (T.NumericType, T.DatetimeType, T.DayTimeIntervalType, T.YearMonthIntervalType)
    if any(isinstance(given, family) and isinstance(wanted, family) for family in families):
        return True
    inner, outer = parts_of(given), parts_of(wanted)
    is_alike = type(given) is type(wanted) and 0 < len(inner) == len(outer)
    return is_alike and all(can_coerce(a, b, ansi) for a, b in zip(inner, outer, strict=True))


def _wider_number(a: T.NumericType, b: T.NumericType, ansi: bool) -> T.DataType:
    if not (isinstance(a, T.DecimalType) or isinstance(b, T.DecimalType)):
        widest = max(a, b, key=_NUMBERS.index)
        return DOUBLE if ansi and widest == FLOAT else widest
    if {a, b} & {FLOAT, DOUBLE}:
        return DOUBLE
    x, y = as_decimal(a), as_decimal(b)
    whole = max(x.precision - x.scale, y.precision - y.scale)
    scale = min(max(x.scale, y.scale), 38 - whole)
    return T.DecimalType(whole + scale, scale)


def _with_string(other: T.DataType, ansi: bool) -> T.DataType | None:
    if not isinstance(other, T.AtomicType):
        return None
    if not ansi:
        return None if isinstance(other, T.BooleanType | T.BinaryType) else STRING
    if isinstance(other, T.NumericType):
        return LONG if isinstance(other, T.IntegralType) else DOUBLE
    return None if isinstance(other, T.AnsiIntervalType) else other


def _wider_nested(a: T.DataType, b: T.DataType, ansi: bool) -> T.DataType | None:
    if type(a) is not type(b) or len(parts_of(a)) != len(parts_of(b)):
        return None
    found = [wider(x, y, ansi) for x, y in zip(parts_of(a), parts_of(b), strict=True)]
    parts = [part for part in found if part is not None]
    if len(parts) < len(found):
        return None
    if isinstance(a, T.ArrayType) and isinstance(b, T.ArrayType):
        return T.ArrayType(parts[0], a.containsNull or b.containsNull)
    if isinstance(a, T.MapType) and isinstance(b, T.MapType):
        return T.MapType(parts[0], parts[1], a.valueContainsNull or b.valueContainsNull)
    assert isinstance(a, T.StructType) and isinstance(b, T.StructType)
    if [name.lower() for name in a.names] != [name.lower() for name in b.names]:
        return None
    fields = zip(a, b, parts, strict=True)
    return T.StructType([T.StructField(x.name, part, x.nullable or y.nullable) for x, y, part in fields])
