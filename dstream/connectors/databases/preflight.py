"""Asks the server, before the commit, which rows of a batch its table would refuse.

Only the server knows what its types parse and what its constraints allow. The rows go to a temporary table and are
judged by a query, so the user's table sees no write, no trigger fires and no sequence moves.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.databases.dialect import KEYS, NUMBER, Check, SqlDialect, Target, run
from dstream.expr.database import quote
from dstream.graph.contracts import IS_DELETED


def faults(db: Any, dialect: SqlDialect, target: Target, checks: Sequence[Check], rows: pa.Table) -> dict[int, str]:
    """Why each of the `numbered` rows that fails a check does so."""
    if not (checks and rows.num_rows):
        return {}
    return dict(dialect.evaluate(db, target, checks, rows))


def numbered(rows: pa.Table, first: int) -> pa.Table:
    """With each row's place in the batch."""
    return rows.append_column(NUMBER, pa.array(np.arange(first, first + rows.num_rows)))


def collisions(db: Any, dialect: SqlDialect, target: Target, changes: Iterable[pa.Table]) -> dict[int, str]:
    """The `numbered` changes whose key the table's collation takes for another: one that stays, or an earlier one's."""
    key = target.key or ()
    columns = [*(target.given[name] for name in key), None, None]
    for at, part in enumerate(changes):
        rows = part.select([*key, IS_DELETED, NUMBER]).drop_null()  # An index never takes two nulls for the same.
        if at == 0:
            run(db, f"CREATE TEMPORARY TABLE {KEYS} ({dialect.define_like(rows.schema, columns)})")
        dialect.load(db, KEYS, rows, columns)
    dialect.analyze(db, KEYS)
    names, deleted = list(map(quote, key)), f"c.{quote(IS_DELETED)}"
    equal = " AND ".join(f"t.{name} = c.{name}" for name in names)
    own = " AND ".join(dialect.same(name, target.given[name]) for name in key)
    alike = f"OVER (PARTITION BY {', '.join(f'c.{name}' for name in names)})"
    found = run(
        db,
        f"""SELECT n FROM (
            SELECT c.{NUMBER} AS n, {deleted} AS deleted, t.{names[0]} IS NOT NULL AS taken, ({own}) IS TRUE AS own,
                max(CASE WHEN {deleted} AND {own} THEN 1 ELSE 0 END) {alike} AS freed,
                min(CASE WHEN NOT {deleted} THEN c.{NUMBER} END) {alike} AS earliest
            FROM {KEYS} c LEFT JOIN {target.sql} t ON {equal}
        ) k WHERE NOT deleted AND NOT own AND (taken AND freed = 0 OR n > earliest)""",
    ).all()
    dialect.drop(db, KEYS)
    why = f"the table takes this {', '.join(key)} for that of another row, as it ignores case, accents or spaces"
    return {number: why for [number] in found}


def among(rows: pa.Table, numbers: Iterable[int]) -> pa.ChunkedArray:
    """Which of the `numbered` rows have these numbers."""
    return pc.is_in(rows[NUMBER], pa.array(list(numbers), pa.int64()))
