"""Jobs that must give what PySpark gives. Each is a function of `q`, which makes a stream of a list of batches.

`record.py` writes PySpark's answers to `pyspark.json`: the rows at each tick that has output, or the class of the error
that building the job raises. Nothing here may depend on where state, or a key other than a whole number, is placed.
"""

import itertools
import random
from collections import namedtuple
from datetime import datetime
from operator import add, sub

TICKS = 12

NUMBERS = [[1, 2, 3], [], [4, 4], [5]]
LONG = [[1], [2, 2], [], [3], [4, 1], [], [], [5]]
PAIRS = [[("a", 1), ("b", 2), ("a", 3)], [], [("b", 4), (None, 5)], [("a", 6), (None, 7), ((1, None), 8)]]
OTHERS = [[("a", "x"), ("c", "y")], [("a", "z")], [(None, "n")]]
MIXED_KEYS = [[(1, 1), (1.0, 2)], [(True, 4), ((1, None), 8)], [((1.0, None), 16)]]

Point = namedtuple("Point", "x y")


class Parity:
    """A key that only its own code can compare."""

    def __init__(self, number):
        self.number = number

    def __eq__(self, other):
        return repr(self) == repr(other)

    def __hash__(self):
        return self.number % 2

    def __repr__(self):
        return "odd" if self.number % 2 else "even"


def total(values, state):
    return sum(values) + (state or 0)


def append_in_place(values, state):
    state = [] if state is None else state
    state.extend(values)
    return state


def extend(left, right):
    left.extend(right)
    return left


def spoil(row):
    row[1].append("spoilt")
    return row


def widths(stream):
    return stream.transform(lambda rdd: rdd.context.parallelize([rdd.getNumPartitions()], 1))


def listed(stream):
    return stream.mapValues(list)


def gappy(stream):
    """No output at all for an empty batch. Uncached, PySpark would hand the `None` to the next step."""
    return stream.transform(lambda rdd: None if rdd.isEmpty() else rdd).cache()


def nothing(q):
    """Batches with no partitions."""
    return q(NUMBERS).transform(lambda rdd: rdd.context.emptyRDD())


def twice(stream, first, second):
    return first(stream).union(second(stream))


def counting():
    ids = itertools.count()
    return lambda first, *others: (first, next(ids))


def first_seen(q):
    seen = set()
    return q([[1, 1, 1, 1], [1, 2], [2, 2]]).filter(lambda n: n not in seen and not seen.add(n))


def changed_by_the_driver(q):
    banned, numbers = set(), q([[1, 2], [1, 3], [3, 4], [4, 1]])
    numbers.foreachRDD(lambda rdd: banned.update(rdd.collect()))
    return numbers.filter(lambda n: n not in banned)


def changed_between_steps(rdd):
    weight, total = [0], rdd.context.emptyRDD()
    for weight[0] in (1, 10):
        total = total.union(rdd.map(lambda n: n * weight[0]))
    return total


def two_actions(q):
    numbers = q(NUMBERS)
    calls = numbers.context().sparkContext.accumulator(0)

    def count(rdd):
        for num_partitions in (1, 2):
            totals = rdd.coalesce(num_partitions).map(lambda n: calls.add(1) or (n, 1)).reduceByKey(add, num_partitions)
            totals.count(), totals.collect()
        return rdd.context.parallelize([calls.value])

    return numbers.transform(count)


def loaded_by_an_earlier_step(q):
    names = {}
    loaded = q(NUMBERS).mapPartitions(lambda rows: names.update({4: "four"}) or rows)
    return loaded.map(lambda n: names.get(n))


def mixed_keys(q):
    return q(LONG).flatMap(lambda n: [(Parity(n), n), ((Parity(n), 0), n), (n, 1)])


