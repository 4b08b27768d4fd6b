"""A folder of input, and a job over it that can be restarted."""

import os
import time

import pytest

from dstream import Checkpoint, DaskContext, StreamingContext
from tests.files.logs import Logs


class Bench:
    """Files are written as if two hours ago, so that no test waits for one to settle."""

    def __init__(self, root):
        self.folder, self.checkpoint = root / "in", root / "checkpoint"
        self.folder.mkdir()
        self.ssc, self.master, self._writes = None, "local[2]", 0

    def write(self, name, data, mode="wb"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, mode) as file:
            file.write(data.encode() if isinstance(data, str) else bytes(data))
        self._writes += 1
        os.utime(path, (time.time() - 7200 + self._writes,) * 2)
        return path

    def append(self, name, data):
        return self.write(name, data, "ab")

    def context(self, **settings):
        self.stop()
        conf = {f"dstream.{key.replace('_', '-')}": value for key, value in {"retries": 0, **settings}.items()}
        self.ssc = StreamingContext(DaskContext(self.master, conf=conf), checkpoint=self.checkpoint)
        return self.ssc

    def start(self, format, schema=None, *, path=None, settings=None, then=lambda stream: stream, **options):
        self.stream = self.context(**settings or {}).fileStream(path or self.folder, format, schema, **options)
        self.view = then(self.stream).toMemory()
        return self.ssc

    def read(self, *args, finish=False, **options):
        self.start(*args, **options).processAllAvailable(finish)
        return self.rows()

    def rows(self):
        return [tuple(row.values()) for row in self.view.toArrow().to_pylist()]

    def values(self):
        return [row[0] for row in self.rows()]

    def rejected(self):
        return Checkpoint(self.checkpoint).rejected()

    def stop(self):
        if self.ssc:
            self.ssc.stop()


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    bench.stop()


@pytest.fixture(params=["restarts", "stays up"])
def logs(bench, request):
    return Logs(bench, request.param == "restarts")
