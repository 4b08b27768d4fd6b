"""The node that retains a DStream's recent batches, as files that each commit names.

The window at time `t` is the batches in `(t - length, t]`. They are read back at each slide that needs them.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from dstream.checkpoint.records import Json
from dstream.core.durations import format_us
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf, Narrow, union
from dstream.execution.engine import Scope
from dstream.execution.formats import ROWS
from dstream.graph import retained
from dstream.graph.batch import Batch
from dstream.graph.nodes import Node
from dstream.rdd.placement import UNKNOWN, united
from dstream.state.cache import CACHE

_RETAINED, _PACKED = "retained", "packed"


class WindowNode(Node):
    """Its saved value is `{"items", "shown_ms", "left_ms"}`, with the items that `retained` describes.

    The last slide showed the batches in `(left_ms, shown_ms]`. Those that are `placed` alike are joined partition by
    partition. With `deltas`, rows are pairs, and the output is only what changed since the last slide:
    `(key, (True, value))` for each that has entered the window, and `(key, (False, value))` for each that has left it.
    """

    role = "window"

    def __init__(self, parent: Node, length_ms: int, period_ms: int, *, deltas: bool = False) -> None:
        length, slide = format_us(length_ms * 1000), format_us(period_ms * 1000)
        super().__init__(f"window({length}, {slide})", [parent], period_ms)
        self.keeps = f"the batches of the last {length}"
        self.default_name, self.length_ms, self.deltas = f"window-{length}", length_ms, deltas

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        [arrived], name = inputs, batch.names[self]
        (items, shown_ms, left_ms), current = self._saved(batch), []
        if arrived is not None:
            placed = arrived.partitioner if isinstance(arrived.partitioner, str | None) else UNKNOWN
            retain = functools.partial(_retain, name, count := arrived.num_partitions, placed)
            current = [Narrow(f"retain {name}", count, ROWS, [arrived], retain, partitioner=placed).persist()]
            batch.forced.extend(current)
        if ripe := retained.ripe(items):
            batch.forced.append(Leaf(f"pack {name}", ROWS, [ripe], functools.partial(_pack, name)))
        if not batch.runs(self):
            return None
        between, edge_ms = functools.partial(retained.between, batch.info, items), batch.time_ms - self.length_ms
        if not self.deltas:
            return _read(name, between(edge_ms, batch.time_ms), current)
        entering = _read(name, between(max(edge_ms, shown_ms), batch.time_ms), current)
        leaving = _read(name, between(left_ms, min(edge_ms, shown_ms)), [])
        tagged = [rows.map("", functools.partial(_tag, tag)) for rows, tag in ((entering, True), (leaving, False))]
        return union(tagged, self.label)

    def save(self, batch: Batch, scope: Scope) -> Json:
        (before, shown_ms, left_ms), name = self._saved(batch), batch.names[self]
        items, edge_ms = list(before), batch.time_ms - self.length_ms
        for ripe, pack in scope.notes(_PACKED).get(name, ()):
            start = items.index(ripe[0])
            items[start : start + len(ripe)] = [pack]
        if reports := scope.notes(_RETAINED).get(name):
            (num_partitions, placed, _), files = reports[0], sorted(file for *_, file in reports if file)
            if files or not self.deltas:  # A plain window shows even empty partitions.
                items.append({"time_ms": batch.time_ms, "width": num_partitions, "placed": placed, "files": files})
        if batch.runs(self):
            shown_ms, left_ms = batch.time_ms, edge_ms
        items = [item for item in items if item["time_ms"] > (left_ms if self.deltas else edge_ms)]
        CACHE.discard(batch.info, set(retained.files_of(before)).difference(retained.files_of(items)))
        return {"items": items, "shown_ms": shown_ms, "left_ms": left_ms}

    def is_due(self, batch: Batch) -> bool:
        """At the end of a job, rows that no slide has shown yet keep it ticking."""
        items, shown_ms, _ = self._saved(batch)
        unshown = (item for item in items if item["time_ms"] > shown_ms)
        return batch.plan.flush and batch.plan.tick and any(map(retained.has_rows, unshown))

    def has_shown(self, batch: Batch) -> bool:
        """Whether it holds a batch that an earlier slide has shown."""
        items, shown_ms, _ = self._saved(batch)
        return any(retained.first_ms(item) <= shown_ms for item in items)

    def files(self, value: Json) -> list[str]:
        return retained.files_of(value["items"])

    def signature(self) -> Json:
        return {"length_ms": self.length_ms, "deltas": self.deltas}

    def incompatibility(self, saved: Json) -> str | None:
        if saved["deltas"] != self.deltas:
            return "has gained or lost an inverse function since its state was saved"
        if saved["length_ms"] < self.length_ms:
            return f"is now longer than the {format_us(saved['length_ms'] * 1000)} of batches that it has saved"
        return None

    def _saved(self, batch: Batch) -> tuple[list[Json], int, int]:
        if (value := batch.values.get(self)) is None:
            return [], batch.time_ms - 1, batch.time_ms - 1
        return value["items"], value["shown_ms"], value["left_ms"]


def _read(name: str, batches: list[Json], current: list[Dataset]) -> Dataset:
    datasets: list[Dataset] = []
    read = functools.partial(retained.read_rows, name)
    for kept in batches:
        files = {file[0]: file for file in kept["files"]}
        datasets.append(Leaf(f"retained {name}", ROWS, list(map(files.get, range(kept["width"]))), read))
        datasets[-1].partitioner = kept["placed"]
    joined = united([*datasets, *current])
    return joined if isinstance(joined, Dataset) else joined()


def _retain(name: str, num_partitions: int, placed: Any, task: Task, index: int, rows: Iterable[Any]) -> list[Any]:
    rows = list(rows)
    task.note(_RETAINED, name, (num_partitions, placed, retained.write_rows(task, index, rows) if rows else None))
    return rows


def _pack(name: str, task: Task, ripe: list[Json]) -> list[Any]:
    task.note(_PACKED, name, (ripe, retained.pack(task, ripe)))
    return []


def _tag(entering: bool, task: Task, index: int, rows: Iterable[Any]) -> Iterator[Any]:
    return ((key, (entering, value)) for key, value in rows)
