"""Which partition each row lands in. Wherever PySpark's answer is the same on every run, this gives that answer."""

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from dstream.core import codes
from dstream.core.errors import blame
from dstream.core.hashing import Indices, encode_keys, hash_columns
from dstream.core.task import Task
from dstream.execution.closures import Frozen
from dstream.execution.dataset import BY_HASH, Dataset, Leaf, Narrow, from_partitions, union
from dstream.execution.formats import ROWS, Pairs, members_of, pick
from dstream.rdd import loops

BY_PORTABLE_HASH = "portable"
"""The partitioner of pairs that the default `partitionFunc` has placed. State is placed otherwise, `BY_HASH`."""

UNKNOWN = "unknown"
"""The partitioner of pairs that were placed somehow. No step trusts it, but unions do not widen, as in PySpark."""

_SLICED_TOGETHER = 1024
_PARTITIONED_TOGETHER = 10
_Totals: Any = type({}.items())
"""What a combiner gives."""


@functools.lru_cache(maxsize=1 << 16)
def portable_hash(x: Any) -> int:
    """The default `partitionFunc`: a hash that is the same in every process, and alike for equal keys.

    Whole numbers and `None` hash as in PySpark, since jobs use them to choose a partition.

    Args:
        x: The key.

    >>> from dstream import portable_hash
    >>> portable_hash(7), portable_hash(None), portable_hash((1, None)) == portable_hash((1.0, None))
    (7, 0, True)
    """
    return int(_hashes([x])[0])


