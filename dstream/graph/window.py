"""The node that retains a DStream's recent batches, as files that each commit names.

The window at time `t` is the batches in `(t - length, t]`. They are read back at each slide that needs them.

They are saved as a list that stays short however long the window is.
An item of the list, oldest first, is a batch or a pack:

- A batch is `{"time_ms", "width", "placed", "files"}`. A file is `[partition, name, crc32, start, end]`.
- A pack is `{"first_ms", "time_ms", "level", "size", "index", "data"}`, and stands for 16 items of the level below.
  `index` is the `[name, crc32]` of a JSON list of its batches, whose rows are all in the file `data`, if there are any.

Packing is compaction. Packs are limited in size, so large batches are never written twice.
"""

import bisect
import functools
import json
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core import pickles
from dstream.core.durations import format_us
from dstream.core.saved_code import in_step
from dstream.core.task import BatchInfo, Task
from dstream.execution.dataset import Dataset, Leaf, Narrow, union
from dstream.execution.engine import Scope
from dstream.execution.formats import ROWS
from dstream.graph.batch import Batch
from dstream.graph.nodes import Node
from dstream.rdd.placement import UNKNOWN, united
from dstream.state.cache import CACHE

_RETAINED, _PACKED = "retained", "packed"
_TOGETHER = 16
_PACK_BYTES = 16 << 20


class WindowNode(Node):
    """Its saved value is `{"items", "shown_ms", "left_ms"}`, with the items that are described above.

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
        if ripe := ripe_items(items):
            batch.forced.append(Leaf(f"pack {name}", ROWS, [ripe], functools.partial(_pack, name)))
        if not batch.runs(self):
            return None
        within, edge_ms = functools.partial(between, batch.info, items), batch.time_ms - self.length_ms
        if not self.deltas:
            return _read(name, within(edge_ms, batch.time_ms), current)
        entering = _read(name, within(max(edge_ms, shown_ms), batch.time_ms), current)
        leaving = _read(name, within(left_ms, min(edge_ms, shown_ms)), [])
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
        CACHE.discard(batch.info, set(files_of(before)).difference(files_of(items)))
        return {"items": items, "shown_ms": shown_ms, "left_ms": left_ms}

    def is_due(self, batch: Batch) -> bool:
        """At the end of a job, rows that no slide has shown yet keep it ticking."""
        items, shown_ms, _ = self._saved(batch)
        unshown = (item for item in items if item["time_ms"] > shown_ms)
        return batch.plan.flush and batch.plan.tick and any(item.get("data") or item.get("files") for item in unshown)

    def has_shown(self, batch: Batch) -> bool:
        """Whether it holds a batch that an earlier slide has shown."""
        items, shown_ms, _ = self._saved(batch)
        return any(first_ms(item) <= shown_ms for item in items)

    def files(self, value: Json) -> list[str]:
        return files_of(value["items"])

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
    read = functools.partial(read_rows, name)
    for kept in batches:
        files = {file[0]: file for file in kept["files"]}
        datasets.append(Leaf(f"retained {name}", ROWS, list(map(files.get, range(kept["width"]))), read))
        datasets[-1].partitioner = kept["placed"]
    joined = united([*datasets, *current])
    return joined if isinstance(joined, Dataset) else joined()


def _retain(name: str, num_partitions: int, placed: Any, task: Task, index: int, rows: Iterable[Any]) -> list[Any]:
    rows, file = list(rows), None
    if rows:
        data = ROWS.encode(rows)
        file = [index, *CACHE.write(task, "pickle", pa.py_buffer(data), memoryview), 0, len(data)]
    task.note(_RETAINED, name, (num_partitions, placed, file))
    return rows


def _pack(name: str, task: Task, ripe: list[Json]) -> list[Any]:
    task.note(_PACKED, name, (ripe, write_pack(task, ripe)))
    return []


def _tag(entering: bool, task: Task, index: int, rows: Iterable[Any]) -> Iterator[Any]:
    return ((key, (entering, value)) for key, value in rows)


def read_rows(step: str, task: Task, file: Json) -> Iterator[Any]:
    """The rows of one of a step's files; none for `None`."""
    with in_step(step):
        return iter(() if file is None else pickles.loads_saved(_bytes(task, file)))


def between(info: BatchInfo, items: list[Json], after_ms: int, last_ms: int) -> list[Json]:
    """The batches whose times are in `(after_ms, last_ms]`."""
    found: list[Json] = []
    for item in items:
        if after_ms < item["time_ms"] and first_ms(item) <= last_ms:
            batches, time_of = _batches(info, item), operator.itemgetter("time_ms")
            start, end = (bisect.bisect_right(batches, time_ms, key=time_of) for time_ms in (after_ms, last_ms))
            found += batches[start:end]
    return found


def first_ms(item: Json) -> int:
    """The time of an item's first batch. `time_ms` is that of its last."""
    return item.get("first_ms", item["time_ms"])


def files_of(items: Iterable[Json]) -> list[str]:
    """The checkpoint files that some items need."""
    names = []
    for item in items:
        names += [item["index"][0], item["data"]] if "index" in item else [file[1] for file in item["files"]]
    return [name for name in names if name]


def ripe_items(items: list[Json]) -> list[Json]:
    """The neighbours that should be packed now, if any. Those too far back were found too large before."""
    if len(items) >= 2 * _TOGETHER:
        for start in range(max(0, len(items) - 4 * _TOGETHER), len(items) - _TOGETHER + 1):
            run = items[start : start + _TOGETHER]
            if len({item.get("level", 0) for item in run}) == 1 and sum(map(_size, run)) <= _PACK_BYTES:
                return run
    return []


def write_pack(task: Task, items: list[Json]) -> Json:
    batches = [batch for item in items for batch in _batches(task.batch, item)]
    data = b"".join(_bytes(task, file) for batch in batches for file in batch["files"])
    name, crc32 = CACHE.write(task, "pickles", pa.py_buffer(data), memoryview) if data else (None, 0)
    moved, at = [], 0
    for batch in batches:
        files = [[partition, name, crc32, at, at := at + end - start] for partition, *_, start, end in batch["files"]]
        moved.append({**batch, "files": files})
    index = json.dumps(moved, separators=(",", ":")).encode()
    return {
        "first_ms": first_ms(items[0]),
        "time_ms": items[-1]["time_ms"],
        "level": items[0].get("level", 0) + 1,
        "size": len(data) + len(index),
        "index": list(CACHE.write(task, "json", pa.py_buffer(index), _parse)),
        "data": name,
    }


def _batches(info: BatchInfo, item: Json) -> list[Json]:
    return CACHE.read(info, *item["index"], _parse) if "index" in item else [item]  # type: ignore[call-arg]


def _size(item: Json) -> int:
    return item["size"] if "index" in item else sum(end - start for *_, start, end in item["files"])


def _bytes(task: Task, file: Json) -> Any:
    _, name, crc32, start, end = file
    return CACHE.read(task.batch, name, crc32, memoryview)[start:end]


def _parse(index: pa.Buffer) -> Json:
    return json.loads(index.to_pybytes())
