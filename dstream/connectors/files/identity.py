"""Whether a file's content is what a ledger entry stands for: all of it, its start, an edit of it, or something else.

The fingerprint covers both ends of what was read, and the CRC all of it. Samples stand for a few single records, so
they still show where the others have been changed or cut off. All three are saved, so their form never changes.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from dstream.connectors.files.content import SMALL_BYTES, Content
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.listing import Stat
from dstream.connectors.files.reader import Reader

_SAMPLES = 8
_SAMPLED_BYTES = 16 << 10
_SEARCHED_ROWS = 4096
_BETWEEN_RECORDS = re.compile(rb"([\r\n]+|\}[, ]*\{)")

_FIRST_BYTES, _LIVE_BYTES, _STEP_BYTES = 1 << 30, 1 << 20, 32 << 20
_PER_NEW_BYTE = 2

Passes = dict[str, tuple[int, int, int, int] | None]
"""For each growing file, how far its check has got and the CRC there, and where it is to end and with what."""


class Sample(NamedTuple):
    """A record's bytes. A row of Parquet has no place, so its `size` is 0."""

    start: int
    size: int
    crc: int


def is_stored_as(reader: Reader, entry: Entry) -> bool:
    """Whether the file still begins with the stored bytes that `entry` stands for."""
    size = reader.content.size
    fits = size >= entry.span if reader.grows else size == entry.span
    return fits and reader.content.fingerprint(entry.span) == entry.fingerprint


def holds(reader: Reader, entry: Entry) -> bool:
    """Whether the file begins with what was read, though one of the two may be compressed."""
    content = reader.content
    if is_stored_as(reader, entry):
        return True
    if not reader.grows or not (content.packed or entry.span != entry.offset):
        return False
    if not all(_is_in_place(content, sample) for sample in _samples(entry)[:1]):  # This spares unpacking it all.
        return False
    if entry.checked == entry.offset:
        return content.crc(0, entry.offset) == entry.crc
    return content.fingerprint(entry.span, unpacked=True) == entry.fingerprint


def is_start_of(reader: Reader, entry: Entry) -> bool:
    """Whether the file is shorter than what was read, and agrees with it as far as that shows."""
    if not reader.grows or (length := reader.content.measure()) >= entry.offset:
        return False
    within = [sample for sample in _samples(entry) if sample.start + sample.size <= length]
    return bool(within) and all(_is_in_place(reader.content, sample) for sample in within)


def is_edit_of(reader: Reader, entry: Entry) -> bool:
    """Whether half of the sampled records are still there, or a quarter if the file was more than a few lines.

    With no samples, as in an entry of format 2, any other content may be an edit.
    """
    content, samples = reader.content, _samples(entry)
    needed = len(samples) / (4 if reader.grows and entry.offset > _SAMPLED_BYTES else 2)
    missing = [sample for sample in samples if not _is_in_place(content, sample)]
    parts: Iterable[Iterable[bytes]] = [] if reader.grows else [reader.first_rows(_SEARCHED_ROWS)]
    if reader.grows:
        sizes, starts = {sample.size for sample in missing}, range(0, content.measure(), SMALL_BYTES)
        chunks = (_BETWEEN_RECORDS.split(content.read(at, at + SMALL_BYTES + _SAMPLED_BYTES)) for at in starts)
        parts = ([record for record in chunk if len(record) in sizes] for chunk in chunks)
    for records in parts:
        present = set(map(crc32, records))
        if len(samples) - len(missing := [sample for sample in missing if sample.crc not in present]) >= needed:
            return True
    return len(samples) - len(missing) >= needed or is_start_of(reader, entry)


def agree(one: Content, other: Content) -> bool:
    """Whether the shorter of two files is the start of the longer."""
    first, second = one.read(0, _SAMPLED_BYTES), other.read(0, _SAMPLED_BYTES)
    if not (first.startswith(second) or second.startswith(first)):
        return False
    length = min(one.measure(), other.measure())
    return one.fingerprint(length, unpacked=True) == other.fingerprint(length, unpacked=True)


def sampled(reader: Reader, known: Entry | None, start: int, end: int) -> str:
    """The samples once the records from `start` to `end` have been read too: the first few, and the newest."""
    content, samples = reader.content, _samples(known) if known else []
    if samples and (content.packed or not reader.grows):  # The end cannot be had without reading all before it.
        return known.samples if known else ""
    if reader.grows:
        head, tail = (start, min(start + _SAMPLED_BYTES, end)), (max(end - _SAMPLED_BYTES, start), end)
        spans = [head] if content.packed or head == tail else [tail] if samples else [head, tail]
        records = [record for span in spans for record in _records(content, *span, start, end)]
        samples += [Sample(at, len(record), crc32(record)) for at, record in _spread(records)]
    else:
        samples = [Sample(0, 0, crc32(row)) for row in reader.first_rows(_SAMPLES)]
    del samples[_SAMPLES // 2 : -_SAMPLES // 2]
    return " ".join(f"{number:x}" for sample in samples for number in sample)


def _samples(entry: Entry) -> list[Sample]:
    numbers = [int(number, 16) for number in entry.samples.split()]
    return [Sample(*numbers[at : at + 3]) for at in range(0, len(numbers), 3)]


def _is_in_place(content: Content, sample: Sample) -> bool:
    return sample.size > 0 and crc32(content.read(sample.start, sample.start + sample.size)) == sample.crc


def _records(content: Content, low: int, high: int, start: int, end: int) -> Iterator[tuple[int, bytes]]:
    """The lines or JSON objects between two offsets. One that is cut off counts only at `start` or `end`, or alone."""
    parts, at = _BETWEEN_RECORDS.split(data := content.read(low, high)), low
    cut_first, cut_last = low != start, high != end and len(data) == high - low
    for place, part in enumerate(parts):
        is_cut = len(parts) > 1 and ((place == 0 and cut_first) or (place == len(parts) - 1 and cut_last))
        if part and place % 2 == 0 and not is_cut:
            yield at, part
        at += len(part)


def _spread(records: Sequence[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
    """A few from first to last. A line that repeats would be found in any file, so it is a last resort."""
    counts = Counter(record for _, record in records)
    records = [each for each in records if counts[each[1]] == 1] or records
    places = {at * (len(records) - 1) // (_SAMPLES - 1) for at in range(_SAMPLES)} if records else ()
    return [records[at] for at in sorted(places)]


def finds_edit(reader: Reader, stat: Stat, entry: Entry, passes: Passes, *, live: bool) -> bool:
    """Read again what was read of a file that has changed, for an edit between the ends that the fingerprint covers.

    A large file that is only growing would cost its whole size at every batch, so it is checked a part at a time.
    A compressed file needs none of this, since it ends in a checksum of its own.
    """
    content, name = reader.content, reader.content.name
    if entry.span <= SMALL_BYTES or content.compressed or entry.is_of(stat):
        return False
    at, crc, end, expected = 0, 0, entry.checked, entry.crc
    stop = end
    if stat.size > entry.size and stat.inode == entry.inode:
        budget = _FIRST_BYTES if name not in passes else _LIVE_BYTES if live else _STEP_BYTES
        at, crc, end, expected = passes.get(name) or (at, crc, end, expected)
        stop = min(end, at + budget + _PER_NEW_BYTE * (stat.size - entry.size))
    crc = content.crc(at, stop, crc)
    if stop == end and crc != expected:
        passes.pop(name, None)
        return True
    passes[name] = None if stop == end else (stop, crc, end, expected)
    return False
