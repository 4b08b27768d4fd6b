"""What a PostgreSQL table asks of each row, as conditions that a query can evaluate without writing to it."""

from collections.abc import Iterator, Sequence
from typing import Any

from dstream.connectors.databases.dialect import NUMBER, TRIED, Check, TableColumn, Target, mentioned, run
from dstream.connectors.databases.postgres_access import policy_checks
from dstream.expr.database import literal, quote

_CONSTRAINTS = """
    WITH tables AS (
        SELECT to_regclass(%(table)s) AS relid, false AS is_leaf
        UNION ALL SELECT relid, isleaf FROM pg_partition_tree(to_regclass(%(table)s)) WHERE level > 0
    ), bounded AS (
        SELECT *, CASE WHEN relid <> to_regclass(%(table)s) OR is_leaf OR NOT EXISTS (
            SELECT FROM pg_partitioned_table WHERE partrelid = relid
        ) THEN pg_get_partition_constraintdef(relid) END AS bounds FROM tables
    ), rules AS (
        SELECT relid, conname::text AS name, pg_get_expr(conbin, conrelid) AS holds, bounds FROM bounded
        JOIN pg_constraint ON conrelid = relid AND contype = 'c' AND (conislocal OR relid = to_regclass(%(table)s))
        UNION ALL
        SELECT to_regclass(%(table)s), NULL, coalesce(
            string_agg(coalesce('(' || bounds || ')', 'true'), ' OR ' ORDER BY relid::oid DESC) FILTER (WHERE is_leaf),
            min(bounds), 'false'), NULL
        FROM bounded HAVING min(bounds) IS NOT NULL
            OR EXISTS (SELECT FROM pg_partitioned_table WHERE partrelid = to_regclass(%(table)s))
    )
    SELECT name, holds, coalesce(bounds, 'true') FROM rules ORDER BY name"""
_BEFORE_INSERT = """
    SELECT 1 FROM pg_trigger WHERE tgtype & 7 = 7 AND tgenabled <> 'D' AND tgrelid IN (
        SELECT to_regclass(%(table)s) UNION SELECT relid FROM pg_partition_tree(to_regclass(%(table)s)))"""

_ONE_BY_ONE = """
    #variable_conflict use_column
    DECLARE _ds_row record; _ds_why text;
    BEGIN
        FOR _ds_row IN SELECT ctid, * FROM {table} LOOP
            BEGIN
                SELECT why INTO _ds_why FROM ({query}) judged;
            EXCEPTION WHEN OTHERS THEN
                IF SQLSTATE !~ '^({faults})' THEN RAISE; END IF;
                _ds_why := left(SQLERRM, 300);
            END;
            IF _ds_why IS NOT NULL THEN UPDATE {table} SET why = _ds_why WHERE ctid = _ds_row.ctid; END IF;
        END LOOP;
    END"""
_FAULTS = ("22", "23", "42601", "54", "P0", "XX000")
"""The codes of errors that a value causes. Extensions' types give the third and the last for text they cannot parse."""


def raw(column: TableColumn) -> str:
    """The name of a column's text, as it was sent."""
    return f"_ds_{column.position}"


def is_evaluated(column: TableColumn) -> Check:
    """A check that fails only by the error of computing the column."""
    return Check({column.name}, f"pg_column_size({quote(column.name)}) < 0", "")


def row_checks(db: Any, target: Target) -> Iterator[Check]:
    """Those of generated columns, constraints, partitions and policies, wherever the stream's row decides them."""
    derived = _derived(target)
    known = {column.name for column in (*target.given.values(), *derived)}
    policies = list(policy_checks(db, target, known))
    if db.exec_driver_sql(_BEFORE_INSERT, {"table": target.sql}).first():  # It may change the row.
        return
    for column in (column for column in derived if column.generated):
        yield is_evaluated(column)
        if column.not_null:
            why = f"{column.name} would be null, which the table does not allow"
            yield Check({column.name}, f"{quote(column.name)} IS NULL", why)
    for name, holds, bounds in db.exec_driver_sql(_CONSTRAINTS, {"table": target.sql}):
        if (columns := mentioned(f"{holds} {bounds}", target.columns)) <= known:
            why = f"the row violates check constraint {quote(name)}" if name else "the table has no partition for it"
            yield Check(columns, f"({bounds}) AND NOT ({holds})", why)
    yield from policies


def inputs(target: Target, checks: Sequence[Check]) -> set[str]:
    """The columns that the checks read, and those from which these are generated."""
    read = set[str]().union(*(check.columns for check in checks))
    generated = (column.generated or "" for column in target.columns if column.name in read)
    return read | mentioned(" ".join(generated), target.columns)


def judge(db: Any, target: Target, checks: Sequence[Check]) -> Sequence[Any]:
    """The number and fault of each unfit row in `TRIED`. One query tries them all, and only if it fails, each alone."""
    from sqlalchemy.exc import DBAPIError

    try:
        with db.begin_nested():
            return run(db, f"SELECT * FROM ({_query(target, checks, f'FROM {TRIED} _ds_row')}) j WHERE why > ''").all()
    except DBAPIError as error:
        if not (getattr(error.orig, "sqlstate", None) or "").startswith(_FAULTS):
            raise
    block = _ONE_BY_ONE.format(table=TRIED, query=_query(target, checks, ""), faults="|".join(_FAULTS))
    run(db, f"DO {literal(block)}")
    return run(db, f"SELECT {NUMBER}, why FROM {TRIED} WHERE why IS NOT NULL").all()


def _query(target: Target, checks: Sequence[Check], source: str) -> str:
    read, values, generated = inputs(target, checks), [f"_ds_row.{NUMBER}"], ["*"]
    for column in (column for column in target.given.values() if column.name in read):
        values += [f"_ds_row.{raw(column)}", _as(f"_ds_row.{raw(column)}::{column.wide}", column)]
    for column in (column for column in _derived(target) if column.name in read):
        (generated if column.generated else values).append(_as(column.generated or column.default or "NULL", column))
    rows = f"SELECT {', '.join(generated)} FROM (SELECT {', '.join(values)} {source} OFFSET 0) sent"
    cases = " ".join(f"WHEN {check.unfit} THEN {literal(check.why)}" for check in checks)
    return f"SELECT {NUMBER}, CASE {cases} END AS why FROM ({rows}) {quote(target.name)}"


def _as(value: str, column: TableColumn) -> str:
    return f"({value})::{column.declared}{column.collate} AS {quote(column.name)}"


def _derived(target: Target) -> list[TableColumn]:
    """The other columns whose values can be foreseen. An update leaves defaults alone, and a sequence must not move."""
    given = {column.name for column in target.given.values()}
    others = [column for column in target.columns if column.name not in given]
    defaults = [
        column
        for column in others
        if target.key is None and not (column.generated or column.identity or "nextval(" in (column.default or ""))
    ]
    known = given | {column.name for column in defaults}
    return defaults + [c for c in others if c.generated and mentioned(c.generated, target.columns) <= known]
