"""`onError="reject"` sets bad rows aside, and never good ones for an outage of what the function calls."""

import json
import re
import urllib.error

import pandas as pd
import pyarrow as pa
import pytest
from sklearn.linear_model import LinearRegression

from dstream import BatchFailed
from dstream.ml import FittedModel
from tests.errors import raises
from tests.keyed.conftest import finished

OUTAGES = {
    "refused": ConnectionRefusedError("refused"),
    "a time-out": TimeoutError(),
    "a status": urllib.error.HTTPError("http://service.invalid", 503, "Service Unavailable", None, None),
    "the client's own": RuntimeError("the service is down"),
    "an error page": json.JSONDecodeError("Expecting value", "<html>", 0),
}


class Service:
    """Fails for negative numbers, and for all while it `is_down()`."""

    def __init__(self, outage=OUTAGES["an error page"], bad=ValueError):
        self.outage, self.bad, self.calls, self.is_down = outage, bad, 0, lambda: False

    def __call__(self, table):
        self.calls += 1
        if self.is_down():
            raise self.outage
        if min(table["n"].to_pylist()) < 0:
            raise self.bad("negative")
        return table

    def predict(self, features):
        return self(pa.table({"n": [int(n) for n in pd.DataFrame(features).iloc[:, 0]]}))["n"].to_numpy()

    def fit(self, *data):
        return self

    def __sklearn_is_fitted__(self):
        return True


def numbers(ssc, *batches):
    return ssc.tableStream([pa.table({"n": pa.array(batch, pa.int64())}) for batch in batches])


def mapped(ssc, service, *batches, onError="reject"):
    return numbers(ssc, *batches).mapArrow(lambda table: service(table), "n bigint", onError=onError)


def records(saved):
    return [json.loads(record)["n"] for record in saved().rejected()["record"]]


@pytest.mark.parametrize("outage", OUTAGES)
@pytest.mark.parametrize(("rows", "has_worked"), [(1, True), (5, True), (5, False), (2000, False)])
@pytest.mark.slow
def test_an_outage_stops_a_batch_of_any_size_which_then_goes_on_whole(ssc, saved, outage, rows, has_worked):
    service = Service(OUTAGES[outage])
    view = mapped(ssc, service, [7] * has_worked, range(rows)).toMemory()
    ssc.step()
    service.is_down = lambda: True
    with raises("BATCH_FAILED", "no row is rejected", cause="USER_CODE_FAILED"):
        ssc.step()
    service.is_down = lambda: False
    ssc.step()
    assert (len(view.toPandas()), records(saved)) == (has_worked + rows, [])


@pytest.mark.parametrize("outage", list(OUTAGES)[:4])
def test_an_outage_stops_a_job_at_its_very_first_row(ssc, outage):
    (service := Service(OUTAGES[outage])).is_down = lambda: True
    with raises("BATCH_FAILED", "no row is rejected", cause="USER_CODE_FAILED"):
        finished(mapped(ssc, service, [1]))


@pytest.mark.parametrize("begins", range(1, 14, 2))
@pytest.mark.parametrize("lasts", [1, 6, 1000])
@pytest.mark.slow
def test_an_outage_during_the_search_costs_no_good_row(ssc, saved, begins, lasts):
    service = Service()
    service.is_down = lambda: begins <= service.calls < begins + lasts
    view = mapped(ssc, service, [0, 1, 2, -3, 4, 5, -6, 7]).toMemory()
    try:
        ssc.step()
    except BatchFailed:
        service.is_down = lambda: False
        ssc.step()
    assert (view.toPandas()["n"].tolist(), records(saved)) == ([0, 1, 2, 4, 5, 7], [-3, -6])


def test_rows_that_a_cache_answers_do_not_hide_an_outage(ssc):
    def cached(table):
        if table["n"].to_pylist() != [0]:
            raise KeyError("no answer") from ConnectionResetError()
        return table

    with raises("BATCH_FAILED", "not available", cause="USER_CODE_FAILED"):
        finished(mapped(ssc, cached, [0, 1]))


@pytest.mark.parametrize(
    ("bad", "batches"),
    [(ValueError, [[-1]]), (KeyError, [[-1, -1]]), (RuntimeError, [[1], [-1]]), (RuntimeError, [[1], [-1, -2]])],
)
def test_bad_rows_that_are_alone_in_their_batch_are_rejected(ssc, saved, bad, batches):
    finished(mapped(ssc, Service(bad=bad), *batches))
    assert records(saved) == batches[-1]


@pytest.mark.parametrize(("bad", "rows"), [(RuntimeError, [-1]), (TimeoutError, [-1]), (ValueError, range(-1200, 0))])
def test_the_printed_option_rejects_rows_that_look_like_an_outage(context, saved, bad, rows):
    with context() as ssc, raises("BATCH_FAILED", cause="USER_CODE_FAILED") as raised:
        finished(mapped(ssc, Service(bad=bad), rows))
    with context() as ssc:
        finished(mapped(ssc, Service(bad=bad), rows, onError=re.search('onError="(.*?)"', str(raised.value))[1]))
    assert records(saved) == list(rows)


def test_an_outage_behind_a_model_stops_the_job(ssc):
    (service := Service(OUTAGES["refused"])).is_down = lambda: True
    with raises("BATCH_FAILED", "no row is rejected", cause="USER_CODE_FAILED"):
        finished(FittedModel(service, features=["n"]).predictOn(numbers(ssc, [1, 2]), onError="reject"))


def test_a_model_of_scikit_learn_rejects_a_batch_of_nothing_but_missing_values(ssc, saved):
    model = FittedModel(LinearRegression().fit(pd.DataFrame({"n": [1, 2]}), [1, 2]))
    rows = ssc.tableStream([pa.table({"id": [1, 2], "n": pa.nulls(2, pa.int64())})])
    assert (finished(model.predictOn(rows, onError="reject")), records(saved)) == ([], [None, None])
