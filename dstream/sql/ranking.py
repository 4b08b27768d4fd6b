"""`OVER` and `ORDER BY ... LIMIT`. The methods of a stream plan their `OVER` here too.

The calls of one select list append if each is partitioned by a window or is in event-time order. Otherwise a new row
could change the values of earlier ones, so the result updates, and keeps only the leaders if a rank has a limit.
"""

from collections.abc import Mapping, Sequence

from dstream.checkpoint.records import Saved
from dstream.core import codes
from dstream.core.hashing import hashable
from dstream.expr.calls import bare, reference, rewrite
from dstream.expr.syntax import Expression, Tree, parse_one, walk
from dstream.expr.trees import (
    cast,
    column_of,
    columns_in,
    expression,
    filled,
    function_of,
    readings,
    varies,
    whole_number,
)
from dstream.operators.grouping import Key, bind_keys
from dstream.operators.over.calls import RANKS, order_sql
from dstream.planner import nodes
from dstream.planner.frames import reach_of
from dstream.planner.lower import lower
from dstream.planner.over import StreamOver
from dstream.sql.errors import refuse_clock
from dstream.sql.grouping import closing_window
from dstream.sql.options import QueryOptions, current
from dstream.sql.relations import Relation, casts_for, fresh, name_for

_WAYS = {"ORDER_DEFAULT": "ASC", "ASCENDING": "ASC", "DESCENDING": "DESC"}


def with_overs(source: Relation, trees: Sequence[Tree], conditions: Sequence[Tree]) -> tuple[Relation, list[Tree]]:
    """Make a column of each call with `OVER`. Only rows that meet the `conditions` will be used."""
    calls = {bare(node): node for node in walk(list(trees)) if node["class"] == "WINDOW"}
    if not calls:
        return source, list(trees)
    refuse_clock("OVER", list(calls.values()))
    first, *others = calls.values()
    shared = _shared_keys(list(calls.values()))
    n = greatest(first, conditions) if not others and function_of(first)[0] in RANKS else None
    if closing_window(source, shared):
        result, values = _by_window(source.storing([], columns_in(*trees))[0], list(calls.values()))
    elif n is not None and function_of(first)[0] == "row_number":
        orders = [(order["expression"], order) for order in first["arg_orders"] or first["orders"]]
        read = columns_in(
            *(rewrite(tree, lambda node: filled("1") if node["class"] == "WINDOW" else None) for tree in trees)
        )
        result, *values = top(source, n, orders, shared, read)
    else:
        result, values = _across_stream(source, list(calls.values()), columns_in(*trees), n)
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
    result = source.then(node), reference(rank)
    options = current.get(QueryOptions())
    if n == 1 and keys and not node.expires and options.emit != "updates":
        deciding = ", ".join(f"{item.text} {way}" for item, way in order if item.column not in keys)
        call = parse_one(f"row_number() OVER ({deciding and f'ORDER BY {deciding}'})", label, with_over=True)
        first = first_rows(source, keys, call.tree)
        if first and not _is_saved_as_top(node, first[0].rows, options.saved_steps()):
            return first
    return result


def first_rows(source: Relation, keys: Sequence[str], call: Tree) -> tuple[Relation, Tree] | None:
    """The first row of each key, appended, and its place; if `call`, a `row_number()`, is in event-time order."""
    if call["class"] != "WINDOW" or not reach_of(call, source.stream.properties):
        return None
    result, [place] = _step(source, [{**call, "partitions": [*map(reference, sorted(keys))]}], True, 1)
    return result, place


def _is_saved_as_top(top: nodes.TopN, first: nodes.PlanNode, steps: Mapping[str, Saved]) -> bool:
    """Whether the checkpoint has the first rows as a top of one, which its sinks and later steps then depend on."""
    signatures = [step.signature.get("operator") for step in steps.values() if step.role == "state"]
    has_top, has_first = (lower(node).node.signature()["operator"] in signatures for node in (top, first))
    return has_top and not has_first


def _keys(source: Relation, names: Sequence[str], label: str) -> list[Key]:
    return bind_keys(source.stream.schema, [expression(reference(name)) for name in names], label)


