"""Vectors, bad rows, sampling and divergence, for the models of DStreams."""

import numpy as np
import pytest
import scipy.sparse

from dstream import Checkpoint, ml
from dstream.execution.engine import Engine
from dstream.ml import LabeledPoint, Vectors, clustering
from dstream.ml.points import Points, RowValidator
from tests.errors import raises
from tests.ml import cases

GOOD = [LabeledPoint(1, [1, 2]), LabeledPoint(0, Vectors.sparse(2, {1: -1}))]


def logistic(**options):
    return ml.StreamingLogisticRegressionWithSGD(**options).setInitialWeights([0, 0])


BAD = {
    "its dimension is 3, and the model's is 2": LabeledPoint(1, [1, 2, 3]),
    "its dimension is 9": LabeledPoint(1, Vectors.sparse(9, {0: 1})),
    "a feature is NaN": LabeledPoint(1, [np.nan, 0]),
    "a feature is NaN, infinite": LabeledPoint(0, Vectors.sparse(2, {1: np.inf})),
    "a feature is NaN, infinite or beyond": LabeledPoint(0, [1e200, 0]),
    "neither 0 nor 1": LabeledPoint(-1, [1, 2]),
    "not a LabeledPoint": (1, [1, 2]),
}


@pytest.mark.parametrize("why", BAD)
def test_a_bad_row_stops_the_job_and_leaves_the_model(context, why):
    with context() as ssc:
        (model := logistic()).trainOn(ssc.queueStream([GOOD, [*GOOD, BAD[why]]]))
        ssc.step()
        before = model.latestModel().weights
        with raises("BATCH_FAILED", f'(?s)cannot use .*{why}.*onError="reject"', cause="INVALID_FEATURES"):
            ssc.step()
    assert model.latestModel().weights == before


def test_rejected_rows_are_kept_and_teach_nothing(context, tmp_path):
    scored = []
    with context() as ssc:
        (clean := logistic()).trainOn(ssc.queueStream([GOOD]))
        (model := logistic()).trainOn(ssc.queueStream([[GOOD[0], *BAD.values(), GOOD[1]]]), onError="reject")
        pairs = ssc.queueStream([[("a", [1]), ("b", [1, 1]), ("c", [None, 1]), ("d", "12"), 7]])
        model.predictOnValues(pairs, onError="reject").foreachRDD(lambda rdd: scored.extend(rdd.collect()))
        assert ssc.step().rejected == {"error": len(BAD) + 4}
    assert (model.latestModel().weights, scored) == (clean.latestModel().weights, [("b", 0)])
    assert {*map(str, BAD.values())} < {*Checkpoint(tmp_path / "ckpt").rejected().record}


@pytest.mark.parametrize(("iterations", "sign"), [(5, "mean squared error from"), (500, "weights overflow")])
def test_divergence_is_named_and_not_committed(context, iterations, sign):
    points = [[LabeledPoint(1, [1])], [LabeledPoint(1, [300]), LabeledPoint(2, [500])]]

    def train(ssc, step):
        model = ml.StreamingLinearRegressionWithSGD(step, iterations).setInitialWeights([0])
        model.trainOn(ssc.queueStream(points))
        return model

    with context() as ssc:
        model = train(ssc, 1)
        with raises("BATCH_FAILED", f"(?s)has diverged.*{sign}.*Lower stepSize", cause="MODEL_DIVERGED") as failure:
            ssc.processAllAvailable()
    assert isinstance(failure.value.__cause__, ml.Diverged)
    assert model.latestModel().weights[0] == 1
    with context() as ssc:
        model = train(ssc, 5e-6)
        ssc.processAllAvailable()
    assert abs(model.latestModel().weights[0]) < 0.1


def test_samples_do_not_depend_on_partitions_or_order(context):
    [points] = cases.labeled(ml, 3, sparse=True, sizes=[200])
    with context() as ssc:
        models = []
        for rows, slices, share in [(points, 1, 0.3), (points[::-1], 5, 0.3), (points, 1, 1)]:
            models.append(ml.StreamingLinearRegressionWithSGD(0.1, 5, share).setInitialWeights([0, 0, 0]))
            models[-1].trainOn(ssc.queueStream([ssc.sparkContext.parallelize(rows, slices)]))
        ssc.step()
    one, other, whole = (model.latestModel().weights.toArray() for model in models)
    np.testing.assert_allclose(one, other, rtol=1e-12)
    assert not np.allclose(one, whole, rtol=1e-3)


def test_equal_points_are_sampled_apart():
    points, _ = RowValidator("test", 2, labeled=True).read(GOOD * 2000)
    one, other = (points.sample(0.25, (0, iteration)) for iteration in (1, 2))
    assert [one[::2].mean(), other[1::2].mean(), (one & other).mean()] == pytest.approx([0.25, 0.25, 1 / 16], abs=0.03)


