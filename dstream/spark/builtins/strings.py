"""The functions of text."""

import decimal
import functools
import math
import re
from typing import Any

from dstream.expr.database import literal
from dstream.spark.errors import unsupported
from dstream.spark.expressions.definitions import ANY, ARRAY, NUMERIC, Invocation, builder, define, one_of
from dstream.spark.expressions.fallbacks import by_row, invalid
from dstream.spark.expressions.literals import java_number
from dstream.spark.expressions.templates import fill, listed
from dstream.spark.expressions.values import BINARY, DOUBLE, INT, LONG, STRING, Value, fail
from dstream.spark.sql import types as T

_TEXT = one_of(STRING, BINARY)
_IS_ASCII = "strlen({0}) = length({0})"
_SPECIFIER = re.compile(r"%(?:(\d+)\$)?([-+0,]*)(\d*)(?:\.(\d+))?(.?)|[^%]+")

define("repeat", [STRING, INT], STRING, "repeat({0}, {1})")
define("space", [INT], STRING, "repeat(' ', {0})")
define("ascii", [STRING], INT, "ascii({0})")
define("chr char", [LONG], STRING, "if({0} < 0, '', chr(CAST({0} % 256 AS INTEGER)))")
define("instr", [STRING, STRING], INT, "CAST(instr({0}, {1}) AS INTEGER)")
define("replace", [STRING, STRING, STRING], STRING, "replace({0}, {1}, {2})", defaults=("",))
define("translate", [STRING, STRING, STRING], STRING, "translate({0}, {1}, {2})")
define("left", [STRING, INT], STRING, "substring({0}, 1, if({1} < 0, 0, {1}))", nullable=True)
define(
    "right",
    [STRING, INT],
    STRING,
    "if({1} <= 0, left({0}, 0), substring({0}, greatest(length({0}) - {1}, 0) + 1, {1}))",
    nullable=True,
)


@functools.cache
def _expanding() -> dict[str, str]:
    """The letters whose capital is several letters, which DuckDB does not know."""
    chars = map(chr, [*range(0x600), *range(0x1E00, 0x2000), *range(0xFB00, 0xFB18)])
    return {char: char.upper() for char in chars if len(char.upper()) > 1}


@builder("upper ucase", [STRING])
def _upper(call: Invocation) -> Value:
    letters, capitals = "".join(_expanding()), " ".join(_expanding().values())
    each = f"coalesce(list_extract(string_split('{capitals}', ' '), instr('{letters}', _vc)), _vc)"
    expanded = f"concat_ws('', list_transform(string_split({{0}}, ''), lambda _vc: {each}))"
    sql = f"upper(if(strlen({{0}}) > length({{0}}) AND regexp_matches({{0}}, '[{letters}]'), {expanded}, {{0}}))"
    return call.result(fill(sql, call[0]), STRING)


@builder("lower lcase", [STRING])
def _lower(call: Invocation) -> Value:
    """A dotted capital I keeps its dot, and a sigma that ends a word has a form of its own."""
    special = "regexp_replace(replace({0}, chr(304), 'i' || chr(775)), {sigma}, '\\1' || chr(962) || '\\2', 'g')"
    sigma = literal(r"([\p{Lu}\p{Ll}]\p{Mn}*)\x{3a3}([^\p{Lu}\p{Ll}]|$)")
    return call.result(fill(f"lower(if({_IS_ASCII}, {{0}}, {special}))", call[0], sigma=sigma), STRING)


@builder("initcap", [STRING])
def _initcap(call: Invocation) -> Value:
    words = (
        "list_transform(string_split(lower({0}), ' '), lambda _vw: upper(substring(_vw, 1, 1)) || substring(_vw, 2))"
    )
    return call.result(
        fill(f"if({_IS_ASCII}, concat_ws(' ', {words}), {by_row(call, _capitalised, STRING, '{0}')})", call[0]), STRING
    )


def _capitalised(text: str) -> str:
    return " ".join(word.capitalize() for word in text.split(" "))


@builder("length len char_length character_length octet_length bit_length", [_TEXT])
def _length(call: Invocation) -> Value:
    function = "octet_length" if call[0].type == BINARY else "strlen" if call.name[:3] in ("oct", "bit") else "length"
    return call.result(f"CAST({function}({call[0]}){' * 8' * (call.name == 'bit_length')} AS INTEGER)", INT)


@builder("concat", [ANY], variadic=True, optional=1)
def _concat(call: Invocation) -> Value:
    if any(isinstance(arg.type, T.ArrayType) for arg in call.args):
        values = call.unify([call.coerce(arg, ARRAY) for arg in call.args])
    else:
        kind = BINARY if {arg.type for arg in call.args} == {BINARY} else STRING
        values = [call.coerce(arg, kind) for arg in call.args] or [Value("''", STRING, False)]
    return call.result(f"({' || '.join(map(str, values))})", values[0].type)


