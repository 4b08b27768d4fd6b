"""What the tests of models share."""

import numpy as np
import pandas as pd
import pytest

from dstream import DaskContext, StreamingContext
from tests.history.conftest import shell  # noqa: F401


@pytest.fixture
def context(tmp_path):
    """Makes contexts on the checkpoint `tmp_path / name`. A failed batch is not tried again."""

    def make(name="ckpt", master="local[2]", partitions=None, **settings):
        conf = {"dstream.retries": 0} | {f"dstream.{key.replace('_', '-')}": value for key, value in settings.items()}
        return StreamingContext(DaskContext(master, conf=conf), checkpoint=tmp_path / name, partitions=partitions)

    return make


def frames(count=3, size=40, seed=0):
    """`y` is about `3a - b + 1`, and `side` its sign."""
    random, found = np.random.default_rng(seed), []
    for _ in range(count):
        frame = pd.DataFrame({"a": random.normal(size=size), "b": random.integers(-2, 3, size)})
        frame["y"] = 3 * frame.a - frame.b + 1 + random.normal(size=size) / 10
        found.append(frame.assign(side=np.where(frame.y > 0, "up", "down")))
    return found
