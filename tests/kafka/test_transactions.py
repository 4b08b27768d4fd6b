"""toKafka is exactly once on Apache Kafka, whenever a driver crashes or wakes."""

import contextlib
import re
import shutil

import pandas as pd
import pytest
from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import AdminClient

from dstream import Checkpoint
from dstream.connectors.kafka import producers
from dstream.connectors.kafka.sink import KafkaSink
from dstream.connectors.kafka.transactions import TransactionalSender
from dstream.core import launch
from tests.errors import raises
from tests.kafka.brokers import ApacheKafka
from tests.kafka.clusters import DEADLINE_S, eventually
from tests.kafka.jobs import job

pytestmark = pytest.mark.slow


class Crash(BaseException):
    pass


class Writer:
    """Runs of one job, in which each batch is a string and each row a letter."""

    def __init__(self, kafka, folder):
        self.kafka, self.folder, self.topic = kafka, folder, kafka.topic()

    @contextlib.contextmanager
    def running(self, *batches, **arguments):
        with job(self.folder) as ssc:
            rows = ssc.tableStream([pd.DataFrame({"value": list(batch)}) for batch in batches])
            rows.toKafka(self.kafka.servers, self.topic, format="text", **arguments)
            yield ssc

    def run(self, *batches, **arguments):
        with self.running(*batches, **arguments) as ssc:
            ssc.processAllAvailable()
        return self.text()

    def crash(self, owner, method, call, *batches, **arguments):
        """Before that call of the method, and without an abort."""
        real, calls = getattr(owner, method), iter(range(1, call))

        def failing(*given):
            if next(calls, None) is None:
                raise Crash
            return real(*given)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
            patch.setattr(owner, method, failing)
            patch.setattr(TransactionalSender, "abandon", lambda sender: None)
            self.run(*batches, **arguments)

    def text(self, **settings):
        return b"".join(message.value() for message in self.kafka.messages(self.topic, **settings)).decode()

    @property
    def id(self):
        job_id = re.search(r'"id": ?"(.*?)"', (self.folder / "job").read_text())[1]
        return f"dstream-{job_id}-kafka-{self.topic}"

    def lose_marker(self):
        """As its expiry does."""
        admin = AdminClient(self.kafka.settings)

        def deleted():
            with contextlib.suppress(KafkaException):
                return admin.delete_consumer_groups([self.id])[self.id].result(DEADLINE_S) is None

        eventually(lambda: self.kafka.is_settled(self.topic) and deleted())

    def shows(self, text):
        """Readers see a commit a moment after it has been acknowledged."""
        eventually(lambda: self.kafka.is_settled(self.topic))
        return self.text() == text


@pytest.fixture
def writer(apache, tmp_path):
    return Writer(apache, tmp_path / "job")


@pytest.fixture
def row_by_row(monkeypatch):
    """Each row is a transaction, as the parts of a large batch are."""
    monkeypatch.setattr(producers, "_LEAST_CHUNK_BYTES", 1)
    monkeypatch.setattr(producers, "_MOST_CHUNK_BYTES", 1)
    monkeypatch.setattr(TransactionalSender, "is_due", True)


def test_a_crash_within_a_transaction_shows_nothing_of_it(writer):
    writer.crash(TransactionalSender, "commit", 3, "ab", "cd")
    assert writer.text() == "ab" and writer.text(isolation="read_uncommitted").startswith("abcd")
    writer.run("ab", "cd", "e")
    assert writer.shows("abcde")


def test_a_crash_just_after_a_transaction_repeats_nothing(writer):
    writer.crash(KafkaSink, "_mark_sent", 1, "ab")
    writer.run("ab", "c")
    assert writer.text(isolation="read_uncommitted") == "abc"


def test_a_batch_in_parts_goes_on_after_its_last_committed_part(writer, row_by_row):
    writer.crash(TransactionalSender, "commit", 4, "abcde")
    assert writer.text() == "ab"
    writer.run("abcde")
    assert writer.shows("abcde") and re.fullmatch("abcc+de", writer.text(isolation="read_uncommitted"))


