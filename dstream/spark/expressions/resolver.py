"""Resolving a tree against a scope.

    scope = Scope(attributes_of(schema), timezone="UTC")
    value = resolve(column.node, scope)      # .sql, .type, .nullable, .name, .python_functions
    values = resolve_all(nodes, scope)       # a select list, with its stars expanded
    value.find("aggregate", "generator")     # what a planner must see to: see `values.Kind` and `Scope.substitute`

`parser.parse_expression(text)` gives the tree of SQL text. For `df["a"]`, use `bind(parse_name("a"), scope, frame)`.
"""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dstream.core import codes
from dstream.spark.errors import analysis, unsupported
from dstream.spark.expressions import tree
from dstream.spark.expressions.casts import explicit_cast
from dstream.spark.expressions.definitions import OVER_MARK, Definition, Invocation, table
from dstream.spark.expressions.literals import constant, literal_of
from dstream.spark.expressions.values import BOOLEAN, NULL, STRING, Attribute, Scope, Value, value_of
from dstream.spark.sql import types as T


def resolve(node: tree.Node, scope: Scope) -> Value:
    """The SQL, type and name of one expression."""
    try:
        value = _resolve(node, scope)
    except RecursionError:
        remedy = "Compute it in parts with withColumn. For many alternatives, use isin or one chain of when."
        raise analysis(codes.LIMIT_EXCEEDED, "An expression is nested too deeply.", remedy) from None
    if scope.substitute is None or (other := scope.substitute(value)) is value:
        return value
    return replace(other, name=value.name, text=value.text, aliases=value.aliases)


def resolve_all(nodes: Iterable[tree.Node], scope: Scope) -> list[Value]:
    """The values of a select list, in which a star stands for many."""
    return [resolve(each, scope) for node in nodes for each in expand(node, scope)]


def resolve_condition(node: tree.Node, scope: Scope) -> Value:
    """The value of a filter or of a join's condition."""
    value = resolve(node, scope)
    if value.type not in (BOOLEAN, NULL):
        cause = f"The condition {value.text} is {value.type.simpleString()}, not boolean."
        raise analysis(codes.TYPE_MISMATCH, cause, "Compare it with something.")
    return explicit_cast(value, BOOLEAN, scope) if value.type == NULL else value


def resolve_order(node: tree.Node, scope: Scope) -> tuple[Value, str]:
    """An entry of ORDER BY: its value, and SQL such as `ASC NULLS FIRST`."""
    order = node if isinstance(node, tree.SortOrder) else tree.SortOrder(node)
    way = f"{'ASC' if order.ascending else 'DESC'} NULLS {'FIRST' if order.nulls_first else 'LAST'}"
    return resolve(order.child, scope), way


def expand(node: tree.Node, scope: Scope) -> list[tree.Node]:
    """What a star stands for. Any other node stands for itself."""
    if not isinstance(node, tree.Star):
        return [node]
    if not node.parts:
        return [value_of(each) for each in scope.attributes if not each.hidden]
    if qualified := [each for each in scope.attributes if _same(each.qualifier, ".".join(node.parts))]:
        return [value_of(each) for each in qualified]
    struct = _name(tree.Name(node.parts), scope)
    if not isinstance(struct.type, T.StructType):
        raise analysis(codes.TYPE_MISMATCH, f"{struct.text}.* needs a struct, not {struct.type.simpleString()}.")
    return [_field(struct, name, scope) for name in struct.type.names]


def bind(name: tree.Name, scope: Scope, frame: int | None = None) -> tree.Node:
    """A name as one DataFrame's column, which keeps its meaning after a join."""
    attribute, fields = _attribute(name.parts, scope)
    node: tree.Node = tree.Bound(attribute.id, name.parts[-len(fields) - 1], frame)
    for each in fields:
        node = tree.Call(".", (node, tree.Literal(each, STRING)))
    resolve(node, replace(scope, substitute=None))
    return node


def _resolve(node: tree.Node, scope: Scope) -> Value:
    match node:
        case Value():
            return node
        case tree.Literal():
            return constant(node, scope.timezone)
        case tree.Name():
            return _name(node, scope)
        case tree.Bound():
            return _bound(node, scope)
        case tree.Call():
            return _call(node, scope)
        case tree.PythonCall():
            return node.function.resolve(resolve_all(node.args, scope), node.keywords, scope)
        case tree.Cast():
            return explicit_cast(resolve(node.child, scope), node.type, scope, safe=node.safe)
        case tree.Alias():
            return _alias(node, scope)
        case tree.Over():
            return _over(node, scope)
        case tree.Lambda():
            return Value("", NULL, False, function="lambda", detail=node)
        case tree.Star() | tree.SortOrder():
            what = "A star" if isinstance(node, tree.Star) else "A sort order"
            raise analysis(codes.INVALID_EXPRESSION, f"{what} cannot stand where one value is needed.")
    if scope.extension is None:
        raise unsupported("a subquery here")
    return scope.extension(node, scope)


