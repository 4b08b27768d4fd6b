"""Programs that must give on dstream what they give on PySpark. `record.py` saves PySpark's answers.

A case takes a context and a new folder. Which partition a key is hashed to differs by design, so results that follow
a shuffle by hash are sorted, or use a `partitionFunc` of their own.
"""

import bz2
import gzip
import os
from collections import namedtuple
from datetime import date
from decimal import Decimal
from operator import add, mul

NAN, INF = float("nan"), float("inf")
PAIRS = [("a", 1), ("b", 2), (None, 3), ("a", 4), ((1, None), 5), ("b", 6), (None, 7), ("a", 8)]
OTHERS = [("a", "x"), ("c", "y"), (None, "z"), ("a", "w")]
FLOATS = [(n * 37 % 101) / 7 for n in range(150)]
JOINS = ["join", "leftOuterJoin", "rightOuterJoin", "fullOuterJoin", "subtractByKey"]
TEXT = "\ufeffone\r\ntwo\rthree\n\n\r\nnaïve \u2028 café\n" + "long " * 30 + "\r\nlast"

CASES = {}


def answer(case, sc, folder):
    """What a case gives, as text. An error counts by its built-in class; `failed` is for those raised in tasks."""
    try:
        return repr(case(sc, folder))
    except Exception as error:
        return next((kind.__name__ for kind in (ValueError, TypeError) if isinstance(error, kind)), repr(error))


def case(function):
    CASES[function.__name__] = function


def each(**cases):
    CASES.update({name: lambda sc, folder, fn=fn: fn(sc.parallelize, sc) for name, fn in cases.items()})


def failed(action, kind=Exception):
    try:
        action()
    except kind:
        return True
    return False


def parts(rdd):
    return rdd.glom().collect()


def rows(rdd):
    return rdd.getNumPartitions(), sorted(rdd.collect(), key=repr)


def lists(groups):
    return [list(group) for group in groups]


def push(items, item):
    items.append(item)
    return items


def extend(items, more):
    items.extend(more)
    return items


def by_length(key):
    return len(str(key))


def stop(row):
    raise StopIteration


