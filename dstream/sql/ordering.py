"""A query's final ORDER BY. A stream has no order, so it is a view that sorts, as it is read."""

from collections.abc import Mapping

from dstream.expr.calls import bare, direction
from dstream.expr.database import quote
from dstream.expr.syntax import Tree
from dstream.expr.trees import column_of, whole_number
from dstream.planner.nodes import PlanNode, ViewOrder
from dstream.sql.relations import Relation, fresh, name_for


def view_order(query: Tree, result: Relation, items: Mapping[str, Tree], rows: PlanNode) -> ViewOrder | None:
    """How a view sorts `rows`, which are these `items` of the `result`. A top is in order of rank already."""
    modifiers = {modifier["type"]: modifier for modifier in query["modifiers"]}
    limit = modifiers.get("LIMIT_MODIFIER", {}).get("limit")
    if "ORDER_MODIFIER" not in modifiers or (limit and whole_number(limit) is not None):
        return None
    columns, by, known = dict(items), [], result.stream.properties
    undecided = None if known.unique_key is None else set(known.unique_key)
    for value, entry in result.order:
        name = next((name for name, item in columns.items() if bare(item) == bare(value)), None)
        columns[name := name or fresh(name_for(value), columns)] = value
        by.append(f"{quote(name)} {direction(entry)}")
        if undecided is not None and not (undecided := undecided - {column_of(value)}):
            break  # No rows tie, so the view need not save what would break ties.
    return ViewOrder(rows if len(columns) == len(items) else result.projected(columns).stream, ", ".join(by))
