"""A batch DataFrame as Kafka messages."""

from dstream.spark import SparkContext
from dstream.spark.sql import SparkSession


def test_each_row_is_a_message(kafka):
    topic = kafka.topic()
    with SparkSession(SparkContext("local[1]")) as spark:
        frame = spark.createDataFrame([("a", b"1", 0), (None, None, 0)], "key STRING, value BINARY, other INT")
        frame.write.format("kafka").option("kafka.bootstrap.servers", kafka.servers).option("topic", topic).save()
    assert [(each.key(), each.value()) for each in kafka.messages(topic)] == [(b"a", b"1"), (None, None)]
