"""The top of a CSV file: its delimiter, the lines before its records, and which field is which column.

With a schema, the header is the line that names the most of its columns. Without one, it is the first line that is
shaped like the table under it. Each file is judged alone, so files that were saved in different ways may be mixed.
"""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dstream.connectors.files.content import Unreadable
from dstream.connectors.files.reader import Options
from dstream.formats.csv_records import Dialect
from dstream.formats.twin_names import distinct, stems

_DELIMITERS = ",;\t|"
_MAX_RECORDS, _GLANCED_ROWS = 100, 5
_DECLARED = re.compile(rb'"?sep=([^\r\n])"?\r?\n', re.IGNORECASE)
_DATUM = re.compile(r"\s*[+-]?\d[\d.,:/T Z+-]*")


class _Record(NamedTuple):
    fields: list[str]
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(bool(field.strip()) for field in self.fields)


@dataclass(frozen=True)
class Header:
    """Records begin at `end`. `names` has one for each field, and `places` the field of each column of the schema."""

    dialect: Dialect
    names: list[str]
    places: dict[str, int]
    start: int
    end: int


def find_header(head: bytes, start: int, options: Options, utf8: Callable[[bytes], bytes]) -> Header | None:
    """Read the first bytes of a file, from `start`; `None` if they are blank."""
    delimiters = options.delimiter or _DELIMITERS
    if declared := _DECLARED.match(head, start):  # As spreadsheets write it.
        delimiters, start = options.delimiter or declared[1].decode("ascii", "ignore") or delimiters, declared.end()
    lines = io.BytesIO(head)
    lines.seek(start)
    start += sum(map(len, itertools.islice(lines, options.skip_rows or 0)))
    tables = {delimiter: _records(head, start, delimiter, options, utf8) for delimiter in delimiters}
    if options.header is not False and options.schema.names:
        found = _by_names(tables, options)
        return found and _header(*found, options.schema.names, _records(head, found[0].end, found[1], options, utf8))
    listed = {delimiter: list(records) for delimiter, records in tables.items()}
    delimiter = max(listed, key=lambda delimiter: _regularity(listed[delimiter], delimiter, len(options.schema)))
    if not (records := listed[delimiter]):
        return None
    if options.header is False:
        names = options.schema.names or [f"column{at}" for at in range(_usual_width(records))]
        return Header(Dialect(delimiter, len(names)), names, {name: at for at, name in enumerate(names)}, start, start)
    header = records[0] if options.skip_rows is not None else _below_titles(records, delimiter)
    if options.header is None and any(_DATUM.fullmatch(field) for field in header.fields):
        raise Unreadable(
            f"begins with a line that looks like data, not like a header: {delimiter.join(header.fields)[:100]!r}.",
            "Pass header=False if it has none, header=True if that is one, or skipRows=N to pass over N lines.",
        )
    return _header(header, delimiter, [], records[records.index(header) + 1 :])


def _records(
    head: bytes, start: int, delimiter: str, options: Options, utf8: Callable[[bytes], bytes]
) -> Iterator[_Record]:
    """The first records that are not blank."""

    def decode(line: bytes) -> str:
        return utf8(line).decode(errors="replace")

    def read(escape: str | None) -> list[str] | None:
        lines.seek(start)
        with contextlib.suppress(csv.Error, ValueError):
            return next(
                csv.reader(
                    map(decode, lines), delimiter=delimiter, quotechar=quote or None, escapechar=escape, strict=True
                )
            )
        return None

    lines, found, quote = io.BytesIO(head), 0, '"' if options.quote is None else options.quote
    while found < _MAX_RECORDS and start < len(head):
        fields = read(None)
        if fields is None and options.escape not in ("", quote):
            fields = read(options.escape or "\\")
        if fields is None:  # A stray quote costs one line, or is text.
            lines.seek(start)
            line = decode(lines.readline())
            fields = [line] if delimiter == "," else line.rstrip("\r\n").split(delimiter)
        record = _Record(fields, start, lines.tell())
        if record.filled:
            found += 1
            yield record
        start = record.end


def _by_names(tables: dict[str, Iterator[_Record]], options: Options) -> tuple[_Record, str] | None:
    wanted = set(map(_key, options.schema.names))
    best: tuple[int, _Record, str] | None = None
    depth, passed = _MAX_RECORDS if options.skip_rows is None else 1, []
    for row in itertools.islice(itertools.zip_longest(*tables.values()), depth):
        for delimiter, record in zip(tables, row, strict=True):
            if record is not None:
                passed.append((delimiter, record))
                score = len(wanted.intersection(map(_key, _names(record))))
                best = (score, record, delimiter) if best is None or score > best[0] else best
        if best and 2 * best[0] > len(wanted):
            break
    if best is None:
        return None
    score, record, delimiter = best
    if not score:
        raise Unreadable(
            f"has no header that names any of {', '.join(options.schema.names[:10])}. "
            f"It begins with {delimiter.join(record.fields)[:100]!r}.",
            "Pass header=False if it has none, or the delimiter=... or encoding=... that it has.",
        )
    width = len(record.fields)
    for above in (other for mark, other in passed if mark == delimiter and other.start < record.start):
        if len(above.fields) == width and (2 * above.filled > width if width > 1 else _DATUM.fullmatch(*above.fields)):
            raise Unreadable(
                f"has a line above its header that looks like data: {delimiter.join(above.fields)[:100]!r}.",
                "Move the header to the top, or pass skipRows=N to pass over the N lines above it.",
            )
    return record, delimiter