def test_the_driver_is_sent_sums_and_no_rows(context, monkeypatch):
    sizes, act = [], Engine._act

    def watched(self, targets, repeatable):
        results = [[list(partition) for partition in target] for target in act(self, targets, repeatable)]
        sizes.append(len(repr(results)))
        return results

    monkeypatch.setattr(Engine, "_act", watched)
    with context(task_size="1kB") as ssc, np.printoptions(threshold=10**9):
        points = ssc.queueStream([[0, 1]]).flatMap(lambda seed: cases.labeled(ml, seed, sizes=[1000])[0])
        ml.StreamingLinearRegressionWithSGD(numIterations=4).setInitialWeights([0, 0, 0]).trainOn(points)
        ml.StreamingKMeans().setRandomCenters(3, 1, 0).trainOn(points.map(lambda point: point.features))
        ssc.step()
    assert len(sizes) > 5 and max(sizes) < 1000


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("sparse", [False, True])
def test_the_nearest_center_is_found_exactly(offset, sparse, monkeypatch):
    monkeypatch.setattr(clustering, "_CELLS", 50)
    random = np.random.default_rng(0)
    places = random.normal(size=(6, 4)) + offset
    places[4:] = places[0], places[1] * (1 + 1e-13)
    rows = (random.normal(size=(300, 4)) + offset) * (random.random((300, 4)) < 0.8)
    points = Points.of([ml.linalg.as_vector(scipy.sparse.csr_array([row]) if sparse else row) for row in rows], 4)
    distances = np.square(rows[:, None] - places).sum(axis=2)
    assert clustering.nearest(places, points).tolist() == distances.argmin(axis=1).tolist()
    assert clustering.cost(places, points) == pytest.approx(distances.min(axis=1).sum())


def test_kmeans_learns_from_sparse_points_as_from_their_dense_twins(context):
    sparse, models = cases.blobs(ml, 8, sparse=True), []
    with context() as ssc:
        for batches in (sparse, [[point.toArray() for point in batch] for batch in sparse]):
            models.append(ml.StreamingKMeans(3, 0.9).setRandomCenters(3, 1, 0))
            models[-1].trainOn(ssc.queueStream(batches))
        ssc.processAllAvailable()
    np.testing.assert_allclose(*(cases.numbers(model.latestModel()) for model in models), rtol=1e-12)


def test_wide_sparse_points_are_never_made_dense(context):
    size = 200_000
    points = [LabeledPoint(at % 2, Vectors.sparse(size, {at % 2: 1, size - 1 - at: 1})) for at in range(3000)]
    assert RowValidator("test", size, labeled=True).read(points)[0].nbytes < 200_000
    with context() as ssc:
        model = ml.StreamingLogisticRegressionWithSGD(numIterations=3).setInitialWeights(Vectors.sparse(size, {}))
        model.trainOn(ssc.queueStream([points]))
        ssc.step()
    assert [model.latestModel().predict(point.features) for point in points[:4]] == [0, 1, 0, 1]


@pytest.mark.parametrize("point", [*GOOD, LabeledPoint(-0.1, [1e-300, 1 / 3]), LabeledPoint(2, Vectors.sparse(5, {}))])
def test_a_point_is_parsed_from_its_text(point):
    parsed = LabeledPoint.parse(str(point))
    assert (parsed.label, parsed.features, type(parsed.features)) == (point.label, point.features, type(point.features))


@pytest.mark.parametrize(
    "text", ["", "1", "(1,[1,2]", "(x,[1])", "(1,[1,,2])", "(1,(2,[2],[1]))", "(1,(3,[1,1],[1,1]))", "(1,(3,[1],[]))"]
)
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="is not a point like"):
        LabeledPoint.parse(text)


@pytest.mark.parametrize(
    ("code", "said", "build"),
    [
        ("INVALID_ARGUMENT", "decayFactor must be", lambda stream: ml.StreamingKMeans(decayFactor=2)),
        ("INVALID_ARGUMENT", "timeUnit must be", lambda stream: ml.StreamingKMeans().setHalfLife(1, "days")),
        ("INVALID_ARGUMENT", "halfLife must be", lambda stream: ml.StreamingKMeans().setHalfLife(0, "points")),
        (
            "INVALID_ARGUMENT",
            "one dimension",
            lambda stream: ml.StreamingKMeans().setInitialCenters([[1], [1, 2]], [1, 1]),
        ),
        (
            "INVALID_ARGUMENT",
            "needs a weight",
            lambda stream: ml.StreamingKMeans().setInitialCenters([[1], [2]], [1, -1]),
        ),
        ("INVALID_MODEL", "setRandomCenters first", lambda stream: ml.StreamingKMeans().trainOn(stream)),
        (
            "INVALID_MODEL",
            "setInitialWeights first",
            lambda stream: ml.StreamingLinearRegressionWithSGD().predictOn(stream),
        ),
        ("INVALID_ARGUMENT", "finite numbers", lambda stream: logistic().setInitialWeights([np.nan])),
        ("INVALID_ARGUMENT", "miniBatchFraction must be", lambda stream: logistic(miniBatchFraction=0)),
        ("INVALID_ARGUMENT", "stepSize must be", lambda stream: logistic().setStepSize("1")),
        ("INVALID_ARGUMENT", "onError must be", lambda stream: logistic().trainOn(stream, onError="skip")),
    ],
)
def test_what_cannot_work_is_refused_as_the_job_is_built(context, code, said, build):
    with context() as ssc, raises(code, said):
        build(ssc.queueStream([[]]))
