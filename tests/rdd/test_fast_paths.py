"""Fused loops, counting in Arrow and shuffles of columns, against nested generators that call every function."""

import functools
import operator
import random
import sys

import pyarrow as pa
import pytest

from dstream import DaskContext, StreamingContext
from dstream.core.errors import UserCodeError
from dstream.core.task import Task
from dstream.dataset import text
from dstream.dataset.counts import Counts
from dstream.dataset.rdd import bytecode, loops, tally
from dstream.dataset.rdd.placement import portable_hash
from dstream.dataset.text import Text

COMMON, WEIGHTS, LIMIT = {"a", "the"}, {"a": 2, "b": 0.5, "7": 2**70}, 2
WORDS = ["a", "A", "b", "the", "7", "07", "-3", "nan", "1.0", "1", "", "ΟΔΟΣ", "İ", "ß", "é", "😀", "\0", "a:b"]
GAPS = [" ", " ", " ", "  ", ",", "::", ":::", "\t", "\x1f", "\xa0", "\u2003", "\x85"]

LOOPS = {
    "map": loops.mapped,
    "flatMap": loops.flattened,
    "filter": loops.filtered,
    "keyBy": loops.keyed,
    "mapValues": loops.values_mapped,
    "flatMapValues": loops.values_flattened,
}
MEANINGS = {
    "map": lambda fn, row: [fn(row)],
    "flatMap": lambda fn, row: fn(row),
    "filter": lambda fn, row: [row] if fn(row) else [],
    "keyBy": lambda fn, row: [(fn(row), row)],
    "mapValues": lambda fn, row: [(row[0], fn(row[1]))],
    "flatMapValues": lambda fn, row: ((row[0], item) for item in fn(row[1])),
}

ON_TEXT = [
    ("map", str.lower),
    ("map", lambda s: s.upper()),
    ("map", lambda s: s.strip(":a ")[:3]),
    ("map", lambda s: f"{s:>3}!" if len(s) < LIMIT else s),
    ("map", lambda s: s + "\ud800"),
    ("map", lambda s: s[0]),
    ("map", lambda s: s or None),
    ("map", lambda s: s.split(":") if s == "a:b" else s),
    ("map", len),
    ("map", int),
    ("filter", bool),
    ("filter", lambda s: s not in COMMON),
    ("filter", lambda s: "7" in s or not s.startswith(("a", "b"))),
    ("filter", lambda s: False),
    ("filter", str.split),
    ("flatMap", lambda s: s.split(":")),
]
CUTS = [
    [],
    [("flatMap", str.split)],
    [("flatMap", lambda s: s.split())],
    [("flatMap", lambda s: s.split(" "))],
    [("flatMap", lambda s: s.lower().split("::"))],
    [("flatMap", lambda s: s.split("\xa0"))],
    [("flatMap", lambda s: s.split(" ", 1))],
    [("flatMap", lambda s: s.split(""))],
    [("flatMap", lambda s: s.split(" ")[0])],
    [("map", lambda s: s.split(" ")[0])],
    [("map", lambda s: s.split(" ")[1].lower())],
    [("map", lambda s: s.split(",")[-1])],
    [("map", lambda s: s.split()[-2])],
    [("map", str.split), ("map", lambda fields: fields[0])],
    [("map", lambda s: s.split(" ")), ("flatMap", lambda fields: fields)],
]
PAIRINGS = [
    *[lambda w: (w, 1)] * 8,
    lambda w: (w, True),
    lambda w: (w, 1.0),
    lambda w: (w, -3),
    lambda w: (w, 0.1),
    lambda w: (w, 9223372036854775807),
    lambda w: [w, 1],
    lambda w: (w, 1, 1),
    lambda w: (w.lower(), 1),
    lambda w: (w.split(":"), 1),
    lambda w: ((w[:1], len(w)), len(w)),
    lambda w: (w, WEIGHTS.get(w, 1)),
    lambda w: ((float(w) if w in ("nan", "1.0") else len(w),), 1),
    lambda w: (float(w) if w in ("nan", "1.0") else w == "a" or len(w), 1),
]
MERGES = [operator.add, operator.add, lambda a, b: a + b, lambda a, b: b + a, lambda a, b: a - b, max]


class Failed(Exception):
    pass


def plain(steps, rows):
    def through(name, meaning, fn, rows):
        for row in rows:
            try:
                yield from meaning(fn, row)
            except Exception as error:
                raise Failed(name, row, error) from None

    for at, (method, fn) in enumerate(steps):
        rows = through(f"{method}{at}", MEANINGS[method], fn, rows)
    return rows


def plain_totals(pairs, merge):
    totals = {}
    for pair in pairs:
        try:
            key, value = pair
            totals[key] = merge(totals[key], value) if key in totals else value
        except Exception as error:
            raise Failed("merge", pair, error) from None
    return totals.items()


