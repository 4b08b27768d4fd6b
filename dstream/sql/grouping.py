"""GROUP BY and DISTINCT. A key that is a bound of a window makes the step append; with none, it updates."""

from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa

from dstream.core.columns import PREFIX
from dstream.core.hashing import hashable
from dstream.expr.calls import bare, reference, rewrite
from dstream.expr.schemas import sql_type
from dstream.expr.syntax import Tree, is_aggregate, walk
from dstream.expr.trees import cast, column_of, columns_in, filled
from dstream.operators.aggregate.plan import Copies
from dstream.operators.aggregate.results import WINDOW_END, WINDOW_START
from dstream.operators.grouping import bind_keys, text_sql
from dstream.operators.projection import bind
from dstream.operators.timing import SAME_WINDOW, extent
from dstream.operators.windows import TumblingWindow, Window
from dstream.planner import nodes
from dstream.planner.validate import checked, minds_arrival
from dstream.sql.errors import refuse_clock, unsupported
from dstream.sql.options import QueryOptions, current
from dstream.sql.relations import UNMADE, Relation, casts_for, fresh, name_for
from dstream.sql.subqueries import Subqueries
from dstream.sql.windows import with_clock


def grouped(
    source: Relation,
    keys: Sequence[Tree],
    trees: Sequence[Tree],
    subqueries: Subqueries,
    *,
    expires: bool = False,
    copies: Copies | None = None,
) -> tuple[Relation, list[Tree]]:
    """A row for each group, and `trees`, which hold the aggregates, as expressions of that row.

    Only a GROUP BY that the user has written `expires` under the query's TTL.
    """
    by_text = {bare(key): key for key in sorted(keys, key=bare)}
    calls = {bare(node): node for node in walk(list(trees)) if is_aggregate(node)} or {"": filled("count(*)")}
    for text, call in calls.items():
        if minds_arrival(call):
            raise unsupported(text, "it depends on the order of the rows", "Give it one, as in list(x ORDER BY t).")
    refuse_clock("an aggregate", list(calls.values()))
    refuse_clock("GROUP BY", [key for key in keys if columns_in(key)])
    source, values = subqueries.attached(source, [*by_text.values(), *calls.values()])
    values, arguments = values[: len(by_text)], values[len(by_text) :]
    if not (source.pending or source.updates or closing_window(source, values)):
        source, values = with_clock(source, values, lambda timing: timing.window is not None)
    window, bounds = _window(source, dict(zip(by_text, values, strict=True)))
    plain = {text: value for text, value in zip(by_text, values, strict=True) if text not in bounds}
    taken = [WINDOW_START, WINDOW_END] if window else []
    made, listed, kinds = {}, [], {}
    aggregates = dict(zip(calls, arguments, strict=True))
    for (text, value), field in zip([*plain.items()], _fields(source, plain.values()), strict=True):
        if not hashable(field.type):  # Its text is the key, and any row of the group has the value.
            plain[f"{text} as text"] = filled(text_sql("x", field.type), x=plain.pop(text))
            aggregates[text] = filled("any_value(x)", x=value)
    items = {**plain, **aggregates}
    types = [*source.kinds(*plain.values()), *source.kinds(*aggregates.values())]
    for (text, value), kind in zip(items.items(), types, strict=True):
        taken.append(name := fresh(name_for(value), taken))
        made[text], kinds[name] = reference(name), kind
        listed.append(source.item(cast(value, kind) if kind == "HUGEINT" and text in calls else value, name))
    by, results = listed[: len(plain)], listed[len(plain) :]
    label = f"groupBy({', '.join([*(key.text for key in by), *([window.text] if window else [])])})"
    bound, label = bind_keys(source.stream.schema, by, label), f"{label}.agg({', '.join(r.text for r in results)})"
    options = current.get(QueryOptions())
    ttl_us = options.ttl_us if expires and bound and not (window or source.updates) else None
    emit = options.emit if window else None
    options.has_used_ttl |= ttl_us is not None
    options.has_window |= window is not None
    options.groups_changing_rows |= source.updates
    rows = checked(nodes.Aggregate(source.stream, bound, window, results, emit, label, ttl_us, copies))
    for text, (value, kind) in bounds.items():
        made[text] = value if kind == sql_type(rows.schema.field(WINDOW_END).type) else cast(value, kind)
    result = Relation(rows, (), casts_for(rows.schema, kinds))
    parts = {**by_text, **calls}
    return result, substituted(trees, list(parts.values()), [made[text] for text in parts], "GROUP BY")


