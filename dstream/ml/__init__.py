"""Models that learn from streams: MLlib's three on DStreams, and scikit-learn's on TableStreams.

The modules `linalg`, `clustering`, `regression` and `classification` are named as MLlib's are.
"""

from dstream.ml.algorithm import Diverged
from dstream.ml.classification import LogisticRegressionModel, StreamingLogisticRegressionWithSGD
from dstream.ml.clustering import StreamingKMeans, StreamingKMeansModel
from dstream.ml.estimators import FittedModel, StreamingEstimator
from dstream.ml.linalg import DenseVector, LabeledPoint, SparseVector, Vector, Vectors
from dstream.ml.regression import LinearRegressionModel, StreamingLinearRegressionWithSGD

__all__ = [
    "DenseVector",
    "Diverged",
    "FittedModel",
    "LabeledPoint",
    "LinearRegressionModel",
    "LogisticRegressionModel",
    "SparseVector",
    "StreamingEstimator",
    "StreamingKMeans",
    "StreamingKMeansModel",
    "StreamingLinearRegressionWithSGD",
    "StreamingLogisticRegressionWithSGD",
    "Vector",
    "Vectors",
]
