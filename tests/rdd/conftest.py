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
