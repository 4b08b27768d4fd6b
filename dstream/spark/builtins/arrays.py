"""The functions of arrays, those that take a lambda among them."""

from dataclasses import replace

from dstream.spark.errors import unsupported
from dstream.spark.expressions.coercion import common_type, contains
from dstream.spark.expressions.definitions import ANY, ARRAY, LAMBDA, MAP, Invocation, builder, one_of
from dstream.spark.expressions.fallbacks import invalid
from dstream.spark.expressions.ordering import sort_key
from dstream.spark.expressions.storage import sql_type
from dstream.spark.expressions.templates import fill, listed
from dstream.spark.expressions.values import BOOLEAN, DATE, INT, LONG, NULL, STRING, Value, fail
from dstream.spark.sql import types as T

_DISTINCT = "list_filter({0}, lambda _ve, _vi: list_position({0}, _ve) = _vi)"


def _kind(value: Value) -> T.ArrayType:
    assert isinstance(value.type, T.ArrayType)
    return value.type


def _matched(call: Invocation, *values: Value, element: Value | None = None) -> list[Value]:
    """Arrays, and then any element, cast so that their elements compare. Spark does not take text for a number here."""
    kinds = [_kind(value).elementType for value in values] + ([element.type] if element else [])
    kind = common_type(kinds, call.scope.ansi)
    if kind is None or contains(kind, T.MapType) or len({each == STRING for each in kinds if each != NULL}) > 1:
        raise call.mismatch("its elements cannot be compared")
    arrays = [call.cast(value, T.ArrayType(kind, _kind(value).containsNull)) for value in values]
    return arrays + ([call.cast(element, kind)] if element else [])


@builder("array", [ANY], variadic=True, optional=1, nullable=False)
def _array(call: Invocation) -> Value:
    if not call.args:
        return call.result("CAST([] AS INTEGER[])", T.ArrayType(NULL, False))
    values = call.unify(call.args)
    return call.result(f"list_value({listed(values)})", T.ArrayType(values[0].type, any(v.nullable for v in values)))


@builder("size cardinality", [one_of(ARRAY, MAP)])
@builder("array_size", [ARRAY])
def _size(call: Invocation) -> Value:
    sql = f"CAST({'len' if isinstance(call[0].type, T.ArrayType) else 'cardinality'}({call[0]}) AS INTEGER)"
    is_legacy = not call.scope.ansi and call.name != "array_size"
    return call.result(f"coalesce({sql}, -1)", INT, False) if is_legacy else call.result(sql, INT)


@builder("element_at try_element_at", [one_of(ARRAY, MAP), ANY], nullable=True)
def _element_at(call: Invocation) -> Value:
    if isinstance(kind := call[0].type, T.MapType):
        return call.result(f"map_extract_value({call[0]}, {call.coerce(call[1], kind.keyType)})", kind.valueType)
    if not isinstance(call[1].type, T.IntegerType | T.ShortType | T.ByteType | T.NullType):
        raise call.mismatch("an array's index is an INT")
    zero = fail("INVALID_INDEX_OF_ZERO", "'The first element has the index 1, not 0.'")
    outside = invalid(call, "INVALID_ARRAY_INDEX_IN_ELEMENT_AT", "'The array has no element '", "{1}", "'.'")
    checks = f"WHEN {{0}} IS NULL THEN NULL WHEN {{1}} = 0 THEN {zero} "
    checks += f"WHEN abs(CAST({{1}} AS BIGINT)) > len({{0}}) THEN {outside}"
    return call.result(
        fill(f"CASE {checks} ELSE list_extract({{0}}, {{1}}) END", *call.args), _kind(call[0]).elementType
    )


@builder("get", [ARRAY, INT], nullable=True)
def _get(call: Invocation) -> Value:
    sql = "list_extract({0}, if({1} < 0, NULL, CAST({1} AS BIGINT) + 1))"
    return call.result(fill(sql, *call.args), _kind(call[0]).elementType)


