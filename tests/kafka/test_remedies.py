"""Options that Kafka's errors print, passed as they are printed."""

import json
import re

from tests.errors import raises
from tests.kafka.jobs import collect, job


def test_the_printed_options_get_a_job_reading(kafka, tmp_path):
    topic = kafka.topic(2)
    kafka.send(topic, [{"key": 1}, {"key": "x"}], 0)

    def read(**options):
        with job(tmp_path) as ssc:
            rows = collect(ssc.kafkaStream(kafka.servers, topic, "json", **options))
            ssc.processAllAvailable()
        return rows

    with raises("MISSING_SCHEMA", 'Pass schema="name type'):
        read()
    with raises("DUPLICATE_COLUMN") as clash:
        read(schema="key int", metadata=["key"])
    options = {"schema": "key int", "metadata": json.loads(re.search("metadata=(.*)", str(clash.value))[1])}
    with raises("MALFORMED_RECORD") as bad:
        read(**options, onBadRecord="fail")
    rows = read(**options, onBadRecord=re.search('onBadRecord="(.*?)"', str(bad.value))[1])
    assert [(row["key"], set(row)) for row in rows] == [(1, {"key", "kafka_key"})]
