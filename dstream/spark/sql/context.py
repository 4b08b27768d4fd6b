"""`SQLContext`, by which programs from before Spark 2 reach a session."""

from typing import Any

from dstream.rdd.context import DaskContext
from dstream.spark.sql.dataframe import DataFrame
from dstream.spark.sql.session import SparkSession


class SQLContext:
    """It has the methods of its `sparkSession`."""

    def __init__(self, sparkContext: DaskContext, sparkSession: SparkSession | None = None) -> None:
        active = SparkSession.getActiveSession()
        is_shared = active is not None and active.sparkContext is sparkContext
        self.sparkSession = sparkSession or (active if active and is_shared else SparkSession(sparkContext))

    @classmethod
    def getOrCreate(cls, sc: DaskContext) -> "SQLContext":
        """One for the session of this context."""
        return cls(sc)

    def setConf(self, key: str, value: Any) -> None:
        """Change a setting."""
        self.sparkSession.conf.set(key, value)

    def getConf(self, key: str, *default: Any) -> Any:
        """A setting, as text."""
        return self.sparkSession.conf.get(key, *default)

    def registerDataFrameAsTable(self, df: DataFrame, tableName: str) -> None:
        """Make a temporary view."""
        df.createOrReplaceTempView(tableName)

    def dropTempTable(self, tableName: str) -> None:
        """Forget a temporary view."""
        self.sparkSession.catalog.dropTempView(tableName)

    def __getattr__(self, name: str) -> Any:
        if name == "sparkSession":
            raise AttributeError(name)
        return getattr(self.sparkSession, name)
