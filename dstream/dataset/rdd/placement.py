"""Which partition each row lands in. Wherever PySpark's answer is the same on every run, this gives that answer."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from dstream.core.errors import blame
from dstream.core.keys import hash_keys
from dstream.core.task import Task
from dstream.dataset.dataset import BY_HASH, Dataset, Leaf, Narrow, from_partitions, union
from dstream.dataset.formats import ROWS
from dstream.dataset.rdd import loops
from dstream.dataset.rdd.bindings import bound

_SLICED_TOGETHER = 1024
_DEALT_TOGETHER = 10


@functools.lru_cache(maxsize=1 << 16)
def portable_hash(x: Any) -> int:
    """The default `partitionFunc`: a hash that is the same in every process, and alike for equal keys.

    >>> portable_hash((1, None)) == portable_hash((1.0, None))
    True
    """
    return int(hash_keys([x])[0])


def sliced(rows: Iterable[Any], width: int) -> Dataset:
    """Cut a collection into `width` runs of rows. PySpark cuts a list only between its pickled blocks."""
    if isinstance(rows, range):
        return Leaf("range", ROWS, [rows[start:end] for start, end in _cuts(len(rows), width)], lambda task, part: part)
    rows = list(rows)
    block = max(1, min(len(rows) // width, _SLICED_TOGETHER))
    parts = [rows[start * block : end * block] for start, end in _cuts(-(-len(rows) // block), width)]
    return from_partitions("parallelize", ROWS, parts)


def coalesced(dataset: Dataset, width: int) -> Dataset:
    """Join neighbouring partitions until there are at most `width`."""
    cuts = _cuts(dataset.width, min(width, dataset.width))
    return Narrow(
        "coalesce", len(cuts), ROWS, [dataset], _chained, reads=lambda i: [(0, old) for old in range(*cuts[i])]
    )


def dealt(dataset: Dataset, width: int) -> Dataset:
    """Deal blocks of rows in turn to `width` partitions."""

    def split(task: Task, index: int, data: Iterable[Any]) -> list[list[Any]]:
        rows = list(data)
        buckets: list[list[Any]] = [[] for _ in range(width)]
        for turn, start in enumerate(range(0, len(rows), _DEALT_TOGETHER), _first_turn(index, width) + 1):
            buckets[turn % width] += rows[start : start + _DEALT_TOGETHER]
        return buckets

    return dataset.shuffle("repartition", width, split)


def by_key(dataset: Dataset, step: str, width: int, partition_func: Callable[[Any], int]) -> Dataset:
    """Bring the pairs of each key together, unless they already are."""
    if partition_func is portable_hash:
        return dataset.shuffle(step, width, functools.partial(_split_by_hash, step, width), BY_HASH)
    return dataset.shuffle(
        step, width, functools.partial(_split_by, step, width, *bound(partition_func)), partition_func
    )


def is_placed(dataset: Dataset, width: int, partition_func: Callable[[Any], int]) -> bool:
    """Whether `by_key` would move nothing."""
    wanted = BY_HASH if partition_func is portable_hash else partition_func
    return dataset.width == width and dataset.partitioner == wanted


def locate(dataset: Dataset, key: Any) -> int | None:
    """The only partition that can hold `key`, if that is known."""
    if dataset.partitioner == BY_HASH and dataset.width:
        return next(index for index, rows in enumerate(ROWS.split([(key,)], dataset.width)) if rows)
    return dataset.partitioner(key) % dataset.width if callable(dataset.partitioner) and dataset.width else None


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
    filled = [member for member in members if isinstance(member, Union) or member.width]
    datasets = [member for member in filled if isinstance(member, Dataset)]
    if datasets and len(datasets) == len(filled) and (partitioner := datasets[0].partitioner) is not None:
        width = datasets[0].width
        if all(dataset.partitioner == partitioner and dataset.width == width for dataset in datasets):
            return Narrow("union", width, ROWS, datasets, _chained, partitioner=partitioner)
    return Union(filled)


def _cuts(size: int, width: int) -> list[tuple[int, int]]:
    return [(index * size // width, (index + 1) * size // width) for index in range(width)]


def _chained(task: Task, index: int, *parts: Iterable[Any]) -> Iterable[Any]:
    return itertools.chain(*parts)


def _split_by_hash(step: str, width: int, task: Task, index: int, pairs: Iterable[Any]) -> list[Any]:
    return list(loops.call(task, step, ROWS.split, pairs, width))


def _split_by(step: str, width: int, fn: Callable[[Any], int], task: Task, index: int, pairs: Any) -> list[Any]:
    buckets: list[list[Any]] = [[] for _ in range(width)]
    for pair in pairs:
        try:
            buckets[fn(pair[0]) % width].append(pair)
        except Exception as error:
            blame(step, error, pair, task.origin)
    return buckets


def _first_turn(index: int, width: int) -> int:
    """Spark starts at `new java.util.Random(byteswap32(index)).nextInt(width)`."""
    mixed = int.from_bytes((index * 0x9E3775CD % 2**32).to_bytes(4, "little")) * 0x9E3775CD % 2**32
    state = (mixed - (mixed >> 31 << 32)) ^ 0x5DEECE66D
    draw = (state * 0x5DEECE66D + 11) % 2**48 >> 17
    return draw % width if width & (width - 1) else draw * width >> 31
