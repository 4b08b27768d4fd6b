"""The workers that `--workers` starts reuse freed memory, unless the user has chosen glibc's settings."""

import platform

import pytest

from tests.cli.support import finish, launch, write

JOB = """
import os, resource
from dstream import StreamingContext

def look(_):
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        block = b"x" * (30 << 20)
        del block
    return os.environ["MALLOC_TRIM_THRESHOLD_"], resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 10

ssc = StreamingContext(batchDuration=0.1)
ssc.queueStream([[0]]).map(look).foreachRDD(lambda rdd: [print(*row) for row in rdd.collect()])
ssc.start()
ssc.awaitTermination()
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
@pytest.mark.parametrize("chosen", [None, "4096"])
def test_a_freed_block_is_filled_again_without_page_faults(tmp_path, monkeypatch, chosen):
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)  # An earlier test's nanny leaves it in this process.
    write(tmp_path / "job.py", JOB)
    environment = {"MALLOC_TRIM_THRESHOLD_": chosen, "MALLOC_MMAP_THRESHOLD_": chosen} if chosen else {}
    output, _ = finish(launch(tmp_path, "run", "job.py", "--until-idle", "--workers", 1, **environment))
    assert output == ("4096 False\n" if chosen else "67108864 True\n")
