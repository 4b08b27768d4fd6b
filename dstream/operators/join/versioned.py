"""The event-time temporal join: each left row gets the version of a versioned table that stood at its time.

The table's log comes twice, with its rows numbered by arrival: as the steps after `upsertBy` leave it, and whole. A
row of the log that does not come through those steps, as a deletion does not, is a version that matches nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import EARLIEST, TIME
from dstream.core.hashing import HASH, Indices, with_hash
from dstream.core.matching import Mask, column, group_rows, same_keys
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.batch import Batch
from dstream.graph.contracts import Step, Watermark
from dstream.graph.event_time import to_microseconds
from dstream.graph.nodes import Transform
from dstream.operators.aggregate.rows import assign
from dstream.operators.join.asof import AsofJoin
from dstream.operators.join.spec import LEFT, RIGHT, JoinSpec, KeyPairs
from dstream.operators.join.stream_base import saved
from dstream.operators.multiset import OTHER_FORM, is_retraction
from dstream.state.store import Store

ARRIVAL = "_ds_arrival"
"""A log row's place in its batch. It is negative for a row that stood before the batch, which only a backfill takes."""

_LOG, _STANDS = 2, "_ds_stands"


def numbered_log(columns: Sequence[str], task: Task, index: int, data: Any) -> pa.Table:
    """A partition of the log, with `ARRIVAL`."""
    rows = materialize(data).select([*columns, TIME])
    return rows.append_column(ARRIVAL, pa.array((index << 32) + np.arange(rows.num_rows)))


def earlier_versions(columns: Sequence[str], time: str, task: Task, index: int, data: Any) -> pa.Table:
    """The rows that a partition of the table's changelog retracts, as rows of the log."""
    rows = materialize(data)
    rows = rows.filter(is_retraction(rows)).select(columns)
    return assign(rows, {TIME: to_microseconds(rows[time]), ARRIVAL: -1 - (index << 32) - np.arange(rows.num_rows)})


class VersionsStep(Transform):
    """Its parents are the log and the table. The log's watermark says which versions are late, and may be ahead."""

    def watermark(self, batch: Batch) -> Watermark:
        return batch.watermarks[self.parents[0]]


class VersionedJoin(AsofJoin):
    """`keys` has the log's column for each right column that is a part of the table's key.

    `orders` are the columns that are added to the log to order its rows. `form` is as for `TopN`.
    """

    needs_backfill = True

    def __init__(
        self, spec: JoinSpec, within_us: int | None, lag_us: int, keys: Mapping[str, str], orders: pa.Schema, form: str
    ) -> None:
        pairs = [(spec.on[LEFT][spec.on[RIGHT].index(name)], name) for name in keys]
        by_key = JoinSpec("asofJoin", *spec.sides, KeyPairs(pairs), spec.how, spec.renamed)
        self._orders = {f"_ds_version{at}": field for at, field in enumerate(orders)}
        marks = [pa.field(_STANDS, pa.bool_()), *(field.with_name(name) for name, field in self._orders.items())]
        super().__init__(by_key, within_us, lag_us, marks)
        self._whole, self._log_keys, self._form = spec, keys, form

    def signature(self) -> Json:
        return {**super().signature(), "form": self._form}

    def incompatibility(self, saved: Json) -> str | None:
        return super().incompatibility(saved) or (None if saved.get("form") == self._form else OTHER_FORM)

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        if side == LEFT:
            return super().prepare(task, step, side, data)
        rows = materialize(data)
        is_backfill = column(rows, ARRIVAL) < 0
        is_late = ~is_backfill & (column(rows, TIME) < self.closed_before(step, RIGHT))
        own = {name: rows[field.name] for name, field in self._orders.items()} if side == _LOG else {}
        if side == _LOG:
            if is_late.any():
                shown = rows.drop_columns([field.name for field in self._orders.values()])
                self.reject_late(task, step, RIGHT, shown.filter(is_late))
            keys = self.spec.keys(pa.table({name: rows[old] for name, old in self._log_keys.items()}), RIGHT)
        else:
            own = {saved(RIGHT, name): rows[name] for name in self.spec.sides[RIGHT].names}
            keys = self.spec.keys(rows, RIGHT)
        rows = assign(with_hash(keys, self.keys), {TIME: rows[TIME], ARRIVAL: rows[ARRIVAL], **own})
        return rows.filter(~is_late & (step.fresh | ~is_backfill))

    def _admit_rights(self, task: Task, inputs: Sequence[pa.Table], store: Store) -> pa.Table:
        """For each key and time, the version that `upsertBy` leaves standing, new or saved."""
        log, kept = inputs[_LOG].sort_by(ARRIVAL), inputs[RIGHT]
        places = pc.index_in(log[ARRIVAL], kept[ARRIVAL].combine_chunks())
        values = {name: kept[name].take(places) for name in kept.column_names if name not in log.column_names}
        rows = self._with_saved(task, assign(log, {**values, _STANDS: places.is_valid()}), store)
        order, begins = group_rows(rows, self.keys, [TIME])
        ranks = pa.table({"tie": np.cumsum(begins), **{name: rows[name].take(order) for name in self._orders}})
        by = pc.sort_indices(ranks, [(name, "ascending", "at_start") for name in ranks.column_names]).to_numpy()
        return rows.take(order[by][np.roll(begins, -1)])

    def _candidates(self, store: Store, asking: pa.Table) -> pa.Table:
        """A key's last version may have been dropped, which `get_last` does not allow."""
        order, begins = group_rows(asking, self.keys)
        keys = asking.select([*self.keys, HASH]).take(order[begins])
        latest = column(asking, TIME).max(initial=EARLIEST)
        sides, lows, highs = (np.full(keys.num_rows, value) for value in (RIGHT, EARLIEST, latest))
        return store.get(keys, (sides, sides), (lows, highs))

    def _matches(self, asking: pa.Table, known: pa.Table, places: Indices, asked: Indices) -> Mask:
        """A version must be a row, and equal in the columns of the join that are not the table's key too."""
        stands = column(known, _STANDS).astype(bool)[places]
        if len(self._whole.on[LEFT]) == len(self.keys):
            return stands
        ours, theirs = (
            self._whole.keys(pa.table({name: rows[saved(side, name)] for name in self._whole.on[side]}), side)
            for side, rows in ((LEFT, asking), (RIGHT, known))
        )
        return stands & self._whole.can_match(ours)[asked] & same_keys(ours, asked, theirs, places, ours.column_names)

    def _overtake(self, store: Store, rights: pa.Table, now: int) -> tuple[pa.Table, pa.Table]:
        latest, overtaken = super()._overtake(store, rights, now)
        stands = column(latest, _STANDS).astype(bool)
        return latest.filter(stands), pa.concat_tables(
            [self.own(rows, RIGHT) for rows in (overtaken, latest.filter(~stands))]
        )
