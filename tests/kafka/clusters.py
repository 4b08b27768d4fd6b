"""A Kafka cluster as tests use it: the mock in another process, or a real one."""

import contextlib
import json
import subprocess
import sys
import time
import uuid
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, IsolationLevel, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic, OffsetSpec

DEADLINE_S = 60


def eventually(condition, within_s=DEADLINE_S):
    deadline = time.monotonic() + within_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


class Cluster:
    """A real cluster, on which tests may create and delete topics of their own."""

    def __init__(self, servers):
        self.servers, self.made, self._producer, self._failures = servers, {}, None, []
        self.settings = {"bootstrap.servers": servers, "log_level": 0}

    def topic(self, partitions=1, name=None, **creation):
        """On a real cluster, `creation` is for `NewTopic`, as in `config={"cleanup.policy": "compact"}`."""
        name = name or f"dstream-test-{uuid.uuid4().hex[:12]}"
        self._create(name, partitions, **creation)
        self.made[name] = partitions
        return name

    def recreate(self, topic):
        self._delete(topic)
        self._producer = None  # It remembers the old topic.
        self._create(topic, self.made[topic])

    def add_partition(self, topic):
        admin, self._producer = AdminClient(self.settings), None
        self.made[topic] += 1
        admin.create_partitions([NewPartitions(topic, self.made[topic])])[topic].result(DEADLINE_S)
        eventually(lambda: len(admin.list_topics(topic, DEADLINE_S).topics[topic].partitions) == self.made[topic])

    def send(self, topic, values, partition=0, keys=None, **fields):
        """Values are bytes, text or `None`, or else are sent as JSON."""
        if self._producer is None:
            reports = {"delivery.report.only.error": True, "on_delivery": lambda error, _: self._failures.append(error)}
            self._producer = Producer({**self.settings, "linger.ms": 1000, **reports})
        self._producer.list_topics(topic, DEADLINE_S)  # Or it would wait a second to look the topic up.
        for at, value in enumerate(values):
            value = value if isinstance(value, bytes | str | None) else json.dumps(value)
            key = keys[at] if keys else None
            self._producer.produce(topic, value, key, partition, **fields)
        assert (self._producer.flush(DEADLINE_S), self._failures) == (0, [])

    def is_settled(self, topic):
        """Whether no transaction is open. One that has been committed is, until its markers have been written."""
        admin, places = AdminClient(self.settings), [TopicPartition(topic, n) for n in range(self.made[topic])]
        latest = dict.fromkeys(places, OffsetSpec.latest())
        answers = [admin.list_offsets(latest, isolation_level=level) for level in IsolationLevel]
        stable, written = ([answer[place].result(DEADLINE_S).offset for place in places] for answer in answers)
        return stable == written

    def messages(self, topic, isolation="read_committed"):
        """All that the topic holds, in order within each partition."""
        found, left, deadline = [], set(range(self.made[topic])), time.monotonic() + DEADLINE_S
        with self.consumer(isolation=isolation) as consumer:
            consumer.list_topics(topic, DEADLINE_S)
            consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in left])
            while left:
                assert time.monotonic() < deadline
                for message in consumer.consume(10_000, 0.01):
                    if message.error() is None:
                        found.append(message)
                    elif message.error().code() == KafkaError._PARTITION_EOF:
                        left.discard(message.partition())
        return found

    def consumer(self, group="dstream-test", isolation="read_committed"):
        quick = {"enable.partition.eof": True, "enable.auto.commit": False, "fetch.wait.max.ms": 5}
        return contextlib.closing(Consumer({**self.settings, "group.id": group, "isolation.level": isolation, **quick}))

    def expire(self, topic, partition, before):
        admin = AdminClient(self.settings)
        for future in admin.delete_records([TopicPartition(topic, partition, before)]).values():
            future.result(DEADLINE_S)

    def close(self):
        for topic in self.made:
            self._delete(topic)

    def _create(self, topic, partitions, **creation):
        admin = AdminClient(self.settings)
        admin.create_topics([NewTopic(topic, partitions, **creation)])[topic].result(DEADLINE_S)
        eventually(lambda: topic in admin.list_topics(timeout=DEADLINE_S).topics)

    def _delete(self, topic):
        admin = AdminClient(self.settings)
        admin.delete_topics([topic])[topic].result(DEADLINE_S)
        eventually(lambda: topic not in admin.list_topics(timeout=DEADLINE_S).topics)


class MockCluster(Cluster):
    """It listens on loopback, keeps 5 MiB of each partition, and ends when its input is closed."""

    def __init__(self, brokers=1, topic_ids=True):
        command = [sys.executable, str(Path(__file__).with_name("mock_cluster.py")), str(brokers)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        super().__init__(self._process.stdout.readline().strip())
        self._topic_ids = topic_ids
        if topic_ids:  # Clients ask only the controller for them, and by default there is none.
            self.call("set_controller_id", 1)

    def add_partition(self, topic):
        """The mock cannot. But where topics have no ids, a wider one with the same messages looks just the same."""
        assert not self._topic_ids
        messages = self.messages(topic)
        self.made[topic] += 1
        self.recreate(topic)
        for message in messages:
            self.send(topic, [message.value()], message.partition())

    def call(self, *command):
        print(json.dumps(command), file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline())

    def expire(self, topic, partition, before):
        assert self.call("partition_delete_records", topic, partition, before) == 0

    @contextlib.contextmanager
    def down(self):
        assert self.call("broker_set_down", -1) == 0
        try:
            yield
        finally:
            self.up()

    def up(self):
        self._producer = None  # It may be backing off.
        assert self.call("broker_set_up", -1) == 0

    def close(self):
        self._producer = None
        self._process.communicate(timeout=DEADLINE_S)

    def _create(self, topic, partitions):
        assert self.call("topic_create", topic, partitions, 1) == 0

    def _delete(self, topic):
        assert self.call("topic_delete", topic) == 0
