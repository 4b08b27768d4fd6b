"""Lost offsets, brokers that are away or refuse, secrets, and the copy of offsets in a group."""

import contextlib
import logging
import sys
import time
import traceback

import pytest
from confluent_kafka import KafkaError

from dstream import StreamingContext
from dstream.connectors.kafka.source import KafkaSource
from dstream.core.errors import InputError, JobError, OutputError
from tests.errors import raises
from tests.kafka.clusters import DEADLINE_S, MockCluster, eventually
from tests.kafka.jobs import collect, job, leave_a_plan, read_on, saved_bytes, shown_offset
from tests.kafka.sasl import refusing_broker

LIST_OFFSETS, OFFSET_COMMIT = 2, 8
PASSWORD = "-".join(["correct", "horse"])
LOGIN = {"sasl.mechanism": "PLAIN", "sasl.username": "me", "sasl.password": PASSWORD}


def test_expired_offsets_stop_the_job_until_that_one_loss_is_accepted(kafka, tmp_path, caplog):
    topic = kafka.topic()
    kafka.send(topic, "a")
    assert read_on(tmp_path, kafka, topic) == ["a"]
    kafka.send(topic, "bcd")
    kafka.expire(topic, 0, 3)
    for arguments in ({}, {"acceptLossAt": 0}):
        with raises("DATA_LOSS", rf"(?s)offsets 1 to 2 of {topic}\[0\] have expired.*acceptLossAt=1"):
            read_on(tmp_path, kafka, topic, **arguments)
    assert read_on(tmp_path, kafka, topic, acceptLossAt=1) == ["d"]
    assert "as acceptLossAt allows: offsets 1 to 2" in caplog.text
    kafka.send(topic, "ef")
    kafka.expire(topic, 0, 5)
    with raises("DATA_LOSS", r"(?s)offsets 4 to 4 .*acceptLossAt=2"):
        read_on(tmp_path, kafka, topic, acceptLossAt=1)


@pytest.mark.parametrize(("first_kept", "left"), [(1, "bcde"), (4, "e")])
def test_a_plan_whose_offsets_have_expired(kafka, tmp_path, first_kept, left):
    topic = kafka.topic()
    kafka.send(topic, "abc")
    leave_a_plan(tmp_path, kafka, topic)
    kafka.send(topic, "de")
    kafka.expire(topic, 0, first_kept)
    with raises("DATA_LOSS", r"(?s)offsets 0 to .* have expired.*acceptLossAt=0"):
        read_on(tmp_path, kafka, topic)
    assert read_on(tmp_path, kafka, topic, acceptLossAt=0) == list(left)


def test_offsets_that_expire_between_the_plan_and_the_fetch(kafka, tmp_path, monkeypatch):
    topic, read = kafka.topic(), KafkaSource.read
    kafka.send(topic, "abc")
    with monkeypatch.context() as patch:
        patch.setattr(KafkaSource, "read", lambda *given: kafka.expire(topic, 0, 2) or read(*given))
        with raises("DATA_LOSS", r"(?s)offsets 0 to 1 of .* have expired.*acceptLossAt=0"):
            read_on(tmp_path, kafka, topic)
    assert read_on(tmp_path, kafka, topic, acceptLossAt=0) == ["c"]


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("new", ["", "wxyz"])
@pytest.mark.slow
def test_a_recreated_topic_stops_the_job_though_it_has_the_same_offsets(kafka, tmp_path, planned, new):
    topic = kafka.topic()
    kafka.send(topic, "ab")
    read_on(tmp_path, kafka, topic)
    if planned:
        kafka.send(topic, "c")
        leave_a_plan(tmp_path, kafka, topic)
    kafka.recreate(topic)
    kafka.send(topic, new)
    with raises("DATA_LOSS", r"(?s)was recreated.*\[0\] from offset 2.*acceptLossAt=1"):
        read_on(tmp_path, kafka, topic)
    assert read_on(tmp_path, kafka, topic, acceptLossAt=1) == list(new)
    kafka.send(topic, "!")
    assert read_on(tmp_path, kafka, topic) == ["!"]


@pytest.mark.slow
def test_without_topic_ids_a_shorter_topic_or_another_cluster_is_noticed(tmp_path):
    with contextlib.closing(MockCluster(topic_ids=False)) as one, contextlib.closing(MockCluster()) as other:
        for cluster in (one, other):
            cluster.send(cluster.topic(name="t"), "abc")
        read_on(tmp_path, one, "t")
        with raises("DATA_LOSS", "another cluster"):
            read_on(tmp_path, other, "t")
        one.recreate("t")
        one.send("t", "x")
        with raises("DATA_LOSS", r"offsets 1 to 2 of t\[0\] are gone"):
            read_on(tmp_path, one, "t")
        assert read_on(tmp_path, one, "t", acceptLossAt=1) == ["x"]


