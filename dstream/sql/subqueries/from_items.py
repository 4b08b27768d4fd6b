"""Subqueries among joins: those in FROM that read the items to their left, those in ON, and those tested early."""

import dataclasses
from collections.abc import Callable, Sequence

from dstream.expr.calls import bare, reference, rewrite
from dstream.expr.syntax import Tree, select_node
from dstream.expr.trees import column_of, columns_in, filled, renamed
from dstream.sql.binder import Names
from dstream.sql.errors import unsupported
from dstream.sql.join_order import Join
from dstream.sql.joins import joined, tagged
from dstream.sql.relations import Column, Relation
from dstream.sql.subqueries.decorrelation import cross_joined, without_order
from dstream.sql.subqueries.joining import Subqueries, calls_in, replaced
from dstream.sql.subqueries.unnesting import tags, untags

Conditions = Callable[[list[Column]], tuple[list[Tree], list[Column]]]
"""From the right side's columns, tagged, to the join's conditions and the columns that it shows."""


def left_deep(subqueries: Subqueries, item: Tree) -> Tree:
    """A FROM in which joins that read what is before their comma are joined to that one by one."""
    if item["type"] != "JOIN":
        return item
    item = {**item, "left": left_deep(subqueries, item["left"]), "right": left_deep(subqueries, item["right"])}
    is_moved = item["ref_type"] == "CROSS" and item["right"]["type"] == "JOIN" and subqueries.scopes.is_lateral(item)
    return cross_joined(item["left"], item["right"]) if is_moved else item


def tested_early(subqueries: Subqueries, item: Join | Relation, test: Tree, keep: set[str]) -> Join | Relation | None:
    """The joins with a condition of WHERE tested on the one updating table that it reads, if there is one."""
    if isinstance(item, Join):
        keep = keep | columns_in(*item.on)
        if item.how not in ("right", "full") and (left := tested_early(subqueries, item.left, test, keep)):
            return dataclasses.replace(item, left=left)
        right = tested_early(subqueries, item.right, test, keep) if item.how in ("inner", "right") else None
        return right and dataclasses.replace(item, right=right)
    values = {column.name: column.value for column in item.columns}
    if not (columns_in(test) and columns_in(test) <= values.keys() and item.is_stream and item.updates):
        return None
    test = rewrite(test, lambda node: values.get(column_of(node) or ""))
    return subqueries.filtered(item, [test], columns_in(*(values[name] for name in keep & values.keys())))


def lateral(subqueries: Subqueries, left: Relation, join: Tree, how: str, conditions: Conditions) -> Relation:
    """The join with an item of FROM that reads the `left` row."""
    if how in ("right", "full") or join["ref_type"] == "ASOF":
        raise unsupported("LATERAL", "only its left side can keep rows with no match", "Use an inner or a left join.")
    query, values = subqueries.scopes.closed(
        select_node(from_table=join["right"]), Names(left.columns, subqueries.bind)
    )
    item = query["from_table"]
    if item["type"] != "SUBQUERY":
        raise unsupported(
            "FROM",
            "a right, a full or an ASOF join, or a table function with ordinality, reads a row outside it",
            "Use left joins, or move what reads that row to WHERE.",
        )
    query = without_order(item["subquery"]["node"], for_existence=False)
    keeps_all = how == "left" and bool(join["condition"]) and bare(join["condition"]) == bare(filled("true"))
    total = subqueries.unnester.total(left, query, values) if how == "inner" or keeps_all else None
    rows = total or subqueries.unnester.rows(left, query, values)
    if how == "left" and not total and not all(column_of(value) in untags(rows.right) for value in rows.values):
        right, [found] = rows.right.storing([filled("true")])
        guard, found = "CASE WHEN found THEN x END", renamed(found, tags(right))
        guarded = [dataclasses.replace(c, value=filled(guard, found=found, x=c.value)) for c in rows.columns]
        rows = rows.but(right=right, columns=guarded)
    theirs = rows.right.but(columns=rows.columns).aliased(item["alias"], item["column_name_alias"]).columns
    on, columns = conditions([*theirs])
    if total:
        result = _filtered_join(
            subqueries, rows.left, rows.right, "left", rows.on, on if how == "inner" else [], columns
        )
    else:
        result = joined_on(subqueries, rows.left, rows.right, how, [*rows.on, *on], columns)
    # A later outer join makes columns null, and would not make every expression of them so.
    own = [at for at, column in enumerate(result.columns) if columns[at] in theirs]
    stored, made = result.storing([result.columns[at].value for at in own])
    new = dict(zip(own, made, strict=True))
    return stored.but(
        columns=[dataclasses.replace(c, value=new.get(at, c.value)) for at, c in enumerate(result.columns)]
    )