@builder("concat_ws", [STRING, ANY], variadic=True, optional=1)
def _concat_ws(call: Invocation) -> Value:
    parts = [call.coerce(a, T.ArrayType(STRING) if isinstance(a.type, T.ArrayType) else STRING) for a in call.args[1:]]
    return call.result(f"concat_ws({call[0]}, {listed(parts) or 'NULL'})", STRING, call[0].nullable)


@builder("reverse", [one_of(STRING, ARRAY)])
def _reverse(call: Invocation) -> Value:
    """DuckDB would keep an accent with its letter."""
    text = f"if({_IS_ASCII} OR {{0}} IS NULL, reverse({{0}}), concat_ws('', list_reverse(string_split({{0}}, ''))))"
    return call.result(fill(text if call[0].type == STRING else "list_slice({0}, -1, 1, -1)", call[0]), call[0].type)


@builder("trim ltrim rtrim btrim", [STRING, STRING], optional=1)
def _trim(call: Invocation) -> Value:
    if len(call) == 1:
        return call.result(f"{call.name.removeprefix('b')}({call[0]}, ' ')", STRING)
    if call.name == "btrim":
        return call.result(f"trim({call[0]}, {call[1]})", STRING)
    side = {"trim": "BOTH", "ltrim": "LEADING", "rtrim": "TRAILING"}[call.name]
    return call.result(
        f"{call.name}({call[1]}, {call[0]})", STRING, name=f"TRIM({side} {call[0].text} FROM {call[1].text})"
    )


@builder("lpad rpad", [_TEXT, INT, _TEXT], defaults=(" ",))
def _pad(call: Invocation) -> Value:
    if BINARY in (call[0].type, call[2].type):
        raise unsupported(f"{call.name} of binary values")
    sql = "if({2} = '', substring({0}, 1, if({1} < 0, 0, {1})), {pad}({0}, {1}, {2}))"
    return call.result(fill(sql, *call.args, pad=call.name), STRING)


@builder("substring substr", [_TEXT, INT, INT], defaults=(2**31 - 1,))
def _substring(call: Invocation) -> Value:
    if call[0].type == STRING and all(arg.literal and (arg.literal.value or 0) > 0 for arg in call.args[1:]):
        return call.result(f"substring({listed(call.args)})", STRING)
    start = "CASE WHEN {1} < 0 THEN {size}({0}) + {1} WHEN {1} > 0 THEN CAST({1} AS BIGINT) - 1 WHEN {1} = 0 THEN 0 END"
    sql = f"array_slice({{0}}, greatest({start}, 0) + 1, if({start} + {{2}} < 0, 0, {start} + {{2}}))"
    return call.result(fill(sql, *call.args, size="length" if call[0].type == STRING else "octet_length"), call[0].type)


@builder("locate", [STRING, STRING, INT], defaults=(1,))
@builder("position", [STRING, STRING, INT], defaults=(1,))
def _locate(call: Invocation) -> Value:
    found = "coalesce(nullif(instr(substring({1}, {2}), {0}), 0) + {2} - 1, 0)"
    checks = (
        "WHEN {2} IS NULL THEN 0 WHEN {0} IS NULL OR {1} IS NULL THEN NULL WHEN {2} < 1 THEN 0 WHEN {0} = '' THEN 1"
    )
    return call.result(
        fill(f"CAST(CASE {checks} ELSE {found} END AS INTEGER)", *call.args), INT, call[0].nullable or call[1].nullable
    )


@builder("substring_index", [STRING, STRING, INT])
def _substring_index(call: Invocation) -> Value:
    return call.result(by_row(call, _before_separator, STRING, *call.args), STRING)


def _before_separator(text: str, separator: str, count: int) -> str:
    """Separators may overlap."""
    starts = [found.start() for found in re.finditer(f"(?={re.escape(separator)})", text)]
    if not separator or not count or abs(count) > len(starts):
        return text if separator and count else ""
    return text[: starts[count - 1]] if count > 0 else text[starts[count] + len(separator) :]


@builder("split_part", [STRING, STRING, INT], nullable=True)
def _split_part(call: Invocation) -> Value:
    zero = fail("INVALID_INDEX_OF_ZERO", "'The first part has the number 1, not 0.'")
    part = "coalesce(list_extract(if({1} = '', [{0}], string_split({0}, {1})), {2}), '')"
    sql = (
        f"CASE WHEN {{0}} IS NULL OR {{1}} IS NULL THEN NULL WHEN {{2}} = 0 THEN {zero} WHEN {{2}} != 0 THEN {part} END"
    )
    return call.result(fill(sql, *call.args), STRING)