def fused(task, steps, rows):
    for at, (method, fn) in enumerate(steps):
        rows = LOOPS[method](task, f"{method}{at}", 0, rows, fn)
    return rows


def assert_alike(wanted, got, origin=lambda: ""):
    """Two ways to get rows. `repr` tells 1 from 1.0 and True."""
    try:
        rows = list(wanted())
    except Failed as failure:
        name, row, error = failure.args
        with pytest.raises(UserCodeError) as caught:
            list(got())
        assert str(caught.value).startswith(f"step {name} failed on ")
        assert len(repr(row)) > 20 or f" on {row!r}" in str(caught.value)
        assert str(caught.value).endswith(f"{origin()}: {type(error).__name__}: {error}")
        assert "fusion.py" not in caught.value.trace
    else:
        assert repr(list(got())) == repr(rows)


def check_text(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(text, "_BLOCK_ROWS", draw.choice([3, 100]))
    monkeypatch.setattr(tally, "_ROUND_BYTES", draw.choice([1, 400, 1 << 20]))
    monkeypatch.setattr(tally, "_MOST_DISTINCT", draw.choice([0.75, 1, 1, 1]))
    files = []
    for _ in range(draw.randrange(5)):  # Each has words of its own, so a surprise may come late.
        words, gaps, least = draw.sample(WORDS, 4), [" ", *draw.sample(GAPS, 2)], draw.choice([0, 3, 3])
        sizes = [draw.randint(least, 6) for _ in range(draw.randrange(12))]
        lines = ["".join(draw.choice(words) + draw.choice(gaps) for _ in range(size)) for size in sizes]
        files.append([line[: draw.choice([-1, None])] for line in lines])
    steps = [*draw.sample(ON_TEXT, draw.choice([0, 0, 1])), *draw.choice(CUTS)]
    steps += [*draw.sample(ON_TEXT, draw.choice([0, 0, 1, 2])), ("map", draw.choice(PAIRINGS))]
    merge, kind = draw.choice(MERGES), draw.choice([pa.string(), pa.large_string()])
    task, other = Task("fast"), Task("plain")

    def read(task):
        for at, lines in enumerate(files):
            task.origin = f"file{at}"
            yield pa.array(lines, kind)

    assert_alike(
        lambda: plain_totals(plain(steps, (line for lines in read(other) for line in lines.to_pylist())), merge),
        lambda: loops.combined(task, "merge", 0, fused(task, steps, Text(read(task))), merge),
        lambda: f" (input: {other.origin})",
    )


@pytest.mark.parametrize("seeds", [range(1500), pytest.param(range(1500, 10_000), marks=pytest.mark.slow)], ids=str)
def test_sums_over_text_are_those_of_the_plain_loop(seeds, monkeypatch):
    endings = set()

    def watched(chain):
        counted, rest = tally.tally(chain)
        endings.add((type(counted) is Counts, bool(list(counted)), rest is None))
        return counted, rest

    monkeypatch.setattr(loops, "tally", watched)
    for seed in seeds:
        try:
            check_text(seed, monkeypatch)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    assert endings >= {(in_arrow, True, whole) for in_arrow in (True, False) for whole in (True, False)}


def check_calls(seed):
    draw = random.Random(seed)
    methods, fails_at = draw.choices(list(LOOPS), k=draw.randrange(16)), draw.choice([None, draw.randrange(60)])
    ending, logs = draw.choice(["rows", "first", "combined", "grouped"]), ([], [])

    def functions(log):
        def call(at, method, row):
            log.append((at, row))
            if len(log) == fails_at:
                raise KeyError(at)
            number = len(log) % 5
            if method.startswith("flat"):
                return [(number, 1), (2, at)][:number] if at % 2 else (call(at, "map", n) for n in range(number % 3))
            return number if method == "filter" else (number, at)

        steps = [(method, functools.partial(call, at, method)) for at, method in enumerate(methods)]
        return steps, (call(-1, "map", n) for n in range(6) if not fails_at), lambda a, b: call(-2, "map", (a, b))

    def run(log, is_fused):
        task, (steps, rows, merge) = Task("calls"), functions(log)
        rows = [(n % 2, n) for n in range(6)] if fails_at else rows
        rows = fused(task, steps, rows) if is_fused else plain(steps, rows)
        if ending == "combined":
            return loops.combined(task, "merge", 0, rows, merge) if is_fused else plain_totals(rows, merge)
        if ending == "grouped" and is_fused:
            return loops.grouped(task, "merge", 0, rows)
        if ending == "grouped":
            return plain_totals(((key, [value]) for key, value in rows), operator.add)
        return [next(iter(rows), None)] if ending == "first" else rows

    assert_alike(lambda: run(logs[0], False), lambda: run(logs[1], True))
    assert logs[0] == logs[1]


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_a_fused_loop_makes_the_same_calls_in_the_same_order(first):
    for seed in range(first, first + 100):
        check_calls(seed)


def test_arrow_and_python_agree_on_what_is_blank():
    characters = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
    lines = [character + "a" + character + "b" + character for character in characters[:0x3100]]
    lines.append("a".join(characters))
    pieces = tally._pieces(tally._Plan((), bytecode.Method("split"), None, ()), pa.array(lines))
    assert pieces.to_pylist() == [word for line in lines for word in line.split()]


def test_the_usual_functions_are_understood_on_this_python():
    assert all(bytecode.is_pure(fn) for _, fn in [*ON_TEXT, *(step for cut in CUTS for step in cut)])
    assert [fn for fn in PAIRINGS if not bytecode.is_pure(fn)] == [PAIRINGS[13]]
    assert [bytecode.adds(fn) for fn in MERGES] == [True] * 4 + [False] * 2
    assert bytecode.operations(lambda s: (s.strip().split(",")[-1], 1)) == (
        ("strip", ()),
        ("split", (",",)),
        (-1,),
        (1,),
    )


def test_a_function_that_could_show_how_often_it_is_called_is_not_pure():
    seen, count, objects, nested = [], 0, [object()], {"a": [1]}

    class Loud(str):
        def lower(self):
            seen.append(self)

    loud = Loud()

    def grows(row):
        alias = seen
        alias += row

    def counts(row):
        nonlocal count
        count += 1

    def stores(row):
        WEIGHTS[row] = 1

    def imports(row):
        import os  # noqa: F401

    functions = [grows, counts, stores, imports, print, id, seen.append, loud.lower, Loud.lower, functools.partial(len)]
    functions += [
        lambda row: seen.append(row),
        lambda row: seen.pop(),
        lambda row: random.random(),
        lambda row: id(row),
    ]
    functions += [
        lambda row: loud.lower(),
        lambda row: row in objects,
        lambda row: nested.get(row),
        lambda row: (yield),
    ]
    functions += [lambda row: row is LIMIT, lambda row, log=loud: log.lower(), lambda row: row.encode("rot13")]
    functions += [lambda row: unset, lambda row: print(row), eval("lambda row: len(row)", {"len": print})]  # noqa: F821
    assert [fn for fn in functions if bytecode.is_pure(fn)] == []


class Word(str):
    pass


ODD_VALUES = [("w1", 1), ("w1", 2**62), ("w1", -(2**63)), ("w1", 2**80), ("w1", 0.5), ("x", True)]


@pytest.mark.parametrize("odd", [*ODD_VALUES, ("\ud800", 1), (7, 1), (Word("x"), 1), (None, 1)], ids=ascii)
@pytest.mark.parametrize("merge", [operator.add, operator.sub])
def test_a_shuffle_of_columns_keeps_values_types_order_and_places(sc, odd, merge):
    parts = [[(f"w{n * step % 900}", n) for n in range(800)] + [odd] * (step > 1) for step in (1, 7, 11)] + [[]]
    pairs = sc.parallelize(parts, 4).flatMap(iter).reduceByKey(merge, 2).glom().collect()
    wanted = plain_totals((pair for part in parts for pair in plain_totals(part, merge)), merge)
    places = [[pair for pair in wanted if portable_hash(pair[0]) % 2 == index] for index in range(2)]
    assert pairs == places
    assert [[*map(type, pair)] for part in pairs for pair in part] == [[*map(type, p)] for ps in places for p in ps]


@pytest.mark.parametrize("source", ["textFile", "textFileStream"])
def test_a_stream_counts_words_without_making_them_python_objects(master, source, tmp_path, monkeypatch):
    lines = [f"w{n % 700} the w{n % 3} the" for n in range(3000)]
    (tmp_path / "in").mkdir()
    for name in "ab":
        (tmp_path / "in" / name).write_text("\n".join(lines) + "\n")
    monkeypatch.setattr(Text, "__iter__", None)
    got = []
    with StreamingContext(DaskContext(master), 1, checkpoint=tmp_path / "checkpoint") as ssc:
        rdd = ssc.sparkContext.textFile(tmp_path / "in")
        stream = ssc.queueStream([rdd]) if source == "textFile" else ssc.textFileStream(tmp_path / "in")
        counts = stream.named("lines").flatMap(lambda line: line.split(" ")).countByValue()
        counts.updateStateByKey(lambda new, old: sum(new) + (old or 0)).foreachRDD(lambda r: got.extend(r.collect()))
        assert ssc.step().rows_in == {"lines": 6000}
    assert sorted(got) == sorted(plain_totals(((w, 2) for line in lines for w in line.split()), operator.add))


def test_a_function_with_effects_sees_every_word(anywhere, tmp_path):
    (tmp_path / "words").write_text("a a b\n" * 500)
    calls = anywhere.accumulator(0)
    pairs = anywhere.textFile(tmp_path / "words").flatMap(str.split).map(lambda word: calls.add(1) or (word, 1))
    assert (pairs.reduceByKey(operator.add).collectAsMap(), calls.value) == ({"a": 1000, "b": 500}, 1500)
