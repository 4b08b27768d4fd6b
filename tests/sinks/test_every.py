"""`every` makes fewer files, and holds no row past its period, a stop or a crash."""

import random

import pandas as pd
import pytest

from dstream import Checkpoint
from dstream.operators.output_buffer import OutputBuffer


def test_rows_go_out_at_each_multiple_of_the_period_even_with_no_input(local):
    with local.job([[1], [2], [], [3], [4]], every="3s") as ssc:
        seen = []
        for _ in range(10):
            ssc.step()
            seen.append(len(local.numbers()))
    assert seen == [0, 0, 0, 3, 3, 3, 4, 4, 4, 4]
    assert len(local.files()) == 2


def test_a_graceful_stop_writes_what_waits(place, master):
    with place.job([[1, 2], [3]], master=master, partitions=2, every="1h") as ssc:
        ssc.step()
        ssc.step()
        assert place.files() == []
        assert Checkpoint(place.scratch / "ckpt").state("gathered-out").to_dict("list") == {"n": [1, 2, 3]}
    assert (len(place.files()), place.numbers()) == (1, [1, 2, 3])
    assert Checkpoint(place.scratch / "ckpt").batches()["state_bytes"].iloc[-1] == 0


def test_a_full_buffer_goes_out_early(local, monkeypatch):
    monkeypatch.setattr(OutputBuffer, "most_bytes", 2000)
    with local.job([range(100), range(100, 200), range(200, 300)], every="1h") as ssc:
        ssc.step()
        ssc.step()
        assert local.numbers() == []
        ssc.step()
        assert local.numbers() == list(range(300))


@pytest.mark.parametrize("seed", range(4))
def test_crashes_between_batches_lose_and_double_nothing(local, seed):
    rng, numbers = random.Random(seed), iter(range(1000))
    batches = [[next(numbers) for _ in range(rng.choice([0, 1, 30]))] for _ in range(20)]
    for _ in range(4):  # Each context is dropped without a stop.
        ssc = local.job(batches, partitions=rng.randint(1, 3), every=rng.choice([2, 7, 60]))
        for _ in range(rng.randint(1, 6)):
            ssc.step()
    with local.job(batches, every=5) as ssc:
        ssc.processAllAvailable()
    assert local.numbers() == [n for batch in batches for n in batch]


def test_after_a_graceful_stop_columns_and_every_may_change(local):
    frames = [pd.DataFrame({"n": [n]}) for n in range(3)]
    for count, columns, every in [(1, "n", "1h"), (2, "n, n + 1 AS m", "1h"), (3, "n", None)]:
        with local.context() as ssc:
            ssc.tableStream(frames[:count]).select(columns).toFiles(local.url, every=every)
            ssc.processAllAvailable()
    assert local.numbers() == [0, 1, 2]