def test_an_added_partition_whose_start_has_expired_is_a_loss(growing, tmp_path):
    topic = growing.topic()
    read_on(tmp_path, growing, topic, startingOffsets="latest")
    growing.add_partition(topic)
    growing.send(topic, "ab", 1)
    growing.expire(topic, 1, 1)
    with raises("DATA_LOSS", r"offsets 0 to 0 of .*\[1\] have expired"):
        read_on(tmp_path, growing, topic, startingOffsets="latest")


def start(tmp_path, role, servers, topic, **arguments):
    """The error with which a job fails to start, and the seconds that it took."""
    with job(tmp_path, now_ms=None) as ssc:
        if role == "source":
            ssc.kafkaStream(servers, topic, "text", **arguments).pprint()
        else:
            ssc.rateStream(1).toKafka(servers, topic, **arguments)
        began = time.monotonic()
        with pytest.raises((InputError if role == "source" else OutputError, JobError)) as caught:
            ssc.start()
        return "".join(traceback.format_exception(caught.value)), time.monotonic() - began


@pytest.mark.parametrize("role", ["source", "sink"])
class TestTheStart:
    """The bounds on time are loose, as the machine may be busy. They tell one timeout from several, or from none."""

    def test_a_broker_that_is_down(self, mock, tmp_path, role):
        with mock.down():
            said, seconds = start(tmp_path, role, mock.servers, "t", timeout="500ms")
        assert f"Kafka at {mock.servers} did not answer within 500ms" in said and "Connection refused" in said
        assert 0.5 <= seconds < 10

    def test_a_wrong_topic(self, kafka, tmp_path, role):
        topic = kafka.topic()
        said, seconds = start(tmp_path, role, kafka.servers, f"{topic}s", timeout=DEADLINE_S)
        assert f'has no topic "{topic}s".\n  Did you mean "{topic}"?' in said
        assert seconds < DEADLINE_S / 2

    def test_a_wrong_password(self, tmp_path, role, capfd):
        options = {"security.protocol": "SASL_PLAINTEXT", **LOGIN}
        with refusing_broker() as (servers, logins):
            said, seconds = start(tmp_path, role, servers, "t", options=options, timeout=DEADLINE_S)
        assert logins[0] == [b"me", PASSWORD.encode()]
        assert "refused the login" in said and "Invalid username or password" in said
        assert seconds < DEADLINE_S / 2
        assert PASSWORD not in said + "".join(capfd.readouterr())

    def test_a_wrong_option(self, kafka, tmp_path, role):
        said, _ = start(tmp_path, role, kafka.servers, "t", options={**LOGIN, "security.protocol": PASSWORD})
        assert "cannot use its options" in said and "security.protocol" in said and PASSWORD not in said

    def test_the_extra_is_missing(self, tmp_path, role, monkeypatch):
        monkeypatch.setitem(sys.modules, "confluent_kafka", None)
        with raises("MISSING_DEPENDENCY", r"pip install 'dask-dstream\[kafka\]'"):
            start(tmp_path, role, "127.0.0.1:1", "t")


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["plan", "fetch", "publish"])
def test_a_broker_that_goes_away_is_waited_out(mock, master, tmp_path, moment, monkeypatch):
    given, made, outages, read = mock.topic(), mock.topic(), [], KafkaSource.read

    def go_down(now):
        if now == moment and not outages:
            outages.append(mock.call("broker_set_down", -1))

    class Mender(logging.Handler):
        def emit(self, record):
            if "is waiting" in record.getMessage():
                outages.append(record.getMessage())
                mock.up()

    monkeypatch.setattr(logging.getLogger("dstream"), "handlers", [Mender()])
    with job(tmp_path, master, retries=0) as ssc:
        stream = ssc.kafkaStream(mock.servers, given, "text", timeout="1s")
        stream.toKafka(mock.servers, made, format="text", timeout="1s")
        armed = []
        stream.foreachBatch(lambda frame, batch: armed and go_down("publish"))
        mock.send(given, "a")
        ssc.step()
        mock.send(given, "bc")
        armed.append(go_down("plan"))
        monkeypatch.setattr(KafkaSource, "read", lambda *given: go_down("fetch") or read(*given))
        ssc.step()
    assert f"Kafka at {mock.servers}" in outages[1]
    assert [message.value() for message in mock.messages(made)] == [b"a", b"b", b"c"]


