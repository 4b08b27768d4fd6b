"""Vectors of 64-bit floats, labeled points, and their text. Vectors with the same entries are equal, whatever kind."""

import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_LIST = r"\[([^\[\]]*)\]"
_SPARSE = re.compile(rf"\(\s*(\d+)\s*,\s*{_LIST}\s*,\s*{_LIST}\s*\)")


class Vector(ABC):
    """The base of both kinds of vector. A list, a tuple, an array or a SciPy sparse row or column may stand for one.

    >>> from dstream.ml import Vectors
    >>> one, other = Vectors.dense(3, 0, 4), Vectors.sparse(3, {2: 1})
    >>> one.norm(2), one.dot(other), one.squared_distance([3, 1, 4]), one.numNonzeros()
    (5.0, 4.0, 1.0, 2)
    """

    size: int
    values: Floats

    @abstractmethod
    def toArray(self) -> Floats:
        """Every entry, zeros included."""

    @abstractmethod
    def _nonzeros(self) -> tuple[NDArray[np.intp], Floats]: ...

    def dot(self, other: Any) -> Any:
        """The inner product.

        Args:
            other: A vector; or a two-dimensional array, for the product with each of its columns.
        """
        is_matrix = isinstance(other, np.ndarray) and other.ndim == 2
        entries = other if is_matrix else as_vector(other).toArray()
        self._require_size(len(entries))
        places, values = self._nonzeros()
        product = values @ entries[places]
        return product if is_matrix else float(product)

    def squared_distance(self, other: Any) -> float:
        """The square of the Euclidean distance.

        Args:
            other: A vector of the same size.
        """
        other = as_vector(other)
        self._require_size(other.size)
        return float(np.square(self.toArray() - other.toArray()).sum())

    def norm(self, p: float) -> float:
        """The vector's norm.

        Args:
            p: Its order, such as 2 for the Euclidean length.
        """
        return float(np.linalg.norm(self.values, p))

    def numNonzeros(self) -> int:
        """How many entries are not 0."""
        return int(np.count_nonzero(self.values))

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[float]:
        return iter(self.toArray())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.toArray(), dtype, copy=copy)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Vector):
            return NotImplemented
        return self.size == other.size and all(map(np.array_equal, self._nonzeros(), other._nonzeros()))

    def __hash__(self) -> int:
        places, values = self._nonzeros()
        return hash((self.size, *places.tolist(), *values.view(np.int64).tolist()))

    def _require_size(self, size: int) -> None:
        if size != self.size:
            raise ValueError(f"a vector of {self.size} entries cannot be combined with one of {size}")