@pytest.mark.parametrize(("method", "call"), [("send", 1), ("commit", 2)])
def test_an_older_driver_that_wakes_is_fenced(writer, monkeypatch, method, call):
    real, calls = getattr(TransactionalSender, method), []

    def pause(*given):
        calls.append(None)
        if len(calls) == call:
            writer.run("ab", "c")
        real(*given)

    monkeypatch.setattr(TransactionalSender, method, pause)
    with raises("DRIVER_FENCED"):
        writer.run("ab")
    assert writer.shows("abc")


def test_a_newer_driver_that_an_older_one_fences_goes_on(writer, monkeypatch, caplog):
    connect = KafkaSink._connect
    with contextlib.ExitStack() as stack:
        newer = []

        def pause(sink, job_id):
            monkeypatch.setattr(KafkaSink, "_connect", connect)
            newer.append(stack.enter_context(writer.running("ab", "c")))
            newer[0].step()
            return connect(sink, job_id)

        monkeypatch.setattr(KafkaSink, "_connect", pause)
        with raises("DRIVER_FENCED"):
            writer.run("ab")
        newer[0].step()
    assert "has fenced the producer" in caplog.text and writer.shows("abc")


def test_a_replacement_that_fails_its_checks_fences_nothing(writer, caplog):
    with writer.running("a", "b") as running:
        running.step()
        with raises("TRANSACTIONS_UNAVAILABLE", "timeout is larger than the maximum"):
            writer.run("a", "b", options={"transaction.timeout.ms": 10**9})
        running.step()
    assert "is waiting" not in caplog.text and writer.shows("ab")


def test_a_marker_that_has_expired_is_not_needed_after_a_stop_or_while_running(writer):
    writer.run("a")
    writer.lose_marker()
    with writer.running("a", "b", "c") as ssc:
        ssc.step()
        writer.lose_marker()
        Producer({**writer.kafka.settings, "transactional.id": writer.id}).init_transactions(DEADLINE_S)
        ssc.step()
    assert writer.shows("abc")


@pytest.mark.parametrize("remedy", ["send", "give up"])
def test_a_marker_that_has_expired_after_a_crash_stops_the_job(writer, remedy, monkeypatch):
    writer.crash(KafkaSink, "_mark_sent", 1, "a")
    writer.lose_marker()
    for _ in range(2):
        with raises("OUTPUT_IN_DOUBT", rf'(?s)has batch 0.*guarantee="at-least-once".*--reset kafka-{writer.topic}'):
            writer.run("a", "b")
    if remedy == "send":
        writer.run("a", guarantee="at-least-once")
    else:
        monkeypatch.setattr(launch, "current", launch.LaunchOptions(resets=[f"kafka-{writer.topic}"]))
    writer.run("a", "b")
    assert writer.shows("aab" if remedy == "send" else "ab")


def test_a_batch_that_was_committed_without_transactions_is_sent(writer):
    writer.crash(producers.Sender, "send", 2, "a", "bc", guarantee="at-least-once")
    writer.run("a", "bc", "d")
    assert writer.shows("abcd")


def test_an_old_copy_of_the_checkpoint_is_refused_and_its_savepoint_is_not(writer, tmp_path):
    writer.run("a")
    shutil.copytree(writer.folder, tmp_path / "copy")
    writer.run("a", "b")
    writer.folder = tmp_path / "copy"
    with raises("STALE_CHECKPOINT", "(?s)up to batch 1.*savepoint"):
        writer.run("a", "b")
    Checkpoint(writer.folder).savepoint(tmp_path / "savepoint")
    writer.folder = tmp_path / "savepoint"
    writer.run("a", "b")
    assert writer.shows("abb")


def test_a_broker_that_cannot_run_transactions_is_named_at_the_start(tmp_path):
    """A lone broker with Kafka's default replication never gets a coordinator."""
    with contextlib.closing(ApacheKafka(tmp_path, settings={"transaction.state.log.replication.factor": 3})) as kafka:
        writer = Writer(kafka, tmp_path / "job")
        with raises("TRANSACTIONS_UNAVAILABLE", '(?s)replication.factor.*guarantee="at-least-once"'):
            writer.run("a", timeout="3s")
        assert writer.run("a", guarantee="at-least-once") == "a"
