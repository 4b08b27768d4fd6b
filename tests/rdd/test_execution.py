"""What runs, where and how often: stages, shuffles, held partitions, long lineages and errors."""

import gc
import random
import subprocess
import sys
import traceback
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass
from operator import add

import pyarrow as pa
import pytest

from dstream import DaskContext, SparkConf, StreamingContext
from tests.errors import raises


def stages(rdd):
    return rdd.ctx.engine.explain([rdd._dataset])


def counted(sc, rdd):
    calls = sc.accumulator(0)
    return calls, rdd.map(lambda row: calls.add(1) or row)


def test_narrow_steps_fuse_and_a_shuffle_combines_first(sc):
    totals = sc.parallelize(["a b"], 3).flatMap(str.split).keyBy(len).reduceByKey(add, 2).filter(bool)
    assert stages(totals) == [
        "stage 1 (3 tasks): parallelize -> flatMap(split) -> keyBy(len) -> reduceByKey(add) -> shuffle into 2",
        "stage 2 (2 tasks, after 1): reduceByKey(add) -> filter(bool)",
    ]


def test_pairs_that_are_already_placed_are_not_shuffled_again(sc):
    left, right = (sc.range(9).keyBy(key).reduceByKey(add, 3) for key in (abs, bool))
    joined = left.join(right).mapValues(sum).reduceByKey(add).groupByKey().mapValues(list)
    assert sum("shuffle" in stage for stage in stages(joined)) == 2
    assert sorted(joined.collect()) == [(0, [0]), (1, [37])]


@pytest.mark.parametrize("seed", range(8))
def test_random_pipelines_equal_plain_python(sc, seed):
    draw = random.Random(seed)
    keys = [None, "a", b"a", 1, 2.5, (1, None), ("a", (2,)), frozenset("x"), -(2**65)]

    def source():
        rows = [(draw.choice(keys), draw.randrange(9)) for _ in range(draw.choice([0, 3, 25]))]
        return sc.parallelize(rows, draw.randint(1, 4)), rows

    def totals(rows):
        found = defaultdict(int)
        for key, value in rows:
            found[key] += value
        return list(found.items())

    def step(rdd, rows, other, more, n):
        steps = [
            lambda: (rdd + other, rows + more),
            lambda: (rdd.reduceByKey(add, n), totals(rows)),
            lambda: (rdd.groupByKey(n, len_of).mapValues(sum), totals(rows)),
            lambda: (rdd.join(other).mapValues(sum), [(k, v + w) for k, v in rows for j, w in more if j == k]),
            lambda: (rdd.subtractByKey(other), [row for row in rows if row[0] not in dict(more)]),
            lambda: (rdd.map(lambda row: (keys[row[1] % 9], 1)), [(keys[v % 9], 1) for _, v in rows]),
            lambda: (rdd.distinct(), list(set(rows))),
            lambda: (draw.choice([rdd.partitionBy, rdd.coalesce, rdd.repartition])(n), rows),
            lambda: (rdd.sortBy(repr, numPartitions=n), rows),
            lambda: (draw.choice([rdd.cache, rdd.unpersist, lambda: rdd.localCheckpoint() or rdd])(), rows),
        ]
        return draw.choice(steps)()

    made = [source(), source(), (sc.emptyRDD(), [])]
    for _ in range(20):
        rdd, rows = step(*draw.choice(made[-4:]), *draw.choice(made), draw.randint(1, 4))
        assert Counter(got := rdd.collect()) == Counter(rows)
        assert rdd.take(4) == got[:4]
        made.append((rdd, rows) if len(rows) < 300 and rdd.getNumPartitions() < 12 else source())


def len_of(key):
    return len(repr(key))


def test_a_wide_shuffle_keeps_order_and_counts_once(anywhere):
    calls, rows = counted(anywhere, anywhere.range(500, numSlices=35))
    groups = rows.groupBy(lambda x: x % 50, 31).mapValues(list).collectAsMap()
    assert groups == {key: list(range(key, 500, 50)) for key in range(50)}
    assert calls.value == 500


