"""How much has been read of each file, kept for ever in the state store. These columns are the checkpoint's format."""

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


def look_up(task: Task, ledger: Json, names: Collection[str]) -> dict[str, Entry]:
    """The entries of those files that have one."""
    if not ledger or not names:
        return {}
    rows = _store(task, ledger).get(pa.table({"name": pa.array(map(os.fsencode, names), pa.binary())}))
    columns = (rows[name].to_pylist() for name in _LAYOUT.schema.names)
    return {os.fsdecode(name): Entry(*entry) for name, *entry in zip(*columns, strict=True)}


def record(task: Task, ledger: Json, entries: Mapping[str, Entry]) -> Json:
    """The ledger with these entries written."""
    if not entries:
        return ledger
    columns = [list(map(os.fsencode, entries)), *zip(*entries.values(), strict=True)]
    rows = pa.table([list(column) for column in columns], schema=_LAYOUT.schema)
    return _store(task, ledger).write(_LAYOUT.changes([rows])).to_json()


def files(ledger: Json) -> list[str]:
    """The checkpoint files that hold it."""
    return Manifest.from_json(ledger).files


def _store(task: Task, ledger: Json) -> Store:
    return Store(task, _LAYOUT, Manifest.from_json(ledger), merges_all=True)
