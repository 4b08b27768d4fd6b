"""Rows that do not pickle may pass between steps, as in PySpark, wherever nothing shuffles, saves or collects them."""

import re
import threading

from dstream import Checkpoint
from tests.engine.support import context
from tests.errors import raises


def test_two_readers_get_every_row_and_each_row_counts_once(tmp_path, master):
    good, bad = [], []
    with context(tmp_path, master, retries=0) as ssc:
        sc = ssc.sparkContext
        parsed, pattern = sc.accumulator(0), sc.broadcast(r"(\w)=(\d)")
        lines = ssc.queueStream([sc.parallelize(["a=1", "bad", "b=2", "c=3"], 2)])
        matches = lines.map(lambda line: parsed.add(1) or re.match(pattern.value, line))
        found = matches.filter(bool)
        found.map(lambda match: match[1]).union(found.map(lambda match: match[2])).foreachRDD(
            lambda rdd: good.extend(rdd.collect())
        )
        matches.filter(lambda match: not match).count().foreachRDD(lambda rdd: bad.extend(rdd.collect()))
        assert sum(ssc.step().rows_in.values()) == parsed.value == 4
    assert (good, bad) == (list("abc123"), [1])


def test_each_action_of_a_callback_gets_rows_of_its_own(tmp_path, master):
    sums = []
    with context(tmp_path, master, retries=0) as ssc:
        generators = ssc.queueStream([[2, 3]]).map(lambda n: (n * each for each in range(3)))
        generators.transform(lambda rdd: rdd).foreachRDD(lambda rdd: sums.extend(rdd.map(sum).collect() for _ in "ab"))
        ssc.step()
    assert sums == [[6, 9], [6, 9]]


def test_state_before_such_rows_is_updated_once(tmp_path, master):
    seen = []
    with context(tmp_path, master, retries=0) as ssc:
        pairs = ssc.queueStream([[("a", 1), ("b", 2)], [("a", 4)]])
        totals = pairs.updateStateByKey(lambda new, old: sum(new) + (old or 0)).named("totals")
        locked = totals.map(lambda pair: (threading.Lock(), pair))
        for _ in range(2):
            locked.map(lambda row: row[1]).foreachRDD(lambda rdd: seen.append(dict(rdd.collect())))
        ssc.step()
        ssc.step()
    assert seen == [{"a": 1, "b": 2}] * 2 + [{"a": 5, "b": 2}] * 2
    assert sorted(Checkpoint(tmp_path).state("totals")["value"]) == [2, 5]


def test_collecting_them_still_says_why_it_cannot(tmp_path, master):
    with context(tmp_path, master, retries=0) as ssc:
        ssc.queueStream([[1]]).map(lambda _: threading.Lock()).foreachRDD(lambda rdd: rdd.collect())
        with raises("BATCH_FAILED", "cannot pickle", cause="USER_CODE_FAILED"):
            ssc.step()
