"""Joins. Each condition becomes a filter of one side, a key, a bound in time, or a test of the pairs that are left.

Conditions come bound, with the right side's columns tagged. A bound is dropped from the tests only if it says exactly
what its condition does.
"""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dstream.core.columns import PREFIX
from dstream.expr.calls import bare
from dstream.expr.database import SqlError, quote
from dstream.expr.queries import column_types
from dstream.expr.syntax import Tree
from dstream.expr.trees import cast, column_of, columns_in, conjunction, filled, readings, renamed, varies
from dstream.operators.join.spec import JoinSpec, KeyPairs
from dstream.planner import nodes
from dstream.planner.nodes import Lookup, Values
from dstream.planner.validate import checked
from dstream.planner.versioned import asof_join, versions
from dstream.sql.distances import bounds_in
from dstream.sql.errors import unsupported
from dstream.sql.relations import UNMADE, Column, Relation, fresh
from dstream.sql.tables import run

_RIGHT = f"{PREFIX}right "
_SIGNED = frozenset(["TINYINT", "SMALLINT", "INTEGER", "BIGINT"])
_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(\d+,\d+\)")
_MOMENT = re.compile(r"DATE|TIMESTAMP( WITH TIME ZONE)?")
_NO_KEY = re.compile(r'.*\]|(STRUCT|MAP|UNION|TUPLE|ENUM)\(.*|INTERVAL|"NULL"', re.DOTALL)


def tagged(right: Relation) -> list[Column]:
    """The right side's columns, as a join's conditions must read them."""
    tags = {name: _RIGHT + name for name in right.names}
    return [dataclasses.replace(column, value=renamed(column.value, tags)) for column in right.columns]


def key_type(ours: str, theirs: str) -> str | None:
    """The type in which SQL compares values of two types, if it can be a key and every value converts to it."""
    if ours == theirs:
        return None if _NO_KEY.fullmatch(ours) else ours
    if not any(family.fullmatch(ours) and family.fullmatch(theirs) for family in (_NUMBER, _MOMENT)):
        return None
    try:
        return column_types(f"SELECT coalesce(NULL::{ours}, NULL::{theirs})")[0][1]
    except SqlError:
        return None


def has_equality(on: Sequence[Tree]) -> bool:
    """Whether the conditions of a join equate a value of one side with a value of the other."""
    return any(sign == "=" for _, sign, _ in _across(on))


def joined(
    left: Relation,
    right: Relation,
    how: str,
    conditions: Sequence[Tree],
    columns: Sequence[Column],
    *,
    as_of: bool = False,
) -> Relation:
    """The join, which shows `columns`, tagged as the conditions are. With a table, the stream's columns all stay."""
    for condition in filter(varies, conditions):
        raise unsupported(f"ON {_shown(condition)}", "its value would depend on the batch", "Compare columns instead.")
    if isinstance(left.rows, Values) and isinstance(right.rows, Values):
        return _of_tables(left, right, how, conditions, columns, as_of)
    if right.is_stream and not left.is_stream and how in ("inner", "right") and not as_of:
        swap = {_RIGHT + name: name for name in right.names} | {name: _RIGHT + name for name in left.names}
        columns = [dataclasses.replace(column, value=renamed(column.value, swap)) for column in columns]
        how, conditions = "left" if how == "right" else how, [renamed(part, swap) for part in conditions]
        left, right = right, left
    if not as_of:  # Rows of a table that are kept or dropped by what a stream brings must be retracted.
        left = left.but(rows=nodes.as_stream(left.rows))
        right = right.but(rows=nodes.as_stream(right.rows)) if how in ("right", "full") else right
    _check_sides(left, right, how, as_of)
    plan = _Plan(left, right, how)
    for condition in conditions:
        plan.add(condition, as_of)
    return plan.build(columns, as_of)


