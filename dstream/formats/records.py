"""A block of bytes as records, their values and faults, and the filter (`Sieve`) that rejects the malformed ones.

Each record that enters it stays in it, is dropped as blank, or is rejected with a reason, exactly once. A fault in a
part of a list, a map or a struct is a fault of its row.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Offsets = NDArray[np.int64]
Mask = NDArray[np.bool_]

MAX_RECORD_BYTES = 16 << 20
BLOCK_RECORDS = 1 << 17
"""The most records that are parsed or rejected together. Each takes some hundred bytes meanwhile, however short."""

_CACHED_BYTES = 1 << 19
_BIT_PLACES = np.array([byte.bit_length() - 1 for byte in range(256)])

_UTF8 = (
    r"^(?:[\x00-\x7f]|[\xc2-\xdf][\x80-\xbf]|(?:\xe0[\xa0-\xbf]|[\xe1-\xec\xee\xef][\x80-\xbf]|\xed[\x80-\x9f])"
    r"[\x80-\xbf]|(?:\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf][\x80-\xbf])*$"
)


class Values(NamedTuple):
    """A typed column. `faults`, if any row has one, says why that row's value could not be read, and is else null."""

    array: pa.Array
    faults: pa.Array | None = None


def line_bounds(data: bytes) -> Offsets:
    """Where each line begins, and then where the last one ends.

    >>> line_bounds(b"a\\n\\nbc").tolist()
    [0, 2, 3, 5]
    """
    return np.concatenate([[0], *_line_ends(data)])


def line_blocks(data: bytes) -> Iterator[Offsets]:
    """The bounds of the lines, as `blocks` that are not all held at once."""
    found = [np.zeros(1, np.int64)]
    for ends in _line_ends(data):
        found.append(ends)
        if sum(map(len, found)) > 4 * BLOCK_RECORDS:
            yield from blocks(bounds := np.concatenate(found))
            found = [bounds[-1:]]
    yield from blocks(np.concatenate(found))


def _line_ends(data: bytes) -> Iterator[Offsets]:
    view = np.frombuffer(data, np.uint8)
    for at in range(0, len(data), _CACHED_BYTES):
        yield _places(view[at : at + _CACHED_BYTES] == 10) + (at + 1)
    if data[-1:] not in (b"", b"\n"):
        yield np.array([len(data)])


def _places(flags: Mask) -> Offsets:
    """`flatnonzero`, which is twice as fast eight flags at a time, provided that no eight have two that are set."""
    packed = np.packbits(flags, bitorder="little")
    eights = np.flatnonzero(packed != 0)
    bits = packed.take(eights)
    return np.flatnonzero(flags) if (bits & (bits - 1)).any() else (eights << 3) + _BIT_PLACES.take(bits)


def blocks(bounds: Offsets) -> Iterator[Offsets]:
    """The bounds of the same records, in equal blocks of at most `BLOCK_RECORDS`."""
    if count := len(bounds) - 1:
        size = math.ceil(count / math.ceil(count / BLOCK_RECORDS))
        yield from (bounds[at : at + size + 1] for at in range(0, count, size))


def escapes(data: bytes, escape: str) -> Offsets:
    """Where `escape` stands before a byte, and is not itself escaped.

    >>> escapes(b"^a^^^b^", "^").tolist()
    [0, 2, 4]
    """
    if escape.encode() not in data:
        return np.zeros(0, np.int64)
    places = np.flatnonzero(np.frombuffer(data, np.uint8)[:-1] == ord(escape))
    runs = np.maximum.accumulate(np.where(np.diff(places, prepend=-2) > 1, places, 0))
    return places[(places - runs) & 1 == 0]