def sliced(rows: Iterable[Any], num_partitions: int) -> Dataset:
    """Cut a collection into `num_partitions` runs of rows. PySpark cuts a list only between its pickled blocks."""
    if isinstance(rows, range):
        ranges = [rows[start:end] for start, end in _cuts(len(rows), num_partitions)]
        return Leaf("range", ROWS, ranges, lambda task, part: part)
    rows = list(rows)
    block = max(1, min(len(rows) // num_partitions, _SLICED_TOGETHER))
    parts = [rows[start * block : end * block] for start, end in _cuts(-(-len(rows) // block), num_partitions)]
    return from_partitions("parallelize", ROWS, parts)


def coalesced(dataset: Dataset, num_partitions: int) -> Dataset:
    """Join neighbouring partitions until there are at most `num_partitions`."""
    cuts = _cuts(dataset.num_partitions, min(num_partitions, dataset.num_partitions))
    return Narrow(
        "coalesce", len(cuts), ROWS, [dataset], _chained, reads=lambda i: [(0, old) for old in range(*cuts[i])]
    )


def partitioned(dataset: Dataset, num_partitions: int) -> Dataset:
    """Distribute blocks of rows round-robin to `num_partitions` partitions."""

    def split(task: Task, index: int, data: Iterable[Any]) -> list[list[Any]]:
        rows = list(data)
        buckets: list[list[Any]] = [[] for _ in range(num_partitions)]
        starts = range(0, len(rows), _PARTITIONED_TOGETHER)
        for turn, start in enumerate(starts, _first_turn(index, num_partitions) + 1):
            buckets[turn % num_partitions] += rows[start : start + _PARTITIONED_TOGETHER]
        return buckets

    return dataset.shuffle("repartition", num_partitions, split)


def by_key(dataset: Dataset, step: str, num_partitions: int, partition_func: Callable[[Any], int]) -> Dataset:
    """Bring the pairs of each key together, unless they already are."""
    if partition_func is portable_hash:
        split = functools.partial(_split_by_hash, step, num_partitions)
        return dataset.shuffle(step, num_partitions, split, BY_PORTABLE_HASH)
    split = functools.partial(_split_by, step, num_partitions, Frozen([partition_func]))
    return dataset.shuffle(step, num_partitions, split, partition_func)


class Partitioner(NamedTuple):
    """How an RDD's pairs were placed. Calling it gives a key's partition."""

    numPartitions: int
    partitionFunc: Callable[[Any], int]

    def __call__(self, k: Any) -> int:
        return self.partitionFunc(k) % self.numPartitions


@dataclass(frozen=True, eq=False)
class Union:
    """Datasets and other unions, one after another. It is flattened once, so a chain of unions costs its length."""

    members: Sequence["Dataset | Union"]

    def __call__(self) -> Dataset:
        flat, stack = [], list(reversed(self.members))
        while stack:
            if isinstance(member := stack.pop(), Union):
                stack.extend(reversed(member.members))
            else:
                flat.append(member)
        # A step of its own, so that caching the union of one dataset does not cache that dataset.
        return union(flat) if len(flat) != 1 else flat[0].map("union", _chained)


def united(members: Sequence[Dataset | Union]) -> Dataset | Union:
    """The rows of all `members`. Those that are partitioned alike are joined partition by partition, and stay so."""
    filled = [member for member in members if isinstance(member, Union) or member.num_partitions]
    datasets = [member for member in filled if isinstance(member, Dataset)]
    if len(datasets) == len(filled) and len({dataset.num_partitions for dataset in datasets}) == 1:
        first, placed = datasets[0], [dataset.partitioner for dataset in datasets]
        if first.partitioner is not None and placed.count(first.partitioner) == len(placed):
            return Narrow("union", first.num_partitions, ROWS, datasets, _chained, partitioner=first.partitioner)
        if all(partitioner in (BY_HASH, BY_PORTABLE_HASH, UNKNOWN) for partitioner in placed):
            return Narrow("union", first.num_partitions, ROWS, datasets, _chained, partitioner=UNKNOWN)
    return Union(filled)


def cartesian(left: Dataset, right: Dataset) -> Dataset:
    """A partition for each two partitions, one of each dataset."""
    across = right.num_partitions

    def reads(index: int) -> list[tuple[int, int]]:
        return [(0, index // across), (1, index % across)]

    def product(task: Task, index: int, *parts: Iterable[Any]) -> Iterable[Any]:
        return itertools.product(*parts)

    return Narrow("cartesian", left.num_partitions * across, ROWS, [left, right], product, reads=reads, fans_out=True)


def zipped(left: Dataset, right: Dataset) -> Dataset:
    """Pair the rows of corresponding partitions."""
    if left.num_partitions != right.num_partitions:
        raise codes.PARTITION_MISMATCH(
            f"zip needs RDDs with the same number of partitions, not {left.num_partitions} and {right.num_partitions}."
        )

    def pairs(task: Task, index: int, *parts: Iterable[Any]) -> Iterable[Any]:
        missing = object()
        for pair in itertools.zip_longest(*parts, fillvalue=missing):
            if pair[0] is missing or pair[1] is missing:
                raise codes.PARTITION_MISMATCH(
                    f"zip needs the same number of rows in each partition, and partition {index} differs.",
                    "Give both RDDs keys with zipWithIndex, and join them.",
                )
            yield pair

    return Narrow("zip", left.num_partitions, ROWS, [left, right], pairs)


def _cuts(size: int, num_partitions: int) -> list[tuple[int, int]]:
    return [(index * size // num_partitions, (index + 1) * size // num_partitions) for index in range(num_partitions)]


def _chained(task: Task, index: int, *parts: Iterable[Any]) -> Iterable[Any]:
    return itertools.chain(*parts)


def _split_by_hash(step: str, num_partitions: int, task: Task, index: int, pairs: Iterable[Any]) -> list[Any]:
    def members(keys: list[Any]) -> list[Indices]:
        return list(loops.call(task, step, lambda: members_of(_hashes(keys) % num_partitions, num_partitions)))

    if num_partitions == 1:
        return [list(pairs)]
    if isinstance(pairs, _Totals):
        keys, values = list(pairs.mapping), list(pairs.mapping.values())
        return [Pairs(pick(keys, own), pick(values, own)) if len(own) else [] for own in members(keys)]
    rows = list(pairs)
    return [pick(rows, own) for own in members(list(loops.call(task, step, lambda: [row[0] for row in rows])))]


def _hashes(keys: list[Any]) -> Indices:
    """Python's own hash of a whole number is the same in every process."""
    if all(type(key) is int for key in keys):
        return np.fromiter(map(hash, keys), np.int64, len(keys))
    encoded = encode_keys(keys, exact=False)
    hashes = hash_columns([encoded], len(keys)).view(np.int64)
    wholes = np.flatnonzero(pc.starts_with(encoded, "i"))
    hashes[wholes] = [hash(int(code[1:], 16)) for code in encoded.take(wholes).to_pylist()]
    hashes[np.flatnonzero(pc.equal(encoded, b"n"))] = 0
    return hashes


def _split_by(step: str, num_partitions: int, frozen: Frozen, task: Task, index: int, pairs: Any) -> list[Any]:
    [fn] = frozen.of(task)
    buckets: list[list[Any]] = [[] for _ in range(num_partitions)]
    for pair in pairs:
        try:
            buckets[fn(pair[0]) % num_partitions].append(pair)
        except Exception as error:
            blame(step, error, pair, task.origin)
    return buckets


def _first_turn(index: int, num_partitions: int) -> int:
    """Where Spark starts: one xorshift draw, seeded with two Murmur3 hashes of the partition's index."""
    low = _murmur3(index, 0x3C074A61)
    state = _murmur3(index, low) << 32 | low
    state ^= state << 21 & 2**64 - 1
    state ^= state >> 35
    draw = (state ^ state << 4) % 2**31
    return draw % num_partitions if num_partitions & (num_partitions - 1) else draw * num_partitions >> 31


def _murmur3(number: int, state: int) -> int:
    """The 32-bit hash of a big-endian 64-bit number."""

    def rotated(word: int, bits: int) -> int:
        return (word << bits | word % 2**32 >> 32 - bits) % 2**32

    for word in struct.unpack("<2I", number.to_bytes(8)):
        state = (rotated(state ^ rotated(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64) % 2**32
    state ^= 8
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor % 2**32
    return state
