"""Steps that work on each row alone, with the generators and window functions that a select list may hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from dstream.core import codes
from dstream.expr.database import literal
from dstream.planner import nodes, structured
from dstream.spark.errors import AnalysisException, analysis
from dstream.spark.expressions import tree
from dstream.spark.expressions.resolver import expand, resolve, resolve_condition
from dstream.spark.expressions.values import Attribute, Value, let, value_of
from dstream.spark.relations.relation import Query, Relation, attribute_for, delay_of, item, stored, stored_apart
from dstream.spark.relations.sources import PLACEHOLDER
from dstream.spark.sql import types as T

R = TypeVar("R")


@dataclass(frozen=True)
class Columns(tree.Node):
    """`df["*"]`: the columns of one DataFrame, which a select list takes as so many entries."""

    columns: tuple[tree.Node, ...]


def project(
    relation: Relation, values: Sequence[Value], label: str = "", attributes: Sequence[Attribute] | None = None
) -> Relation:
    """A column for each value. `attributes` says which, and may have their stored names."""
    attributes = stored_apart(map(_attribute, values)) if attributes is None else attributes
    label = label or f"select({', '.join(value.text for value in values)})"
    pairs = list(zip([value.sql for value in values], attributes, strict=True)) or [("true", PLACEHOLDER)]
    overs = [over for value in values for over in value.find("over")]

    def plan(query: Query, rows: nodes.PlanNode) -> nodes.PlanNode:
        if not overs:
            return nodes.Project(rows, [item(sql, stored(each)) for sql, each in pairs], label)
        listed = ", ".join(f"{sql} AS {each.sql}" for sql, each in pairs)
        partitions = list(map(_partition, overs))
        shared = [key for key in partitions[0] if all(key in others for others in partitions)]
        return structured.PerBatch([rows], f"SELECT {listed} FROM t0", [shared], label)

    kind = "batch only" if overs else "select"
    step = "a window function" if overs and relation.is_streaming else label
    return relation.then(kind, step, plan, attributes=[each for _, each in pairs], values=values)


def extend(relation: Relation, values: Sequence[Value], label: str) -> tuple[Relation, list[Value]]:
    """Hidden columns for some values, and what reads each. What was resolved against the relation stays valid."""
    old = relation.attributes
    added = stored_apart((replace(_attribute(replace(v, attribute=None)), hidden=True) for v in values), old)
    extended = project(relation, [*map(value_of, old), *values], label, [*old, *added])
    return extended, [replace(value_of(new), text=value.text) for new, value in zip(added, values, strict=True)]


def only_shown(relation: Relation) -> Relation:
    """Without hidden columns, and with each stored under its own name where it can be."""
    shown = relation.shown
    if list(relation.attributes) == stored_apart(shown):
        return relation
    return project(relation, list(map(value_of, shown)), "select(*)")


def keep(relation: Relation, attributes: Sequence[Attribute], label: str) -> Relation:
    """Those of its columns, exactly as an earlier step had them."""
    return project(relation, list(map(value_of, attributes)), label, attributes)


def select(relation: Relation, columns: Sequence[tree.Node], label: str = "") -> Relation:
    """A select list. One with an aggregate is a total."""
    from dstream.spark.relations import aggregation, time_windows

    columns = [each for node in columns for each in expand(node, relation.scope)]
    if any(map(aggregation.has_aggregate, columns)):
        return aggregation.aggregate(relation, [], columns)
    relation, columns = time_windows.with_windows(relation, columns)
    values, scope = [], relation.scope
    for node in columns:
        value = resolve(node, scope)
        relation, made = _generate(relation, value) if value.kind == "generator" else (relation, [value])
        values += made
    for value in values:
        refuse_within(value, "an expression", "generator")
    return project(relation, values, label)


def with_columns(relation: Relation, columns: Mapping[str, tree.Node]) -> Relation:
    """Add columns, or replace those of the same names."""
    named = {name.lower(): tree.Alias(node, (name,)) for name, node in columns.items()}
    if len(named) < len(columns):
        raise analysis(codes.DUPLICATE_COLUMN, f"Two of the new columns have one name: {', '.join(columns)}.")
    old = {each.name.lower() for each in relation.shown}
    listed = [named.get(each.name.lower()) or value_of(each) for each in relation.shown]
    label = f"withColumn({', '.join(map(tree.describe, named.values()))})"
    return select(relation, [*listed, *(node for name, node in named.items() if name not in old)], label)


def rename(relation: Relation, names: Sequence[str]) -> Relation:
    """Give each column a name."""
    if len(names) != len(shown := relation.shown):
        raise analysis(codes.INVALID_ARGUMENT, f"There are {len(shown)} columns, and {len(names)} names for them.")
    pairs = zip(map(value_of, shown), names, strict=True)
    return select(relation, [v if v.name == name else tree.Alias(v, (name,)) for v, name in pairs], "toDF")


def drop(relation: Relation, columns: Sequence[str | tree.Node]) -> Relation:
    """Without some columns. One that is not there is ignored."""
    gone = set()
    for column in columns:
        if isinstance(column, str):
            gone |= {each.sql for each in relation.shown if each.name.lower() == column.lower()}
        elif (found := unless_missing(resolve, column, relation.scope)) and found.attribute:
            gone.add(found.sql)
    return project(relation, [value_of(each) for each in relation.shown if each.sql not in gone], "drop")


def alias(relation: Relation, name: str) -> Relation:
    """The same columns, which `name.column` finds."""
    relation = only_shown(relation) if any(each.hidden for each in relation.attributes) else relation
    return relation.with_attributes([replace(each, qualifier=name) for each in relation.attributes])


def where(relation: Relation, condition: tree.Node) -> Relation:
    """The rows that meet a condition."""

    def filtered(given: Relation) -> Relation:
        value = resolve_condition(condition, given.scope)
        refuse_within(value, "a filter", "aggregate", "over", "generator", "time_window")
        label = f"filter({value.text})"
        return given.then(
            "filter", label, lambda query, rows: nodes.Filter(rows, item(value.sql), label), values=[value]
        )

    return with_dropped_columns(relation, filtered)


def with_dropped_columns(relation: Relation, step: Callable[[Relation], Relation]) -> Relation:
    """A filter or a sort, which may read columns that the selects before it have dropped."""
    try:
        return step(relation)
    except AnalysisException as error:
        if error.code != codes.COLUMN_NOT_FOUND.name or not (result := unless_missing(step, _widened(relation))):
            raise
    return keep(result, relation.attributes, "select(*)")


def unless_missing(fn: Callable[..., R], *arguments: Any) -> R | None:
    """What `fn` gives, or None if it finds no column."""
    try:
        return fn(*arguments)
    except AnalysisException as error:
        if error.code != codes.COLUMN_NOT_FOUND.name:
            raise
        return None


def refuse_within(value: Value, place: str, *kinds: Any) -> None:
    """Refuse parts of these kinds."""
    for found in value.find(*kinds):
        raise analysis(codes.INVALID_EXPRESSION, f"{found.text} cannot be in {place}.", "Make it a column first.")


def _partition(over: Value) -> list[str]:
    end = len(over.children) - len(over.detail.order)
    return [key.sql for key in over.children[end - len(over.detail.partition) : end]]


def _attribute(value: Value) -> Attribute:
    attribute = attribute_for(value)
    if value.function == "window_time" and delay_of(window := value.children[0]) is not None:
        return replace(attribute, metadata=window.metadata)
    return attribute


def _widened(relation: Relation) -> Relation:
    if relation.kind not in ("select", "filter"):
        return relation
    source, own = _widened(relation.inputs[0]), relation.attributes
    if relation.kind == "filter":
        return replace(relation, inputs=(source,), attributes=source.attributes)
    names, ids = {each.name.lower() for each in relation.shown}, {each.id for each in own}
    lost = [each for each in source.attributes if each.id not in ids]
    added = stored_apart((replace(each, hidden=each.hidden or each.name.lower() in names) for each in lost), own)
    values = relation.values or [Value("true", PLACEHOLDER.type)]
    return project(source, [*values, *map(value_of, lost)], relation.label, [*own, *added])


def _generate(relation: Relation, generator: Value) -> tuple[Relation, list[Value]]:
    """A row for each element, and the generator's columns."""
    fields, label = generator.type, generator.text
    assert isinstance(fields, T.StructType)
    names = generator.aliases or fields.names
    if len(names) != len(fields):
        raise analysis(codes.INVALID_EXPRESSION, f"{label} makes {len(fields)} columns, not {len(names)}.")
    for argument in generator.children:
        refuse_within(argument, "a generator", "generator", "over")
    sql = let(generator, lambda each: f"if(len({each}) > 0, {each}, [NULL])") if generator.detail else generator.sql
    kind = fields if len(fields) > 1 else fields[0].dataType
    element = Value(f"unnest({sql})", kind, name="element", text=label, children=generator.children)
    relation, [made] = extend(relation, [element], label)
    parts = [f"struct_extract({made}, {literal(name)})" for name in fields.names] if len(fields) > 1 else [made.sql]
    return relation, [
        Value(part, field.dataType, field.nullable or bool(generator.detail), name, name)
        for part, field, name in zip(parts, fields, names, strict=True)
    ]
