"""A partition's rows as one matrix of points, dense or sparse, with the few operations that the models need.

A bad row stops the job or is rejected, so no model ever sees one. Nothing here changes a matrix, so tasks share one.
Sparse points cost what their non-zero entries cost.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dstream.core import codes
from dstream.core.errors import BRIEF
from dstream.core.hashing import Hashes, Indices, hash_columns
from dstream.core.task import Task, running
from dstream.graph.rejects import reject
from dstream.graph.row_fingerprints import fraction
from dstream.ml.linalg import Floats, LabeledPoint, SparseVector, Vector, as_vector
from dstream.operators.row_errors import Rejecting

LARGEST = 1e150
"""Sums of the squares of larger numbers overflow."""

_CHUNK_ROWS = 4096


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


def rejects(onError: str) -> bool:
    """Whether that option asks for bad rows to be rejected."""
    return Rejecting.of(onError) is not None


def refuse(step: str, row: object, why: str, can_reject: bool = True) -> NoReturn:
    """Stop at a bad row."""
    task = running.get()
    of_input = f" (input: {task.origin})" if task and task.origin else ""
    remedy = 'Filter such rows out, or pass onError="reject" to reject them.' if can_reject else None
    raise codes.INVALID_FEATURES(f"{step} cannot use {BRIEF.repr(row)}{of_input}: {why}.", remedy)


@dataclass(frozen=True)
class RowValidator:
    """Turns Python rows into `Points` of `size` features.

    Rows are vectors, unless they are `labeled` points, whose labels may have to be `binary`, or `keyed` pairs.
    `rejects` is `None` outside a stream, where there are no dead letters.
    """

    step: str
    size: int
    rejects: bool | None = None
    labeled: bool = False
    binary: bool = False
    keyed: bool = False

    def __call__(self, task: Task, index: int, rows: Iterable[Any]) -> Points:
        return self.read(rows)[0]

    def read(self, rows: Iterable[Any]) -> tuple[Points, list[Any]]:
        """The good rows, as points and as they came."""
        good, vectors, bad = [], [], []
        for row in rows:
            try:
                vectors.append(self._vector(row))
                good.append(row)
            except (TypeError, ValueError, OverflowError) as error:
                bad.append(self._bad(row, str(error)))
        points = Points.of(vectors, self.size)
        if not within_range(points.values).all():
            fits = [within_range(vector.values).all() for vector in vectors]
            why = f"a feature is NaN, infinite or beyond {LARGEST:g}"
            bad += [self._bad(row, why) for row, fit in zip(good, fits, strict=True) if not fit]
            points = Points.of(list(itertools.compress(vectors, fits)), self.size)
            good = list(itertools.compress(good, fits))
        if self.labeled:
            points.labels = np.array([row.label for row in good], np.float64)
        if bad and (task := running.get()):
            origin = f"{task.origin}, at step {self.step}" if task.origin else f"step {self.step}"
            reject(task, "error", origin, [why for _, why in bad], [record for record, _ in bad])
        return points, good

    def predictions(self, predict: Callable[[Points], Any], rows: Iterable[Any]) -> Iterator[Any]:
        """What `predict` makes of each good row, under the row's key if it has one."""
        rows = iter(rows)
        while chunk := list(itertools.islice(rows, _CHUNK_ROWS)):
            points, good = self.read(chunk)
            predicted = predict(points).tolist()
            yield from zip((key for key, _ in good), predicted, strict=True) if self.keyed else predicted

    def _vector(self, row: Any) -> Vector:
        if self.keyed:
            if not isinstance(row, tuple | list) or len(row) != 2:
                raise TypeError("it is not a pair (key, vector)")
            row = row[1]
        if self.labeled:
            if not isinstance(row, LabeledPoint):
                raise TypeError("it is not a LabeledPoint")
            if self.binary and row.label not in (0, 1):
                raise ValueError("its label is neither 0 nor 1")
            if not abs(row.label) <= LARGEST:
                raise ValueError(f"its label is NaN, infinite or beyond {LARGEST:g}")
            row = row.features
        vector = as_vector(row)
        if vector.size != self.size:
            raise ValueError(f"its dimension is {vector.size}, and the model's is {self.size}")
        return vector

    def _bad(self, row: Any, why: str) -> tuple[str, str]:
        if not self.rejects:
            refuse(self.step, row, why, self.rejects is not None)
        # In full, as `parse` reads a point or a vector. NumPy would leave out the middle of a long array.
        with np.printoptions(threshold=2**62, floatmode="unique"):
            return str(row).encode(errors="backslashreplace").decode(), why


def within_range(values: Any) -> Any:
    """Whether each is a number that a model can compute with."""
    return np.abs(values) <= LARGEST
