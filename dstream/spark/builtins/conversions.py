"""Casts that SQL writes as calls, such as `int(x)`, and literals such as `DATE '2024-01-31'`."""

import datetime

from dstream.core import codes
from dstream.spark.errors import analysis
from dstream.spark.expressions import tree
from dstream.spark.expressions.ddl import parse_type
from dstream.spark.expressions.definitions import ANY, Invocation, builder
from dstream.spark.expressions.literals import constant
from dstream.spark.expressions.values import TIMESTAMP, Value


@builder("string binary boolean tinyint smallint int bigint float double decimal date timestamp", [ANY], display="{0}")
def _cast(call: Invocation) -> Value:
    return call.cast(call[0], parse_type(call.name))


@builder("typed_literal", [ANY])
def _typed_literal(call: Invocation) -> Value:
    """Its argument is a TRY_CAST of the text."""
    kind, value = call[0].type, call.constant(0)
    if value is None:
        raise analysis(codes.PARSE_ERROR, f"{call[0].children[0].text!r} is not a {kind.simpleString()}.")
    return constant(
        tree.Literal(value.astimezone(datetime.UTC) if kind == TIMESTAMP else value, kind), call.scope.timezone
    )
