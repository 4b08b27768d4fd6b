"""Files of text lines, and of binary records of one length. Either gives Python rows, or the one column `value`."""

import codecs
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.connectors.files.content import Unreadable
from dstream.connectors.files.files import Files
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.line_reader import LineReader
from dstream.connectors.files.listing import Watched
from dstream.connectors.files.reader import UNFINISHED, Cut, Ending, Options, ParsedRows, Piece, Reader, Room
from dstream.connectors.files.source import FileSource, Share, describe, read_shares
from dstream.core import codes
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf
from dstream.execution.formats import ROWS
from dstream.formats.records import MAX_RECORD_BYTES, Sieve, slices
from dstream.graph.contracts import RequiredColumns


class TextReader(LineReader):
    """Every line is a row, even an empty one."""

    format = "text"

    def _parse(self, task: Task, sieve: Sieve, wanted: pa.Schema, closed: bool) -> dict[str, pa.Array]:
        name = self.options.schema.names[0]
        return {name: pc.ascii_rtrim(sieve.records, "\r\n")} if name in wanted.names else {}

    def _ending(self, tail: bytes) -> tuple[Ending, int]:
        decoder = codecs.getincrementaldecoder("utf-8" if self.content.wide else self.options.encoding)("ignore")
        decoder.decode(tail)
        return Ending.INCOMPLETE if decoder.getstate()[0] else Ending.PLAUSIBLE, len(tail)


class FixedReader(Reader):
    """Bytes left over at the end of a file that will not grow are one malformed record."""

    format = "binary"

    def cut(self, entry: Entry | None, room: Room) -> Cut:
        cut, width, at = Cut(self._length(entry)), self.options.record_bytes, entry.offset if entry else 0
        if at % width and at < cut.length:
            raise Unreadable(
                "ended within a record, which was rejected, and has since grown.", "Copy it to a new name."
            )
        whole = cut.length - cut.length % width
        stop = min(whole, at + max(int(min(room.budget, cut.length)) // width, 1) * width)
        for start in range(at, stop, step := max(room.piece_bytes // width, 1) * width):
            cut.pieces.append(Piece(start, min(start + step, stop), min(step, stop - start)))
        cut.left = whole - stop
        if not cut.left and at <= whole < cut.length:
            if room.takes(Ending.INCOMPLETE):
                cut.pieces.append(Piece(whole, cut.length, cut.length - whole))
            else:
                cut.held = UNFINISHED
        return cut

    def read(self, task: Task, piece: Piece, wanted: pa.Schema, closed: bool) -> ParsedRows:
        data, width = self.content.read(piece.start, piece.end), self.options.record_bytes
        if len(data) < width:
            origin, detail = f"{self.content.label}, byte {piece.start}", f"the record has fewer than {width} bytes"
            self._reject(task, pa.array([origin]), pa.array([detail]), pa.array([data.hex()]), 1)
            return ParsedRows(0, {})
        return ParsedRows(len(data) // width, {"value": slices(data, np.arange(0, len(data) + 1, width))})


class RowSource(FileSource):
    """Each line as a `str` without its line ending, or each `length` bytes as `bytes`."""

    def __init__(self, watched: Watched, length: int = 0) -> None:
        if length > MAX_RECORD_BYTES:
            raise codes.LIMIT_EXCEEDED(f"recordLength may be at most {MAX_RECORD_BYTES:,} bytes, not {length:,}.")
        options = Options(pa.schema([("value", pa.binary() if length else pa.string())]), record_bytes=length)
        super().__init__(Files(watched, FixedReader if length else TextReader, options))
        self._length = length

    def signature(self) -> Json:
        return super().signature() | ({"length": self._length} if self._length else {})

    def incompatibility(self, saved: Json) -> str | None:
        if (incompatibility := super().incompatibility(saved)) or saved.get("length", 0) == self._length:
            return incompatibility
        return f"now reads records of {self._length} bytes, and has read records of {saved['length']}"

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        partitioned, read = self._partition(range, num_partitions), functools.partial(_read, self._files)
        return Leaf("files", ROWS, partitioned, read, functools.partial(describe, self._files))


def _read(files: Files, task: Task, shares: Sequence[Share]) -> Iterator[Any]:
    def lists() -> Iterator[list[Any]]:
        for reader, rows in read_shares(files, task, shares, files.options.schema):
            task.origin = reader.content.label
            yield rows.columns["value"].to_numpy(zero_copy_only=False).tolist()

    return itertools.chain.from_iterable(lists())
