"""The batches that a window keeps in the checkpoint, as a list that stays short however long the window is.

An item of the list, oldest first, is a batch or a pack:

- A batch is `{"time_ms", "width", "placed", "files"}`. A file is `[partition, name, crc32, start, end]`.
- A pack is `{"first_ms", "time_ms", "level", "size", "index", "data"}`, and stands for 16 items of the level below.
  `index` is the `[name, crc32]` of a JSON list of its batches, whose rows are all in the file `data`, if there are any.

Packing is compaction. Packs are limited in size, so large batches are never written twice.
"""

import bisect
import json
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core import pickles
from dstream.core.saved_code import in_step
from dstream.core.task import BatchInfo, Task
from dstream.execution.formats import ROWS
from dstream.state.cache import CACHE

_TOGETHER = 16
_PACK_BYTES = 16 << 20


def write_rows(task: Task, partition: int, rows: list[Any]) -> Json:
    """Keep one partition of a batch, and return its file."""
    data = ROWS.encode(rows)
    return [partition, *CACHE.write(task, "pickle", pa.py_buffer(data), memoryview), 0, len(data)]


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


def has_rows(item: Json) -> bool:
    """Whether any of an item's batches has rows."""
    return bool(item.get("data") or item.get("files"))


def files_of(items: Iterable[Json]) -> list[str]:
    """The checkpoint files that some items need."""
    names = []
    for item in items:
        names += [item["index"][0], item["data"]] if "index" in item else [file[1] for file in item["files"]]
    return [name for name in names if name]


def ripe(items: list[Json]) -> list[Json]:
    """The neighbours that should be packed now, if any. Those too far back were found too large before."""
    if len(items) >= 2 * _TOGETHER:
        for start in range(max(0, len(items) - 4 * _TOGETHER), len(items) - _TOGETHER + 1):
            run = items[start : start + _TOGETHER]
            if len({item.get("level", 0) for item in run}) == 1 and sum(map(_size, run)) <= _PACK_BYTES:
                return run
    return []


def pack(task: Task, items: list[Json]) -> Json:
    """Write the pack that stands for `items`."""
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
