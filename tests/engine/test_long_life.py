"""What must stay the same however old the job is, whichever process runs it, and however often a task does."""

import collections
import random
import subprocess
import sys

import pytest

from dstream import Checkpoint
from dstream.state.cache import CACHE
from dstream.testing import openJob
from tests.engine.support import Store, context
from tests.simulation.executor import CountedIds, Unreliable

CHECKPOINT = "sim://store/ckpt"


def test_a_restart_makes_the_same_requests_over_as_few_files_at_any_age():
    store, costs = Store(), []
    for batches in (21, 101, 0):
        requests = []
        store.fault = lambda kind, path, requests=requests: requests.append(kind)
        with context(CHECKPOINT, options=store.options, retain=3) as ssc:
            ticks = ssc.queueStream([], default=[(0, 1)]).updateStateByKey(lambda new, old: sum(new) + (old or 0))
            ticks.foreachRDD(lambda rdd: None)
            openJob(ssc)
            costs.append((requests[:], sum("/epochs/" not in name for name in store.files)))
            for _ in range(batches):
                ssc.step()
    assert costs[1] == costs[2]


def test_a_task_that_runs_again_does_not_see_what_its_first_run_changed_in_place(tmp_path):
    def append(values, state):
        state = state or []
        state += values
        values.clear()
        return state

    fired = collections.Counter()
    executor = Unreliable(random.Random(0), CountedIds(), 0.2, fired)
    with context(tmp_path, executor) as ssc:
        pairs = ssc.queueStream([[("a", [n])] for n in range(12)]).window(2, 1)
        pairs.mapValues(list.pop).updateStateByKey(append, 1).named("seen").foreachRDD(lambda rdd: None)
        ssc.processAllAvailable()
    CACHE.clear()
    assert fired["task run twice"] > 3 and fired["straggler"] > 3
    assert Checkpoint(tmp_path).state("seen")["value"].tolist() == [[n // 2 for n in range(23)]]


KEYS = """
import sys
from dstream import StreamingContext

keys, run = [None, "tea", ("tea", None), b"tea", frozenset({"a", "b", None})], int(sys.argv[1])
with StreamingContext(checkpoint="ckpt", partitions=run + 2) as ssc:
    pairs = ssc.queueStream([[(key, 1) for key in keys]] * run)
    pairs.updateStateByKey(lambda new, old: sum(new) + (old or 0)).foreachRDD(lambda rdd: print(rdd.values().collect()))
    ssc.step()
"""

EXIT = """
import threading
from dstream import StreamingContext

ssc, taken = StreamingContext(batchDuration="10ms", checkpoint="ckpt"), threading.Event()
rows = ssc.queueStream([[(1,), (2,)]]).toTable("n int")
rows.toFiles("out", "json", every="1h")
rows.foreachBatch(lambda frame, batch: len(frame) and taken.set())
ssc.start()
taken.wait()
"""


def python(folder, code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True, timeout=300).stdout


@pytest.mark.slow
def test_a_key_keeps_its_one_state_under_any_hash_seed(tmp_path, monkeypatch):
    for run in (1, 2):
        monkeypatch.setenv("PYTHONHASHSEED", str(run))
        assert python(tmp_path, KEYS, run) == f"{[run] * 5}\n"


@pytest.mark.slow
def test_a_program_that_ends_without_a_stop_still_writes_what_it_had_buffered(tmp_path):
    python(tmp_path, EXIT)
    assert [path.read_text().split() for path in (tmp_path / "out").glob("part-*")] == [['{"n":1}', '{"n":2}']]
