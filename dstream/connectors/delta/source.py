"""The source behind `deltaStream`: a snapshot, and then each commit, as a list of files that batches take in turn.

A position has the `table`'s id, the `version` that was begun last, and its `checksum`. While that version is partly
read, `at` is the file and the byte to go on from, and `snapshot` says whether the list is the table's or the commit's.
The versions up to `until` were found together, so the watermark waits for them all.

A commit's changes are its files of the change feed. If it has none, they are the rows of the files that it removed and
added, of which those that were only copied cancel. So the feed makes reading cheaper, and is never needed.
"""

import functools
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.connectors.delta.columns import Columns, check_protocol, conflict, difference
from dstream.connectors.delta.deletion_vectors import vector_file
from dstream.connectors.delta.log import Commit, DataFile, Snapshot, checksum_of, read_commit
from dstream.connectors.delta.reader import ADDED, FEED, FEED_ADDED, FEED_REMOVED, REMOVED, Part, Reader
from dstream.core import codes
from dstream.core.columns import DELETED
from dstream.core.errors import DStreamError, Unavailable
from dstream.core.settings import whole
from dstream.core.storage import Location, Storage
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf
from dstream.execution.formats import TABLES
from dstream.expr.schemas import check_names, parse_schema
from dstream.graph.contracts import EngineSource, Request, RequiredColumns, Slice
from dstream.graph.names import reset_command

_MOST_FILES = 2000
_VALUE_BYTES = 4
"""What a value counts for at least, since a file of values that repeat is far smaller than its rows."""

_OUTSIDE = re.compile(r"^/|^\w+:/|(^|/)\.\.(/|$)")

Files = list[tuple[DataFile, str]]


