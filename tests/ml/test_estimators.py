"""scikit-learn on TableStreams, against scikit-learn called by hand."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.compose import make_column_transformer
from sklearn.decomposition import IncrementalPCA
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, SGDClassifier, SGDOneClassSVM, SGDRegressor
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from dstream import Checkpoint, tumbling
from dstream.ml import FittedModel, StreamingEstimator
from tests.errors import raises
from tests.ml.conftest import frames

AB, SIDES = ["a", "b"], ["down", "up"]


def test_each_batch_is_scored_by_the_model_of_those_before_it(context, tmp_path):
    batches, by_hand, wanted = frames(), GaussianNB(), []
    with context() as ssc:
        table, model = ssc.tableStream(batches), StreamingEstimator(GaussianNB(), AB, "side", classes=SIDES)
        view = model.predictOn(table, "chances", method="predict_proba").toMemory()
        model.trainOn(table)
        ssc.processAllAvailable()
    for number, batch in enumerate(batches):
        wanted += by_hand.predict_proba(batch[AB]).tolist() if number else []
        by_hand.partial_fit(batch[AB], batch.side, classes=SIDES)
        [(rows, saved)] = Checkpoint(tmp_path / "ckpt").state("estimator", number).itertuples(index=False)
        assert rows == 40 * (number + 1)
        np.testing.assert_allclose(saved.theta_, by_hand.theta_)
    chances = view.toArrow()["chances"].to_pylist()
    assert chances[:40] == [None] * 40
    np.testing.assert_allclose(chances[40:], wanted)


def test_neither_partitions_nor_order_show_in_the_model_and_the_users_object_is_left_alone(context):
    estimator, found = SGDRegressor(shuffle=False, eta0=0.1), []
    before = pickle.dumps(estimator)
    for partitions in (1, 3):
        batches = [batch.sample(frac=1, random_state=partitions) for batch in frames(size=200)]
        with context(f"ckpt-{partitions}", partitions=partitions) as ssc:
            model = StreamingEstimator(estimator, AB, "y")
            model.trainOn(ssc.tableStream(batches).dropDuplicates("a"))
            ssc.processAllAvailable()
        found.append(model.latestModel().coef_.tolist())
    assert found[0] == found[1] == pytest.approx([3, -1], abs=0.05)
    assert pickle.dumps(estimator) == before


@pytest.mark.parametrize(
    ("estimator", "target", "classes", "kind"),
    [
        (SGDClassifier(), "side", SIDES, str),
        (MLPRegressor(hidden_layer_sizes=(3,)), "y", None, float),
        (MiniBatchKMeans(2), None, None, int),
        (SGDOneClassSVM(), None, None, int),
        (IncrementalPCA(1), None, None, list),
        (MultiOutputRegressor(SGDRegressor()), ["y", "b"], None, list),
        (MultiOutputClassifier(GaussianNB()), ["b", "big"], [range(-2, 3), [0, 1]], list),
    ],
    ids=lambda value: type(value).__name__,
)
def test_estimators_of_every_kind(context, estimator, target, classes, kind):
    batches = [batch.assign(big=(batch.y > 1).astype(int)) for batch in frames(2)]
    with context() as ssc:
        table, model = ssc.tableStream(batches), StreamingEstimator(estimator, ["a"], target, classes=classes)
        model.trainOn(table)
        view = model.predictOn(table).select("prediction").toMemory()
        ssc.step()
        first = model.latestModel()
        ssc.step()
    wanted = getattr(first, "predict", None) or first.transform
    assert view.toArrow()[0].to_pylist()[40:] == wanted(batches[1][["a"]]).tolist()
    assert type(view.toArrow()[0][-1].as_py()) is kind


def test_a_pipeline_of_text_and_one_of_arrays(context):
    notes = pd.DataFrame({"Text": ["win cash now", "lunch at noon"], "spam": [True, False], "x": [1.0, -1.0]})
    words = make_pipeline(HashingVectorizer(n_features=64, alternate_sign=False), MultinomialNB())
    by_text = StreamingEstimator(words, "text", "spam", classes=[False, True])
    by_array = StreamingEstimator(SGDClassifier(), "v", "spam", classes=[False, True])
    with context() as ssc:
        table = ssc.tableStream([notes] * 2).withColumn("v", "[x, 2 * x]::float[2]")
        by_text.trainOn(table)
        by_array.trainOn(table)
        view = by_array.predictOn(by_text.predictOn(table, "one"), "other").select("one", "other").toMemory()
        ssc.processAllAvailable()
    assert view.toArrow().to_pydict() == {name: [None, None, True, False] for name in ("one", "other")}


def test_a_fitted_estimator_goes_on_and_a_frozen_step_stays(context):
    sample, batch = frames(2)
    scaler = FrozenEstimator(StandardScaler().fit(sample[AB]))
    fitted = make_pipeline(scaler, SGDRegressor(random_state=1)).fit(sample[AB], sample.y)
    with context() as ssc:
        table, model = ssc.tableStream([batch]), StreamingEstimator(fitted, AB, "y")
        model.trainOn(table)
        view = model.predictOn(table).toMemory()
        ssc.step()
    np.testing.assert_allclose(view.toPandas().prediction, fitted.predict(batch[AB]))
    assert (model.latestModel()[0].n_samples_seen_, model.latestModel()[1].t_) == (40, fitted[1].t_ + 40)


def test_rows_wait_through_restarts_until_an_estimator_can_begin(context):
    batches, totals = [pd.DataFrame({"a": [float(n)]}) for n in range(4)], []
    for _ in batches:
        with context() as ssc:
            (model := StreamingEstimator(MiniBatchKMeans(3), "a")).trainOn(ssc.tableStream(batches))
            ssc.step()
        totals.append(int(getattr(model.latestModel(), "_counts", np.zeros(1)).sum()))
    assert totals == [0, 0, 3, 4]


@pytest.mark.parametrize(
    ("flaw", "said"), [({"a": np.inf}, "a is null, NaN"), ({"b": None}, "b is null"), ({"side": "?"}, "not one of")]
)
def test_a_bad_row_stops_the_job_until_it_is_rejected(context, tmp_path, flaw, said):
    [good] = frames(1)
    batch = pd.DataFrame([*good.to_dict("records"), good.iloc[0].to_dict() | flaw]).astype({"b": "Int64"})
    model = StreamingEstimator(GaussianNB(), AB, "side", classes=SIDES)
    with context() as ssc:
        model.trainOn(ssc.tableStream([batch]))
        with raises("BATCH_FAILED", f"(?s)cannot use {{'a'.*{said}.*onError", cause="INVALID_FEATURES"):
            ssc.step()
    with context() as ssc:
        model.trainOn(ssc.tableStream([batch]), onError="reject")
        ssc.step()
    np.testing.assert_allclose(model.latestModel().theta_, GaussianNB().fit(good[AB], good.side).theta_)
    [record] = Checkpoint(tmp_path / "ckpt").rejected().record
    assert f'"y":{str(good.y[0])[:8]}' in record


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_divergence_is_named(context):
    network = MLPRegressor(hidden_layer_sizes=(3,), solver="sgd", learning_rate_init=1e6, batch_size=1)
    with context() as ssc:
        StreamingEstimator(network.set_params(activation="identity"), AB, "y").trainOn(ssc.tableStream(frames()))
        with raises("BATCH_FAILED", cause="MODEL_DIVERGED"):
            ssc.step()


def test_a_regressor_that_runs_away_without_overflowing_is_not_committed(context):
    calm, *rest = frames()
    batches = [calm, *(batch.assign(a=batch.a * 2000) for batch in rest)]

    def train(ssc, **settings):
        (model := StreamingEstimator(SGDRegressor(**settings), AB, "y")).trainOn(ssc.tableStream(batches))
        return model

    with context() as ssc:
        model = train(ssc)
        with raises("BATCH_FAILED", r"(?s)batch 1 .*has diverged: its root mean squared error", cause="MODEL_DIVERGED"):
            ssc.processAllAvailable()
    assert model.latestModel().t_ == len(calm) + 1
    with context() as ssc:
        model = train(ssc, eta0=1e-8)
        ssc.processAllAvailable()
    assert model.latestModel().t_ == sum(map(len, batches)) + 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_multi_output_wrapper_gets_its_columns_by_name_at_every_batch(context):
    batches = [batch.assign(y=3 * batch.a, z=-2 * batch.b) for batch in frames()]
    fitted = MultiOutputRegressor(SGDRegressor(tol=None, random_state=0)).fit(batches[0][AB], batches[0][["y", "z"]])
    with context() as ssc:
        table, model = ssc.tableStream(batches), StreamingEstimator(fitted, AB[::-1], ["y", "z"])
        model.trainOn(table)
        view = model.predictOn(table).toMemory()
        ssc.processAllAvailable()
    scored = view.toPandas()
    np.testing.assert_allclose(np.stack(scored.prediction), scored[["y", "z"]].to_numpy(float), atol=0.05)


def test_an_edit_is_applied_or_refused_and_never_ignored(context):
    def step(estimator, features=AB):
        with context() as ssc:
            (model := StreamingEstimator(estimator, features, "y")).trainOn(ssc.tableStream(frames()))
            ssc.step()
        return model.latestModel()

    step(SGDRegressor())
    retuned = step(SGDRegressor(alpha=0.5))
    assert (retuned.alpha, retuned.t_) == (0.5, 81)
    for said, edit in {
        "the estimator MLPRegressor": [MLPRegressor()],
        "penalty = 'l1'": [SGDRegressor(penalty="l1")],
        r"the features \(b, a\)": [SGDRegressor(), AB[::-1]],
    }.items():
        with raises("INCOMPATIBLE_STATE", f"(?s)now has {said}.*--reset estimator"):
            step(*edit)


@pytest.mark.parametrize(
    ("make", "target", "said"),
    [
        (lambda n: MultiOutputRegressor(SGDRegressor(alpha=n)), ["y", "b"], "estimator__alpha = 2"),
        (lambda n: make_pipeline(FunctionTransformer(lambda x: x * n), SGDRegressor()), "y", "func = <lambda>"),
    ],
)
def test_an_edit_that_would_not_reach_the_saved_estimator_is_refused(context, make, target, said):
    def step(n):
        with context() as ssc:
            StreamingEstimator(make(n), "a", target).trainOn(ssc.tableStream(frames()))
            ssc.step()

    step(1)
    step(1)
    with raises("INCOMPATIBLE_STATE", said):
        step(2)


def test_a_step_of_a_pipeline_is_given_the_target_and_can_be_retuned(context):
    for alpha in (0.1, 0.2):
        best = SelectFromModel(SGDRegressor(), max_features=1, threshold=-np.inf)
        model = StreamingEstimator(make_pipeline(best, SGDRegressor(alpha=alpha)), ["b", "a"], "y")
        with context() as ssc:
            model.trainOn(ssc.tableStream(frames()))
            ssc.step()
    best, last = model.latestModel()
    assert (best.get_support().tolist(), last.alpha, last.t_) == ([False, True], 0.2, 81)


def test_each_of_several_targets_is_held_to_its_classes(context):
    [batch] = frames(1)
    model = StreamingEstimator(MultiOutputClassifier(GaussianNB()), "a", ["b", "c"], classes=[[0, 1, 2], [-1, 0, 1]])
    with context() as ssc:
        model.trainOn(ssc.tableStream([batch.assign(c=batch.b)]), onError="reject")
        assert ssc.step().rejected == {"error": (~batch.b.isin([0, 1])).sum()}
    assert model.latestModel().estimators_[0].class_count_.tolist() == [sum(batch.b == 0), sum(batch.b == 1), 0]


def test_a_vectorizer_reads_the_text_and_never_the_name_of_its_column(context):
    notes = pd.DataFrame({"text": ["win cash", "lunch at noon", "cash now"], "spam": [1, 0, 1]})
    words = make_pipeline(make_union(TfidfVectorizer()), LogisticRegression(C=100))
    plain = OneVsRestClassifier(words).fit(notes.text, notes.spam)
    with context() as ssc:
        view = FittedModel(plain, ["text"]).predictOn(ssc.tableStream([notes]), onError="reject").toMemory()
        ssc.step()
    assert view.toPandas().prediction.tolist() == [1, 0, 1]
    hidden = make_pipeline(Unchanged(), HashingVectorizer(n_features=8), MiniBatchKMeans(1)).fit(notes.text)
    for number, use in enumerate(
        [FittedModel(hidden, ["text"]).predictOn, StreamingEstimator(hidden, ["text"]).trainOn]
    ):
        with context(f"hidden-{number}") as ssc:
            if scored := use(ssc.tableStream([notes]), onError="reject"):
                scored.toMemory()
            with raises("BATCH_FAILED", "named without a list", cause="USER_CODE_FAILED"):
                ssc.step()


def test_columns_reach_a_fitted_model_as_they_did_when_it_was_fitted(context):
    [batch] = frames(1)
    prices = [Decimal(cents) / 100 for cents in range(30, 70)]
    batch = batch.assign(price=prices, flag=pd.array([True, None, False, True] * 10, "boolean"))
    plain = batch.assign(price=list(map(float, prices)), flag=batch.flag.astype(float), B=batch.b)
    encoded = make_pipeline(OneHotEncoder(), LinearRegression())
    cases = [
        (LinearRegression(), ["a", "B"], ["b", "A"]),
        (clone(encoded), ["side"], "side"),
        (clone(encoded), ["price"], None),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), LinearRegression()), ["flag"], None),
    ]
    with context() as ssc:
        table = ssc.tableStream([batch])
        views = [FittedModel(m.fit(plain[own], plain.y), given).predictOn(table).toMemory() for m, own, given in cases]
        ssc.step()
    for view, (model, own, _) in zip(views, cases, strict=True):
        np.testing.assert_allclose(view.toPandas().prediction, model.predict(plain[own]))


def test_estimators_that_were_fitted_on_single_precision_score_and_go_on(context):
    [batch] = frames(1)
    single = batch[AB].to_numpy(np.float32)
    clusters, line = MiniBatchKMeans(2, random_state=0).fit(single), SGDRegressor().partial_fit(single, batch.y)
    models = StreamingEstimator(clusters, "v"), StreamingEstimator(line, "v", "y")
    with context() as ssc:
        table = ssc.tableStream([batch]).withColumn("v", "[a, b]::float[2]")
        view = FittedModel(clusters, "v").predictOn(table).toMemory()
        for model in models:
            model.trainOn(table)
        ssc.step()
    assert view.toPandas().prediction.tolist() == clusters.predict(single).tolist()
    assert (models[0].latestModel().n_steps_, models[1].latestModel().t_) == (clusters.n_steps_ + 1, 81)


class Unchanged(TransformerMixin, BaseEstimator):
    def fit(self, values, target=None):
        return self

    def transform(self, values):
        return values


@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_fitted_pipeline_scores_and_keeps_event_time(context, request, remote):
    master = request.getfixturevalue("client") if remote else "local[2]"
    sample, batch = frames(2)
    columns = make_column_transformer((OneHotEncoder(), ["side"]), (FunctionTransformer(lambda x: x * 2), AB))
    pipeline = make_pipeline(columns, Unchanged(), LinearRegression()).fit(sample[[*AB, "side"]], sample.y)
    wanted, fitted = pipeline.predict(batch[1:]), FittedModel(pipeline)
    pipeline[-1].coef_[:] = 0
    batch = batch.assign(t=pd.Timestamp("2024-01-01"), side=["sideways", *batch.side[1:]])
    with context(master=master, partitions=2) as ssc:
        table = ssc.tableStream([batch]).withWatermark("t", "1s").select(*AB, "side")
        sums = fitted.predictOn(table, onError="reject").groupBy(window=tumbling("1h")).agg("sum(prediction) AS total")
        view = sums.toMemory()
        ssc.processAllAvailable(finish=True)
        assert ssc.status()["totals"]["rejected"] == {"error": 1}
    assert view.toPandas().total.tolist() == pytest.approx([wanted.sum()])


def test_nulls_reach_a_model_that_takes_them_and_only_its_columns_are_parsed(context, tmp_path):
    [sample] = frames(1)
    model = HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=2).fit(sample[AB].to_numpy(), sample.y)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/1.csv").write_text("a,b,c\n1.5,,x\n,2,y\n")
    with context() as ssc:
        table = ssc.fileStream(tmp_path / "in", "csv", "a decimal(3, 1), b int, c varchar")
        view = FittedModel(model, AB).predictOn(table).select("prediction").toMemory()
        assert "parses a, b]" in ssc.explain()
        ssc.processAllAvailable()
    assert view.toPandas().prediction.tolist() == model.predict([[1.5, np.nan], [np.nan, 2]]).tolist()


def test_what_cannot_work_is_refused_as_the_job_is_built(context):
    [sample] = frames(1)
    sgd, fitted = SGDRegressor(), LogisticRegression().fit(sample[AB], sample.side)
    with context() as ssc:
        table = ssc.tableStream([sample.assign(t=pd.Timestamp(0))]).withColumn("v", "[a]")
        faults = {
            "INVALID_ARGUMENT": {
                "needs a scikit-learn estimator": lambda: StreamingEstimator(SGDRegressor, AB, "y"),
                "both a feature and": lambda: StreamingEstimator(sgd, AB, "A"),
                "different ones": lambda: FittedModel(fitted, ["a", "A"]),
                "needs a TableStream": lambda: FittedModel(fitted).predictOn(table.toDStream()),
            },
            "INVALID_MODEL": {
                "no partial_fit": lambda: StreamingEstimator(LinearRegression(), AB, "y"),
                "Fit it first, on a sample": lambda: StreamingEstimator(make_pipeline(OneHotEncoder(), sgd), AB, "y"),
                "needs a target": lambda: StreamingEstimator(sgd, AB),
                "must know its classes": lambda: StreamingEstimator(GaussianNB(), AB, "side"),
                "given y, but was fitted on a, b": lambda: FittedModel(fitted, ["a", "y"]).predictOn(table),
                "on 2 features, and v has 1": lambda: FittedModel(KMeans(1).fit([[1, 2]]), "v").predictOn(table),
                "takes one column": lambda: FittedModel(HashingVectorizer(), ["side", "a"]).predictOn(table),
                "is not fitted": lambda: FittedModel(clone(fitted), AB),
                "has no method transform": lambda: FittedModel(fitted).predictOn(table, method="transform"),
            },
            "TYPE_MISMATCH": {
                "not values of b": lambda: StreamingEstimator(GaussianNB(), "a", "b", classes=SIDES).trainOn(table),
                "which is text": lambda: StreamingEstimator(sgd, AB, "side").trainOn(table),
                "from side, which is text": lambda: StreamingEstimator(sgd, ["a", "side"], "y").trainOn(table),
                "from t, which is timestamp": lambda: StreamingEstimator(sgd, "t", "y").predictOn(table),
                "Cast a vector": lambda: StreamingEstimator(sgd, "v", "y").trainOn(table),
            },
            "COLUMN_NOT_FOUND": {
                "finds no column 'z'": lambda: StreamingEstimator(sgd, AB, "z").trainOn(table),
            },
            "UPDATING_INPUT_UNSUPPORTED": {
                "an updating input": lambda: FittedModel(fitted).predictOn(table.groupBy("a").agg("count(*) AS b")),
            },
            "DUPLICATE_COLUMN": {
                "which is there": lambda: FittedModel(fitted).predictOn(table, "Y"),
            },
        }
        for code, builds in faults.items():
            for said, build in builds.items():
                with raises(code, said):
                    build()