def temporal_join(
    left: Relation, right: Relation, how: str, conditions: Sequence[Tree], columns: Sequence[Column], at: Tree
) -> Relation:
    """The join with the right side `FOR SYSTEM_TIME AS OF` a time, which is processing time if it is a constant."""
    as_of = bool(columns_in(at))
    if not (as_of or right.is_stream) or any(map(varies, conditions)):
        return joined(left, right, how, conditions, columns)
    timing = left.timing(at)
    if not left.is_stream or (as_of and not (timing and timing.is_exact and timing.high <= 0)):
        raise unsupported(
            "FOR SYSTEM_TIME AS OF",
            "it takes PROCTIME(), or the event time of a stream on its left",
            "Give that stream withWatermark() on the column, or write PROCTIME() for the rows as they stand.",
        )
    _check_sides(left, right, how, as_of)
    plan = _Plan(left, right, how, looks_up=not as_of, highs=[timing.high] if timing else [])
    for condition in conditions:
        plan.add(condition, as_of)
    return plan.build(columns, as_of)


@dataclass
class _Plan:
    """`lows` and `highs` bound the right event time minus the left. `implied` are the tests that they make needless.

    If it `looks_up`, it is a processing-time temporal join.
    """

    left: Relation
    right: Relation
    how: str
    looks_up: bool = False
    filters: tuple[list[Tree], list[Tree]] = field(default_factory=lambda: ([], []))
    keys: dict[str, tuple[Tree, Tree]] = field(default_factory=dict)
    tests: list[Tree] = field(default_factory=list)
    implied: list[Tree] = field(default_factory=list)
    lows: list[int] = field(default_factory=list)
    highs: list[int] = field(default_factory=list)

    def add(self, condition: Tree, as_of: bool) -> None:
        sides, is_lookup = _sides(condition), isinstance(self.right.rows, Lookup)
        if sides == {False} and self.how in ("inner", "semi", "right") and not as_of:
            return self.filters[0].append(condition)
        if sides == {True} and self.how not in ("right", "full") and not (is_lookup or as_of):
            return self.filters[1].append(_untagged(condition))
        for ours, sign, theirs in _across([condition]):
            is_exact = not (as_of and sign == "=") and self._bound(ours, sign, theirs, as_of)
            if sign == "=" and self._key(ours, theirs):
                return None
            return (self.implied if is_exact else self.tests).append(condition)
        for bound in _across(bounds_in(condition)):
            self._bound(*bound, as_of)
        return self.tests.append(condition)

    def build(self, columns: Sequence[Column], as_of: bool) -> Relation:
        left, right, how = self.left.where(self.filters[0]), self.right.where(self.filters[1]), self.how
        updates = left.updates or (right.is_stream and right.updates)
        bounds = (max(self.lows), min(self.highs)) if self.lows and self.highs and not (as_of or updates) else None
        lag_us = self._lag() if as_of else None
        is_regular = right.is_stream and not (bounds or as_of) and (updates or how not in ("inner", "semi"))
        needs_key = is_regular or (right.is_stream and not (self.keys or bounds or as_of))
        null_safe = self._null_safe() if needs_key and not self.looks_up else []
        tests = self.tests if as_of or (bounds and bounds[0] <= bounds[1]) else [*self.tests, *self.implied]
        bounds = bounds and (bounds[0], max(bounds))
        pairs = [*null_safe, *(self.keys[text] for text in sorted(self.keys))] or [self._constant_key()]
        read = columns_in(*(column.value for column in columns), *tests)
        wanted = {name.removeprefix(_RIGHT) for name in read if name.startswith(_RIGHT)}
        is_inner_as_of = as_of and how == "inner"
        left, ours = left.storing([key for key, _ in pairs], read if right.is_stream else None)
        right, theirs = _stored(right, [*(key for _, key in pairs), *[filled("true")] * is_inner_as_of], wanted)
        if how == "semi" and right.is_stream and not (bounds or is_regular or self.looks_up):
            # A left row would read every repeat.
            right = right.then(nodes.Distinct(right.stream, right.names))
        wanted |= columns_in(*theirs[len(pairs) :])
        names = _right_names([*self.left.names, *left.names], sorted(wanted))
        tags = {_RIGHT + old: new for old, new in names.items()}
        casts = {**left.casts, **{names[old]: kind for old, kind in right.casts.items() if old in names}}
        test = left.but(casts=casts).item(renamed(conjunction(tests), tags)) if tests else None
        on = [(str(column_of(our)), str(column_of(their))) for our, their in zip(ours, theirs, strict=False)]
        ours_rows, step = left.stream, "asofJoin" if as_of else "lookupJoin" if self.looks_up else "join"
        keys = KeyPairs(on, frozenset(range(len(null_safe))))
        spec = JoinSpec(step, ours_rows.schema, right.rows.schema, keys, "left" if as_of else how, names, test)
        if lag_us is not None:
            rows = asof_join(ours_rows, right.rows, spec, None, lag_us)
        elif self.looks_up:
            rows = checked(nodes.ProcessingTimeJoin(ours_rows, right.rows, spec))
        else:
            rows = checked(nodes.Join(ours_rows, right.rows, spec, bounds, not (self.keys or null_safe)))
        shown = [dataclasses.replace(column, value=renamed(column.value, tags)) for column in columns]
        casts = {name: kind for name, kind in casts.items() if name in rows.schema.names}
        result = Relation(rows, shown, casts, left.pending)
        return result.where([renamed(theirs[-1], names)]) if is_inner_as_of else result

    def _key(self, ours: Tree, theirs: Tree) -> bool:
        [our_kind], [their_kind] = self.left.kinds(ours), self.right.kinds(theirs)
        if not {our_kind, their_kind} <= _SIGNED:
            if (kind := key_type(our_kind, their_kind)) is None:
                return False
            ours, theirs = _as(ours, our_kind, kind), _as(theirs, their_kind, kind)
        if isinstance(self.right.rows, Lookup) and not column_of(theirs):
            return False
        self.keys[f"{bare(ours)} = {bare(theirs)}"] = ours, theirs
        return True

    def _null_safe(self) -> list[tuple[Tree, Tree]]:
        """Take the tests that are `IS NOT DISTINCT FROM` as keys."""
        keys = {}
        for test in [test for test in self.tests if test["type"] == "COMPARE_NOT_DISTINCT_FROM"]:
            for ours, _, theirs in _across([{**test, "type": "COMPARE_EQUAL"}]):
                kinds = [*self.left.kinds(ours), *self.right.kinds(theirs)]
                if kind := key_type(*kinds):
                    keys[bare(ours), bare(theirs)] = _as(ours, kinds[0], kind), _as(theirs, kinds[1], kind)
                    self.tests.remove(test)
        return [keys[texts] for texts in sorted(keys)]

    def _constant_key(self) -> tuple[Tree, Tree]:
        if isinstance(self.right.rows, Lookup):
            raise unsupported(
                "JOIN",
                "an ssc.table() needs an equality between one of its columns and a value of that type",
                "Add one, and cast the stream's side of it if the types differ.",
            )
        return filled("true"), filled("true")

    def _bound(self, ours: Tree, sign: str, theirs: Tree, as_of: bool) -> bool:
        """Note what `ours sign theirs` says of the event times, and return whether that is all that it says."""
        right = self.right.but(rows=versions(self.right.rows)) if as_of and self.right.updates else self.right
        our, their = self.left.timing(ours), right.timing(theirs)
        if self.looks_up or not (our and their):
            return False
        if sign in ("<", "<=", "="):
            self.lows.append(our.low - their.high + (sign == "<"))
        if sign in (">", ">=", "="):
            self.highs.append(our.high - their.low - (sign == ">"))
        return our.is_exact and their.is_exact

    def _lag(self) -> int:
        if self.tests or self.lows or len(self.highs) != 1 or self.highs[0] > 0:
            raise unsupported(
                "ASOF JOIN",
                "it takes equalities of plain values, and the left event time >= or > the right one",
                "Give both streams withWatermark() on those columns. If one is in nanoseconds, cast it before that: "
                'withColumn("t", "t::timestamptz").',
            )
        return -self.highs[0]


