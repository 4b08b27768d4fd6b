"""`OVER` and `ORDER BY ... LIMIT`.

Within a window, any `OVER` is run by DuckDB as the window closes. Over the whole stream a new row could change every
other row's value, so only `row_number()` up to a limit is kept.
"""

from collections.abc import Sequence

from dstream.core.hashing import hashable
from dstream.expr.calls import bare, reference, rewrite
from dstream.expr.syntax import Tree, walk
from dstream.expr.trees import cast, column_of, columns_in, expression, filled, function_of, readings, whole_number
from dstream.operators.grouping import Key, bind_keys
from dstream.planner import nodes
from dstream.sql.errors import refuse_clock, unsupported
from dstream.sql.grouping import closing_window
from dstream.sql.relations import Relation, casts_for, fresh, name_for

_WAYS = {"ORDER_DEFAULT": "ASC", "ASCENDING": "ASC", "DESCENDING": "DESC"}


def with_overs(source: Relation, trees: Sequence[Tree], conditions: Sequence[Tree]) -> tuple[Relation, list[Tree]]:
    """Make a column of each call with `OVER`. Only rows that meet the `conditions` will be used."""
    calls = {bare(node): node for node in walk(list(trees)) if node["class"] == "WINDOW"}
    if not calls:
        return source, list(trees)
    refuse_clock("OVER", list(calls.values()))
    first, *others = calls.values()
    shared = [key for key in first["partitions"] if all(bare(key) in map(bare, o["partitions"]) for o in others)]
    if closing_window(source, shared):
        result, values = _by_window(source, shared, list(calls.values()), columns_in(*trees))
    elif not others and function_of(first)[0] == "row_number" and (n := greatest(first, conditions)) is not None:
        orders = [(order["expression"], order) for order in first["arg_orders"] or first["orders"]]
        read = columns_in(
            *(rewrite(tree, lambda node: filled("1") if node["class"] == "WINDOW" else None) for tree in trees)
        )
        result, *values = top(source, n, orders, shared, read)
    else:
        raise unsupported(
            f"OVER in {next(iter(calls))}",
            "each new row could change its value for all earlier rows",
            "PARTITION BY a window's bound in every OVER; or keep a top: QUALIFY row_number() OVER (...) <= 10.",
        )
    made = dict(zip(calls, values, strict=True))
    return result, [
        rewrite(tree, lambda node: made[bare(node)] if node["class"] == "WINDOW" else None) for tree in trees
    ]


def greatest(value: Tree, conditions: Sequence[Tree]) -> int | None:
    """The greatest whole number that the conditions let `value` be, if they say."""
    limits = [
        number - (sign == "<")
        for condition in conditions
        for side, sign, other in readings(condition)
        if sign in ("<", "<=", "=") and (number := whole_number(other)) is not None and bare(side) == bare(value)
    ]
    return min(limits, default=None)


def top(
    source: Relation, n: int, orders: Sequence[tuple[Tree, Tree]], per: Sequence[Tree], keep: set[str]
) -> tuple[Relation, Tree]:
    """The first `n` rows of each group with the columns to `keep`, and their place. An order is a value and a way."""
    per = sorted(per, key=bare)
    is_any = not orders and n <= 1 and per and not source.updates
    values = [value for value, _ in orders] or ([] if is_any else [filled("1")])
    source, stored = source.storing([*values, *per], keep)
    keys = list(dict.fromkeys(str(column_of(key)) for key in stored[len(values) :]))
    if is_any:
        return source.then(nodes.Distinct(source.stream, keys)), cast(filled("1"), "BIGINT")
    ways = [(_WAYS[way["type"]], "FIRST" in way["null_order"]) for _, way in orders] or [("ASC", False)]
    ranked = [(source.item(value), *way) for value, way in zip(stored, ways, strict=False)]
    by = ", ".join(f"{item.text} {way}{' NULLS FIRST' * is_first}" for item, way, is_first in ranked)
    n, rank = max(n, 1), fresh("rank", source.names)
    label = f"top({n}, by={by}{''.join(f', per={key}' for key in keys)})"
    order = [(item, f"{way} NULLS {'FIRST' if is_first else 'LAST'}") for item, way, is_first in ranked]
    # With one row a group, the group alone tells the rows apart, so a sink that upserts does not need the place.
    node = nodes.TopN(source.stream, n, order, _keys(source, keys, label), rank, label, rank_in_key=n > 1)
    return source.then(node), reference(rank)


def _keys(source: Relation, names: Sequence[str], label: str) -> list[Key]:
    return bind_keys(source.stream.schema, [expression(reference(name)) for name in names], label)


def _by_window(source: Relation, shared: list[Tree], calls: list[Tree], keep: set[str]) -> tuple[Relation, list[Tree]]:
    window = closing_window(source, shared)
    assert window is not None
    source, _ = source.storing([], keep)
    plain = {name for key in shared if (name := column_of(key)) and not source.timing(key)}
    keys = sorted(name for name in plain if hashable(source.rows.schema.field(name).type))
    taken = list(source.names)
    for call in calls:
        taken.append(fresh(name_for(call), taken))
    kinds = dict(zip(taken[len(source.names) :], source.kinds(*calls), strict=True))
    listed = [source.item(call, name) for call, name in zip(calls, kinds, strict=True)]
    label = f"over({', '.join([*keys, window.text])}: {', '.join(item.text for item in listed)})"
    result = source.then(nodes.Over(source.stream, window, _keys(source, keys, label), listed, label))
    return result.but(casts={**source.casts, **casts_for(result.rows.schema, kinds)}), [*map(reference, kinds)]
