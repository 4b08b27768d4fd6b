import dataclasses
import uuid

import pytest

from dstream.core import launch
from tests.conftest import free_port, require_program
from tests.stores import places, server

SLOW = pytest.mark.slow


@pytest.fixture(scope="session")
def postgres_server():
    with server.running(require_program("initdb", *server.FOLDERS), free_port(), "fsync=off", "jit=off") as running:
        yield running


@pytest.fixture
def postgres(postgres_server):
    place = places.Postgres(postgres_server.url, f"s{uuid.uuid4().hex}")
    place.sql(f"CREATE SCHEMA {place.schema}")
    return place


@pytest.fixture
def sqlite(tmp_path):
    return places.Sqlite(str(tmp_path / "out.db"))


@pytest.fixture
def delta(tmp_path):
    return places.Delta(str(tmp_path / "delta"))


@pytest.fixture
def delta_on_s3(minio, bucket):
    return places.Delta(bucket, minio)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=SLOW)])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=SLOW), pytest.param("delta", marks=SLOW)])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def reset(monkeypatch):
    """`reset(*names)` stands for `--reset` in the runs that follow."""
    return lambda *names: monkeypatch.setattr(launch, "current", dataclasses.replace(launch.current, resets=names))
