"""A model is state: crashes, restarts, edits and the tools that read a checkpoint."""

import functools
import pickle
import re
import types

import numpy as np
import pytest
from sklearn.linear_model import SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dstream import Checkpoint, StreamingContext, ml
from dstream.testing import Simulation, driverOf
from tests.errors import raises
from tests.ml import cases
from tests.ml.conftest import frames

POINTS = cases.labeled(ml, 1, binary=True, sizes=[20, 30, 10])
VECTORS = [[point.features for point in batch] for batch in POINTS]


def four_models(models, ssc):
    """Returns all of their predictions as one stream."""
    options = {"numIterations": 3, "miniBatchFraction": 0.5}
    models[:] = [
        ml.StreamingKMeans(2, 0.5).setRandomCenters(3, 1.0, 0),
        ml.StreamingLinearRegressionWithSGD(**options).setInitialWeights([0, 0, 0]),
        ml.StreamingLogisticRegressionWithSGD(**options).setInitialWeights([0, 0, 0]),
        ml.StreamingEstimator(make_pipeline(StandardScaler(), SGDRegressor()), ["a", "b"], "y"),
    ]
    points, table = ssc.queueStream(POINTS), ssc.tableStream(frames())
    vectors = points.map(lambda point: point.features)
    for model, stream in zip(models, [vectors, points, points, table], strict=True):
        model.trainOn(stream)
    last = models[3].predictOn(table).toDStream().map(lambda row: row.prediction)
    return ssc.union(*(model.predictOn(vectors) for model in models[:3]), last)


def learned(models):
    scaler, regressor = models[3].latestModel()
    return [*(cases.numbers(model.latestModel()) for model in models[:3]), *scaler.mean_, *regressor.coef_]


def run_four(crash_in=lambda batch: None, **options):
    """The models and the predictions after each batch, and the number of moments at which each could have crashed."""
    models, seen, moments = [], [], []
    with Simulation(functools.partial(four_models, models), **options) as run:
        for batch in range(len(POINTS)):
            first, moment = run.points, crash_in(batch)
            run.crashAt = None if moment is None else first + moment
            seen.append((run.step(), learned(models)))
            moments.append(run.points - first)
            assert run.crashes == (0 if moment is None else batch + 1)
        run.crashAt = None
    return seen, moments


@pytest.mark.parametrize("chosen", [slice(5, None, 12), pytest.param(slice(None), marks=pytest.mark.slow)])
def test_a_crash_in_every_batch_at_any_moment_leaves_the_very_same_models(chosen):
    unbroken, moments = run_four()
    assert all(one != other for one, other in zip(unbroken[1][1], unbroken[2][1], strict=True))
    for moment in range(max(moments))[chosen]:
        assert run_four(lambda batch, moment=moment: moment % moments[batch])[0] == unbroken, moment


@pytest.mark.slow
def test_a_cluster_learns_what_threads_do(client):
    assert run_four(master=client)[0] == run_four()[0]


def kmeans(ssc, name=None, k=2, size=3, stream=None, **options):
    model = ml.StreamingKMeans(k, **options).setRandomCenters(size, 1.0, 0)
    (model.named(name) if name else model).trainOn(stream or ssc.queueStream(VECTORS))
    return model


def test_only_committed_models_are_shown(context):
    seen = []

    def look(rdd):
        seen.append(sum(model.latestModel().clusterWeights))
        if len(seen) == 2:
            raise KeyboardInterrupt

    with context() as ssc:
        model = kmeans(ssc)
        ssc.queueStream([[]]).foreachRDD(look)
        ssc.step()
        with pytest.raises(KeyboardInterrupt):
            ssc.step()
        assert sum(model.latestModel().clusterWeights) == 22
        model.latestModel().centers[:] = 0
        ssc.step()
    assert (seen, sum(model.latestModel().clusterWeights)) == ([2, 22, 22], 52)
    with context() as ssc:
        assert cases.numbers(kmeans(ssc).latestModel()) == cases.numbers(model.latestModel())
        assert driverOf(ssc) is None


def test_the_model_outlives_a_temporary_checkpoint_and_a_pickle():
    with StreamingContext() as ssc:
        model = kmeans(ssc)
        ssc.processAllAvailable()
    assert sum(model.latestModel().clusterWeights) == 62
    assert cases.numbers(pickle.loads(pickle.dumps(model)).latestModel()) == cases.numbers(model.latestModel())
    assert model.setRandomCenters(3, 1.0, 0).latestModel().clusterWeights == [1, 1]


