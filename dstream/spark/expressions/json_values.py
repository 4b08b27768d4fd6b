"""JSON text and Python values, read and spelled as Spark's JSON library does."""

import json
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NoReturn

from dstream.spark.expressions.literals import java_number

MALFORMED: Any = object()

_STRING = r'"(?:[^"\\]|\\.)*"'
_LENIENT = re.compile(rf"{_STRING}|'(?:[^'\\]|\\.)*'|\+Infinity|[+-]INF", re.DOTALL)
_ESCAPED = re.compile(r"\\u....|\\.|[\ud800-\udfff\U00010000-\U0010ffff]")
_DECODERS = {False: json.JSONDecoder().raw_decode, True: json.JSONDecoder(parse_float=Decimal).raw_decode}


class Members(list[tuple[str, Any]]):
    """An object as its pairs, which may repeat a name."""


def _refuse(word: str) -> NoReturn:
    raise ValueError(word)


_decode_members = json.JSONDecoder(object_pairs_hook=Members, strict=False, parse_constant=_refuse).raw_decode


def load(text: str, *, decimals: bool = False, members: bool = False) -> Any:
    """The first value in some text, or MALFORMED. Strings may be in single quotes.

    `members` is for the functions that take no schema, which allow control characters and do not allow NaN.
    """
    decode: Callable[[str], tuple[Any, int]] = _decode_members if members else _DECODERS[decimals]
    text = text.lstrip(" \t\r\n")
    try:
        try:
            return decode(text)[0]
        except ValueError:
            return decode(_LENIENT.sub(_standard, text))[0]
    except (ValueError, RecursionError):
        return MALFORMED


def _standard(found: re.Match[str]) -> str:
    if found[0][0] in "+-":
        return "-Infinity" if found[0][0] == "-" else "Infinity"
    inside = re.sub(r'\\.|"', lambda part: {"\\'": "'", '"': '\\"'}.get(part[0], part[0]), found[0][1:-1])
    return f'"{inside}"'


def spell(value: Any) -> str:
    """A value as JSON with no spaces."""
    if type(value) is int:
        return str(value)
    if isinstance(value, (float, Decimal)):
        return java_number(float(value)) if math.isfinite(value) else f'"{java_number(float(value))}"'
    if isinstance(value, (dict, Members)):
        pairs = value.items() if isinstance(value, dict) else value
        return "{" + ",".join(f"{spell(name)}:{spell(item)}" for name, item in pairs) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    text = json.dumps(value, ensure_ascii=False)
    return _ESCAPED.sub(_escape, text)


def _escape(found: re.Match[str]) -> str:
    """Hexadecimal digits are capitals, and a character beyond 16 bits is written as two escapes."""
    if found[0][0] == "\\":
        return f"\\u{found[0][2:].upper()}" if found[0][1] == "u" else found[0]
    return json.dumps(found[0])[1:-1].upper().replace("\\U", "\\u")


def as_text(value: Any) -> str:
    """A string as it is, but for half of a surrogate pair, and any other value as JSON."""
    text = value if type(value) is str else spell(value)
    return text if text.isascii() else text.encode(errors="replace").decode()


def find(text: str, path: Sequence[str | int | None]) -> str | None:
    """What is at a path of names and indexes, as text. One step may be None, for every element of an array."""
    value = load(text, members=True)
    found = [] if value is MALFORMED else _follow(value, path)
    if None in path:
        return as_text(found if found[1:] else spell(found[0])) if found else None
    return "".join(map(as_text, found[:1])) if found else None


def _follow(value: Any, path: Sequence[str | int | None]) -> list[Any]:
    if not path:
        return [value]
    step, rest = path[0], path[1:]
    if isinstance(step, str):
        items = [item for name, item in value if name == step and item is not None] if type(value) is Members else []
        return next(filter(None, (_follow(item, rest) for item in items)), [])
    items = [] if type(value) is not list else value if step is None else value[step : step + 1]
    return [found for item in items for found in _follow(item, rest)]


def fields(text: str, names: Sequence[str]) -> tuple[str | None, ...]:
    """Some members of an object, as text."""
    value = load(text, members=True)
    found = {name: item for name, item in value if item is not None} if type(value) is Members else {}
    return tuple(as_text(found[name]) if name in found else None for name in names)
