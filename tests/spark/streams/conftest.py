import time

import pytest

from dstream.spark import SparkContext
from dstream.spark.sql import SparkSession, functions, streaming
from tests.spark.streams.harness import Kit


@pytest.fixture
def kit(tmp_path, capsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        with SparkSession(SparkContext("local[1]")) as spark:
            yield Kit(spark, functions, streaming, tmp_path, lambda: capsys.readouterr().out)
    time.tzset()
