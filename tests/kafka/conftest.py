"""The clusters that Kafka tests run against."""

import contextlib

import pytest

from tests.kafka.brokers import ApacheKafka
from tests.kafka.clusters import MockCluster


@pytest.fixture(scope="session")
def apache(tmp_path_factory):
    """One broker of Apache Kafka, which tests share. A test that uses it is `slow`."""
    with contextlib.closing(ApacheKafka(tmp_path_factory.mktemp("kafka"))) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_mock():
    with contextlib.closing(MockCluster()) as cluster:
        yield cluster


@pytest.fixture(params=["shared_mock", pytest.param("apache", marks=pytest.mark.slow)])
def kafka(request):
    """librdkafka's mock cluster in the quick tests, and Apache Kafka in the slow ones."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["threads", pytest.param("cluster", marks=pytest.mark.slow)])
def master(request):
    """As in other tests, but each worker must first import the client and connect."""
    return "local[2]" if request.param == "threads" else request.getfixturevalue("client")


@pytest.fixture(params=["mock", pytest.param("apache", marks=pytest.mark.slow)])
def growing(request):
    """A cluster on which `add_partition` works."""
    if request.param == "apache":
        yield request.getfixturevalue("apache")
        return
    with contextlib.closing(MockCluster(topic_ids=False)) as cluster:
        yield cluster


@pytest.fixture
def mock():
    """A mock cluster of the test's own, which it may take down or make fail."""
    with contextlib.closing(MockCluster()) as cluster:
        yield cluster