def _as(key: Tree, was: str, kind: str) -> Tree:
    return key if was == kind else cast(key, kind)


def _check_sides(left: Relation, right: Relation, how: str, as_of: bool) -> None:
    if as_of and not (left.is_stream and right.is_stream and how in ("inner", "left")):
        raise unsupported(
            "ASOF JOIN",
            "it must be an inner or a left join of two streams",
            "Give a table's rows a start and an end with lead(), and join ON the time between them.",
        )
    if as_of and left.updates:
        raise unsupported(
            "ASOF JOIN",
            "its left side updates, so it has no event time",
            "Give the right rows a start and an end with lead(), and join ON the time between them. "
            "Or use LEFT JOIN LATERAL (SELECT ... ORDER BY t DESC LIMIT 1) ON true.",
        )
    if not left.is_stream:
        raise unsupported(
            f"{how.upper()} JOIN",
            "it would keep or drop the rows of an ssc.table() by what the stream may yet bring",
            "Put the stream on the left of an inner, left, semi or anti join.",
        )
    for pending in filter(None, (left.pending, right.pending)):
        if right.is_stream or pending.keys is not None:
            raise pending.misuse("its rows are joined before they are grouped")


def _of_tables(
    left: Relation, right: Relation, how: str, conditions: Sequence[Tree], columns: Sequence[Column], as_of: bool
) -> Relation:
    assert isinstance(left.rows, Values) and isinstance(right.rows, Values)
    names = _right_names(left.names, right.names)
    tags = {_RIGHT + old: new for old, new in names.items()}
    both = left.but(casts={**left.casts, **{names[old]: kind for old, kind in right.casts.items()}})
    on = both.item(renamed(conjunction([*conditions] or [filled("true")]), tags)).text
    sql = f"FROM l {'ASOF ' * as_of}{how} JOIN r AS r({', '.join(map(quote, names.values()))}) ON {on}"
    rows = Values(run(sql, {"l": left.rows.rows, "r": right.rows.rows}))
    return both.but(rows=rows, columns=[dataclasses.replace(c, value=renamed(c.value, tags)) for c in columns])


