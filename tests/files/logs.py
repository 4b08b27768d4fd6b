"""Logs that a test writes, rotates and compresses, and the job that follows them."""

import shutil

from tests.errors import raises
from tests.files.test_growing import PACKERS


class Logs:
    """Files with true times, which is what tells generations apart. The job restarts for each read, or stays up."""

    def __init__(self, bench, restarts):
        self.bench, self.restarts, self.folder = bench, restarts, bench.folder

    def put(self, name, data, mode="wb"):
        (self.folder / name).parent.mkdir(exist_ok=True)
        with open(self.folder / name, mode) as file:
            file.write(data.encode() if isinstance(data, str) else data)

    def add(self, name, data):
        self.put(name, data, "ab")

    def move(self, name, to):
        (self.folder / to).parent.mkdir(exist_ok=True)
        (self.folder / name).rename(self.folder / to)

    def copy(self, name, to):
        self.put(to, (self.folder / name).read_bytes())

    def pack(self, name, to=None, suffix="gz"):
        self.put(to or f"{name}.{suffix}", PACKERS[suffix]((self.folder / name).read_bytes()))
        shutil.copystat(self.folder / name, self.folder / (to or f"{name}.{suffix}"))

    def remove(self, name):
        (self.folder / name).unlink()

    def tick(self):
        """Until the file system's clock has moved."""
        probe = self.folder.parent / "probe"
        probe.touch()
        before = probe.stat().st_mtime_ns
        while probe.stat().st_mtime_ns == before:
            probe.touch()

    def read(self, format="text", schema=None, **options):
        if self.restarts or not self.bench.ssc:
            self.bench.start(format, schema, **options)
        self.bench.ssc.processAllAvailable()
        return " ".join(map(str, self.bench.values()))

    def plan_and_fail(self, **options):
        stream = self.bench.context().fileStream(options.pop("path", self.folder), "text", **options)
        stream.toMemory()
        stream.foreachBatch(lambda frame, batch: 1 / 0)
        with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
            self.bench.ssc.step()
        self.bench.stop()
        self.bench.ssc = None
