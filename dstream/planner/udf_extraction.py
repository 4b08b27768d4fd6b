"""Moves calls of Python functions (UDFs) out of a plan node, into projections before and after it.

Operators work out their expressions again from saved rows, and trust that they get the same values. A projection calls
a function once for a row, so what follows it has plain columns. A whole argument moves, together with any `CASE` in it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from dstream.core import codes
from dstream.core.columns import PREFIX
from dstream.expr.calls import alike, bare, has, reference, respell, rewrite
from dstream.expr.database import quote
from dstream.expr.pipeline import ROWS
from dstream.expr.queries import column_types
from dstream.expr.schemas import sql_type
from dstream.expr.syntax import Expression, Tree, is_aggregate, udfs_in, walk
from dstream.expr.trees import cast, expression, filled
from dstream.graph.graph import digest
from dstream.operators.grouping import Key
from dstream.operators.projection import bind, columns_read
from dstream.planner import nodes
from dstream.planner.nodes import PlanNode

_LONGEST_NAME = 40


def extracted(plan: PlanNode) -> PlanNode:
    """A plan with the same rows, whose last node calls no function unless it is a filter or a projection."""
    if isinstance(plan, nodes.Filter | nodes.Project) or len(plan.inputs) != 1:
        return plan
    parameters = {field.name: getattr(plan, field.name) for field in dataclasses.fields(plan)}  # type: ignore[arg-type]
    if not udfs_in([item.tree for item in _expressions(list(parameters.values()))]):
        return plan
    if isinstance(plan, nodes.Aggregate):
        return _aggregate(plan)
    columns = _Columns(plan.inputs[0])
    changes = {name: columns.replaced(value) for name, value in parameters.items()}
    for name in udfs_in([item.tree for item in _expressions(list(changes.values()))]):
        raise codes.INVALID_EXPRESSION(f"{plan.label} cannot call {name}() there.", "Call it in a select() of its own.")
    changes["input"] = columns.added_to(plan.inputs[0].schema.names)
    return project(dataclasses.replace(plan, **changes), plan.schema.names)  # type: ignore[type-var]


def project(rows: PlanNode, kept: Sequence[str], computed: Sequence[Expression] = ()) -> PlanNode:
    """Some columns as they are, and then others."""
    items = [*(Expression(quote(name), reference(name)) for name in kept), *computed]
    return nodes.Project(rows, items, f"select({', '.join(item.text for item in items)})")


class _Columns:
    """The new columns of a node's input. Each is named after its SQL, as saved state is known by those names."""

    def __init__(self, source: PlanNode) -> None:
        self._source, self._items = source, dict[str, Expression]()

    def replaced(self, value: Any) -> Any:
        """A node's parameter, reading columns in place of calls."""
        if isinstance(value, Key):
            return dataclasses.replace(value, expression=self.replaced(expression(value.expression.tree)))
        if isinstance(value, Expression) and udfs_in(value.tree):
            return expression(rewrite(value.tree, self.column), value.alias)
        return type(value)(map(self.replaced, value)) if type(value) in (list, tuple) else value

    def column(self, node: Tree) -> Tree | None:
        """For `rewrite`: a column in place of the largest part that has a call, and a value for each row."""
        if not udfs_in(node):
            return node
        if is_aggregate(node) and node["filter"] and not udfs_in(node["filter"]):
            guarded = [
                {**each, "expression": _guarded(each["expression"], node["filter"])} for each in node["arguments"]
            ]
            return {key: rewrite(part, self.column) for key, part in {**node, "arguments": guarded}.items()}
        if has(node, "WINDOW") or any(map(is_aggregate, walk(node))):
            return None
        schema = self._source.schema
        text = bare(tree := respell(node, schema.names))
        name = f"{text.replace(PREFIX, '').replace(chr(34), '')[:_LONGEST_NAME]} {digest(text)[:6]}"
        item = self._items[name] = expression(tree, name)
        [(_, kind)] = column_types(f"SELECT {text} FROM {ROWS}", **{ROWS: schema})
        is_kept = kind == sql_type(bind(schema, [item], text).types[0])
        return reference(name) if is_kept else cast(reference(name), kind)

    def added_to(self, kept: Sequence[str]) -> PlanNode:
        """The input, with only those of its own columns."""
        added = [item for name, item in sorted(self._items.items()) if name not in kept]
        return project(self._source, kept, added) if self._items else self._source


def _guarded(argument: Tree, condition: Tree) -> Tree:
    return filled("CASE WHEN c THEN x END", c=condition, x=argument) if udfs_in(argument) else argument


def _aggregate(plan: nodes.Aggregate) -> PlanNode:
    """Keys and arguments are worked out before it, and any result that calls a function after it."""
    columns, source, calls = _Columns(plan.input), plan.input.schema.names, dict[str, Expression]()
    keys = columns.replaced(list(plan.keys))

    def before(node: Tree) -> Tree | None:
        is_key = any(alike(node, key.expression.tree) for key in plan.keys)
        return rewrite(node, columns.column) if is_key or is_aggregate(node) else None

    def after(node: Tree) -> Tree | None:
        if not is_aggregate(node):
            found = (key for key in keys if node["class"] != "CONSTANT" and alike(node, key.expression.tree))
            return next((reference(key.field.name) for key in found), None)
        name = f"result {digest(bare(node))[:6]}"
        calls[name] = expression(node, name)
        return reference(name)

    items, shown, later = [], [], list[str]()
    results = list(plan.schema)[len(plan.schema) - len(plan.items) :]
    for item, field in zip(plan.items, results, strict=True):
        tree = rewrite(respell(item.tree, source), before)
        if udfs_in(tree) or item.mentions(later):
            later.append(field.name)
            shown.append(expression(cast(rewrite(tree, after), sql_type(field.type)), field.name))
        else:
            items.append(expression(tree, field.name))
            shown.append(Expression(quote(field.name), reference(field.name)))
    listed = [*items, *calls.values()] or [expression(filled("count(*)"), "count of rows")]
    read = columns_read([*listed, *(key.expression for key in keys)], source)
    rows = dataclasses.replace(plan, input=columns.added_to(sorted(read)), keys=keys, items=listed)
    return rows if len(items) == len(shown) else project(rows, plan.schema.names[: -len(results)], shown)


def _expressions(value: Any) -> list[Expression]:
    if isinstance(value, Key | Expression):
        return [value.expression if isinstance(value, Key) else value]
    return [item for part in value for item in _expressions(part)] if type(value) in (list, tuple) else []
