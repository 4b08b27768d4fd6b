"""Runs a job a batch at a time, through restarts in which its options and its partition count may change."""

import contextlib
import json
import random

from dstream import Checkpoint
from dstream.testing import jobOf
from tests.aggregates.data import ZERO
from tests.oracle import NOW_MS, context


def seconds(time):
    return (time - ZERO).total_seconds()


def stepped(build, frames, seed, folder, options, *, restarts=0.3, finish=False):
    """After each frame's batch: the option in use, and the table of each stream of `build(stream, option)`.

    The first run has the first of `options`, and each later run any of them. A batch comes each second.
    """
    rng, option, views = random.Random(seed), options[0], None
    with contextlib.ExitStack() as running:
        for number in range(len(frames)):
            if views is None or rng.random() < restarts:
                running.close()
                option, partitions = rng.choice(options) if views else option, rng.choice([None, 1, 2, 3])
                ssc = running.enter_context(context(folder, partitions=partitions))
                views = [stream.toMemory() for stream in build(ssc.tableStream(frames), option)]
            jobOf(ssc).clock.time_ms = NOW_MS + number * 1000
            assert ssc.step().time_ms == NOW_MS + number * 1000
            yield option, [view.toArrow() for view in views]
        if finish:
            ssc.processAllAvailable(finish=True)
            yield option, [view.toArrow() for view in views]


def late_ids(folder):
    rejected = Checkpoint(folder).rejected()
    assert set(rejected["reason"]) <= {"late"}
    return {json.loads(record)["id"] for record in rejected["record"]}
