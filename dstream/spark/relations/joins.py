"""Joins. Both sides are first stored under names that differ, so that a condition is SQL over one row of both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from dstream.core.hashing import hashable
from dstream.expr.database import quote
from dstream.graph.global_watermark import TimeColumn
from dstream.operators.grouping import text_sql
from dstream.operators.join.interval import ENDLESS_US
from dstream.operators.join.spec import JoinSpec, KeyPairs
from dstream.planner import nodes, structured
from dstream.planner.validate import checked
from dstream.spark.errors import IllegalArgumentException, unsupported
from dstream.spark.expressions import tree
from dstream.spark.expressions.casts import cast
from dstream.spark.expressions.coercion import common_type
from dstream.spark.expressions.evaluation import evaluate
from dstream.spark.expressions.resolver import resolve, resolve_condition
from dstream.spark.expressions.storage import arrow_type
from dstream.spark.expressions.values import BOOLEAN, STRING, TIMESTAMP, Attribute, Scope, Value, value_of
from dstream.spark.relations.relation import Query, Relation, delay_of, item, stored, stored_apart
from dstream.spark.relations.selection import extend, project, refuse_within
from dstream.spark.relations.time_windows import time_path, under_one_watermark
from dstream.spark.sql import types as T

_KINDS = {kind: kind for kind in ("inner", "left", "right", "full", "semi", "anti")}
_KINDS |= {"cross": "inner", "outer": "full", "leftsemi": "semi", "leftanti": "anti"}
_KINDS |= {f"{kind}outer": kind for kind in ("left", "right", "full")}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "=": "=", "<=>": "<=>"}
_TRUE = Value("true", BOOLEAN, False, "true", "true")

Comparison = tuple[Value, str, Value]
"""A value of the left side, a sign, and a value of the right side."""


@dataclass(frozen=True)
class JoinKind:
    """Between streams, `bounds` are those of the right event time minus the left, which are in the columns `times`."""

    how: str
    bounds: tuple[int, int] | None = None
    times: tuple[Attribute, ...] = ()

    @property
    def expires(self) -> bool:
        """Whether the watermark ends the wait of each row that is emitted by itself."""
        low, high = self.bounds or (-ENDLESS_US, ENDLESS_US)
        return (self.how == "right" or high < ENDLESS_US) and (self.how not in ("right", "full") or low > -ENDLESS_US)


def join(left: Relation, right: Relation, on: Sequence[str] | tree.Node | None, how: str) -> Relation:
    """A join on the columns of some names, which then show once, or on a condition."""
    if (kind := _KINDS.get(how.lower().replace("_", ""))) is None:
        raise IllegalArgumentException(f"{how!r} is not a kind of join.", f"The kinds are: {', '.join(_KINDS)}.")
    left, right = under_one_watermark(*_apart(left, right))
    if on is None or isinstance(on, tree.Node):
        return _joined(left, right, [] if on is None else [_across_self(on, left, right)], kind)
    pairs = [[resolve(tree.Name((name,)), side.scope) for side in (left, right)] for name in on]
    joined = _joined(left, right, [tree.Call("=", tuple(pair)) for pair in pairs], kind)
    by_sql, keys = {each.sql: each for each in joined.attributes}, {key.sql for pair in pairs for key in pair}
    first = []
    for pair in pairs:
        both = tuple(value_of(by_sql[key.sql]) for key in pair if key.sql in by_sql)
        merged = tree.Alias(tree.Call("coalesce", both), (both[0].name,))
        first.append(resolve(merged, joined.scope) if kind == "full" else both[kind == "right"])
    rest = [each for each in joined.attributes if each.sql not in {value.sql for value in first}]
    shown = [value.attribute or Attribute(value.name, value.type, "", value.nullable) for value in first]
    attributes = [*shown, *(replace(each, hidden=each.hidden or each.sql in keys) for each in rest)]
    return project(joined, [*first, *map(value_of, rest)], f"keys of {joined.label}", stored_apart(attributes))


def _apart(left: Relation, right: Relation) -> tuple[Relation, Relation]:
    """A DataFrame that both sides come from stands for the left one, unless it is the right one itself."""
    shared = frozenset.intersection(
        *(frozenset().union(*(a.frames for a in side.attributes)) for side in (left, right))
    )
    theirs = shared & {right.id} - {left.id}
    attributes = stored_apart(
        (replace(a, frames=a.frames - (shared - theirs)) for a in right.attributes), left.attributes
    )
    right = project(right, list(map(value_of, right.attributes)), "right side", attributes)
    return left.with_attributes([replace(a, frames=a.frames - theirs) for a in left.attributes]), right


def _across_self(condition: tree.Node, left: Relation, right: Relation) -> tree.Node:
    """In a self-join, an equality of a column with itself means that of its two sides."""

    def across(node: tree.Node) -> tree.Node | None:
        match node:
            case tree.Call("=" | "<=>", (tree.Bound(ours), tree.Bound(theirs))) if ours == theirs:
                both = [value_of(a) for side in (left, right) for a in side.attributes if a.id == ours]
                return replace(node, args=tuple(both)) if len(both) == 2 else None
        return node if isinstance(node, Value) else None

    return tree.rewrite(condition, across)


def _joined(left: Relation, right: Relation, conditions: Sequence[tree.Node], how: str) -> Relation:
    scope = left.session._scope([*left.attributes, *right.attributes])
    tests = [part for condition in conditions for part in _conjuncts(resolve_condition(condition, scope), scope)]
    for test in tests:
        refuse_within(test, "a join's condition", "aggregate", "over", "generator")
    label = f"join({', '.join([*(test.text for test in tests), how])})"
    ours = [replace(each, nullable=each.nullable or how in ("right", "full")) for each in left.attributes]
    theirs = [replace(each, nullable=each.nullable or how in ("left", "full")) for each in right.attributes]
    attributes = ours if how in ("semi", "anti") else [*ours, *theirs]
    found = {test.sql: comparison for test in tests if (comparison := _comparison(test, left, right))}
    keys = {sql: key for sql, comparison in found.items() if (key := _key(comparison, scope))}
    kind = _with_bounds(how, list(found.values())) if left.is_streaming and right.is_streaming else JoinKind(how)
    if not (left.is_streaming or right.is_streaming):
        sql = f"SELECT * FROM t0 {how} JOIN t1 ON {' AND '.join(map(str, tests or [_TRUE]))}"
        by = [[key[side].sql for key in keys.values()] for side in (0, 1)]

        def bounded(query: Query, *sides: nodes.PlanNode) -> nodes.PlanNode:
            return structured.PerBatch(sides, sql, by, label)

        return Relation(left.session, "join", label, attributes, bounded, (left, right), tests, kind)
    equalities = {sql: key for sql, key in keys.items() if found[sql][1] == "="}
    others = [test for test in tests if test.sql not in equalities]
    (left, lefts), (right, rights) = (
        _with_keys(side, [key[at] for key in equalities.values()] or [_TRUE], other, label)
        for side, at, other in ((left, 0, right), (right, 1, left))
    )
    step = _Step((left, right), list(zip(lefts, rights, strict=True)), others, kind, attributes)
    return Relation(left.session, "join", label, attributes, step.plan, (left, right), others, kind)


def _conjuncts(condition: Value, scope: Scope) -> Iterator[Value]:
    if condition.function == "and":
        for part in condition.children[:2]:
            yield from _conjuncts(part, scope)
    elif condition.function == "between":
        value, low, high = condition.children[:3]
        yield from (resolve(tree.Call(sign, (value, bound)), scope) for sign, bound in ((">=", low), ("<=", high)))
    else:
        yield condition


def _reads(value: Value, side: Relation) -> bool:
    return bool(item(value.sql).mentions(list(map(stored, side.attributes))))


def _comparison(test: Value, left: Relation, right: Relation) -> Comparison | None:
    if (sign := "=" if test.function == "==" else test.function) not in _MIRRORED:
        return None
    a, b = test.children[:2]
    sides = [(_reads(value, left), _reads(value, right)) for value in (a, b)]
    if sides == [(False, True), (True, False)]:
        return b, _MIRRORED[sign], a
    return (a, sign, b) if sides == [(True, False), (False, True)] else None


def _key(comparison: Comparison, scope: Scope) -> tuple[Value, Value] | None:
    ours, sign, theirs = comparison
    if sign not in ("=", "<=>") or (kind := common_type([ours.type, theirs.type], scope.ansi)) is None:
        return None
    if not scope.ansi and ours.type != theirs.type and STRING in (ours.type, theirs.type):
        return None  # Such a comparison is not made in the common type.
    return cast(ours, kind, scope), cast(theirs, kind, scope)


def _with_keys(side: Relation, keys: Sequence[Value], other: Relation, label: str) -> tuple[Relation, list[str]]:
    """The side with a column for each key, in a type that can be hashed."""
    names = []
    for key in keys:
        if not hashable(kind := arrow_type(key.type)):
            key = Value(text_sql(key.sql, kind), STRING, children=(key,))
        if key.sql not in {each.sql for each in side.attributes}:
            [unique] = stored_apart([Attribute(f"key {stored(side.attributes[0])}", key.type, "")], other.attributes)
            side, [key] = extend(side, [replace(key, name=stored(unique), aliases=())], f"keys of {label}")
        names.append(next(stored(each) for each in side.attributes if each.sql == key.sql))
    return side, names


def _with_bounds(how: str, comparisons: Sequence[Comparison]) -> JoinKind:
    lows, highs, times = [-ENDLESS_US], [ENDLESS_US], tuple[Attribute, ...]()
    for ours, sign, theirs in comparisons:
        a, b = _shifted_time(ours), _shifted_time(theirs)
        if not (a and b) or times not in ((), (a[0], b[0])):
            continue
        times, apart = (a[0], b[0]), a[1] - b[1]
        if isinstance(a[0].type, T.StructType) or (sign == "=" and ours.attribute and theirs.attribute):
            # Equal times are a key, which expires as soon as the watermark reaches it.
            return JoinKind(how, (0, 0), times) if sign == "=" else JoinKind(how)
        if sign in ("<", "<=", "="):
            lows.append(apart + (sign == "<"))
        if sign in (">", ">=", "="):
            highs.append(apart - (sign == ">"))
    return JoinKind(how, (max(lows), max(min(highs), *lows)), times) if lows[1:] or highs[1:] else JoinKind(how)


def _shifted_time(value: Value) -> tuple[Attribute, int] | None:
    """The event-time column that a value is a fixed number of microseconds after, and that number."""
    if value.attribute:
        return (value.attribute, 0) if delay_of(value) is not None else None
    varying = [part for part in value.children if not part.is_constant]
    if value.function not in ("+", "-") or value.type != TIMESTAMP or len(varying) != 1:
        return None
    if (inner := _shifted_time(varying[0])) is None:
        return None
    column, samples = inner[0], [0, 45 * 86_400_000_000]
    times = pa.table({stored(column): pa.array(samples, arrow_type(TIMESTAMP))})
    first, second = (
        b - a for a, b in zip(samples, evaluate([value], times)[0].cast(pa.int64()).to_pylist(), strict=True)
    )
    return (column, first) if first == second else None


@dataclass(frozen=True)
class _Step:
    """A join with at least one stream."""

    sides: tuple[Relation, Relation]
    keys: Sequence[tuple[str, str]]
    tests: Sequence[Value]
    kind: JoinKind
    attributes: Sequence[Attribute]

    def plan(self, query: Query, left: nodes.PlanNode, right: nodes.PlanNode) -> nodes.PlanNode:
        how, keys, bounds = self.kind.how, self.keys, self.kind.bounds
        if isinstance(left, nodes.Values):
            left, right, keys, how = right, left, [(b, a) for a, b in keys], "left" if how == "right" else how
        elif not isinstance(right, nodes.Values):
            left, right = self._timed(0, left), self._timed(1, right)
        wanted = {stored(each) for side in self.sides for each in side.attributes} - set(left.schema.names)
        names = {name: name for name in right.schema.names if name in wanted}
        condition = item(" AND ".join(map(str, self.tests))) if self.tests else None
        spec = JoinSpec("join", left.schema, right.schema, KeyPairs(keys), how, names, condition)
        rows = checked(nodes.Join(left, right, spec, bounds, has_grace=False))
        if rows.properties.updates:
            raise unsupported(f"a {how} join of these two streams", "Give both a watermark, and bound their times.")
        names_shown = list(map(stored, self.attributes))
        if rows.schema.names == names_shown:
            return rows
        return nodes.Project(rows, [item(quote(name), name) for name in names_shown], "columns of the join")

    def _timed(self, side: int, rows: nodes.PlanNode) -> nodes.PlanNode:
        """A side without its late rows."""
        bounds, own = self.kind.bounds, (each for each in self.sides[side].attributes if delay_of(each) is not None)
        if (time := self.kind.times[side] if bounds else next(own, None)) is None:
            return rows
        column = TimeColumn(time_path(time), -(bounds == (0, 0)), 0, keeps_nulls=bounds is None)
        return structured.AssignTime(rows, column, f"{('left', 'right')[side]} side of the join")
