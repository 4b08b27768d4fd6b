"""Unnamed steps that differ only in the values that their functions use each keep their own state, or are refused."""

import dataclasses
import functools
import hashlib
import operator
import os
import re
import subprocess
import sys
import textwrap
import threading
import uuid

import numpy as np
import pandas as pd
import pytest

from dstream import StreamingContext
from dstream.checkpoint.log import Log
from dstream.core import launch
from dstream.core.storage import Storage
from dstream.execution.functions import code_fingerprint
from dstream.graph.names import record, traits_like
from tests.errors import raises

LINES = ["ERROR"] + ["INFO"] * 100
COUNTS = {"ERROR": 1, "INFO": 100}


def total(new, old):
    return sum(new) + (old or 0)


@dataclasses.dataclass
class Wanted:
    level: str

    def __call__(self, line):
        return line == self.level

    def check(self, line):
        return line == self.level


class Slotted:
    __slots__ = ("level",)

    def __call__(self, line):
        return line == self.level


def slotted(level):
    made = Slotted()
    made.level = level
    return made


def of_class(level):
    class Check:
        wanted = level

        def __call__(self, line):
            return line == self.wanted

    return Check()


def of_global(level):
    return type(is_level)(is_level.__code__, {"LEVEL": level, "__name__": "__main__"})


LEVEL = None


def is_level(line):
    return line == LEVEL


def holding(value, check):
    return lambda line: check(value, line)


def with_attribute(level):
    def check(line):
        return line == check.level

    check.level = level
    return check


def first_of(level):
    return dict.fromkeys([level, *COUNTS])


FILTERS = {
    "function attribute": with_attribute,
    "order of a dict": lambda level: holding(first_of(level), lambda rules, line: line == next(iter(rules))),
    "order of a dict in a list": lambda level: holding(
        [{(key,): 0 for key in first_of(level)}], lambda rules, line: (line,) == next(iter(rules[0]))
    ),
    "partial": lambda level: functools.partial(str.__eq__, level),
    "partial keyword": lambda level: functools.partial(lambda line, to: line == to, to=level),
    "set": lambda level: holding({level, "FATAL"}, operator.contains),
    "literal set": lambda level: (
        (lambda x: x in {"ERROR", "E"}) if level == "ERROR" else (lambda x: x in {"INFO", "I"})
    ),
    "list": lambda level: holding([level], operator.contains),
    "nested dict": lambda level: holding({"by": {1: (level,)}}, lambda rules, line: line in rules["by"][1]),
    "default": lambda level: lambda line, levels=(level,): line in levels,
    "keyword default": lambda level: lambda line, *, level=level: line == level,
    "global": of_global,
    "a word called token": lambda token: lambda line: line == token,
    "callable object": Wanted,
    "bound method": lambda level: Wanted(level).check,
    "slots": slotted,
    "class attribute": of_class,
    "built-in method": lambda level: frozenset([level]).__contains__,
    "pattern": lambda level: re.compile(level).match,
    "methodcaller": lambda level: operator.methodcaller("startswith", level),
    "inner function": lambda level: holding(lambda line: line == level, lambda inner, line: inner(line)),
    "array": lambda level: holding(np.array([level]), operator.contains),
    "frame": lambda level: holding(pd.DataFrame({"a": [level]}), lambda frame, line: line in set(frame.a)),
    "bytes": lambda level: holding(level.encode(), lambda wanted, line: line.encode() == wanted),
    "no source": lambda level: eval(f"lambda line: line == {level!r}", {}),
}


def counts(path, levels, make, names=None, keep=lambda pairs: pairs.updateStateByKey(total), sinks=False):
    """Only the first run has input, so later ones show what each step was given back."""
    seen = {}
    with StreamingContext(checkpoint=path / "ckpt") as ssc:
        lines = ssc.queueStream([LINES])
        for level in levels:
            kept = keep(lines.filter(make(level)).map(lambda _: ("n", 1)))
            if names:
                kept.named(names[level])
            if sinks:
                kept.saveAsTextFiles(path / level)
            kept.foreachRDD(functools.partial(lambda level, rdd: seen.update({level: rdd.values().sum()}), level))
        ssc.step()
    return seen


