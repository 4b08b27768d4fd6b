"""The models and vectors against what PySpark gave, which `record.py` has written down."""

import json
from pathlib import Path

import numpy as np
import pytest

from dstream import StreamingContext, ml
from tests.ml import cases

RECORDED = json.loads((Path(__file__).parent / "pyspark.json").read_text())
TOLERANCE = 1e-12
SAMPLED_TOLERANCE = 0.05
"""Each library draws samples of its own, so their weights agree only as two draws do."""


def check(ssc, names, ticks=cases.TICKS):
    every = cases.cases(ml)
    predictions = {name: [] for name in names}
    for name, kept in predictions.items():
        cases.build(ssc, every[name], lambda stream, to=kept: stream.foreachRDD(lambda rdd: to.append(rdd.collect())))
    for tick in range(ticks):
        ssc.step()
        for name in names:
            within, recorded = SAMPLED_TOLERANCE if "sampled" in name else TOLERANCE, RECORDED[name]
            close = {"rtol": within, "atol": within, "err_msg": f"{name}, tick {tick}"}
            model = cases.numbers(every[name].algorithm.latestModel())
            np.testing.assert_allclose(model, recorded["models"][tick], **close)
            predicted = [value for _, value in sorted(predictions[name][tick])]
            assert list(map(type, predicted)) == list(map(type, recorded["predictions"][tick]))
            if "sampled" not in name:
                np.testing.assert_allclose(predicted, recorded["predictions"][tick], **close)


def test_every_model_and_prediction_is_pysparks(context):
    assert set(RECORDED) == {*cases.cases(ml), "vectors"}
    with context() as ssc:
        check(ssc, list(cases.cases(ml)))


@pytest.mark.slow
def test_so_they_are_when_every_iteration_is_spread_over_tasks(context, master):
    with context(master=master, task_size="1B") as ssc:
        check(ssc, ["kmeans", "linear, two streams", "logistic, sparse"], 2 if master != "local[2]" else cases.TICKS)


@pytest.mark.parametrize("kind", ["kmeans", "linear"])
def test_pyspark_scores_by_the_model_before_the_batch_in_either_order(kind):
    initial = cases.cases(ml)[kind].algorithm.latestModel()
    wanted = [initial.predict(probe) for probe in cases.cases(ml)[kind].probes]
    for name in (kind, f"{kind}, scoring first"):
        assert RECORDED[name]["predictions"][0] == pytest.approx(wanted)


def test_the_dying_cluster_is_split_in_the_recording():
    gaps = [np.reshape(model[:9], (3, 3)) for model in RECORDED["kmeans, a dying cluster"]["models"]]
    assert gaps[0][2, 0] == 90
    assert any(np.abs(centers[2] - centers[:2]).max(axis=1).min() < 1e-12 for centers in gaps)
    assert np.abs(gaps[-1][2] - gaps[-1][:2]).max(axis=1).min() > 0.1


def test_vectors_print_and_compute_as_pysparks_do():
    (shown, numbers), (wanted, wanted_numbers) = cases.vector_facts(ml), RECORDED["vectors"]
    assert shown == [[text, code.replace("np.False_", "False")] for text, code in wanted]
    assert numbers == pytest.approx(wanted_numbers)


@pytest.mark.parametrize("gracefully", [True, False])
def test_a_job_that_is_stopped_gracefully_at_once_has_learned_from_a_batch(gracefully):
    ssc = StreamingContext(batchDuration="10000 days")  # No tick comes by itself.
    model = ml.StreamingKMeans(1).setInitialCenters([[0]], [1])
    model.trainOn(ssc.queueStream([[[4]], [[50]]]))
    ssc.start()
    ssc.stop(stopGraceFully=gracefully)
    assert model.latestModel().centers.tolist() == [[2 if gracefully else 0]]
