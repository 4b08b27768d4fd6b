"""The source that watches a path. The planner fixes a range's pieces; here they are dealt to tasks and read.

A task checks each file against the plan's fingerprint after reading it, so a range gives the same rows or an error.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.connectors.files import ledger
from dstream.connectors.files.files import Files
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.planner import Planner
from dstream.connectors.files.reader import Piece, Reader, Rows
from dstream.connectors.files.waiting import SETTLE_MS
from dstream.core.messages import count, log
from dstream.core.task import Task
from dstream.graph.contracts import Request, Slice, Source


class Share(NamedTuple):
    """The pieces of one file that one task reads."""

    name: str
    entry: Entry
    pieces: list[Piece]


class FileSource(Source):
    """All but `read`, which gives tables or Python rows."""

    def __init__(self, files: Files, max_files: int | None = None, settle_ms: int = SETTLE_MS) -> None:
        self._files, self._planner = files, Planner(files, max_files, settle_ms)
        self.base, self.origin = f"files-{files.watched.title}", files.watched.url
        self.storage = files.watched.storage

    def signature(self) -> Json:
        return {"format": self._files.reader_type.format}

    def misfit(self, saved: Json) -> str | None:
        now = self._files.reader_type.format
        return (
            None if saved["format"] == now else f"now reads its files as {now}, and has read them as {saved['format']}"
        )

    def open(self) -> None:
        self._planner.forget()

    def plan(self, position: Json, request: Request) -> Slice | None:
        return None if request.stopping else self._planner.plan(position, request)

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return self._planner.advance(position, range, task)

    def files(self, position: Json) -> list[str]:
        return [*ledger.files(position), *(position["cohort"] or [])[:1]]

    def describe(self, range: Json) -> str:
        return describe(self._files, [name for name, _, _ in range["files"]])

    def _deal(self, range: Json, width: Callable[[int], int]) -> list[list[Share]]:
        """The range in order, as at least one partition, each of about the same size."""
        pieces: list[tuple[str, Entry, Piece]] = []
        for name, entry, planned in range["files"]:
            if self._files.watched.skips(name):
                log.warning("%s was planned, and is skipped as skipFiles asks", self._files.watched.label(name))
            else:
                pieces += [(name, Entry(*entry), Piece(*piece)) for piece in planned]
        total = sum(piece.size for _, _, piece in pieces)
        parts, dealt, before = min(width(total), len(pieces)), dict[int, list[Share]](), 0
        for name, entry, piece in pieces:
            shares = dealt.setdefault((2 * before + piece.size) * parts // (2 * total), [])
            if not shares or shares[-1].name != name:
                shares.append(Share(name, entry, []))
            shares[-1].pieces.append(piece)
            before += piece.size
        return list(dealt.values()) or [[]]


def describe(files: Files, names: Sequence[str]) -> str:
    """Files in a few words."""
    others = f" and {count(len(names) - 3, 'more file')}" if len(names) > 3 else ""
    return ", ".join(map(files.watched.label, names[:3])) + others


def read_shares(
    files: Files, task: Task, shares: Sequence[Share], wanted: pa.Schema, closed: bool = False
) -> Iterator[tuple[Reader, Rows]]:
    """The rows of each piece that has any."""
    for share, fetch in zip(shares, files.open_all((share.name, share.entry.span) for share in shares), strict=True):
        with files.blaming(share.name):
            reader, _ = fetch()
            try:
                pieces = [reader.read(task, piece, wanted, closed) for piece in reader.joined(share.pieces)]
            finally:  # Other bytes could cause any error.
                files.verify(reader, share.entry)
        yield from ((reader, rows) for rows in pieces if rows.count)
