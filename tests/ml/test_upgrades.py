"""A model goes on when a new scikit-learn changes a default or adds a parameter, and still stops at an edit."""

import pandas as pd
import pytest
from sklearn.linear_model import SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dstream import StreamingContext
from dstream.ml import StreamingEstimator, pipelines
from tests.errors import raises

ROWS = [pd.DataFrame({"x": [1.0, 2.0], "y": [2.0, 4.0]})] * 3


@pytest.fixture
def change_default(monkeypatch):
    def change(name, value):
        monkeypatch.setitem(SGDRegressor.__init__.__kwdefaults__, name, value)
        pipelines._defaults.cache_clear()

    yield change
    pipelines._defaults.cache_clear()


def step(path, *settings):
    with StreamingContext(checkpoint=path) as ssc:
        rows = ssc.tableStream(ROWS)
        estimators = [make_pipeline(StandardScaler(), SGDRegressor(**chosen)) for chosen in settings]
        models = [StreamingEstimator(estimator, ["x"], "y") for estimator in estimators]
        for model in models:
            model.trainOn(rows)
        ssc.step()
        return [model.latestModel()[-1] for model in models]


def test_unnamed_models_keep_the_defaults_that_they_were_made_with(tmp_path, change_default):
    settings = [{}, {"eta0": 0.02}, {"penalty": "l1"}]
    *_, unbroken = (step(tmp_path / "whole", *settings) for _ in range(2))
    step(tmp_path / "ckpt", *settings)
    change_default("power_t", 0.5)
    resumed = step(tmp_path / "ckpt", *reversed(settings))[::-1]
    assert [(model.power_t, model.coef_) for model in resumed] == [(0.25, model.coef_) for model in unbroken]


@pytest.mark.parametrize(("before", "after"), [({"power_t": 0.3}, {}), ({}, {"power_t": 0.3})])
def test_adding_or_removing_a_parameter_is_still_an_edit(tmp_path, before, after):
    step(tmp_path, before)
    with raises("INCOMPATIBLE_STATE", "power_t"):
        step(tmp_path, after)


def test_the_old_default_may_be_spelled_out(tmp_path, change_default):
    step(tmp_path, {})
    change_default("power_t", 0.5)
    assert step(tmp_path, {"power_t": 0.25})[0].t_ == 5


def test_a_parameter_that_the_saved_model_lacks_has_its_default(tmp_path, monkeypatch):
    def without_tol(self, whole=SGDRegressor.__getstate__):
        return {name: value for name, value in whole(self).items() if name != "tol" or not hasattr(self, "coef_")}

    with monkeypatch.context() as earlier:
        earlier.setattr(SGDRegressor, "__getstate__", without_tol)
        step(tmp_path, {})
    assert step(tmp_path, {})[0].tol == SGDRegressor().tol