@pytest.mark.slow
def test_leaders_that_move_between_batches_lose_and_repeat_nothing(tmp_path):
    with contextlib.closing(MockCluster(brokers=3)) as mock:
        given, made = mock.topic(2), mock.topic()
        with job(tmp_path) as ssc:
            ssc.kafkaStream(mock.servers, given, "text").toKafka(mock.servers, made, format="text")
            for turn in range(3):
                for partition in (0, 1):
                    mock.send(given, [f"{turn}{partition}"], partition)
                for topic, partition in [(given, 0), (given, 1), (made, 0)]:
                    assert mock.call("partition_set_leader", topic, partition, (turn + partition) % 3 + 1) == 0
                ssc.step()
        assert [message.value() for message in mock.messages(made)] == b"00 01 10 11 20 21".split()


def test_a_partition_that_is_getting_a_leader_does_not_fail_the_start(mock, tmp_path):
    topic = mock.topic()
    mock.send(topic, "a")
    mock.call("push_request_errors", LIST_OFFSETS, 2, *[KafkaError.NOT_LEADER_FOR_PARTITION] * 2)
    assert read_on(tmp_path, mock, topic) == ["a"]


def test_a_password_reaches_no_checkpoint_log_or_label(kafka, tmp_path, caplog, capfd):
    given, made = kafka.topic(), kafka.topic()
    kafka.send(given, ["{}", "bad"])
    with job(tmp_path) as ssc:
        stream = ssc.kafkaStream(kafka.servers, given, "json", "n int", "latest", LOGIN, group=given)
        stream.toKafka(kafka.servers, made, options=LOGIN)
        ssc.step()
        kafka.send(given, ["{}", "bad"])
        shown = f"{ssc.step()} {ssc.explain()} {stream} {vars(stream._node.source)}"
    assert len(kafka.messages(made)) == 1
    assert PASSWORD not in shown + caplog.text + "".join(capfd.readouterr())
    assert PASSWORD.encode() not in saved_bytes(tmp_path)


@pytest.mark.parametrize("option", ["sasl.password", "sasl.oauthbearer.config", "ssl.key.pem"])
@pytest.mark.parametrize("role", ["source", "sink"])
def test_get_or_create_saves_no_password(tmp_path, option, role, caplog):
    def set_up():
        ssc, options = StreamingContext(checkpoint=tmp_path), {option: PASSWORD}
        stream = ssc.kafkaStream("127.0.0.1:1", "t", "text", options=options if role == "source" else None)
        stream.toKafka("127.0.0.1:1", "u", options=options if role == "sink" else None)
        return ssc

    StreamingContext.getOrCreate(tmp_path, set_up).stop()
    assert "saves no graph" in caplog.text and PASSWORD not in caplog.text


def test_get_or_create_recovers_a_job_without_secrets(kafka, tmp_path):
    given, made = kafka.topic(), kafka.topic()

    def set_up():
        ssc = StreamingContext(checkpoint=tmp_path)
        ssc.kafkaStream(kafka.servers, given, "text").toKafka(kafka.servers, made, format="text")
        return ssc

    for value in "ab":
        kafka.send(given, value)
        with StreamingContext.getOrCreate(tmp_path, set_up) as ssc:
            ssc.step()
    assert [message.value() for message in kafka.messages(made)] == [b"a", b"b"]


def test_a_group_is_shown_only_committed_offsets_and_is_never_read(kafka, tmp_path):
    topic = kafka.topic()
    kafka.send(topic, "ab")
    read_on(tmp_path / "one", kafka, topic, group=topic)
    eventually(lambda: shown_offset(kafka, topic) == 2)
    kafka.send(topic, "c")
    leave_a_plan(tmp_path / "one", kafka, topic, group=topic)
    assert shown_offset(kafka, topic) == 2
    assert read_on(tmp_path / "other", kafka, topic, group=topic) == ["a", "b", "c"]


def test_a_group_that_refuses_offsets_fails_no_batch(mock, tmp_path, caplog):
    topic = mock.topic()
    mock.call("push_request_errors", OFFSET_COMMIT, 1, KafkaError.GROUP_AUTHORIZATION_FAILED)
    with job(tmp_path) as ssc:
        rows = collect(ssc.kafkaStream(mock.servers, topic, "text", group=topic))
        mock.send(topic, "a")
        ssc.step()
        eventually(lambda: "could not copy offsets" in caplog.text)
        mock.send(topic, "b")
        ssc.step()
        eventually(lambda: shown_offset(mock, topic) == 2)
    assert len(rows) == 2