def _stored(side: Relation, keys: list[Tree], wanted: set[str]) -> tuple[Relation, list[Tree]]:
    is_ready = isinstance(side.rows, Lookup) or (not side.is_stream and all(map(column_of, keys)))
    return (side, keys) if is_ready else side.storing(keys, wanted)


def _right_names(left: Sequence[str], right: Sequence[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    taken = set(map(str.lower, left))
    for name in right:
        names[name] = fresh(f"{name}_right" if name.lower() in taken else name, [*left, *names.values()])
    return names


def _sides(tree: Tree) -> set[bool]:
    """For each column that an expression reads, whether it is the right side's."""
    names = columns_in(tree)
    return {
        name.startswith(_RIGHT) for name in names if name.startswith((_RIGHT, *UNMADE)) or not name.startswith(PREFIX)
    }


def _across(conditions: Iterable[Tree]) -> list[tuple[Tree, str, Tree]]:
    """Those that compare a value of the left side with one of the right, read in that order."""
    found = (reading for condition in conditions for reading in readings(condition))
    return [(x, sign, _untagged(y)) for x, sign, y in found if (_sides(x), _sides(y)) == ({False}, {True})]


def _untagged(tree: Tree) -> Tree:
    return renamed(tree, {name: name.removeprefix(_RIGHT) for name in columns_in(tree)})


def _shown(tree: Tree) -> str:
    return bare(_untagged(tree))
