"""SQL for the text that Spark's cast to STRING gives."""

from dstream.expr.database import literal
from dstream.spark.expressions.literals import UNIT_US
from dstream.spark.expressions.values import Scope, let, local_time, variable
from dstream.spark.sql import types as T

_STAND_IN = r"\xEF\xB7\x90"
"""U+FDD0, which Unicode keeps for uses such as this."""


def render(sql: str, kind: T.DataType, scope: Scope) -> str:
    """A value as text, or null for a null."""
    match kind:
        case T.StringType():
            return sql
        case T.BinaryType():  # DuckDB puts `?` for a bad byte, where Java puts U+FFFD.
            decoded = f"decode(CAST(replace(CAST({sql} AS VARCHAR), '?', '{_STAND_IN}') AS BLOB), 'replace')"
            return f"translate({decoded}, '?' || chr(64976), chr(65533) || '?')"
        case T.FloatType() | T.DoubleType():
            return let(sql, _floating)
        case T.DecimalType():
            return _decimal(sql, kind, scope.ansi)
        case T.TimestampType():
            return f"CAST({local_time(sql, scope.timezone)} AS VARCHAR)"
        case T.AnsiIntervalType():
            return let(sql, lambda interval: _interval(interval, kind))
        case T.ArrayType():
            return _joined(sql, "[]", _item(each := variable(sql), kind.elementType, scope), each)
        case T.MapType():
            each = variable(sql)
            key, value = (f"struct_extract({each}, '{part}')" for part in ("key", "value"))
            entry = f"{_item(key, kind.keyType, scope)} || ' -> ' || {_item(value, kind.valueType, scope)}"
            return _joined(f"map_entries({sql})", "{}", entry, each)
        case T.StructType():
            return let(sql, lambda struct: _struct(struct, kind, scope))
    return f"CAST({sql} AS VARCHAR)"


def _item(sql: str, kind: T.DataType, scope: Scope) -> str:
    return f"coalesce({render(sql, kind, scope)}, 'null')"


def _joined(items: str, brackets: str, item: str, each: str) -> str:
    texts = f"list_transform({items}, lambda {each}: {item})"
    return f"('{brackets[0]}' || array_to_string({texts}, ', ') || '{brackets[1]}')"


def _struct(struct: str, kind: T.StructType, scope: Scope) -> str:
    items = (_item(f"struct_extract({struct}, {literal(field.name)})", field.dataType, scope) for field in kind)
    joined = " || ', ' || ".join(items)
    return f"CASE WHEN {struct} IS NOT NULL THEN '{{' || {joined} || '}}' END"


def _floating(number: str) -> str:
    """DuckDB finds the same shortest digits as Java, and changes to an exponent at other sizes."""
    text = f"CAST(abs({number}) AS VARCHAR)"
    digits = f"trim(replace(split_part({text}, 'e', 1), '.', ''), '0')"
    exponent = (
        f"CASE WHEN contains({text}, 'e') THEN CAST(split_part({text}, 'e', 2) AS INTEGER)"
        f" WHEN abs({number}) < 1 THEN -4 ELSE strpos({text}, '.') - 2 END"
    )
    return (
        f"CASE WHEN (abs({number}) >= 0.001 AND abs({number}) < 10000000) OR {number} = 0"
        f" THEN CAST({number} AS VARCHAR) WHEN isnan({number}) THEN 'NaN' ELSE if({number} < 0, '-', '')"
        f" || if(isinf({number}), 'Infinity',"
        f" regexp_replace({digits} || '0', '^(.)(.+?)0?$', '\\1.\\2') || 'E' || {exponent}) END"
    )


def _decimal(sql: str, kind: T.DecimalType, ansi: bool) -> str:
    def plain(number: str) -> str:
        text = f"CAST({number} AS VARCHAR)"
        return f"replace({text}, '.', '0.')" if kind.precision == kind.scale else text

    def with_exponent(number: str) -> str:
        digits = f"coalesce(nullif(ltrim({plain(number)}, '-0.'), ''), '0')"
        mantissa = f"if({number} < 0, '-', '') || regexp_replace({digits}, '^(.)(.+)', '\\1.\\2')"
        return (
            f"if(abs({number}) < 0.000001, {mantissa} || 'E' || (length({digits}) - {kind.scale + 1}), {plain(number)})"
        )

    return plain(sql) if ansi or kind.scale <= 6 else let(sql, with_exponent)


def _interval(interval: str, kind: T.AnsiIntervalType) -> str:
    sizes, amount = {**UNIT_US, "year": 12, "month": 1}, interval_amount(interval, kind)
    parts, rest = ["'INTERVAL '''", f"if({amount} < 0, '-', '')"], f"abs({amount})"
    for at, unit in enumerate(kind.units[kind.startField : kind.endField + 1]):
        separator = {"hour": " ", "month": "-"}.get(unit, ":") if at else ""
        width = "02" if unit in ("hour", "minute", "second") else ""
        parts.append(f"printf('{separator}%{width}d', {rest} // {sizes[unit]})")
        rest = f"(abs({amount}) % {sizes[unit]})"
    if kind.units[kind.endField] == "second":
        parts.append(f"rtrim(rtrim(printf('.%06d', {rest}), '0'), '.')")
    return f"({' || '.join([*parts, literal(chr(39) + kind.simpleString().removeprefix('interval').upper())])})"


def interval_amount(interval: object, kind: T.DataType) -> str:
    """SQL for an interval's months, or its microseconds, as a BIGINT."""
    if isinstance(kind, T.YearMonthIntervalType):
        return f"(year({interval}) * 12 + month({interval}))"
    return f"epoch_us({interval})"