@pytest.mark.slow
def test_a_wide_shuffle_in_a_batch_goes_through_files_and_leaves_none(client, tmp_path):
    seen = []
    with DaskContext(client) as sc, StreamingContext(sc, checkpoint=tmp_path) as ssc:
        stream = ssc.queueStream([sc.range(500, numSlices=35)])
        stream.foreachRDD(lambda rdd: seen.append(sorted(rdd.keyBy(lambda x: x % 2).reduceByKey(add, 31).take(2))))
        ssc.step()
    assert seen == [[(0, 62250), (1, 62500)]]
    assert not list(tmp_path.rglob("*.shuffle"))


def test_a_sort_spreads_skewed_input_evenly(sc):
    values = random.Random(0).sample(range(10**6), 20_000)
    ordered = (sc.parallelize(values[:19_000], 1) + sc.parallelize(values[19_000:], 7)).sortBy(abs, True, 4).glom()
    parts = ordered.collect()
    assert [value for part in parts for value in part] == sorted(values)
    assert all(3000 < len(part) < 7000 for part in parts)


def test_take_and_lookup_read_little(sc):
    calls, rows = counted(sc, sc.range(1000, numSlices=10))
    assert (rows.take(3), rows.isEmpty(), calls.value) == ([0, 1, 2], False, 4)
    placed = sc.range(100).keyBy(abs).partitionBy(10, abs).mapValues(lambda value: calls.add(1) or value)
    assert (placed.lookup(7), calls.value) == ([7], 14)


def test_an_action_in_rounds_shuffles_once_and_then_lets_go(anywhere):
    calls, rows = counted(anywhere, anywhere.range(6))
    placed = rows.keyBy(abs).partitionBy(6, abs)
    assert (list(placed.values().toLocalIterator()), calls.value) == (list(range(6)), 6)
    assert (placed.keys().take(9), calls.value) == (list(range(6)), 12)
    assert placed._dataset.held is None


@pytest.mark.parametrize("peek", [lambda rdd: rdd.first(), lambda rdd: rdd.lookup(0)])
def test_a_look_at_part_of_a_batch_repeats_none_of_its_work(sc, peek):
    calls, seen = sc.accumulator(0), []
    with StreamingContext(sc) as ssc:
        stream = ssc.queueStream([sc.range(12)]).map(lambda x: calls.add(1) or (x, x)).partitionBy(4, abs)
        stream.transform(lambda rdd: (peek(rdd), rdd)[1]).foreachRDD(lambda rdd: seen.append(rdd.count()))
        ssc.step()
    assert (seen, calls.value) == ([12], 12)


def test_take_reaches_through_a_shuffle_of_tables(sc):
    seen = []
    with StreamingContext(sc, partitions=3) as ssc:
        unique = ssc.tableStream([pa.table({"k": [1, 1, 2]})]).dropDuplicates("k").toDStream()
        unique.transform(lambda rdd: seen.extend(rdd.take(5)) or rdd).foreachRDD(lambda rdd: None)
        ssc.step()
    assert sorted(seen) == [(1,), (2,)]


def test_a_cache_fixes_what_is_random(anywhere):
    rdd = anywhere.range(20).map(lambda _: random.random()).cache()
    assert rdd.take(1) + rdd.collect()[1:] == rdd.collect() == rdd.map(abs).collect()


def test_a_sample_without_a_seed_is_the_same_each_time(sc):
    base = sc.range(200)
    sample, (train, test) = base.sample(True, 0.5), base.randomSplit([1, 1])
    assert sample.collect() == sample.map(abs).collect() != base.sample(True, 0.5).collect()
    assert sorted(train.collect() + test.collect()) == base.collect()


@pytest.mark.parametrize("method", ["checkpoint", "localCheckpoint"])
def test_a_checkpoint_frees_the_lineage(sc, tmp_path, method):
    sc.setCheckpointDir(tmp_path)
    rdd = sc.range(4).cache()
    source, rdd = weakref.ref(rdd._dataset), rdd.map(str)
    getattr(rdd, method)()
    assert rdd.first() == "0"
    gc.collect()
    assert source() is None
    assert rdd.unpersist().collect() == list("0123")


@pytest.mark.slow
def test_long_lineages(anywhere):
    deep = anywhere.range(3)
    for _ in range(2000):
        deep = deep.map(lambda x: x + 1)
    assert deep.collect() == [2000, 2001, 2002]


