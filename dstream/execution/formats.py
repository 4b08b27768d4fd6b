"""What a partition is made of. Python rows and Arrow tables differ in nothing else.

A step hands its partition straight to the next one in its task. Between tasks the partition is encoded, and
whoever decodes it gets a value that it may use up or change without any other reader noticing.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core import pickles
from dstream.core.hashing import Indices, hash_keys, partition_of
from dstream.core.matching import hashes_of


class Format:
    """One kind of partition. By default it is a value that never changes, and whose rows are never shuffled."""

    def encode(self, data: Any) -> Any:
        """Finish computing `data`, and return it in a form that is safe to share, with an `nbytes` or a length."""
        return data

    def decode(self, encoded: Any) -> Any:
        return encoded

    def concat(self, parts: Sequence[Any]) -> Any:
        """One partition with the rows of all `parts`."""
        raise NotImplementedError

    def split(self, data: Any, num_partitions: int) -> Sequence[Any]:
        """Hash-partition keyed rows into `num_partitions` ranges of their hash, keeping their order."""
        raise NotImplementedError

    def encode_buckets(self, buckets: Sequence[Any]) -> Sequence[Any]:
        return [self.encode(bucket) for bucket in buckets]

    def regroup(self, senders: Sequence[Sequence[Any]]) -> Iterable[Sequence[Any]]:
        """From several results of `encode_buckets`: for each bucket, encoded parts that hold its rows in order."""
        return ([part for part in parts if len(part)] for parts in zip(*senders, strict=True))


class Buckets(Sequence[pa.Table]):
    """Bucket `i` is the rows `edges[i]:edges[i + 1]` of one table, so it costs the same however many there are."""

    def __init__(self, table: pa.Table, edges: Indices) -> None:
        self.table, self.edges, self.nbytes = table, edges, table.nbytes

    @classmethod
    def of(cls, table: pa.Table, targets: Indices, num_partitions: int) -> "Buckets":
        """Put each row in its target."""
        order, ends = _by_target(targets, num_partitions)
        return cls(table.take(order), np.append(0, ends))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: int) -> pa.Table:  # type: ignore[override]
        return self.table.slice(self.edges[index], self.edges[index + 1] - self.edges[index])


class Pairs:
    """A bucket of `(key, value)` rows as two lists, which pickle faster than tuples do, and come back as the rows."""

    def __init__(self, keys: list[Any], values: list[Any]) -> None:
        self.keys, self.values = keys, values

    def __reduce__(self) -> tuple[Any, ...]:
        return zip, (self.keys, self.values)


class Rows(Format):
    """An iterable of Python objects, to be read once. Keyed rows are `(key, value)` pairs."""

    def encode(self, data: Iterable[Any]) -> bytes:
        rows = data if type(data) is list else list(data)
        return pickles.dumps(rows) if rows else b""

    def encode_buckets(self, buckets: Sequence[Any]) -> list[bytes]:
        return [pickles.dumps(rows) if type(rows) is Pairs else self.encode(rows) for rows in buckets]

    def decode(self, encoded: bytes) -> Iterator[Any]:
        return iter(pickles.loads(encoded) if len(encoded) else ())

    def concat(self, parts: Sequence[Iterable[Any]]) -> Iterator[Any]:
        return itertools.chain.from_iterable(parts)

    def split(self, data: Iterable[Any], num_partitions: int) -> list[Any]:
        rows = list(data)
        if num_partitions == 1:
            return [rows]
        targets = partition_of(hash_keys([row[0] for row in rows]), num_partitions)
        return [pick(rows, members) for members in members_of(targets, num_partitions)]


class Tables(Format):
    """An Arrow table, or a query that gives one through `to_table()`. Keyed rows have a hash column.

    A dataset of tables has at least one partition, so that even an empty batch carries its schema.
    """

    def encode(self, data: Any) -> pa.Table:
        return materialize(data)

    def concat(self, parts: Sequence[Any]) -> pa.Table:
        return pa.concat_tables(map(materialize, parts))

    def split(self, data: Any, num_partitions: int) -> Sequence[Any]:
        table = materialize(data)
        if num_partitions == 1:
            return [table]
        return Buckets.of(table, partition_of(hashes_of(table), num_partitions), num_partitions)

    def encode_buckets(self, buckets: Sequence[Any]) -> Buckets:
        if isinstance(buckets, Buckets):
            return buckets
        tables = [materialize(bucket) for bucket in buckets]
        return Buckets(pa.concat_tables(tables), np.cumsum([0, *map(len, tables)]))

    def regroup(self, senders: Sequence[Any]) -> Iterator[Sequence[Any]]:
        joined, num_partitions = senders[0], len(senders[0])
        if len(senders) > 1:
            targets = np.concatenate([np.repeat(np.arange(num_partitions), np.diff(sent.edges)) for sent in senders])
            joined = Buckets.of(pa.concat_tables(sent.table for sent in senders), targets, num_partitions)
        # A slice would be pickled with the whole of its parent's buffers.
        return ([joined.table.take(np.arange(*edges))] for edges in itertools.pairwise(joined.edges))


ROWS = Rows()
TABLES = Tables()


def materialize(data: Any) -> pa.Table:
    """The rows of a table partition, running its query if it is still one."""
    return data if isinstance(data, pa.Table) else data.to_table()


def size_of(encoded: Any) -> int:
    """The bytes in an encoded partition, or in a list of them."""
    if isinstance(encoded, list):
        return sum(map(size_of, encoded))
    return len(encoded) if isinstance(encoded, bytes) else getattr(encoded, "nbytes", 0)


def members_of(targets: Indices, num_partitions: int) -> list[Indices]:
    """For each of `num_partitions` partitions, the rows whose target it is, in order."""
    order, ends = _by_target(targets, num_partitions)
    return np.split(order, ends[:-1])


def pick(items: Sequence[Any], indices: Indices) -> list[Any]:
    return list(map(items.__getitem__, indices.tolist()))


def _by_target(targets: Indices, num_partitions: int) -> tuple[Indices, Indices]:
    order = np.argsort(targets.astype(np.uint16) if num_partitions <= 1 << 16 else targets, kind="stable")
    return order, np.cumsum(np.bincount(targets, minlength=num_partitions))
