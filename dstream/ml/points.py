"""A partition's vectors as one matrix, dense or sparse, with the few operations that the models need.

Nothing here changes a matrix, so tasks share one. Sparse points cost what their non-zero entries cost.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dstream.core.hashing import Hashes, Indices, hash_columns
from dstream.graph.row_fingerprints import fraction
from dstream.ml.linalg import Floats, SparseVector, Vector


class Points(ABC):
    """`count` points with `size` features each, and their `labels` if they have any."""

    count: int
    size: int
    values: Floats
    labels: Floats

    @staticmethod
    def of(vectors: Sequence[Vector], size: int) -> "Points":
        """From vectors of that size."""
        values = np.concatenate([np.empty(0), *(vector.values for vector in vectors)])
        if len(values) == len(vectors) * size:
            return Dense(values.reshape(len(vectors), size))
        every = np.arange(size)
        features = np.concatenate([v.indices if isinstance(v, SparseVector) else every for v in vectors])
        owners = np.repeat(np.arange(len(vectors)), [len(vector.values) for vector in vectors])
        return Sparse(len(vectors), size, owners, features, values)

    @property
    def nbytes(self) -> int:
        """The bytes that it holds."""
        return sum(getattr(part, "nbytes", 0) for part in list(vars(self).values()))

    @abstractmethod
    def entries(self) -> tuple[Indices, Indices, Floats]:
        """The point, the feature and the value of each entry, in order."""

    @abstractmethod
    def times(self, weights: Floats) -> Floats:
        """Each point's inner product with a vector, or with each column of a matrix."""

    @abstractmethod
    def combined(self, shares: Floats) -> Floats:
        """The sum of the points, each multiplied by its share."""

    @abstractmethod
    def part(self, start: int, end: int) -> "Points":
        """Some neighbouring points."""

    @abstractmethod
    def matrix(self, places: Indices) -> Floats:
        """The points at increasing `places`, with every entry."""

    @abstractmethod
    def squared_norms(self) -> Floats:
        """Each point's inner product with itself."""

    def sample(self, share: float, seed: Sequence[int]) -> NDArray[np.bool_]:
        """Choose about that share. Whether a point is chosen follows from its values, and not from its partition."""
        columns = [self._sample_keys, *(pa.repeat(part, self.count) for part in seed)]
        return fraction(hash_columns(columns, self.count)) < share

    @cached_property
    def _sample_keys(self) -> pa.Array:
        owners, features, values = self.entries()
        kept = values != 0
        hashes: Hashes = hash_columns([pa.array(self.labels)], self.count)
        np.add.at(hashes, owners[kept], hash_columns([pa.array(features[kept]), pa.array(values[kept])], kept.sum()))
        order = np.argsort(hashes)  # Equal points are numbered, or they would be chosen all together or not at all.
        hashes[order] += (np.arange(self.count) - np.searchsorted(hashes[order], hashes[order])).astype(np.uint64)
        return pa.array(hashes.view(np.int64))


class Dense(Points):
    """`values` has a row for each point. Products with a vector avoid BLAS, whose threads would fight the tasks'."""

    def __init__(self, values: Floats) -> None:
        self.values, (self.count, self.size) = values, values.shape

    def entries(self) -> tuple[Indices, Indices, Floats]:
        owners, features = np.indices(self.values.shape)
        return owners.ravel(), features.ravel(), self.values.ravel()

    def times(self, weights: Floats) -> Floats:
        return self.values @ weights if weights.ndim == 2 else np.einsum("ij,j->i", self.values, weights)

    def combined(self, shares: Floats) -> Floats:
        return np.einsum("i,ij->j", shares, self.values)

    def part(self, start: int, end: int) -> Points:
        return Dense(self.values[start:end])

    def matrix(self, places: Indices) -> Floats:
        return self.values[places]

    def squared_norms(self) -> Floats:
        return np.einsum("ij,ij->i", self.values, self.values)


class Sparse(Points):
    """`values` has the entries that were given, point after point."""

    def __init__(self, count: int, size: int, owners: Indices, features: Indices, values: Floats) -> None:
        self.count, self.size, self._owners, self._features, self.values = count, size, owners, features, values

    def entries(self) -> tuple[Indices, Indices, Floats]:
        return self._owners, self._features, self.values

    def times(self, weights: Floats) -> Floats:
        if weights.ndim == 2:
            return np.stack([self.times(column) for column in weights.T], axis=1)
        return sums_by(self._owners, self.values * weights[self._features], self.count)

    def combined(self, shares: Floats) -> Floats:
        return sums_by(self._features, self.values * shares[self._owners], self.size)

    def part(self, start: int, end: int) -> Points:
        own, count = slice(*np.searchsorted(self._owners, [start, end])), min(end, self.count) - start
        return Sparse(count, self.size, self._owners[own] - start, self._features[own], self.values[own])

    def matrix(self, places: Indices) -> Floats:
        matrix = np.zeros((len(places), self.size))
        for row, start, end in zip(matrix, *np.searchsorted(self._owners, [places, places + 1]), strict=True):
            row[self._features[start:end]] = self.values[start:end]
        return matrix

    def squared_norms(self) -> Floats:
        return sums_by(self._owners, np.square(self.values), self.count)


def sums_by(groups: Indices, values: Floats, count: int) -> Floats:
    """The sum of the values in each of `count` groups."""
    return np.bincount(groups, values, count).astype(np.float64, copy=False)
