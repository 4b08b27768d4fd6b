"""How much has been read of each file, kept for ever. These columns are the checkpoint's format.

The ledger is two parts of a source's position: `ledger`, a manifest of the state store, and `recent`, the newest few
entries by name. Those spare most batches a file of their own. An entry moves to a file's new name when it is rotated.
One whose name has gone to another file, while its own was not to be found, is kept under a `former` name.
"""

import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.connectors.files.listing import Stat
from dstream.core.task import Task
from dstream.state.layout import Layout
from dstream.state.manifest import Manifest
from dstream.state.store import Store


class Entry(NamedTuple):
    """What had been read of a file when it had this `size` and `stamp`.

    `offset` of `length` has been read, in the reader's own unit: unpacked bytes, or row groups. That came from the
    first `span` stored bytes, which have the `fingerprint`. The last record read may have been `unterminated`.
    The file has been seen to grow if it has `grown`.

    The rest came with format 3. `inode` and `birth` tell a local file wherever it is moved. `crc` is that of the first
    `checked` unpacked bytes, `samples` stand for a few of the records read, and `batch` wrote the entry.
    """

    size: int
    stamp: str
    offset: int
    length: int
    span: int
    fingerprint: str
    unterminated: bool
    grown: bool
    inode: int = 0
    birth: int = 0
    checked: int = 0
    crc: int = 0
    samples: str = ""
    batch: int = 0

    def is_of(self, stat: Stat) -> bool:
        """Whether the file looks as it did."""
        return (self.size, self.stamp) == (stat.size, str(stat.stamp)) and self.inode in (0, stat.inode)


_TYPES = {int: pa.int64(), str: pa.string(), bool: pa.bool_()}
_LAYOUT = Layout(
    pa.schema([("name", pa.binary()), *((name, _TYPES[kind]) for name, kind in Entry.__annotations__.items())]),
    keys=("name",),
)
_MOST_RECENT = 16


def former(name: str, entry: Entry) -> str:
    """The key of an entry whose name another file has taken. No file can have it."""
    return f"{name}\0{entry.batch}"


def name_of(key: str) -> str:
    """The name that an entry's file had."""
    return key.partition("\0")[0]


def look_up(task: Task, position: Json, names: Collection[str]) -> dict[str, Entry]:
    """The entries of those files that have one."""
    runs, recent = _parts(position)
    recent = {name: entry for name, entry in recent.items() if name in names}
    if not runs or len(recent) == len(names):
        return _overlaid({}, recent)
    return _overlaid(_entries(_store(task, runs).get(pa.table({"name": _keys(names)}))), recent)


def unlisted(task: Task, position: Json, listed: Mapping[str, Stat], newest: int) -> dict[str, Entry]:
    """Of the entries whose names are not listed, the `newest` few, and all whose files may have other names now."""
    runs, recent = _parts(position)
    recent = {name: entry for name, entry in recent.items() if name not in listed}
    if not runs:
        return _overlaid({}, recent)
    rows = _store(task, runs).scan()
    rows = rows.filter(pc.invert(pc.is_in(rows["name"], _keys(listed)))).sort_by([("batch", "descending")])
    inodes = pa.array([stat.inode for stat in listed.values() if stat.inode], pa.int64())
    stamps = pa.array([str(stat.stamp) for stat in listed.values()] if len(rows) > newest else [], pa.string())
    older = rows[newest:]
    older = older.filter(pc.or_(pc.is_in(older["inode"], inodes), pc.is_in(older["stamp"], stamps)))
    return _overlaid(_entries(pa.concat_tables([rows[:newest], older])), recent)


def record(task: Task, position: Json, entries: Mapping[str, Entry | None]) -> Json:
    """The ledger's parts with these entries written, or removed."""
    runs, recent = _parts(position)
    recent = recent | {name: entry and list(entry) for name, entry in entries.items()}
    if len(recent) <= _MOST_RECENT:
        return {"ledger": runs, "recent": recent}
    kept = _overlaid({}, recent)
    rows = pa.Table.from_pylist([{"name": os.fsencode(n), **e._asdict()} for n, e in kept.items()], _LAYOUT.schema)
    changes = _LAYOUT.changes([rows], [pa.table({"name": _keys(recent.keys() - kept.keys())})])
    return {"ledger": _store(task, runs).write(changes).to_json(), "recent": {}}


def files(position: Json) -> list[str]:
    """The checkpoint files that hold it."""
    return Manifest.from_json(position["ledger"]).files


def _parts(position: Json) -> tuple[Json, dict[str, Json]]:
    """Format 1 has no `recent`."""
    return (position["ledger"], position.get("recent", {})) if position else ([], {})


def _keys(names: Collection[str]) -> pa.Array:
    return pa.array(map(os.fsencode, names), pa.binary())


def _entries(rows: pa.Table) -> dict[str, Entry]:
    """Runs of earlier formats lack the columns that have a default."""
    defaults = Entry._field_defaults
    columns = (pc.fill_null(rows[n], defaults[n]) if n in defaults else rows[n] for n in _LAYOUT.schema.names)
    return {os.fsdecode(name): Entry(*entry) for name, *entry in zip(*(c.to_pylist() for c in columns), strict=True)}


def _overlaid(entries: dict[str, Entry], recent: Mapping[str, Json]) -> dict[str, Entry]:
    """A recent entry that is null has been removed."""
    merged = entries | {name: entry and Entry(*entry) for name, entry in recent.items()}
    return {name: entry for name, entry in merged.items() if entry}


def _store(task: Task, runs: Json) -> Store:
    return Store(task, _LAYOUT, Manifest.from_json(runs), merges_all=True)
