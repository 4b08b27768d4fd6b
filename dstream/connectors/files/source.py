"""The source that watches a path. The planner fixes a range's pieces; here they are dealt to tasks and read.

A task checks each file against the plan's fingerprint after reading it, so a range gives the same rows or an error.
If the file has been rotated since the plan, the task finds it under its new name.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.connectors.files import ledger
from dstream.connectors.files.content import Changed
from dstream.connectors.files.files import Files, Opened, relocate
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.planner import Planner
from dstream.connectors.files.reader import ParsedRows, Piece, Reader
from dstream.core.messages import count, log
from dstream.core.task import Task
from dstream.graph.contracts import EngineSource, Request, Slice
from dstream.graph.rejects import reject, warn
from dstream.graph.source import READ

_MOST_MOVES = 5


class Share(NamedTuple):
    """The pieces of one file that one task reads."""

    name: str
    entry: Entry
    pieces: list[Piece]


class FileSource(EngineSource):
    """All but `read`, which gives tables or Python rows."""

    def __init__(self, files: Files, max_files: int | None = None, settle_ms: int | None = None) -> None:
        self._files, self._planner = files, Planner(files, max_files, settle_ms)
        self.default_name, self.origin = f"files-{files.watched.title}", files.watched.url
        self.storage = files.watched.storage

    def signature(self) -> Json:
        return {"format": self._files.reader_type.format}

    def incompatibility(self, saved: Json) -> str | None:
        now = self._files.reader_type.format
        return (
            None if saved["format"] == now else f"now reads its files as {now}, and has read them as {saved['format']}"
        )

    def open(self) -> None:
        self._planner.forget()

    def plan(self, position: Json, request: Request) -> Slice | None:
        return None if request.stopping else self._planner.plan(position, request)

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        sums = [value for channel, _, value in task.notes if channel == READ]
        return self._planner.advance(position, range, task, sums)

    def waiting_since(self) -> int | None:
        return self._planner.waiting.since()

    def is_drained(self, position: Json) -> bool:
        return position is not None and self._planner.is_drained(position)

    def files(self, position: Json) -> list[str]:
        return [*ledger.files(position), *(position["cohort"] or [])[:1]]

    def describe(self, range: Json) -> str:
        return describe(self._files, range["files"]) or f"renamed files at {self.origin}"

    def _partition(self, range: Json, num_partitions: Callable[[int], int]) -> list[list[Share]]:
        """The range in order, as at least one partition, each of about the same size."""
        pieces: list[tuple[str, Entry, Piece]] = []
        for name, entry, planned in range["files"]:
            if self._files.watched.skips(name):
                log.warning("%s was planned, and is skipped as skipFiles asks", self._files.watched.label(name))
            else:
                pieces += [(name, Entry(*entry), Piece(*piece)) for piece in planned]
        total = sum(piece.size for _, _, piece in pieces)
        parts, partitioned, before = min(num_partitions(total), len(pieces)), dict[int, list[Share]](), 0
        for name, entry, piece in pieces:
            shares = partitioned.setdefault((2 * before + piece.size) * parts // (2 * total), [])
            if not shares or shares[-1].name != name:
                shares.append(Share(name, entry, []))
            shares[-1].pieces.append(piece)
            before += piece.size
        return list(partitioned.values()) or [[]]


def describe(files: Files, shares: Sequence[Sequence[Any]]) -> str:
    """The files of some shares, or of a range, in a few words."""
    names = [name for name, _, _ in shares]
    others = f" and {count(len(names) - 3, 'more file')}" if len(names) > 3 else ""
    return ", ".join(map(files.watched.label, names[:3])) + others


def read_shares(
    files: Files, task: Task, shares: Sequence[Share], wanted: pa.Schema, closed: bool = False
) -> Iterator[tuple[Reader, ParsedRows]]:
    """The rows of each piece that has any."""
    fetches = files.open_all((share.name, share.entry.span, 0) for share in shares)
    for share, fetch in zip(shares, fetches, strict=True):
        with files.blaming(share.name):
            reader, pieces = _read_anywhere(files, task, share, fetch, wanted, closed)
        yield from ((reader, rows) for rows in pieces if rows.count)


def _read_anywhere(
    files: Files, task: Task, share: Share, fetch: Callable[[], Opened], wanted: pa.Schema, closed: bool
) -> tuple[Reader, list[ParsedRows]]:
    noted, moves, moved = len(task.notes), 0, None
    while True:
        try:
            reader = moved or fetch()[0]
            content = reader.content
            expected = content.fingerprint(content.size) if moved else share.entry.fingerprint
            try:
                return reader, _read_pieces(task, share, reader, wanted, closed)
            finally:  # Other bytes could cause any error.
                content.refetch()
                if content.fingerprint(content.size) != expected:
                    raise Changed
        except (FileNotFoundError, Changed):
            del task.notes[noted:]
            if (moves := moves + 1) > _MOST_MOVES or not (moved := relocate(files, share.name, share.entry)):
                raise


def _read_pieces(task: Task, share: Share, reader: Reader, wanted: pa.Schema, closed: bool) -> list[ParsedRows]:
    content, pieces = reader.content, share.pieces
    if reader.grows and pieces[-1].end > content.limit:
        lost = f"bytes {max(content.limit, pieces[0].start):,} to {pieces[-1].end:,}"
        detail = "a rotation destroyed them after they were planned, and before they were read"
        reject(task, "replanned", content.label, detail, [lost])
        warn(task, f"{lost} of {content.label} are lost: {detail}")
        pieces = [piece._replace(end=min(piece.end, content.limit)) for piece in pieces if piece.start < content.limit]
    if pieces and reader.grows and share.entry.checked < pieces[-1].end:
        task.note(READ, content.watched.url, (share.name, content.follow(pieces[0].start, pieces[-1].end)))
    return [reader.read(task, piece, wanted, closed) for piece in reader.joined(pieces)]
