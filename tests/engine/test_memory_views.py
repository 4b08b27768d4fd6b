"""A view drops rows only past a limit that the user has set, and that limit can change."""

import random
import tarfile
from pathlib import Path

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
@pytest.mark.slow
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


@pytest.mark.parametrize(("limit", "first"), [(None, 3), (7, 5), (2, 10)])
@pytest.mark.parametrize("idles", [False, True])
def test_a_view_of_format_2_keeps_its_rows_under_another_limit(tmp_path, limit, first, idles):
    """Release 0.2.0 wrote the sample, from the first two frames and with `maxRows=5`."""
    with tarfile.open(Path(__file__).with_name("view-of-format-2.tar.xz")) as sample:
        sample.extractall(tmp_path, filter="data")
    frames = [pa.table({"n": range(start, start + 4)}) for start in (0, 4, 8)]
    for given in [[*frames[:2], frames[0][:0]], [*frames[:2], frames[0][:0], frames[2]]] if idles else [frames]:
        with context(tmp_path / "ckpt") as ssc:
            view = ssc.tableStream(given).toMemory(limit)
            ssc.processAllAvailable()
    assert view.toArrow()["n"].to_pylist() == list(range(first, 12))
    assert Checkpoint(tmp_path / "ckpt").state("memory")["n"].tolist() == list(range(first, 12))
