"""Files of text lines, and of binary records of one length. Either gives the one column `value`."""

import codecs

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.content import Unreadable
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.line_reader import LineReader
from dstream.connectors.files.reader import UNFINISHED, Cut, Ending, ParsedRows, Piece, Reader, Room
from dstream.core.task import Task
from dstream.formats.records import Sieve, slices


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
