"""Files of JSON objects: one on each line, which is read fastest, or else indented, run together or in arrays."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from dstream.connectors.files.content import SMALL_BYTES, Unreadable
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.line_reader import LineReader
from dstream.connectors.files.reader import Ending, Piece, Room
from dstream.core.task import Task
from dstream.expr.database import SqlError
from dstream.formats import json_records
from dstream.formats.inference import for_objects, json_fields
from dstream.formats.json_bounds import PUNCTUATION, are_records, is_document, object_end, record_blocks, record_bounds
from dstream.formats.locale import Locale
from dstream.formats.records import MAX_RECORD_BYTES, Offsets, Sieve, all_begin_with, line_bounds, matches
from dstream.graph.rejects import warn

_MAX_INFERRED_KEYS = 2000
_GLANCE_BYTES = 16 << 10
_OBJECT_LINE = re.compile(rb"(?m)^\{.*\}\r?$")
_OBJECT_START = re.compile(rb"[\s,\[\]]*\{")
_DATE_VALUES = r""""(\d\d?[-/]\d\d?[-/]\d{4})"""


class JsonReader(LineReader):
    """The last record is whole if it is a valid object, since no such record is the start of another."""

    format = "json"

    def infer(self) -> list[pa.Field]:
        objects = self._objects(self._head()).records
        _check_key_count(objects, 0)
        return json_fields(objects, self._locale)

    def widen(self, task: Task, piece: Piece | None, wanted: pa.Schema, closed: bool) -> list[pa.Field]:
        data = self._utf8(self._bytes(max(piece.start, self._start), piece.end)) if piece else b""
        sieves = (Sieve(data, block) for block in record_blocks(data, 0)) if piece else [self._head()]
        fields, names = [], self.options.schema.names
        for objects in (self._objects(sieve).records for sieve in sieves):
            if closed:
                _check_key_count(objects, len(names))
            fields += for_objects(list(wanted), objects, self._locale, closed, names)
        return fields

    def joined(self, pieces: list[Piece]) -> list[Piece]:
        """Each piece costs a query. The limit also keeps an oversize record apart."""
        longer = pieces[:1]
        for piece in pieces[1:]:
            if longer[-1].end == piece.start and piece.end - longer[-1].start <= MAX_RECORD_BYTES:
                piece = Piece(longer[-1].start, piece.end, longer.pop().size + piece.size)
            longer.append(piece)
        return longer

    def _sift(
        self, task: Task, data: bytes, cuts: Iterable[Offsets], wanted: pa.Schema, closed: bool
    ) -> Iterator[tuple[Sieve, dict[str, pa.Array]]]:
        """Lines are taken for the records until some show that they are not."""
        for block in cuts:
            sieve = Sieve(data, block, self.options.encoding)
            if (columns := self._parse_lines(sieve, wanted, closed)) is not None:
                self._warn_of_other_keys(task, sieve, columns)
                yield sieve, columns
            elif are_records(data, block):
                yield from super()._sift(task, data, [block], wanted, closed)
            else:
                yield from super()._sift(task, data, record_blocks(data, int(block[0])), wanted, closed)
                return

    def _parse_lines(self, sieve: Sieve, wanted: pa.Schema, closed: bool) -> dict[str, pa.Array] | None:
        if all_begin_with(sieve.records, b"{") or matches(sieve.records, r"^\s*(?:\{|$)").all():
            json_records.keep_objects(sieve)
            if not sieve.malformed:
                with contextlib.suppress(SqlError):
                    names = self.options.schema.names
                    return json_records.read_objects(sieve, wanted, self._locale, closed=closed, names=names)
        return None

    def _parse(self, task: Task, sieve: Sieve, wanted: pa.Schema, closed: bool) -> dict[str, pa.Array]:
        _drop_punctuation(sieve)
        names = self.options.schema.names
        columns = json_records.read_records(sieve, wanted, self._locale, closed=closed, names=names)
        self._warn_of_other_keys(task, sieve, columns)
        return columns

    def _warn_of_other_keys(self, task: Task, sieve: Sieve, columns: dict[str, pa.Array]) -> None:
        empty = [name for name, values in columns.items() if values.null_count == len(values) > 0]
        empty = [name for name in empty if name.lower() not in self.folders]
        if empty and not self.options.allow_missing:
            keys = {key.lower(): key for key in json_records.keys_of(sieve.records)}
            others = keys.keys() - {name.lower() for name in self.options.schema.names}
            # The text names no file, since a key that is merely rare would be said of many.
            for name in (name for name in empty if others and name.lower() not in keys):
                warn(
                    task,
                    f"records at {self.content.watched.url} lack the key {name}, which is read as null, and have keys "
                    f"that the schema lacks, such as {keys[min(others)]}. "
                    "If that is right, pass allowMissingColumns=True",
                )

    def _most_rows(self, data: bytes) -> int:
        """Objects that are not the value of a key."""
        view = np.frombuffer(data, np.uint8)
        opens, colons = view == ord("{"), view == ord(":")
        return int(np.count_nonzero(view == ord("}")) - np.count_nonzero(opens[2:] & (colons[1:-1] | colons[:-2])))

    def _last_boundary(self, start: int, stop: int) -> int:
        """No object has a line that begins with `{` after one that ends with `}`, so the end of JSON lines suffices."""
        low = start if self.content.packed else max(start, stop - _GLANCE_BYTES)
        tail = self._bytes(low, stop)
        end = tail.rfind(b"\n") + 1
        last = tail.rfind(b"\n", 0, max(end - 1, 0)) + 1
        if tail.startswith(b"{", last) and (low + last == start or tail.endswith((b"}\n", b"}\r\n"), 0, last)):
            with contextlib.suppress(ValueError, RecursionError):
                if end and len(tail) - last < _GLANCE_BYTES:
                    json.loads(tail[last:end])
                    return low + end
            if low + last > start:
                return low + last
        data = self._utf8(tail if low == start else self._bytes(start, stop))
        return start + self._stored_size(data[: record_bounds(data, final=False)[-1]])

    def _ending(self, tail: bytes) -> tuple[Ending, int]:
        """In a file of JSON lines, a line that leaves an object open is broken, and holds up no line after it."""
        data = self._utf8(tail)
        first = data[: record_bounds(data)[1]]
        sieve = self._objects(Sieve(first, line_bounds(first)[[0, -1]]))
        if not sieve.malformed:
            ending = Ending.COMPLETE
        elif b"\n" not in first:
            ending = Ending.INCOMPLETE
        elif _OBJECT_LINE.search(self._glance):
            ending = Ending.PLAUSIBLE if is_document(data) else Ending.COMPLETE
        else:
            ending = Ending.INCOMPLETE if is_document(data) else Ending.PLAUSIBLE
        return ending, self._stored_size(first)

    def _resume(self, entry: Entry) -> int:
        """Only a malformed record can have been taken before its end."""
        is_whole = entry.unterminated and self._bytes(entry.offset - 1, entry.offset) in b"}[], \t\r\x1e\xbf"
        return entry.offset if is_whole else super()._resume(entry)

    def _long_record(self, start: int, length: int, room: Room) -> Piece | None:
        """An object is passed over as far as its braces match, or to the next line if it has been on one so far."""
        head = self._bytes(start, start + MAX_RECORD_BYTES)
        if not _OBJECT_START.match(head):
            return super()._long_record(start, length, room)
        limit, reached = next((mark for mark in (b"\n", b"\n{") if mark not in head), None), 0

        def chunks() -> Iterator[bytes]:
            nonlocal reached
            for low in range(start, length, SMALL_BYTES):
                chunk = self._bytes(low, low + SMALL_BYTES + 1)
                if limit and (found := chunk.find(limit) + 1):
                    reached = low + found
                    yield chunk[:found]
                    return
                yield chunk[:SMALL_BYTES]

        size = object_end(chunks())
        if not (size or reached or room.takes(Ending.INCOMPLETE)):
            return None
        size = size + (self._bytes(start + size, start + size + 1) == b"\n") if size else (reached or length) - start
        return Piece(start, start + size, size, size > MAX_RECORD_BYTES)

    def _head(self) -> Sieve:
        """At least one record, however long."""
        for size in (SMALL_BYTES, MAX_RECORD_BYTES):
            raw = self._bytes(self._start, self._start + size)
            data = self._utf8(raw)
            sieve = Sieve(data, record_bounds(data, final=len(raw) < size))
            _drop_punctuation(sieve)
            if len(sieve) or len(raw) < size:
                break
        return sieve

    @cached_property
    def _locale(self) -> Locale:
        return self.options.locale(self._sample, json=True)

    def _sample(self, test: Callable[[pa.DataType], bool]) -> pa.Array:
        """Strings that begin like a date, at any depth. JSON leaves nothing else in doubt."""
        text = "".join(self._head().records.to_pylist())
        return pa.array(re.findall(_DATE_VALUES, text), pa.string())

    @staticmethod
    def _objects(sieve: Sieve) -> Sieve:
        _drop_punctuation(sieve)
        json_records.keep_objects(sieve)
        json_records.keep_valid(sieve)
        return sieve


def _check_key_count(objects: pa.Array, known: int) -> None:
    if (keys := len(json_records.keys_of(objects))) > known + _MAX_INFERRED_KEYS:
        raise Unreadable(f"has {keys:,} different keys, which is too many for columns.", "Pass schema=...")


def _drop_punctuation(sieve: Sieve) -> None:
    if not all_begin_with(sieve.records, b"{"):
        sieve.drop(matches(sieve.records.view(pa.binary()), PUNCTUATION))