@builder("array_contains array_position array_remove", [ARRAY, ANY])
def _search(call: Invocation) -> Value:
    if call[1].type == NULL and call.name == "array_contains":
        raise call.mismatch("it cannot look for a null")
    array, element = _matched(call, call[0], element=call[1])
    if call.name == "array_contains":
        sql = "(list_contains({0}, {1}) OR if(list_count({0}) < len({0}), NULL, FALSE))"
        sql = sql if _kind(array).containsNull else "list_contains({0}, {1})"
        return call.result(fill(sql, array, element), BOOLEAN, True if _kind(array).containsNull else None)
    if call.name == "array_position":
        sql = "if({0} IS NULL OR {1} IS NULL, NULL, CAST(coalesce(list_position({0}, {1}), 0) AS BIGINT))"
        return call.result(fill(sql, array, element), LONG)
    sql = "if({1} IS NULL, NULL, list_filter({0}, lambda _ve: _ve IS DISTINCT FROM {1}))"
    return call.result(fill(sql, array, element), array.type)


@builder("array_append array_prepend", [ARRAY, ANY])
def _append(call: Invocation) -> Value:
    array, element = _matched(call, call[0], element=call[1])
    sql = f"({array} || [{element}])" if call.name == "array_append" else f"([{element}] || {array})"
    return call.result(sql, T.ArrayType(element.type), array.nullable)


@builder("array_distinct", [ARRAY])
def _array_distinct(call: Invocation) -> Value:
    return call.result(fill(_DISTINCT, *_matched(call, call[0])), call[0].type)


@builder("array_union array_intersect array_except", [ARRAY, ARRAY])
def _set_operation(call: Invocation) -> Value:
    a, b = _matched(call, *call.args)
    first, second = _kind(a).containsNull, _kind(b).containsNull
    kept = "if({1} IS NULL, NULL, list_filter({0}, lambda _ve: list_position({1}, _ve) IS {test}))"
    sql, has_nulls = {
        "array_union": (f"({a} || {b})", first or second),
        "array_intersect": (fill(kept, a, b, test="NOT NULL"), first and second),
        "array_except": (fill(kept, a, b, test="NULL"), first),
    }[call.name]
    return call.result(fill(_DISTINCT, sql), T.ArrayType(_kind(a).elementType, has_nulls))


@builder("arrays_overlap", [ARRAY, ARRAY])
def _arrays_overlap(call: Invocation) -> Value:
    a, b = _matched(call, *call.args)
    is_unknown = "len({0}) * len({1}) > list_count({0}) * list_count({1})"
    sql = fill(f"(list_has_any({{0}}, {{1}}) OR if({is_unknown}, NULL, FALSE))", a, b)
    return call.result(sql, BOOLEAN, any(each.nullable or _kind(each).containsNull for each in (a, b)))


@builder("array_min array_max", [ARRAY], nullable=True)
def _array_extreme(call: Invocation) -> Value:
    way = f"'{'ASC' if call.name == 'array_min' else 'DESC'}', 'NULLS LAST'"
    return call.result(f"list_extract({_sorted(call, way)}, 1)", _kind(call[0]).elementType)


@builder("sort_array", [ARRAY, BOOLEAN], defaults=(True,))
def _sort_array(call: Invocation) -> Value:
    way = "'ASC', 'NULLS FIRST'" if call.constant(1) else "'DESC', 'NULLS LAST'"
    return call.result(_sorted(call, way), call[0].type)


@builder("array_sort", [ARRAY, LAMBDA], optional=1)
def _array_sort(call: Invocation) -> Value:
    if len(call) > 1:
        raise unsupported("a comparator in array_sort", "Sort an array of structs whose first field is the key.")
    x = "namedlambdavariable()"
    order = f"(IF(({x} < {x}), -1, (IF(({x} > {x}), 1, 0))))"
    nulls = f"(IF((({x} IS NULL) AND ({x} IS NULL)), 0, (IF(({x} IS NULL), 1, (IF(({x} IS NULL), -1, {order}))))))"
    name = f"array_sort({call[0].text}, lambdafunction({nulls}, {x}, {x}))"
    return call.result(_sorted(call, "'ASC', 'NULLS LAST'"), call[0].type, name=name)


