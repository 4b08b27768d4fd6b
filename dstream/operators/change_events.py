"""The table behind a compacted topic or Debezium's change events, as a changelog. A key's last row stands.

A connector that restarts sends its latest changes again, in order, so applying them all would end right, but would go
back in time first. A change is therefore skipped if it is certain that a later one of its key has been applied. Its log
position alone does not prove that: an insert can be logged before the delete that it waits for, and a restored
database counts anew. It must also be of the same transaction, or of one that committed earlier.

A tombstone has no position. It is skipped if the delete event before it was, and otherwise deletes its key, since
compaction may have removed that event.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.core import codes
from dstream.core.change_events import GONE, LEAVE_KEY_OUT, LOG_POSITION, LSN, MESSAGE_KEY, unavailable
from dstream.core.columns import PREFIX
from dstream.core.hashing import HASH, Indices, with_hash
from dstream.core.matching import Mask, group_rows
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.contracts import Step
from dstream.graph.rejects import reject_rows
from dstream.operators.aggregate.rows import assign, headed
from dstream.operators.upsert_normalize import UpsertNormalize
from dstream.state.layout import BATCH_DUE, Layout
from dstream.state.store import Store

_DELETIONS_KEPT_US = 7 * 86_400 * 10**6
_SKIPPED_DELETE = f"{PREFIX}skipped_delete"
"""Whether a key's last message was a repeated delete event, whose tombstone is still to come."""


class ChangeEventTable(UpsertNormalize):
    """If it `fails`, a column that no row has told of stops the job. Otherwise it is null, and the row is reported."""

    def __init__(self, schema: pa.Schema, keys: Sequence[str], label: str, name: str, *, fails: bool) -> None:
        super().__init__(schema, keys, [], None, label, expires=False)
        self.default_name, self._fails, self.has_positions = f"upsert-{name}"[:90], fails, LSN in schema.names
        own = [(name, pa.int64()) for name in (*LOG_POSITION, BATCH_DUE) if self.has_positions]
        own += [(_SKIPPED_DELETE, pa.bool_())] * self.has_positions
        own += [(MESSAGE_KEY, pa.binary())] * (MESSAGE_KEY in schema.names)
        self.layout = Layout(pa.schema([*self.layout.schema, *own]), tuple(keys), widens=True)
        self._optional = [name for name in self._columns.names if unavailable(name) in schema.names]

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows = materialize(data)
        rows = assign(rows, {BATCH_DUE: pa.nulls(rows.num_rows, pa.int64()), _SKIPPED_DELETE: pa.nulls(len(rows))})
        kept = rows.select(self.layout.schema.names).cast(self.layout.schema)
        flags = {flag: pc.fill_null(rows[flag], False) for flag in map(unavailable, self._optional)}
        return assign(with_hash(kept, self.layout.keys), flags)

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        rows, now_us = inputs[0], task.batch.time_ms * 1000
        expired = [store.due(BATCH_DUE, now_us)] if self.has_positions else []
        if not rows.num_rows:
            return self.schema.empty_table(), self.layout.changes(delete=expired)
        order, begins = group_rows(rows, self.layout.keys)
        starts = np.flatnonzero(begins)
        found, old = store.get_each(rows.select([*self.layout.keys, HASH]).take(order[starts]))
        both = pa.concat_tables([assign(old, {unavailable(n): np.zeros(len(old), bool) for n in self._optional}), rows])
        order, begins = headed(order, starts, found)
        if MESSAGE_KEY in both.column_names:
            self._check_message_keys(both, order, begins)
        if self.has_positions:
            order, begins, skipped = _without_repeats(both, order, begins)
        latest = order[np.append(begins[1:], True)]
        new = self._completed(task, step, both, order, begins)
        is_new, put = latest >= old.num_rows, []
        if self.has_positions:
            is_marked = ~is_new & ~new[GONE].to_numpy() & (skipped != _has_skipped_delete(new))
            new = assign(new, {_SKIPPED_DELETE: skipped, **_last_positions(both, order, begins)})
            put.append(new.filter(is_marked))
        output, current, deletions, deleted = self._replace(old, found, new, is_new)
        put.append(current)
        if self.has_positions:
            deletions = deletions.filter(deletions[LSN].is_valid()).select([*self.layout.keys, GONE, *LOG_POSITION])
            put.append(assign(deletions, {BATCH_DUE: now_us + _DELETIONS_KEPT_US}))
        return output, self.layout.changes(put, delete=[*expired, deleted])

    def _check_message_keys(self, rows: pa.Table, order: Indices, begins: Mask) -> None:
        """A row may be replaced or deleted only by a message with the very key that it came with."""
        follows = np.flatnonzero(~begins & ~np.roll(rows[GONE].to_numpy()[order], 1))
        before, after = rows[MESSAGE_KEY].take(order[follows - 1]), rows[MESSAGE_KEY].take(order[follows])
        if (at := pc.index(pc.not_equal(before, after), True).as_py()) >= 0:
            raise codes.MALFORMED_RECORD(
                f"{self._label}: the different message keys {before[at].as_py()[:80]!r} and "
                f"{after[at].as_py()[:80]!r} give the same {', '.join(self.layout.keys)}.",
                LEAVE_KEY_OUT,
            )

    def _completed(self, task: Task, step: Step, rows: pa.Table, order: Indices, begins: Mask) -> pa.Table:
        """Each key's last row, with what it left out taken from the last row before it that has it."""
        ends, lacking = np.append(begins[1:], True), {}
        new = rows.select([*self.layout.schema.names, HASH]).take(order[ends])
        for name in self._optional:
            if (flags := rows[unavailable(name)].to_numpy()[order])[ends].any():
                sources = np.maximum.accumulate(np.where(begins | ~flags, np.arange(len(order)), 0))[ends]
                new = assign(new, {name: rows[name].take(order[sources])})
                lacking[name] = flags[ends] & (flags[sources] | rows[GONE].to_numpy()[order[sources]])
        for name, unknown in lacking.items():
            why = f"Debezium left out the large, unchanged column {name}, and no earlier message has it under this key"
            if unknown.any() and self._fails:
                raise codes.MALFORMED_RECORD(
                    f"{self._label}: {why}: {new.filter(unknown).select(self.layout.keys)[:1].to_pylist()[0]}.",
                    'Leave the column out of schema=..., or pass onBadRecord="reject" to have it null in such rows. '
                    "To prevent this, give the table REPLICA IDENTITY FULL.",
                )
            reject_rows(task, "malformed", step.name, f"{why}, so it is null", new.filter(unknown))
        return new


