"""How an updating stream carries its changes.

Its rows are insertions, and retractions, which are marked `DELETED` and have exactly the values that were inserted.
A batch retracts only rows that stood before it, and inserts only rows that stand after it, so no expression ever sees a
row that one-shot SQL would not. Steps treat both as ordinary rows, so `where` and `select` keep no state.

A stream with a unique key is paired: it has hidden copies of the key, and a key's old and new row lie in one partition
under one `PAIR` number, so that a consumer can reduce them to what really changed without grouping them again.

For a consumer that is added to a job later, every row that stood is retracted once, and every row is inserted again.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.columns import DELETED, PAIR, key_column, visible
from dstream.core.hashing import Indices, hashable, with_hash
from dstream.core.matching import Mask, group_rows, same_keys
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.database import query

_MOST_KEYS_APART = 64


def updating_schema(columns: pa.Schema, keys: Sequence[pa.DataType]) -> pa.Schema:
    """The schema of an updating stream with these visible columns and types of key."""
    hidden = [(key_column(index), kind) for index, kind in enumerate(keys)]
    return pa.schema([*columns, *hidden, (DELETED, pa.bool_()), (PAIR, pa.int64())])


def key_columns(schema: pa.Schema) -> list[str]:
    """The hidden columns that identify a row of an updating stream."""
    return [name for name in map(key_column, range(len(schema))) if name in schema.names]


def united_schema(left: pa.Schema, right: pa.Schema) -> tuple[pa.Schema, bool]:
    """That of two updating streams as one. Its key is a row's side, then the left key, then the right key.

    Long keys of the same types share their columns, as the second result says, or they would double at each union.
    """
    ours, theirs = ([side.field(name).type for name in key_columns(side)] for side in (left, right))
    shares = ours == theirs and len(ours) > _MOST_KEYS_APART
    return updating_schema(visible(left), [pa.bool_(), *ours, *([] if shares else theirs)]), shares


def as_side(united: pa.Schema, is_right: bool, task: Task, index: int, data: Any) -> pa.Table:
    """One side's rows under `united_schema`, with nulls for the other side's key."""
    rows = materialize(data)
    own, places = key_columns(rows.schema), key_columns(united)
    first = len(places) - len(own) if is_right else 1
    columns = {name: rows[name] for name in rows.column_names if name not in own}
    columns |= {places[0]: pa.repeat(is_right, rows.num_rows)}
    columns |= {place: rows[name] for place, name in zip(places[first:], own, strict=False)}
    return pa.table([columns.get(name, pa.nulls(rows.num_rows)) for name in united.names], united.names).cast(united)


def as_log(schema: pa.Schema, task: Task, index: int, data: Any) -> pa.Table:
    """The rows of `changes()`: each that has changed, with the batch's number and whether it is deleted."""
    rows = materialize(data)
    rows = consolidate(rows) if PAIR in rows.column_names else rows if DELETED in rows.column_names else inserted(rows)
    columns = [*(rows[name] for name in schema.names[:-2]), pa.repeat(task.batch.number, rows.num_rows), rows[DELETED]]
    return pa.table(columns, schema=schema)


def inserted(rows: pa.Table) -> pa.Table:
    """Rows as insertions."""
    return rows.append_column(DELETED, pa.repeat(False, rows.num_rows))


def concat_pairs(parts: Sequence[Any]) -> pa.Table:
    """Several partitions as one. Each has numbered its own pairs, so they are numbered again."""
    tables = [materialize(part) for part in parts]
    distinct = np.concatenate([rows[PAIR].to_numpy() * len(tables) + at for at, rows in enumerate(tables)])
    both, pairs = pa.concat_tables(tables), np.unique(distinct, return_inverse=True)[1]
    return both.set_column(both.schema.get_field_index(PAIR), PAIR, pa.array(pairs, pa.int64()))


def pair_up(old: pa.Table, new: pa.Table) -> pa.Table:
    """The updating rows for one partition, from two tables of visible and key columns that each hold a key once."""
    both = pa.concat_tables([old, new])
    keys = key_columns(both.schema)
    order, begins = group_rows(with_hash(both, keys), keys)
    pairs = np.empty(len(order), np.int64)
    pairs[order] = np.cumsum(begins)
    return _marked(both, old.num_rows, pairs)


def paired(old: pa.Table, new: pa.Table, partners: Indices) -> pa.Table:
    """Like `pair_up`, given the place in `new` of each old row's key. A key that has gone has a place past the end."""
    return _marked(pa.concat_tables([old, new]), old.num_rows, np.concatenate([partners, np.arange(new.num_rows)]))


def with_snapshot(changes: pa.Table, current: pa.Table) -> pa.Table:
    """The `changes`, and a pair that changes nothing for each of the `current` rows whose key they lack."""
    deleted, keys = changes[DELETED].to_numpy(), key_columns(changes.schema)
    rows = changes.drop_columns([DELETED, PAIR])
    both = pa.concat_tables([rows, current])
    order, begins = group_rows(with_hash(both, keys), keys)
    others = both.take(order[begins & (order >= rows.num_rows)])
    return pair_up(*(pa.concat_tables([rows.filter(side), others]) for side in (deleted, ~deleted)))


def consolidate(rows: pa.Table, *, fresh: bool = False) -> pa.Table:
    """One row for each key whose visible row changed: the new one, or the old one marked `DELETED` if there is none.

    A `fresh` consumer has no old rows, so to it every new one is a change.
    """
    deleted, pairs = rows[DELETED].to_numpy(), rows[PAIR].to_numpy()
    if fresh:
        return rows.filter(~deleted).drop_columns([PAIR])
    old, new = np.flatnonzero(deleted), np.flatnonzero(~deleted)
    old_by_pair = np.full(pairs.max(initial=0) + 1, -1)  # Pair numbers are no larger than the step's count of rows.
    old_by_pair[pairs[old]] = old
    partner = old_by_pair[pairs[new]]
    before, after = partner[partner >= 0], new[partner >= 0]
    keep = np.ones(rows.num_rows, bool)
    keep[before] = False
    keep[after[_unchanged(rows, before, after)]] = False
    return rows.filter(keep).drop_columns([PAIR])


def _marked(both: pa.Table, old_rows: int, pairs: Indices) -> pa.Table:
    return both.append_column(DELETED, pa.array(np.arange(len(pairs)) < old_rows)).append_column(PAIR, pa.array(pairs))


def _unchanged(rows: pa.Table, before: Indices, after: Indices) -> Mask:
    columns = visible(rows.schema)
    same = same_keys(rows, before, rows, after, [field.name for field in columns if hashable(field.type)])
    for name in (field.name for field in columns if not hashable(field.type) and len(before)):
        versions = pa.table({"old": rows[name].take(before), "new": rows[name].take(after)})
        same &= query('SELECT "old" IS NOT DISTINCT FROM "new" FROM t', t=versions)[0].to_numpy()
    return same
