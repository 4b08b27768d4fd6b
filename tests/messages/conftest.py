import contextlib
import uuid

import pytest

from dstream import Checkpoint
from tests.kafka.conftest import shared_mock  # noqa: F401
from tests.kafka.jobs import job
from tests.messages.registry import Registry


@pytest.fixture(scope="session")
def shared_registry():
    with contextlib.closing(Registry()) as registry:
        yield registry


@pytest.fixture
def registry(shared_registry):
    yield shared_registry
    shared_registry.failure, shared_registry.login, shared_registry.frozen = None, None, False


class Topic:
    """One topic on the mock cluster, and a job over it that keeps its checkpoint from run to run."""

    def __init__(self, kafka, folder):
        self.kafka, self.name, self.checkpoint = kafka, kafka.topic(2), folder / uuid.uuid4().hex

    def send(self, values, keys=None, partition=0):
        self.kafka.send(self.name, values, partition, keys)

    def stream(self, ssc, format, schema=None, **arguments):
        return ssc.kafkaStream(self.kafka.servers, self.name, format, schema, **arguments)

    def read(self, format, schema=None, then=lambda stream: stream, **arguments):
        """Every row so far, after one more run."""
        with job(self.checkpoint) as ssc:
            view = then(self.stream(ssc, format, schema, **arguments)).toMemory()
            ssc.processAllAvailable()
            return view.toArrow().to_pylist()

    def table(self, *given, **named):
        """The same, as sorted tuples."""
        return sorted((tuple(row.values()) for row in self.read(*given, **named)), key=repr)

    def rejected(self):
        """The cause and the record of each rejected message, in order."""
        rows = sorted(
            Checkpoint(self.checkpoint).rejected().itertuples(), key=lambda row: (len(row.origin), row.origin)
        )
        return [(row.detail, row.record) for row in rows]


@pytest.fixture
def new_topic(shared_mock, tmp_path):  # noqa: F811
    return lambda: Topic(shared_mock, tmp_path)


@pytest.fixture
def topic(new_topic):
    return new_topic()
