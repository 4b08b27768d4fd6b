"""The functions of JSON and CSV text."""

import functools
import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dstream.core import codes
from dstream.expr.database import literal
from dstream.spark.builtins.generators import rows
from dstream.spark.errors import analysis, unsupported
from dstream.spark.expressions import json_values
from dstream.spark.expressions.coercion import as_nullable, contains, parts_of, wider
from dstream.spark.expressions.ddl import parse_type, type_ddl
from dstream.spark.expressions.definitions import ANY, ARRAY, MAP, STRUCT, Invocation, builder, one_of
from dstream.spark.expressions.fallbacks import by_batch, by_row
from dstream.spark.expressions.templates import attempt, fill, listed
from dstream.spark.expressions.time_patterns import print_time
from dstream.spark.expressions.values import (
    BOOLEAN,
    DATE,
    DOUBLE,
    INT,
    LONG,
    NULL,
    STRING,
    TIMESTAMP,
    TIMESTAMP_NTZ,
    Value,
    instant,
    let,
    variable,
)
from dstream.spark.sql import types as T

if TYPE_CHECKING:
    from dstream.spark.expressions.records import Reader

_TIME_OPTIONS: dict[str, T.DataType] = {
    "dateformat": DATE,
    "timestampformat": TIMESTAMP,
    "timestampntzformat": TIMESTAMP_NTZ,
}
_READ_OPTIONS = (*_TIME_OPTIONS, "timezone", "mode", "columnnameofcorruptrecord", "multiline")
_PRINTED: dict[T.DataType, str] = {
    DATE: "yyyy-MM-dd",
    TIMESTAMP: "yyyy-MM-dd'T'HH:mm:ss.SSSXXX",
    TIMESTAMP_NTZ: "yyyy-MM-dd'T'HH:mm:ss.SSS",
}
_STEP = re.compile(r"\.([^.\[]+)|\['([^'?]+)'\]|\[(\d+|\*)\]")


def _options(call: Invocation, at: int, *known: str) -> dict[str, str]:
    given = (call.constant(at) if call.args[at:] else None) or {}
    if unknown := [name for name in given if name.lower() not in known]:
        raise unsupported(f"the option {unknown[0]} of {call.name}")
    return {name.lower(): str(value) for name, value in given.items()}


def _reader(call: Invocation, options: dict[str, str]) -> "Reader":
    from dstream.spark.expressions.records import Reader  # It loads Arrow's JSON library.

    text = call.constant(1) or ""
    kind = as_nullable(
        T.ArrayType.fromJson({"elementType": json.loads(text), "containsNull": True}).elementType
        if text.lstrip().startswith("{")
        else parse_type(text)
    )
    mode, corrupt = options.get("mode", "").upper(), options.get("columnnameofcorruptrecord", "_corrupt_record")
    has_corrupt = isinstance(kind, T.StructType) and corrupt in kind.names
    if mode == "DROPMALFORMED":
        raise analysis(
            codes.INVALID_ARGUMENT, f"{call.name} cannot drop a row.", "Use the mode PERMISSIVE or FAILFAST."
        )
    if not parts_of(kind) or (has_corrupt and kind[corrupt].dataType != STRING):  # type: ignore[index]
        raise call.mismatch(f"its schema must be a struct, an array or a map, and any field {corrupt} a string")
    _check_readable(call, kind)
    of_date, of_timestamp, of_ntz = (options.get(name) for name in _TIME_OPTIONS)
    zone = options.get("timezone", call.scope.timezone)
    reader = Reader(kind, zone, of_date, of_timestamp, of_ntz, corrupt if has_corrupt else None, mode == "FAILFAST")
    for time in _TIME_OPTIONS.values():
        if contains(kind, type(time)):
            reader.time_value(time)  # A pattern that we cannot read is refused here, before any row comes.
    return reader


def _check_readable(call: Invocation, kind: T.DataType) -> None:
    is_interval = isinstance(kind, T.AnsiIntervalType | T.CalendarIntervalType)
    if is_interval or kind == NULL or (isinstance(kind, T.MapType) and kind.keyType != STRING):
        raise unsupported(f"{kind.simpleString()} in the schema of {call.name}")
    for part in parts_of(kind):
        _check_readable(call, part)