def _arithmetic(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """The method, and its reflection."""
    return (
        lambda self, other: DenseVector(operation(self.values, np.asarray(other))),
        lambda self, other: DenseVector(operation(np.asarray(other), self.values)),
    )


class DenseVector(Vector):
    """A vector that stores every entry in a NumPy array. It has arithmetic, and that array's attributes.

    Args:
        ar: The numbers.

    >>> from dstream.ml import DenseVector
    >>> 2 * DenseVector([1, 2]) - 1, DenseVector([1, 2]).sum()
    (DenseVector([1.0, 3.0]), np.float64(3.0))
    """

    def __init__(self, ar: Any) -> None:
        self.values = np.asarray(ar, np.float64)
        if self.values.ndim != 1:
            raise ValueError(f"a vector is a flat sequence of numbers, not one of shape {self.values.shape}")
        self.size = len(self.values)

    @property
    def array(self) -> Floats:
        """The same as `values`."""
        return self.values

    @staticmethod
    def parse(s: str) -> "DenseVector":
        """Read a dense vector from text.

        Args:
            s: Text such as `[1,2.5]`.
        """
        if not (found := re.fullmatch(_LIST, s.strip())):
            raise ValueError(f"a dense vector is written like [1,2.5], not {s[:80]!r}")
        return DenseVector(_numbers(found[1], float))

    def toArray(self) -> Floats:
        return self.values

    def _nonzeros(self) -> tuple[NDArray[np.intp], Floats]:
        places = np.flatnonzero(self.values)
        return places, self.values[places]

    def __getitem__(self, index: Any) -> Any:
        return self.values[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "values":
            raise AttributeError(name)
        return getattr(self.values, name)

    def __reduce__(self) -> Any:
        return DenseVector, (self.values,)

    def __str__(self) -> str:
        return _text(self.values)

    def __repr__(self) -> str:
        return f"DenseVector({self.values.tolist()})"

    def __neg__(self) -> "DenseVector":
        return DenseVector(-self.values)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __mod__, __rmod__ = _arithmetic(operator.mod)


class SparseVector(Vector):
    """A vector that stores only the entries that are given. All others are 0.

    Args:
        size: The number of entries.
        *args: A dict or pairs of index and value; or increasing indices, and then their values.

    >>> from dstream.ml import SparseVector
    >>> SparseVector(4, {3: 1, 0: 2}) == SparseVector(4, [0, 3], [2, 1])
    True
    """

    def __init__(self, size: int, *args: Any) -> None:
        if len(args) == 1:
            pairs = sorted(args[0].items() if isinstance(args[0], Mapping) else args[0])
            args = [index for index, _ in pairs], [value for _, value in pairs]
        if len(args) != 2:
            raise TypeError("a sparse vector takes its size and then a dict, pairs, or indices and values")
        self.size, self.indices = int(size), np.asarray(args[0], np.intp)
        self.values = np.asarray(args[1], np.float64)
        if self.indices.ndim != 1 or self.indices.shape != self.values.shape:
            raise ValueError(f"a sparse vector has {self.indices.size} indices, but {self.values.size} values")
        places = self.indices
        is_misplaced = len(places) and (places[0] < 0 or places[-1] >= size or (places[1:] <= places[:-1]).any())
        if self.size < 0 or is_misplaced:
            raise ValueError(f"a sparse vector's indices must increase, from 0 to below its size, {size}: {places}")

    @staticmethod
    def parse(s: str) -> "SparseVector":
        """Read a sparse vector from text.

        Args:
            s: Text such as `(4,[0,3],[2,1])`.
        """
        if not (found := _SPARSE.fullmatch(s.strip())):
            raise ValueError(f"a sparse vector is written like (4,[0,3],[2,1]), not {s[:80]!r}")
        return SparseVector(int(found[1]), _numbers(found[2], int), _numbers(found[3], float))

    def toArray(self) -> Floats:
        entries = np.zeros(self.size)
        entries[self.indices] = self.values
        return entries

    def _nonzeros(self) -> tuple[NDArray[np.intp], Floats]:
        kept = self.values != 0
        return self.indices[kept], self.values[kept]

    def __getitem__(self, index: int) -> float:
        index = range(self.size)[operator.index(index)]
        at = np.searchsorted(self.indices, index)
        return float(self.values[at]) if at < len(self.indices) and self.indices[at] == index else 0.0

    def __str__(self) -> str:
        return f"({self.size},{_text(self.indices)},{_text(self.values)})"

    def __repr__(self) -> str:
        return f"SparseVector({self.size}, {dict(zip(self.indices.tolist(), self.values.tolist(), strict=True))})"


class Vectors:
    """Ways to make vectors.

    >>> from dstream.ml import Vectors
    >>> Vectors.dense(1, 2), Vectors.zeros(1), Vectors.sparse(3, [(1, 5)])
    (DenseVector([1.0, 2.0]), DenseVector([0.0]), SparseVector(3, {1: 5.0}))
    >>> Vectors.stringify(Vectors.parse("(3, [1], [5])"))
    '(3,[1],[5.0])'
    """

    @staticmethod
    def dense(*elements: Any) -> DenseVector:
        """Make a dense vector.

        Args:
            *elements: Numbers, or one sequence of them. Text that holds a number counts as one.
        """
        return DenseVector(elements[0] if len(elements) == 1 and not np.isscalar(elements[0]) else elements)

    @staticmethod
    def sparse(size: int, *args: Any) -> SparseVector:
        """Make a sparse vector.

        Args:
            size: The number of entries.
            *args: A dict or pairs of index and value; or increasing indices, and then their values.
        """
        return SparseVector(size, *args)

    @staticmethod
    def zeros(size: int) -> DenseVector:
        """Make a dense vector of zeros.

        Args:
            size: The number of entries.
        """
        return DenseVector(np.zeros(size))

    @staticmethod
    def parse(s: str) -> Vector:
        """Read a vector of either kind.

        Args:
            s: Text as `str` writes it.
        """
        return SparseVector.parse(s) if s.lstrip().startswith("(") else DenseVector.parse(s)

    @staticmethod
    def stringify(vector: Vector) -> str:
        """The text that `parse` reads.

        Args:
            vector: A vector of either kind.
        """
        return str(vector)

    @staticmethod
    def norm(vector: Any, p: float) -> float:
        """A vector's norm.

        Args:
            vector: A vector.
            p: The norm's order, such as 2 for the Euclidean length.
        """
        return as_vector(vector).norm(p)

    @staticmethod
    def squared_distance(v1: Any, v2: Any) -> float:
        """The square of the Euclidean distance.

        Args:
            v1: A vector.
            v2: Another of the same size.
        """
        return as_vector(v1).squared_distance(v2)


class LabeledPoint:
    """A number to be predicted, and the vector to predict it from.

    Args:
        label: The number, which is 0 or 1 for logistic regression.
        features: A vector, or a sequence of numbers.

    >>> from dstream.ml import LabeledPoint
    >>> LabeledPoint(1, [2, 3]), LabeledPoint.parse("(1,(3,[2],[4]))"), LabeledPoint.parse("0, 2 3")
    (LabeledPoint(1.0, [2.0,3.0]), LabeledPoint(1.0, (3,[2],[4.0])), LabeledPoint(0.0, [2.0,3.0]))
    """

    def __init__(self, label: float, features: Any) -> None:
        self.label, self.features = float(label), as_vector(features)

    @staticmethod
    def parse(s: str) -> "LabeledPoint":
        """Read a point from text.

        Args:
            s: What `str` writes; or a label, a comma, and features with spaces between them.
        """
        text = s.strip()
        enclosed = text.startswith("(") and text.endswith(")")
        label, _, features = (text[1:-1] if enclosed else text).partition(",")
        try:
            if not features:
                raise ValueError("it has no features")
            return LabeledPoint(float(label), Vectors.parse(features) if enclosed else features.split())
        except ValueError as error:
            raise ValueError(f"{s[:80]!r} is not a point like (1,[2,3]) or 1,2 3: {error}") from None

    def __reduce__(self) -> Any:
        return LabeledPoint, (self.label, self.features)

    def __str__(self) -> str:
        return f"({self.label},{self.features})"

    def __repr__(self) -> str:
        return f"LabeledPoint({self.label}, {self.features})"


def as_vector(value: Any) -> Vector:
    """Anything that stands for a vector, as one."""
    if type(value) is DenseVector or isinstance(value, Vector):
        return value
    if hasattr(value, "tocoo") and value.ndim <= 2 and max(value.shape) == np.prod(value.shape):
        row = value.reshape(1, -1).tocsr().sorted_indices()
        return SparseVector(row.shape[1], row.indices, row.data)
    if isinstance(value, str | bytes) or not hasattr(value, "__len__"):
        raise TypeError(f"a vector is a Vector or a sequence of numbers, not {type(value).__name__}")
    return DenseVector(value)


def _numbers(text: str, kind: Callable[[str], Any]) -> list[Any]:
    return list(map(kind, text.split(","))) if text.strip() else []


def _text(numbers: NDArray[Any]) -> str:
    return f"[{','.join(map(str, numbers.tolist()))}]"
