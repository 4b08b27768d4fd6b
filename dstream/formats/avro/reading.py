"""Avro messages that share a writer's schema, as the columns of a reader's, by Avro's rules of schema resolution.

Python runs once for each field, and not for each message. Fields that the reader lacks are only skipped. Lists of
anything but numbers cost a turn for each item of the longest.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.formats.avro.cursor import Cursor
from dstream.formats.avro.schemas import PROMOTIONS, SCALARS, Field, Type, record
from dstream.formats.avro.writing import write_default
from dstream.formats.logical_types import fitted
from dstream.formats.records import Offsets, Values

_FIXED_WIDTH = {"boolean": "u1", "float": "<f4", "double": "<f8"}
_VARIABLE_WIDTH = ("int", "long", "enum")
_STRING = Type("string", pa.string())


def read(messages: pa.Array, writer: Type, reader: Type) -> Values:
    """One value of `reader.arrow` from each message."""
    cursor = Cursor.over(messages)
    array = _read(cursor, writer, reader)
    cursor.fail(cursor.at < cursor.end, "the message is longer than its schema says")
    return Values(array, cursor.all_faults())


def counterpart(field: Field, others: tuple[Field, ...]) -> Field | None:
    """The field of the same name, or else of an alias that either has, or else of the name in another letter case."""
    tests: list[Callable[[Field], bool]] = [
        lambda other: other.name == field.name,
        lambda other: other.name in field.aliases or field.name in other.aliases,
        lambda other: other.name.lower() == field.name.lower(),
    ]
    return next((other for test in tests for other in others if test(other)), None)


def _read(cursor: Cursor, writer: Type, reader: Type) -> pa.Array:
    reader = reader.plain
    if not len(cursor) or writer.kind == "null":
        return pa.nulls(len(cursor), reader.arrow)
    if writer.kind == "union":
        return _union(cursor, writer, reader)
    if reader.kind == "union":
        return _member(cursor, Field(writer.name or writer.kind, writer), reader)
    if writer.kind == reader.kind == "record" and not (writer.logical or reader.logical):
        return _record(cursor, writer, reader)
    if writer.items and reader.items and writer.kind == reader.kind:
        return _collection(cursor, writer, writer.items, reader.items)
    if writer.kind == "record":
        raw = _record(cursor, writer, record(writer.fields))
    else:
        raw = _collection(cursor, writer, writer.items, writer.items) if writer.items else _scalar(cursor, writer)
    return cursor.accept(_resolved(raw, writer, reader))


def _resolved(raw: pa.Array, writer: Type, reader: Type) -> Values:
    is_promoted = reader.kind in PROMOTIONS.get(writer.kind, ())
    if writer.kind == "enum" and reader.default_symbol:
        raw = pc.if_else(pc.is_in(raw, pa.array(reader.symbols)), raw, reader.default_symbol)
    if writer.logical:
        return fitted(writer.logical.read(raw), reader.arrow)
    if reader.logical and (writer.kind == reader.kind != "record" or is_promoted):
        return fitted(reader.logical.read(raw), reader.arrow)
    if is_promoted and pa.types.is_floating(reader.arrow):
        return Values(raw.cast(reader.arrow, safe=False))
    return (
        Values(raw.cast(reader.arrow)) if is_promoted and reader.kind == "long" else fitted(Values(raw), reader.arrow)
    )


def _scalar(cursor: Cursor, writer: Type) -> pa.Array:
    kind = writer.kind
    if kind == "boolean":
        cursor.fail((octets := cursor.numbers("u1")) > 1, "it is neither true nor false")
        return pa.array(octets > 0)
    if kind in _FIXED_WIDTH:
        return pa.array(cursor.numbers(_FIXED_WIDTH[kind]))
    if kind == "enum":
        return pa.array([*writer.symbols, ""]).take(cursor.index(len(writer.symbols), "enum has no symbol"))
    if kind == "int":
        narrow = (numbers := cursor.longs()).astype(np.int32)
        cursor.fail(narrow != numbers, "an int has over 32 bits")
        return pa.array(narrow)
    if kind == "long":
        return pa.array(cursor.longs())
    data = cursor.binary(writer.size if kind == "fixed" else cursor.longs())
    return cursor.accept(fitted(Values(data), SCALARS[kind]))


def _skip(cursor: Cursor, writer: Type) -> None:
    kind = writer.kind
    if kind == "record":
        for field in writer.fields:
            _skip(cursor, field.type)
    elif kind == "union":
        for branch, some in _branches(cursor, writer):
            _skip(own := cursor.pick(some), branch.type)
            cursor.at[some] = own.at
    elif writer.items:
        _items(cursor, writer, writer.items)
    elif kind in _VARIABLE_WIDTH:
        cursor.longs()
    else:
        cursor.skip(cursor.longs() if kind in ("string", "bytes") else _width(writer))


def _width(writer: Type) -> int:
    return np.dtype(_FIXED_WIDTH[writer.kind]).itemsize if writer.kind in _FIXED_WIDTH else writer.size


def _record(cursor: Cursor, writer: Type, reader: Type) -> pa.Array:
    sources = {field.name: counterpart(field, writer.fields) for field in reader.fields}
    found, place = {}, cursor.place
    for written in writer.fields:
        cursor.place, start = f"{place or 'column '}{written.name}: ", cursor.at
        wanted = [field for field in reader.fields if sources[field.name] is written]
        for field in wanted:
            cursor.at = start
            found[field.name] = _read(cursor, written.type, field.type)
        if not wanted:
            _skip(cursor, written.type)
    cursor.place = place
    arrays = [found[field.name] if field.name in found else _default(cursor, field) for field in reader.fields]
    return pa.Array.from_buffers(record(reader.fields).arrow, len(cursor), [None], children=arrays)


def _default(cursor: Cursor, field: Field) -> pa.Array:
    if field.default is None:
        return pa.nulls(len(cursor), field.type.arrow)
    try:
        one, fault = read(pa.array([write_default(field.type, field.default)]), field.type, field.type)
    except (ValueError, TypeError, AttributeError, OverflowError, StopIteration):
        one, fault = pa.nulls(1, field.type.arrow), True
    cursor.fail(np.full(len(cursor), fault is not None), f"the default of {field.name} does not fit its type")
    return one.take(np.zeros(len(cursor), np.int64))


def _branches(cursor: Cursor, union: Type) -> list[tuple[Field, Offsets]]:
    """Each branch that has values, and their places."""
    chosen = cursor.index(len(union.fields), "union has no branch")
    places = ((field, np.flatnonzero(chosen == at)) for at, field in enumerate(union.fields))
    return [(field, some) for field, some in places if len(some) and field.type.kind != "null"]


def _union(cursor: Cursor, writer: Type, reader: Type) -> pa.Array:
    arrays, picks = [pa.nulls(1, reader.arrow)], np.zeros(len(cursor), np.int64)
    for branch, some in _branches(cursor, writer):
        own = cursor if len(some) == len(cursor) else cursor.pick(some)
        as_member = writer.plain is writer and reader.kind == "record" and counterpart(branch, reader.fields)
        array = _member(own, branch, reader) if as_member else _read(own, branch.type, reader)
        if own is cursor:
            return array
        cursor.at[some], picks[some] = own.at, np.arange(len(some)) + sum(map(len, arrays))
        arrays.append(array)
    return pa.concat_arrays(arrays).take(picks)


def _member(cursor: Cursor, branch: Field, reader: Type) -> pa.Array:
    """A struct with a field for each branch, of which one is set."""
    members = tuple(reader.members)
    wider = (member for member in members if member.type.kind in PROMOTIONS.get(branch.type.kind, ()))
    if (member := counterpart(branch, members) or next(wider, None)) is None:
        cursor.fail(np.ones(len(cursor), bool), f"the union has no branch for {branch.name}")
    arrays = [
        _read(cursor, branch.type, m.type) if m is member else pa.nulls(len(cursor), m.type.arrow) for m in members
    ]
    return pa.StructArray.from_arrays(arrays, fields=list(reader.arrow))


def _collection(cursor: Cursor, writer: Type, written: Type, wanted: Type) -> pa.Array:
    owners, starts, ends = _items(cursor, writer, written)
    order = np.argsort(starts, kind="stable")
    items = Cursor(cursor.data, cursor.faults, cursor.rows[owners[order]], starts[order], ends[order], cursor.place)
    offsets = pa.array(np.append(0, np.cumsum(np.bincount(owners, minlength=len(cursor)))), pa.int32())
    if writer.kind == "array":
        return pa.ListArray.from_arrays(offsets, _read(items, written, wanted))
    keys = pc.fill_null(_read(items, _STRING, _STRING), "")
    return pa.MapArray.from_arrays(offsets, keys, _read(items, written, wanted))


def _items(cursor: Cursor, writer: Type, item: Type) -> tuple[Offsets, Offsets, Offsets]:
    """Go past lists or maps. For each of their items: which place of the cursor it is from, its start and its end."""
    item = record([Field("key", _STRING), Field("value", item)]) if writer.kind == "map" else item
    found, open_ = [(np.zeros(0, np.int64),) * 3], np.arange(len(cursor))
    cursor.at = cursor.at.copy()
    while len(open_):
        counts = (block := cursor.pick(open_)).longs()
        if len(sized := np.flatnonzero(counts < 0)):  # Such a block also gives its size in bytes.
            (own := block.pick(sized)).longs()
            block.at[sized], counts = own.at, np.abs(counts)
        block.fail(too_many := (counts < 0) | (counts > block.end - block.at), "a list is longer than its message")
        counts[too_many] = 0
        found += [(open_[owners], starts, ends) for owners, starts, ends in _block(block, counts, item)]
        cursor.at[open_] = block.at
        open_ = open_[counts > 0]
    owners, starts, ends = map(np.concatenate, zip(*found, strict=True))
    return owners, starts, ends


def _block(cursor: Cursor, counts: Offsets, item: Type) -> list[tuple[Offsets, Offsets, Offsets]]:
    if not counts.any():
        return []
    if item.kind in (*_FIXED_WIDTH, "fixed", *_VARIABLE_WIDTH):
        return [_numbers(cursor, counts, item)]
    found, some = [], np.flatnonzero(counts)
    while len(some):
        start = (own := cursor.pick(some)).at.copy()
        _skip(own, item)
        found.append((some, start, own.at))
        cursor.at[some] = own.at
        some = some[(counts[some] > len(found)) & (own.at < own.end)]
    return found


def _numbers(cursor: Cursor, counts: Offsets, item: Type) -> tuple[Offsets, Offsets, Offsets]:
    """Their bounds follow from their width, or from the one byte of each that has no top bit."""
    owners = np.repeat(np.arange(len(counts)), counts)
    ranks = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    if item.kind in _VARIABLE_WIDTH:
        stops = np.flatnonzero(cursor.data[cursor.at[0] : cursor.end[-1] + 8] < 128) + (cursor.at[0] + 1)
        stops = np.append(stops, len(cursor.data))
        ends = stops.take(np.searchsorted(stops, cursor.at, "right")[owners] + ranks, mode="clip")
    else:
        ends = cursor.at[owners] + (ranks + 1) * _width(item)
    starts = np.where(ranks > 0, np.roll(ends, 1), cursor.at[owners])
    limits = cursor.end[owners]
    cursor.skip(np.where(counts > 0, ends[np.cumsum(counts) - 1] - cursor.at, 0))
    return owners, np.minimum(starts, limits), np.minimum(ends, limits)
