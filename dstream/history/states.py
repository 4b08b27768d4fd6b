"""One step's saved state as users see it, read without the job, a range of keys at a time."""

import math
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Commit
from dstream.core import codes, pickles
from dstream.core.columns import visible
from dstream.core.hashing import HASH, hashable, slots_of
from dstream.core.saved_code import saved_by
from dstream.core.settings import Settings
from dstream.core.storage import Storage
from dstream.core.task import BatchInfo, Task
from dstream.expr.database import SqlError, query
from dstream.graph.stateful import manifest_of
from dstream.state.layout import Layout
from dstream.state.manifest import Manifest
from dstream.state.runs import Run
from dstream.state.store import Store

SLICE_BYTES = 32 << 20
_ORDERED = re.compile(r"ORDER BY [^()]*$")

Slots = tuple[int, int]


def slices(size: int) -> list[Slots]:
    """Ranges of keys, each with a share of `size` bytes of state that fits in memory."""
    num_partitions = max(1, math.ceil(size / SLICE_BYTES))
    return [slots_of(index, num_partitions) for index in range(num_partitions)]


class SavedState:
    """Its tables have the columns that are shown. Those in `pickled` hold pickles, and come last."""

    def __init__(self, storage: Storage, commit: Commit, name: str) -> None:
        stateful = {known: step for known, step in commit.steps.items() if step.role == "state"}
        if name not in stateful:
            raise codes.STEP_NOT_FOUND(
                f"batch {commit.batch} has no state named {name!r}.", f"It has: {', '.join(stateful) or 'none'}"
            )
        step = stateful[name]
        self.name, self.manifest = name, manifest_of(step.value)
        self.layout, self.view = Layout.from_json(step.signature["layout"]), step.signature["view"] or {}
        self.pickled: dict[str, str] = self.view.get("pickled", {})
        self._task = Task("", in_batch=BatchInfo("", commit.batch, commit.time_ms, storage, Settings.load()))

    def rows(self, slots: Slots, keys: pa.Table | None = None, *, ordered: bool = False) -> pa.Table:
        """The rows in a range of keys; or of those, only the ones with the given `keys`."""
        store = Store(self._task, self.layout, self.manifest.slice(*slots), slots)
        rows = (store.scan() if keys is None else store.get(keys)).select(self.layout.schema.names)
        if sql := self.view.get("sql"):
            rows = query(sql, self._task.batch.time_ms, state=rows)
        # Rows come in the order of their subkeys, but that of their keys' hashes means nothing to a reader.
        if ordered and self.layout.keys and not (sql and _ORDERED.search(sql)):
            rows = in_order(rows)
        if self.pickled and not sql:  # The other columns only identify what is pickled.
            rows = rows.select(list(self.pickled.values()))
        plain = {name: rows[name] for name in visible(rows.schema).names if name not in self.pickled.values()}
        return pa.table({**plain, **{shown: rows[column] for shown, column in self.pickled.items()}})

    def keys_changed_since(self, earlier: Manifest, slots: Slots) -> list[pa.Table]:
        """Keys, among them each whose rows differ from those in an earlier manifest of this state."""
        before, now = (manifest.slice(*slots).runs for manifest in (earlier, self.manifest))
        common = {ref[:4] for ref in before} & {ref[:4] for ref in now}
        runs = (Run(ref, self.layout, self._task.batch) for ref in (*before, *now) if ref[:4] not in common)
        return [run.all().select([*self.layout.keys, HASH]) for run in runs]

    def matching(self, where: str | None) -> Iterator[pa.Table]:
        """All rows that meet an SQL condition, in at least one table. It sees a pickled value as its `str`."""
        for slots in slices(self.manifest.size):
            rows = self.rows(slots, ordered=True)
            if where is not None:
                try:
                    meets = query(f"SELECT ({where}\n)::boolean FROM state", state=self.as_text(rows))[0]
                except SqlError as error:
                    raise codes.INVALID_EXPRESSION(
                        f"where {where}: {error}", f"The columns are: {', '.join(rows.schema.names)}"
                    ) from None
                if len(meets) != rows.num_rows:
                    raise codes.INVALID_EXPRESSION(f"where {where}: the condition must be about one row at a time.")
                rows = rows.filter(meets)
            yield rows

    def first(self, where: str | None, limit: int | None) -> tuple[pa.Table, int]:
        """The first `limit` of the rows that meet a condition, and how many do."""
        kept, total = [], 0
        for rows in self.matching(where):
            kept.append(rows)
            total += rows.num_rows
            if limit is not None and len(kept) > 1:
                kept = [in_order(pa.concat_tables(kept), limit)]
        return (kept[0][:limit] if len(kept) == 1 else in_order(pa.concat_tables(kept), limit)), total

    def values(self, rows: pa.Table, column: str) -> list[Any]:
        """A pickled column's values."""
        try:
            with saved_by(f'the state "{self.name}"', "Other steps can be read with any Python."):
                return [data and pickles.loads_saved(data) for data in rows[column].to_pylist()]
        except (AttributeError, ImportError) as error:
            raise codes.NOT_SERIALIZABLE(
                f'the state "{self.name}" holds objects that need the job\'s own code: {error}',
                "Add --job JOB.py to the command, which runs the script up to the start of its job. "
                "In Python, define or import the job's classes first.",
            ) from None

    def as_text(self, rows: pa.Table) -> pa.Table:
        """With each pickled value as its `str`."""
        for column in self.pickled:
            texts = [str(value).encode(errors="backslashreplace") for value in self.values(rows, column)]
            rows = rows.set_column(rows.column_names.index(column), column, pa.array(texts, pa.large_string()))
        return rows


def in_order(rows: pa.Table, limit: int | None = None) -> pa.Table:
    """The first rows when sorted by each column that can be, from the left."""
    plain = (f for f in rows.schema if hashable(f.type) and not isinstance(f.type, pa.BaseExtensionType))
    by = [(field.name, "ascending") for field in plain if not pa.types.is_null(field.type)]
    return rows.take(pc.sort_indices(rows, by)[:limit]) if by else rows[:limit]
