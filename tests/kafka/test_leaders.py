"""Leaders that change among three brokers of Apache Kafka. Broker 0 is also the controller, and stays up."""

import contextlib
import signal

import pytest
from confluent_kafka import ElectionType, TopicPartition
from confluent_kafka.admin import AdminClient

from dstream.connectors.kafka.source import KafkaSource
from tests.errors import raises
from tests.kafka.brokers import ApacheKafka
from tests.kafka.clusters import DEADLINE_S, eventually
from tests.kafka.jobs import job, leave_a_plan, read_on

pytestmark = pytest.mark.slow

QUICK_FAILOVER = {"broker.heartbeat.interval.ms": 300, "broker.session.timeout.ms": 4000}


@pytest.fixture
def three(tmp_path_factory):
    with contextlib.closing(ApacheKafka(tmp_path_factory.mktemp("three"), 3, QUICK_FAILOVER)) as cluster:
        yield cluster


def await_leader(three, topic, is_wanted):
    admin = AdminClient({**three.settings, "bootstrap.servers": three.servers.split(",")[0]})
    eventually(lambda: is_wanted(admin.list_topics(topic, DEADLINE_S).topics[topic].partitions[0]))


def test_brokers_that_die_and_leave_under_a_running_job_lose_and_repeat_nothing(three, tmp_path):
    given, made = (three.topic(replica_assignment=[[1, 2, 0]]) for _ in range(2))
    with job(tmp_path) as ssc:
        three.send(given, "ab")
        ssc.kafkaStream(three.servers, given, "text").toKafka(three.servers, made, format="text")
        ssc.step()
        for node, how, values in [(1, signal.SIGKILL, "cd"), (2, signal.SIGTERM, "ef")]:
            three.send(given, values)
            three.stop(node, how)
            eventually(ssc.step)
            await_leader(three, made, lambda partition: partition.leader not in (-1, node))  # noqa: B023
    eventually(lambda: three.is_settled(made))
    messages = three.messages(made)
    assert b"".join(message.value() for message in messages) == b"abcdef"
    assert len({message.leader_epoch() for message in messages}) == 3


def test_a_log_that_was_truncated_and_has_grown_back_stops_the_job(three, tmp_path, monkeypatch):
    """One job had read no further than the truncation, one past it, one had planned to, and one was about to fetch."""
    topic, read = three.topic(replica_assignment=[[1, 2]]), KafkaSource.read
    three.send(topic, "ab")
    for name in ("before", "past", "planned", "fetching"):
        assert read_on(tmp_path / name, three, topic) == ["a", "b"]
    three.stop(2, signal.SIGTERM)
    three.send(topic, "cd")
    assert read_on(tmp_path / "past", three, topic) == leave_a_plan(tmp_path / "planned", three, topic) == ["c", "d"]

    def elect_the_replica_that_is_behind(*given):
        monkeypatch.setattr(KafkaSource, "read", read)
        three.stop(1, signal.SIGTERM)
        three.start(2)
        admin = AdminClient(three.settings)
        admin.elect_leaders(ElectionType.UNCLEAN, [TopicPartition(topic, 0)]).result(DEADLINE_S)
        await_leader(three, topic, lambda partition: partition.leader == 2)
        three.send(topic, "xyz")
        return read(*given)

    monkeypatch.setattr(KafkaSource, "read", elect_the_replica_that_is_behind)
    for name, batch in [("fetching", 1), ("past", 2), ("planned", 1)]:
        with raises("DATA_LOSS", rf"(?s)offsets 2 to 3 of .* truncated.*acceptLossAt={batch}"):
            read_on(tmp_path / name, three, topic)
        assert read_on(tmp_path / name, three, topic, acceptLossAt=batch) == ["x", "y", "z"]
    assert read_on(tmp_path / "before", three, topic) == ["x", "y", "z"]
