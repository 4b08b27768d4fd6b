"""CSV files. Fields are split as text, and only the wanted ones are then given their types."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.content import SMALL_BYTES, Unreadable
from dstream.connectors.files.csv_header import Header, find_header
from dstream.connectors.files.line_reader import LineReader
from dstream.connectors.files.reader import Ending, Piece
from dstream.connectors.folders.formats import PUBLISHED
from dstream.core.messages import log
from dstream.core.task import Task
from dstream.graph.rejects import warn
from dstream.kernel.csv_records import Dialect, read_field
from dstream.kernel.inference import lone_text, text_type
from dstream.kernel.records import Offsets, Sieve, blocks, fault_where, mask, matches
from dstream.kernel.spelling import Ambiguous, Spelling, is_number
from dstream.kernel.widening import for_texts

_LINE_BYTES = 16 << 10
_SURELY_STRAY = 100
"""So many sound lines after a quote show that it opened no field."""


class CsvReader(LineReader):
    """Each file has its own header, delimiter and way of spelling."""

    format = "csv"

    def infer(self) -> list[pa.Field]:
        header = self._header
        if any("\ufffd" in name for name in header.names):
            raise Unreadable(f"has a header that is not {self.options.encoding} text.", "Pass its encoding=...")
        if above := self._bytes(0, header.start).decode(errors="replace").strip("\ufeff\r\n\t ,;"):
            log.info("the header of %s is taken to follow %r. Say otherwise with skipRows", self.content.label, above)
        columns = self._all_texts(self._head(), self.options.null_values)
        fields = [
            pa.field(name, text_type(texts, self._spelling)) for name, texts in zip(header.names, columns, strict=True)
        ]
        for field, texts in zip(fields, columns, strict=True):
            if pa.types.is_string(field.type) and (stray := lone_text(texts)) is not None:
                log.warning(
                    "%s is mostly numbers, but is read as text since %s has %r in it. To choose, pass schema=...",
                    *(field.name, self.content.label, stray[:80]),
                )
        # A delimiter at the end of each line makes no column.
        return [field for field in fields if not (_is_unnamed(field.name) and pa.types.is_null(field.type))]

    def widen(self, task: Task, piece: Piece | None, wanted: pa.Schema, closed: bool) -> list[pa.Field]:
        header, fields = self._header, []
        known = {at: name for name, at in header.places.items()}
        data = self._utf8(self._bytes(max(piece.start, self._start), piece.end)) if piece else b""
        for sieve in (Sieve(data, block) for block in blocks(self._bounds(data))) if piece else [self._head()]:
            for at, texts in enumerate(self._all_texts(sieve, self._nulls)):
                if known.get(at) in wanted.names:
                    field = wanted.field(known[at])
                    fields.append(field.with_type(for_texts(field.type, texts, self._spelling)))
                elif closed and at not in known and not _is_unnamed(header.names[at]):
                    fields.append(pa.field(header.names[at], text_type(texts, self._spelling)))
        return fields

    def _all_texts(self, sieve: Sieve, null_values: Sequence[str]) -> list[pa.Array]:
        self._without_headers(sieve)
        return self._header.dialect.split(sieve, range(len(self._header.names)), null_values)

    def _without_headers(self, sieve: Sieve) -> None:
        header = self._header
        if header.end > header.start and header.dialect.width > 1:
            line = self._utf8(self._bytes(header.start, header.end))
            repeats = mask(pc.equal(sieve.records.view(pa.binary()), line))
            sieve.set_aside(fault_where(repeats, "the line repeats the header"))

    def _parse(self, task: Task, sieve: Sieve, wanted: pa.Schema, closed: bool) -> dict[str, pa.Array]:
        header = self._header
        others = [name for at, name in enumerate(header.names) if at not in header.places.values()]
        self._check_columns(task, wanted, header.places, [name for name in others if not _is_unnamed(name)], closed)
        self._without_headers(sieve)
        records, rejected = sieve.records, sieve.count_malformed()
        columns = self._typed(sieve, wanted)
        has_blanks = len(sieve) + sieve.count_malformed() < len(records) + rejected
        if has_blanks and not header.dialect.null_rows and header.dialect.has_bare_delimiters(records):
            warn(task, f"lines of only delimiters at {self.content.watched.url} are skipped, as blank rows")
        return columns

    def _typed(self, sieve: Sieve, wanted: pa.Schema) -> dict[str, pa.Array]:
        places = self._header.places
        fields = [field for field in wanted if field.name in places]
        texts = self._header.dialect.split(sieve, [places[field.name] for field in fields], self._nulls)
        return sieve.finish({f.name: read_field(t, f.type, self._spelling) for f, t in zip(fields, texts, strict=True)})

    @cached_property
    def _header(self) -> Header:
        head = self._bytes(0, SMALL_BYTES)
        header = find_header(head, super()._data_start(), self.options, self._utf8)
        if len(head) == SMALL_BYTES and (header is None or header.end == len(head)):
            raise Unreadable(f"has no header within its first {SMALL_BYTES:,} bytes.", "Remove what comes before it.")
        if header and self._is_own:
            return replace(header, dialect=replace(header.dialect, null_rows=True))
        return header or Header(Dialect(",", 1), [], {}, len(head), len(head))

    @property
    def _is_own(self) -> bool:
        """Whether `toFiles` wrote it, so that an empty field is a null and nothing else is."""
        return PUBLISHED.search(self.content.label) is not None

    def _data_start(self) -> int:
        return self._header.end

    def _bounds(self, data: bytes) -> Offsets:
        return self._header.dialect.bounds(data)[0]

    def _last_boundary(self, start: int, stop: int) -> int:
        data = self._bytes(start, stop)
        end = data.rfind(b"\n") + 1
        unclosed = self._header.dialect.bounds(data[:end])[1] if b'"' in data else None
        return start + (end if unclosed is None else unclosed)

    def _top_ending(self) -> Ending:
        return Ending.PLAUSIBLE if b"\n" in self._bytes(0, SMALL_BYTES).lstrip() else Ending.INCOMPLETE

    def _ending(self, tail: bytes) -> tuple[Ending, int]:
        """A tail of several lines begins with an open quote, which is a stray one if sound records follow it."""
        dialect = self._header.dialect
        first = int(dialect.bounds(tail)[0][1])
        sound, malformed = self._try(tail[first:] or tail)
        if sound < malformed or (first < len(tail) and (sound == malformed or dialect.width == 1)):
            return Ending.INCOMPLETE, first
        return Ending.COMPLETE if sound >= _SURELY_STRAY else Ending.PLAUSIBLE, first

    def _try(self, raw: bytes) -> tuple[int, int]:
        """How many records are sound, and how many malformed."""
        data = self._utf8(raw)
        sieve = Sieve(data, self._bounds(data))
        with contextlib.suppress(Ambiguous):  # That is for the task to say, if the column is in use.
            self._typed(sieve, self.options.schema)
        return len(sieve), sieve.count_malformed()

    @cached_property
    def _nulls(self) -> tuple[str, ...]:
        """A writer that quotes even numbers has no other way to spell a null than as an empty text."""
        first = self._bytes(self._start, self._start + _LINE_BYTES).partition(b"\n")[0]
        numbered = any(is_number(self.options.schema.field(name).type) for name in self._header.places)
        quotes_all = numbered and not self._is_own and first.startswith(b'"') and self._header.dialect.quotes_all(first)
        return (*self.options.null_values, "") if quotes_all else self.options.null_values

    @cached_property
    def _spelling(self) -> Spelling:
        return self.options.spelling(self._sample, favours_point=self._header.dialect.delimiter != ";")

    def _sample(self, test: Callable[[pa.DataType], bool]) -> pa.Array:
        header, schema = self._header, self.options.schema
        places = [at for name, at in header.places.items() if not schema.names or test(schema.field(name).type)]
        if test is is_number and header.dialect.delimiter == ",":  # Most files have no comma in a number.
            head = pa.array([self._bytes(self._start, self._start + SMALL_BYTES)])
            places = places if matches(head, r'\d,\d[\d.,]*\s*"')[0] else []
        texts = header.dialect.split(self._head(), places) if places else []
        return pa.concat_arrays([pa.array([], pa.string()), *texts])


def _is_unnamed(name: str) -> bool:
    return re.fullmatch(r"column\d+", name) is not None
