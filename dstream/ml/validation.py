"""Validates rows for training and scoring. A bad row stops the job or is rejected; no model ever sees one."""

import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from dstream.core import codes
from dstream.core.task import Task, running
from dstream.graph.rejects import reject
from dstream.ml.labeled import LabeledPoint
from dstream.ml.linalg import Vector, as_vector
from dstream.ml.points import Points
from dstream.operators.row_errors import Rejecting

LARGEST = 1e150
"""Sums of the squares of larger numbers overflow."""

_CHUNK_ROWS = 4096

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200


def rejects(onError: str) -> bool:
    """Whether that option asks for bad rows to be rejected."""
    return Rejecting.of(onError) is not None


def refuse(step: str, row: object, why: str, can_reject: bool = True) -> NoReturn:
    """Stop at a bad row."""
    task = running.get()
    of_input = f" (input: {task.origin})" if task and task.origin else ""
    remedy = 'Filter such rows out, or pass onError="reject" to reject them.' if can_reject else None
    raise codes.INVALID_FEATURES(f"{step} cannot use {_short.repr(row)}{of_input}: {why}.", remedy)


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
        return _in_full(row).encode(errors="backslashreplace").decode(), why


def within_range(values: Any) -> Any:
    """Whether each is a number that a model can compute with."""
    return np.abs(values) <= LARGEST


def _in_full(row: Any) -> str:
    """As `parse` reads it, if it is a point or a vector. NumPy would leave out the middle of a long array."""
    with np.printoptions(threshold=2**62, floatmode="unique"):
        return str(row)