def test_long_chains_of_unions_and_shuffles(sc):
    wide, shuffled = sc.emptyRDD(), sc.parallelize([(0, 0)])
    for number in range(1500):
        wide += sc.parallelize([number], 1)
    for _ in range(300):
        shuffled = shuffled.map(lambda pair: (pair[0] + 1, 1)).reduceByKey(add)
    assert wide.coalesce(2).collect() == list(range(1500))
    assert shuffled.collect() == [(300, 1)]


@dataclass(frozen=True, eq=False)
class Caseless:
    text: str

    def __eq__(self, other):
        return self.text.lower() == other.text.lower()

    def __hash__(self):
        return hash(self.text.lower())


def test_keys_with_an_equality_of_their_own(sc):
    keys = sc.parallelize(map(Caseless, "aAbBc"), 5)
    assert keys.distinct().count() == keys.countApproxDistinct() == 3


def test_a_distinct_count_is_near(sc):
    assert sc.range(60_000).map(lambda x: x % 40_000).countApproxDistinct(0.02) == pytest.approx(40_000, rel=0.06)


def test_an_error_names_the_step_the_row_the_input_and_the_line(anywhere, tmp_path):
    def parse(text):
        return int(text)

    (tmp_path / "good").write_text("1\n")
    (tmp_path / "other").write_text("2\noops\n")
    rdd = anywhere.textFile(tmp_path).coalesce(1).map(str.strip).map(parse).keyBy(abs).reduceByKey(add, 2)
    with raises("USER_CODE_FAILED", r"map\(parse at test_execution.py:\d+\) failed on 'oops'.*/other") as caught:
        rdd.count()
    assert "return int(text)" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("use", [lambda rdd: rdd.count(), lambda rdd: rdd.context.range(1).collect()])
def test_an_action_inside_a_task_is_refused(anywhere, use):
    rdd = anywhere.range(2)
    with pytest.raises(Exception, match=r"inside a (task|function that runs on workers)"):
        rdd.map(lambda _: use(rdd)).collect()


def test_a_context_follows_its_configuration():
    conf = SparkConf().setMaster("local[3]").setAppName("named").set("spark.default.parallelism", 5)
    with DaskContext(conf=conf.set("dstream.retries", 7)) as sc:
        assert (sc.engine.executor.threads, sc.appName, sc.settings.retries) == (3, "named", 7)
        assert sc.range(1).getNumPartitions() == sc.range(1, numSlices=1).distinct().getNumPartitions() == 5
        assert DaskContext.getOrCreate() is sc
    sc.stop()
    with raises("INVALID_STATE"):
        sc.range(1).count()


SCRIPT = """
import sys
from dataclasses import dataclass
import shapes
from dstream import AccumulatorParam, DaskContext

@dataclass(frozen=True)
class Size:
    sides: int

class Seen(AccumulatorParam):
    def zero(self, value): return set()
    def addInPlace(self, ours, theirs): return ours | theirs

with DaskContext(sys.argv[1], pyFiles=["library/added_by_test.py"]) as sc:
    import added_by_test
    seen, names = sc.accumulator(set(), Seen()), sc.broadcast({Size(3): shapes.Shape("triangle")})
    sizes = sc.parallelize([Size(3), Size(4), Size(3)]).map(lambda size: seen.add({size}) or size)
    sizes.keyBy(names.value.get).groupByKey().mapValues(len).saveAsPickleFile("saved")
    counts = sc.pickleFile("saved").mapValues(added_by_test.double).aggregateByKey(Size(0), shapes.grow, shapes.grow)
    print(sorted(counts.collect(), key=str), seen.value == {Size(3), Size(4)})
    print(sizes.map(lambda size: isinstance(names.value.get(size), shapes.Shape)).collect())
"""
SHAPES = """
import typing
class Shape(typing.NamedTuple):
    name: str
def grow(size, by): return type(size)(size.sides + by)
"""


@pytest.mark.slow
def test_a_scripts_classes_and_modules_reach_a_cluster(client, tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "added_by_test.py").write_text("def double(n): return 2 * n")
    (tmp_path / "shapes.py").write_text(SHAPES)
    (tmp_path / "job.py").write_text(SCRIPT)
    command = [sys.executable, "job.py", client.scheduler.address]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == [
        "[(None, Size(sides=2)), (Shape(name='triangle'), Size(sides=4))] True",
        "[True, False, True]",
    ], done.stderr