def _regularity(records: Sequence[_Record], delimiter: str, known_width: int) -> tuple[float, bool, int]:
    """How well a delimiter explains the lines. A comma may be a decimal mark, so it loses a tie."""
    width = known_width or _usual_width(records)
    alike = sum(len(record.fields) == width for record in records) if width > 1 or known_width else 0
    return alike, delimiter != "," if alike and width > 1 else delimiter == ",", width


def _usual_width(records: Sequence[_Record]) -> int:
    widths = Counter(len(record.fields) for record in records)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _below_titles(records: Sequence[_Record], delimiter: str) -> _Record:
    """The header. A line above it that could be the header itself is never passed over as a title."""
    at = records.index(header := _by_shape(records))
    if not at or records[at - 1].end < header.start or records[0].end < records[1].start:
        return header
    first, width = records[0], len(header.fields)
    are_names = all(field.strip() and field[0] != " " and not _DATUM.fullmatch(field) for field in first.fields)
    if are_names and len(first.fields) >= max(width - 1, 2):
        if _has_numbers([header]) or _end_in_delimiters(first, records[1:]):
            return first
    elif not (are_names and len(first.fields) == 1 and width == 2 and not _has_numbers(records)):
        return header
    raise Unreadable(
        f"begins with {delimiter.join(first.fields)[:100]!r}, which may be a title or the header.",
        f"If it is a title, pass skipRows={at}. Otherwise pass skipRows=0, and for one column a delimiter=... that the "
        "file does not hold.",
    )


def _has_numbers(records: Iterable[_Record]) -> bool:
    return any(_DATUM.fullmatch(field) for record in records for field in record.fields)


def _end_in_delimiters(header: _Record, rows: Iterable[_Record]) -> bool:
    """Whether the rows have one more field than the header, which is empty."""
    ends = {tuple(row.fields[len(header.fields) :]) for row in itertools.islice(rows, _GLANCED_ROWS)}
    return ends == {("",)}


def _by_shape(records: Sequence[_Record]) -> _Record:
    """Titles and notes fill few fields, or have fewer than the header and the line under it."""
    usual, fullest = _usual_width(records), max(record.filled for record in records)
    for at, record in enumerate(records[:-1]):
        shaped = len(record.fields) in (usual, len(records[at + 1].fields))
        whole = record.filled > 1 and len(record.fields) != usual  # It is the lines under it that are ragged.
        indexed = not record.fields[0] and all(record.fields[1:])  # As pandas writes it.
        if shaped and (2 * record.filled > min(fullest, usual) or whole or indexed):
            return record
    return records[0]


def _names(record: _Record) -> list[str]:
    return [" ".join(field.strip('\ufeff" ').split()) or f"column{at}" for at, field in enumerate(record.fields)]


def _header(record: _Record, delimiter: str, columns: Sequence[str], rows: Iterable[_Record]) -> Header:
    spaced = len(record.fields) > 1 and all(field.startswith(" ") for field in record.fields[1:])
    if _end_in_delimiters(record, rows):
        record = record._replace(fields=[*record.fields, ""])
    spelled, places = _names(record), {}
    names, stem_of = distinct(spelled, set(columns)), {name: stem for stem, name in stems(columns).items()}
    as_spelled, in_any_case, by_key = _index(spelled), _index(map(str.lower, names)), _index(map(_key, spelled))
    lowered = set(map(str.lower, columns))
    for column in columns:
        same = as_spelled.get(column) or as_spelled.get(stem_of.get(column, column))
        # A near name is no match if it is another column's.
        cased = [
            at
            for at in in_any_case.get(column.lower(), [])
            if spelled[at] not in stem_of.values() or names[at] != spelled[at]
        ]
        near = [at for at in by_key.get(_key(column), []) if names[at].lower() not in lowered]
        first, *others = same or cased or near or [-1]
        if unnamed := [names[at] for at in others if names[at].lower() not in lowered]:
            raise Unreadable(
                f"has {len(others) + 1} columns named {column!r}.",
                f"Name them in schema=...: the first is {names[first]!r}, and the next {unnamed[0]!r}.",
            )
        if first >= 0:
            places[column] = first
    places = places if columns else {name: at for at, name in enumerate(names)}
    return Header(Dialect(delimiter, len(names), spaced), names, places, record.start, record.end)


def _index(names: Iterable[str]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        places.setdefault(name, []).append(at)
    return places


def _key(name: str) -> str:
    """`Order ID`, `order_id` and `orderId` are one name."""
    return re.sub(r"[\s_-]+", "", name.casefold())
