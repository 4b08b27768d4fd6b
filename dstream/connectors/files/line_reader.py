"""What files of lines share: where a piece may end, what becomes of the last line, and the way from bytes to text.

A piece ends where a record does. It is no longer than a record may be, unless it is that one overlong record.
"""

import codecs
from abc import abstractmethod
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.content import SMALL_BYTES, Content, Unreadable
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.listing import Watched
from dstream.connectors.files.reader import UNFINISHED, Cut, Ending, Options, Piece, Reader, Room, Rows
from dstream.core.task import Task
from dstream.graph.rejects import Form
from dstream.kernel.records import MAX_RECORD_BYTES, Offsets, Sieve, concat, line_bounds, printable

_GLANCE_BYTES = 16 << 10
_KEPT_OF_OVERSIZE = 1 << 10
_ASCII = '\r\n",;|\t{a0'


class LineReader(Reader):
    """A format says what its records are, and how they become columns."""

    padding = b""
    """Bytes that change nothing at the end of a record."""

    @abstractmethod
    def _parse(self, task: Task, sieve: Sieve, wanted: pa.Schema, closed: bool) -> dict[str, pa.Array]:
        """The columns of the records that stay in the sieve."""

    @abstractmethod
    def _ending(self, tail: bytes) -> tuple[Ending, int]:
        """How what follows the last sure record looks, and how many of its bytes that judgement is about."""

    def _data_start(self) -> int:
        """Where the first record begins."""
        if self._glance.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and b"\0" in self._glance:
            wide = "utf-32" if self._glance.startswith(codecs.BOM_UTF32_LE) else "utf-16"
            raise Unreadable(f"begins like {wide} text, not {self.options.encoding}.", f'Pass encoding="{wide}".')
        return len(codecs.BOM_UTF8) if self._glance.startswith(codecs.BOM_UTF8) else 0

    def _top_ending(self) -> Ending:
        """How finished the top of the file looks, given that it cannot be read."""
        return Ending.COMPLETE

    def _bounds(self, data: bytes) -> Offsets:
        return line_bounds(data)

    def _last_boundary(self, start: int, stop: int) -> int:
        """The end of the last record that surely lies between a boundary and `stop`."""
        for low in dict.fromkeys([start if self.content.packed else max(start, stop - _GLANCE_BYTES), start]):
            if found := self._bytes(low, stop).rfind(b"\n") + 1:
                return low + found
        return start

    def cut(self, entry: Entry | None, room: Room) -> Cut:
        cut = Cut(self._length(entry))
        try:
            at = max(self._start, self._resume(entry) if entry else 0)
        except Unreadable as error:  # The header may be yet to come.
            if entry or room.takes(self._top_ending()):
                raise
            cut.held = f"so far it {' '.join(error.args)}"
            return cut
        first, budget = at, room.budget
        while at < cut.length and at - first < budget:
            want = int(min(room.piece_bytes, budget - (at - first), MAX_RECORD_BYTES))
            piece = self._piece(at, want, cut.length, room)
            if piece is None:
                cut.held = UNFINISHED
                break
            last = cut.pieces[-1] if cut.pieces else None
            if last and not piece.oversize and last.size + piece.size <= min(room.piece_bytes, MAX_RECORD_BYTES):
                piece = Piece(cut.pieces.pop().start, piece.end, last.size + piece.size)
            cut.pieces.append(piece)
            at = piece.end
        cut.left = 0 if cut.held else max(cut.length - at, 0)
        cut.unterminated = bool(cut.pieces) and at == cut.length and self._bytes(at - 1, at) != b"\n"
        return cut

    def read(self, task: Task, piece: Piece, wanted: pa.Schema, closed: bool) -> Rows:
        start = max(piece.start, self._start)
        if piece.oversize:
            detail = f"the record has {piece.size:,} bytes, and the limit is {MAX_RECORD_BYTES:,}. Its start is kept"
            record = printable(pa.array([self._utf8(self._bytes(start, min(start + _KEPT_OF_OVERSIZE, piece.end)))]))
            self._reject(task, self._origins(start, np.zeros(1, np.int64), b""), pa.array([detail]), record, 1)
            return Rows(0, {})
        raw = self._bytes(start, piece.end)
        data = self._utf8(raw)
        sieve = Sieve(data, self._bounds(data), self.options.encoding)
        columns = self._parse(task, sieve, wanted, closed)
        if sieve.malformed:
            offsets, records, details = zip(*sieve.malformed, strict=True)
            order = np.argsort(starts := np.concatenate(offsets))
            origins = self._origins(start, np.searchsorted(line_bounds(data), starts[order]), raw)
            details, records = (pa.concat_arrays(texts).take(order) for texts in (details, records))
            self._reject(task, origins, details, records, len(sieve))
        return Rows(len(sieve), dict(columns))

    def _form(self) -> Form:
        head = self._utf8(self._bytes(0, self._start)).decode(errors="replace").removeprefix("\ufeff")
        return super()._form()._replace(head=head, encoding=self.options.encoding)

    def _head(self) -> Sieve:
        """The first records, which show how the file spells its values."""
        raw = self._bytes(self._start, self._start + SMALL_BYTES)
        data = self._utf8(raw if len(raw) < SMALL_BYTES else raw[: raw.rfind(b"\n") + 1])
        return Sieve(data, self._bounds(data))

    def _open(self, watched: Watched, name: str, size: int, options: Options) -> Content:
        wide = _ASCII.encode(options.encoding) != _ASCII.encode()
        return Content(watched, name, size, unpacks=True, wide=options.encoding if wide else None)

    @cached_property
    def _start(self) -> int:
        return self._data_start()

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

    def _resume(self, entry: Entry) -> int:
        """Where the next record begins, now that a line which was taken without its ending may have one."""
        if not entry.unterminated:
            return entry.offset
        rest, newline, _ = self._bytes(entry.offset, entry.offset + _GLANCE_BYTES).partition(b"\n")
        if rest.removesuffix(b"\r").strip(self.padding):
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
                return self._one_line(start, length, room)
            want = min(4 * want, MAX_RECORD_BYTES)

    def _one_line(self, start: int, length: int, room: Room) -> Piece | None:
        for low in range(start, length, 4 * SMALL_BYTES):
            if found := self._bytes(low, low + 4 * SMALL_BYTES).find(b"\n") + 1:
                return Piece(start, low + found, low + found - start, low + found - start > MAX_RECORD_BYTES)
        return Piece(start, length, length - start, True) if room.takes(Ending.PLAUSIBLE) else None

    def _origins(self, start: int, lines: Offsets, raw: bytes) -> pa.Array:
        """Lines of the piece at `start`, by their number if that takes little reading, and else by their offset."""
        if start <= SMALL_BYTES:
            unit, numbers = "line", lines + self._bytes(0, start).count(b"\n") + 1
        else:
            unit, numbers = "byte", line_bounds(raw)[lines] + start
        return concat(f"{self.content.label}, {unit} ", pc.cast(pa.array(numbers), pa.string()))
