"""What files of lines share: where a piece may end, what becomes of the last line, and the way from bytes to text.

A piece ends where a record does. It is no longer than a record may be, unless it is that one overlong record.
Its size is its bytes or, if that is more, four for each cell: `{}` in a wide schema is far larger decoded.
"""

import codecs
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.content import SMALL_BYTES, Unreadable
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.reader import UNFINISHED, Cut, Ending, ParsedRows, Piece, Reader, Room
from dstream.core.task import Task
from dstream.formats.records import MAX_RECORD_BYTES, Offsets, Sieve, concat, line_blocks, line_bounds, printable
from dstream.graph.rejects import Form

_GLANCE_BYTES = 16 << 10
_KEPT_OF_OVERSIZE = 1 << 10
_CELL_BYTES = 4


class LineReader(Reader):
    """A format says what its records are, and how they become columns."""

    is_text = True

    @abstractmethod
    def _parse(self, task: Task, sieve: Sieve, wanted: pa.Schema, closed: bool) -> dict[str, pa.Array]:
        """The columns of the records that stay in the sieve."""

    @abstractmethod
    def _ending(self, tail: bytes) -> tuple[Ending, int]:
        """How what follows the last sure record looks, and how many of its bytes that judgement is about."""

    @cached_property
    def _start(self) -> int:
        """Where the first record begins."""
        return len(codecs.BOM_UTF8) if self._glance.startswith(codecs.BOM_UTF8) else 0

    def _top_ending(self) -> Ending:
        """How finished the top of the file looks, given that it cannot be read."""
        return Ending.COMPLETE

    def _most_rows(self, data: bytes) -> int:
        """About how many rows these bytes can give."""
        return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))

    def _sift(
        self, task: Task, data: bytes, cuts: Iterable[Offsets], wanted: pa.Schema, closed: bool
    ) -> Iterator[tuple[Sieve, dict[str, pa.Array]]]:
        """Each block of records, and the columns of those that are sound. At first, `cuts` are those of lines."""
        for block in cuts:
            sieve = Sieve(data, block, self.options.encoding)
            yield sieve, self._parse(task, sieve, wanted, closed)

    def _last_boundary(self, start: int, stop: int) -> int:
        """The end of the last record that surely lies between a boundary and `stop`."""
        for low in dict.fromkeys([start if self.content.packed else max(start, stop - _GLANCE_BYTES), start]):
            if found := self._bytes(low, stop).rfind(b"\n") + 1:
                return low + found
        return start

    def cut(self, entry: Entry | None, room: Room) -> Cut:
        cut = Cut(self._length(entry))
        try:
            at = max(self._start, self._resume(entry) if entry else self._after_zeros())
        except Unreadable as error:  # The header may be yet to come.
            if entry or room.takes(self._top_ending()):
                raise
            cut.held = f"so far it {' '.join(error.args)}"
            return cut
        spent, most, weight = 0, min(room.piece_bytes, MAX_RECORD_BYTES), 1.0
        while at < cut.length and spent < room.budget:
            want = min(most, room.budget - spent)
            weight = self._weight(at, math.ceil(want / weight))
            piece = self._piece(at, math.ceil(want / weight), cut.length, room)
            if piece is None:
                cut.held = UNFINISHED
                break
            size = piece.size if piece.oversize else round(piece.size * weight)
            at, spent, piece = piece.end, spent + size, piece._replace(size=size)
            if cut.pieces and not piece.oversize and cut.pieces[-1].size + size <= most:
                last = cut.pieces.pop()
                piece = Piece(last.start, piece.end, last.size + size)
            cut.pieces.append(piece)
        cut.left = 0 if cut.held else max(cut.length - at, 0)
        cut.unterminated = bool(cut.pieces) and at == cut.length and self._bytes(at - 1, at) != b"\n"
        return cut

    def read(self, task: Task, piece: Piece, wanted: pa.Schema, closed: bool) -> ParsedRows:
        start = max(piece.start, self._start)
        if piece.oversize:
            detail = f"the record has {piece.size:,} bytes, and the limit is {MAX_RECORD_BYTES:,}. Its start is kept"
            record = printable(pa.array([self._utf8(self._bytes(start, min(start + _KEPT_OF_OVERSIZE, piece.end)))]))
            self._reject(task, self._origins(start, b"", b"")(np.zeros(1, np.int64)), pa.array([detail]), record, 1)
            return ParsedRows(0, {})
        raw = self._bytes(start, piece.end)
        data = self._utf8(raw)
        origins, rows, parts = None, 0, []
        for sieve, columns in self._sift(task, data, line_blocks(data), wanted, closed):
            if sieve.malformed:
                starts, records, details = zip(*sieve.malformed, strict=True)
                order = np.argsort(offsets := np.concatenate(starts), kind="stable")
                details, records = (
                    t[0] if len(t) == 1 else pa.concat_arrays(t).take(order) for t in (details, records)
                )
                origins = origins or self._origins(start, raw, data)
                self._reject(task, origins(offsets[order]), details, records, len(sieve))
            if len(sieve):
                rows += len(sieve)
                parts.append(columns)
        return ParsedRows(
            rows, {name: pa.chunked_array([part[name] for part in parts]) for name in parts[0]} if rows else {}
        )

    def _form(self) -> Form:
        head = self._utf8(self._bytes(0, self._start)).decode(errors="replace").removeprefix("\ufeff")
        return super()._form()._replace(head=head, encoding=self.options.encoding)

    def _weight(self, start: int, size: int) -> float:
        """What a byte counts for. The start of a file stands for the rest, unless that is read anyway."""
        sample = self._bytes(start, start + max(size, _GLANCE_BYTES)) if self.content.packed else self._glance
        return max(1, self._most_rows(sample) * self._cells * _CELL_BYTES / max(len(sample), _GLANCE_BYTES))

    @cached_property
    def _cells(self) -> int:
        return sum(map(_leaves, self.options.schema.types))

    @cached_property
    def _glance(self) -> bytes:
        return self.content.read(0, _GLANCE_BYTES)

    @cached_property
    def _ends_lines_with_cr(self) -> bool:
        return b"\r" in self._glance[:-1] and b"\n" not in self._glance

    def _bytes(self, start: int, end: int) -> bytes:
        data = self.content.read(start, end)
        return data.replace(b"\r", b"\n") if self._ends_lines_with_cr else data

    def _utf8(self, raw: bytes) -> bytes:
        """A byte that the encoding lacks comes out as invalid UTF-8, so that only its record is malformed."""
        if self.options.encoding == "utf-8" or self.content.wide:
            return raw
        return raw.decode(self.options.encoding, "surrogateescape").encode(errors="surrogatepass")

    def _stored_size(self, data: bytes) -> int:
        """How many bytes `_utf8` made these from."""
        if self.options.encoding == "utf-8" or self.content.wide:
            return len(data)
        return len(data.decode(errors="surrogatepass").encode(self.options.encoding, "surrogateescape"))

    def _after_zeros(self) -> int:
        """A writer that keeps its offset when its file is truncated leaves zeros up to there."""
        at, data = 0, self._glance
        while data and not data.strip(b"\0"):
            data = self.content.read(at := at + len(data), at + SMALL_BYTES)
        return at + len(data) - len(data.lstrip(b"\0"))

    def _resume(self, entry: Entry) -> int:
        """Where the next record begins, now that a line which was taken without its ending may have one."""
        if not entry.unterminated:
            return entry.offset
        rest, newline, _ = self._bytes(entry.offset, entry.offset + _GLANCE_BYTES).partition(b"\n")
        if rest.removesuffix(b"\r"):
            raise Unreadable(
                f"had a last line with no newline, which was taken as whole, but has grown at byte {entry.offset}.",
                "To read on, put a newline at that byte; what follows it then counts as a line of its own. "
                "A writer that pauses within a line needs a longer settleTime.",
            )
        return entry.offset + len(rest) + len(newline)

    def _piece(self, start: int, want: int, length: int, room: Room) -> Piece | None:
        if length - start <= want and room.takes(Ending.INCOMPLETE):
            return Piece(start, length, length - start)
        while True:
            stop = min(start + want, length)
            if (end := self._last_boundary(start, stop)) > start:
                return Piece(start, end, end - start)
            if stop == length:
                ending, size = self._ending(self._bytes(start, stop))
                return Piece(start, start + size, size) if room.takes(ending) else None
            if want == MAX_RECORD_BYTES:
                return self._long_record(start, length, room)
            want = min(4 * want, MAX_RECORD_BYTES)

    def _long_record(self, start: int, length: int, room: Room) -> Piece | None:
        for low in range(start, length, 4 * SMALL_BYTES):
            if found := self._bytes(low, low + 4 * SMALL_BYTES).find(b"\n") + 1:
                return Piece(start, low + found, low + found - start, low + found - start > MAX_RECORD_BYTES)
        return Piece(start, length, length - start, True) if room.takes(Ending.PLAUSIBLE) else None

    def _origins(self, start: int, raw: bytes, data: bytes) -> Callable[[Offsets], pa.Array]:
        """Names places in `data`, the piece at `start`: by line if that takes little reading, and else by byte."""
        by_line = start <= SMALL_BYTES
        lines = line_bounds(data) if by_line or data is not raw else None
        above = self._bytes(0, start).count(b"\n") + 1 if by_line else 0
        stored = None if by_line or data is raw else line_bounds(raw)

        def name(offsets: Offsets) -> pa.Array:
            numbers = offsets if lines is None else np.searchsorted(lines, offsets, "right") - 1
            numbers = (numbers if stored is None else stored[numbers]) + (above if by_line else start)
            return concat(f"{self.content.label}, {'line' if by_line else 'byte'} ", pc.cast(numbers, pa.string()))

        return name


def _leaves(kind: pa.DataType) -> int:
    return sum(_leaves(field.type) for field in kind) if pa.types.is_struct(kind) else 1