def test_a_function_in_a_task_sees_the_model_before_its_batch(context, master):
    seen = []
    with context(master=master) as ssc:
        weights = ssc.queueStream([[0]] * 3).map(lambda _: sum(model.latestModel().clusterWeights))
        weights.foreachRDD(lambda rdd: seen.extend(rdd.collect()))
        model = kmeans(ssc)
        ssc.processAllAvailable()
    assert seen == [2, 22, 52]


def test_each_past_batch_can_be_read_and_gone_on_from(context, tmp_path):
    with context() as ssc:
        model, past = kmeans(ssc), []
        for _ in VECTORS:
            ssc.step()
            past.append(model.latestModel())
    for batch, wanted in enumerate(past):
        state = Checkpoint(tmp_path / "ckpt").state("kmeans", batch)
        assert (state.center.tolist(), state.weight.tolist()) == (wanted.centers.tolist(), wanted.clusterWeights)
    Checkpoint(tmp_path / "ckpt").savepoint(tmp_path / "copy", batch=0)
    with context("copy", partitions=3) as ssc:
        model = kmeans(ssc)
        ssc.processAllAvailable()
    np.testing.assert_allclose(model.latestModel().centers, past[-1].centers, rtol=1e-12)


def test_models_keep_their_state_when_moved_and_retuned(context):
    with context() as ssc:
        stream = ssc.queueStream(VECTORS)
        keeping, forgetting = (kmeans(ssc, stream=stream, decayFactor=decay) for decay in (1, 0))
        ssc.step()
    with context() as ssc:
        stream = ssc.queueStream(VECTORS)
        forgetting, keeping = (kmeans(ssc, stream=stream, decayFactor=decay) for decay in (0.5, 1))
        ssc.step()
    assert [sum(model.latestModel().clusterWeights) for model in (keeping, forgetting)] == [52, 40]


def test_a_named_model_goes_on_scoring_once_its_training_is_removed(context):
    with context() as ssc:
        trained = kmeans(ssc, "places", stream=ssc.queueStream(VECTORS))
        ssc.processAllAvailable()
    found = []
    with context() as ssc:
        model = ml.StreamingKMeans().setInitialCenters(np.zeros((2, 3)), [1, 1]).named("places")
        probes = ssc.queueStream(VECTORS).transform(lambda rdd: rdd.context.parallelize(VECTORS[0]))
        model.predictOn(probes).foreachRDD(lambda rdd: found.extend(rdd.collect()))
        assert 'state "places"' in ssc.explain()
        ssc.step()
    assert found == [trained.latestModel().predict(vector) for vector in VECTORS[0]] != [0] * 20


@pytest.mark.parametrize(("edit", "said"), [({"k": 3}, "k = 3, but .* 2"), ({"size": 4}, "dimension 4, but .* 3")])
def test_a_model_that_no_longer_fits_is_refused(context, edit, said):
    with context() as ssc:
        kmeans(ssc)
        ssc.step()
    with context() as ssc:
        model = kmeans(ssc, **edit)
        for use in (model.latestModel, ssc.step):
            with raises("INCOMPATIBLE_STATE", rf"(?s){said}.*--reset kmeans"):
                use()


def test_a_model_can_be_added_to_a_job_that_is_run_by_hand_but_not_begun_again(context):
    with context() as ssc:
        stream = ssc.queueStream(VECTORS)
        model = ml.StreamingKMeans().setRandomCenters(3, 1.0, 0)
        model.predictOn(stream).foreachRDD(lambda rdd: None)
        ssc.step()
        model.trainOn(stream)
        ssc.step()
        model.setDecayFactor(0.5)
        ssc.step()
        assert sum(model.latestModel().clusterWeights) == 32 / 2 + 10
        with raises("INVALID_STATE"):
            model.setRandomCenters(4, 1.0, 0)
        with context("other") as other, raises("CONTEXT_MISMATCH"):
            model.trainOn(other.queueStream(VECTORS))


def test_a_model_that_two_contexts_were_built_with_follows_the_one_that_runs(context):
    with context() as first, context("other") as second:
        model = kmeans(first)
        model.trainOn(second.queueStream(VECTORS[1:]))
        first.step()
        assert sum(model.latestModel().clusterWeights) == 22
        with raises("CONTEXT_MISMATCH"):
            second.step()
        first.stop()
        second.step()
        assert sum(model.latestModel().clusterWeights) == 32


