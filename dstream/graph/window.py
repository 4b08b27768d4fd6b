"""The node that retains a DStream's recent batches, as files that each commit names.

The window at time `t` is the batches in `(t - length, t]`. A batch is written once, and read back at each slide.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.durations import format_us
from dstream.core.task import Task
from dstream.dataset.dataset import BY_HASH, Dataset, Leaf, Narrow, union
from dstream.dataset.engine import Scope
from dstream.dataset.formats import ROWS
from dstream.dataset.rdd.placement import united
from dstream.graph.batch import Batch
from dstream.graph.nodes import Node
from dstream.state.cache import CACHE

_RETAINED = "retained"
_BY_FUNCTION = "function"


class Window(Node):
    """Its saved value lists batches as `{"time_ms", "width", "placed", "files", "entered"}`.

    A file is `[partition, name, crc32]`. Batches that are `placed` alike are joined partition by partition.
    With `deltas`, rows are pairs, and the output is only what changed since the last slide: `(key, (True, value))` for
    each that has entered the window, and `(key, (False, value))` for each that has left it.
    """

    role = "window"

    def __init__(self, parent: Node, length_ms: int, period_ms: int, *, deltas: bool = False) -> None:
        length, slide = format_us(length_ms * 1000), format_us(period_ms * 1000)
        super().__init__(f"window({length}, {slide})", [parent], period_ms)
        self.base, self.length_ms, self.deltas = f"window-{length}", length_ms, deltas

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        [arrived], name = inputs, batch.names[self]
        kept, current = batch.values.get(self) or [], []
        if arrived is not None:
            placed = arrived.partitioner if arrived.partitioner in (None, BY_HASH) else _BY_FUNCTION
            retain = functools.partial(_retain, name, arrived.width, placed)
            current = [Narrow(f"retain {name}", arrived.width, ROWS, [arrived], retain, partitioner=placed).hold()]
            batch.forced.extend(current)
        if not batch.runs(self):
            return None
        inside = [entry for entry in kept if self._is_inside(entry, batch)]
        if not self.deltas:
            return _read(name, inside, current)
        entering = _read(name, [entry for entry in inside if not entry["entered"]], current)
        leaving = _read(name, [entry for entry in kept if entry["entered"] and not self._is_inside(entry, batch)], [])
        return union(
            [entering.map("", functools.partial(_tag, True)), leaving.map("", functools.partial(_tag, False))],
            self.label,
        )

    def save(self, batch: Batch, scope: Scope) -> Json:
        kept = list(batch.values.get(self) or [])
        if reports := scope.notes(_RETAINED).get(batch.names[self]):
            (width, placed, _), files = reports[0], sorted(file for *_, file in reports if file)
            entry = {"time_ms": batch.time_ms, "width": width, "placed": placed, "files": files, "entered": False}
            kept += [entry] if files or not self.deltas else []  # A plain window shows even empty partitions.
        CACHE.discard(batch.info, self.files([entry for entry in kept if not self._is_inside(entry, batch)]))
        if batch.runs(self):
            return [{**entry, "entered": True} for entry in kept if self._is_inside(entry, batch)]
        return [entry for entry in kept if entry["entered"] or self._is_inside(entry, batch)]

    def is_due(self, batch: Batch) -> bool:
        """At the end of a job, rows that no slide has shown yet keep it ticking."""
        return (
            batch.plan.flush
            and batch.plan.tick
            and any(e["files"] and not e["entered"] for e in batch.values.get(self) or [])
        )

    def files(self, value: Json) -> list[str]:
        return [name for entry in value for _, name, _ in entry["files"]]

    def signature(self) -> Json:
        return {"length_ms": self.length_ms, "deltas": self.deltas}

    def misfit(self, saved: Json) -> str | None:
        if saved["deltas"] != self.deltas:
            return "has gained or lost an inverse function since its state was saved"
        if saved["length_ms"] < self.length_ms:
            return f"is now longer than the {format_us(saved['length_ms'] * 1000)} of batches that it has saved"
        return None

    def _is_inside(self, entry: Json, batch: Batch) -> bool:
        return entry["time_ms"] > batch.time_ms - self.length_ms


def _read(name: str, entries: list[Json], current: list[Dataset]) -> Dataset:
    datasets: list[Dataset] = []
    for entry in entries:
        files = {partition: (file, crc32) for partition, file, crc32 in entry["files"]}
        datasets.append(Leaf(f"retained {name}", ROWS, [files.get(at) for at in range(entry["width"])], _load))
        datasets[-1].partitioner = entry["placed"]
    joined = united([*datasets, *current])
    return joined if isinstance(joined, Dataset) else joined()


def _load(task: Task, part: tuple[str, int] | None) -> Iterator[Any]:
    return iter(()) if part is None else ROWS.decode(CACHE.read(task.batch, *part, memoryview))


def _retain(name: str, width: int, placed: Any, task: Task, index: int, rows: Iterable[Any]) -> list[Any]:
    rows = list(rows)
    file = [index, *CACHE.write(task, "pickle", pa.py_buffer(ROWS.encode(rows)), memoryview)] if rows else None
    task.note(_RETAINED, name, (width, placed, file))
    return rows


def _tag(entering: bool, task: Task, index: int, rows: Iterable[Any]) -> Iterator[Any]:
    return ((key, (entering, value)) for key, value in rows)
