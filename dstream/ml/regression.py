"""`StreamingLinearRegressionWithSGD` and its model. `LabeledPoint` can be imported from here, as it can in MLlib."""

import functools

import numpy as np
import pyarrow as pa

from dstream.ml.algorithm import RUNAWAY, Over
from dstream.ml.descent import Descent, LinearModel, StreamingLinearAlgorithm, weights_of
from dstream.ml.linalg import Floats
from dstream.ml.linalg import LabeledPoint as LabeledPoint
from dstream.ml.points import Points


class LinearRegressionModel(LinearModel):
    """A prediction is the inner product with `weights`, plus `intercept`.

    Args:
        weights: A vector with a weight for each feature.
        intercept: The number that is added to each prediction.

    >>> from dstream.ml import LinearRegressionModel
    >>> LinearRegressionModel([2, 1], 0.5).predict([1, 1])
    3.5
    """


class _LeastSquares(Descent):
    default_name = "linear"

    @staticmethod
    def expected(margins: Floats) -> Floats:
        return margins

    def check(self, before: Floats, after: Floats, over: Over) -> None:
        count, *squares = sum(over(functools.partial(_squares, before, after)), np.zeros(4))
        labels, earlier, error = np.sqrt(np.array(squares) / count)
        if not error <= max(earlier, RUNAWAY * max(labels, 1)):
            self.diverged(f"this batch takes its root mean squared error from {earlier:.3g} to {error:.3g}")

    def model(self, state: pa.Table) -> LinearRegressionModel:
        return LinearRegressionModel(weights_of(state), 0)


class StreamingLinearRegressionWithSGD(StreamingLinearAlgorithm):
    """Least squares, by gradient descent on each batch of `LabeledPoint`s.

    Args:
        stepSize: The length of each batch's first step, as a multiple of the gradient.
        numIterations: The most steps in a batch.
        miniBatchFraction: The share of the batch that each step samples.
        convergenceTol: A batch ends once a step is shorter than this, relative to the weights if their norm is above 1.

    >>> from dstream.ml import LabeledPoint, StreamingLinearRegressionWithSGD
    >>> from dstream.testing import batches, queue
    >>> model = StreamingLinearRegressionWithSGD(stepSize=0.4).setInitialWeights([0])
    >>> model.trainOn(queue([LabeledPoint(2, [1]), LabeledPoint(4, [2])]))
    >>> batches(model.predictOn(queue([[10]], [[10]])))
    [[0.0], [20.0]]
    """

    _descent = _LeastSquares


def _squares(before: Floats, after: Floats, points: Points) -> Floats:
    """The number of points; then the sums of the squares of their labels, and of their errors under both weights."""
    with np.errstate(all="ignore"):
        values = (points.labels, points.times(before) - points.labels, points.times(after) - points.labels)
        return np.array([points.count, *(np.square(own).sum() for own in values)])
