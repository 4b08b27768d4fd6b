import dataclasses
import uuid

import pytest

from dstream.core import launch
from tests.conftest import free_port, require_program
from tests.stores import mysql_server as mysql_servers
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


@pytest.fixture(scope="session")
def mysql_server():
    program = require_program(mysql_servers.PROGRAM, *mysql_servers.FOLDERS)
    with mysql_servers.running(program, free_port()) as running:
        yield running


@pytest.fixture
def mysql(mysql_server):
    name = f"s{uuid.uuid4().hex}"
    places.MySql(f"{mysql_server.url}/mysql", "mysql").sql(f"CREATE DATABASE {name}")
    return places.MySql(f"{mysql_server.url}/{name}", name)


@pytest.fixture
def sqlite(tmp_path):
    return places.Sqlite(str(tmp_path / "out.db"))


@pytest.fixture
def delta(tmp_path):
    return places.Delta(str(tmp_path / "delta"))


@pytest.fixture
def delta_on_s3(minio, bucket):
    return places.Delta(bucket, minio)


@pytest.fixture(params=["sqlite", *(pytest.param(name, marks=SLOW) for name in ("postgres", "mysql"))])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["sqlite", *(pytest.param(name, marks=SLOW) for name in ("postgres", "mysql", "delta"))])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def reset(monkeypatch):
    """`reset(*names)` stands for `--reset` in the runs that follow."""
    return lambda *names: monkeypatch.setattr(launch, "current", dataclasses.replace(launch.current, resets=names))
