"""The functions that take a regular expression. RE2 runs it where it agrees with Java, and Python elsewhere."""

import re
from collections.abc import Callable
from typing import Any

from dstream.core import codes
from dstream.expr.database import literal
from dstream.spark.errors import analysis, unsupported
from dstream.spark.expressions.definitions import Invocation, builder
from dstream.spark.expressions.fallbacks import by_row
from dstream.spark.expressions.regex import Regex, compiled, matches, translate
from dstream.spark.expressions.templates import fill
from dstream.spark.expressions.values import BOOLEAN, INT, STRING, Value, let
from dstream.spark.sql import types as T


def _given(call: Invocation, at: int) -> Any:
    if (value := call.constant(at)) is None:
        raise unsupported(f"a null as argument {at + 1} of {call.name}")
    return value


def _run(
    call: Invocation, regex: Regex, sql: str | None, fn: Callable[..., Any], kind: T.DataType, **fixed: Any
) -> Value:
    """`sql` is a template with `{0}` for the text and `{re}`, or None if only Python will do."""

    def fast(text: Value | str) -> str:
        assert sql and regex.re2 is not None
        return fill(sql, text, re=literal(regex.re2))

    def slow(text: Value | str) -> str:
        return by_row(call, fn, kind, text, pattern=regex.python, **fixed)

    if sql is None or regex.re2 is None:
        return call.result(slow(call[0]), kind)
    if regex.needs_plain_text:
        return call.result(let(call[0], lambda s: f"if(regexp_matches({s}, '[^\\t -~]'), {slow(s)}, {fast(s)})"), kind)
    return call.result(fast(call[0]), kind)


def _group(call: Invocation, regex: Regex) -> int:
    if not 0 <= (group := _given(call, 2)) <= regex.groups:
        cause = f"{call.name} asks for group {group}, and the expression has {regex.groups}."
        raise analysis(codes.INVALID_ARGUMENT, cause, "The whole match is group 0.")
    return int(group)


@builder("rlike regexp regexp_like", [STRING, STRING])
def _rlike(call: Invocation) -> Value:
    value = _run(call, translate(_given(call, 1)), "regexp_matches({0}, {re})", _finds, BOOLEAN)
    return call.result(value.sql, BOOLEAN, name=f"{call.name.upper()}({call[0].text}, {call[1].text})")


def _finds(text: str, pattern: str) -> bool:
    return compiled(pattern).search(text) is not None


@builder("regexp_extract", [STRING, STRING, INT], defaults=(1,))
def _regexp_extract(call: Invocation) -> Value:
    group = _group(call, regex := translate(_given(call, 1)))
    sql = f"regexp_extract({{0}}, {{re}}, {group})" if group < 10 else None
    return _run(call, regex, sql, _extract, STRING, group=group)


def _extract(text: str, pattern: str, group: int) -> str:
    return (found[group] or "") if (found := compiled(pattern).search(text)) else ""


@builder("regexp_substr", [STRING, STRING], nullable=True)
def _regexp_substr(call: Invocation) -> Value:
    return call.result(f"nullif({call.invoke('regexp_extract', *call.args, 0)}, '')", STRING)


@builder("regexp_extract_all", [STRING, STRING, INT], defaults=(1,))
def _regexp_extract_all(call: Invocation) -> Value:
    group = _group(call, regex := translate(_given(call, 1)))
    sql = f"list_transform(regexp_extract_all({{0}}, {{re}}, {group}), lambda _ve: coalesce(_ve, ''))"
    return _run(call, regex, None if regex.can_be_empty else sql, _extract_all, T.ArrayType(STRING), group=group)


def _extract_all(text: str, pattern: str, group: int) -> list[str]:
    return [found[group] or "" for found in matches(pattern, text)]


@builder("regexp_count", [STRING, STRING])
def _regexp_count(call: Invocation) -> Value:
    return call.result(f"CAST(len({call.invoke('regexp_extract_all', *call.args, 0)}) AS INTEGER)", INT)


@builder("regexp_replace", [STRING, STRING, STRING, INT], defaults=(1,))
def _regexp_replace(call: Invocation) -> Value:
    if _given(call, 3) != 1:
        raise unsupported("a position in regexp_replace")
    regex = translate(_given(call, 1))
    parts = _replacement(_given(call, 2), regex)
    if regex.literal and all(isinstance(part, str) for part in parts):
        return call.result(f"replace({call[0]}, {literal(regex.literal)}, {literal(''.join(map(str, parts)))})", STRING)
    rewrite = "".join(f"\\{part}" if isinstance(part, int) else part.replace("\\", "\\\\") for part in parts)
    sql = f"regexp_replace({{0}}, {{re}}, {literal(rewrite).replace('{', '{{').replace('}', '}}')}, 'g')"
    is_plain = not regex.can_be_empty and all(isinstance(part, str) or part < 10 for part in parts)
    return _run(call, regex, sql if is_plain else None, _replace, STRING, parts=parts)


def _replacement(text: str, regex: Regex) -> list[str | int]:
    """Java's replacement as text and the numbers of groups. `$12` is group 12 only if there is one."""
    parts: list[str | int] = []
    for found in re.finditer(r"\\(.)|\$(\d+)|\$\{(\w+)\}|([^\\$])|.", text, re.DOTALL):
        digits = found[2] or ""
        length = max((n for n in range(1, len(digits) + 1) if int(digits[:n]) <= regex.groups), default=0)
        if found[1] or found[4]:
            parts.append(found[1] or found[4])
        elif length or found[3] in regex.names:
            parts += [int(digits[:length]), digits[length:]] if length else [regex.names[found[3]]]
        else:
            cause = f"In the replacement {text!r}, {found[0]} names no group."
            raise analysis(codes.INVALID_ARGUMENT, cause, "Put a backslash before a dollar sign or a backslash.")
    return parts


def _replace(text: str, pattern: str, parts: list[str | int]) -> str:
    pieces, at = [], 0
    for found in matches(pattern, text):
        pieces += [text[at : found.start()], *(part if isinstance(part, str) else found[part] or "" for part in parts)]
        at = found.end()
    return "".join(pieces) + text[at:]


@builder("split", [STRING, STRING, INT], defaults=(-1,))
def _split(call: Invocation) -> Value:
    pattern, limit, kind = _given(call, 1), _given(call, 2), T.ArrayType(STRING, False)
    regex = translate(pattern)
    if regex.literal or not pattern:
        separator = literal(regex.literal or "")
        parts = f"string_split({call[0]}, {separator})"
        parts = parts if pattern else fill("if({0} = '', [''], string_split({0}, ''))", call[0])
        limited = "if(len({0}) > {n}, list_slice({0}, 1, {n} - 1) || [concat_ws({s}, list_slice({0}, {n}, -1))], {0})"
        return call.result(fill(limited, parts, n=limit, s=separator) if limit > 0 else parts, kind)
    # DuckDB searches what is left of the text, so it would find a start or a word's edge anew after each part.
    is_plain = not (regex.can_be_empty or limit > 0 or re.search(r"(?<!\[)\^|\\[bB]", regex.re2 or ""))
    return _run(call, regex, "regexp_split_to_array({0}, {re})" if is_plain else None, _parts, kind, limit=limit)


def _parts(text: str, pattern: str, limit: int) -> list[str]:
    parts, at = list[str](), 0
    for found in matches(pattern, text):
        if len(parts) == limit - 1:
            break
        if found.end():
            parts.append(text[at : found.start()])
            at = found.end()
    return [*parts, text[at:]]