@pytest.mark.parametrize("make", FILTERS.values(), ids=FILTERS)
@pytest.mark.slow
def test_reordered_steps_keep_their_state(tmp_path, make):
    for levels in (["ERROR", "INFO"], ["INFO", "ERROR"]):
        assert counts(tmp_path, levels, make) == COUNTS


def test_steps_may_be_added_before_and_between_others(tmp_path):
    counts(tmp_path, ["INFO"], Wanted)
    assert counts(tmp_path, ["WARN", "INFO"], Wanted) == {"WARN": 0, "INFO": 100}
    assert counts(tmp_path, ["INFO", "DEBUG", "WARN"], Wanted) == {"WARN": 0, "DEBUG": 0, "INFO": 100}


def test_an_edit_of_the_function_that_they_share_leaves_them_apart(tmp_path):
    counts(tmp_path, ["ERROR", "INFO"], Wanted)
    edited = operator.methodcaller("updateStateByKey", lambda new, old: (old or 0) + len(new))
    assert counts(tmp_path, ["INFO", "ERROR"], Wanted, keep=edited) == COUNTS


def test_values_that_change_at_every_run_stop_nothing(tmp_path):
    def make(level):
        return holding((uuid.uuid4().hex, np.random.random()), lambda _, line: line == level)

    assert counts(tmp_path, ["ERROR", "INFO"], make) == counts(tmp_path, ["INFO", "ERROR"], make) == COUNTS
    assert counts(tmp_path / "one", ["INFO"], make) == counts(tmp_path / "one", ["INFO"], make) == {"INFO": 100}


def from_elsewhere(levels):
    """Filters that capture their place in the loop, and text that is not in this file."""

    def make(level):
        place, wanted = levels.index(level), level[::-1].lower()
        return lambda line, place=place: line[::-1].lower() == wanted

    return make


def test_a_place_in_a_loop_does_not_stand_for_the_value_at_that_place(tmp_path):
    for path, first in ((tmp_path / "reordered", ["ERROR", "INFO"]), (tmp_path / "added", ["ERROR"])):
        counts(path, first, from_elsewhere(first))
        with raises("AMBIGUOUS_STATE"):
            counts(path, ["INFO", "ERROR"], from_elsewhere(["INFO", "ERROR"]))


def by_password(level):
    password = level * 2
    return lambda line: line * 2 == password


class Unreadable:
    def __init__(self, level):
        self._level, self._lock = level, threading.Lock()

    def __reduce_ex__(self, protocol):
        raise TypeError("cannot be pickled")

    def __call__(self, line):
        return line == self._level


KEEPS = {
    "updateStateByKey": lambda pairs: pairs.updateStateByKey(total),
    "two saved steps": lambda pairs: pairs.reduceByKeyAndWindow(operator.add, operator.sub, 3600),
}


@pytest.mark.parametrize("keep", KEEPS.values(), ids=KEEPS)
@pytest.mark.parametrize("make", [by_password, Unreadable])
def test_steps_that_cannot_be_told_apart_are_refused_until_named(tmp_path, make, keep):
    counts(tmp_path, ["ERROR", "INFO"], make, keep=keep)
    with raises("AMBIGUOUS_STATE") as refusal:
        counts(tmp_path, ["INFO", "ERROR"], make, keep=keep)
    names = dict(zip(["ERROR", "INFO"], re.findall(r'\.named\("(.*?)"\)', str(refusal.value)), strict=True))
    for levels in (["INFO", "ERROR"], ["ERROR", "INFO"]):
        assert counts(tmp_path, levels, make, names, keep) == COUNTS


@pytest.mark.parametrize("keep", KEEPS.values(), ids=KEEPS)
def test_a_step_that_replaces_its_twin_gets_its_state_only_by_name(tmp_path, keep):
    counts(tmp_path, ["ERROR", "INFO"], Wanted, keep=keep)
    with raises("AMBIGUOUS_STATE", r"number 1 of 2 .* with level='WARN'") as refusal:
        counts(tmp_path, ["WARN", "ERROR"], Wanted, keep=keep)
    [name] = re.findall(r'\.named\("(.*?)"\)', str(refusal.value))
    names = {"WARN": name, "ERROR": "errors"}
    assert counts(tmp_path, ["WARN", "ERROR"], Wanted, names, keep) == {"WARN": 100, "ERROR": 1}


