"""Windows and state against brute force, and what they cost."""

import random
import threading
from collections import Counter
from dataclasses import dataclass
from operator import add, sub

import pytest

from dstream import Checkpoint, StreamingContext
from dstream.core import launch
from dstream.testing import ManualClock, Simulation, checkRecovery, setClock, simulate
from tests.dstreams.cases import append_in_place, total
from tests.errors import raises

KEYS = ["a", "b", None, (1, None), 7, 7.0, b"a", frozenset({1})]


@dataclass(frozen=True)
class Place:
    name: str


def random_batches(rng, count):
    return [[(rng.choice(KEYS), rng.randint(1, 9)) for _ in range(rng.choice([0, 1, 5]))] for _ in range(count)]


def running(key, values, state):
    return (key, total(values, state)), total(values, state)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_window_totals_equal_a_recount_through_restarts_and_rescaling(seed):
    rng = random.Random(seed)
    batches, slide = random_batches(rng, 16), rng.randint(1, 2)
    length = rng.choice([1, 3, 5 * slide, 5 * slide + 1])

    def build(ssc):
        pairs = ssc.queueStream(batches)
        pairs.foreachRDD(lambda rdd: None)  # Or the queue would wait between windows that do not touch.
        return pairs.reduceByKeyAndWindow(add, sub, length, slide, None, lambda pair: pair[1])

    with Simulation(build) as run:
        for end in range(1, len(batches) + 1):
            wanted = Counter()
            for key, value in (row for batch in batches[max(0, end - length) : end] for row in batch):
                wanted[key] += value
            assert Counter(run.step()) == Counter(wanted.items() if end % slide == 0 else ())
            if rng.random() < 0.4:
                run.restart(partitions=rng.randint(1, 4))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_map_with_state_equals_a_dict_with_expiry(seed, master):
    rng = random.Random(seed)
    batches, ttl = random_batches(rng, 10), rng.randint(2, 4)

    def capped(key, values, state):
        state = total(values, state)
        return (key, state), state if state < 20 else None

    model = {"a": (5, 0), "idle": (1, 0)}
    initial = [(key, state) for key, (state, _) in model.items()]
    with Simulation(
        lambda ssc: ssc.queueStream(batches).mapWithState(capped, ttl, None, initial), master=master
    ) as run:
        for now, batch in enumerate(batches):
            model, wanted = {key: kept for key, kept in model.items() if now - kept[1] < ttl}, []
            for key in dict(batch):
                output, state = capped(key, [v for k, v in batch if k == key], model.pop(key, [None])[0])
                wanted.append(output)
                model |= {} if state is None else {key: (state, now)}
            assert Counter(run.step()) == Counter(wanted)
            saved = Checkpoint(run.checkpoint).state("mapWithState")
            assert dict(zip(saved["key"], saved["value"], strict=True)) == {key: v for key, (v, _) in model.items()}
            run.restart(partitions=rng.randint(1, 3))


@pytest.mark.slow
def test_no_crash_changes_state_or_windows():
    def job(pairs):
        kept = pairs.updateStateByKey(append_in_place, 1, [("a", [0])]).mapValues(len)
        return kept.reduceByKeyAndWindow(add, sub, 5, 1, 1)

    assert checkRecovery(job, [[("a", 1)], [("a", 2)]]) == [[("a", 2)], [("a", 5)]]


def test_an_inverse_window_does_no_more_work_for_being_long():
    calls = {}

    def build(ssc):
        def counted(fn):
            count = calls[fn] = ssc.sparkContext.accumulator(0)
            return lambda a, b: count.add(1) or fn(a, b)

        return ssc.queueStream([[("a", 1)]] * 13).reduceByKeyAndWindow(counted(add), counted(sub), 10)

    with Simulation(build) as run:
        for _ in range(12):
            run.step()
        before = {fn: count.value for fn, count in calls.items()}
        assert run.step() == [("a", 10)]
    assert {fn: count.value - before[fn] for fn, count in calls.items()} == {add: 1, sub: 1}


def test_state_that_has_not_changed_is_not_written_again():
    with Simulation(lambda ssc: ssc.queueStream([[(n, 1) for n in range(100)]]).updateStateByKey(total)) as run:
        run.step()
        before = set(run.checkpoint.glob("files/*"))
        assert len(run.step()) == 100
        assert set(run.checkpoint.glob("files/*")) == before


def test_counts_of_values_that_have_left_take_no_room():
    with Simulation(lambda ssc: ssc.queueStream([["a"]]).countByValueAndWindow(5, 1).named("counts")) as run:
        assert [len(run.step()) for _ in range(6)] == [1, 1, 1, 1, 1, 0]
        assert Checkpoint(run.checkpoint).state("counts").empty