@builder("overlay", [STRING, STRING, INT, INT], defaults=(-1,))
def _overlay(call: Invocation) -> Value:
    text, new, at, length = call.args
    removed = Value(fill("if({0} < 0, CAST(length({1}) AS INTEGER), {0})", length, new), INT)
    before = call.invoke("substring", text, 1, call.invoke("-", at, 1))
    return call.result(
        f"({before} || {new} || {call.invoke('substring', text, call.invoke('+', at, removed))})", STRING
    )


@builder("elt", [INT, STRING], variadic=True, nullable=True)
def _elt(call: Invocation) -> Value:
    outside = invalid(call, "INVALID_ARRAY_INDEX", "'elt has no input '", "{0}", "'.'")
    sql = f"if({{0}} NOT BETWEEN 1 AND {len(call) - 1}, {outside}, list_extract({{1}}, {{0}}))"
    return call.result(fill(sql, call[0], f"[{listed(call.args[1:])}]"), STRING)


@builder("levenshtein", [STRING, STRING])
def _levenshtein(call: Invocation) -> Value:
    """DuckDB counts bytes."""
    slow = by_row(call, _edit_distance, INT, "{0}", "{1}")
    sql = f"if({_IS_ASCII} AND strlen({{1}}) = length({{1}}), CAST(levenshtein({{0}}, {{1}}) AS INTEGER), {slow})"
    return call.result(fill(sql, *call.args), INT)


def _edit_distance(a: str, b: str) -> int:
    row = list(range(len(b) + 1))
    for x in a:
        above, row = row, [row[0] + 1]
        for at, y in enumerate(b):
            row.append(min(above[at] + (x != y), above[at + 1] + 1, row[at] + 1))
    return row[-1]


@builder("format_number", [NUMERIC, ANY], nullable=True)
def _format_number(call: Invocation) -> Value:
    if call[1].type != INT:
        raise unsupported("a pattern in format_number", "Give the number of decimal places.")
    return call.result(by_row(call, _grouped, STRING, *call.args), STRING)


def _grouped(number: Any, places: int) -> str | None:
    if places < 0 or not math.isfinite(number):
        return None if places < 0 else "NaN" if math.isnan(number) else "-" * (number < 0) + "\N{INFINITY}"
    is_short = isinstance(number, float) and -int(decimal.Decimal(repr(number)).as_tuple().exponent) <= places
    return f"{decimal.Decimal(repr(number) if is_short else number):,.{places}f}"


@builder("format_string printf", [STRING, ANY], variadic=True, optional=1, nullable=False)
def _format_string(call: Invocation) -> Value:
    pieces, unused = ["''"], iter(range(1, len(call)))
    for found in _SPECIFIER.finditer(call.constant(0) or ""):
        index, flags, width, places, letter = found.groups()
        if letter is None or found[0] in ("%%", "%n"):
            pieces.append(literal({"%%": "%", "%n": "\n"}.get(found[0], found[0])))
            continue
        if not 0 < (at := int(index or next(unused, 0))) < len(call):
            raise call.mismatch(f"there is no argument for {found[0]}")
        text = f"coalesce({_formatted(call, call[at], found)}, {literal('null'[: int(places or 4)])})"
        padding = f"repeat(' ', {width} - length({{0}}))"
        pieces.append(
            fill(f"({{0}} || {padding})" if "-" in flags else f"({padding} || {{0}})", text) if width else text
        )
    return call.result(f"({' || '.join(pieces)})", STRING)


def _formatted(call: Invocation, value: Value, specifier: re.Match[str]) -> str:
    _, flags, width, places, letter = specifier.groups()
    spec = "+" * ("+" in flags) + f"0{width}" * ("0" in flags) + "," * ("," in flags)
    is_plain = isinstance(value.type, T.StringType | T.NumericType | T.BooleanType)
    if letter == "s" and is_plain and not spec:
        return f"substring({call.cast(value, STRING)}, 1, {places or 2**31})"
    if not {"0", ","} <= set(flags):
        if letter == "d" and isinstance(value.type, T.IntegralType) and not places:
            return f"format('{{:{spec}d}}', {value})"
        if letter == "f" and isinstance(value.type, T.FloatType | T.DoubleType):
            return by_row(call, _fixed, STRING, call.cast(value, DOUBLE), spec=f"{spec}.{places or 6}f")
    raise unsupported(f"{specifier[0]} for {value.type.simpleString()} in {call.name}", "Use %s, %d or %f.")


def _fixed(number: float, spec: str) -> str:
    if not math.isfinite(number):
        return "+" * (spec[0] == "+" and number > 0) + java_number(number)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        return format(decimal.Decimal(repr(number)), spec)
