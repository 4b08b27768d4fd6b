"""Write the file positions of the present format: python -m tests.formats.positions_sample

The job failed in a planned batch. Once a format has been released, its sample never changes.
"""

import contextlib
import os

from dstream import BatchFailed
from dstream.checkpoint.records import FORMAT
from tests.formats.archives import contents, empty_folder, pack, restore
from tests.formats.positions import COMMITTED, GROWN, MTIME, SMALL_BATCHES, WRITTEN, first_input, running


def files():
    with empty_folder():
        restore(first_input(), MTIME)
        with running(0, retain=1, retries=0, partitions=2, **SMALL_BATCHES) as run:
            for batch in range(COMMITTED + 1):
                with open("in/growing/app.log", "ab") as log:
                    log.write(
                        GROWN[log.tell() : WRITTEN * (batch + 1) // (COMMITTED + 1)]
                        if batch
                        else GROWN[: GROWN.index(b"\n") + 1]
                    )
                os.utime(log.name, (MTIME, MTIME))
                run.fails = batch == COMMITTED
                with contextlib.suppress(BatchFailed) if run.fails else contextlib.nullcontext():
                    run.ssc.step()
            return contents()


if __name__ == "__main__":
    pack(f"format-{FORMAT}-positions.tar.xz", files())