def _shared_keys(calls: Sequence[Tree]) -> list[Tree]:
    first, *others = calls
    return [key for key in first["partitions"] if all(bare(key) in map(bare, o["partitions"]) for o in others)]


def _across_stream(
    source: Relation, calls: list[Tree], keep: set[str], limit: int | None
) -> tuple[Relation, list[Tree]]:
    """A step for each partitioning; or, if all of the calls can append, for each partitioning and order."""
    keys = dict(sorted({bare(key): key for call in calls for key in call["partitions"]}.items()))
    source, stored = source.storing(list(keys.values()), keep)
    columns, texts = dict(zip(keys, stored, strict=True)), [*map(bare, calls)]
    own = {
        text: {**call, "partitions": [columns[bare(key)] for key in call["partitions"]]}
        for text, call in sorted(zip(texts, calls, strict=True), key=lambda pair: pair[0])
    }
    reaches = {text: reach_of(call, source.stream.properties) for text, call in own.items()}
    rest = {text: call for text, call in own.items() if not reaches[text]}
    windowed = rest if rest and closing_window(source, _shared_keys([*rest.values()])) else {}
    appends = rest == windowed
    steps: dict[tuple[str, ...], dict[str, Tree]] = {}
    for text, call in own.items():
        if text not in windowed:
            orders = map(order_sql, call["orders"] if appends else ())
            steps.setdefault((*sorted({*map(bare, call["partitions"])}), "", *orders), {})[text] = call
    made: dict[str, Tree] = {}
    holding = {text for text, reach in reaches.items() if appends and reach and reach.next}
    # Rows that wait for successors hold the watermark back, so their steps follow the others.
    for step in sorted(steps.values(), key=lambda step: not holding.isdisjoint(step)):
        source, values = _step(source, [*step.values()], appends, limit)
        made |= zip(step, values, strict=True)
    if windowed:  # They come last, as their rows take the window's event time.
        source, values = _by_window(source, [*windowed.values()])
        made |= zip(windowed, values, strict=True)
    return source, [made[text] for text in texts]


def _step(source: Relation, calls: list[Tree], appends: bool, limit: int | None) -> tuple[Relation, list[Tree]]:
    """Calls that are partitioned by the same columns."""
    keys = sorted({str(column_of(key)) for key in calls[0]["partitions"]})
    listed, kinds = _named(source, calls)
    label = f"over({', '.join(bare(item.tree) for item in listed)})"
    for item in listed:
        if varies(item.tree):
            raise codes.NONDETERMINISTIC_EXPRESSION(
                f"OVER runs {bare(item.tree)} again over saved rows, so its value would change while they do not.",
                "Make its argument a column first, with withColumn() or in a CTE.",
            )
    limit = None if limit is None or source.updates or calls[0]["arg_orders"] else max(limit, 1)
    return _with_results(
        source, StreamOver(source.stream, _keys(source, keys, label), listed, appends, limit, label), kinds
    )


def _by_window(source: Relation, calls: list[Tree]) -> tuple[Relation, list[Tree]]:
    shared = _shared_keys(calls)
    window = closing_window(source, shared)
    assert window is not None
    plain = {name for key in shared if (name := column_of(key)) and not source.timing(key)}
    keys = sorted(name for name in plain if hashable(source.rows.schema.field(name).type))
    listed, kinds = _named(source, calls)
    label = f"over({', '.join([*keys, window.text])}: {', '.join(item.text for item in listed)})"
    return _with_results(source, nodes.Over(source.stream, window, _keys(source, keys, label), listed, label), kinds)


def _named(source: Relation, calls: list[Tree]) -> tuple[list[Expression], dict[str, str]]:
    """The calls as new columns, and the SQL type of each of those."""
    taken = list(source.names)
    for call in calls:
        taken.append(fresh(name_for(call), taken))
    kinds = dict(zip(taken[len(source.names) :], source.kinds(*calls), strict=True))
    return [source.item(call, name) for call, name in zip(calls, kinds, strict=True)], kinds


def _with_results(source: Relation, node: nodes.PlanNode, kinds: Mapping[str, str]) -> tuple[Relation, list[Tree]]:
    result = source.then(node)
    return result.but(casts={**source.casts, **casts_for(result.rows.schema, kinds)}), [*map(reference, kinds)]
