"""A long window packs its batches, so that its commits stay small, and nothing else shows it."""

import random
from operator import add, sub

import pytest

from dstream.graph import window
from dstream.testing import Simulation, simulate


@pytest.fixture
def eager_packing(monkeypatch):
    monkeypatch.setattr(window, "_TOGETHER", 2)


def is_packed(run):
    return any(run.checkpoint.glob("files/*.pickles"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_packed_windows_equal_a_recount(seed, eager_packing, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(window, "_PACK_BYTES", rng.choice([300, 10**6]))
    batches = [rng.choices("abc", k=rng.choice([0, 1, 3])) for _ in range(30)]
    slide = rng.randint(1, 3)
    length = rng.randint(5 * slide, 17)

    def build(ssc):
        letters = ssc.queueStream(batches)
        joined = letters.reduceByWindow(add, lambda text, left: text[len(left) :], length, slide)
        return letters.window(length, slide).union(joined.filter(bool))

    with Simulation(build) as run:
        for end in range(1, len(batches) + 1):
            rows = [row for batch in batches[max(0, end - length) : end] for row in batch]
            assert run.step() == ([*rows, "".join(rows)] if rows and end % slide == 0 else [])
            if rng.random() < 0.2:
                run.restart()
        assert is_packed(run)


@pytest.mark.slow
def test_no_crash_harms_a_pack(eager_packing):
    def run(steps, **options):
        return simulate(lambda rows: rows.window(5), [[number] for number in range(steps)], **options)

    for point in range(run(4).points, run(5).points):  # The fifth batch makes the first pack.
        crashed = run(6, crashAt=point)
        assert (crashed.crashes, crashed.published[-2:]) == (1, [[0, 1, 2, 3, 4], [1, 2, 3, 4, 5]])


@pytest.mark.slow
def test_a_commit_stays_small(master):
    length = 120 if isinstance(master, str) else 34

    def build(ssc):
        return ssc.queueStream([[1]], default=[1]).reduceByWindow(add, sub, length, 1)

    with Simulation(build, master=master) as run:
        for done in range(1, length + 5):
            assert run.step() == [min(done, length)]
        run.restart()
        assert run.step() == [length]
        assert is_packed(run)
        assert max(commit.stat().st_size for commit in run.checkpoint.glob("commits/*")) < 16_000
