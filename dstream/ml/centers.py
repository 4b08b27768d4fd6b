"""The arithmetic of streaming k-means: finding each point's nearest center, and moving centers after a batch."""

import functools
from dataclasses import dataclass

import numpy as np

from dstream.core import codes
from dstream.core.hashing import Indices
from dstream.ml.learning import Over
from dstream.ml.linalg import Floats
from dstream.ml.points import Points, sums_by

_CELLS = 1 << 18
"""The most numbers in a temporary array, unless one point needs more."""

_DOUBT = 1e-11
_DYING = 1e-8
_NUDGE = 1e-14


@dataclass(frozen=True)
class Forgetting:
    """Weights are multiplied by `factor` for each batch, or for each point."""

    factor: float
    unit: str

    def __post_init__(self) -> None:
        if self.unit not in ("batches", "points"):
            raise codes.INVALID_ARGUMENT(f'timeUnit must be "batches" or "points", not {self.unit!r}.')

    def update(self, centers: Floats, weights: Floats, over: Over) -> tuple[Floats, Floats]:
        """The centers and weights after a batch."""
        parts = over(functools.partial(_totals, centers))
        counts = sum((own for own, _ in parts), np.zeros(len(centers)))
        sums = sum((own for _, own in parts), np.zeros(centers.shape))
        weights = weights * self.factor ** (counts.sum() if self.unit == "points" else 1) + counts
        moved, centers = counts > 0, centers.copy()
        pull = (counts[moved] / weights[moved])[:, None]
        centers[moved] = (1 - pull) * centers[moved] + pull / counts[moved, None] * sums[moved]
        heavy, light = weights.argmax(), weights.argmin()
        if weights[light] < _DYING * weights[heavy]:  # The two part just enough for the next batch to divide them.
            nudge = _NUDGE * np.maximum(np.abs(centers[heavy]), 1)
            centers[[heavy, light]] = centers[heavy] + nudge, centers[heavy] - nudge
            weights[[heavy, light]] = (weights[heavy] + weights[light]) / 2
        return centers, weights


def nearest(centers: Floats, points: Points) -> Indices:
    """For each point, the first of the centers that are nearest to it.

    One product of matrices ranks the centers, but loses digits: the halves of a split cluster look alike, as do all
    centers far from the origin. So wherever it leaves a doubt, distances are taken from differences.
    """
    found, squares, rows = np.empty(points.count, np.int64), np.square(centers).sum(axis=1), _rows(len(centers))
    for start in range(0, points.count, rows):
        part = points.part(start, start + rows)
        ranks = squares - 2 * part.times(centers.T)
        close = ranks <= (ranks.min(axis=1) + _DOUBT * (part.squared_norms() + squares.max()))[:, None]
        best, unsure = ranks.argmin(axis=1), np.flatnonzero(close.sum(axis=1) > 1)
        for first in range(0, len(unsure), _rows(points.size)):
            places = unsure[first : first + _rows(points.size)]
            best[places] = _exactly_nearest(centers, part.matrix(places), close[places])
        found[start : start + rows] = best
    return found


def cost(centers: Floats, points: Points) -> float:
    """The sum of the squared distances from the points to their nearest centers."""
    chosen, rows = nearest(centers, points), _rows(points.size)
    spans = (np.arange(start, min(start + rows, points.count)) for start in range(0, points.count, rows))
    return float(sum(np.square(points.matrix(places) - centers[chosen[places]]).sum() for places in spans))


def _exactly_nearest(centers: Floats, matrix: Floats, candidates: np.ndarray) -> Indices:
    distances = np.full(candidates.shape, np.inf)
    for at in np.flatnonzero(candidates.any(axis=0)):
        own = candidates[:, at]
        distances[own, at] = np.square(matrix[own] - centers[at]).sum(axis=1)
    return distances.argmin(axis=1)


def _totals(centers: Floats, points: Points) -> tuple[Indices, Floats]:
    """The number and the sum of each center's points."""
    chosen, (owners, features, values) = nearest(centers, points), points.entries()
    sums = sums_by(chosen[owners] * points.size + features, values, centers.size)
    return np.bincount(chosen, minlength=len(centers)), sums.reshape(centers.shape)


def _rows(columns: int) -> int:
    return max(_CELLS // columns, 1)