def test_a_step_that_replaces_its_twin_starts_afresh_after_a_reset(tmp_path, monkeypatch):
    counts(tmp_path, ["ERROR", "INFO"], Wanted)
    monkeypatch.setattr(launch, "current", dataclasses.replace(launch.current, resets=("updateStateByKey-2",)))
    assert counts(tmp_path, ["WARN", "ERROR"], Wanted) == {"WARN": 0, "ERROR": 1}


def test_the_order_of_dicts_that_differ_anyway_may_change(tmp_path):
    def make(level):
        keys = [level, "FATAL"][:: -1 if level == turned else 1]
        return holding(dict.fromkeys(keys), operator.contains)

    for turned in ("ERROR", None, "INFO"):  # noqa: B007
        assert counts(tmp_path, ["ERROR", "INFO"], make) == COUNTS


def test_a_refusal_tells_steps_apart_and_shows_no_secret(tmp_path):
    counts(tmp_path, ["ERROR", "INFO"], by_password)
    with raises("AMBIGUOUS_STATE", r"number 1 of 2 .*its own password.*number 2 of 2") as refusal:
        counts(tmp_path, ["INFO", "ERROR"], by_password)
    assert "INFO" not in str(refusal.value)


@pytest.mark.parametrize("keep", KEEPS.values(), ids=KEEPS)
def test_a_checkpoint_that_knows_only_bytecode(tmp_path, monkeypatch, keep):
    def as_format_2(graph, node, value):
        saved = record(graph, node, value)
        return dataclasses.replace(saved, traits=traits_like(graph, node, dataclasses.replace(saved, traits=[])))

    with monkeypatch.context() as earlier:
        earlier.setattr("dstream.driver.driver.record", as_format_2)
        counts(tmp_path / "plain", ["ERROR", "INFO"], FILTERS["a word called token"], keep=keep)
        counts(tmp_path / "sinks", ["ERROR", "INFO"], Wanted, keep=keep, sinks=True)
        counts(tmp_path, ["ERROR", "INFO"], Wanted, keep=keep)
    assert counts(tmp_path / "plain", ["INFO", "ERROR"], FILTERS["a word called token"], keep=keep) == COUNTS
    assert counts(tmp_path / "sinks", ["INFO", "ERROR"], Wanted, keep=keep, sinks=True) == COUNTS
    with raises("AMBIGUOUS_STATE") as refusal:
        counts(tmp_path, ["INFO", "ERROR"], Wanted, keep=keep)
    names = dict(zip(["ERROR", "INFO"], re.findall(r'\.named\("(.*?)"\)', str(refusal.value)), strict=True))
    assert counts(tmp_path, ["INFO", "ERROR"], Wanted, names, keep) == COUNTS


def test_a_sink_of_its_own_tells_a_step_apart(tmp_path):
    for levels in (["ERROR", "INFO"], ["INFO", "ERROR"], ["INFO", "ERROR"], ["ERROR", "INFO"]):
        assert counts(tmp_path, levels, by_password, sinks=True) == COUNTS


def test_twins_that_come_before_do_not_lend_their_order(tmp_path):
    def run(levels):
        with StreamingContext(checkpoint=tmp_path) as ssc:
            lines = ssc.queueStream([LINES])
            for level in levels:
                lines.window(2).filter(by_password(level)).countByValue().updateStateByKey(total).pprint()
            ssc.step()

    run(["ERROR", "INFO"])
    with raises("AMBIGUOUS_STATE"):
        run(["INFO", "ERROR"])


def test_a_name_also_settles_the_steps_that_follow(tmp_path):
    def keep(pairs):
        return pairs.updateStateByKey(total).named(names.pop()).window(3600)

    for levels in (["ERROR", "INFO"], ["INFO", "ERROR"]):
        names = levels[::-1]
        seen = counts(tmp_path, levels, by_password, keep=keep)
    assert seen == {"ERROR": 2, "INFO": 200}