def write(folder, **files):
    for name, content in files.items():
        path = folder / name.replace("__", "/").replace("_dot_", ".")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def visible(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


# Making and arranging partitions.
each(
    slices=lambda p, sc: [
        [len(x) for x in parts(p(list(range(n)), k))] for n in (0, 2, 7, 11, 5000) for k in (1, 3, 4)
    ],
    range_slices=lambda p, sc: [parts(p(r, 4)) for r in (range(7), range(10, -3, -3), range(0), range(1))],
    context_range=lambda p, sc: [parts(sc.range(5)), parts(sc.range(2, 9, 3, 4)), parts(sc.range(5, 1))],
    range_step_zero=lambda p, sc: sc.range(0, 5, 0),
    iterables=lambda p, sc: [parts(p(c, 2.0)) for c in ("abc", (x for x in (1, 2, 3)), {"k": 1}, (1,), b"ab")],
    not_iterable=lambda p, sc: p(5),
    defaults=lambda p, sc: (sc.defaultParallelism, sc.defaultMinPartitions, p([]).getNumPartitions(), sc.master),
    union=lambda p, sc: [parts(u) for u in (p([1, 2], 2) + p([3], 3), sc.union([p([1], 1), sc.emptyRDD(), p([2], 1)]))],
    union_with_itself=lambda p, sc: [parts(r.union(r).union(r)) for r in [p([1, 2], 2).map(str)]],
    add_a_list=lambda p, sc: p([1]) + [2],  # noqa: RUF005
    coalesce=lambda p, sc: [parts(p(range(n), n).coalesce(k)) for n in (1, 5, 10) for k in (1, 3, 4, 20)],
    coalesce_to_none=lambda p, sc: p([1]).coalesce(0),
    repartition=lambda p, sc: [parts(p(range(n), m).repartition(k)) for n, m in ((45, 2), (9, 9)) for k in (1, 4, 7)],
    coalesce_with_shuffle=lambda p, sc: parts(p(range(70), 3).map(lambda x: -x).coalesce(5, True)),
    repartition_nothing=lambda p, sc: (parts(sc.emptyRDD().repartition(3)), parts(sc.emptyRDD().coalesce(3))),
    cartesian=lambda p, sc: (parts(p(range(4), 2).cartesian(p("abc", 3))), p([1]).cartesian(sc.emptyRDD()).collect()),
    cartesian_with_itself=lambda p, sc: [rows(r.cartesian(r)) for r in [p([1, 2, 3], 2)]],
    zip=lambda p, sc: [parts(r.zip(r.map(str))) for r in [p(range(5), 3)]],
    zip_unequal_partitions=lambda p, sc: p([1], 1).zip(p([1], 2)),
    zip_unequal_rows=lambda p, sc: failed(p([1, 2], 1).zip(p([1], 1)).collect),
    zip_numbers=lambda p, sc: [
        (parts(r.zipWithIndex()), parts(r.zipWithUniqueId())) for r in (p("abcde", 3), p("a", 3))
    ],
)

# Steps on rows.
each(
    map_and_filter=lambda p, sc: parts(p(range(9), 3).map(lambda x: x * x).filter(lambda x: x % 3)),
    flat_map=lambda p, sc: [p([2, 0, 1]).flatMap(f).collect() for f in (range, lambda n: "x" * n, lambda n: {n: 0})],
    flat_map_of_none=lambda p, sc: failed(p([1]).flatMap(lambda x: None).collect),
    map_partitions=lambda p, sc: parts(p([0, 1], 3).mapPartitions(lambda it: (next(it, "none"), len(list(it))))),
    map_partitions_with_index=lambda p, sc: p("abc", 2).mapPartitionsWithIndex(lambda i, it: [(i, *it)]).collect(),
    index_after_union=lambda p, sc: (p([1], 2) + p([2], 2)).mapPartitionsWithIndex(lambda i, it: [i]).collect(),
    index_before_coalesce=lambda p, sc: parts(p([], 4).mapPartitionsWithIndex(lambda i, it: [i]).coalesce(2)),
    map_partitions_with_split=lambda p, sc: p([], 2).mapPartitionsWithSplit(lambda i, it: [i]).collect(),
    pair_steps=lambda p, sc: [
        (r.keys().collect(), r.values().collect(), r.mapValues(str).collect(), r.flatMapValues(range).collect())
        for r in [p([["a", 2], ("b", 1, "extra")])]
    ],
    key_by=lambda p, sc: p(["a", "bb"]).keyBy(len).collect(),
    stop_iteration=lambda p, sc: [
        failed(step(stop).collect)
        for r in [p([(1, 1), (1, 2)], 1)]
        for step in (r.map, r.filter, r.flatMap, r.keyBy, r.mapValues, r.flatMapValues, r.mapPartitions, r.groupBy)
    ],
    stop_iteration_in_actions=lambda p, sc: [
        failed(lambda action=action: action(lambda *args: stop(args)))
        for r in [p([(1, 1), (1, 2)], 1)]
        for action in (r.foreach, r.reduce, r.reduceByKeyLocally, r.max, r.foreachPartition)
    ],
    pipe=lambda p, sc: (
        parts(p(["a", "b\n", 1, None, "é"], 2).pipe("cat")),
        p([1], 1).pipe("env", {"A": "b"}).collect(),
    ),
    pipe_status=lambda p, sc: (p([1]).pipe("false").collect(), failed(p([1]).pipe("false", checkCode=True).collect)),
    pipe_quotes=lambda p, sc: p(["a b", "c"], 1).pipe("grep 'a b'").collect(),
)

# Shuffles by key.
each(
    partition_by=lambda p, sc: parts(p([*PAIRS, ["list", 9]], 3).partitionBy(3, lambda key: -by_length(key))),
    partition_by_default_count=lambda p, sc: rows(p(PAIRS, 5).partitionBy(None)),
    not_pairs=lambda p, sc: [failed(r.collect) for r in (p([1]).partitionBy(2), p([(1, 2, 3)]).reduceByKey(add))],
    unhashable_keys=lambda p, sc: [failed(r.collect) for r in (p([([], 1)]).partitionBy(2), p([[1]]).distinct())],
    reduce_by_key=lambda p, sc: [rows(p(PAIRS, 3).reduceByKey(add, k)) for k in (None, 1, 7)],
    reduce_by_key_order=lambda p, sc: parts(p(PAIRS, 3).mapValues(str).reduceByKey(add, 2, by_length)),
    none_values=lambda p, sc: rows(p([(1, None), (1, None), (2, None)], 1).reduceByKey(lambda a, b: (a, b))),
    equal_keys=lambda p, sc: rows(
        p([(1.0, 1), (1, 2), (True, 4), (Decimal(1), 8), (0, 1), (-0.0, 2)], 6).reduceByKey(add)
    ),
    odd_keys=lambda p, sc: rows(p([b"a", "a", frozenset([1]), date(2020, 1, 2), 2**70, (), 0.5] * 2, 4).distinct()),
    nan_keys=lambda p, sc: rows(p([(NAN, 1), (NAN, 2), (NAN, 3)], 2).reduceByKey(add)),
    named_tuple_keys=lambda p, sc: p([(namedtuple("K", "a b")(1, 2), 1), ((1, 2), 2)]).reduceByKey(add).collect(),
    combine_by_key=lambda p, sc: rows(p(PAIRS, 2).combineByKey(lambda v: [v], push, lambda a, b: [a, b])),
    aggregate_by_key=lambda p, sc: rows(p(PAIRS, 3).aggregateByKey([0], push, extend)),
    fold_by_key=lambda p, sc: rows(p(PAIRS, 3).foldByKey(100, add, 2)),
    group_by_key=lambda p, sc: rows(p(PAIRS, 3).groupByKey().mapValues(lambda v: (len(v), list(v), list(v), v.data))),
    group_by=lambda p, sc: parts(p(range(10), 3).groupBy(lambda x: x % 4, 2, lambda k: k).mapValues(list)),
    shuffles_of_nothing=lambda p, sc: [
        (rows(r.reduceByKey(add)), rows(r.groupByKey(3)), rows(r.distinct()), rows(r.join(r)), rows(r.sortByKey()))
        for r in (sc.emptyRDD(), p([], 3))
    ],
    joins=lambda p, sc: [rows(getattr(p(PAIRS, 3), how)(p(OTHERS, 2))) for how in JOINS],
    joins_with_nothing=lambda p, sc: [rows(getattr(p(OTHERS, 2), how)(sc.emptyRDD(), 3)) for how in JOINS],
    join_order=lambda p, sc: [getattr(p(PAIRS, 3), how)(p(OTHERS, 2), 1).collect() for how in JOINS],
    join_of_triples=lambda p, sc: p([(1, 2, 3)]).join(p([[1, None]])).collect(),
    cogroup=lambda p, sc: rows(p(PAIRS, 3).cogroup(p(OTHERS, 2)).mapValues(lambda v: (type(v).__name__, lists(v)))),
    group_with=lambda p, sc: rows(p(PAIRS, 1).groupWith(p(OTHERS, 1), p([("d", 0)], 2)).mapValues(lists)),
    subtract=lambda p, sc: [rows(p([1, 1, None, 2, (1, 2)], 2).subtract(p([2.0, 3], 3), k)) for k in (None, 2)],
    intersection=lambda p, sc: rows(p([1, 1, None, 2], 2).intersection(p([None, 1.0, 1, 3], 3))),
    sort_by_key=lambda p, sc: [
        parts(p([(n * 7 % 11, n) for n in range(20)], 3).sortByKey(up, k)) for up in (True, False) for k in (None, 1, 5)
    ],
    sort_by_keyfunc=lambda p, sc: p([(c, 0) for c in "bAaCB"], 2).sortByKey(True, 1, str.lower).collect(),
    sort_by=lambda p, sc: [parts(p(["ccc", "a", "bb", "d", ""], 2).sortBy(len, up, 3)) for up in (True, False)],
    sort_many=lambda p, sc: p(FLOATS * 20, 4).sortBy(lambda x: -x).collect()[::97],
    sort_nothing=lambda p, sc: [rows(r.sortBy(str, True, k)) for r in (p([], 3), sc.emptyRDD()) for k in (1, 2)],
    sort_mixed=lambda p, sc: p([(1, 0), ("a", 0)], 2).sortByKey(),
    sort_within=lambda p, sc: parts(p(PAIRS, 3).repartitionAndSortWithinPartitions(2, by_length, False, str)),
    lookup=lambda p, sc: [
        r.lookup(key)
        for r in (p(PAIRS, 3), p(PAIRS, 3).partitionBy(4), p(PAIRS).partitionBy(3, by_length))
        for key in ("a", None, "z")
    ],
    lookup_sorted=lambda p, sc: [
        r.lookup(k) for r in [p(range(30), 3).keyBy(abs).sortByKey(False)] for k in (0, 17, 99)
    ],
)

# Actions.
each(
    collect_as_map=lambda p, sc: (p(PAIRS).collectAsMap(), sc.emptyRDD().collectAsMap()),
    collect_with_job_group=lambda p, sc: p([1, 2]).collectWithJobGroup("group", "text"),
    local_iterator=lambda p, sc: [list(p(range(7), 5).toLocalIterator(ahead)) for ahead in (False, True)],
    take=lambda p, sc: [p(range(40), 20).filter(lambda x: x % 9 == 8).take(n) for n in (-1, 0, 1, 3, 99)],
    take_stops_early=lambda p, sc: p([1, 2, 0, 0], 2).map(lambda x: 2 // x).take(2),
    first=lambda p, sc: (p([None], 9).first(), p([], 3).isEmpty(), sc.emptyRDD().isEmpty(), p([None], 4).isEmpty()),
    first_of_nothing=lambda p, sc: p([]).first(),
    top=lambda p, sc: [
        (r.top(3), r.top(2, len), r.top(0), r.top(-1), r.top(9)) for r in [p(["b", "cc", "a", "dd"], 3)]
    ],
    take_ordered=lambda p, sc: [
        (r.takeOrdered(2), r.takeOrdered(3, len), r.takeOrdered(0)) for r in [p(["b", "cc", "a"])]
    ],
    take_ordered_negative=lambda p, sc: p([1]).takeOrdered(-1),
    counts=lambda p, sc: [(r.count(), r.countByKey(), r.countByValue()) for r in (p(PAIRS * 2, 3), p([]))],
    reduce=lambda p, sc: (p("abcde", 9).reduce(add), p([None]).reduce(add), p(range(9), 3).reduce(lambda a, b: a - b)),
    reduce_nothing=lambda p, sc: [
        failed(f, ValueError) for r in [p([])] for f in (r.max, r.min, lambda: p([]).reduce(add))
    ],
    fold=lambda p, sc: [r.fold(2, mul) for r in (p([3, 5], 3), p([], 2), sc.emptyRDD())],
    aggregate=lambda p, sc: p(range(5), 3).aggregate(["zero"], push, extend),
    tree_reduce=lambda p, sc: [p("abcdefghijklmnopq", k).treeReduce(add, d) for k in (5, 6, 20) for d in (1, 2, 4)],
    tree_aggregate=lambda p, sc: [r.treeAggregate([0], push, extend) for r in (p(range(9), 9), p([]), sc.emptyRDD())],
    tree_depth=lambda p, sc: p([1]).treeAggregate(0, add, add, 0),
    tree_reduce_nothing=lambda p, sc: p([]).treeReduce(add),
    reduce_by_key_locally=lambda p, sc: (p(PAIRS, 3).reduceByKeyLocally(add), p([]).reduceByKeyLocally(add)),
    extremes=lambda p, sc: [(r.max(), r.min(), r.max(len), r.min(key=len)) for r in [p(["bb", "c", "aa", "d"], 6)]],
    sum=lambda p, sc: [r.sum() for r in (p(FLOATS, 7), p([]), sc.emptyRDD(), p([Decimal("0.1")] * 3), p([True] * 3))],
    run_job=lambda p, sc: [sc.runJob(p(range(6), 3), lambda it: [sum(it)], which) for which in (None, [2, 0], [])],
)

# Statistics and samples.
each(
    stats=lambda p, sc: [r.stats() for r in (p(FLOATS, 4), p([]), p([1, NAN, 3]), p([7]), p([1, 2], 5))],
    stats_of_lopsided=lambda p, sc: [
        (a + b).stats() for a in [p(FLOATS, 1), p([0.3], 1)] for b in (p([9.1]), p(FLOATS))
    ],
    moments=lambda p, sc: [
        [float(f()) for f in (r.mean, r.variance, r.stdev, r.sampleVariance, r.sampleStdev)]
        for r in (p(FLOATS, 3), p([4]), p([]))
    ],
    stat_counter=lambda p, sc: [
        (
            [{k: float(v) for k, v in s.asDict(flag).items()} for flag in (False, True)],
            s.copy().merge(9),
            s.mergeStats(s),
        )
        for s in [p([1, 2, 4]).stats()]
    ],
    histogram_of_count=lambda p, sc: [
        p(values).histogram(n)
        for values in (FLOATS, range(11), [2, 2], [1, None, NAN, 4], [0.0, 9.0])
        for n in (1, 3, 5)
    ],
    histogram_of_edges=lambda p, sc: [
        p([*FLOATS, 0.3, None, NAN, INF, -1]).histogram(edges)
        for edges in ([0, 5, 10], (0, 1, 14), [0, 0.1, 0.2, 0.3, 0.4], [-INF, 3, INF])
    ],
    histogram_of_text=lambda p, sc: (
        p("abcx").histogram(1),
        p("abcx").histogram(["a", "c", "d"]),
        p([]).histogram([0, 1]),
    ),
    histogram_value_errors=lambda p, sc: [
        failed(lambda v=values, b=buckets: p(v).histogram(b), ValueError)
        for values, buckets in [
            ([], 2),
            ([1, INF], 2),
            *(([1], b) for b in (0, [], [1], [2, 1], [1, 1], [1, None], [NAN, 1])),
        ]
    ],
    histogram_type_errors=lambda p, sc: [
        failed(lambda b=buckets: p("ab").histogram(b), TypeError) for buckets in (2, 2.0, "ab", None)
    ],
    approximations=lambda p, sc: [
        (r.countApprox(9999), r.sumApprox(9999), r.meanApprox(9999), r.sumApprox(9999).low, r.countApproxDistinct())
        for r in (p([1, 2, 2, 3]), p([]))
    ],
    approximation_too_fine=lambda p, sc: p([1]).countApproxDistinct(1e-6),
    sample=lambda p, sc: [
        parts(p(range(20), 3).sample(again, fraction, seed))
        for again, fraction, seed in [(False, 0.4, 7), (False, 0, 1), (False, 1.5, 1), (True, 1.5, 0), (True, 0, -3)]
    ],
    sample_heavily=lambda p, sc: p(range(4)).sample(True, 30, 5).countByValue(),
    sample_negative=lambda p, sc: p([1]).sample(False, -0.1),
    sample_by_key=lambda p, sc: [
        p(OTHERS * 5).sampleByKey(r, {"a": 0.5, "c": 1, None: 0.2}, 3).collect() for r in (0, 1)
    ],
    sample_by_key_errors=lambda p, sc: (
        failed(lambda: p(OTHERS).sampleByKey(False, {"a": -1}), AssertionError),
        failed(p(OTHERS).sampleByKey(False, {"a": 1}).collect),
    ),
    random_split=lambda p, sc: [parts(r) for r in p(range(30), 3).randomSplit([1, 0, 2.5], 11)],
    random_split_errors=lambda p, sc: [
        failed(lambda w=w: p([1]).randomSplit(w), ValueError) for w in ([], [0], [-1, 2])
    ],
    take_sample=lambda p, sc: [
        p(range(300), 3).takeSample(r, n, 5)[:9] for r in (False, True) for n in (0, 4, 50, 400)
    ],
    take_sample_of_nothing=lambda p, sc: p([]).takeSample(True, 3),
    take_sample_negative=lambda p, sc: p([1]).takeSample(True, -1),
)


@case
def partitioned_alike(sc, folder):
    left, right = sc.parallelize(PAIRS, 2).partitionBy(3, by_length), sc.parallelize(OTHERS).partitionBy(3, by_length)
    kept = [left.mapValues(str), left.filter(bool), left.sample(False, 1, 1), left.map(tuple, True)]
    lost = [left.map(tuple), left.coalesce(3), left.partitionBy(3), left.partitionBy(2, by_length)]
    widths = [(rdd + right).getNumPartitions() for rdd in kept + lost]
    return widths, parts(left + right + left), parts(left + right + sc.parallelize([0], 1)), rows(left.join(right))


@case
def hashed_alike(sc, folder):
    totals = sc.parallelize(PAIRS, 3).reduceByKey(add)
    return rows(totals.join(totals.mapValues(str))), rows(totals + sc.emptyRDD() + totals), rows(totals.join(totals, 2))


@case
def partitioner(sc, folder):
    plain = sc.parallelize(PAIRS)
    placed = plain.partitionBy(3, by_length)
    found = placed.partitioner
    same = [found == rdd.partitioner for rdd in (placed.mapValues(str), plain.partitionBy(3), placed.map(tuple))]
    return plain.partitioner, found.numPartitions, found.partitionFunc is by_length, found(None), same


@case
def variables_in_a_loop(sc, folder):
    base, total, chained, cached, lazy = sc.parallelize([1], 1), sc.emptyRDD(), sc.parallelize([(0, 0)]), [], []
    for k in (1, 2, 3):
        total += base.map(lambda x: x * k)  # noqa: B023
        chained = chained.mapValues(lambda x: x * 10 + k).reduceByKey(add)  # noqa: B023
        cached.append(base.map(lambda x: x * k).cache())  # noqa: B023
        lazy.append(base.map(lambda x: x * k))  # noqa: B023
    return total.collect(), chained.collect(), [rdd.first() for rdd in cached + lazy]


@case
def rows_are_copies(sc, folder):
    given = [[1], [2]]
    rdd = sc.parallelize(given).cache()
    given[0].append("late")
    changed = rdd.map(lambda row: push(row, 0)).collect()
    rdd.collect()[0].append("mine")
    return changed, rdd.collect()


@case
def accumulators(sc, folder):
    count, total, plane = sc.accumulator(0), sc.accumulator(0.5), sc.accumulator(1j)
    rdd = sc.parallelize(range(6), 3).map(lambda x: count.add(1) or x)
    seen = [count.value, rdd.count(), rdd.sum(), count.value, rdd.take(1), count.value]
    rdd.foreach(total.add)
    rdd.foreachPartition(lambda it: (plane.add(x) for x in it))
    count.value = 100
    count += 1
    return seen, str(count), total.value, plane.value, failed(lambda: rdd.foreach(lambda x: count.value))


@case
def accumulator_without_param(sc, folder):
    return sc.accumulator([])


@case
def broadcasts(sc, folder):
    given = {"k": 1}
    shared = sc.broadcast(given)
    given["k"] = 2
    seen = [sc.parallelize([0]).map(lambda x: shared.value["k"]).collect()]
    shared.unpersist(True)
    seen.append(sc.parallelize([0]).map(lambda x: shared.value["k"]).collect())
    shared.destroy(True)
    return seen, failed(lambda: sc.parallelize([0]).map(lambda x: shared.value).collect())


@case
def caching(sc, folder):
    calls = sc.accumulator(0)
    rdd = sc.parallelize(range(6), 3).map(lambda x: calls.add(1) or x)
    seen = [rdd.is_cached, rdd.getStorageLevel(), rdd.cache() is rdd, rdd.is_cached, str(rdd.getStorageLevel())]
    seen += [rdd.first(), calls.value, rdd.sum(), rdd.map(str).count(), calls.value]
    level = type(rdd.getStorageLevel())
    seen += [failed(lambda: rdd.persist(level.DISK_ONLY)), rdd.unpersist(True).is_cached, rdd.count(), calls.value]
    return (
        seen,
        rdd.persist(level.OFF_HEAP).getStorageLevel(),
        {k: str(v) for k, v in sorted(vars(level).items()) if k.isupper()},
    )


@case
def checkpoints(sc, folder):
    sc.setCheckpointDir(str(folder))
    seen, calls = [], sc.accumulator(0)
    for method in ("checkpoint", "localCheckpoint"):
        rdd = sc.parallelize(PAIRS, 3).partitionBy(2, by_length).mapValues(lambda x: calls.add(1) or x)
        seen += [getattr(rdd, method)(), rdd.isCheckpointed(), rdd.isLocallyCheckpointed(), rdd.getCheckpointFile()]
        seen += [len(rdd.collect()), rdd.isCheckpointed(), rdd.getCheckpointFile() is None]
        calls.value = 0
        seen += [rdd.collect(), calls.value, parts(rdd), (rdd + rdd).getNumPartitions(), rdd.cleanShuffleDependencies()]
    return seen


@case
def identity(sc, folder):
    rdd = sc.parallelize([1])
    named = (rdd.name(), rdd.setName("n") is rdd, rdd.name(), rdd.map(str).name())
    return (
        named,
        rdd.id() == rdd.id() != rdd.map(str).id(),
        rdd.context is sc,
        type(rdd.toDebugString()),
        rdd.getResourceProfile(),
    )


@case
def text_splits(sc, folder):
    write(folder, a=TEXT)
    return [parts(sc.textFile(f"{folder}/a", least)) for least in (None, 1, 7)], sc.textFile(
        f"{folder}/a", 300
    ).collect()


@case
def text_split_counts(sc, folder):
    write(folder, a="x\r\n" * 40, b="", c="yy\n" * 7)
    return [[len(part) for part in parts(sc.textFile(f"{folder}/a,{folder}/b,{folder}/c", k))] for k in (1, 2, 9, 47)]


@case
def text_bytes(sc, folder):
    write(folder, a=b"ok\n\xff\xfebad\n\xe2\x82\n")
    return sc.textFile(f"{folder}/a").collect(), sc.textFile(f"{folder}/a", use_unicode=False).first()


@case
def text_paths(sc, folder):
    write(folder, d__a="1\n", d___hidden="2\n", d___dot_hidden="3\n", e__b_dot_log="4\n", e__c_dot_txt="5\n")
    patterns = ["d", "*", "*/*", "e/*.log", "e/{b,c}.*", "[de]/?", f"d,{folder}/d/a", "d/"]
    found = [sorted(sc.textFile(f"{folder}/{pattern}").collect()) for pattern in patterns]
    return found, [failed(sc.textFile(f"{folder}/{pattern}").collect) for pattern in ("none", "none*", "")]


@case
def text_is_listed_late(sc, folder):
    rdd = sc.textFile(f"file://{folder}/late")
    write(folder, late="here\n")
    return rdd.collect()


@case
def text_compressed(sc, folder):
    write(folder, a_dot_gz=gzip.compress(TEXT.encode()), b_dot_bz2=bz2.compress(b"p\nq\n"))
    return parts(sc.textFile(f"{folder}/a.gz", 4)), sc.textFile(f"{folder}/b.bz2").collect()


@case
def whole_files(sc, folder):
    write(folder, a=TEXT, b="", c_dot_gz=gzip.compress(b"packed\n", mtime=0))
    read = [sc.wholeTextFiles(str(folder)), sc.binaryFiles(str(folder)).mapValues(len)]
    return [sorted((url.replace(str(folder), ""), content) for url, content in rdd.collect()) for rdd in read]


@case
def binary_records(sc, folder):
    write(folder, a=bytes(range(9)))
    return sc.binaryRecords(f"{folder}/a", 3).collect(), failed(sc.binaryRecords(f"{folder}/a", 2).collect)


@case
def save_text(sc, folder):
    sc.parallelize(["é", b"b", 1, None, (1, "a"), "x\ny"], 8).saveAsTextFile(f"{folder}/t")
    sc.emptyRDD().saveAsTextFile(f"{folder}/e")
    sc.parallelize([1], 1).saveAsTextFile(f"{folder}/g", "org.apache.hadoop.io.compress.GzipCodec")
    files = {name: (folder / "t" / name).read_bytes() for name in visible(folder / "t")}
    again = failed(lambda: sc.parallelize([1]).saveAsTextFile(f"{folder}/t"))
    return files, visible(folder / "e"), visible(folder / "g"), sc.textFile(f"{folder}/g").collect(), again


@case
def save_pickles(sc, folder):
    sc.parallelize(PAIRS, 3).saveAsPickleFile(f"{folder}/p", 2)
    return visible(folder / "p"), rows(sc.pickleFile(f"{folder}/p"))


@case
def configuration(sc, folder):
    conf = type(sc.getConf())(False).set("a", True).setIfMissing("a", 2).setIfMissing("b", 2).setAll([("c", "3")])
    conf.setAppName("n").setMaster("m").setSparkHome("h").setExecutorEnv("K", "v").setExecutorEnv(pairs=[("L", "w")])
    read = conf.get("z"), conf.get("z", "d"), conf.contains("a"), sorted(conf.toDebugString().split("\n"))
    return sorted(conf.getAll()), read, failed(conf.setExecutorEnv, RuntimeError), sc.getConf().get("spark.master")
