"""`dstream replay` of a job that reads and writes Kafka."""

import pandas as pd
import pytest

from dstream import tumbling
from tests.history.conftest import shell  # noqa: F401
from tests.kafka.clusters import eventually
from tests.kafka.jobs import NOW_MS, job, shown_offset

STEPS = """(ssc.kafkaStream({servers!r}, {given!r}, "json", "s bigint", group={given!r})
    .withColumn("t", "epoch_ms(s * 1000)").withWatermark("t", "0s", idleAfter="2s")
    .groupBy(window=tumbling("10s")).agg("count(*) AS n").toKafka({servers!r}, {made!r}))
"""


@pytest.mark.slow
def test_a_replay_agrees_on_a_quiet_partition_and_leaves_kafka_alone(kafka, shell):  # noqa: F811
    given, made = kafka.topic(2), kafka.topic()
    steps = STEPS.format(servers=kafka.servers, given=given, made=made)
    with job("ckpt") as ssc:
        exec(steps, {"ssc": ssc, "tumbling": tumbling})
        for second in (0, 1, 10, 2, 20, 21):
            kafka.send(given, [{"s": NOW_MS // 1000 - 1000 + second}])
            ssc.step()
    eventually(lambda: shown_offset(kafka, given) == 6)
    kafka.send(given, [{"s": 0}], 1)
    shell.job(f"ssc = StreamingContext()\n{steps}ssc.start()\nssc.awaitTermination()\n")
    assert "No difference" in shell.replay("--to", 4, into="again")
    assert pd.read_parquet(f"again/kafka-{made}")["n"].tolist() == [2]
    assert (shown_offset(kafka, given), len(kafka.messages(made))) == (6, 2)
