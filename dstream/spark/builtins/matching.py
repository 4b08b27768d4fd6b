"""LIKE, and the tests for a part of some text."""

import re

from dstream.core import codes
from dstream.expr.database import literal
from dstream.spark.errors import analysis
from dstream.spark.expressions.definitions import Invocation, builder, one_of
from dstream.spark.expressions.values import BINARY, BOOLEAN, STRING, Value

_TEXT = one_of(STRING, BINARY)


@builder("like ilike", [STRING, STRING, STRING], optional=1)
def _like(call: Invocation) -> Value:
    text, pattern = call.args[:2]
    escape = call.constant(2) if len(call) > 2 else "\\"
    if len(escape or "") != 1:
        raise call.mismatch("an escape is one character")
    written, mark = pattern.literal and pattern.literal.value, re.escape(escape)
    if written and not re.fullmatch(f"(?:[^{mark}]|{mark}[%_{mark}])*", written):
        cause = f"In the pattern {written!r}, {escape} is not followed by %, _ or itself."
        raise analysis(codes.INVALID_EXPRESSION, cause, "Double it, or use rlike for a regular expression.")
    clause = "" if written and escape not in written else f" ESCAPE {literal(escape)}"
    if call.name == "ilike":
        name = f"ilike({text.text}, {pattern.text})"
        return call.result(f"(lower({text}) LIKE lower({pattern}){clause})", BOOLEAN, name=name)
    name = f"{text.text} LIKE {pattern.text}" + ("" if escape == "\\" else f" ESCAPE '{escape}'")
    return call.result(f"({text} LIKE {pattern}{clause})", BOOLEAN, name=name)


@builder("likeany likeall", [STRING, STRING], variadic=True, display="{name}({0})")
def _like_several(call: Invocation) -> Value:
    tests = (call.invoke("like", call[0], pattern).sql for pattern in call.args[1:])
    return call.result(f"({(' OR ' if call.name == 'likeany' else ' AND ').join(tests)})", BOOLEAN)


@builder("contains startswith endswith", [_TEXT, _TEXT])
def _has_part(call: Invocation) -> Value:
    if all(arg.type == BINARY for arg in call.args):  # A space after each byte keeps a match from starting within one.
        whole, part = (f"regexp_replace(hex({arg}), '..', '\\0 ', 'g')" for arg in call.args)
    else:
        whole, part = (call.cast(arg, STRING).sql for arg in call.args)
    return call.result(f"{call.name.replace('with', '_with')}({whole}, {part})", BOOLEAN)
