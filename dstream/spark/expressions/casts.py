"""`cast(value, type, scope)`: Spark's CAST as DuckDB SQL.

A value that does not fit is an error in ANSI mode, and null in TRY_CAST. With ANSI off, text that cannot be read is
null, and a whole number wraps around as in Java.
"""

import contextlib
from dataclasses import dataclass, replace

from dstream.core import codes
from dstream.expr.database import SqlError, literal, query, quote
from dstream.spark.errors import analysis, unsupported
from dstream.spark.expressions import from_text, tree
from dstream.spark.expressions import values as V
from dstream.spark.expressions.coercion import as_decimal, parts_of
from dstream.spark.expressions.ddl import type_ddl
from dstream.spark.expressions.literals import UNIT_US, constant
from dstream.spark.expressions.storage import BITS, sql_type
from dstream.spark.expressions.to_text import interval_amount, render
from dstream.spark.expressions.values import Scope, Value, fail, instant, let, local_time, variable
from dstream.spark.sql import types as T

_FLOATS = (T.FloatType, T.DoubleType)
_EXACT_DIGITS = 15
"""A double holds any whole number of so many digits."""


def cast(value: Value, to: T.DataType, scope: Scope, *, safe: bool = False) -> Value:
    """The value in another type, under the same name. With `safe`, what cannot be converted is null."""
    if value.type == to:
        return value
    if not _is_allowed(value.type, to, scope.ansi or safe):
        cause = f"{value.text} is {type_ddl(value.type)}, which cannot be cast to {type_ddl(to)}."
        raise analysis(codes.TYPE_MISMATCH, cause)
    sql = _Cast(scope, safe).sql(value.sql, value.type, to)
    if value.type == V.BINARY and to == V.STRING:  # DuckDB allows little inside `try`.
        quick = f"try(decode({value}))" if value.attribute else None
        sql = f"coalesce({quick}, {sql})" if quick else let(value, lambda blob: _decoded(blob, scope))
    elif value.literal and value.type == V.STRING:
        sql = _folded(sql, to)
    nullable = value.nullable or safe or _may_give_null(value.type, to)
    return Value(sql, to, nullable, value.name, value.text, (value,), is_constant=value.is_constant)


def explicit_cast(value: Value, to: T.DataType, scope: Scope, *, safe: bool = False) -> Value:
    """A cast that the user wrote, which shows in names, though a column keeps its own."""
    text = value.text if parts_of(to) else f"{'TRY_' * safe}CAST({value.text} AS {type_ddl(to)})"
    keeps_name = value.attribute or value.aliases or (value.function == "cast" and value.name != value.text)
    done = cast(value, to, scope, safe=safe)
    name = value.name if keeps_name else text
    return Value(
        done.sql, to, done.nullable or safe, name, text, (value,), function="cast", is_constant=value.is_constant
    )


def wrap_around(sql: str, to: T.DataType) -> str:
    """The low bits of a whole number, as Java keeps them."""
    bits = BITS[type(to)]
    half = 1 << bits - 1
    return f"CAST(((CAST({sql} AS HUGEINT) + {half}) & {2 * half - 1}) - {half} AS {sql_type(to)})"


def _decoded(blob: str, scope: Scope) -> str:
    text = f"decode({blob}, 'replace')"
    return f"if(contains({text}, '?'), {render(blob, V.BINARY, scope)}, {text})"


def _folded(sql: str, to: T.DataType) -> str:
    """Constant text is read once, which keeps a comparison with it plain. Bad text fails only if a row reaches it."""
    with contextlib.suppress(SqlError, OverflowError, ValueError):
        return constant(tree.Literal(query(f"SELECT {sql}")[0][0].as_py(), to)).sql
    return sql


def _is_allowed(given: T.DataType, to: T.DataType, ansi: bool) -> bool:
    if given in (to, V.NULL) or to == V.STRING:
        return True
    if inner := parts_of(given):
        outer = parts_of(to)
        is_alike = type(given) is type(to) and len(inner) == len(outer)
        return is_alike and all(_is_allowed(a, b, ansi) for a, b in zip(inner, outer, strict=True))
    if given == V.STRING:
        return isinstance(to, T.AtomicType)
    both_ways: list[tuple[type | tuple[type, ...], type | tuple[type, ...]]] = [
        ((T.NumericType, T.BooleanType), (T.NumericType, T.BooleanType)),
        (T.DatetimeType, T.DatetimeType),
        (T.NumericType, T.TimestampType),
        ((T.IntegralType, T.DecimalType, T.DayTimeIntervalType), T.DayTimeIntervalType),
        ((T.IntegralType, T.DecimalType, T.YearMonthIntervalType), T.YearMonthIntervalType),
    ]
    pairs = [*both_ways, *((b, a) for a, b in both_ways)]
    if not ansi:
        pairs += [(T.BooleanType, T.TimestampType), (T.TimestampType, T.BooleanType), (T.IntegralType, T.BinaryType)]
        pairs += [(T.DateType, (T.NumericType, T.BooleanType))]
    return any(isinstance(given, a) and isinstance(to, b) for a, b in pairs)