def _has_skipped_delete(rows: pa.Table) -> Mask:
    return pc.fill_null(rows[_SKIPPED_DELETE], False).to_numpy()


def _last_positions(rows: pa.Table, order: Indices, begins: Mask) -> dict[str, pa.ChunkedArray]:
    """Those of each key's last row. A tombstone takes that of the row which it deletes."""
    ends = np.flatnonzero(np.append(begins[1:], True))
    is_tombstone = (rows[GONE].to_numpy() & rows[LSN].is_null().to_numpy())[order[ends]]
    return {name: rows[name].take(order[ends - (is_tombstone & ~begins[ends])]) for name in LOG_POSITION}


def _without_repeats(rows: pa.Table, order: Indices, begins: Mask) -> tuple[Indices, Mask, Mask]:
    """Of each key's rows in order of arrival; and for each key, whether its last was a delete event that is skipped."""
    gone, positions = rows[GONE].to_numpy(), np.array([pc.fill_null(rows[name], -1) for name in LOG_POSITION])
    is_tombstone, arrived_last = gone & (positions[0] < 0), order[np.append(begins[1:], True)]
    kept = begins | ~(is_tombstone[order] & np.roll((gone | _has_skipped_delete(rows))[order], 1))
    order, begins = order[kept], begins[kept]
    lsns, groups, kept = positions[0, order], np.cumsum(begins), np.ones(len(order), bool)
    goes_back = ~begins & (lsns >= 0) & ((lsns < np.roll(lsns, 1)) | np.roll(is_tombstone[order], 1))
    doubtful = np.flatnonzero(np.isin(groups, groups[goes_back]) & (begins | ~is_tombstone[order]))
    last_lsn = last_time = last_transaction = -1
    for at, (lsn, time, transaction) in zip(doubtful.tolist(), positions[:, order[doubtful]].T.tolist(), strict=True):
        if not begins[at] and 0 <= lsn < last_lsn and (0 <= time < last_time or 0 <= transaction == last_transaction):
            kept[at] = False
        else:
            last_lsn, last_time, last_transaction = lsn, time, transaction
    return order[kept], begins[kept], gone[arrived_last] & np.isin(arrived_last, order[~kept])