def _sorted(call: Invocation, way: str) -> str:
    array = _matched(call, call[0])[0]
    if not isinstance(kind := _kind(array).elementType, T.StructType | T.ArrayType):
        return f"list_sort({array}, {way})"
    each = f"if(_ve IS NULL, NULL, struct_pack(k := {sort_key('_ve', kind)}, e := _ve))"
    keyed = f"list_transform({array}, lambda _ve: {each})"
    return f"list_transform(list_sort({keyed}, {way}), lambda _ve: struct_extract(_ve, 'e'))"


@builder("slice", [ARRAY, INT, INT])
def _slice(call: Invocation) -> Value:
    bad = fail("INVALID_PARAMETER_VALUE", "'slice needs a start other than 0, and a length of 0 or more.'")
    start = "if({1} < 0, len({0}) + {1} + 1, CAST({1} AS BIGINT))"
    checks = f"WHEN {{0}} IS NULL OR {{1}} IS NULL OR {{2}} IS NULL THEN NULL WHEN {{1}} = 0 OR {{2}} < 0 THEN {bad}"
    sql = f"CASE {checks} WHEN {start} < 1 THEN [] ELSE list_slice({{0}}, {start}, {start} + {{2}} - 1) END"
    return call.result(fill(sql, *call.args), call[0].type)


@builder("flatten", [ARRAY])
def _flatten(call: Invocation) -> Value:
    if not isinstance(kind := _kind(call[0]).elementType, T.ArrayType):
        raise call.mismatch("it needs an array of arrays")
    sql = fill("if(list_count({0}) = len({0}), flatten({0}), NULL)", call[0])
    return call.result(sql, kind, call[0].nullable or _kind(call[0]).containsNull)


@builder("array_compact", [ARRAY])
def _array_compact(call: Invocation) -> Value:
    return call.result(
        f"list_filter({call[0]}, lambda _ve: _ve IS NOT NULL)", T.ArrayType(_kind(call[0]).elementType, False)
    )


@builder("array_repeat", [ANY, INT])
def _array_repeat(call: Invocation) -> Value:
    sql = fill("if({1} IS NULL, NULL, repeat([{0}], greatest({1}, 0)))", *call.args)
    return call.result(sql, T.ArrayType(call[0].type, call[0].nullable), call[1].nullable)


@builder("array_join", [T.ArrayType(STRING), STRING, STRING], optional=1)
def _array_join(call: Invocation) -> Value:
    if len(call) == 2:
        return call.result(fill("if({0} IS NULL, NULL, concat_ws({1}, {0}))", *call.args), STRING)
    sql = "if({0} IS NULL OR {2} IS NULL, NULL, concat_ws({1}, list_transform({0}, lambda _ve: coalesce(_ve, {2}))))"
    return call.result(fill(sql, *call.args), STRING)


@builder("arrays_zip", [ARRAY], variadic=True)
def _arrays_zip(call: Invocation) -> Value:
    names = [
        arg.name if arg.attribute or arg.aliases or arg.function == "." else str(at) for at, arg in enumerate(call.args)
    ]
    fields = [T.StructField(name, _kind(arg).elementType) for name, arg in zip(names, call.args, strict=True)]
    kind, slots = T.ArrayType(T.StructType(fields), False), [f"{{{at}}}" for at in range(len(call))]
    sql = f"if({' OR '.join(f'{slot} IS NULL' for slot in slots)}, NULL, CAST(list_zip({listed(slots)}) AS {{kind}}))"
    return call.result(fill(sql, *call.args, kind=sql_type(kind)), kind)