def _may_give_null(given: T.DataType, to: T.DataType) -> bool:
    """What Spark's schema says, which is the same in ANSI mode."""
    if given == V.NULL or to == V.STRING:
        return False
    if given == V.STRING:
        return to != V.BINARY
    if V.DATE in (given, to):
        return V.TIMESTAMP not in (given, to)
    if isinstance(to, T.DecimalType):
        return not _fits(given, to)
    if isinstance(to, T.IntegralType):
        return isinstance(given, T.FractionalType) or (given == V.TIMESTAMP and to != V.LONG)
    return isinstance(given, _FLOATS) and to == V.TIMESTAMP


def _fits(given: T.DataType, to: T.DecimalType) -> bool:
    if not isinstance(given, T.IntegralType | T.DecimalType | T.BooleanType):
        return False
    digits = T.DecimalType(1, 0) if given == V.BOOLEAN else as_decimal(given)
    return digits.precision - digits.scale + (to.scale < digits.scale) <= to.precision - to.scale


@dataclass(frozen=True)
class _Cast:
    scope: Scope
    safe: bool

    @property
    def _is_legacy(self) -> bool:
        return not (self.scope.ansi or self.safe)

    def sql(self, value: str, given: T.DataType, to: T.DataType) -> str:
        if given == to:
            return value
        if given == V.NULL or (given == V.DATE and not isinstance(to, T.DatetimeType | T.StringType)):
            null = f"CAST(NULL AS {sql_type(to)})"
            return f"CASE WHEN {value} IS NULL THEN {null} END" if "error(" in value else null
        if to == V.STRING:
            return render(value, given, self.scope)
        if parts_of(to):
            return value if given.simpleString() == to.simpleString() else self._nested(value, given, to)
        if given == V.STRING:
            return f"encode({value})" if to == V.BINARY else let(value, lambda text: self._parsed(text, to))
        if isinstance(given, T.AnsiIntervalType) or isinstance(to, T.AnsiIntervalType):
            return self._interval(value, given, to)
        if isinstance(to, T.DatetimeType):
            return self._time(value, given, to)
        if given == V.TIMESTAMP:
            micros = f"epoch_us({value})"
            if isinstance(to, T.IntegralType):
                seconds = let(micros, lambda us: f"(({us} - if({us} < 0, 999999, 0)) // 1000000)")
                return replace(self, safe=self.safe or self._is_legacy).sql(seconds, V.LONG, to)
            return self.sql(f"(CAST({micros} AS DOUBLE) / 1000000)", V.DOUBLE, to)
        if to == V.BINARY:
            digits = BITS[type(given)] // 4
            return f"unhex(right(lpad(hex(CAST({value} AS BIGINT)), 16, '0'), {digits}))"
        return f"({value} <> 0)" if to == V.BOOLEAN else self._number(value, given, to)

    def _or_fail(self, attempt: str, value: str, to: T.DataType, condition: str, unless: str = "") -> str:
        """`attempt` is null where the value does not fit."""
        if not self.scope.ansi or self.safe:
            return attempt
        remedy = f" cannot be cast to {type_ddl(to)}. To get null for such a value, use try_cast."
        error = fail(condition, "'The value '''", value, literal("'" + remedy))
        return f"coalesce({attempt}, CASE WHEN {unless or f'{value} IS NOT NULL'} THEN {error} END)"

    def _parsed(self, text: str, to: T.DataType) -> str:
        if isinstance(to, T.AnsiIntervalType):
            raise unsupported("a cast of text to an interval", "Multiply a number by one, such as INTERVAL 1 SECOND.")
        attempt = from_text.parse(text, to, self.scope.timezone, lenient=self._is_legacy)
        return self._or_fail(attempt, text, to, "CAST_INVALID_INPUT")

    def _number(self, value: str, given: T.DataType, to: T.DataType) -> str:
        kind = sql_type(to)
        if isinstance(to, _FLOATS):
            if given == V.DOUBLE:
                return let(
                    value, lambda x: f"coalesce(TRY_CAST({x} AS FLOAT), CAST(sign({x}) AS FLOAT) * 'inf'::FLOAT)"
                )
            is_long = isinstance(given, T.DecimalType) and (given.precision > _EXACT_DIGITS or to == V.FLOAT)
            return f"CAST({f'CAST({value} AS VARCHAR)' if is_long else value} AS {kind})"
        if isinstance(to, T.DecimalType):
            return f"CAST({value} AS {kind})" if _fits(given, to) else let(value, lambda x: self._decimal(x, given, to))
        if given == V.BOOLEAN or BITS.get(type(given), 128) < BITS[type(to)]:
            return f"CAST({value} AS {kind})"
        return let(value, lambda x: self._whole(x, given, to))

    def _decimal(self, value: str, given: T.DataType, to: T.DecimalType) -> str:
        if not isinstance(given, _FLOATS):
            return self._or_fail(f"TRY_CAST({value} AS {sql_type(to)})", value, to, "NUMERIC_VALUE_OUT_OF_RANGE")
        attempt = f"TRY_CAST(CAST(CAST({value} AS DOUBLE) AS VARCHAR) AS {sql_type(to)})"  # It rounds as it is printed.
        return self._or_fail(attempt, value, to, "NUMERIC_VALUE_OUT_OF_RANGE", f"isfinite({value})")

    def _whole(self, value: str, given: T.DataType, to: T.DataType) -> str:
        whole = value if isinstance(given, T.IntegralType) else f"trunc({value})"
        if not isinstance(given, _FLOATS):
            attempt = f"TRY_CAST({whole} AS {sql_type(to)})"
            return wrap_around(whole, to) if self._is_legacy else self._or_fail(attempt, value, to, "CAST_OVERFLOW")
        if not self._is_legacy:
            return self._or_fail(f"TRY_CAST({whole} AS {sql_type(to)})", value, to, "CAST_OVERFLOW")
        kind, half = ("BIGINT", 2**63) if to == V.LONG else ("INTEGER", 2**31)
        beyond = f"CASE WHEN isnan({value}) THEN 0 WHEN {value} > 0 THEN {half - 1} WHEN {value} < 0 THEN {-half} END"
        nearest = f"coalesce(TRY_CAST({whole} AS {kind}), CAST({beyond} AS {kind}))"
        return nearest if to in (V.INT, V.LONG) else wrap_around(nearest, to)

    def _time(self, value: str, given: T.DataType, to: T.DataType) -> str:
        zone = self.scope.timezone
        if isinstance(given, T.DatetimeType):
            local = local_time(value, zone) if given == V.TIMESTAMP else f"CAST({value} AS TIMESTAMP)"
            return instant(local, zone) if to == V.TIMESTAMP else f"CAST({local} AS {sql_type(to)})"
        if given == V.BOOLEAN:
            return f"make_timestamptz(CAST({value} AS BIGINT))"
        if isinstance(given, T.IntegralType):
            return f"make_timestamptz(CAST({value} AS BIGINT) * 1000000)"
        wide = "DOUBLE" if isinstance(given, _FLOATS) else f"DECIMAL(38, {as_decimal(given).scale})"

        def convert(seconds: str) -> str:
            attempt = f"make_timestamptz(TRY_CAST(trunc(CAST({seconds} AS {wide}) * 1000000) AS BIGINT))"
            return self._or_fail(attempt, seconds, to, "CAST_INVALID_INPUT")

        return let(value, convert)

    def _interval(self, value: str, given: T.DataType, to: T.DataType) -> str:
        """A number counts the interval's last unit."""
        interval = to if isinstance(to, T.AnsiIntervalType) else given
        assert isinstance(interval, T.AnsiIntervalType)
        size = {**UNIT_US, "year": 12, "month": 1}[interval.units[interval.endField]]
        if isinstance(given, T.DecimalType) or isinstance(to, T.DecimalType):
            raise unsupported("a cast between a decimal and an interval", "Cast to BIGINT first.")
        if isinstance(given, T.IntegralType):
            count = f"CAST({value} AS BIGINT)"
        else:
            count = f"({interval_amount(value, given)} // {size})"
        if isinstance(to, T.IntegralType):
            return _Cast(replace(self.scope, ansi=True), self.safe).sql(count, V.LONG, to)
        if isinstance(given, type(interval)) and given.endField <= interval.endField:
            return value
        return f"{'to_months' if isinstance(to, T.YearMonthIntervalType) else 'to_microseconds'}({count} * {size})"

    def _nested(self, value: str, given: T.DataType, to: T.DataType) -> str:
        each, pairs = variable(value, to), list(zip(parts_of(given), parts_of(to), strict=True))

        def pack(struct: str, old: list[str], new: list[str]) -> str:
            parts = (
                self.sql(f"struct_extract({struct}, {literal(n)})", *pair) for n, pair in zip(old, pairs, strict=True)
            )
            return (
                f"struct_pack({', '.join(f'{quote(name)} := {part}' for name, part in zip(new, parts, strict=True))})"
            )

        if isinstance(given, T.StructType) and isinstance(to, T.StructType):
            return let(value, lambda x: f"CASE WHEN {x} IS NOT NULL THEN {pack(x, given.names, to.names)} END")
        if isinstance(to, T.ArrayType):
            return f"list_transform({value}, lambda {each}: {self.sql(each, *pairs[0])})"
        if (self.safe or self._is_legacy) and pairs[0][0] != pairs[0][1] and _may_give_null(*pairs[0]):
            raise analysis(codes.TYPE_MISMATCH, f"A cast to {type_ddl(to)} could make a map's key null.")
        entry = pack(each, ["key", "value"], ["key", "value"])
        return f"map_from_entries(list_transform(map_entries({value}), lambda {each}: {entry}))"
