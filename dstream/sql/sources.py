"""The FROM and WHERE of one SELECT. WHERE's conditions are offered to the joins first, as `FROM a, b WHERE` needs."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

import pyarrow as pa

from dstream.expr.calls import has, reference, rewrite
from dstream.expr.syntax import Tree, select_node, walk
from dstream.expr.trees import column_of, columns_in, conjuncts, filled, function_of, varies
from dstream.planner.nodes import Values
from dstream.sql.binder import Names
from dstream.sql.column_pruning import narrowed, stem
from dstream.sql.conditions import factored
from dstream.sql.errors import refuse_clock, unsupported, within
from dstream.sql.join_order import Join, in_order, is_unbounded, needs_order, numbered
from dstream.sql.joins import has_equality, tagged, temporal_join
from dstream.sql.macros import WINDOW_FUNCTIONS
from dstream.sql.relations import UNMADE, Column, Relation
from dstream.sql.subqueries import Subqueries
from dstream.sql.subqueries.from_items import joined_on, lateral, left_deep, tested_early
from dstream.sql.system_time import AS_OF
from dstream.sql.tables import StaticTables
from dstream.sql.windows import windowed

_HOWS = {"INNER": "inner", "LEFT": "left", "RIGHT": "right", "FULL": "full", "OUTER": "full"}
_HOWS |= {"SEMI": "semi", "ANTI": "anti"}


class Queries(Protocol):
    """What makes relations of the queries that a SELECT reads. `outer` are conditions that their rows will meet."""

    tables: StaticTables
    subqueries: Subqueries
    used: dict[int, set[str]]

    def query(self, node: Tree, outer: Sequence[Tree] = ()) -> Relation:
        """A query."""

    def named(self, name: str, outer: Sequence[Tree] = ()) -> Relation:
        """An input or a CTE."""

    def reads_upserts(self, tree: Tree) -> bool:
        """Whether a part of the query reads an input that comes from `upsertBy`."""


class _Unordered(Exception):
    """The joins are not all of the kinds that run as they are written."""


class FromClause:
    """`conditions` are those of WHERE that no join has taken yet."""

    def __init__(self, queries: Queries, select: Tree) -> None:
        self._queries, self._select, self._lookup = queries, select, queries.subqueries.bind
        self.conditions = conjuncts(select["where_clause"])
        self._subqueries, self._from = queries.subqueries, left_deep(queries.subqueries, select["from_table"])
        self._waiting = [part for part in _items(self._from) if part["type"] == "JOIN"]
        self._laterals = {id(join) for join in self._waiting if self._subqueries.scopes.is_lateral(join)}
        self._is_ordering, self._used, self._tables = False, queries.used.get(id(select)), dict[int, Relation]()
        self._aliases = {_alias(part).lower() for part in _items(select["from_table"])}

    @property
    def select(self) -> Tree:
        """The SELECT, with the items that remain once FROM has been read."""
        return self._select

    def read(self) -> Relation:
        """The rows of FROM."""
        item, conditions, waiting = self._from, [*self.conditions], [*self._waiting]
        if item["type"] != "JOIN":
            return self._item(item, self.conditions)
        if not self._queries.reads_upserts(item):
            with contextlib.suppress(_Unordered):
                return self._item(item, takes_where=True)
        self._is_ordering, self.conditions, self._waiting = True, factored(conditions), waiting
        self._select = self._select if self._used is None else narrowed(self._select, self._used)
        return self._item(item, takes_where=True)

    def filtered(self, source: Relation, names: Names, keep: Collection[str] | None = None) -> Relation:
        """Those that meet the rest of WHERE. `keep` are the columns that are read later, if that is known."""
        bound = [self._subqueries.bind_condition(condition, names) for condition in self.conditions]
        refuse_clock("WHERE", bound)
        if (pending := source.pending) and pending.keys is not None:
            keys = set(filter(None, map(column_of, pending.keys)))
            if self._subqueries.joins(*bound) or not columns_in(*bound) <= keys or any(map(varies, bound)):
                raise pending.misuse("WHERE would take rows out of sessions that they have already shaped")
        self.conditions = []
        keep = columns_in(*(column.value for column in self._wanted(source.columns))) if keep is None else keep
        return self._subqueries.filtered(source, bound, keep)

    def _item(self, item: Tree, outer: Sequence[Tree] = (), *, takes_where: bool = False) -> Relation:
        if item["type"] == "JOIN":
            return (self._ordered if self._is_ordering and self._can_move(item) else self._join)(item, takes_where)
        if id(item) not in self._tables:
            self._tables[id(item)] = self._table(item, outer)
        return self._tables[id(item)]

    def _table(self, item: Tree, outer: Sequence[Tree]) -> Relation:
        if item["type"] == "EMPTY":
            return Relation(Values(pa.table({"one row": [True]})))
        if item["type"] == "BASE_TABLE":
            found = self._queries.named(item["table_name"], () if item["column_name_alias"] else _own(outer, item))
        elif self._queries.tables.suffice(item):
            return self._queries.query(select_node(from_table=item)).aliased(_alias(item))
        elif item["type"] == "SUBQUERY":
            found = self._queries.query(
                item["subquery"]["node"], () if item["column_name_alias"] else _own(outer, item)
            )
        else:
            function, arguments = function_of(item.get("function", {"class": ""}))
            if function not in WINDOW_FUNCTIONS or item["with_ordinality"] != "WITHOUT_ORDINALITY":
                raise unsupported("FROM", "a stream is read in VALUES or a table function", "Read it in a subquery.")
            source = self._queries.named(str(column_of(arguments[0]))).aliased("")
            with within(f"{function}()"):
                found = windowed(source, function, [*map(Names(source.columns, self._lookup).bind, arguments[1:])])
        return found.aliased(_alias(item), item["column_name_alias"])

    def _join(self, item: Tree, takes_where: bool) -> Relation:
        how, way = _HOWS.get(item["join_type"]), item["ref_type"]
        if how is None or way not in ("REGULAR", "CROSS", "NATURAL", "ASOF"):
            raise unsupported(f"{way} JOIN", "it is not a join by a condition", "Join ON columns of the two sides.")
        left = self._item(item["left"], takes_where=takes_where and how not in ("right", "full"))
        if self._is_unnest(item["right"]):
            self._waiting.remove(item)
            return self._unnested(left, item)
        if id(item) in self._laterals:
            self._waiting.remove(item)
            with within("LATERAL"):
                return lateral(self._subqueries, left, item, how, functools.partial(self._on, item, takes_where, left))
        right = self._item(item["right"])
        self._waiting.remove(item)
        on, columns = self._on(item, takes_where, left, tagged(right))
        with within("JOIN"):
            if at := item["right"].get(AS_OF):
                if has(item["condition"] or {}, "SUBQUERY"):
                    raise unsupported("a subquery in ON", "a temporal join tests only its sides", "Move it to a CTE.")
                return temporal_join(left, right, how, on, columns, Names(left.columns, self._lookup).bind(at))
            is_final = self._is_ordering or way == "ASOF" or has(item["condition"] or {}, "SUBQUERY")
            if not is_final and needs_order(left, right, on):
                raise _Unordered
            result = joined_on(self._subqueries, left, right, how, on, columns, as_of=way == "ASOF")
        if not is_final and is_unbounded(result) and (result.updates or not has_equality(on)):
            raise _Unordered
        return result

    def _on(
        self, join: Tree, takes_where: bool, left: Relation, theirs: list[Column]
    ) -> tuple[list[Tree], list[Column]]:
        """A join's conditions, bound, and the columns that it shows."""
        how, way, columns = _HOWS[join["join_type"]], join["ref_type"], [*left.columns, *theirs]
        on = [*map(Names(columns, self._lookup).bind, conjuncts(join["condition"]))]
        if shared := _shared(left.columns, theirs) if way == "NATURAL" else join["using_columns"]:
            on, columns = _using(left.columns, theirs, shared, how, way == "ASOF")
        if takes_where and how == "inner" and way != "ASOF" and not has(join["right"].get(AS_OF, {}), "COLUMN_REF"):
            on += self._taken(columns)
        return on, self._wanted(left.columns if how in ("semi", "anti") else columns)

    def _ordered(self, item: Tree, takes_where: bool) -> Relation:
        written, columns = self._written(item, takes_where, itertools.count())
        where, names = self._taken(columns) if takes_where else [], Names(columns, self._lookup)
        for condition in [part for part in self.conditions if item is self._from and has(part, "SUBQUERY")]:
            if names.knows(condition) and self._subqueries.narrows(test := names.bind(condition)):
                self.conditions.remove(condition)
                keep = columns_in(*where, *(column.value for column in self._wanted(columns)))
                with within("WHERE"):
                    written = (found := tested_early(self._subqueries, written, test, keep)) or written
                self.conditions += [] if found else [condition]
        with within("JOIN"):
            return in_order(written, where, self._wanted(columns))

    def _written(self, item: Tree, takes_where: bool, numbers: Iterator[int]) -> tuple[Join | Relation, list[Column]]:
        """The joins that can be moved, with their conditions bound, and the columns after them."""
        if item["type"] != "JOIN" or not self._can_move(item):
            return numbered(self._item(item, takes_where=takes_where), numbers)
        how, names = _HOWS[item["join_type"]], item["using_columns"]
        left, ours = self._written(item["left"], takes_where and how not in ("right", "full"), numbers)
        right, theirs = self._written(item["right"], False, numbers)
        self._waiting.remove(item)
        columns = [*ours, *theirs]
        on = [*map(Names(columns, self._lookup).bind, conjuncts(item["condition"]))]
        if shared := _shared(ours, theirs) if item["ref_type"] == "NATURAL" else names:
            on, columns = _using(ours, theirs, shared, how, False)
        return Join(how, left, right, on), ours if how in ("semi", "anti") else columns

    def _can_move(self, join: Tree) -> bool:
        """Whether a join is one of two independent sides, by a condition on those alone."""
        is_plain = join["join_type"] in _HOWS and join["ref_type"] in ("REGULAR", "CROSS", "NATURAL")
        is_plain, on = is_plain and AS_OF not in join["right"], join["condition"] or {}
        is_lateral = id(join) in self._laterals or self._is_unnest(join["right"])
        return is_plain and not (is_lateral or has(on, "SUBQUERY") or varies(on))

    def _taken(self, columns: Sequence[Column]) -> list[Tree]:
        """The conditions of WHERE that an inner join with these columns can test, bound."""
        names, taken = Names(columns, self._lookup), []
        absent = self._aliases - {column.table.lower() for column in columns}
        for condition in list(self.conditions):
            tables = {path[0].lower() for path in map(_path, walk(condition)) if path[1:]}
            if has(condition, "SUBQUERY") or tables & absent or not names.knows(condition):
                continue
            if not (varies(bound := names.bind(condition)) or columns_in(bound) & set(UNMADE)):
                self.conditions.remove(condition)
                taken.append(bound)
        return taken

    def _wanted(self, columns: Sequence[Column]) -> list[Column]:
        """Those that the rest of the SELECT may name. A join of streams saves no others."""
        clauses = [value for key, value in self._select.items() if key not in ("from_table", "where_clause", "cte_map")]
        later = [
            [join["condition"], join["right"] if id(join) in self._laterals else join["right"].get("function")]
            for join in self._waiting
        ]
        nodes = list(walk([clauses, self.conditions, later, [join["right"].get(AS_OF) for join in self._waiting]]))
        stars = {node["relation_name"].lower() for node in walk(self._select["select_list"]) if node["class"] == "STAR"}
        used = self._used if self._is_ordering else None
        if ("" in stars and used is None) or any(join["ref_type"] == "NATURAL" for join in self._waiting):
            return list(columns)
        paths = {tuple(part.lower() for part in _path(node)[:2]) for node in nodes}
        qualified = {(column.table.lower(), column.name.lower()) for column in columns}
        words = {path[0] for path in paths - qualified if path} | stars
        words |= {name.lower() for join in self._waiting for name in join["using_columns"]}
        starred = [column for column in columns if column.table.lower() in stars or ("" in stars and column.starred)]
        if used is not None:  # A star must still stand for something.
            firsts = [*{column.table: column for column in reversed(starred) if column.table.lower() in stars}.values()]
            firsts += [column for column in starred if column.starred][:1]
            starred = [column for column in starred if stem(column.name) in used or column in firsts]
        return [
            column
            for column in columns
            if column.name.lower() in words or column in starred or (column.table.lower(), column.name.lower()) in paths
        ]

    def _is_unnest(self, item: Tree) -> bool:
        function, arguments = function_of(item.get("function", {"class": ""}))
        return function == "unnest" and any(has(argument, "COLUMN_REF") for argument in arguments)

    def _unnested(self, left: Relation, join: Tree) -> Relation:
        item = join["right"]
        if join["ref_type"] != "CROSS" or item["with_ordinality"] != "WITHOUT_ORDINALITY":
            raise unsupported(
                "unnest() in FROM", "it takes no ON and no ordinality", "Write FROM s, unnest(tags) u(tag)."
            )
        if left.pending and left.pending.keys is not None:
            raise left.pending.misuse("its rows are joined before they are grouped")
        with within("unnest() in FROM"):
            call = Names(left.columns, self._lookup).bind(item["function"])
            result, [value] = left.storing([call])
        name = (item["column_name_alias"] or [_alias(item)])[0]
        return result.but(columns=[*left.columns, Column(_alias(item), name, value)])