@builder("sequence", [ANY, ANY, ANY], optional=1)
def _sequence(call: Invocation) -> Value:
    if [arg.type for arg in call.args] == [DATE, DATE]:
        days = call.invoke("sequence", 0, call.invoke("datediff", call[1], call[0]))
        return call.result(f"list_transform({days}, lambda _ve: {call[0]} + _ve)", T.ArrayType(DATE, False))
    if not all(isinstance(arg.type, T.IntegralType) for arg in call.args):
        raise unsupported("a sequence of anything but whole numbers, or dates a day apart")
    values = call.unify(call.args)
    kind, step = T.ArrayType(values[0].type, False), "{2}" if call.args[2:] else "if({0} <= {1}, 1, -1)"
    bad = fail("ILLEGAL_SEQUENCE_BOUNDARIES", "'The step of sequence leads away from its end.'")
    steps = f"CAST(generate_series({{0}}, {{1}}, if({step} = 0, 1, {step})) AS {sql_type(kind)})"
    is_bad = f"{{0}} != {{1}} AND sign({step}) != if({{0}} < {{1}}, 1, -1)"
    return call.result(fill(f"if({is_bad}, {bad}, {steps})", *values), kind)


@builder("transform filter exists forall", [ARRAY, LAMBDA])
def _each(call: Invocation) -> Value:
    array, kind, names = call[0], _kind(call[0]), call.parameters(1)
    index = [Value(f"CAST({names[-1]} - 1 AS INTEGER)", INT, False)] if call.name in ("transform", "filter") else []
    body = call.apply(1, Value(names[0], kind.elementType, kind.containsNull), *index)
    if call.name != "transform" and body.type not in (BOOLEAN, NULL):
        raise call.mismatch("its lambda must give a boolean")
    arguments = f"({array}, lambda {listed(names)}: {body})"
    if call.name == "transform":
        return call.result(f"list_transform{arguments}", T.ArrayType(body.type, body.nullable), array.nullable)
    if call.name == "filter":
        return call.result(f"list_filter{arguments}", kind, array.nullable)
    sql = (
        "CASE WHEN list_contains({0}, {decides}) THEN {decides} WHEN list_count({0}) = len({0}) THEN NOT {decides} END"
    )
    return call.result(
        fill(sql, f"list_transform{arguments}", decides=call.name == "exists"), BOOLEAN, array.nullable or body.nullable
    )


@builder("zip_with", [ARRAY, ARRAY, LAMBDA])
def _zip_with(call: Invocation) -> Value:
    pair, (a, b) = call.parameters(2)[0], call.args[:2]
    body = call.apply(
        2, *(Value(f"struct_extract({pair}, {at})", _kind(each).elementType) for at, each in enumerate((a, b), 1))
    )
    pairs = fill("if({0} IS NULL OR {1} IS NULL, NULL, list_zip({0}, {1}))", a, b)
    return call.result(
        f"list_transform({pairs}, lambda {pair}: {body})",
        T.ArrayType(body.type, body.nullable),
        a.nullable or b.nullable,
    )


@builder("aggregate reduce", [ARRAY, ANY, LAMBDA, LAMBDA], optional=1, nullable=True)
def _aggregate(call: Invocation) -> Value:
    """DuckDB wants one type for the elements and the total, so each is a struct with a place for both."""
    array, start, kind, names = call[0], call[1], _kind(call[0]), call.parameters(2)
    if len(names) != 2:
        raise call.mismatch("its first lambda needs two parameters")
    total, element = Value(f"struct_extract({names[0]}, 't')", start.type), f"struct_extract({names[1]}, 'e')"
    merged = call.apply(2, total, Value(element, kind.elementType, kind.containsNull))
    if merged.type.simpleString() != start.type.simpleString():
        raise call.mismatch("its first lambda must give the type of the initial value")
    no_total, no_element = (f"CAST(NULL AS {sql_type(each)})" for each in (start.type, kind.elementType))
    items = f"[struct_pack(t := {start}, e := {no_element})] || "
    items += f"list_transform({array}, lambda _ve: struct_pack(t := {no_total}, e := _ve))"
    reduced = f"list_reduce({items}, lambda {listed(names)}: struct_pack(t := {merged}, e := {no_element}))"
    if len(call) == 3:
        call.args.append(replace(start, text="lambdafunction(namedlambdavariable(), namedlambdavariable())"))
        return call.result(f"struct_extract({reduced}, 't')", start.type)
    last = call.apply(3, total)
    return call.result(
        f"list_transform([{reduced}], lambda {names[0]}: if({names[0]} IS NULL, NULL, {last}))[1]", last.type
    )
