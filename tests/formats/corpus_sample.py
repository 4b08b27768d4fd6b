"""Write the corpus of the present format: python -m tests.formats.corpus_sample

It has a folder for each job, which failed in a planned batch, with `answers.json` from an unbroken run of the same
release. Once a format has been released, its sample never changes.
"""

import contextlib
import json
import sys
from unittest import mock

from dstream import BatchFailed
from dstream.checkpoint.records import FORMAT
from tests.formats.archives import contents, empty_folder, pack
from tests.formats.corpus import COMMITTED, JOBS, running


def files_of(job):
    with empty_folder(), running(job, 0, partitions=2) as run:
        for _ in range(COMMITTED):
            run.ssc.step()
        rows, writes = run.finish()
    # As if the module were the job's script, so that state names its classes in the way that it names users'.
    own = mock.patch("dstream.core.pickles.job_modules", lambda: frozenset(["tests.formats.corpus"]))
    with empty_folder(), own, running(job, 0, retain=1, retries=0, partitions=2) as run:
        for _ in range(COMMITTED):
            run.ssc.step()
        run.fails = True
        with contextlib.suppress(BatchFailed):
            run.ssc.step()
        answers = {"python": sys.version_info[:2], "rows": rows, "writes": writes}
        return contents() | {"answers.json": json.dumps(answers).encode()}


if __name__ == "__main__":
    files = {f"{job}/{name}": data for job in JOBS for name, data in files_of(job).items()}
    pack(f"format-{FORMAT}-corpus.tar.xz", files)