@builder("from_json", [STRING, STRING, MAP], optional=1, nullable=True)
def _from_json(call: Invocation) -> Value:
    reader = _reader(call, _options(call, 2, *_READ_OPTIONS))
    name = "entries" if isinstance(reader.kind, T.MapType) else f"from_json({call[0].text})"
    return call.result(by_batch(call, _read_json, reader.kind, call[0], reader=reader), reader.kind, name=name)


def _read_json(texts: pa.Array, reader: "Reader") -> pa.Array:
    return reader.json(texts)


@builder("from_csv", [STRING, STRING, MAP], optional=1, display="from_csv({0})")
def _from_csv(call: Invocation) -> Value:
    options = _options(call, 2, *_READ_OPTIONS, "sep", "delimiter", "nullvalue")
    reader = _reader(call, options)
    if not isinstance(reader.kind, T.StructType) or any(parts_of(part) for part in parts_of(reader.kind)):
        raise call.mismatch("its schema must be a struct of plain fields")
    separator = options.get("sep", options.get("delimiter", ",")).replace("\\t", "\t")
    if contains(reader.kind, T.BinaryType) or not separator:
        raise unsupported("a binary field or an empty separator in from_csv")
    fixed = {"reader": reader, "separator": separator, "null": options.get("nullvalue", "")}
    return call.result(by_batch(call, _read_csv, reader.kind, call[0], **fixed), reader.kind)


def _read_csv(texts: pa.Array, reader: "Reader", separator: str, null: str) -> pa.Array:
    return reader.csv(texts, separator, null)


@builder("get_json_object", [STRING, STRING], nullable=True)
def _get_json_object(call: Invocation) -> Value:
    text = call.constant(1) or ""
    if not re.fullmatch(rf"\$(?:{_STEP.pattern})*", text):
        return call.result("CAST(NULL AS VARCHAR)", STRING)
    steps = [a or b or (None if index == "*" else int(index)) for a, b, index in _STEP.findall(text)]
    if "*" in steps or steps.count(None) > 1 or re.search(r"\]\[\*", text):
        raise unsupported(f"the JSON path {text}", "Use [*] at most once, after a name, or use from_json.")

    def slow(document: str) -> str:
        return by_row(call, json_values.find, STRING, document, path=steps)

    if None in steps or not all(re.fullmatch(r"[\w -]+", str(step)) for step in steps):
        return call.result(slow(call[0].sql), STRING)
    path = "$" + "".join(f'."{step}"' if isinstance(step, str) else f"[{step}]" for step in steps)
    # DuckDB reads some text that Spark does not, and the reverse, and it spells some numbers its own way.
    lenient, respelled = (
        literal(r",\s*[\]}]|[:,\[]\s*-?(?i:nan|inf)"),
        literal(r"^(?:[\[{]|-?(?:\d{8,}\.|0\.000|[\d.]+e|0$))"),
    )

    def choose(document: str) -> str:
        is_sure = f"NOT regexp_matches(_vf, {respelled}) AND NOT regexp_matches({document}, {lenient})"
        found = attempt(f"json_extract_string({{0}}, {literal(path)})", call[0] if call[0].attribute else document)
        name = literal(next((step for step in reversed(steps) if isinstance(step, str)), ""))
        is_absent = f"NOT contains({document}, {name}) AND NOT contains({document}, '\\u')"
        sure = f"list_transform([{found}], lambda _vf: if({is_sure}, _vf, {slow(document)}))[1]"
        return f"if({is_absent}, NULL, {sure})"

    return call.result(let(call[0], choose), STRING)


@builder("json_tuple", [STRING, STRING], variadic=True, kind="generator")
def _json_tuple(call: Invocation) -> Value:
    names = [call.constant(at) for at in range(1, len(call))]
    columns = T.StructType([T.StructField(f"c{at}", STRING) for at in range(len(names))])
    row = by_row(call, json_values.fields, columns, f"coalesce({call[0]}, '')", names=names)
    return rows(call, f"[{row}]" if names[1:] else f"[struct_extract({row}, 'c0')]", columns)


