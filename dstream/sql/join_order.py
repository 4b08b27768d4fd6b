"""The order of a FROM clause's joins, and where each condition is tested. Both follow from the query alone.

Until the joins are built, each column of each table goes by a numbered name that no join changes. A relation here has
its columns under those names, and conditions read them.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dstream.core.columns import PREFIX
from dstream.expr.calls import reference, rewrite
from dstream.expr.syntax import Tree
from dstream.expr.trees import column_of, columns_in, filled, readings, renamed
from dstream.planner import nodes
from dstream.planner.nodes import Lookup
from dstream.sql.conditions import compared_with_constants, factored, implied, never_null
from dstream.sql.joins import has_equality, joined, key_type, tagged
from dstream.sql.relations import Column, Relation

_NUMBERED = f"{PREFIX}column "
_BY_KEPT_SIDES = {(False, False): "inner", (True, False): "left", (False, True): "right", (True, True): "full"}


@dataclass(frozen=True)
class Join:
    """A join as it is written."""

    how: str
    left: "Join | Relation"
    right: "Join | Relation"
    on: list[Tree]


def needs_order(left: Relation, right: Relation, on: Sequence[Tree]) -> bool:
    """Whether it can be told before a join is built that it is not of a kind that runs as written."""
    if left.is_stream and right.is_stream:
        return left.updates or right.updates
    return any(map(_is_lookup, (left, right))) and not ((left.is_stream or right.is_stream) and has_equality(on))


def is_unbounded(result: Relation) -> bool:
    """Whether a join has turned out to be one of streams, with no bound in time."""
    return isinstance(node := result.rows, nodes.Join) and not (node.has_table or node.bounds)


def numbered(table: Relation, numbers: Iterator[int]) -> tuple[Relation, list[Column]]:
    """A table with its columns under numbered names, and its own names for those."""
    own = [Column("", f"{_NUMBERED}{next(numbers):06}", column.value) for column in table.columns]
    pairs = zip(table.columns, own, strict=True)
    return table.but(columns=own), [dataclasses.replace(old, value=reference(new.name)) for old, new in pairs]


def in_order(item: Join | Relation, where: list[Tree], columns: Sequence[Column]) -> Relation:
    """The rows of the joins that meet the conditions, with these columns."""
    rows = _built(item, factored(where), _reads(*(column.value for column in columns)))
    values = _resolved([column.value for column in columns], rows.columns)
    return rows.but(columns=[dataclasses.replace(old, value=new) for old, new in zip(columns, values, strict=True)])


def _built(item: Join | Relation, where: list[Tree], wanted: set[str]) -> Relation:
    if isinstance(item, Relation):
        return item.where(_resolved(where, item.columns))
    if (how := _kind(item, where)) == "inner":
        return _InnerJoins(*_flattened(item, where)).built(wanted)
    # WHERE may thin out a side that is never padded with nulls, and ON a side whose unmatched rows are dropped.
    on, ours, theirs = factored(item.on), list[Tree](), list[Tree]()
    if how in ("left", "semi", "anti"):
        (ours, where), (theirs, on) = _pushed(where, item.left), _pushed(on, item.right)
    elif how == "right":
        (ours, on), (theirs, where) = _pushed(on, item.left), _pushed(where, item.right)
    after = wanted | _reads(*where)
    left, right = _built(item.left, ours, after | _reads(*on)), _built(item.right, theirs, after | _reads(*on))
    return _built(_joined(left, right, how, on, after), where, wanted)


def _kind(join: Join, where: list[Tree]) -> str:
    """An outer join need not keep the unmatched rows that a later condition drops for their nulls."""
    if join.how not in ("left", "right", "full"):
        return join.how
    present = {name for condition in where for name in never_null(condition)}
    keeps_left = join.how != "right" and not present & _names(join.right)
    return _BY_KEPT_SIDES[keeps_left, join.how != "left" and not present & _names(join.left)]


def _flattened(item: Join | Relation, where: list[Tree]) -> tuple[list[Join | Relation], list[Tree]]:
    """The items that inner joins put together, and all of the conditions on them."""
    if isinstance(item, Relation) or _kind(item, where) != "inner":
        return [item], where
    left, where = _flattened(item.left, [*factored(item.on), *where])
    right, where = _flattened(item.right, where)
    return [*left, *right], where


def _pushed(conditions: list[Tree], item: Join | Relation) -> tuple[list[Tree], list[Tree]]:
    """What the conditions say of an item alone, and those of them that remain to be tested."""
    if _is_lookup(item):
        return [], conditions
    names = _names(item)
    own = [part for condition in conditions if (part := implied(condition, lambda tree: _reads(tree) <= names))]
    return own, [condition for condition in conditions if not _reads(condition) <= names]


@dataclass(frozen=True)
class _Group:
    """Items that have been joined. `names` are all of their columns, and `key` is a unique key, if one is known."""

    rows: Relation
    names: set[str]
    key: set[str] | None


class _InnerJoins:
    """Joins the best pair of groups until one is left. Each of `_equal` is a set of columns that must all be equal."""

    def __init__(self, items: list[Join | Relation], conditions: list[Tree]) -> None:
        self._items, self._equal, self._tests = items, list[set[str]](), list[Tree]()
        self._written = [
            (_reads(x), _reads(y)) for condition in conditions for x, sign, y in readings(condition) if sign == "="
        ]
        tables = [table for item in items for table in _tables(item) if not _is_lookup(table)]
        self._owners = {column.name: (table, column.value) for table in tables for column in table.columns}
        for condition in conditions:
            if pair := self._equated(condition):
                merged = pair.union(*(names for names in self._equal if names & pair))
                self._equal = sorted([*(names for names in self._equal if not names & pair), merged], key=min)
            else:
                self._tests.append(condition)
        for test in list(self._tests):
            if name := compared_with_constants(test):
                others = (other for other in sorted(self._equals({name}) - {name}) if self._can_be_read_again(other))
                self._tests += [renamed(test, {name: other}) for other in others]

    def built(self, wanted: set[str]) -> Relation:
        groups = [self._group(item, wanted) for item in self._items]
        while len(groups) > 1:
            left, right = min(itertools.combinations(groups, 2), key=lambda pair: self._rank(*pair))
            both = self._merged(left, right, wanted)
            groups = [both if group is left else group for group in groups if group is not right]
        return groups[0].rows

    def _equated(self, condition: Tree) -> set[str] | None:
        """Two columns of one type that a condition says are equal. Between types, equality need not be transitive."""
        pair = {column_of(side) or "" for side, sign, _ in readings(condition) if sign == "="}
        if len(pair) != 2 or not pair <= self._owners.keys():
            return None
        ours, theirs = (table.kinds(value)[0] for table, value in map(self._owners.__getitem__, pair))
        return pair if ours == theirs and key_type(ours, theirs) else None

    def _can_be_read_again(self, name: str) -> bool:
        """Whether a column's rows are still there after an edit. Others must not be dropped by another table's test."""
        table, _ = self._owners[name]
        return not table.is_stream or (table.updates and table.stream.properties.snapshots)

    def _equals(self, names: set[str]) -> set[str]:
        return names.union(*(equal for equal in self._equal if equal & names))

    def _group(self, item: Join | Relation, wanted: set[str]) -> _Group:
        names = _names(item)
        own, self._tests = _pushed(self._tests, item)
        pairs = [pair for equal in self._equal for pair in itertools.pairwise(sorted(equal & names))]
        rows = _built(item, [*itertools.starmap(_equality, pairs), *own], self._needed(names, wanted))
        held = {column_of(column.value): column.name for column in rows.columns}
        key = rows.rows.properties.unique_key
        return _Group(rows, names, None if key is None or {*key} - {*held} else {held[name] for name in key})

    def _needed(self, names: set[str], wanted: set[str]) -> set[str]:
        """The columns that a group must keep. One stands for all that it equals."""
        links = {min(equal & names) for equal in self._equal if equal & names and equal - names}
        return wanted | links | _reads(*self._tests)

    def _is_unique(self, side: _Group, other: _Group) -> bool:
        """Whether the equalities give a row of the `other` group at most one partner on this side."""
        sought = {name for x, y in self._written if len(x) == 1 and y and y <= other.names for name in x}
        return side.key is not None and side.key <= self._equals(sought | other.names)

    def _rank(self, left: _Group, right: _Group) -> int:
        """Lower is sooner. Joins that cannot multiply rows, or that save none, come before those of many with many."""
        is_written = any(x and y and x <= left.names and y <= right.names for x, y in self._written)
        is_equal = is_written or bool(self._equals(left.names) & right.names)
        streams, has_lookup = left.rows.is_stream + right.rows.is_stream, any(map(_is_lookup, (left.rows, right.rows)))
        is_tested = any(x & left.names and x & right.names for x in map(_reads, () if is_equal else self._tests))
        return [
            is_written and streams == 1 and has_lookup,  # Only an appending stream can be joined with one.
            is_written and streams == 1,
            is_equal and (self._is_unique(left, right) or self._is_unique(right, left)),
            is_written and not has_lookup,
            is_tested and streams > 0 and not has_lookup,
            streams > 0 and not has_lookup,
            True,
        ].index(True)

    def _merged(self, left: _Group, right: _Group, wanted: set[str]) -> _Group:
        names = left.names | right.names
        shared = [(equal & left.names, equal & right.names) for equal in self._equal]
        on = [_equality(min(ours), min(theirs)) for ours, theirs in shared if ours and theirs]
        on += [test for test in self._tests if _reads(test) <= names]
        self._tests = [test for test in self._tests if not _reads(test) <= names]
        keys = [side.key for side, other in ((left, right), (right, left)) if self._is_unique(other, side)]
        key = keys[0] if keys else None if left.key is None or right.key is None else left.key | right.key
        return _Group(_joined(left.rows, right.rows, "inner", on, self._needed(names, wanted)), names, key)


def _joined(left: Relation, right: Relation, how: str, on: list[Tree], wanted: set[str]) -> Relation:
    both = [*left.columns, *tagged(right)]
    shown = [column for column in (left.columns if how in ("semi", "anti") else both) if column.name in wanted]
    return joined(left, right, how, _resolved(on, both), shown)


def _equality(ours: str, theirs: str) -> Tree:
    return filled("x = y", x=reference(ours), y=reference(theirs))


def _resolved(trees: list[Tree], columns: Sequence[Column]) -> list[Tree]:
    values = {column.name: column.value for column in columns}
    return rewrite(trees, lambda node: values.get(column_of(node) or ""))


def _reads(*trees: Tree) -> set[str]:
    return {name for name in columns_in(*trees) if name.startswith(_NUMBERED)}


def _tables(item: Join | Relation) -> list[Relation]:
    return [item] if isinstance(item, Relation) else [*_tables(item.left), *_tables(item.right)]


def _names(item: Join | Relation) -> set[str]:
    return {column.name for table in _tables(item) for column in table.columns}


def _is_lookup(item: Join | Relation) -> bool:
    return isinstance(item, Relation) and isinstance(item.rows, Lookup)
