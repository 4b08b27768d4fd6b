"""Linear models, and the gradient descent that both are trained by. The state is one row.

Each batch starts from the weights before it, and takes steps of `stepSize / sqrt(1)`, `stepSize / sqrt(2)` and so on
against the mean gradient, which partitions sum in parts. There is no intercept, as there is none in MLlib's.
"""

import functools
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core import codes
from dstream.core.settings import whole
from dstream.ml.algorithm import ROW, Diverged, Learner, Over, VectorAlgorithm, VectorModel, number
from dstream.ml.linalg import Floats, as_vector
from dstream.ml.points import Points, within_range
from dstream.state.layout import Layout


class LinearModel(VectorModel):
    """A vector of `weights`, and an `intercept`."""

    def __init__(self, weights: Any, intercept: float) -> None:
        self.weights, self.intercept = as_vector(weights), float(intercept)

    def __repr__(self) -> str:
        return f"(weights={self.weights}, intercept={self.intercept})"

    @property
    def _size(self) -> int:
        return self.weights.size

    def _predict(self, points: Points) -> Any:
        return points.times(self.weights.toArray()) + self.intercept


@dataclass(frozen=True)
class Descent(Learner):
    """`rows`, in the state, counts the points learned from. It seeds the samples, so a rerun draws the same."""

    step: float
    iterations: int
    share: float
    tolerance: float
    penalty: float

    layout = Layout(pa.schema({ROW: pa.int64(), "rows": pa.int64(), "weights": pa.list_(pa.float64())}), (), (ROW,))
    iterates = True

    @staticmethod
    @abstractmethod
    def expected(margins: Floats) -> Floats:
        """The label that is expected of each inner product with the weights."""

    def check(self, before: Floats, after: Floats, over: Over) -> None:
        """Raise `Diverged` if a descent that has not converged was diverging."""

    def learn(self, state: pa.Table, over: Over) -> pa.Table:
        before = weights = weights_of(state)
        seen, count, stepped = state["rows"][0].as_py(), 0, False
        for iteration in range(1, self.iterations + 1):
            parts = over(functools.partial(self._gradient, weights, (seen, iteration)))
            count, sampled = sum(part[0] for part in parts), sum(part[1] for part in parts)
            if not count:
                return state
            if not sampled:
                continue
            step, earlier = self.step / math.sqrt(iteration), weights
            with np.errstate(all="ignore"):
                weights = weights * (1 - step * self.penalty) - step / sampled * sum(part[2] for part in parts)
            if not within_range(weights).all():
                self.diverged(f"its weights overflow at iteration {iteration}")
            if stepped and np.linalg.norm(weights - earlier) < self.tolerance * max(float(np.linalg.norm(weights)), 1):
                break
            stepped = True
        else:
            self.check(before, weights, over)
        return state_of(weights, seen + count)

    def diverged(self, sign: str) -> NoReturn:
        raise Diverged(
            f"the {self.default_name} regression has diverged: {sign}.",
            f"The model is as it was before this batch. Lower stepSize, now {self.step:g}, or scale the features.",
        )

    def _gradient(self, weights: Floats, seed: tuple[int, int], points: Points) -> tuple[int, int, Floats]:
        """How many points there are, how many of them are sampled, and the sum of their gradients."""
        with np.errstate(all="ignore"):
            errors = self.expected(points.times(weights)) - points.labels
            if self.share == 1:
                return points.count, points.count, points.combined(errors)
            chosen = points.sample(self.share, seed)
            return points.count, int(chosen.sum()), points.combined(np.where(chosen, errors, 0))


class StreamingLinearAlgorithm(VectorAlgorithm):
    """What both regressions share. A setting that is changed while the job runs counts from the next batch."""

    _how_to_begin = "setInitialWeights"
    _labeled = True
    _descent: ClassVar[type[Descent]]

    regParam = 0.0

    def __init__(
        self,
        stepSize: float = 0.1,
        numIterations: int = 50,
        miniBatchFraction: float = 1.0,
        convergenceTol: float = 0.001,
    ) -> None:
        self.stepSize, self.numIterations = stepSize, numIterations
        self.miniBatchFraction, self.convergenceTol = miniBatchFraction, convergenceTol
        self._learner()

    def setInitialWeights(self, initialWeights: Any) -> Self:
        """Set the model to begin with, unless the checkpoint has one.

        Args:
            initialWeights: A vector, which fixes the number of features.
        """
        weights = np.array(as_vector(initialWeights).toArray())
        if not len(weights) or not within_range(weights).all():
            raise codes.INVALID_ARGUMENT(f"the initial weights must be one or more finite numbers, not {weights}.")
        return self._begin_with(state_of(weights, 0))

    def setStepSize(self, stepSize: float) -> Self:
        """Change the step size. While the job runs, this counts from the next batch.

        Args:
            stepSize: The length of each batch's first step, as a multiple of the gradient.
        """
        return self._set("stepSize", stepSize)

    def setNumIterations(self, numIterations: int) -> Self:
        """Change the number of iterations.

        Args:
            numIterations: The most steps in a batch.
        """
        return self._set("numIterations", numIterations)

    def setMiniBatchFraction(self, miniBatchFraction: float) -> Self:
        """Change the size of the samples.

        Args:
            miniBatchFraction: The share of the batch that each step samples.
        """
        return self._set("miniBatchFraction", miniBatchFraction)

    def setConvergenceTol(self, convergenceTol: float) -> Self:
        """Change when a batch's descent ends.

        Args:
            convergenceTol: It ends once a step is shorter than this, relative to the weights if their norm is above 1.
        """
        return self._set("convergenceTol", convergenceTol)

    def _set(self, setting: str, value: float) -> Self:
        self._learner(**{setting: value})
        setattr(self, setting, value)
        return self._changed()

    def _learner(self, **changes: float) -> Descent:
        given = {"regParam": self.regParam, **vars(self), **changes}
        return self._descent(
            number(given["stepSize"], "stepSize", 0, above=True),
            whole(given["numIterations"], "numIterations"),
            number(given["miniBatchFraction"], "miniBatchFraction", 0, 1, above=True),
            number(given["convergenceTol"], "convergenceTol", 0, 1),
            number(given["regParam"], "regParam", 0),
        )

    def _signature(self) -> dict[str, Json]:
        return {"dimension": self._size}


def weights_of(state: pa.Table) -> Floats:
    """A new array of the weights in a state."""
    return np.array(state["weights"][0].values)


def state_of(weights: Floats, rows: int) -> pa.Table:
    """The state of a model that has learned from so many points."""
    return pa.table([[0], [rows], [weights]], schema=Descent.layout.schema)
