"""Placement against simulated workers, whose true speeds it is never told."""

import random
from collections import Counter

import pytest

from dstream.execution.cluster.placement import Placement
from dstream.execution.execution import TaskTiming
from dstream.execution.executors import StageShape, Worker


def worker(address, threads=1, memory=1000, used=0):
    return Worker(address, threads, memory, used, 1, "ready")


def shape(num_partitions, name="state", depth=0, follows=None):
    return StageShape(
        name, depth, num_partitions, {index: (name, index) for index in range(num_partitions)}, follows or {}
    )


def batches(speeds, count, seed=0, hot=0.0, placement=None):
    """For each batch of 10 s of work, its time and its hints. `hot` of the work is one key's."""
    rng, placement, workers = random.Random(seed), placement or Placement(), [worker(name) for name in speeds]
    placement.meet(workers)
    for _ in range(count):
        stage = shape(placement.num_partitions(workers))
        placed, busy, timings = placement.place([stage], workers), Counter(), []
        for index, key in stage.keys.items():
            work = 10 * ((1 - hot) / stage.num_partitions + hot * (index == 0))
            timings.append(
                TaskTiming("state", index, placed[key], work / speeds[placed[key]] * rng.uniform(0.95, 1.05))
            )
            busy[placed[key]] += timings[-1].seconds
        placement.learn(stage, timings)
        placement.warmed(timings)
        yield max(busy.values()), placed


@pytest.mark.parametrize("seed", range(8))
def test_finishing_times_level_whatever_the_speeds(seed):
    rng = random.Random(seed)
    speeds = {f"w{at}": rng.choice([1, 2, 3, 4]) for at in range(rng.choice([2, 3, 8, 20]))}
    times = [seconds for seconds, _ in batches(speeds, 20, seed)]
    assert sum(times[10:]) / 10 <= 1.25 * 10 / sum(speeds.values())


def test_alike_workers_keep_one_partition_each_for_good():
    runs = [placed for _, placed in batches(dict.fromkeys("abcd", 1), 50)]
    assert (sorted(runs[0].values()), runs) == (list("abcd"), [runs[0]] * 50)


def test_a_hot_key_is_not_taken_for_a_slow_worker_for_long():
    times = [seconds for seconds, _ in batches({"a": 1, "b": 1}, 200, hot=0.5)]
    assert sum(times[100:]) / 100 <= 1.1 * 7.5  # As long as the even split takes.


def test_a_worker_that_recovers_gets_its_share_back():
    placement = Placement()
    list(batches({"a": 1, "b": 0.02}, 20, placement=placement))
    assert [seconds for seconds, _ in batches({"a": 1, "b": 1}, 100, placement=placement)][-1] <= 1.25 * 5


def test_a_stall_is_forgotten_though_later_tasks_are_too_short_to_judge():
    placement, workers, stage = Placement(), [worker("a"), worker("b")], shape(2)
    list(batches({"a": 1, "b": 0.2}, 10, placement=placement))
    used = []
    for _ in range(150):
        placed = placement.place([stage], workers)
        timings = [TaskTiming("state", key[1], address, 0.01) for key, address in placed.items()]
        placement.learn(stage, timings)
        placement.warmed(timings)
        used.append(set(placed.values()))
    assert (used[0], used[-1], placement.num_partitions(workers)) == ({"a"}, {"a", "b"}, 2)


def test_a_worker_that_joins_takes_partitions_and_the_rest_stay():
    placement, workers, stage = Placement(), [worker("a"), worker("b")], shape(12)
    before = placement.place([stage], workers)
    placement.learn(stage, [TaskTiming("state", key[1], address, 1) for key, address in before.items()])
    after = placement.place([stage], [*workers, worker("c")])
    assert Counter(after.values()) == dict.fromkeys("abc", 4)
    assert all(after[key] in (before[key], "c") for key in after)


@pytest.mark.parametrize(
    ("other", "share"),
    [(worker("b", threads=3, memory=3000), 18), (worker("b", used=790), 2), (worker("b", memory=100), 6)],
    ids=["more cores", "nearly full", "little memory"],
)
def test_cores_and_memory_weigh_from_the_start(other, share):
    placement, workers = Placement(), [worker("a"), other]
    placement.meet(workers)
    assert Counter(placement.place([shape(24)], workers).values())["b"] == share


def test_a_task_follows_its_input_and_stages_side_by_side_share_the_workers():
    reader = shape(2, "reader", 1, follows={("reader", 0): ("right", 0), ("reader", 1): "held"})
    placed = Placement().place([shape(1, "left"), shape(1, "right"), reader], [worker("a"), worker("b")])
    assert placed == {("left", 0): "a", ("right", 0): "b", ("reader", 0): "b"}
