"""Durations and settings, as users spell them."""

from datetime import timedelta
from pathlib import Path

import dask.config
import pytest
import yaml

from dstream.core.durations import to_ms
from dstream.core.settings import Retention, Settings
from tests.errors import raises

CONF = Path(__file__).parents[2] / "conf"


@pytest.mark.parametrize("given", [90, 90.0, "90", "90s", "1.5 Minutes", "1m30s", " 90000ms ", timedelta(seconds=90)])
def test_spellings_of_a_duration(given):
    assert to_ms(given) == 90_000


@pytest.mark.parametrize(
    "bad", [0, -1, "-1s", "", "soon", "1 month", "1M", "1s 2", None, True, float("nan"), "10us", 1e30]
)
def test_what_is_not_a_duration_is_refused_by_name(bad):
    with raises("INVALID_DURATION", "batchDuration"):
        to_ms(bad, "batchDuration")


def test_the_commented_example_lists_every_setting_at_its_default():
    given = yaml.safe_load((CONF / "dstream.yaml").read_text())["dstream"]
    assert set(given) == set(Settings.by_key())
    assert Settings.load(given) == Settings()


def test_a_context_overrides_dask_configuration():
    with dask.config.set(yaml.safe_load((CONF / "cluster.yaml").read_text())):
        settings = Settings.load({"retries": 0})
    assert (settings.retain, settings.retries) == (Retention(span_ms=86_400_000), 0)


@pytest.mark.parametrize(
    ("given", "code", "message"),
    [
        ({"retian": 1}, "INVALID_SETTING", "Try: retain"),
        ({"retain": 0}, "INVALID_ARGUMENT", "dstream.retain must be"),
        ({"task-size": "big"}, "INVALID_ARGUMENT", "must be a size"),
    ],
)
def test_a_wrong_setting_is_named(given, code, message):
    with raises(code, message):
        Settings.load(given)