def test_steps_that_are_the_same_in_everything_resume(tmp_path):
    for _ in range(2):
        assert counts(tmp_path, ["one", "other"], lambda _: Wanted("INFO")) == {"one": 100, "other": 100}


def test_a_commit_has_no_trace_of_a_secret_that_steps_share(tmp_path):
    def traits(name):
        text = hashlib.md5(name.encode()).hexdigest()
        counts(tmp_path / name, ["ERROR", "INFO"], lambda level: lambda line, extra=text: line == level)
        return [step.traits for step in Log(Storage(tmp_path / name / "ckpt")).newest().steps.values()]

    assert traits("one") == traits("other")


class Counter:
    def __init__(self, level):
        self.level = level

    def process(self, key, frame, state):
        state.value = (state.value or 0) + int((frame.level == self.level).sum())
        return pd.DataFrame({"n": [state.value]})


def only(levels, frame):
    return frame[frame.level.isin(levels)]


TABLE_STEPS = {
    "mapPandas": lambda rows, level: rows.mapPandas(functools.partial(only, {level})).groupBy().agg("count(*) AS n"),
    "process": lambda rows, level: rows.groupBy("k").process(Counter(level), "n bigint"),
    "join": lambda rows, level: rows.join(pd.DataFrame({"level": [level]}), on="level").groupBy().agg("count(*) AS n"),
}


@pytest.mark.parametrize("step", TABLE_STEPS.values(), ids=TABLE_STEPS)
def test_table_steps_keep_their_state(tmp_path, step):
    for runs, levels in enumerate((["ERROR", "INFO"], ["INFO", "ERROR"]), 1):
        with StreamingContext(checkpoint=tmp_path) as ssc:
            rows = ssc.tableStream([pd.DataFrame({"k": 0, "level": LINES})] * 2)
            views = {level: step(rows, level).toMemory() for level in levels}
            ssc.step()
            seen = {level: sorted(view.toPandas().n) for level, view in views.items()}
        assert {level: found[-1] for level, found in seen.items()} == {key: runs * n for key, n in COUNTS.items()}


def test_steps_that_differ_in_their_initial_state_keep_their_own(tmp_path):
    for starts in ([1, 2], [2, 1]):
        seen = []
        with StreamingContext(checkpoint=tmp_path) as ssc:
            pairs = ssc.queueStream([])
            for start in starts:
                totals = pairs.updateStateByKey(total, initialRDD=ssc.sparkContext.parallelize([("n", start)]))
                totals.foreachRDD(lambda rdd: seen.extend(rdd.values().collect()))  # noqa: B023
            ssc.step()
        assert seen == starts


def test_a_fingerprint_follows_what_the_source_does():
    same, renamed, other, inner = lambda x: x > 1, lambda row: row > 1, lambda x: x < 1, (lambda: lambda x: x > 1)()
    assert code_fingerprint(same) == code_fingerprint(renamed) == code_fingerprint(inner) != code_fingerprint(other)


@pytest.mark.slow
def test_a_loop_over_a_set_under_another_hash_seed(tmp_path):
    script = """
        from dstream import StreamingContext
        with StreamingContext(checkpoint="ckpt") as ssc:
            lines = ssc.queueStream([list("abbcccdddd")])
            for letter in set(open("letters").read()):
                wanted = lines.filter({letter, letter * 2, letter * 3}.__contains__).map(lambda _: (0, 1))
                totals = wanted.updateStateByKey(lambda new, old: len(new) + (old or 0))
                totals.map(lambda pair, letter=letter: f"{letter}{pair[1]}").foreachRDD(lambda rdd: print(rdd.first()))
            ssc.step()
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    (tmp_path / "letters").write_text("abcd")
    run = functools.partial(subprocess.check_output, [sys.executable, "job.py"], cwd=tmp_path, text=True)
    one, other = (run(env=os.environ | {"PYTHONHASHSEED": seed}).split() for seed in "12")
    assert one != other and sorted(one) == sorted(other) == ["a1", "b2", "c3", "d4"]
