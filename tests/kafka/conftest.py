"""The clusters that Kafka tests run against."""

import contextlib
import os

import pytest

from tests.kafka.clusters import Cluster, MockCluster


def pytest_collection_modifyitems(config, items):
    """The mock cluster ignores `read_committed`, so a test of that belongs only to a run against a real broker."""
    if not os.environ.get("DSTREAM_TEST_KAFKA"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("real_kafka")])
        items[:] = [item for item in items if not item.get_closest_marker("real_kafka")]


@pytest.fixture(scope="session")
def kafka():
    """The broker that DSTREAM_TEST_KAFKA names, as host:port, or else librdkafka's mock cluster."""
    servers = os.environ.get("DSTREAM_TEST_KAFKA")
    with contextlib.closing(Cluster(servers) if servers else MockCluster()) as cluster:
        yield cluster


@pytest.fixture(params=["threads", pytest.param("cluster", marks=pytest.mark.slow)])
def master(request):
    """As in other tests, but each worker must first import the client and connect."""
    return "local[2]" if request.param == "threads" else request.getfixturevalue("client")


@pytest.fixture
def growing(request):
    """A cluster on which `add_partition` works."""
    if os.environ.get("DSTREAM_TEST_KAFKA"):
        yield request.getfixturevalue("kafka")
        return
    with contextlib.closing(MockCluster(topic_ids=False)) as cluster:
        yield cluster


@pytest.fixture
def mock():
    """A mock cluster of the test's own, which it may take down or make fail."""
    with contextlib.closing(MockCluster()) as cluster:
        yield cluster
