"""Write the sample of the present format: python -m tests.formats.sample

It is a job as a crash would leave it: one batch committed and not published, and the next one planned. Once a format
has been released, its sample never changes.
"""

import contextlib
import io
import tarfile
from pathlib import Path
from unittest import mock

from dstream import BatchFailed
from dstream.checkpoint.records import FORMAT
from dstream.core.storage import Storage
from dstream.testing import driverOf
from tests.engine.support import eventually
from tests.formats.job import COMMITTED, FILES, ROOT, clear, running


def write(path):
    clear()
    with contextlib.ExitStack() as stack:
        # So that a small job has what a large one would: merges under way, a pool, and packed windows.
        stack.enter_context(mock.patch("dstream.state.compaction._FAN_IN", 2))
        stack.enter_context(mock.patch("dstream.checkpoint.records._LEAST_BYTES", 1))
        stack.enter_context(mock.patch("dstream.graph.window._TOGETHER", 2))
        run, sender = stack.enter_context(running(0, price=1, retain=2, retries=0, partitions=2))
        driverOf(run.ssc).cleaner.every = 1
        [socket] = [node.source for node, name in driverOf(run.ssc).names.items() if name == "socket"]
        for batch in range(COMMITTED + 1):
            sender.sendall(b"line %d\n" % batch)
            eventually(lambda sent=7 * (batch + 1): socket._receiver.end == sent)
            if batch == COMMITTED - 1:
                stack.enter_context(mock.patch.object(Storage, "publish"))
                stack.enter_context(mock.patch.object(driverOf(run.ssc).cleaner, "after"))
            run.fails = batch == COMMITTED
            with contextlib.suppress(BatchFailed) if run.fails else contextlib.nullcontext():
                run.step(batch)
        root = f"{FILES._strip_protocol(ROOT)}/"
        with tarfile.open(path, "w:xz") as archive:
            for name in FILES.find(ROOT):
                # What the failed attempt wrote is garbage, but the files of its plan are not.
                if not name.rpartition("/")[2].startswith(f"{COMMITTED:010}-") or name.endswith((".lines", ".json")):
                    member, data = tarfile.TarInfo(name.removeprefix(root)), FILES.cat(name)
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    clear()


if __name__ == "__main__":
    write(sample := Path(__file__).with_name(f"format-{FORMAT}.tar.xz"))
    print(f"{sample.name}: {sample.stat().st_size:,} bytes")
