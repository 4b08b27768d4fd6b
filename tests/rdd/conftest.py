import pytest

from dstream import DaskContext


@pytest.fixture
def sc():
    with DaskContext("local[2]") as context:
        yield context


@pytest.fixture
def anywhere(master):
    """A context on threads, then one on a cluster."""
    with DaskContext(master) as context:
        yield context


@pytest.fixture(params=["threads", pytest.param("cluster", marks=pytest.mark.slow)])
def master(request):
    """The shared fixture, with its cluster left to the slow tests."""
    return request.getfixturevalue("client") if request.param == "cluster" else "local[2]"
