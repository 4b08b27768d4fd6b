"""`StreamingKMeans`, its model, and their arithmetic. The state has a row for each cluster."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core import codes
from dstream.core.hashing import Indices
from dstream.core.settings import whole
from dstream.ml.algorithm import Learner, Over, VectorAlgorithm, VectorModel, number
from dstream.ml.linalg import Floats, as_vector
from dstream.ml.points import Points, RowValidator, sums_by, within_range
from dstream.rdd.rdd import RDD
from dstream.state.layout import Layout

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


class StreamingKMeansModel(VectorModel):
    """The centers of k-means at one moment. A prediction is the number of the nearest.

    Args:
        clusterCenters: A vector for each cluster.
        clusterWeights: How many points each center stands for.

    >>> from dstream.ml import StreamingKMeansModel
    >>> StreamingKMeansModel([[0, 0], [5, 5]], [1, 1]).predict([4, 4])
    1
    """

    def __init__(self, clusterCenters: Iterable[Any], clusterWeights: Iterable[float]) -> None:
        centers = [as_vector(center).toArray() for center in clusterCenters]
        weights = np.fromiter(clusterWeights, float)
        if len({len(center) for center in centers}) != 1 or not len(centers[0]) or not within_range(centers).all():
            raise codes.INVALID_ARGUMENT("the centers must be one or more finite vectors, all of one dimension.")
        if len(weights) != len(centers) or not (within_range(weights) & (weights >= 0)).all():
            raise codes.INVALID_ARGUMENT(
                f"each of the {len(centers)} centers needs a weight of at least 0, not {weights.tolist()}."
            )
        self.centers: Floats = np.array(centers)
        self.clusterWeights: list[float] = weights.tolist()

    @property
    def clusterCenters(self) -> Floats:
        """The same as `centers`: an array with a row for each."""
        return self.centers

    @property
    def k(self) -> int:
        """The number of clusters."""
        return len(self.centers)

    def computeCost(self, rdd: RDD) -> float:
        """The sum of the squared distances from vectors to their nearest centers.

        Args:
            rdd: The vectors.
        """
        return float(sum(self._over(rdd, "computeCost")(functools.partial(cost, self.centers))))

    def update(self, data: RDD, decayFactor: float, timeUnit: str) -> Self:
        """Change this object as one batch would. No job's model is affected.

        Args:
            data: An RDD of vectors.
            decayFactor: What the old weights are multiplied by, from 0 to 1.
            timeUnit: `"batches"` to decay once, or `"points"` to decay once for each vector.
        """
        forgetting, over = Forgetting(number(decayFactor, "decayFactor", 0, 1), timeUnit), self._over(data, "update")
        self.centers, weights = forgetting.update(self.centers, np.array(self.clusterWeights), over)
        self.clusterWeights = weights.tolist()
        return self

    def __repr__(self) -> str:
        return f"StreamingKMeansModel({self.centers.tolist()}, {self.clusterWeights})"

    @property
    def _size(self) -> int:
        return self.centers.shape[1]

    def _predict(self, points: Points) -> Indices:
        return nearest(self.centers, points)

    def _over(self, rdd: RDD, method: str) -> Over:
        if not isinstance(rdd, RDD):
            raise TypeError(f"{method} takes an RDD, not {type(rdd).__name__}.")
        validator = RowValidator(method, self._size)
        return lambda fn: rdd.mapPartitions(lambda rows: [fn(validator.read(rows)[0])]).collect()


@dataclass(frozen=True)
class _KMeans(Learner):
    forgetting: Forgetting

    default_name = "kmeans"
    layout = Layout(
        pa.schema({"cluster": pa.int64(), "weight": pa.float64(), "center": pa.list_(pa.float64())}), (), ("cluster",)
    )

    def learn(self, state: pa.Table, over: Over) -> pa.Table:
        before = _arrays(state)
        after = self.forgetting.update(*before, over)
        return state if all(map(np.array_equal, before, after)) else _state(*after)

    def model(self, state: pa.Table) -> StreamingKMeansModel:
        return StreamingKMeansModel(*_arrays(state))


class StreamingKMeans(VectorAlgorithm):
    """Clusters that follow a stream. A batch moves each center to the weighted mean of itself and its new points.

    Args:
        k: The number of centers that `setRandomCenters` makes.
        decayFactor: What the old weights are multiplied by first: 0 goes by the newest batch, and 1 forgets nothing.
        timeUnit: `"batches"` to decay once for each batch, or `"points"` to decay once for each point.

    >>> from dstream.ml import StreamingKMeans
    >>> from dstream.testing import batches, queue
    >>> model = StreamingKMeans(k=2, decayFactor=0).setInitialCenters([[0], [10]], [1, 1])
    >>> model.trainOn(queue([[1], [3], [20]]))
    >>> batches(model.predictOnValues(queue([("a", [8])], [("a", [8])])))
    [[('a', 1)], [('a', 0)]]
    >>> model.latestModel().centers.tolist()
    [[2.0], [20.0]]
    """

    _how_to_begin = "setInitialCenters or setRandomCenters"

    def __init__(self, k: int = 2, decayFactor: float = 1.0, timeUnit: str = "batches") -> None:
        self._k = whole(k, "k")
        self._forgetting = Forgetting(number(decayFactor, "decayFactor", 0, 1), timeUnit)

    def setK(self, k: int) -> Self:
        """Change the number of clusters.

        Args:
            k: The number of centers that `setRandomCenters` will make.
        """
        self._require_idle("setK")
        self._k = whole(k, "k")
        return self

    def setDecayFactor(self, decayFactor: float) -> Self:
        """Change how fast the past is forgotten.

        Args:
            decayFactor: From 0, to go by the newest batch alone, to 1, to forget nothing.
        """
        self._forgetting = Forgetting(number(decayFactor, "decayFactor", 0, 1), self._forgetting.unit)
        return self._changed()

    def setHalfLife(self, halfLife: float, timeUnit: str) -> Self:
        """Set the decay by a half-life.

        Args:
            halfLife: After so many units, the weight of the past has halved.
            timeUnit: `"batches"` or `"points"`.
        """
        self._forgetting = Forgetting(0.5 ** (1 / number(halfLife, "halfLife", 0, above=True)), timeUnit)
        return self._changed()

    def setInitialCenters(self, centers: Iterable[Any], weights: Iterable[float]) -> Self:
        """Set the model to begin with, unless the checkpoint has one.

        Args:
            centers: A vector for each cluster. There are as many clusters as centers, whatever `k` is.
            weights: How many points each center stands for.
        """
        model = StreamingKMeansModel(centers, weights)
        return self._begin_with(_state(model.centers, np.array(model.clusterWeights)))

    def setRandomCenters(self, dim: int, weight: float, seed: int) -> Self:
        """Begin with `k` centers drawn from the standard normal distribution.

        Args:
            dim: The length of each vector.
            weight: How many points each center stands for.
            seed: For each seed, the centers are those that PySpark draws.
        """
        centers = np.random.RandomState(seed).standard_normal((self._k, whole(dim, "dim")))
        return self.setInitialCenters(centers, [weight] * self._k)

    def _learner(self) -> Learner:
        return _KMeans(self._forgetting)

    def _signature(self) -> dict[str, Json]:
        assert self._initial is not None
        return {"k =": self._initial.num_rows, "dimension": self._size}


def _arrays(state: pa.Table) -> tuple[Floats, Floats]:
    centers = state["center"].combine_chunks().flatten().to_numpy()
    return centers.reshape(state.num_rows, -1), state["weight"].to_numpy()


def _state(centers: Floats, weights: Floats) -> pa.Table:
    return pa.table([np.arange(len(centers)), weights, list(centers)], schema=_KMeans.layout.schema)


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
            matrix, candidates = part.matrix(places), close[places]
            distances = np.full(candidates.shape, np.inf)
            for at in np.flatnonzero(candidates.any(axis=0)):
                own = candidates[:, at]
                distances[own, at] = np.square(matrix[own] - centers[at]).sum(axis=1)
            best[places] = distances.argmin(axis=1)
        found[start : start + rows] = best
    return found


def cost(centers: Floats, points: Points) -> float:
    """The sum of the squared distances from the points to their nearest centers."""
    chosen, rows = nearest(centers, points), _rows(points.size)
    spans = (np.arange(start, min(start + rows, points.count)) for start in range(0, points.count, rows))
    return float(sum(np.square(points.matrix(places) - centers[chosen[places]]).sum() for places in spans))


def _totals(centers: Floats, points: Points) -> tuple[Indices, Floats]:
    """The number and the sum of each center's points."""
    chosen, (owners, features, values) = nearest(centers, points), points.entries()
    sums = sums_by(chosen[owners] * points.size + features, values, centers.size)
    return np.bincount(chosen, minlength=len(centers)), sums.reshape(centers.shape)


def _rows(columns: int) -> int:
    return max(_CELLS // columns, 1)
