"""Servers that tests share. Each listens on loopback only."""

import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
import uuid

import pytest

# A shell starts a background job with Ctrl-C ignored, and the jobs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def require_program(name, *also_in):
    """The path of a server or browser. Without it a test is skipped, except in CI, where it fails."""
    program = shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *map(str, also_in)]))
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on the PATH")
    return program


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def nothing_declared(monkeypatch):
    """No secret that an earlier test declared is masked."""
    monkeypatch.setattr("dstream.core.secrets._declared", set())


@pytest.fixture(scope="session")
def client():
    """A real cluster of two worker processes. It is never the default client, so other tests stay on threads."""
    from distributed import Client

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=1, set_as_default=False, **local) as client:
        yield client


@pytest.fixture(params=["threads", "cluster"])
def master(request):
    """What to give `DaskContext`, for a test that must hold on both."""
    return "local[2]" if request.param == "threads" else request.getfixturevalue("client")


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The storage options of a real S3 server."""
    program, address = require_program("minio"), f"127.0.0.1:{free_port()}"
    folder = tmp_path_factory.mktemp("minio")
    keys = {"MINIO_ROOT_USER": "testkey", "MINIO_ROOT_PASSWORD": "testsecret"}
    environment = {**os.environ, **keys, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
    command = [program, "server", str(folder / "data"), "--address", address]
    with (
        pytest.MonkeyPatch.context() as patch,
        subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
    ):
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        try:
            _await_health(f"http://{address}/minio/health/cluster")
            yield {"key": "testkey", "secret": "testsecret", "endpoint_url": f"http://{address}"}
        finally:
            server.kill()


@pytest.fixture
def bucket(minio):
    """The URL of a new, empty bucket."""
    import s3fs

    name = f"b{uuid.uuid4().hex}"
    s3fs.S3FileSystem(**minio).mkdir(name)
    return f"s3://{name}"


def _await_health(url):
    direct, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 60
    while True:
        try:
            direct.open(url, timeout=5).close()
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