def _same(a: str | None, b: str) -> bool:
    return a is not None and a.lower() == b.lower()


def _name(node: tree.Name, scope: Scope) -> Value:
    first, *rest = node.parts
    fields: Sequence[str] = rest
    if (value := scope.variables.get(first.lower())) is None:
        is_clock = not rest and first.lower() in ("current_date", "current_timestamp")
        if is_clock and not any(_same(each.name, first) for each in scope.attributes):
            return _call(tree.Call(first), scope)
        attribute, fields = _attribute(node.parts, scope)
        value = value_of(attribute, node.parts[-len(fields) - 1])
    for name in fields:
        value = _field(value, name, scope)
    return value


def _field(value: Value, name: str, scope: Scope) -> Value:
    return _call(tree.Call(".", (value, tree.Literal(name, STRING))), scope)


def _attribute(parts: Sequence[str], scope: Scope) -> tuple[Attribute, Sequence[str]]:
    """The column that a name starts with, and the nested fields that follow."""
    qualified = [a for a in scope.attributes if parts[1:] and _same(a.qualifier, parts[0]) and _same(a.name, parts[1])]
    found = qualified or [a for a in scope.attributes if _same(a.name, parts[0]) and not a.hidden]
    shown = ".".join(parts)
    if not found:
        names = [each.name for each in scope.attributes if not each.hidden]
        close = difflib.get_close_matches(shown, names, 1)
        remedy = f"Did you mean {close[0]!r}?" if close else f"The columns are: {', '.join(names) or 'none'}."
        raise analysis(codes.COLUMN_NOT_FOUND, f"There is no column {shown!r}.", remedy)
    if len({(each.id, each.qualifier) for each in found}) > 1:
        remedy = 'Give each DataFrame an alias, and write "alias.column".'
        raise analysis(
            codes.INVALID_EXPRESSION, f"The name {shown!r} is ambiguous: {len(found)} columns have it.", remedy
        )
    return found[0], parts[2 if qualified else 1 :]


def _bound(node: tree.Bound, scope: Scope) -> Value:
    found = [each for each in scope.attributes if each.id == node.id]
    if not found:
        cause = f"The column {node.name!r} belongs to another DataFrame, or was replaced or dropped."
        raise analysis(codes.COLUMN_NOT_FOUND, cause, f"To find it by name, write col({node.name!r}).")
    found = [each for each in found if node.frame in each.frames] or found
    if (
        len({each.sql for each in found}) > 1
        and len({each.frames for each in found} | {each.qualifier for each in found}) > 2
    ):
        remedy = 'Give each side an alias, and write col("alias.column").'
        raise analysis(codes.INVALID_EXPRESSION, f"The column {node.name!r} is on both sides of a self-join.", remedy)
    return value_of(found[0], node.name)


def _alias(node: tree.Alias, scope: Scope) -> Value:
    value, name = resolve(node.child, scope), node.names[0]
    if len(node.names) > 1 and value.kind != "generator" and scope.substitute is None:
        raise analysis(codes.INVALID_EXPRESSION, f"{value.text} is one column, and has {len(node.names)} aliases.")
    metadata = value.metadata if node.metadata is None else node.metadata
    text = f"{value.text.removesuffix(f' AS {value.name}') if value.aliases else value.text} AS {name}"
    return replace(value, name=name, text=text, aliases=node.names, attribute=None, metadata=metadata)


def _call(node: tree.Call, scope: Scope, *, has_over: bool = False) -> Value:
    name = node.name.lower()
    if name in scope.functions:
        return _resolve(tree.PythonCall(scope.functions[name], node.args), scope)
    if (definition := table().get(name)) is None:
        raise unsupported(f"the function {node.name}", "Check its spelling, or write it as a udf.")
    if definition.kind == "analytic" and not has_over:
        raise analysis(codes.INVALID_EXPRESSION, f"{name} is a window function, and needs OVER.")
    if definition.kind not in ("aggregate", "analytic") and (node.distinct or node.filter or node.ignore_nulls):
        raise analysis(codes.INVALID_EXPRESSION, f"{name} takes no DISTINCT, FILTER or IGNORE NULLS.")
    nodes = (literal_of(1),) if name == "count" and node.args == (tree.Star(),) and not node.distinct else node.args
    args = resolve_all(nodes, scope) if definition.variadic else [resolve(arg, scope) for arg in nodes]
    call = Invocation(node, _with_defaults(name, definition, args), scope, resolve, has_over=has_over)
    last = len(definition.parameters) - 1
    call.args = [call.coerce(arg, definition.parameters[min(at, last)]) for at, arg in enumerate(call.args)]
    return _finish(definition.build(call), call, definition)