def _using(
    ours: Sequence[Column], theirs: Sequence[Column], names: Sequence[str], how: str, as_of: bool
) -> tuple[list[Tree], list[Column]]:
    """The conditions of USING, and the columns after it. Each name is one column, in the left one's place."""
    on, columns = [], [*ours, *theirs]
    for name in names:
        places = [at for at, column in enumerate(columns) if column.starred and column.name.lower() == name.lower()]
        if len(places) != 2:
            raise unsupported(f"USING ({name})", "a side has several columns of that name", "Join with ON instead.")
        left, right = (columns[at] for at in places)
        on.append(filled("x >= y" if as_of and name == names[-1] else "x = y", x=left.value, y=right.value))
        columns[places[1]] = dataclasses.replace(right, starred=False)
        if how in ("right", "full"):
            value = right.value if how == "right" else filled("coalesce(x, y)", x=left.value, y=right.value)
            columns[places[0] : places[0] + 1] = Column("", left.name, value), dataclasses.replace(left, starred=False)
    return on, columns


def _shared(ours: Sequence[Column], theirs: Sequence[Column]) -> list[str]:
    names = {column.name.lower() for column in theirs if column.starred}
    return [column.name for column in ours if column.starred and column.name.lower() in names]


def _own(conditions: Sequence[Tree], item: Tree) -> list[Tree]:
    """Conditions on the only item of a FROM, without its alias before their columns."""

    def replace(node: Tree) -> Tree | None:
        path = [part.lower() for part in node.get("column_names", ())]
        return reference(*path[path[1:] != [] and path[0] == _alias(item).lower() :]) if path else None

    return rewrite(list(conditions), replace)


def _items(item: Tree) -> list[Tree]:
    return [item, *_items(item["left"]), *_items(item["right"])] if item["type"] == "JOIN" else [item]


def _alias(item: Tree) -> str:
    return item.get("alias") or item.get("function", {}).get("function_name", "")


def _path(node: Tree) -> list[str]:
    """The dotted name that a node reads. `x.f()` reads `x`."""
    return node.get("column_names") or node.get("qualified_name", {}).get("path", [])[:-1]