def distinct(source: Relation, trees: Sequence[Tree], subqueries: Subqueries) -> tuple[Relation, list[Tree]]:
    """One of each of the stream's rows, and `trees` as expressions of those."""
    columns = [reference(name) for name in source.names]
    can_group = all(map(hashable, source.rows.schema.types))
    if source.updates or (can_group and closing_window(source, columns)):
        return grouped(source, columns, trees, subqueries)
    return source.then(nodes.Distinct(source.stream, source.names)), list(trees)


def closing_window(source: Relation, keys: Sequence[Tree]) -> TumblingWindow | None:
    """The window that is the first to close, of those that rows with equal keys must share."""
    windows = {timing.closing for key in keys if (timing := source.timing(key)) and timing.closing}
    return min(windows, key=lambda window: (window == SAME_WINDOW, extent(window), window.text), default=None)


def substituted(trees: Sequence[Tree], parts: Sequence[Tree], results: Sequence[Tree], clause: str) -> list[Tree]:
    """The expressions, with one of the `results` for each of these `parts`. They must read nothing else."""
    made = dict(zip(map(bare, parts), results, strict=True))
    likely = {(part["type"], part.get("function_name")) for part in parts if part["class"] != "CONSTANT"}

    def replace(node: Tree) -> Tree | None:
        if (node["type"], node.get("function_name")) in likely and (found := made.get(bare(node))):
            return found
        if (name := column_of(node)) and (name in UNMADE or not name.startswith(PREFIX)):
            raise unsupported(clause, f"{UNMADE.get(name, name)} is used after it, and is not a part of it", "Add it.")
        return None

    return [rewrite(tree, replace) for tree in trees]


def _fields(source: Relation, keys: Collection[Tree]) -> pa.Schema:
    return bind(source.rows.schema, [*map(source.item, keys)], "GROUP BY") if keys else pa.schema([])


def _window(source: Relation, keys: Mapping[str, Tree]) -> tuple[Window | None, dict[str, tuple[Tree, str]]]:
    """The window to group by, and for each key that it stands for, a value over its bounds and the key's type."""
    if pending := source.pending:
        names = {text: UNMADE[name] for text, key in keys.items() if (name := column_of(key) or "") in UNMADE}
        if not names:
            raise pending.misuse("its rows are not grouped by window_start or window_end")
        others = {bare(key) for text, key in keys.items() if text not in names}
        if pending.keys is not None and others != {bare(key) for key in pending.keys if columns_in(key)}:
            raise unsupported(
                "GROUP BY",
                "beside the bounds, it must have exactly the keys that session() has",
                "Write FROM session(clicks, t, '30 minutes', (site, person)) GROUP BY site, person, window_start.",
            )
        return pending.window, {text: (reference(name), pending.kind) for text, name in names.items()}
    window, bounds = closing_window(source, list(keys.values())), {}
    for text, key in keys.items():
        if window and (timing := source.timing(key)):
            if window == timing.window:
                bounds[text] = reference(timing.bound), source.kinds(key)[0]
            elif window == timing.closing:
                shifted = filled(f"x + to_microseconds({timing.low - 1})", x=reference(WINDOW_END))
                bounds[text] = reference(WINDOW_END) if timing.low == 1 else shifted, source.kinds(key)[0]
    return window, bounds
