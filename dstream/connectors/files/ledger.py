"""How much has been read of each file, kept for ever. These columns are the checkpoint's format.

The ledger is two parts of a source's position: `ledger`, a manifest of the state store, and `recent`, the newest few
entries by name. Those spare most batches a file of their own.
"""

import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.task import Task
from dstream.state.layout import Layout
from dstream.state.manifest import Manifest
from dstream.state.store import Store


class Entry(NamedTuple):
    """What had been read of a file when it had this `size` and `stamp`.

    `offset` of `length` has been read, in the reader's own unit: unpacked bytes, or row groups. That came from the
    first `span` stored bytes, which have the `fingerprint`. The last record read may have been `unterminated`.
    The file has been seen to grow if it has `grown`.
    """

    size: int
    stamp: str
    offset: int
    length: int
    span: int
    fingerprint: str
    unterminated: bool
    grown: bool


_TYPES = {int: pa.int64(), str: pa.string(), bool: pa.bool_()}
_LAYOUT = Layout(
    pa.schema([("name", pa.binary()), *((name, _TYPES[kind]) for name, kind in Entry.__annotations__.items())]),
    keys=("name",),
)
_MOST_RECENT = 16


def look_up(task: Task, position: Json, names: Collection[str]) -> dict[str, Entry]:
    """The entries of those files that have one."""
    runs, recent = _parts(position)
    found = {name: Entry(*entry) for name, entry in recent.items() if name in names}
    if not runs or len(found) == len(names):
        return found
    rows = _store(task, runs).get(pa.table({"name": pa.array(map(os.fsencode, names), pa.binary())}))
    columns = (rows[name].to_pylist() for name in _LAYOUT.schema.names)
    return {os.fsdecode(name): Entry(*entry) for name, *entry in zip(*columns, strict=True)} | found


def record(task: Task, position: Json, entries: Mapping[str, Entry]) -> Json:
    """The ledger's parts with these entries written."""
    runs, recent = _parts(position)
    recent = recent | {name: list(entry) for name, entry in entries.items()}
    if len(recent) <= _MOST_RECENT:
        return {"ledger": runs, "recent": recent}
    columns = [list(map(os.fsencode, recent)), *zip(*recent.values(), strict=True)]
    rows = pa.table([list(column) for column in columns], schema=_LAYOUT.schema)
    return {"ledger": _store(task, runs).write(_LAYOUT.changes([rows])).to_json(), "recent": {}}


def files(position: Json) -> list[str]:
    """The checkpoint files that hold it."""
    return Manifest.from_json(position["ledger"]).files


def _parts(position: Json) -> tuple[Json, dict[str, Json]]:
    """Format 1 has no `recent`."""
    return (position["ledger"], position.get("recent", {})) if position else ([], {})


def _store(task: Task, runs: Json) -> Store:
    return Store(task, _LAYOUT, Manifest.from_json(runs), merges_all=True)