def slices(data: bytes, bounds: Offsets) -> pa.Array:
    """The bytes between each bound and the next, without a copy."""
    buffers = [None, pa.py_buffer(bounds.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(bounds) - 1, buffers)


def joined(records: pa.Array) -> pa.Buffer:
    """The bytes of all records, one after another, without a copy."""
    if not len(records):
        return pa.py_buffer(b"")
    _, offsets, data = records.buffers()
    first, last = np.frombuffer(offsets, np.int32)[[records.offset, records.offset + len(records)]]
    return data.slice(first, last - first) if last > first else pa.py_buffer(b"")


def first_bytes(records: pa.Array) -> NDArray[np.uint8]:
    """The first byte of each record, or 0 for one that is empty."""
    if not len(data := joined(records)):
        return np.zeros(len(records), np.uint8)
    offsets = np.frombuffer(records.buffers()[1], np.int32)[records.offset : records.offset + len(records) + 1]
    return np.frombuffer(data, np.uint8).take(offsets[:-1] - offsets[0], mode="clip") * (np.diff(offsets) > 0)


def all_begin_with(records: pa.Array, byte: bytes) -> bool:
    """Whether each record has that first byte. It is several times faster than Arrow's `starts_with`."""
    return bool((first_bytes(records) == ord(byte)).all())


def as_array(column: pa.ChunkedArray) -> pa.Array:
    """A column as one array, without a copy if it is one already."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def mask(flags: pa.Array) -> Mask:
    """Booleans for NumPy, with null as false."""
    return (pc.fill_null(flags, False) if flags.null_count else flags).to_numpy(zero_copy_only=False)


def matches(texts: pa.Array, pattern: str) -> Mask:
    """Which of `texts` the regular expression is found in."""
    return mask(pc.match_substring_regex(texts, pattern))


def concat(*parts: Any) -> pa.Array:
    """Join texts row by row. A row is null if any of its parts is."""
    return pc.binary_join_element_wise(*parts, "")


def fault_where(bad: Mask, reason: str | pa.Array) -> pa.Array | None:
    """Faults for the rows that are `bad`."""
    return pc.if_else(bad, reason, None) if bad.any() else None


def first_fault(faults: Iterable[pa.Array | None]) -> pa.Array | None:
    """Each row's first fault."""
    found = [fault for fault in faults if fault is not None]
    return pc.coalesce(*found) if found else None


def within(place: str, values: Values) -> Values:
    """Say where the faults lie."""
    return values if values.faults is None else Values(values.array, concat(place, values.faults))


def not_utf8(records: pa.Array) -> Mask:
    """Which binary values are not text."""
    try:
        records.view(pa.string()).validate(full=True)
    except pa.ArrowInvalid:
        return mask(pc.invert(pc.match_substring_regex(records, _UTF8)))
    return np.zeros(len(records), bool)


def printable(records: pa.Array) -> pa.Array:
    """Binary records as text, without their line ending. Bytes that are not UTF-8 are escaped."""
    records = pc.ascii_rtrim(records.view(pa.string()), "\r\n").view(pa.binary())
    if (bad := not_utf8(records)).any():
        distinct = records.filter(bad).dictionary_encode()
        escaped = [record.decode(errors="backslashreplace").encode() for record in distinct.dictionary.to_pylist()]
        records = pc.replace_with_mask(records, bad, pa.array(escaped, pa.binary()).take(distinct.indices))
    return records.view(pa.string())


class Sieve:
    """`records` are those still in. `malformed` lists the offsets in `data`, the text and the faults of the others."""

    def __init__(self, data: bytes, bounds: Offsets, encoding: str = "utf-8") -> None:
        self.records, self._starts = slices(data, bounds), bounds[:-1]
        self.malformed: list[tuple[Offsets, pa.Array, pa.Array]] = []
        if np.frombuffer(joined(self.records), np.uint8).max(initial=0) > 127:  # `isascii` would hold the GIL.
            reason = f"the record is not {encoding} text. If the file is in another encoding, pass it as encoding=..."
            self.set_aside(fault_where(not_utf8(self.records), reason))
        self.records = self.records.view(pa.string())

    def __len__(self) -> int:
        return len(self.records)

    def count_malformed(self) -> int:
        return sum(len(offsets) for offsets, _, _ in self.malformed)

    def drop(self, blank: Mask) -> None:
        """Take out what holds no data."""
        if blank.any():
            self.records, self._starts = self.records.filter(~blank), self._starts[~blank]

    def set_aside(self, faults: pa.Array | None) -> None:
        """Take out the records that have a fault."""
        if faults is not None:
            bad = mask(faults.is_valid())
            self.malformed.append((self._starts[bad], printable(self.records.filter(bad)), faults.filter(bad)))
            self.drop(bad)

    def finish(self, columns: dict[str, Values]) -> dict[str, pa.Array]:
        """Take out the records with a fault in any column, and return the others' values."""
        faults = first_fault(within(f"column {name}: ", values).faults for name, values in columns.items())
        self.set_aside(faults)
        return {name: v.array if faults is None else v.array.filter(faults.is_null()) for name, v in columns.items()}


def is_sequence(kind: pa.DataType) -> bool:
    """Whether a type is a list of any kind."""
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def struct_of(fields: Mapping[str, Values], nulls: Mask, kind: pa.DataType) -> Values:
    """Structs of `fields`, which are in the order of `kind`."""
    array = pa.StructArray.from_arrays([v.array for v in fields.values()], fields=list(kind), mask=pa.array(nulls))
    return Values(array, first_fault(within(f"{name}: ", values).faults for name, values in fields.items()))


def list_of(shape: pa.Array, items: Values, kind: pa.DataType) -> Values:
    """Lists or maps as long as the lists of `shape`, filled with `items`. A map's items are structs of two fields."""
    lengths = pc.fill_null(pc.list_value_length(shape), 0).to_numpy()
    offsets, nulls, faults = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32()), shape.is_null(), None
    if items.faults is not None:
        bad = np.flatnonzero(mask(items.faults.is_valid()))[::-1]
        culprits = np.full(len(shape), -1)
        culprits[np.repeat(np.arange(len(shape)), lengths)[bad]] = bad
        faults = items.faults.take(pa.array(culprits, mask=culprits < 0))
    if pa.types.is_map(kind):
        keys, values = items.array.flatten()
        if keys.null_count:  # Only in rows that have a fault, but no map can hold one.
            kept = mask(keys.is_valid())
            offsets = pa.array(np.concatenate([[0], np.cumsum(kept)])[offsets.to_numpy()], pa.int32())
            keys, values = keys.filter(kept), values.filter(kept)
        return Values(pa.MapArray.from_arrays(offsets, keys, values, type=kind, mask=nulls), faults)
    lists = pa.ListArray.from_arrays(offsets, items.array, mask=nulls)
    if pa.types.is_fixed_size_list(kind):
        wrong_size = (lengths != kind.list_size) & ~mask(nulls)
        faults = first_fault([faults, fault_where(wrong_size, f"the list does not have {kind.list_size} items")])
        lists = lists.take(pa.array(np.arange(len(lists)), mask=wrong_size))
    return Values(lists.cast(kind), faults)


def entries_of(keys: Values, values: Values) -> Values:
    """The items of a map, for `list_of`."""
    faults = first_fault([keys.faults, fault_where(mask(keys.array.is_null()), "a key is null"), values.faults])
    return Values(pa.StructArray.from_arrays([keys.array, values.array], ["key", "value"]), faults)
