"""`StreamingLogisticRegressionWithSGD` and its model, for labels of 0 and 1."""

from typing import Any, Self

import numpy as np
import pyarrow as pa

from dstream.core import codes
from dstream.ml.algorithm import number
from dstream.ml.descent import Descent, LinearModel, StreamingLinearAlgorithm, weights_of
from dstream.ml.linalg import Floats
from dstream.ml.points import Points


class LogisticRegressionModel(LinearModel):
    """Predicts 1 where the probability of it is above `threshold`, and otherwise 0.

    Args:
        weights: A vector with a weight for each feature.
        intercept: The number that is added to each inner product.
        numFeatures: The length of `weights`.
        numClasses: It must be 2.

    >>> from dstream.ml import LogisticRegressionModel
    >>> model = LogisticRegressionModel([1], 0, 1, 2)
    >>> model.predict([0]), model.setThreshold(0.4), model.predict([0]), model.clearThreshold(), model.predict([0])
    (0, None, 1, None, 0.5)
    """

    def __init__(self, weights: Any, intercept: float, numFeatures: int, numClasses: int) -> None:
        super().__init__(weights, intercept)
        if (numFeatures, numClasses) != (self._size, 2):
            raise codes.INVALID_ARGUMENT(
                f"this model has {self._size} features and 2 classes, not {numFeatures} and {numClasses}."
            )
        self.numFeatures, self.numClasses = numFeatures, numClasses
        self.threshold: float | None = 0.5

    def setThreshold(self, value: float) -> None:
        """Change this object's threshold. That of `predictOn` is always 0.5.

        Args:
            value: A probability, from 0 to 1.
        """
        self.threshold = number(value, "the threshold", 0, 1)

    def clearThreshold(self) -> None:
        """Have this object predict the probability of 1."""
        self.threshold = None

    def _predict(self, points: Points) -> Any:
        chances = _Logistic.expected(super()._predict(points))
        return chances if self.threshold is None else (chances > self.threshold).astype(np.int64)


class _Logistic(Descent):
    default_name = "logistic"

    @staticmethod
    def expected(margins: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-margins))

    def model(self, state: pa.Table) -> LogisticRegressionModel:
        weights = weights_of(state)
        return LogisticRegressionModel(weights, 0, len(weights), 2)


class StreamingLogisticRegressionWithSGD(StreamingLinearAlgorithm):
    """Logistic regression, by gradient descent on each batch of `LabeledPoint`s.

    Args:
        stepSize: The length of each batch's first step, as a multiple of the gradient.
        numIterations: The most steps in a batch.
        miniBatchFraction: The share of the batch that each step samples.
        regParam: The strength of the L2 penalty.
        convergenceTol: A batch ends once a step is shorter than this, relative to the weights if their norm is above 1.

    >>> from dstream.ml import LabeledPoint, StreamingLogisticRegressionWithSGD
    >>> from dstream.testing import batches, queue
    >>> model = StreamingLogisticRegressionWithSGD(regParam=0.01).setInitialWeights([0])
    >>> model.trainOn(queue([LabeledPoint(1, [2]), LabeledPoint(0, [-1])]))
    >>> batches(model.predictOn(queue([[3]], [[3]])))
    [[0], [1]]
    """

    _descent = _Logistic
    _binary = True

    def __init__(
        self,
        stepSize: float = 0.1,
        numIterations: int = 50,
        miniBatchFraction: float = 1.0,
        regParam: float = 0.0,
        convergenceTol: float = 0.001,
    ) -> None:
        self.regParam = regParam
        super().__init__(stepSize, numIterations, miniBatchFraction, convergenceTol)

    def setRegParam(self, regParam: float) -> Self:
        """Change the regularisation.

        Args:
            regParam: The strength of the L2 penalty, which pulls the weights toward 0.
        """
        return self._set("regParam", regParam)
