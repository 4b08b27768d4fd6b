"""Write the second sample of the present format: python -m tests.formats.connected_sample

Like the first, it has one batch committed and not published, and the next one planned. It also has a savepoint, and
the destinations as they then stood. Once a format has been released, its sample never changes.
"""

import contextlib
import io
import os
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from dstream import BatchFailed, Checkpoint
from dstream.checkpoint.records import FORMAT
from dstream.testing import driverOf
from tests.formats.connected import COMMITTED, ROOT, make_topics, running, write_files
from tests.kafka.clusters import MockCluster


def write(path):
    with contextlib.ExitStack() as stack:
        folder = os.path.realpath(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(contextlib.chdir(folder))
        make_topics(kafka := stack.enter_context(contextlib.closing(MockCluster())))
        write_files(0)
        run = stack.enter_context(running(kafka, 0, retain=2, retries=0, partitions=2))
        driverOf(run.ssc).cleaner.every = 1
        for batch in range(COMMITTED + 1):
            if batch == COMMITTED - 1:
                Checkpoint(ROOT / "ckpt").savepoint(ROOT / "savepoint")
                stack.enter_context(mock.patch("dstream.driver.driver.publish"))
                stack.enter_context(mock.patch.object(driverOf(run.ssc).cleaner, "after"))
            run.fails = batch == COMMITTED
            with contextlib.suppress(BatchFailed) if run.fails else contextlib.nullcontext():
                run.step(batch)
        with tarfile.open(path, "w:xz") as archive:
            for file in sorted(file for file in Path().rglob("*") if file.is_file()):
                data = file.read_bytes()
                if "_delta_log" in file.parts:  # deltalake notes where a table was made, and never reads that.
                    data = data.replace(folder.encode(), bytes(ROOT))
                member = tarfile.TarInfo(str(file))
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    write(sample := Path(__file__).with_name(f"format-{FORMAT}-connected.tar.xz"))
    print(f"{sample.name}: {sample.stat().st_size:,} bytes")
