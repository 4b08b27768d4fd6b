"""Fused loops and shuffles of columns, against nested generators that call every function."""

import functools
import operator
import random

import pytest

from dstream.core.task import Task
from dstream.rdd import bytecode, loops
from dstream.rdd.loops import Kind
from dstream.rdd.placement import portable_hash
from tests.errors import raises

LOOPS = {
    "map": Kind.MAP,
    "flatMap": Kind.FLAT_MAP,
    "filter": Kind.FILTER,
    "keyBy": Kind.KEY_BY,
    "mapValues": Kind.MAP_VALUES,
    "flatMapValues": Kind.FLAT_MAP_VALUES,
}
MEANINGS = {
    "map": lambda fn, row: [fn(row)],
    "flatMap": lambda fn, row: fn(row),
    "filter": lambda fn, row: [row] if fn(row) else [],
    "keyBy": lambda fn, row: [(fn(row), row)],
    "mapValues": lambda fn, row: [(row[0], fn(row[1]))],
    "flatMapValues": lambda fn, row: ((row[0], item) for item in fn(row[1])),
}

ROWS = ["a", "b", "", 1, 1.0, True, 0, -0.0, None, (1, "a"), (1.0, "a"), float("nan"), 2**70, ["unhashable"]]
PAIRINGS = [
    lambda row: (row, 1),
    lambda row: (row, -3),
    lambda row: (row, 9223372036854775807),
    lambda row: (row, True),
    lambda row: (row, -0.0),
    lambda row: (row, "x"),
    lambda row: (row, None),
    lambda row: [row, 1],
    lambda row: (1, row),
    lambda row: (row, 1, 1),
    lambda row, other: (row, 1),
    lambda row, *, other: (row, 1),
    lambda other=0, row=5: (row, 1),
]
MERGES = [operator.add, lambda a, b: a + b, lambda a, b: b + a, lambda a, b: a - b, lambda a, b, c: a + b, max]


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


def assert_alike(wanted, got):
    """Two ways to get rows. `repr` tells 1 from 1.0 and True."""
    try:
        rows = list(wanted())
    except Failed as failure:
        name, row, error = failure.args
        with raises("USER_CODE_FAILED") as caught:
            list(got())
        assert str(caught.value).startswith(f"step {name} failed on ")
        assert len(repr(row)) > 20 or f" on {row!r}" in str(caught.value)
        assert str(caught.value).endswith(f": {type(error).__name__}: {error}")
        assert "loops.py" not in caught.value.trace
    else:
        assert repr(list(got())) == repr(rows)


@pytest.mark.parametrize("spec", range(len(PAIRINGS)))
def test_functions_that_are_done_in_place_give_what_calling_them_does(spec):
    def check(seed):
        draw, task = random.Random(seed), Task("sums")
        rows, merge = draw.choices(ROWS, k=draw.randrange(14)), draw.choice(MERGES)
        steps = [*[("filter", lambda row: row != "b")] * draw.randrange(8), ("map", PAIRINGS[spec])]
        assert_alike(lambda: plain(steps, rows), lambda: fused(task, steps, rows))
        assert_alike(
            lambda: plain_totals(plain(steps, rows), merge),
            lambda: loops.combined(task, "merge", 0, fused(task, steps, rows), merge),
        )

    for seed in range(100):
        check(seed)


def test_a_combiner_that_starts_its_own_totals_is_not_a_count(sc):
    pairs = sc.parallelize("aab", 1).map(lambda row: (row, 1))
    assert pairs.foldByKey(10, operator.add).collect() == [("a", 12), ("b", 11)]


def test_the_usual_shapes_are_recognised_on_this_python():
    assert [bool(bytecode.paired_with(fn)) for fn in PAIRINGS] == [True] * 7 + [False] * 6
    assert [bytecode.adds(fn) for fn in MERGES] == [True] * 2 + [False] * 4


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


class Word(str):
    pass


@pytest.mark.parametrize("odd", [("w1", 2**80), ("x", True), ("\ud800", 1), (7, 1), (Word("x"), 1)], ids=ascii)
@pytest.mark.parametrize("merge", [operator.add, operator.sub])
def test_a_shuffle_of_columns_keeps_values_types_order_and_places(sc, odd, merge):
    parts = [[(f"w{n * step % 900}", n) for n in range(800)] + [odd] * (step > 1) for step in (1, 7, 11)] + [[]]
    pairs = sc.parallelize(parts, 4).flatMap(iter).reduceByKey(merge, 2).glom().collect()
    wanted = plain_totals((pair for part in parts for pair in plain_totals(part, merge)), merge)
    places = [[pair for pair in wanted if portable_hash(pair[0]) % 2 == index] for index in range(2)]
    assert pairs == places
    assert [[*map(type, pair)] for part in pairs for pair in part] == [[*map(type, p)] for ps in places for p in ps]


def test_a_function_with_effects_sees_every_word(anywhere, tmp_path):
    (tmp_path / "words").write_text("a a b\n" * 500)
    calls = anywhere.accumulator(0)
    pairs = anywhere.textFile(tmp_path / "words").flatMap(str.split).map(lambda word: calls.add(1) or (word, 1))
    assert (pairs.reduceByKey(operator.add).collectAsMap(), calls.value) == ({"a": 1000, "b": 500}, 1500)
