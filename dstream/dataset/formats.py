"""What a partition is made of. Python rows and Arrow tables differ in nothing else.

A step hands its partition straight to the next one in its task. Between tasks the partition is encoded, and
whoever decodes it gets a value that it may use up or change without any other reader noticing.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core import pickles
from dstream.core.hashing import Indices, partition_of
from dstream.core.keys import hash_keys
from dstream.core.matching import hashes_of


class Format(ABC):
    """One kind of partition."""

    @abstractmethod
    def encode(self, data: Any) -> Any:
        """Finish computing `data`, and return it in a form that is safe to share, with an `nbytes` or a length."""

    @abstractmethod
    def decode(self, encoded: Any) -> Any:
        """The inverse of `encode`."""

    @abstractmethod
    def concat(self, parts: Sequence[Any]) -> Any:
        """One partition with the rows of all `parts`."""

    @abstractmethod
    def split(self, data: Any, width: int) -> list[Any]:
        """Deal keyed rows into `width` partitions by ranges of their hash, keeping their order."""


class Rows(Format):
    """An iterable of Python objects, to be read once. Keyed rows are `(key, value)` pairs."""

    def encode(self, data: Iterable[Any]) -> bytes:
        rows = data if type(data) is list else list(data)
        return pickles.dumps(rows) if rows else b""

    def decode(self, encoded: bytes) -> Iterator[Any]:
        return iter(pickles.loads(encoded) if len(encoded) else ())

    def concat(self, parts: Sequence[Iterable[Any]]) -> Iterator[Any]:
        return itertools.chain.from_iterable(parts)

    def split(self, data: Iterable[Any], width: int) -> list[Any]:
        rows = list(data)
        if width == 1:
            return [rows]
        targets = partition_of(hash_keys([row[0] for row in rows]), width)
        return [[rows[i] for i in members.tolist()] for members in members_of(targets, width)]


class Tables(Format):
    """An Arrow table, or a query that gives one through `to_table()`. Keyed rows have a hash column.

    A dataset of tables has at least one partition, so that even an empty batch carries its schema.
    """

    def encode(self, data: Any) -> pa.Table:
        return settle(data)

    def decode(self, encoded: pa.Table) -> pa.Table:
        return encoded

    def concat(self, parts: Sequence[Any]) -> pa.Table:
        return pa.concat_tables(map(settle, parts))

    def split(self, data: Any, width: int) -> list[Any]:
        table = settle(data)
        if width == 1:
            return [table]
        return [table.take(members) for members in members_of(partition_of(hashes_of(table), width), width)]


ROWS = Rows()
TABLES = Tables()


def settle(data: Any) -> pa.Table:
    """The rows of a table partition, running its query if it is still one."""
    return data if isinstance(data, pa.Table) else data.to_table()


def size_of(encoded: Any) -> int:
    """The bytes in an encoded partition, or in a list of them."""
    if isinstance(encoded, list):
        return sum(map(size_of, encoded))
    return len(encoded) if isinstance(encoded, bytes) else getattr(encoded, "nbytes", 0)


def members_of(targets: Indices, width: int) -> list[Indices]:
    """For each of `width` partitions, the rows whose target it is, in order."""
    order = np.argsort(targets.astype(np.uint16) if width <= 1 << 16 else targets, kind="stable")
    return np.split(order, np.cumsum(np.bincount(targets, minlength=width))[:-1])