@builder("json_array_length json_object_keys", [STRING], nullable=True)
def _json_shape(call: Invocation) -> Value:
    fn, kind = (_length, INT) if call.name == "json_array_length" else (_keys, T.ArrayType(STRING))
    return call.result(by_row(call, fn, kind, call[0]), kind)


def _length(text: str) -> Any:
    return len(value) if type(value := json_values.load(text)) is list else None


def _keys(text: str) -> Any:
    value = json_values.load(text, members=True)
    return [json_values.as_text(name) for name, _ in value] if type(value) is json_values.Members else None


@builder("schema_of_json", [STRING, MAP], optional=1, display="schema_of_json({0})", nullable=False)
def _schema_of_json(call: Invocation) -> Value:
    _options(call, 1)
    if (value := json_values.load(call.constant(0) or "")) is json_values.MALFORMED:
        raise analysis(codes.INVALID_ARGUMENT, "The argument of schema_of_json is not JSON.")
    return call.result(literal(type_ddl(_settled(_inferred(value)) or T.StructType())), STRING)


def _inferred(value: Any) -> T.DataType:
    if isinstance(value, dict):
        return T.StructType([T.StructField(name, _inferred(value[name])) for name in sorted(value)])
    if isinstance(value, list):
        return T.ArrayType(functools.reduce(_merged, map(_inferred, value), NULL))  # type: ignore[arg-type]
    if type(value) is int and not -(2**63) <= value < 2**63:
        return T.DecimalType(len(str(abs(value))), 0) if abs(value) < 10**38 else DOUBLE
    return NULL if value in (None, "") else {bool: BOOLEAN, int: LONG, float: DOUBLE}.get(type(value), STRING)


def _merged(a: T.DataType, b: T.DataType) -> T.DataType:
    if isinstance(a, T.StructType) and isinstance(b, T.StructType):
        x, y = ({field.name: field.dataType for field in each} for each in (a, b))
        return T.StructType([T.StructField(n, _merged(x.get(n, NULL), y.get(n, NULL))) for n in sorted(x | y)])
    if isinstance(a, T.ArrayType) and isinstance(b, T.ArrayType):
        return T.ArrayType(_merged(a.elementType, b.elementType))
    return wider(a, b, ansi=False) or STRING


def _settled(kind: T.DataType) -> T.DataType | None:
    """With text where only nulls were seen, and without empty structs."""
    if isinstance(kind, T.StructType):
        fields = [T.StructField(field.name, part) for field in kind if (part := _settled(field.dataType))]
        return T.StructType(fields) if fields else None
    if isinstance(kind, T.ArrayType):
        return (element := _settled(kind.elementType)) and T.ArrayType(element)
    return STRING if kind == NULL else kind


@builder("to_json", [one_of(STRUCT, ARRAY, MAP), ANY], optional=1, display="to_json({0})", nullable=True)
def _to_json(call: Invocation) -> Value:
    options = _options(call, 1, *_TIME_OPTIONS, "timezone", "ignorenullfields")
    return call.result(_json(call, call[0].sql, call[0].type, options), STRING)


@builder("to_csv", [STRUCT, ANY], optional=1, display="to_csv({0})", nullable=True)
def _to_csv(call: Invocation) -> Value:
    options, kind = _options(call, 1, *_TIME_OPTIONS, "timezone", "sep", "delimiter"), call[0].type
    separator = literal(options.get("sep", options.get("delimiter", ",")).replace("\\t", "\t"))
    assert isinstance(kind, T.StructType)

    def cell(whole: str, field: T.StructField) -> str:
        part = Value(f"struct_extract({whole}, {literal(field.name)})", field.dataType)
        if not isinstance(part.type, T.StringType | T.NumericType | T.BooleanType | T.DatetimeType):
            raise unsupported(f"{part.type.simpleString()} in to_csv", "Cast it to a string.")
        is_time = isinstance(part.type, T.DatetimeType)
        text = _time(call, part.sql, part.type, options) if is_time else call.cast(part, STRING)
        trimmed = rf"regexp_replace({text}, '^[\x00- ]+|[\x00- ]+$', '', 'g')"
        quoted = r"""'"' || regexp_replace({0}, '["\\]', '\\\0', 'g') || '"'"""
        needs_quotes = r"""contains({0}, {separator}) OR regexp_matches({0}, '^$|["\r\n]')"""
        needs_quotes += " OR starts_with({0}, '#')" * (field.name == kind.names[0])
        return fill(f"coalesce(if({needs_quotes}, {quoted}, {{0}}), '')", trimmed, separator=separator)

    def line(whole: str) -> str:
        return f"if({whole} IS NULL, NULL, concat_ws({separator}, {listed([cell(whole, field) for field in kind])}))"

    return call.result(let(call[0], line), STRING)


