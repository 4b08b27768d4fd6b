"""The 64-bit key hash, by which rows are hash-partitioned.

Saved state is sorted by these values, so they are part of the checkpoint format and never change.
A hash's top 32 bits are its slot, which is like a key group in Flink; a partition is a range of slots.

A Python key is hashed as bytes that are the same exactly when the keys are equal, in every process and release.
They also identify it in saved state, so they too are part of the format.
"""

import contextlib
import dataclasses
import enum
import math
import numbers
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dstream.core import codes

Hashes = NDArray[np.uint64]
Indices = NDArray[np.int64]

HASH = "_ds_hash"
SLOTS = 1 << 32

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_NULL = np.uint64(0x6A09E667F3BCC908)
_TAIL_MASKS = np.array([2**64 - 1] + [2 ** (8 * size) - 1 for size in range(1, 8)], np.uint64)


def hashable(kind: pa.DataType) -> bool:
    """Whether a column of this type can be a key."""
    return not (pa.types.is_nested(kind) or pa.types.is_interval(kind))


def hash_columns(columns: Sequence[pa.Array | pa.ChunkedArray], rows: int) -> Hashes:
    """Hash each row of `columns`. Equal values hash alike whatever their integer, float or string width."""
    hashes = np.zeros(rows, np.uint64)
    if rows:
        for column in columns:
            chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
            hashes *= _GOLDEN
            hashes += np.concatenate([_hash_array(chunk) for chunk in chunks if len(chunk)])
            _mix(hashes)
    return hashes


def with_hash(table: pa.Table, keys: Sequence[str]) -> pa.Table:
    """Append the hash of `keys` as the column `HASH`."""
    return table.append_column(HASH, pa.array(hash_columns([table[key] for key in keys], table.num_rows)))


def partition_of(hashes: Hashes, num_partitions: int) -> Indices:
    """The partition of each hash, among `num_partitions`."""
    return (((hashes >> np.uint64(32)) * np.uint64(num_partitions)) >> np.uint64(32)).astype(np.int64)


def slots_of(partition: int, num_partitions: int) -> tuple[int, int]:
    """The half-open range of slots that `partition_of` sends to `partition`."""
    return -(-partition * SLOTS // num_partitions), -(-(partition + 1) * SLOTS // num_partitions)


def _mix(values: Hashes) -> Hashes:
    """The SplitMix64 finaliser, in place."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def _hash_array(array: pa.Array) -> Hashes:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.null_count == len(array):
        return np.full(len(array), _NULL)
    hashes = _words(array) + _GOLDEN
    if array.null_count:
        hashes[array.is_null().to_numpy(zero_copy_only=False)] = _NULL
    return hashes


def _words(array: pa.Array) -> Hashes:
    """One 64-bit word for each value; anything where it is null."""
    kind = array.type
    if pa.types.is_floating(kind):
        floats = array.cast(pa.float64()).to_numpy(zero_copy_only=False) + 0.0  # The sum turns -0.0 into 0.0.
        floats[np.isnan(floats)] = np.nan
        return floats.view(np.uint64)
    if pa.types.is_temporal(kind):
        array = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    if pa.types.is_integer(array.type) or pa.types.is_boolean(kind):
        return pc.fill_null(array.cast(pa.int64(), safe=False), 0).to_numpy().view(np.uint64)
    if pa.types.is_decimal(kind):
        array = array.cast(pa.large_string())
    return _fold_bytes(array.cast(pa.large_binary()))


def _fold_bytes(array: pa.Array) -> Hashes:
    """Sum each value's 8-byte words, each mixed with its position first."""
    _, offset_buffer, data_buffer = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[array.offset : array.offset + len(array) + 1]
    first, size = int(offsets[0]), int(offsets[-1] - offsets[0])
    padded = np.zeros(size + 8, np.uint8)
    if size:
        padded[:size] = np.frombuffer(data_buffer, np.uint8, size, first)
    word_at_byte: Hashes = np.ndarray((size + 1,), "<u8", padded, strides=(1,))
    lengths = np.diff(offsets)
    counts = (lengths + 7) >> 3
    ends = np.cumsum(counts)
    positions = np.arange(ends[-1]) - np.repeat(ends - counts, counts)
    words = word_at_byte[np.repeat(offsets[:-1] - first, counts) + (positions << 3)]
    filled = counts > 0
    words[ends[filled] - 1] &= _TAIL_MASKS[lengths[filled] & 7]
    words += (positions + 1).view(np.uint64) * _GOLDEN
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(_mix(words))])
    return sums[ends] - sums[ends - counts] + lengths.view(np.uint64)


