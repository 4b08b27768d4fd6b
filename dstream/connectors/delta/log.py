"""A Delta table's transaction log: its commits, and the snapshot that they add up to.

deltalake shows neither a commit's actions nor a file's deletion vector, and on a local disk each of its calls lists the
whole log. So the log is read here, and following it costs only what it has gained.
"""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core import codes
from dstream.core.storage import Storage

LOG = "_delta_log"

_HEAD_BYTES = 4096
_ENTRY = re.compile(
    r"(\d{20})(?P<checkpoint>\.checkpoint(?:\.\d{10}\.(?P<parts>\d{10})|\.[\w-]{36})?)?\.(json|parquet)"
)
_ROWS = re.compile(r'"numRecords": ?(\d+)')
_ADD = ("path", "size", "partitionValues", "modificationTime", "stats", "deletionVector")


class DataFile(NamedTuple):
    """`partition` is by physical column name, and `rows` is 0 if the log does not say."""

    path: str
    size: int
    rows: int
    time_ms: int
    partition: dict[str, str | None] | None
    deletion_vector: Json

    @classmethod
    def of(cls, action: Json) -> "DataFile":
        """From an `add`, a `remove` or a `cdc` action."""
        counted = _ROWS.search(action.get("stats") or "")
        return cls(
            unquote(action["path"]),
            action.get("size") or 1,
            int(counted[1]) if counted else 0,
            action.get("modificationTime") or 0,
            action.get("partitionValues"),
            action.get("deletionVector"),
        )


class Commit(NamedTuple):
    """One version's actions. Its `checksum` tells it from the same version of a table that has taken its place."""

    version: int
    checksum: int
    actions: list[Json]

    def of_kind(self, kind: str) -> list[Json]:
        return [action[kind] for action in self.actions if action.get(kind)]


class Snapshot:
    """A table as of `version`, which is -1 if there is none. `transactions` has the version of each application.

    It has no `files` unless they are asked for.
    """

    version: int
    checksum: int | None

    def __init__(self, storage: Storage, version: int | None = None, *, with_files: bool = True) -> None:
        self._storage, self._with_files = storage, with_files
        self._load(version)

    @property
    def configuration(self) -> dict[str, str]:
        """The table's properties."""
        return self.metadata.get("configuration") or {}

    def update(self) -> None:
        """Go to the newest version. If the log no longer has the one that was read last, it is all read again."""
        commits: list[Commit] = []
        while commit := read_commit(self._storage, self.version + 1 + len(commits)):
            commits.append(commit)
        if self.checksum is None or checksum_of(self._storage, self.version) != self.checksum:
            self._load(None)
            return
        for commit in commits:
            self._apply(commit.actions)
            self.version, self.checksum = commit.version, commit.checksum

    def _load(self, version: int | None) -> None:
        """Raises `FileNotFoundError` if the log lacks what makes up that version."""
        self.version, self.checksum = -1, None
        self.metadata: Json = {}
        self.protocol: Json = {}
        self.transactions: dict[str, int] = {}
        self.files: dict[str, DataFile] = {}
        entries = [found for name in self._storage.list(LOG) if (found := _ENTRY.fullmatch(name))]
        last = max((int(found[1]) for found in entries), default=-1) if version is None else version
        first, parts = _newest_checkpoint(found for found in entries if int(found[1]) <= last)
        for name in parts:
            self._apply(list(self._checkpoint(f"{LOG}/{name}")))
        checksum = checksum_of(self._storage, last) if first == last >= 0 else None
        for number in range(first + 1, last + 1):
            if (commit := read_commit(self._storage, number)) is None:
                raise FileNotFoundError(self._storage.path(commit_name(number)))
            self._apply(commit.actions)
            checksum = commit.checksum
        self.version, self.checksum = last, checksum

    def _checkpoint(self, name: str) -> Iterator[Json]:
        import pyarrow.parquet as pq

        data, kinds = self._storage.read(name), ["metaData", "protocol", "txn", "sidecar"]
        if name.endswith(".json"):
            actions = _parsed(self._storage, name, data)
        else:
            wanted = [*kinds, *(f"add.{field}" for field in _ADD if self._with_files)]
            rows = pq.ParquetFile(pa.BufferReader(data)).read(wanted, use_threads=False)
            actions = [
                {kind: action}
                for kind in rows.column_names
                for action in rows[kind].drop_null().to_pylist(maps_as_pydicts="strict")
            ]
        for action in actions:
            if sidecar := action.get("sidecar"):
                base = unquote(sidecar["path"]).rpartition("/")[2]
                yield from self._checkpoint(f"{LOG}/_sidecars/{base}") if self._with_files else ()
            elif not action.get("remove"):
                yield action

    def _apply(self, actions: list[Json]) -> None:
        """Removals come first, since a file whose deletion vector grows is both removed and added."""
        for action in actions if self._with_files else ():
            if removed := action.get("remove"):
                self.files.pop(unquote(removed["path"]), None)
        for action in actions:
            if self._with_files and action.get("add"):
                file = DataFile.of(action["add"])
                self.files[file.path] = file
            if transaction := action.get("txn"):
                self.transactions[transaction["appId"]] = transaction["version"]
            self.metadata = action.get("metaData") or self.metadata
            self.protocol = action.get("protocol") or self.protocol


def commit_name(version: int) -> str:
    return f"{LOG}/{version:020}.json"


def read_commit(storage: Storage, version: int) -> Commit | None:
    """That version, if the log has it."""
    data = storage.find(name := commit_name(version))
    return None if data is None else Commit(version, zlib.crc32(data[:_HEAD_BYTES]), _parsed(storage, name, data))


def checksum_of(storage: Storage, version: int) -> int | None:
    """A commit's `checksum`. Its first lines have a time and random names, so the rest need not be read."""
    try:
        return zlib.crc32(storage.read(commit_name(version), 0, _HEAD_BYTES))
    except FileNotFoundError:
        return None


def _parsed(storage: Storage, name: str, data: bytes) -> list[Any]:
    try:
        return [json.loads(line) for line in data.splitlines() if line.strip()]
    except ValueError as error:
        raise codes.READ_FAILED(f"{storage.url}/{name} is damaged: {error}.", "Restore it from a backup.") from None


def _newest_checkpoint(entries: Iterable[re.Match[str]]) -> tuple[int, list[str]]:
    """The version and the files of the newest one that has all its parts."""
    groups: dict[tuple[int, int, str], list[str]] = {}
    for found in (found for found in entries if found["checkpoint"]):
        parts = int(found["parts"] or 1)
        groups.setdefault((int(found[1]), parts, found["parts"] or found[0]), []).append(found[0])
    whole = ((version, names) for (version, parts, _), names in groups.items() if len(names) == parts)
    return max(whole, default=(-1, []))