def _with_defaults(name: str, definition: Definition, args: list[Value]) -> list[Value]:
    most = len(definition.parameters)
    least = most - max(definition.optional, len(definition.defaults))
    if len(args) < least or (len(args) > most and not definition.variadic):
        takes = f"at least {least}" if definition.variadic else f"{least} to {most}" if least < most else most
        raise analysis(codes.INVALID_EXPRESSION, f"{name} takes {takes} arguments, and was given {len(args)}.")
    missing = definition.defaults[len(args) - most :] if len(args) < most else ()
    return [*args, *(resolve(literal_of(default), Scope()) for default in missing)]


def _finish(built: Value, call: Invocation, definition: Definition) -> Value:
    """A builder's value, with what follows from the definition. It may be one that an argument or `invoke` gave."""
    is_borrowed = any(built is each for each in (*call.args, *call.used)) or bool(built.function)
    texts = [arg.text for arg in call.args]
    display = definition.display or f"{{name}}({'DISTINCT ' * call.node.distinct}{{all}})"
    name = (
        built.name if built.name and not is_borrowed else display.format(*texts, name=call.name, all=", ".join(texts))
    )
    if call.node.filter is not None:
        name += f" FILTER (WHERE {resolve(call.node.filter, replace(call.scope, substitute=None)).text})"
    functions = [Value("", NULL, python=f) for f in {f: 0 for used in call.used for f in used.python_functions}]
    is_scalar, marked = definition.kind == "scalar", built.sql
    return Value(
        marked.replace(OVER_MARK, ""),
        built.type,
        built.nullable if definition.nullable is None else definition.nullable,
        name,
        name if is_borrowed else built.text or name,
        (*call.args, *functions),
        definition.kind,
        call.name,
        is_constant=is_scalar and definition.foldable and all(arg.is_constant for arg in call.args),
        metadata=None if is_borrowed else built.metadata,
        over=(lambda clause: marked.replace(OVER_MARK, f" OVER ({clause})")) if OVER_MARK in marked else None,
        detail=built.detail,
    )


def _over(node: tree.Over, scope: Scope) -> Value:
    function = _call(node.child, scope, has_over=True) if isinstance(node.child, tree.Call) else None
    if function is None or function.kind not in ("aggregate", "analytic"):
        raise analysis(codes.INVALID_EXPRESSION, "OVER needs an aggregate or a window function before it.")
    if function.over is None:
        raise unsupported(f"{function.function} with OVER")
    if function.kind == "analytic" and not node.order:
        raise analysis(codes.INVALID_WINDOW, f"{function.text} needs a window with an order.", "Add orderBy to it.")
    keys, orders = resolve_all(node.partition, scope), [resolve_order(order, scope) for order in node.order]

    def clause(part: str, frame: str) -> str:
        partition = ", ".join(getattr(key, part) for key in keys)
        order = ", ".join(f"{getattr(value, part)} {way}" for value, way in orders)
        return " ".join(filter(None, [partition and f"PARTITION BY {partition}", order and f"ORDER BY {order}", frame]))

    default = tree.Frame("RANGE", None, 0) if orders else tree.Frame("ROWS", None, None)
    shown = node.frame or default
    own = function.detail  # A ranking or an offset has a frame of its own.
    name = f"{function.text} OVER ({clause('text', own or _frame(shown, shown.is_signed))})"
    sql = function.over(clause("sql", _frame(node.frame) if node.frame else ""))
    children = (*function.children, *keys, *(value for value, _ in orders))
    nullable = function.nullable
    return Value(f"({sql})", function.type, nullable, name, name, children, "over", function.function, detail=node)


def _frame(frame: tree.Frame, is_signed: bool = False) -> str:
    def bound(offset: int | None, endless: str) -> str:
        if offset is None:
            return f"UNBOUNDED {endless}"
        if is_signed and offset:
            return f"{offset} FOLLOWING"
        return f"{abs(offset)} {'PRECEDING' if offset < 0 else 'FOLLOWING'}" if offset else "CURRENT ROW"

    return f"{frame.unit} BETWEEN {bound(frame.start, 'PRECEDING')} AND {bound(frame.end, 'FOLLOWING')}"