def test_downtime_expires_what_it_should(tmp_path):
    seen = []
    for now_ms in (1_000, 2_000, 500_000):
        with StreamingContext(checkpoint=tmp_path) as ssc:
            setClock(ssc, ManualClock(now_ms))
            numbers = ssc.queueStream([[1], [2], [4]])
            sums = numbers.reduceByWindow(add, sub, 10, 1).union(numbers.reduceByWindow(add, None, 9, 1))
            sums.foreachRDD(lambda rdd: seen.append(rdd.collect()))
            ssc.step()
    assert seen == [[1, 1], [3, 3], [4, 4]]


def test_finishing_shows_the_rows_that_wait_for_a_slide():
    assert simulate(lambda rows: rows.window(3, 3), [[1]], finish=True).published == [[], [1]]


def test_a_retry_sees_the_state_that_was_committed(tmp_path):
    def fail_once(row):
        if len(row[1]) == 2 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise ValueError
        return row

    run = simulate(lambda pairs: pairs.updateStateByKey(append_in_place).map(fail_once), [[("a", 1)], [("a", 2)]])
    assert (tmp_path / "failed").exists()
    assert run.published == [[("a", [1])], [("a", [1, 2])]]


def test_unpersisting_a_batch_does_not_update_state_twice():
    def job(pairs):
        return pairs.updateStateByKey(total).transform(
            lambda rdd: rdd if rdd.cache().count() and rdd.unpersist() else 0
        )

    assert simulate(job, [[("a", 1)], [("a", 2)]]).published == [[("a", 1)], [("a", 3)]]


def test_a_false_promise_to_preserve_partitioning_cannot_split_a_key():
    def job(pairs):
        return pairs.reduceByKey(add).map(lambda pair: ("all", pair[1]), True).updateStateByKey(total)

    assert simulate(job, [[(n, 1) for n in range(9)]] * 2).published == [[("all", 9)], [("all", 18)]]


def test_dataclasses_and_nan_are_keys(master):
    batch = [(Place("x"), 1), (float("nan"), 1), (float("nan"), 1)]
    run = simulate(lambda pairs: pairs.updateStateByKey(total), [batch, batch], restartAfter=[0], master=master)
    assert sorted(map(repr, run.published[1])) == ["(Place(name='x'), 2)", "(nan, 4)"]


def test_each_step_keeps_its_own_state_when_the_job_is_edited():
    def build(order):
        def job(ssc):
            lists = {"a": [[("a", 1)], [("a", 2)]], "b": [[("b", 10)]]}
            return ssc.union(*(ssc.queueStream(lists[name]).updateStateByKey(total) for name in order))

        return job

    with Simulation(build("ab")) as run:
        run.step()
        run.step()
        run.restart(build("ba"))
        assert sorted(run.step()) == [("a", 3), ("b", 10)]


def test_window_totals_cannot_go_on_without_their_batches(monkeypatch):
    with Simulation(lambda ssc: ssc.queueStream([[1], [2]]).countByWindow(5, 1)) as run:
        run.step()
        run.restart()
        monkeypatch.setattr(launch, "current", launch.LaunchOptions(resets=["window-5s"]))
        with raises("INCOMPATIBLE_STATE", "--reset totals-window-5s"):
            run.step()
        monkeypatch.setattr(launch, "current", launch.LaunchOptions(resets=["totals-window-5s"]))
        assert run.step() == [1, 1]  # The batch that was refused, then the next; the first row is forgotten.


@pytest.mark.parametrize(
    ("job", "rows", "code", "message"),
    [
        (lambda s: s.updateStateByKey(total), [1], "BATCH_FAILED", r"updateStateByKey\(total at cases.py.* on 1"),
        (lambda s: s.updateStateByKey(total), [("k", "x")], "BATCH_FAILED", r"total at cases.py.* on 'k'.*TypeError"),
        (lambda s: s.updateStateByKey(lambda *_: threading.Lock()), [(1, 1)], "BATCH_FAILED", "must be picklable"),
        (lambda s: s.mapWithState(running), [(range(1), 1)], "UNSUPPORTED_TYPE", "range cannot be saved in state"),
        (lambda s: s.mapWithState(lambda *_: "ab"), [(1, 1)], "BATCH_FAILED", r"must return \(output, state\)"),
        (lambda s: s.transform(lambda rdd: rdd.collect()), [1], "TYPE_MISMATCH", "returned list, not an RDD"),
        (lambda s: s.transform(lambda rdd: 1 / 0), [1], "BATCH_FAILED", r"step transform\(<lambda> at test_state"),
    ],
)
def test_an_error_names_its_step_and_cause(job, rows, code, message):
    with raises(code, message):
        simulate(job, [rows])
