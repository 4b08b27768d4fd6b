"""An output folder on each kind of storage, and jobs that write to it."""

import itertools
import posixpath

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dstream import DaskContext, StreamingContext
from dstream.core.storage import Storage
from dstream.testing import ManualClock, setClock

START_MS = 1_700_000_040_000  # On a whole minute.


class Place:
    """An output folder, with a local checkpoint beside it."""

    def __init__(self, url, options, scratch):
        self.url, self.options, self.scratch = url, options, scratch
        self.storage = Storage(url, options)

    def context(self, checkpoint="ckpt", master="local[2]", partitions=None):
        sc = DaskContext(master, conf={"dstream.retries": 0})
        ssc = StreamingContext(sc, 1, checkpoint=self.scratch / checkpoint, partitions=partitions)
        setClock(ssc, ManualClock(START_MS))
        return ssc

    def job(self, batches, checkpoint="ckpt", master="local[2]", partitions=None, **options):
        """A job that writes one batch of numbers after another."""
        ssc = self.context(checkpoint, master, partitions)
        frames = [pa.table({"n": pa.array(batch, pa.int64())}) for batch in batches]
        ssc.tableStream(frames).toFiles(self.url, storageOptions=self.options, **options)
        return ssc

    def everything(self):
        """Every file, hidden ones included."""
        return sorted(posixpath.relpath(path, self.storage.root) for path in self.storage.fs.find(self.storage.root))

    def files(self):
        """What a glob finds that, like DuckDB's, looks into hidden folders too."""
        return [name for name in self.everything() if name.endswith(".parquet")]

    def staged(self):
        return [name for name in self.everything() if name.endswith(".staged")]

    def numbers(self):
        """The rows, in the order of their files' names."""
        tables = [pq.read_table(pa.BufferReader(self.storage.read(name))) for name in self.files()]
        return [n for table in tables for n in table["n"].to_pylist()]


@pytest.fixture
def local(tmp_path):
    return Place(str(tmp_path / "out"), None, tmp_path)


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, local, tmp_path):
    if request.param == "local":
        return local
    return Place(f"{request.getfixturevalue('bucket')}/out", request.getfixturevalue("minio"), tmp_path)


class Killed(BaseException):
    """Passes every handler, as the end of the process would."""


@pytest.fixture
def kill_at(monkeypatch):
    """`kill_at(ssc, count, root)` kills the job after that many changes under `root`. False if it ends sooner."""

    def run(ssc, count, root):
        changes = itertools.count()

        def counted(real):
            def change(storage, *args, **options):
                if storage.root == root and next(changes) >= count:
                    raise Killed
                return real(storage, *args, **options)

            return change

        move = counted(Storage.publish)
        with monkeypatch.context() as patch:
            patch.setattr(Storage, "write", counted(Storage.write))
            patch.setattr(Storage, "create", counted(Storage.create))
            patch.setattr(Storage, "publish", lambda storage, moves: [move(storage, [one]) for one in moves])
            try:
                ssc.processAllAvailable()
            except Killed:
                return True
        return False

    return run
