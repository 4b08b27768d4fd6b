"""A topic whose first messages would all be rejected is being read with the wrong options."""

from datetime import datetime

import pytest

from dstream import Checkpoint
from tests.errors import raises
from tests.kafka.jobs import job

TEN = datetime(2024, 5, 1, 10)


@pytest.fixture
def read(kafka, tmp_path):
    def run(topic, format="json", schema="t timestamp", **arguments):
        with job(tmp_path) as ssc:
            view = ssc.kafkaStream(kafka.servers, topic, format, schema, **arguments).toMemory()
            ssc.processAllAvailable()
            return [tuple(row.values()) for row in view.toArrow().to_pylist()]

    return run


@pytest.mark.parametrize(
    ("value", "wrong", "named", "right"),
    [
        ('{"n":1,"t":1714557600000}', {}, 'timestampFormat="epoch_ms"', {"timestampFormat": "epoch_ms"}),
        ("1,2024-05-01 10:00", {}, 'format="csv"', {"format": "csv"}),
        ('{"n":1,"t":"2024-05-01 10:00"}', {"format": "csv"}, 'format="json"', {"format": "json"}),
        ("1;2024-05-01 12:00", {"format": "csv", "timezone": "Europe/Paris"}, 'delimiter=";"', {"delimiter": ";"}),
    ],
)
def test_the_named_option_works_on_the_same_checkpoint(kafka, read, tmp_path, value, wrong, named, right):
    topic, wrong = kafka.topic(2), {"schema": "n int, t timestamp", **wrong}
    assert read(topic, **wrong) == []  # It commits where the empty topic begins.
    for partition in (0, 1):
        kafka.send(topic, [value], partition)
    with raises("ALL_RECORDS_REJECTED", r"first input \(2 records\)") as stop:
        read(topic, **wrong)
    assert named in str(stop.value)
    assert read(topic, **wrong | right) == [(1, TEN)] * 2
    assert Checkpoint(tmp_path).rejected().empty


def test_one_sound_message_in_any_partition_is_enough(kafka, read, tmp_path):
    topic = kafka.topic(2)
    kafka.send(topic, ["bad"] * 150, 0)
    kafka.send(topic, ["bad", '{"t":"2024-05-01 10:00"}'], 1)
    assert read(topic) == [(TEN,)]
    kafka.send(topic, ["bad"], 1)
    assert read(topic) == [(TEN,)] and len(Checkpoint(tmp_path).rejected()) == 152


def test_messages_that_really_are_all_bad_can_be_rejected(kafka, read, tmp_path):
    kafka.send(topic := kafka.topic(1), ["bad"], 0)
    with raises("ALL_RECORDS_REJECTED", "allowAllRejected=True"):
        read(topic)
    assert read(topic, allowAllRejected=True) == [] and len(Checkpoint(tmp_path).rejected()) == 1
