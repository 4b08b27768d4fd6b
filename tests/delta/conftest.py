import pytest

from tests.delta.tables import Table
from tests.stores.conftest import reset  # noqa: F401


@pytest.fixture
def table(tmp_path):
    return Table(tmp_path / "t", tmp_path)