CASES = {
    "a function with a set of its own": first_seen,
    "a function with a counter": lambda q: q(NUMBERS).map(counting()),
    "a seeded generator's method": lambda q: q(NUMBERS).map(random.Random(3).randrange),
    "a set that the driver changes": changed_by_the_driver,
    "a list that changes between steps": lambda q: q(NUMBERS).transform(changed_between_steps),
    "a dict that an earlier step fills": loaded_by_an_earlier_step,
    "state with a counter": lambda q: q([[("a", 1)]]).updateStateByKey(counting()).mapValues(lambda state: state[1]),
    "two actions after a shuffle": two_actions,
    "whole numbers choose partitions": lambda q: (
        q([[0, 1, 2, 7, -1, -5, 2**70], [None, 4.0, True]]).map(lambda key: (key, 0)).partitionBy(3).glom()
    ),
    "state with keys of a class": lambda q: mixed_keys(q).updateStateByKey(
        lambda values, state: (total(values, state) if values else state - 2) % 7 or None,
        initialRDD=[(Parity(3), 4), (Parity(5), 1), (2, 2)],
    ),
    "inverse with keys of a class": lambda q: mixed_keys(q).reduceByKeyAndWindow(add, sub, 5, 1, 3, lambda kv: kv[1]),
    "union of state and reduced": lambda q: widths(q(PAIRS).updateStateByKey(total).union(q(PAIRS).reduceByKey(add))),
    "map": lambda q: q(NUMBERS).map(lambda n: (n, None)),
    "flatMap": lambda q: q(NUMBERS).flatMap(range),
    "filter": lambda q: q(NUMBERS).filter(lambda n: n % 2),
    "filter by None": lambda q: q([[0, 1, "", "a"]]).filter(None),
    "mapPartitions": lambda q: q(NUMBERS).mapPartitions(lambda rows: [sum(rows)]),
    "mapPartitionsWithIndex": lambda q: q(NUMBERS).mapPartitionsWithIndex(lambda i, rows: [(i, list(rows))]),
    "mapValues": lambda q: q(PAIRS).mapValues(str),
    "mapValues of longer rows": lambda q: q([[("a", 1, 2), ["b", 3]]]).mapValues(str),
    "flatMapValues": lambda q: q(OTHERS).flatMapValues(lambda text: text * 2),
    "repartition": lambda q: q([list(range(25)), []]).repartition(3).glom(),
    "count": lambda q: q(NUMBERS).count(),
    "count of no partitions": lambda q: nothing(q).count(),
    "count's partitions": lambda q: q(NUMBERS).count().glom(),
    "reduce keeps order": lambda q: q([list("abcde"), ["f"]]).reduce(add),
    "reduce to None": lambda q: q([[1, 2, 3], [None]]).reduce(lambda a, b: None),
    "countByValue": lambda q: q([[None, (1, 2), None, 1, 1.0], []]).countByValue(),
    "countByValue's partitions": lambda q: widths(q(NUMBERS).repartition(3).countByValue()),
    "reduceByKey": lambda q: q(PAIRS).reduceByKey(add, 3),
    "reduceByKey's partitions": lambda q: widths(q(PAIRS).repartition(5).reduceByKey(add)),
    "reduceByKey of no partitions": lambda q: nothing(q).reduceByKey(add).glom(),
    "reduceByKey that mutates": lambda q: q(PAIRS).mapValues(lambda n: [n]).reduceByKey(extend),
    "combineByKey": lambda q: q(PAIRS).combineByKey(str, lambda text, n: f"{text}+{n}", lambda a, b: f"{a}|{b}"),
    "groupByKey": lambda q: listed(q(PAIRS).groupByKey()),
    "groupByKey's lengths": lambda q: q(PAIRS).groupByKey(1).mapValues(len),
    "partitionBy": lambda q: q(NUMBERS).map(lambda n: (n, n)).partitionBy(3, lambda key: key).glom(),
    "cogroup": lambda q: q(PAIRS).cogroup(q(OTHERS)).mapValues(lambda sides: [list(side) for side in sides]),
    "join": lambda q: q(PAIRS).join(q(OTHERS)),
    "join's partitions": lambda q: widths(q(PAIRS).join(q(OTHERS))),
    "leftOuterJoin": lambda q: q(PAIRS).leftOuterJoin(q(OTHERS), 3),
    "rightOuterJoin": lambda q: q(PAIRS).rightOuterJoin(q(OTHERS)),
    "fullOuterJoin": lambda q: q(PAIRS).fullOuterJoin(q(OTHERS), 1),
    "self join": lambda q: (lambda s: s.join(s))(q(PAIRS)),
    "join with a slower stream": lambda q: q(PAIRS).leftOuterJoin(q(OTHERS).window(2, 2)),
    "join with faster state": lambda q: (lambda s: s.window(2, 2).join(s.updateStateByKey(total)))(q(PAIRS)),
    "union": lambda q: q(NUMBERS).union(q(LONG)).glom(),
    "union of reduced": lambda q: widths(q(PAIRS).reduceByKey(add).union(q(PAIRS).reduceByKey(add))),
    "union of unequal slides": lambda q: q(NUMBERS).union(q(NUMBERS).window(2, 2)),
    "context union": lambda q: q.ssc.union(q(NUMBERS), q(LONG), q(NUMBERS)).glom(),
    "context union of one": lambda q: q.ssc.union(q(NUMBERS)),
    "context union of none": lambda q: q.ssc.union(),
    "context union of unequal slides": lambda q: q.ssc.union(q(NUMBERS), q(NUMBERS).window(2, 2)),
    "context transform": lambda q: q.ssc.transform([q(NUMBERS), q(LONG)], lambda rdds: rdds[1].union(rdds[0]).glom()),
    "transform with time": lambda q: q(NUMBERS).transform(
        lambda time, rdd: rdd.map(lambda n: (n, type(time) is datetime, time.tzinfo, time.microsecond))
    ),
    "transform with a default": lambda q: q(NUMBERS).transform(lambda time, rdd=None: rdd),
    "transform with actions": lambda q: q(NUMBERS).transform(
        lambda rdd: rdd.context.parallelize([rdd.count(), rdd.take(1), rdd.top(1)])
    ),
    "transform that sorts": lambda q: q(LONG).window(4).transform(lambda rdd: rdd.sortBy(lambda n: -n).zipWithIndex()),
    "transform to None": lambda q: gappy(q(LONG)).count(),
    "transform to None, windowed": lambda q: gappy(q(LONG)).window(2).glom(),
    "transform to None, with state": lambda q: gappy(q([[], *PAIRS])).updateStateByKey(
        lambda values, calls: (calls or 0) + 1
    ),
    "transform of three arguments": lambda q: q(NUMBERS).transform(lambda a, b, c: a),
    "transform of no arguments": lambda q: q(NUMBERS).transform(lambda: None),
    "transformWith": lambda q: q(LONG).transformWith(lambda a, b: a.subtract(b), q(NUMBERS)),
    "transformWith with time": lambda q: q(NUMBERS).transformWith(lambda time, a, b: a.cartesian(b), q(LONG)),
    "transformWith a slower stream": lambda q: q(NUMBERS).transformWith(
        lambda a, b: a.union(b).glom(), q(LONG).window(3, 3)
    ),
    "transformWith of one argument": lambda q: q(NUMBERS).transformWith(lambda a: a, q(NUMBERS)),
    "cache": lambda q: twice(q(NUMBERS).map(str).cache(), lambda s: s, lambda s: s.count()),
    "checkpoint": lambda q: q(PAIRS).updateStateByKey(total).checkpoint(2),
    "queue of lists": lambda q: q.ssc.queueStream([[1, 2, 3], [], range(5), "ab"]).glom(),
    "queue all at once": lambda q: q.ssc.queueStream(NUMBERS, oneAtATime=False).glom(),
    "queue with a default": lambda q: q.ssc.queueStream([[1]], default=[7, 8, 9]).glom(),
    "queue with a default RDD": lambda q: q.ssc.queueStream([[1], [2]], False, q.ssc.sparkContext.range(3)),
    "queue with only a default": lambda q: q.ssc.queueStream([], default=[7]).glom(),
    "queue with an empty default": lambda q: q.ssc.queueStream([[1]], default=[]).glom(),
    "queue with an empty RDD": lambda q: q.ssc.queueStream([q.ssc.sparkContext.emptyRDD()]).count(),
    "quiet folder": lambda q: q.ssc.textFileStream(q.folder).count(),
    "quiet folder of records": lambda q: q.ssc.binaryRecordsStream(q.folder, 4).glom(),
    "window": lambda q: q(LONG).window(3),
    "window's partitions": lambda q: q(NUMBERS).window(3, 2).glom(),
    "window of reduced": lambda q: widths(q(PAIRS).reduceByKey(add, 3).window(3)),
    "window of state": lambda q: q(PAIRS).updateStateByKey(total, 1).window(2).glom().map(lambda p: sorted(p, key=str)),
    "window that skips": lambda q: q(LONG).window(1, 3),
    "window that skips, of longer": lambda q: q(LONG).map(str).window(2, 3),
    "window that skips, of state": lambda q: q(PAIRS).updateStateByKey(total).window(1, 2),
    "window that skips, of a window": lambda q: q(LONG).window(2).window(1, 3),
    "window that skips, then state": lambda q: q(PAIRS).window(1, 2).updateStateByKey(total),
    "window that skips, and a reader at every tick": lambda q: (
        lambda s: s.transformWith(lambda a, b: a.union(b), s.window(1, 3))
    )(q(LONG)),
    "window that skips, reduced": lambda q: q(PAIRS).reduceByKeyAndWindow(add, sub, 1, 2),
    "window joined with a faster queue": lambda q: q(PAIRS).window(2, 2).fullOuterJoin(q(OTHERS)),
    "window joined at a third slide": lambda q: q(PAIRS * 3).window(2, 2).leftOuterJoin(q(OTHERS * 3).window(3, 3)),
    "window of a union of windows": lambda q: q(LONG).window(2).union(q(NUMBERS)).window(2, 2).glom(),
    "window of no partitions": lambda q: nothing(q).window(2).count(),
    "window of counts": lambda q: q(NUMBERS).count().window(3).glom(),
    "window of a custom partitioning": lambda q: q(LONG).map(lambda n: (n, n)).partitionBy(2, abs).window(2).glom(),
    "window of a window": lambda q: q(LONG).window(3, 2).window(4),
    "window of a window, sliding": lambda q: q(LONG).window(2, 2).window(6, 4),
    "window with rows mutated": lambda q: q(PAIRS).mapValues(lambda n: [n]).window(3).map(spoil),
    "window of no multiple": lambda q: q(NUMBERS).window(1.5),
    "slide of no multiple": lambda q: q(NUMBERS).window(2, 2).window(4, 3),
    "countByWindow": lambda q: q(LONG).countByWindow(2, 1),
    "countByWindow of 4 slides": lambda q: q(NUMBERS).countByWindow(4, 1),
    "countByWindow of 5 slides": lambda q: q([[], *NUMBERS]).countByWindow(5, 1),
    "countByWindow with no slide": lambda q: q(LONG).window(2, 2).countByWindow(4, None),
    "reduceByWindow": lambda q: q(LONG).map(str).reduceByWindow(add, None, 3, 2),
    "reduceByWindow with an inverse": lambda q: q(NUMBERS).reduceByWindow(add, sub, 6, 1).glom(),
    "reduceByWindow in order": lambda q: q(LONG).map(str).reduceByWindow(add, lambda a, b: f"({a}-{b})", 5, 1),
    "countByValueAndWindow": lambda q: q(LONG).countByValueAndWindow(3, 1),
    "countByValueAndWindow of 5 slides": lambda q: q(LONG).countByValueAndWindow(5, 1, 3),
    "groupByKeyAndWindow": lambda q: listed(q(PAIRS).groupByKeyAndWindow(3, 1)),
    "groupByKeyAndWindow of 5 slides": lambda q: listed(q(PAIRS).groupByKeyAndWindow(5, 1)),
    "reduceByKeyAndWindow": lambda q: q(PAIRS).reduceByKeyAndWindow(add, None, 3),
    "filterFunc with no inverse": lambda q: q(PAIRS).reduceByKeyAndWindow(add, None, 2, filterFunc=lambda kv: False),
    "filterFunc of 2 slides": lambda q: q(PAIRS).reduceByKeyAndWindow(add, sub, 2, filterFunc=lambda kv: kv[1] > 4),
    "inverse of 5 slides": lambda q: q(PAIRS).reduceByKeyAndWindow(add, sub, 5),
    "inverse of 5 long slides": lambda q: q(PAIRS + PAIRS).reduceByKeyAndWindow(add, sub, 10, 2, 3),
    "inverse of 4 long slides": lambda q: q(PAIRS).reduceByKeyAndWindow(add, sub, 8, 2),
    "inverse with filterFunc": lambda q: q(PAIRS).reduceByKeyAndWindow(add, sub, 5, 1, None, lambda kv: kv[1] != 0),
    "inverse that drops live keys": lambda q: q(PAIRS).reduceByKeyAndWindow(add, sub, 5, 1, 2, lambda kv: kv[1] != 4),
    "inverse with equal keys": lambda q: q(MIXED_KEYS).reduceByKeyAndWindow(add, sub, 5),
    "inverse that mutates": lambda q: (
        q(PAIRS).mapValues(lambda n: [n]).reduceByKeyAndWindow(extend, lambda a, b: a[len(b) :], 5).map(spoil)
    ),
    "inverse's partitions": lambda q: widths(q(PAIRS).reduceByKeyAndWindow(add, sub, 5, 1, 3)),
    "inverse of no multiple": lambda q: q(PAIRS).reduceByKeyAndWindow(add, sub, 5, 0.5),
    "state": lambda q: q(PAIRS).updateStateByKey(total),
    "state's arguments": lambda q: q(PAIRS).updateStateByKey(lambda values, state: (values, state and state[0])),
    "state's partitions": lambda q: widths(q(PAIRS).updateStateByKey(total, 3)),
    "state that forgets": lambda q: q(PAIRS).updateStateByKey(lambda values, state: sum(values) or None),
    "state that is false": lambda q: q(PAIRS).updateStateByKey(lambda values, state: 0 if values else state),
    "state that is mutated": lambda q: q(PAIRS).updateStateByKey(append_in_place).map(spoil),
    "state with equal keys": lambda q: q(MIXED_KEYS).updateStateByKey(total),
    "state with named tuples": lambda q: (
        q([[((1, 2), 1)], [((1, 2), 2)]])
        .updateStateByKey(lambda values, state: Point(sum(values), state and state.x))
        .mapValues(tuple)
    ),
    "state of state": lambda q: q(PAIRS).updateStateByKey(total).updateStateByKey(total),
    "state of a window": lambda q: q(PAIRS).window(3, 2).updateStateByKey(total),
    "state with two consumers": lambda q: twice(
        q(PAIRS).updateStateByKey(append_in_place), lambda s: s.map(spoil), lambda s: s.mapValues(len)
    ),
    "state read in part": lambda q: (
        q(PAIRS).updateStateByKey(total).transform(lambda rdd: rdd.context.parallelize([len(rdd.take(1))]))
    ),
    "state of no partitions": lambda q: nothing(q).updateStateByKey(total, initialRDD=[("a", 1)]),
    "state joined with its input": lambda q: (lambda s: s.join(s.updateStateByKey(total)))(q(PAIRS)),
    "state of an inverse window": lambda q: q(PAIRS).reduceByKeyAndWindow(add, sub, 5).updateStateByKey(total),
    "inverse of an inverse": lambda q: q(PAIRS).reduceByKeyAndWindow(add, sub, 5).reduceByKeyAndWindow(add, sub, 6),
    "initial list": lambda q: q(PAIRS).updateStateByKey(total, initialRDD=[("a", 10), ("z", 20), ("z", 30)]),
    "initial RDD": lambda q: q([[], *PAIRS]).updateStateByKey(
        lambda values, state: total(values, state) + 1, 3, q.ssc.sparkContext.parallelize([(None, 10), ("n", None)])
    ),
    "initial empty list": lambda q: q(PAIRS).updateStateByKey(total, initialRDD=[]),
}


class Queues:
    """The `q` of a case. It also offers the context, and a folder that stays empty."""

    def __init__(self, ssc, folder):
        self.ssc, self.folder = ssc, str(folder)

    def __call__(self, batches):
        return self.ssc.queueStream([self.ssc.sparkContext.parallelize(batch, 2) for batch in batches])
