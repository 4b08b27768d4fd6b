"""One task's view of one partition of an operator's state.

Reads see the state as the last commit left it. `write` makes one new run and returns the new manifest,
so a task that runs twice changes nothing. Tables that come back have the layout's columns and `HASH`,
are sorted by hash and then subkeys, and hold each live row once.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.core.columns import DELETED
from dstream.core.hashing import HASH, SLOTS, Indices, with_hash
from dstream.core.matching import by_hash, column, hashes_of, same_keys
from dstream.core.task import Task
from dstream.state.cache import CACHE
from dstream.state.layout import Layout
from dstream.state.manifest import Manifest, RunRef
from dstream.state.pages import mergeable_bytes
from dstream.state.runs import Bounds, Run, write_run


class Store:
    """The state of the `slots` that `manifest` is already sliced to.

    Layers up to `frozen` are under background compaction, and are left as they are. With `merges_all` there is no
    background compaction, so `write` compacts however large the runs have grown.
    """

    def __init__(
        self,
        task: Task,
        layout: Layout,
        manifest: Manifest,
        slots: tuple[int, int] = (0, SLOTS),
        *,
        frozen: int = -1,
        merges_all: bool = False,
    ) -> None:
        self.layout = layout
        self._task, self._slots, self._frozen, self._merges_all = task, slots, frozen, merges_all
        self._refs = list(manifest.runs)

    def get(self, keys: pa.Table, *bounds: Bounds) -> pa.Table:
        """The rows with the given keys, and leading subkeys in `[low, high]`. Only the last bounds may be wide.

        The cost follows the number of matches, so a key given twice with overlapping bounds costs twice.
        """
        return self._live([self._versions(keys, bounds)[1]])

    def get_last(self, keys: pa.Table, *bounds: Bounds) -> pa.Table:
        """Some of the rows that `get` gives, the last for each key among them, provided that none has been deleted."""
        return self._live([self._versions(keys, bounds, last=True)[1]])

    def get_exact(self, rows: pa.Table) -> pa.Table:
        """The rows with the given keys and subkeys."""
        return self.get(rows, *self._exactly(rows))

    def get_each(self, rows: pa.Table) -> tuple[Indices, pa.Table]:
        """Which of `rows` have a saved row with their keys and subkeys, and those saved rows, in that order."""
        asked, versions = self._versions(rows, self._exactly(rows))
        newest = np.full(rows.num_rows, -1)
        np.maximum.at(newest, asked, np.arange(len(asked)))
        found_rows = np.flatnonzero(newest >= 0)
        found_rows = found_rows[~versions[DELETED].to_numpy()[newest[found_rows]]]
        return found_rows, versions.drop_columns([DELETED]).take(newest[found_rows])

    def scan(self) -> pa.Table:
        """Every row."""
        return self._live([Run(ref, self.layout, self._task.batch).all() for ref in self._refs])

    def due(self, clock: str, until: int) -> pa.Table:
        """The rows whose `clock` column is at most `until`.

        The caller must delete each of them, or write it again: as it stands, it will not be reported a second time.
        """
        candidates = []
        for at, ref in enumerate(self._refs):
            if (first := ref.due(clock)) is not None and first <= until:
                rows, self._refs[at] = Run(ref, self.layout, self._task.batch).due(clock, until)
                candidates.append(rows)
        if not candidates:
            return self._live([])
        current = self.get_exact(pa.concat_tables(candidates))  # A newer run may have moved or deleted the row.
        return current.filter(pc.less_equal(current[clock], until))

    def next_due(self, clock: str) -> int | None:
        """`due` gives no further row before this time; `None` if it never will."""
        return Manifest(tuple(self._refs)).next_due(clock)

    def clear(self) -> None:
        """Forget every row. Only for state with no background compaction, which would bring rows back."""
        assert self._merges_all
        self._refs = []

    def write(self, changes: pa.Table | None) -> Manifest:
        """Apply the result of `Layout.changes`, and return the new state."""
        manifest = Manifest(tuple(self._refs))
        if changes is None or not changes.num_rows:
            return manifest
        batch, layers = self._task.batch, manifest.layers()
        absorbed: list[RunRef] = []
        rows, size = float(changes.num_rows), float(changes.nbytes)
        small = float("inf") if self._merges_all else batch.settings.inline_merge_bytes
        # A row's run grows by at least half at each merge, so it is rewritten a logarithmic number of times.
        while layers and layers[-1].number > self._frozen and layers[-1].rows <= 2 * rows:
            if size + layers[-1].size > small and rows + layers[-1].rows > 4 * changes.num_rows:
                break
            if size + layers[-1].size > max(small, mergeable_bytes()):
                break
            layer = layers.pop()
            absorbed[:0], rows, size = layer.runs, rows + layer.rows, size + layer.size
        merged = self.layout.newest(
            [*(Run(ref, self.layout, batch).all() for ref in absorbed), changes], tombstones=bool(layers)
        )
        kept = [ref for layer in layers for ref in layer.runs]
        if merged.num_rows:
            kept.append(write_run(self._task, self.layout, merged, batch.number, self._slots))
        CACHE.discard(batch, (ref.name for ref in absorbed if ref.high - ref.low == ref.span))
        return Manifest(tuple(kept))

    def _exactly(self, rows: pa.Table) -> list[Bounds]:
        return [(column(rows, name),) * 2 for name in self.layout.subkeys]

    def _versions(self, probe: pa.Table, bounds: Sequence[Bounds], last: bool = False) -> tuple[Indices, pa.Table]:
        """Every version of the matching rows, the oldest runs first; and which row of `probe` each matches."""
        if not probe.num_rows or not self._refs:
            return np.zeros(0, np.int64), self.layout.empty
        keys = self.layout.keys
        hashes = hashes_of(probe if HASH in probe.column_names else with_hash(probe, keys))
        order = by_hash(hashes)  # Searching in order touches each page of a run once.
        hashes, bounds = hashes.take(order), [(low[order], high[order]) for low, high in bounds]
        edges = np.array([(ref.low, ref.high) for ref in self._refs], np.uint64)
        owners, found = [order[:0]], []
        # A large layer is many files, each of which is asked only for its own keys.
        for ref, (start, end) in zip(self._refs, np.searchsorted(hashes >> 32, edges).tolist(), strict=True):
            if start < end:
                own = [(low[start:end], high[start:end]) for low, high in bounds]
                run = Run(ref, self.layout, self._task.batch)
                asked, places = run.find(hashes[start:end], own, probe.take(order[start:end]) if last else None)
                if len(places):
                    owners.append(order[start:end].take(asked))
                    found.append(run.take(places))
        asked, rows = np.concatenate(owners), pa.concat_tables(found or [self.layout.empty])
        same = same_keys(probe, asked, rows, None, keys)
        return (asked, rows) if same.all() else (asked[same], rows.filter(same))

    def _live(self, versions: Sequence[pa.Table]) -> pa.Table:
        return self.layout.newest(versions, tombstones=False).drop_columns([DELETED])
