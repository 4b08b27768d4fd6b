"""A view drops rows only past a limit that the user has set, and that limit can change."""

import random

import pyarrow as pa
import pytest

from dstream import Checkpoint
from tests.engine.support import context


def test_a_view_has_no_limit_of_its_own(tmp_path):
    with context(tmp_path) as ssc:
        view = ssc.tableStream([pa.table({"n": pa.repeat(1, 1_000_001)})]).toMemory()
        ssc.step()
    assert view.toArrow().num_rows == 1_000_001


@pytest.mark.parametrize("seed", range(4))
def test_a_view_keeps_its_rows_as_its_limit_changes(tmp_path, seed):
    dice, frames, kept, count = random.Random(seed), [], [], 0
    for _ in range(8):
        limit = dice.choice([None, 1, 4, 7, 20])
        for size in dice.choices([0, 0, 3, 9], k=dice.randrange(3)):
            frames.append(pa.table({"n": pa.array(new := range(count, count := count + size), pa.int64())}))
            kept = [*kept, *new][-(limit or 999) :]
        with context(tmp_path) as ssc:
            view = ssc.tableStream(frames, "n bigint").toMemory(**({"maxRows": limit} if limit else {}))
            ssc.processAllAvailable()
        assert view.toArrow()["n"].to_pylist() == kept[-(limit or 999) :]
    assert Checkpoint(tmp_path).state("memory")["n"].tolist() == kept
