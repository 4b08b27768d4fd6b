"""`OVER` in the methods of `TableStream`, which is planned as it is in a query."""

from collections.abc import Sequence

from dstream.core import codes
from dstream.expr.calls import bare, reference, respell, rewrite
from dstream.expr.database import quote
from dstream.expr.syntax import Expression, Tree, parse_one
from dstream.expr.trees import column_of, expression
from dstream.operators.grouping import require_scalar
from dstream.operators.projection import bind
from dstream.planner.nodes import PlanNode
from dstream.planner.validate import require_appending, require_time
from dstream.sql.ranking import first_rows, with_overs
from dstream.sql.relations import Relation


def with_over_columns(plan: PlanNode, items: Sequence[Expression], label: str) -> tuple[PlanNode, list[Expression]]:
    """The stream with a column for each call that has `OVER`, and the select list that reads those."""
    bind(plan.schema, items, label)
    names, calls = plan.schema.names, dict[str, Tree]()
    for item in items:
        rewrite(item.tree, lambda node: calls.setdefault(bare(node), node) if node["class"] == "WINDOW" else None)
    for text, call in calls.items():
        require_scalar(Expression(text, call), label)
        if Expression(text, call).varies:
            raise codes.NONDETERMINISTIC_EXPRESSION(
                f"{label} cannot use {text}, which would change while its rows do not.",
                "Make its argument a column first, with withColumn().",
            )
    given = [*map(reference, names), *(respell({**call, "alias": ""}, names) for call in calls.values())]
    rows, values = with_overs(Relation.of(plan), given, [])
    made = dict(zip(calls, values[len(names) :], strict=True))
    added = {str(column_of(value)): value for value in made.values()}
    rows = rows.projected({**{name: reference(name) for name in names}, **added})

    def reading(item: Expression) -> Expression:
        tree = rewrite(item.tree, lambda node: rows.typed(made[bare(node)]) if node["class"] == "WINDOW" else None)
        if item.has_star:
            return parse_one(expression(tree, item.alias).hiding(list(added)), label)
        return item if tree == item.tree else expression(tree, item.alias or bare(item.tree))

    return rows.stream, [*map(reading, items)]


def earliest_rows(plan: PlanNode, keys: Sequence[str], orders: Sequence[str]) -> PlanNode:
    """The first row of each key, in an order that begins with event time."""
    step, names = "dropDuplicates with orderBy", plan.schema.names
    remedy = "For the first row so far in any order, as an updating stream, use top(1, by=..., per=...)."
    require_appending(plan, step, remedy)
    require_time(plan, step)
    order = ", ".join(quote(text) if text in names else str(text) for text in orders)
    call = parse_one(f"row_number() OVER (ORDER BY {order}\n)", step, with_over=True)
    bind(plan.schema, [call], step)
    found = first_rows(Relation.of(plan), keys, respell(call.tree, names))
    if found is None:
        raise codes.INVALID_ARGUMENT(f"{step} must begin with event time, earliest first, and not {order!r}.", remedy)
    return found[0].projected({name: reference(name) for name in names}).stream
