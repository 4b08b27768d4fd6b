"""Batch DataFrames to and from real databases and Delta tables."""

import datetime
from decimal import Decimal
from urllib.parse import unquote, urlsplit

import pytest

from dstream.spark import SparkContext
from dstream.spark.errors import AnalysisException
from dstream.spark.sql import SparkSession

SCHEMA = "id INT, `the %s name` STRING, big BIGINT, x DOUBLE, ok BOOLEAN, price DECIMAL(6, 2), day DATE, t TIMESTAMP"
MOMENT = datetime.datetime(2024, 1, 2, 3, 4, 5)
ROWS = [(1, "it's; --", 2**40, 1.5, True, Decimal("1.25"), MOMENT.date(), MOMENT), (2, *[None] * 7)]


@pytest.fixture
def spark():
    with SparkSession(SparkContext("local[1]")) as session:
        yield session


def options_for(database):
    if not hasattr(database, "schema"):
        return {"url": f"jdbc:sqlite:{database.url}", "dbtable": "t"}
    url = urlsplit(database.url)
    login = {"user": url.username, "password": unquote(url.password), "driver": "unused"}
    return {
        "url": f"jdbc:{url.scheme}://{url.hostname}:{url.port}{url.path}",
        "dbtable": f"{database.schema}.t",
        **login,
    }


def check_save_modes(spark, format, options):
    frame, read = spark.createDataFrame(ROWS, SCHEMA), spark.read.format(format).options(**options).load
    for mode, copies in (("error", 1), ("append", 2), ("ignore", 2), ("overwrite", 1)):
        frame.write.format(format).options(**options).mode(mode).save()
        assert read().orderBy("id").collect() == sorted(ROWS * copies)
    assert read().dtypes == frame.dtypes
    with pytest.raises(AnalysisException, match="exists") as raised:
        frame.write.format(format).options(**options).save()
    assert raised.value.code == "OUTPUT_EXISTS"
    with pytest.raises(AnalysisException, match="more"):
        frame.selectExpr("id", "1 AS more").write.format(format).options(**options).mode("append").save()


def test_jdbc(spark, database):
    check_save_modes(spark, "jdbc", options := options_for(database))
    options["query"] = f"SELECT id, x FROM {options.pop('dbtable')} WHERE id = 1"
    assert spark.read.format("jdbc").options(**options).load().collect() == [(1, 1.5)]


@pytest.mark.slow
def test_delta(spark, tmp_path):
    check_save_modes(spark, "delta", {"path": str(tmp_path / "table")})


@pytest.mark.slow
def test_a_delta_write_with_a_transaction_is_made_once(spark, tmp_path):
    for version in (0, 0, 1):
        spark.range(1).write.save(tmp_path, "delta", "append", txnAppId="job", txnVersion=version)
    assert spark.read.load(tmp_path, "delta").count() == 2
    assert spark.read.load(tmp_path, "delta", versionAsOf=0).count() == 1
