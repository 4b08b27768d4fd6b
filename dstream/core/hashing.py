"""The 64-bit key hash, by which rows are hash-partitioned.

Saved state is sorted by these values, so they are part of the checkpoint format and never change.
A hash's top 32 bits are its slot, which is like a key group in Flink; a partition is a range of slots.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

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