def _time(call: Invocation, sql: str, kind: T.DataType, options: dict[str, str]) -> str:
    zone = options.get("timezone", call.scope.timezone) if kind == TIMESTAMP else "UTC"
    patterns = {time: options[name] for name, time in _TIME_OPTIONS.items() if name in options}
    return print_time(sql if kind == TIMESTAMP else instant(sql, zone), (_PRINTED | patterns)[kind], zone)


def _json(call: Invocation, sql: str, kind: T.DataType, options: dict[str, str]) -> str:
    """SQL for a value as JSON, or for a null if it is one."""
    inner: Callable[[str, T.DataType], str] = functools.partial(_json, call, options=options)
    each, joined = variable(sql, "each"), "if({0} IS NULL, NULL, '{opens}' || concat_ws(',', {0}) || '{closes}')"
    if isinstance(kind, T.StructType):
        keeps_nulls = options.get("ignorenullfields", "true").lower() == "false"

        def member(whole: str, field: T.StructField) -> str:
            text = inner(f"struct_extract({whole}, {literal(field.name)})", field.dataType)
            text = f"coalesce({text}, 'null')" if keeps_nulls else text
            return f"{literal(json.dumps(field.name, ensure_ascii=False) + ':')} || {text}"

        return let(
            sql,
            lambda s: f"if({s} IS NULL, NULL, '{{' || concat_ws(',', {listed([member(s, f) for f in kind])}) || '}}')",
        )
    if isinstance(kind, T.ArrayType):
        items = f"list_transform({sql}, lambda {each}: coalesce({inner(each, kind.elementType)}, 'null'))"
        return fill(joined, items, opens="[", closes="]")
    if isinstance(kind, T.MapType):
        if not isinstance(kind.keyType, T.StringType | T.IntegralType | T.BooleanType):
            raise unsupported(f"a map with {kind.keyType.simpleString()} keys in to_json", "Cast the keys to strings.")
        key = inner(f"CAST(struct_extract({each}, 'key') AS VARCHAR)", STRING)
        item = inner(f"struct_extract({each}, 'value')", kind.valueType)
        items = f"list_transform(map_entries({sql}), lambda {each}: {key} || ':' || coalesce({item}, 'null'))"
        return fill(joined, items, opens="{", closes="}")
    if isinstance(kind, T.DatetimeType):
        return inner(_time(call, sql, kind, options), STRING)
    if isinstance(kind, T.StringType | T.BinaryType):
        return f"CAST(to_json({sql if kind == STRING else f'to_base64({sql})'}) AS VARCHAR)"
    if not isinstance(kind, T.NumericType | T.BooleanType | T.NullType):
        raise unsupported(f"{kind.simpleString()} in to_json", "Cast it to a string.")
    text = call.cast(Value(sql, kind), STRING).sql
    if isinstance(kind, T.DecimalType) and kind.scale > 6:  # Java gives a tiny one an exponent.
        digits = "coalesce(nullif(ltrim({1}, '-0.'), ''), '0')"
        mantissa = f"rtrim(substring({digits}, 1, 1) || '.' || substring({digits}, 2), '.')"
        tiny = f"if({{0}} < 0, '-', '') || {mantissa} || 'E' || (length({digits}) - {kind.scale + 1})"
        return fill(f"if(abs({{0}}) < 0.000001, {tiny}, {{1}})", sql, text)
    is_float = isinstance(kind, T.FloatType | T.DoubleType)
    return fill("""if(isfinite({0}), {1}, '"' || {1} || '"')""", sql, text) if is_float else text