def test_get_or_create_recovers_the_programs_own_models_as_set_up_left_them(tmp_path, capsys):
    def program(decay):
        direct = ml.StreamingKMeans(decayFactor=decay)
        held = {"models": [types.SimpleNamespace(inner=ml.StreamingKMeans())]}

        def setup():
            print("setting up")
            ssc = StreamingContext()
            for name, model in {"direct": direct, "inner": held["models"][0].inner}.items():
                model.setRandomCenters(3, 1.0, 0).named(name).trainOn(ssc.queueStream(VECTORS).map(lambda v: v))
            held["models"][0].inner.setDecayFactor(0.5)
            return ssc

        models = direct, held["models"][0].inner
        with StreamingContext.getOrCreate(tmp_path, setup) as ssc:
            before = [sum(model.latestModel().clusterWeights) for model in models]
            ssc.step()
        return before, [sum(model.latestModel().clusterWeights) for model in models]

    assert [program(1), program(1), program(0)] == [
        ([2, 2], [22, 21]),
        ([22, 21], [52, 40.5]),
        ([52, 40.5], [10, 30.25]),
    ]
    assert capsys.readouterr().out == "setting up\n"


def test_get_or_create_refuses_a_model_that_it_could_not_find_again(tmp_path):
    waiting = iter([ml.StreamingKMeans().setRandomCenters(3, 1.0, 0)])

    def setup():
        ssc = StreamingContext()
        next(waiting).trainOn(ssc.queueStream(VECTORS))
        return ssc

    with raises("NOT_SERIALIZABLE", "could not find this StreamingKMeans again"):
        StreamingContext.getOrCreate(tmp_path, setup)


JOB = """
    from sklearn.linear_model import SGDRegressor
    from dstream.ml import *

    line = StreamingLinearRegressionWithSGD(stepSize=0.2, miniBatchFraction=0.7)
    kept = {"mean": StreamingKMeans(1).setInitialCenters([[0]], [0])}

    def setup():
        print("setting up")
        ssc = StreamingContext()
        points = ssc.textFileStream("in").map(LabeledPoint.parse)
        line.setInitialWeights([0]).trainOn(points)
        kept["mean"].named("mean").trainOn(points.map(lambda point: point.features))
        kept["changed"] = True
        points.map(lambda point: line.latestModel().predict(point.features)).saveAsTextFiles("out/lines")
        table = points.map(lambda point: (point.features[0], point.label)).toTable("x double, y double")
        other = StreamingEstimator(SGDRegressor(alpha=0.001), ["x"], "y").named("other")
        other.trainOn(table)
        other.predictOn(table).toFiles("scored")
        return ssc

    ssc = StreamingContext.getOrCreate("ckpt", setup)
    assert "learn(SGDRegressor) <- " in ssc.explain()
    print("before", line.latestModel().weights[0].round(1))
    ssc.start()
    ssc.awaitTermination()
    print("after", line.latestModel().weights[0].round(1))
    assert kept["mean"].latestModel().clusterWeights == Checkpoint("ckpt").state("mean").weight.tolist()
"""


def test_the_commands_and_get_or_create(shell, capsys):
    shell.job(JOB)
    for number, slope in enumerate([2, 3, 5]):
        shell.write(f"in/{number}.txt", "".join(f"({slope * x},[{x}])\n" for x in (1, 2, -1, -2, 1.5)))
        shell.run()
    said = re.findall(r"setting up|(?:before|after) \d\.\d", capsys.readouterr().out)
    assert said == ["setting up", "before 0.0", "after 2.0", "before 2.0", "after 3.0", "before 3.0", "after 5.0"]
    assert re.search(r"rows weights\n.*10 \[(2\.9|3\.0)", shell("state", "ckpt", "linear", "--batch", 1))
    assert re.search(r"15 SGDRegressor\(alpha=0.001, random_state=0\)", shell("state", "ckpt", "other"))
    shell.replay(first=1)
    shell.edit("stepSize=0.2", "stepSize=0.01")
    shell.edit("alpha=0.001", "alpha=0.5")
    differences = shell.replay(first=1, status=1)
    assert 'state "linear"' in differences and 'state "other"' in differences
    shell.edit("alpha=0.5", "loss='huber'")
    with raises("INCOMPATIBLE_STATE", r"(?s)loss = 'huber', but .* 'squared_error'.*--reset other"):
        shell.run()
    shell.write("in/3.txt", "(1,[1])\n")
    shell.run(resets=["other"])
    assert [Checkpoint("ckpt").state(name).rows[0] for name in ("linear", "other")] == [16, 1]
