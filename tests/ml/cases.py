"""Jobs that run unchanged on PySpark and on dstream. `ml` is whichever library's names are being tried."""

from typing import Any, NamedTuple

import numpy as np

TICKS = 6
SIZES = [60, 45, 0, 1, 80, 30]


class Case(NamedTuple):
    """`training` has a list of batches for each call of `trainOn`. Every tick scores all of `probes`."""

    algorithm: Any
    training: list
    probes: list
    scores_first: bool = False


def blobs(ml, seed, places=((0, 0, 0), (4, 4, 0), (-3, 5, 2)), drift=0.3, sparse=False):
    random, batches = np.random.RandomState(seed), []
    for tick, size in enumerate(SIZES):
        points = np.array(places)[random.randint(len(places), size=size)] + random.randn(size, 3) + drift * tick
        batches.append([vector(ml, point, sparse) for point in points])
    return batches


def labeled(ml, seed, binary=False, sparse=False, sizes=SIZES):
    random, batches = np.random.RandomState(seed), []
    for size in sizes:
        features = random.randn(size, 3)
        labels = features @ [2.0, -1.0, 0.5] + 0.3 * random.randn(size)
        rows = zip(labels > 0 if binary else labels, features, strict=True)
        batches.append([ml.LabeledPoint(label, vector(ml, row, sparse)) for label, row in rows])
    return batches


def vector(ml, values, sparse):
    """A sparse stream has dense rows too."""
    if not sparse or values[0] > 1:
        return ml.Vectors.dense(values)
    return ml.Vectors.sparse(len(values), {at: value for at, value in enumerate(values) if abs(value) > 0.5})


def cases(ml):
    probes = [*blobs(ml, 90)[0][:6], *blobs(ml, 91, sparse=True)[0][:6], [1.0, 2.0, 3.0], np.array([-1.0, 0.5, 0.0])]
    centers = [[1.0, 0.0, 0.0], [3.0, 3.0, 1.0], [-2.0, 4.0, 0.0]]

    def kmeans(weights=(1.0, 2.0, 0.5), start=centers, **options):
        return ml.StreamingKMeans(k=3, **options).setInitialCenters(start, list(weights))

    def linear(**options):
        return ml.StreamingLinearRegressionWithSGD(**options).setInitialWeights([0.0, 0.5, 0.0])

    def logistic(**options):
        return ml.StreamingLogisticRegressionWithSGD(**options).setInitialWeights([0.0, 0.5, 0.0])

    far = [*centers[:2], [90.0, 90.0, 90.0]]
    found = {
        "kmeans": (kmeans(), [blobs(ml, 1)]),
        "kmeans, scoring first": (kmeans(), [blobs(ml, 1)], True),
        "kmeans, decay": (kmeans(decayFactor=0.6), [blobs(ml, 2)]),
        "kmeans, no memory": (kmeans(decayFactor=0.0), [blobs(ml, 3)]),
        "kmeans, half-life in batches": (kmeans().setHalfLife(2, "batches"), [blobs(ml, 4)]),
        "kmeans, half-life in points": (kmeans().setHalfLife(40, "points"), [blobs(ml, 5)]),
        "kmeans, a dying cluster": (kmeans((1.0, 1.0, 1e-5), far, decayFactor=0.1), [blobs(ml, 6)]),
        "kmeans, random centers": (ml.StreamingKMeans().setK(4).setRandomCenters(3, 0.5, 7), [blobs(ml, 7)]),
        "kmeans, two streams": (kmeans(decayFactor=0.5), [blobs(ml, 9), blobs(ml, 10)]),
        "linear": (linear(), [labeled(ml, 11)]),
        "linear, scoring first": (linear(numIterations=3), [labeled(ml, 11)], True),
        "linear, no early stop": (linear(stepSize=0.3, numIterations=6, convergenceTol=0.0), [labeled(ml, 12)]),
        "linear, loose tolerance": (linear(stepSize=0.2, convergenceTol=0.05), [labeled(ml, 13)]),
        "linear, sparse": (linear(numIterations=5), [labeled(ml, 14, sparse=True)]),
        "linear, two streams": (linear(numIterations=3), [labeled(ml, 15), labeled(ml, 16)]),
        "linear, sampled": (
            linear(stepSize=0.5, numIterations=10, miniBatchFraction=0.5, convergenceTol=0.0),
            [labeled(ml, 17, sizes=[400] * TICKS)],
        ),
        "logistic": (logistic(convergenceTol=0.01), [labeled(ml, 21, True)]),
        "logistic, penalty": (logistic(stepSize=1.0, numIterations=8, regParam=0.2), [labeled(ml, 22, True)]),
        "logistic, sparse": (logistic(stepSize=0.5, numIterations=5), [labeled(ml, 23, True, sparse=True)]),
    }
    return {name: Case(algorithm, training, probes, *first) for name, (algorithm, training, *first) in found.items()}


def build(ssc, case, output):
    """`output` is given the stream of `(probe's place, prediction)`, before or after training is set up."""

    def train():
        for batches in case.training:
            case.algorithm.trainOn(ssc.queueStream([ssc.sparkContext.parallelize(rows, 2) for rows in batches]))

    def score():
        output(case.algorithm.predictOnValues(ssc.queueStream([list(enumerate(case.probes))] * TICKS)))

    for step in (score, train) if case.scores_first else (train, score):
        step()


def numbers(model):
    """All that a model has learned, as one list."""
    if hasattr(model, "centers"):
        return [*np.ravel(model.centers).tolist(), *map(float, model.clusterWeights)]
    return [*model.weights.toArray().tolist(), model.intercept]


def vector_facts(ml):
    """What vectors and points print as, and compute."""
    vectors, point = ml.Vectors, ml.LabeledPoint
    dense, sparse = vectors.dense(1, 0, -2.5), vectors.sparse(3, [0, 2], [1, -2.5])
    other = vectors.sparse(3, [(2, 4.0), (1, 3.0)])
    facts = [dense, sparse, other, vectors.dense(["1", "2e3"]), vectors.zeros(2), vectors.sparse(2, {})]
    facts += [point(1, [1, 2]), point(0, sparse), vectors.parse(" [1, 2.5]"), vectors.parse("(4, [1,3], [2,-1])")]
    facts += [dense + dense, dense - 1, 2 * dense, dense / 2, -dense, 1 - dense, vectors.stringify(sparse)]
    facts += [dense == sparse, sparse == dense, dense == other, dense != sparse, hash(dense) == hash(sparse)]
    shown = [[str(fact), repr(fact)] for fact in facts]
    sums = [a.dot(b) for a in (dense, sparse) for b in (dense, other, [1, 2, 3], np.ones(3))]
    sums += [a.squared_distance(b) for a in (dense, sparse) for b in (dense, other, [1, 2, 3])]
    sums += [vectors.norm(sparse, 1), dense.norm(2), sparse.norm(float("inf")), vectors.squared_distance(dense, other)]
    sums += [dense.numNonzeros(), other.numNonzeros(), len(sparse), dense.size, sparse[1], sparse[-1], dense[2]]
    return [shown, [float(value) for value in [*sums, *sparse.toArray(), *dense.values, *other.indices, *dense]]]