def joined_on(
    subqueries: Subqueries,
    left: Relation,
    right: Relation,
    how: str,
    on: Sequence[Tree],
    columns: Sequence[Column],
    *,
    as_of: bool = False,
) -> Relation:
    """As `joined`, with conditions that may hold subqueries."""
    if how == "inner" and not as_of:
        asking = [test for test in on if calls_in([test])]
        return _filtered_join(
            subqueries, left, right, how, [test for test in on if test not in asking], asking, columns
        )
    while calls := calls_in(on):  # One that reads a single side is answered there, before the join.
        call, theirs = calls[-1], untags(right)
        read, shown = columns_in(call), columns_in(*(column.value for column in columns))
        if not read & theirs.keys():
            left, on = subqueries.answered(left, call, on, shown)
        elif read <= theirs.keys():
            keep = {theirs[tag] for tag in (shown | columns_in(*on)) & theirs.keys()}
            right, [value] = subqueries.attached(right, [renamed(call, theirs)], keep)
            on = replaced(on, call, renamed(value, tags(right)))
        else:
            return _by_pairs(subqueries, left, right, how, on, columns, as_of)
    return joined(left, right, how, on, columns, as_of=as_of)


def _filtered_join(
    subqueries: Subqueries,
    left: Relation,
    right: Relation,
    how: str,
    on: Sequence[Tree],
    tests: Sequence[Tree],
    columns: Sequence[Column],
) -> Relation:
    """The rows of a join that meet `tests`."""
    result = joined(left, right, how, on, [*columns, *(Column("", "", test) for test in tests)])
    shown, tests = result.columns[: len(columns)], [column.value for column in result.columns[len(columns) :]]
    keep = columns_in(*(column.value for column in shown))
    return subqueries.filtered(result.but(columns=shown), tests, keep).but(columns=shown)


def _by_pairs(
    subqueries: Subqueries,
    left: Relation,
    right: Relation,
    how: str,
    on: Sequence[Tree],
    columns: Sequence[Column],
    as_of: bool,
) -> Relation:
    """An inner join finds the partners of each distinct value that the conditions read of the left side."""
    if how not in ("left", "semi", "anti") or as_of:
        raise unsupported(
            "a subquery in ON",
            "it reads both sides of a right, a full or an ASOF join",
            "Use a left join, or a UNION ALL of a left and an anti join.",
        )
    read = columns_in(*on)
    left, key, domain = subqueries.unnester.domain(left, {name: reference(name) for name in left.names if name in read})
    [own, *ours] = domain.columns
    on = [renamed(test, {column.name: str(column_of(column.value)) for column in ours}) for test in on]
    shown = sorted(columns_in(*(column.value for column in columns)) & untags(right).keys())
    pairs = joined_on(
        subqueries, domain, right, "inner", on, [own, *(Column("", tag, reference(tag)) for tag in shown)]
    )
    [own, *theirs] = tagged(pairs)
    new = {column.name: str(column_of(column.value)) for column in theirs}
    columns = [dataclasses.replace(column, value=renamed(column.value, new)) for column in columns]
    return joined(left, pairs, how, [filled("x = y", x=key, y=own.value)], columns)
