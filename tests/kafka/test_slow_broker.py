"""Work that takes longer than the timeout is no outage, so long as it goes on."""

import pandas as pd
import pytest
from confluent_kafka import Producer

from dstream import Checkpoint
from tests.kafka.clusters import DEADLINE_S, eventually
from tests.kafka.jobs import collect, job
from tests.kafka.proxy import slow_link

pytestmark = pytest.mark.slow

VALUES = [f"{number:0300}" for number in range(6000)]
GUARANTEES = ["exactly-once", "at-least-once"]


def write(folder, link, topic, **arguments):
    with job(folder, outage_timeout="10s") as ssc:
        rows = ssc.tableStream([pd.DataFrame({"value": VALUES})])
        rows.toKafka(link.servers, topic, format="text", timeout="3s", **arguments)
        ssc.processAllAvailable()


def values(apache, topic, **settings):
    return [message.value().decode() for message in apache.messages(topic, **settings)]


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_a_batch_that_outlasts_every_timeout_is_sent_once(apache, tmp_path, guarantee, caplog):
    topic = apache.topic()
    with slow_link(apache, 300_000) as link:
        write(tmp_path, link, topic, guarantee=guarantee, options={"transaction.timeout.ms": 5000})
    assert "is waiting" not in caplog.text
    assert values(apache, topic) == values(apache, topic, isolation="read_uncommitted") == VALUES


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_after_a_jam_sending_goes_on_from_where_it_was(apache, tmp_path, guarantee):
    topic = apache.topic()
    with slow_link(apache, 600_000) as link:
        link.cut_after = 1_800_000
        write(tmp_path, link, topic, guarantee=guarantee, options={"transaction.timeout.ms": 4000})
    assert link.cuts == 1
    sent = values(apache, topic, isolation="read_uncommitted")
    assert list(dict.fromkeys(sent)) == VALUES and sent.count(VALUES[0]) == 1
    assert guarantee == "at-least-once" or values(apache, topic) == VALUES


def read(folder, link, topic, batch_bytes=10**9, **options):
    with job(folder, "local[1]", batch_bytes=batch_bytes, outage_timeout="1s") as ssc:
        rows = collect(ssc.kafkaStream(link.servers, topic, "text", timeout="2s", options=options))
        ssc.processAllAvailable()
    return [row["value"] for row in rows]


def test_an_answer_that_takes_longer_than_the_timeout_is_waited_for(apache, tmp_path):
    topic, heard = apache.topic(), []
    apache.send(topic, ["x" * 600_000])
    with slow_link(apache, 200_000) as link:
        assert read(tmp_path, link, topic, stats_cb=heard.append) == ["x" * 600_000]
    assert heard


@pytest.mark.parametrize("after", [[], ["after"]])
def test_a_long_aborted_transaction_is_read_past(apache, tmp_path, after):
    topic = apache.topic()
    apache.send(topic, [f"{number:0300}" for number in range(101)])
    producer = Producer({**apache.settings, "transactional.id": topic, "batch.size": 20_000})
    producer.init_transactions(DEADLINE_S)
    producer.begin_transaction()
    for value in VALUES:
        producer.produce(topic, value)
    producer.flush(DEADLINE_S)
    producer.abort_transaction(DEADLINE_S)
    apache.send(topic, after)
    eventually(lambda: len(apache.messages(topic)) == 101 + len(after) and apache.is_settled(topic))
    with slow_link(apache, 500_000) as link:
        found = read(tmp_path, link, topic, 200_000, **{"max.partition.fetch.bytes": 50_000})
    assert found == VALUES[:101] + after
    assert len(Checkpoint(tmp_path).batches()) > 5 and link.received < 2 * 300 * len(VALUES)
