"""CSV files. Fields are split as text, and only the wanted ones are then given their types."""

import contextlib
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.content import SMALL_BYTES, Unreadable
from dstream.connectors.files.csv_header import Header, find_header
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.line_reader import LineReader
from dstream.connectors.files.reader import Cut, Ending, ParsedRows, Piece, Room
from dstream.connectors.files.sink.formats import PUBLISHED
from dstream.core.messages import log
from dstream.core.task import Task
from dstream.formats.csv_records import STANDARD, Dialect, Quoting, find_quoting, read_field
from dstream.formats.inference import for_texts, lone_text, text_type
from dstream.formats.locale import Ambiguous, Locale, is_number
from dstream.formats.records import Offsets, Sieve, blocks, first_bytes, mask, matches
from dstream.graph.rejects import warn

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
            pa.field(name, text_type(texts, self._locale)) for name, texts in zip(header.names, columns, strict=True)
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
        self._follow(piece)
        header, fields = self._header, []
        known = {at: name for name, at in header.places.items()}
        data = self._utf8(self._bytes(max(piece.start, self._start), piece.end)) if piece else b""
        for sieve in (Sieve(data, block) for block in blocks(self._bounds(data))) if piece else [self._head()]:
            for at, texts in enumerate(self._all_texts(sieve, self._nulls)):
                if known.get(at) in wanted.names:
                    field = wanted.field(known[at])
                    fields.append(field.with_type(for_texts(field.type, texts, self._locale)))
                elif closed and at not in known and not _is_unnamed(header.names[at]):
                    fields.append(pa.field(header.names[at], text_type(texts, self._locale)))
        return fields

    def _all_texts(self, sieve: Sieve, null_values: Sequence[str]) -> list[pa.Array]:
        self._drop_headers(sieve)
        return self._dialect.split(sieve, range(len(self._header.names)), null_values)

    def cut(self, entry: Entry | None, room: Room) -> Cut:
        cut = super().cut(entry, room)
        if cut.pieces:
            found = [self._dialect.numbered, *map(list, (self._dialect.quoting, *self._dialect.fallbacks))]
            cut.pieces = [piece._replace(dialect=found) for piece in cut.pieces]
        return cut

    def read(self, task: Task, piece: Piece, wanted: pa.Schema, closed: bool) -> ParsedRows:
        self._follow(piece)
        return super().read(task, piece, wanted, closed)

    def _follow(self, piece: Piece | None) -> None:
        """Read as the driver has found that the file is written."""
        if piece and piece.dialect:
            numbered, quoting, *fallbacks = piece.dialect
            ways = tuple(Quoting(*way) for way in fallbacks)
            self._dialect = replace(self._header.dialect, quoting=Quoting(*quoting), fallbacks=ways, numbered=numbered)

    def _sift(
        self, task: Task, data: bytes, cuts: Iterable[Offsets], wanted: pa.Schema, closed: bool
    ) -> Iterator[tuple[Sieve, dict[str, pa.Array]]]:
        """Two stray quotes can make a sound record of several rows, which nothing tells from a field of such lines."""
        if self._dialect.may_join_lines(data):
            cuts = blocks(bounds := self._bounds(data))
            if self.options.quote is None and not self._is_own and self._dialect.joins_rows(data, bounds):
                warn(
                    task,
                    f"a quoted field at {self.content.watched.url} holds lines that look like rows, and is read as one "
                    """value. Pass quote="" if quotes are text there, or quote='"' if that is right""",
                )
        return super()._sift(task, data, cuts, wanted, closed)

    def _parse(self, task: Task, sieve: Sieve, wanted: pa.Schema, closed: bool) -> dict[str, pa.Array]:
        header = self._header
        others = [name for at, name in enumerate(header.names) if at not in header.places.values()]
        self._check_columns(task, wanted, header.places, [name for name in others if not _is_unnamed(name)], closed)
        self._drop_headers(sieve)
        records, rejected = sieve.records, sieve.count_malformed()
        columns = self._typed(sieve, wanted)
        has_blanks = len(sieve) + sieve.count_malformed() < len(records) + rejected
        if has_blanks and not header.dialect.null_rows and header.dialect.has_bare_delimiters(records):
            warn(task, f"lines of only delimiters at {self.content.watched.url} are skipped, as blank rows")
        return columns

    def _drop_headers(self, sieve: Sieve) -> None:
        """Files that were joined, as by `cat`, repeat their header. In one column of text, a name may be a value."""
        header, schema = self._header, self.options.schema
        if header.end == header.start or self._is_own:
            return
        delimiter, padding = header.dialect.delimiter, f"\ufeff \r\n{self._dialect.quoting.quote}"
        line = self._utf8(self._bytes(header.start, header.end)).decode(errors="replace")
        names = [name.strip(padding) for name in line.split(delimiter)]
        firsts = np.zeros(256, bool)
        firsts[[start.encode()[0] for start in (*padding, *(name or delimiter for name in names))]] = True
        if not (likely := firsts.take(first_bytes(sieve.records))).any():
            return
        lengths = pc.binary_length(sieve.records).to_numpy()
        likely &= (lengths >= len(delimiter.join(names).encode())) & (
            lengths <= len(line.encode()) + 3 * len(names) + 5
        )
        field = f"[{re.escape(padding)}]*(?:{'|'.join(map(re.escape, names))})[{re.escape(padding)}]*"
        likely[likely] = matches(sieve.records.filter(likely), f"^{field}(?:{re.escape(delimiter)}{field})*$")
        is_typed, repeats = any(not pa.types.is_string(kind) for kind in schema.types), []
        for text in pc.unique(sieve.records.filter(likely)).to_pylist():
            own, is_sure = [name.strip(padding) for name in text.split(delimiter)], is_typed or text[0] == "\ufeff"
            if own == names and (is_sure or len(names) > 1 or not schema.names):
                repeats.append(text)
            elif own != names and sorted(own) == sorted(names) and (is_sure or len(names) > 2):
                raise Unreadable(
                    f"has a second header, with its columns in another order: {text.strip()[:100]!r}.",
                    "Save each part that is unread as a file of its own, and give this one up with skipFiles.",
                )
        if repeats:
            sieve.drop(mask(pc.is_in(sieve.records, pa.array(repeats))))

    def _typed(self, sieve: Sieve, wanted: pa.Schema) -> dict[str, pa.Array]:
        places = self._header.places
        fields = [field for field in wanted if field.name in places]
        texts = self._dialect.split(sieve, [places[field.name] for field in fields], self._nulls)
        return sieve.finish({f.name: read_field(t, f.type, self._locale) for f, t in zip(fields, texts, strict=True)})

    @cached_property
    def _header(self) -> Header:
        head = self._bytes(0, SMALL_BYTES)
        header = find_header(head, len(BOM_UTF8) * head.startswith(BOM_UTF8), self.options, self._utf8)
        if len(head) == SMALL_BYTES and (header is None or header.end == len(head)):
            raise Unreadable(f"has no header within its first {SMALL_BYTES:,} bytes.", "Remove what comes before it.")
        if header and self._is_own:
            return replace(header, dialect=replace(header.dialect, null_rows=True))
        return header or Header(Dialect(",", 1), [], {}, len(head), len(head))

    @cached_property
    def _dialect(self) -> Dialect:
        header, options = self._header, self.options
        if self._is_own and options.quote is None and options.escape is None:
            return header.dialect
        raw = self._bytes(self._start, self._start + SMALL_BYTES)
        is_whole = len(raw) < SMALL_BYTES and not raw.endswith((b"\\", b'\\"'))
        head = self._utf8(raw if is_whole else raw[: raw.rfind(b"\n") + 1])
        is_quoted = header.dialect.quotes_all(self._bytes(header.start, header.end))
        return find_quoting(header.dialect, head, options.quote, options.escape, is_quoted)

    @property
    def _is_own(self) -> bool:
        """Whether `toFiles` wrote it, so that an empty field is a null and nothing else is."""
        return PUBLISHED.search(self.content.label) is not None

    @cached_property
    def _start(self) -> int:
        return self._header.end

    def _head(self) -> Sieve:
        """The first records, which show how the file spells its values."""
        raw = self._bytes(self._start, self._start + SMALL_BYTES)
        data = self._utf8(raw if len(raw) < SMALL_BYTES else raw[: raw.rfind(b"\n") + 1])
        return Sieve(data, self._bounds(data))

    def _bounds(self, data: bytes) -> Offsets:
        return self._dialect.bounds(data)[0]

    def _most_rows(self, data: bytes) -> int:
        return min(super()._most_rows(data), len(data) // self._header.dialect.width)

    def _last_boundary(self, start: int, stop: int) -> int:
        raw = self._bytes(start, stop)
        end = raw.rfind(b"\n") + 1
        if not self._dialect.may_join_lines(raw):
            return start + end
        unclosed = self._dialect.bounds(data := self._utf8(raw[:end]))[1]
        return start + (end if unclosed is None else self._stored_size(data[:unclosed]))

    def _top_ending(self) -> Ending:
        return Ending.PLAUSIBLE if b"\n" in self._bytes(0, SMALL_BYTES).lstrip() else Ending.INCOMPLETE

    def _ending(self, tail: bytes) -> tuple[Ending, int]:
        """A tail of several lines begins with an open quote, which is a stray one if sound records follow it."""
        dialect, data = self._dialect, self._utf8(tail)
        first = self._stored_size(data[: dialect.bounds(data)[0][1]])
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
        quotes_all = numbered and not self._is_own and self._dialect.quotes_all(first)
        return (*self.options.null_values, "") if quotes_all else self.options.null_values

    @cached_property
    def _locale(self) -> Locale:
        return self.options.locale(self._sample, favours_point=self._header.dialect.delimiter != ";")

    def _sample(self, test: Callable[[pa.DataType], bool]) -> pa.Array:
        header, schema = self._header, self.options.schema
        places = [at for name, at in header.places.items() if not schema.names or test(schema.field(name).type)]
        if test is is_number and header.dialect.delimiter == "," and self._dialect.quoting == STANDARD:
            # Most files have no comma in a number.
            head = pa.array([self._bytes(self._start, self._start + SMALL_BYTES)])
            places = places if matches(head, r'\d,\d[\d.,]*\s*"')[0] else []
        texts = self._dialect.split(self._head(), places) if places else []
        return pa.concat_arrays([pa.array([], pa.string()), *texts])


def _is_unnamed(name: str) -> bool:
    return re.fullmatch(r"column\d+", name) is not None