class DeltaSource(EngineSource):
    """Its columns are those that the table has when the job is built."""

    schema: pa.Schema

    def __init__(
        self, path: Location, options: Mapping[str, Any] | None, changes: bool, start: int | str | None, skips: bool
    ) -> None:
        if not (isinstance(changes, bool) and isinstance(skips, bool)) or (changes and skips):
            raise codes.INVALID_ARGUMENT("changes and skipChangeCommits are True or False, and only one can be True.")
        self._start = start if start in (None, "latest") else whole(start, 'startingVersion, if not "latest",', 0)
        self._storage, self._changes, self._skips = Storage(path, options), changes, skips
        self.origin = f"the Delta table {self._storage.url}"
        self._name = self.default_name = f"from-{posixpath.basename(self._storage.root)}"
        self._head: Snapshot | None = None
        self._latest: Json = None
        self._listed: tuple[Json, Files] = (None, [])
        head = self._look()
        if head.version < 0:
            raise codes.PATH_NOT_FOUND(
                f"there is no Delta table at {self._storage.url}.",
                "Check the path. If another job makes the table, start that one first.",
            )
        check_protocol(head.protocol, self.origin)
        self._columns, self._built_at = Columns.of(head.metadata, self.origin), head.version
        check_names(self._columns.logical.names)
        columns = parse_schema(self._columns.logical)
        self.schema = columns.append(pa.field(DELETED, pa.bool_())) if changes else columns

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_head": None, "_listed": (None, [])}

    def signature(self) -> Json:
        return {"changes": self._changes, "columns": self._columns.leaves}

    def incompatibility(self, saved: Json) -> str | None:
        if saved["changes"] != self._changes:
            return f"now has changes={self._changes}, so it must read {self.origin} from the start"
        change = (difference if self._changes else conflict)(saved["columns"], self._columns.leaves)
        return change and f"must read {self.origin} from the start, as that has {change}"

    def attach(self, name: str) -> None:
        self._name = name

    def open(self) -> None:
        self._listed = (None, [])

    def begin(self, position: Json, task: Task) -> None:
        head = self._look()
        if position is None and self._start == "latest":
            self._latest = self._position(head.version, head.checksum, None, snapshot=False)
        elif position is None and isinstance(self._start, int) and self._start > head.version + 1 - self._changes:
            raise codes.OFFSET_OUT_OF_RANGE(
                f"startingVersion is {self._start}, and the newest version of {self.origin} is {head.version}."
            )

    def plan(self, position: Json, request: Request) -> Slice | None:
        if request.stopping:
            return None
        head = self._look() if request.look or self._head is None else self._head
        first = position or self._first_position(head)
        self._check_history(first, head)
        continues = bool(position) and (first["at"] is not None or first["version"] < first["until"])
        to = first if continues else {**first, "until": head.version}
        parts: list[Json] = []
        size = left = 0
        while size < request.max_bytes and len(parts) < _MOST_FILES and (to["at"] or to["version"] < head.version):
            try:
                begun, files = self._next_files(to, request.task.batch.settings.max_batch_bytes)
            except DStreamError as error:
                if isinstance(error, Unavailable) or (to["version"], to["at"]) == (first["version"], first["at"]):
                    raise
                break  # What comes before the fault is committed first.
            total, room = self._weight_from(files, *begun["at"]), request.max_bytes - size
            if parts and total > room:
                break
            is_whole = begun.pop("whole", False)
            taken, at = self._take(files, begun["at"], total if is_whole else room, len(files) * is_whole)
            left = self._weight_from(files, *at) if at else 0
            to, parts, size = {**begun, "at": at}, parts + taken, size + total - left
            if at:
                break
        if position and (to["version"], to["at"]) == (first["version"], first["at"]):
            return None
        each = max(1, size // max(1, to["version"] - first["version"]))
        backlog = left + each * (head.version - to["version"])
        return Slice({"parts": parts, "to": to}, size, backlog, continues)

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        parts = [Part(DataFile(*file), kind, start, end, (start, end)) for file, kind, start, end in range["parts"]]
        weights = [self._weight(part.file, part.end - part.start) for part in parts]
        reader = Reader(self._storage, self._columns, self.schema, columns)
        read = functools.partial(_read, reader, self.describe(range), self._remedy)
        return Leaf("deltaStream", TABLES, _shares(parts, weights, num_partitions(sum(weights))), read)

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return range["to"]

    def describe(self, range: Json) -> str:
        return f"{self.origin} up to version {range['to']['version']}"

    @property
    def _remedy(self) -> str:
        """For input that cannot be followed from where the job is."""
        reset = reset_command(self._name)
        if self._changes:
            return f"To read the table as it stands, and correct the job's tables, leave out startingVersion: {reset}"
        return (
            "To read the table as it stands, start with a new checkpoint and empty outputs, and no startingVersion. "
            f'To go on with only what is appended from now on, pass startingVersion="latest", and run: {reset}'
        )

    def _look(self) -> Snapshot:
        try:
            if self._head is None:
                self._head = Snapshot(self._storage, with_files=False)
            else:
                self._head.update()
        except FileNotFoundError as error:
            self._head = None
            raise codes.READ_FAILED(f"the log of {self.origin} lacks {error}.", "Restore it from a backup.") from None
        return self._head

    def _position(self, version: int, checksum: int | None, at: Json, *, snapshot: bool) -> Json:
        assert self._head is not None
        known = {"table": self._head.metadata.get("id"), "version": version, "checksum": checksum}
        return {**known, "at": at, "snapshot": snapshot, "until": self._head.version}

    def _first_position(self, head: Snapshot) -> Json:
        """An updating stream always begins with a snapshot, since later commits retract its rows."""
        if self._start == "latest" and not self._changes:
            return self._latest
        version = self._start if isinstance(self._start, int) else head.version
        if self._changes or self._start is None:
            return self._position(version, checksum_of(self._storage, version), [0, 0], snapshot=True)
        if version <= head.version:
            self._snapshot(version, with_files=False)
        return self._position(version - 1, None, None, snapshot=False)

    def _check_history(self, position: Json, head: Snapshot) -> None:
        version, checksum = position["version"], position["checksum"]
        if head.metadata.get("id") != position["table"]:
            fault = "has been dropped" if head.version < 0 else "has been replaced by another table"
        elif head.version < version or (
            checksum is not None
            and (head.checksum if head.version == version else checksum_of(self._storage, version))
            not in (checksum, None)
        ):
            fault = f"no longer has the version {version} that was read, and seems to be restored from a backup"
        else:
            return
        raise codes.HISTORY_MISSING(f"{self.origin} {fault}.", self._remedy)

    def _next_files(self, position: Json, most_bytes: int) -> tuple[Json, Files]:
        """The position within the version to read next, and that version's files.

        A commit that retracts rows is taken `whole` if any batch may be so large. If not, its retractions come first,
        so that the stream never holds a row's old and new version at once.
        """
        version, key = position["version"], [position[name] for name in ("version", "checksum", "snapshot")]
        if position["at"] and self._listed[0] == key:
            return position, self._listed[1]
        if position["at"] and position["snapshot"]:
            found = self._snapshot(version, with_files=True).files.values()
            files = [(file, ADDED) for file in sorted(found, key=lambda file: (file.time_ms, file.path))]
        else:
            version += position["at"] is None
            if (commit := read_commit(self._storage, version)) is None:
                raise self._cleaned(version)
            files = self._changed_files(commit)
            retracts = any(kind != ADDED for _, kind in files)
            is_whole = retracts and not position["at"] and self._weight_from(files, 0, 0) <= most_bytes
            if not is_whole and files and files[0][1] == FEED:
                files = [(file, kind) for kind in (FEED_REMOVED, FEED_ADDED) for file, _ in files]
            begun = {"version": version, "checksum": commit.checksum, "snapshot": False, "at": position["at"] or [0, 0]}
            position = {**position, **begun, **({"whole": True} if is_whole else {})}
        self._check_files(files)
        if "whole" not in position:
            self._listed = ([position[name] for name in ("version", "checksum", "snapshot")], files)
        return position, files

    def _snapshot(self, version: int, *, with_files: bool) -> Snapshot:
        try:
            snapshot = Snapshot(self._storage, version, with_files=with_files)
        except FileNotFoundError:
            raise self._cleaned(version) from None
        check_protocol(snapshot.protocol, self.origin)
        self._check_schema(snapshot.metadata, version)
        return snapshot

    def _changed_files(self, commit: Commit) -> Files:
        added, removed = (
            [DataFile.of(action) for action in commit.of_kind(kind) if action["dataChange"]]
            for kind in ("add", "remove")
        )
        feed = [DataFile.of(action) for action in commit.of_kind("cdc")]
        if removed and not (self._changes or self._skips):
            operation = next((info.get("operation") for info in commit.of_kind("commitInfo")), None) or "a write"
            raise codes.TABLE_CHANGED(
                f"version {commit.version} of {self.origin} deletes or updates rows ({operation}), "
                "and this stream only appends.",
                "To follow such changes, pass changes=True, and start with a new checkpoint and empty outputs: the "
                "stream then updates, and begins with the table as it stands. To leave out such commits whole, and go "
                "on from this checkpoint, pass skipChangeCommits=True.",
            )
        for protocol in commit.of_kind("protocol"):
            check_protocol(protocol, self.origin)
        for metadata in commit.of_kind("metaData"):
            self._check_schema(metadata, commit.version)
        if not self._changes:
            return [] if removed else [(file, ADDED) for file in added]
        copied = [*((file, REMOVED) for file in removed), *((file, ADDED) for file in added)]
        return [(file, FEED) for file in feed] or copied

    def _check_schema(self, metadata: Json, version: int) -> None:
        theirs, ours = Columns.of(metadata, self.origin).leaves, self._columns.leaves
        if version > self._built_at and (change := difference(ours, theirs)):
            is_fatal = self._changes or conflict(ours, theirs)
            raise codes.SCHEMA_MISMATCH(
                f"{self.origin} has {change} by version {version}.",
                self._remedy if is_fatal else "Start the job again. It then goes on with the table's new columns.",
            )
        if change := conflict(theirs, ours):
            raise codes.SCHEMA_MISMATCH(f"{self.origin} has {change} since version {version}.", self._remedy)

    def _check_files(self, files: Files) -> None:
        for file, _ in files:
            for path in filter(None, [file.path, file.deletion_vector and vector_file(file.deletion_vector)]):
                if _OUTSIDE.search(path):
                    raise codes.UNSUPPORTED_FEATURE(
                        f"{self.origin} has files outside its folder, as a shallow clone does.",
                        "Read the original table, or a deep clone.",
                    )
            if file.partition is None and self._columns.is_partitioned:
                raise codes.HISTORY_MISSING(f"the log of {self.origin} has no partition for {file.path}.", self._remedy)

    def _cleaned(self, version: int) -> DStreamError:
        return codes.HISTORY_MISSING(
            f"version {version} of {self.origin} is yet to be read, and has been cleaned from its log, "
            "as happens after delta.logRetentionDuration.",
            self._remedy,
        )

    def _weight(self, file: DataFile, size: int) -> int:
        """What so many of a file's bytes count for."""
        return size * max(file.size, file.rows * len(self.schema) * _VALUE_BYTES) // file.size

    def _weight_from(self, files: Files, index: int, offset: int) -> int:
        total = sum(self._weight(file, file.size) for file, _ in files[index:])
        return total - self._weight(files[index][0], offset) if offset else total

    def _take(self, files: Files, start: list[int], room: int, least: int) -> tuple[list[Json], Json]:
        """The parts that fit in `room`, and where the rest begins. Only a file that fills a batch alone is cut."""
        (index, offset), parts = start, list[Json]()
        for at in range(index, len(files)):
            file, kind = files[at]
            weight = self._weight(file, file.size - offset)
            if len(parts) >= max(least, _MOST_FILES) or (parts and weight > room):
                return parts, [at, 0]
            end = file.size if weight <= room else offset + max(1, (file.size - offset) * room // weight)
            parts.append([list(file), kind, offset, end])
            if end < file.size:
                return parts, [at, end]
            offset, room = 0, room - weight
        return parts, None


def _shares(parts: Sequence[Part], weights: Sequence[int], count: int) -> list[list[Part]]:
    """The parts in order, as up to `count` partitions of about one size. A large part is shared among several."""
    shares: dict[int, list[Part]] = {}
    before, total = 0, sum(weights)
    for part, weight in zip(parts, weights, strict=True):
        cuts, size = max(1, round(weight * count / total)), part.end - part.start
        for cut in range(cuts):
            share = (part.start + size * cut // cuts, part.start + size * (cut + 1) // cuts)
            middle = before + weight * (2 * cut + 1) // (2 * cuts)
            shares.setdefault(middle * count // total, []).append(part._replace(share=share))
        before += weight
    return list(shares.values()) or [[]]


def _read(reader: Reader, origin: str, remedy: str, task: Task, parts: Sequence[Part]) -> pa.Table:
    task.origin = origin
    try:
        return reader.read(parts)
    except FileNotFoundError as error:
        raise codes.HISTORY_MISSING(
            f"{reader.storage.url}/{error} is yet to be read, and has been deleted, as by a VACUUM.", remedy
        ) from None
