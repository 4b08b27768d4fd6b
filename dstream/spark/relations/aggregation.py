"""`groupBy(keys).agg(...)`: one step that gives keys and aggregate calls, and a select list over those."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dstream.core import codes
from dstream.core.durations import format_us
from dstream.core.hashing import hashable
from dstream.expr.database import quote
from dstream.expr.syntax import walk
from dstream.graph.global_watermark import TimeColumn, WatermarkGroup
from dstream.operators import windows
from dstream.operators.aggregate.grids import EvenGrid
from dstream.operators.aggregate.results import WINDOW_END, WINDOW_START
from dstream.operators.grouping import bind_keys, text_sql
from dstream.operators.timing import SAME_WINDOW
from dstream.planner import nodes, structured
from dstream.planner.validate import checked, minds_arrival
from dstream.spark.errors import analysis, unsupported
from dstream.spark.expressions import tree
from dstream.spark.expressions.coercion import contains
from dstream.spark.expressions.definitions import table
from dstream.spark.expressions.evaluation import constant_value
from dstream.spark.expressions.literals import literal_of
from dstream.spark.expressions.resolver import expand, resolve, resolve_all
from dstream.spark.expressions.storage import arrow_type
from dstream.spark.expressions.values import LONG, STRING, Attribute, Scope, Value, value_of
from dstream.spark.relations import time_windows
from dstream.spark.relations.relation import Query, Relation, attribute_for, delay_of, item, stored, stored_apart
from dstream.spark.relations.selection import keep, refuse_within, select
from dstream.spark.relations.time_windows import TimeWindow
from dstream.spark.sql import types as T

_UNGROUPED = "ungrouped column"
_FOR_EVER_US = 2**60
_COUNT = Value("count(*)", LONG, False, "count(1)", "count(1)")
_BOUNDS = [Attribute(name, LONG, quote(name)) for name in (WINDOW_START, WINDOW_END)]


@dataclass(frozen=True)
class Grouping:
    """What the rules of output modes need to know of an aggregate."""

    keys: Sequence[Value]
    is_session: bool
    has_distinct: bool


def has_aggregate(node: tree.Node) -> bool:
    """Whether an expression aggregates rows. A call with OVER does not."""
    return bool(_aggregate_calls([node]))


def aggregate(relation: Relation, keys: Sequence[tree.Node], columns: Sequence[tree.Node]) -> Relation:
    """A row for each group, with these `columns`, each of which is made of keys and aggregates."""
    return replace(select(*group(relation, keys, columns)), detail=(relation, keys, columns))


def with_aggregates(
    relation: Relation, trees: Sequence[tree.Node], step: Callable[[Relation, Sequence[tree.Node]], Relation]
) -> Relation:
    """A filter or a sort, which straight after an aggregate may call further ones over the same groups."""
    calls = _aggregate_calls(trees)
    if not (calls and relation.kind == "select" and relation.detail):
        return step(relation, trees)
    (source, keys, columns), own = relation.detail, relation.attributes
    wider = aggregate(source, keys, [*columns, *calls])
    added = {id(call): replace(a, hidden=True) for call, a in zip(calls, wider.attributes[len(own) :], strict=True)}

    def column(node: tree.Node) -> tree.Node | None:
        return value_of(added[id(node)]) if id(node) in added else node if isinstance(node, Value) else None

    result = step(wider.with_attributes([*own, *added.values()]), [tree.rewrite(each, column) for each in trees])
    return keep(result, own, "select(*)")


def group(
    relation: Relation, keys: Sequence[tree.Node], columns: Sequence[tree.Node]
) -> tuple[Relation, list[tree.Node]]:
    """The groups, and the expressions as they read from those."""
    keys, columns = ([each for n in listed for each in expand(n, relation.scope)] for listed in (keys, columns))
    relation, listed, window = _with_keys(relation, keys, columns)
    keys, columns, scope = listed[: len(keys)], listed[len(keys) :], relation.scope
    key_values = list({key.sql: key for key in resolve_all(keys, scope)}.values())
    for key in key_values:
        refuse_within(key, "a key", "aggregate", "over")
        if contains(key.type, T.MapType):
            raise unsupported(f"grouping by {key.text}, which holds a map")
    calls = {id(node): resolve(node, scope) for node in _aggregate_calls(columns)}
    results = list({value.sql: value for value in calls.values()}.values()) or [_COUNT]
    for argument in (argument for result in results for argument in result.children):
        refuse_within(argument, "an aggregate", "aggregate", "over", "generator")
    made = _attributes(relation, key_values, results)
    outputs = {value.sql: each for value, each in zip([*key_values, *results], made, strict=True)}
    label = f"groupBy({', '.join(key.text for key in key_values)}).agg({', '.join(r.text for r in results)})"
    step = _Step(list(zip(key_values, made, strict=False)), [(r, outputs[r.sql]) for r in results], window, label)
    has_distinct = any(node.distinct or node.name.endswith("_distinct") for node in _exact(_aggregate_calls(columns)))
    grouping = Grouping(key_values, bool(window and window.is_session), has_distinct)
    plan = step.streaming if relation.is_streaming else step.bounded
    grouped = relation.then("aggregate", label, plan, attributes=made, values=[*key_values, *results], detail=grouping)
    inputs = {each.sql for each in relation.attributes}

    def result(node: tree.Node) -> tree.Node | None:
        if id(node) not in calls:
            return node if isinstance(node, Value) else None
        call = calls[id(node)]
        return replace(value_of(outputs[call.sql]), name=call.name, text=call.text, attribute=None)

    def as_key(value: Value) -> Value:
        if value.sql in outputs:
            own = value_of(outputs[value.sql])
            return own if value.attribute else replace(own, attribute=None)
        return replace(value, function=_UNGROUPED) if value.sql in inputs else value

    values = [resolve(tree.rewrite(column, result), replace(scope, substitute=as_key)) for column in columns]
    for loose in (part for value in values for part in value.walk() if part.function == _UNGROUPED):
        raise analysis(
            codes.INVALID_EXPRESSION,
            f"{loose.text} is neither a key nor inside an aggregate.",
            "Group by it too, or take one of its values with first().",
        )
    return grouped, list(values)


def pivoted(column: tree.Node, values: Sequence[Any], aggregates: Sequence[tree.Node], scope: Scope) -> list[tree.Node]:
    """Each aggregate over the rows that have each value in a column. It is null where there are none."""
    columns: list[tree.Node] = []
    for value, node in itertools.product(values, aggregates):
        chosen = tree.Call("<=>", (column, literal_of(value)))
        has_rows = tree.Call(">", (tree.Call("count", (literal_of(1),), filter=chosen), literal_of(0)))
        name = "null" if value is None else constant_value(resolve(tree.Cast(literal_of(value), STRING), scope))
        name += f"_{resolve(node, scope).name}" if aggregates[1:] else ""
        columns.append(tree.Alias(tree.Call("when", (has_rows, _filtered(node, chosen))), (name,)))
    return columns


def _filtered(node: tree.Node, condition: tree.Node) -> tree.Node:
    calls = {id(call): replace(call, filter=condition) for call in _aggregate_calls([node])}
    return tree.rewrite(node, lambda part: part if isinstance(part, Value) else calls.get(id(part)))


def _exact(calls: Sequence[tree.Call]) -> list[tree.Call]:
    return [call for call in calls if not call.name.startswith("approx")]


def _aggregate_calls(columns: Sequence[tree.Node]) -> list[tree.Call]:
    parts = [node for column in columns for node in tree.walk(column)]
    windowed = {id(node.child) for node in parts if isinstance(node, tree.Over)}
    calls = {id(node): node for node in parts if isinstance(node, tree.Call) and id(node) not in windowed}.values()
    return [call for call in calls if (known := table().get(call.name.lower())) and known.kind == "aggregate"]


def _with_keys(
    relation: Relation, keys: Sequence[tree.Node], columns: Sequence[tree.Node]
) -> tuple[Relation, list[tree.Node], TimeWindow | None]:
    """Make a column for a window or a generator among the keys. A window that the step itself can cut is returned."""
    listed = [*keys, *columns]
    for key in (key for key in keys if kind_of(key) == "generator"):
        raise unsupported(f"the generator {tree.describe(key)} as a key", "Make it a column first, with select.")
    if (call := time_windows.window_call(keys)) is None:
        return relation, listed, None
    time_windows.window_call(listed)
    window = time_windows.resolve_window(call, relation.scope)
    is_whole = all(_unaliased(key) == call for key in keys if time_windows.window_call([key]))
    if window.is_session and not is_whole:
        raise unsupported("a key that is a part of a session_window", "Group by the whole window.")
    if window.is_session and not relation.is_streaming:
        others = [key for key in keys if _unaliased(key) != call]
        relation, value = _bounded_sessions(relation, window, resolve_all(others, relation.scope))
        return relation, time_windows.replace_call(listed, value), None
    is_tumbling = relation.is_streaming and is_whole and window.size_us == window.slide_us
    if not (window.is_session or is_tumbling):
        return *time_windows.with_windows(relation, listed), None
    # Sessions that only touch are merged too, so a row covers one more microsecond.
    timing = {"shift_us": -1} if window.is_session else {}
    relation, time = time_windows.with_time(relation, window, **timing)
    window = replace(window, time=value_of(time))
    micros = f"epoch_us({time.sql})"
    start = f"{micros} - (({micros} - {window.start_us}) % {window.size_us} + {window.size_us}) % {window.size_us}"
    value = replace(window.value(start, f"{start} + {window.size_us}"), detail=window)
    return relation, time_windows.replace_call(listed, value), window


def kind_of(node: tree.Node) -> str:
    """The kind of the function that an expression calls last."""
    node = _unaliased(node)
    return known.kind if isinstance(node, tree.Call) and (known := table().get(node.name.lower())) else "scalar"


def _unaliased(node: tree.Node) -> tree.Node:
    return _unaliased(node.child) if isinstance(node, tree.Alias) else node


def _bounded_sessions(relation: Relation, window: TimeWindow, keys: Sequence[Value]) -> tuple[Relation, Value]:
    relation, time = time_windows.with_time(relation, window)
    micros, by = f"epoch_us({time.sql})", [key.sql for key in keys] or ["true"]
    names = ("begins session", "session", "session start", "session end")
    begins, number, start, end = added = stored_apart(
        (Attribute(name, LONG, "", hidden=True) for name in names), relation.attributes
    )
    over, whole = f"PARTITION BY {', '.join(by)} ORDER BY {micros}", f"PARTITION BY {', '.join([*by, number.sql])}"
    sql = f"SELECT *, ({micros} - lag({micros}) OVER ({over}) > {window.size_us})::BIGINT AS {begins.sql} FROM t0"
    sql = f"SELECT *, sum(coalesce({begins.sql}, 0)) OVER ({over})::BIGINT AS {number.sql} FROM ({sql})"
    sql = (
        f"SELECT *, min({micros}) OVER ({whole}) AS {start.sql}, "
        f"max({micros}) OVER ({whole}) + {window.size_us} AS {end.sql} FROM ({sql})"
    )
    sessions = relation.then(
        "sessions",
        window.function,
        lambda query, rows: structured.PerBatch([rows], sql, [by], window.function),
        attributes=[*relation.attributes, *added],
        values=keys,
    )
    return sessions, window.value(start.sql, end.sql)


def _attributes(relation: Relation, keys: Sequence[Value], results: Sequence[Value]) -> list[Attribute]:
    """A key that is a column keeps its stored name, so that SQL over it reads the same before and after."""
    by_sql = {each.sql: each for each in relation.attributes}
    made = [attribute_for(replace(value, attribute=None)) for value in (*keys, *results)]
    made = stored_apart(made, [*relation.attributes, *_BOUNDS])
    return [by_sql.get(value.sql, each) for value, each in zip([*keys, *results], made, strict=True)]


@dataclass(frozen=True)
class _Step:
    """Each key and each call, with the column that it makes. `window` is a key that the operator can cut by itself."""

    keys: Sequence[tuple[Value, Attribute]]
    calls: Sequence[tuple[Value, Attribute]]
    window: TimeWindow | None
    label: str

    def bounded(self, query: Query, rows: nodes.PlanNode) -> nodes.PlanNode:
        listed = ", ".join(f"{value.sql} AS {each.sql}" for value, each in (*self.keys, *self.calls))
        groups = f" GROUP BY {', '.join(map(str, range(1, len(self.keys) + 1)))}" if self.keys else ""
        keys = [value.sql for value, _ in self.keys]
        return structured.PerBatch([rows], f"SELECT {listed} FROM t0{groups}", [keys], self.label)

    def streaming(self, query: Query, rows: nodes.PlanNode) -> nodes.PlanNode:
        timed = [pair for pair in self.keys if delay_of(pair[0]) is not None and query.mode != "complete"]
        if timed[1:]:
            raise analysis(codes.UNSUPPORTED_QUERY, "An aggregate can have only one key that is event time.")
        window, keys, calls, shown = None, [], [item(value.sql, stored(each)) for value, each in self.calls], {}
        # Under event time the operator would order a group's rows by that, where Spark takes them as they came.
        by_arrival = any(minds_arrival(node) for call in calls for node in walk(call.tree))
        if self.window and (self.window.is_session or (timed and not by_arrival)):
            rows, window = self._cut(query, rows, self.window)
        elif timed:
            rows, window = self._by_time(rows, *timed[0]), SAME_WINDOW
        elif by_arrival and rows.properties.timed:
            rows = structured.Untimed(rows)
        for at, (value, each) in enumerate(self.keys):
            name = stored(each)
            if self.window and value.detail is self.window and window and window != SAME_WINDOW:
                start = f"epoch_us({WINDOW_START})" + " + 1" * self.window.is_session
                shown[name] = self.window.value(start, f"epoch_us({WINDOW_END})").sql
            elif time_windows.is_window(value):
                parts = {bound: f"{name} {bound} {at}" for bound in ("start", "end")}
                keys += [item(f"struct_extract({value}, '{bound}')", part) for bound, part in parts.items()]
                shown[name] = f"struct_pack({', '.join(f'{quote(b)} := {quote(p)}' for b, p in parts.items())})"
            elif hashable(kind := arrow_type(value.type)):
                own = f"{name} {at}" if name.lower() in (WINDOW_START, WINDOW_END) else name
                keys.append(item(value.sql, own))
                shown[name] = quote(own)
            else:
                keys.append(item(text_sql(value.sql, kind), f"{name} text {at}"))
                calls.append(item(f"any_value({value})", f"{name} value {at}"))
                shown[name] = quote(f"{name} value {at}")
        emit = "final" if query.mode == "append" else "updates"
        bound = bind_keys(rows.schema, keys, self.label)
        groups = checked(nodes.Aggregate(rows, bound, window, calls, emit, self.label))
        result = groups if emit == "final" else structured.Emit(groups, query.mode == "complete" or not self.keys)
        columns = [item(shown.get(stored(each), each.sql), stored(each)) for _, each in (*self.keys, *self.calls)]
        return nodes.Project(result, columns, f"results of {self.label}")

    def _cut(self, query: Query, rows: nodes.PlanNode, window: TimeWindow) -> tuple[nodes.PlanNode, windows.Window]:
        size, time = format_us(window.size_us), window.time.attribute
        assert time is not None
        if not window.is_session:
            grid = EvenGrid(window.size_us, window.start_us % window.size_us)
            shift = f" + {format_us(grid.origin_us)}" if grid.origin_us else ""
            return rows, windows.TumblingWindow(f"tumbling({size}{shift})", grid)
        column = TimeColumn((stored(time),), -1, window.size_us)
        if query.mode == "complete":  # A watermark of its own, which never moves, keeps every session open.
            rows = structured.GlobalWatermark(rows, stored(time), _FOR_EVER_US, WatermarkGroup())
            column = replace(column, late_after_us=None)
        sessions = windows.SessionWindow(f"session({size})", window.size_us + 1, reopens=True)
        return structured.AssignTime(rows, column, window.function), sessions

    def _by_time(self, rows: nodes.PlanNode, key: Value, attribute: Attribute) -> nodes.PlanNode:
        """Rows whose event time is just before that of their key, so a group closes as the watermark gets there."""
        if key.sql != attribute.sql:
            items = [item(quote(name), name) for name in rows.schema.names]
            rows = nodes.Project(rows, [*items, item(key.sql, name := f"{stored(attribute)} key")], key.text)
            attribute = replace(attribute, sql=quote(name))
        return structured.AssignTime(rows, TimeColumn(time_windows.time_path(attribute), -1), key.text)