def encode_keys(keys: Iterable[Any], *, exact: bool = True) -> pa.Array:
    """Encode each key. Unless `exact`, keys with an equality of their own are allowed and may share their bytes."""
    keys = list(keys)
    if set(map(type, keys)) == {str}:
        with contextlib.suppress(UnicodeEncodeError):
            texts = pa.array(keys, pa.large_string()).cast(pa.large_binary())
            return pc.binary_replace_slice(texts, 0, 0, b"s")
    return pa.array([_encode(key, exact) for key in keys], pa.large_binary())


def hash_keys(keys: Iterable[Any]) -> Hashes:
    """Hash each key. Keys that are equal in Python hash alike.

    >>> len(set(hash_keys([1, 1.0, True, np.int8(1)]))), len(set(hash_keys([1, "1", (1,), None])))
    (1, 4)
    """
    encoded = encode_keys(keys, exact=False)
    return hash_columns([encoded], len(encoded))


def _encode(key: Any, exact: bool) -> bytes:
    if isinstance(key, str):
        return b"s" + str.encode(key, "utf-8", "surrogatepass")
    if isinstance(key, int):
        return b"i%x" % key
    if key is None:
        return b"n"
    if isinstance(key, tuple):
        return b"t" + _join(_encode(part, exact) for part in key)
    if isinstance(key, bytes):
        return b"b" + key
    if isinstance(key, frozenset):
        return b"z" + _join(sorted(_encode(part, exact) for part in key))
    if isinstance(key, np.datetime64 | np.timedelta64):
        return _encode(key.astype(f"{key.dtype.kind}8[us]").item(), exact)
    if isinstance(key, np.generic) and not isinstance(key.item(), np.generic):
        return _encode(key.item(), exact)
    if isinstance(key, numbers.Number):
        return _encode_number(key)
    if isinstance(key, date | time | timedelta):
        return _encode_time(key)
    return _encode_object(key, exact)


def _join(parts: Iterable[bytes]) -> bytes:
    return b"".join(b"%x:%b" % (len(part), part) for part in parts)


def _encode_number(key: Any) -> bytes:
    if key.imag:
        return b"c" + _join([_encode_number(key.real), _encode_number(key.imag)])
    real = key.real
    if isinstance(real, Decimal) and real.is_nan():
        return b"fnan"
    if not isinstance(real, Fraction) and not (real.is_finite() if isinstance(real, Decimal) else math.isfinite(real)):
        return b"f" + repr(float(real)).encode()
    numerator, denominator = real.as_integer_ratio()
    return b"i%x" % numerator if denominator == 1 else b"r%x/%x" % (numerator, denominator)


def _encode_time(key: date | time | timedelta) -> bytes:
    if isinstance(key, timedelta):
        return b"l%x" % (key // timedelta(microseconds=1))
    if isinstance(key, time):
        return b"o" + _encode_time(datetime.combine(date(2000, 1, 2), key))
    if isinstance(key, datetime) and key.utcoffset() is not None:
        key = key.astimezone(UTC)
    return b"d" + key.isoformat().encode()


def _encode_object(key: Any, exact: bool) -> bytes:
    # The module is left out, since a job's classes are in `__main__` or not, depending on how it is run.
    name = type(key).__name__.encode()
    if isinstance(key, enum.Enum):
        return b"e" + _join([name, str(key.name).encode()])
    if isinstance(key, UUID):
        return b"u" + key.bytes
    if isinstance(key, PurePath):
        return b"p" + _encode(str(key), exact)
    if type(key).__hash__ is None:
        raise TypeError(f"unhashable type: {type(key).__name__!r} cannot be a key")
    if dataclasses.is_dataclass(key) and _compares_by_fields(key):
        values = (getattr(key, field.name) for field in dataclasses.fields(key) if field.compare)
        return b"k" + _join([name, *(_encode(value, exact) for value in values)])
    if exact:
        raise codes.UNSUPPORTED_TYPE(
            f"a key of type {type(key).__name__} cannot be saved in state, since only its own code can compare it.",
            "Use numbers, text, bytes, dates, None, or tuples, frozensets and frozen dataclasses of them.",
        )
    return b"x"  # Always right, though all such keys go to one partition.


def _compares_by_fields(key: Any) -> bool:
    """Whether `__eq__` is the one that `dataclass` generates, which has no source file."""
    code = getattr(type(key).__eq__, "__code__", None)
    return code is not None and code.co_filename.startswith("<string")
