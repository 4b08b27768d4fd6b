"""A checkpoint goes on under the newest Python, which never runs the bytecode of the one that wrote it."""

import collections
import os
import pickle
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import cloudpickle
import pytest

from dstream import StreamingContext
from dstream.core import pickles, saved_code, sources
from tests.conftest import require_program
from tests.errors import raises

REPOSITORY = Path(__file__).parents[2]

JOB = """
    import collections, dataclasses, functools, sys
    import pandas as pd
    from sklearn.linear_model import SGDRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer
    from dstream import StreamingContext
    from dstream.ml import StreamingEstimator

    Pair = collections.namedtuple("Pair", "count last")

    @dataclasses.dataclass
    class Total:
        pair: Pair

    def add(new, old):
        return Total(Pair(len(new) + (old.pair.count if old else 0), f"{max(new):>{2}}"))

    def tally(new, old):
        start = 10
        old = old or collections.defaultdict(lambda: start + 1)
        for value in new:
            old[value] += 1
        return old

    def halve(frame):
        return frame / 2

    def show(name, rdd):
        print(name, sorted(rdd.values().collect()))

    models = [
        StreamingEstimator(make_pipeline(FunctionTransformer(halve), SGDRegressor(eta0=rate)), ["x"], "y")
        for rate in (0.01, 0.02)
    ]

    def setup():
        ssc = StreamingContext()
        pairs = ssc.queueStream([[("k", n), ("k", n + 1)] for n in range(4)])
        streams = {
            "objects": pairs.updateStateByKey(add),
            "lambda in state": pairs.updateStateByKey(tally).mapValues(dict),
            "sum": pairs.updateStateByKey(lambda new, old: sum([n for n in new]) + (old or 0)),
            "minus": pairs.updateStateByKey(lambda new, old: sum([n for n in new]) - (old or 0)),
            "lambda in window": pairs.mapValues(lambda n: lambda: n * 2).window(3600).mapValues(lambda f: f()),
        }
        for n in (1, 2):
            wanted = pairs.filter(functools.partial(lambda values, pair: pair[1] in values, {n, 9}))
            streams[f"only {n}"] = wanted.updateStateByKey(lambda new, old: sum(new) + (old or 0))
        for name in sorted(streams, reverse=sys.version_info[1] % 2 == int(sys.argv[3])):
            streams[name].foreachRDD(functools.partial(show, name))
        rows = ssc.tableStream([pd.DataFrame({"x": [1.0, 2.0], "y": [2.0, 4.0]})] * 4)
        for model in models:
            model.trainOn(rows)
        return ssc

    with StreamingContext.getOrCreate(sys.argv[1], setup) as ssc:
        for _ in range(int(sys.argv[2])):
            ssc.step()
        print("models", [round(model.latestModel()[-1].coef_[0].item(), 9) for model in models])
"""

SOURCELESS = """
    from dstream import StreamingContext
    with StreamingContext(checkpoint="ckpt") as ssc:
        pairs = ssc.queueStream([[("k", 1)]] * 3)
        pairs.updateStateByKey(lambda new, old: eval("lambda: 7", {})).named("odd").count().pprint()
        pairs.updateStateByKey(lambda new, old: sum(new) + (old or 0)).named("sound").pprint()
        ssc.step()
"""


@pytest.fixture(scope="module")
def newest():
    python = require_program(os.environ.get("DSTREAM_TEST_PYTHON", str(REPOSITORY / ".venv-newest/bin/python")))
    if subprocess.check_output([python, "-V"], text=True).split(".")[1] == str(sys.version_info.minor):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the tests are run by the newest Python itself")
    return python


def run(folder, python, *arguments, status=0):
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    ended = subprocess.run([python, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert ended.returncode == status, ended.stderr
    return ended.stderr if status else ended.stdout


@pytest.mark.slow
def test_a_function_that_a_saved_one_makes_is_saved_with_its_source(tmp_path, newest):
    script = """
        from collections import defaultdict
        from dstream import StreamingContext

        def grow(new, old):
            old = old or defaultdict(lambda: defaultdict(lambda: len(new)))
            old[len(old)]["new"] += 1
            return old

        with StreamingContext(checkpoint="ckpt") as ssc:
            states = ssc.queueStream([[("k", 1)]] * 9).updateStateByKey(grow)
            states.foreachRDD(lambda rdd: print([inner["new"] + inner["other"] for inner in rdd.first()[1].values()]))
            ssc.step()
    """
    for runs, python in enumerate([sys.executable, newest, newest, sys.executable], 1):
        (tmp_path / "job.py").write_text("\n" * runs + textwrap.dedent(script))
        assert run(tmp_path, python, "job.py") == f"{[3] * runs}\n"


@pytest.mark.slow
def test_state_and_models_go_on_as_in_an_unbroken_run(tmp_path, newest):
    (tmp_path / "job.py").write_text(textwrap.dedent(JOB))
    unbroken = run(tmp_path, sys.executable, "job.py", "whole", "3", "0").splitlines()
    run(tmp_path, sys.executable, "job.py", "ckpt", "1", "0")
    run(tmp_path, newest, "job.py", "ckpt", "1", "1")
    resumed = run(tmp_path, newest, "job.py", "ckpt", "1", "0").splitlines()
    assert "lambda in state [{0: 12, 1: 13, 2: 13, 3: 12}]" in resumed
    assert sorted(resumed) == sorted(unbroken[-8:])


@pytest.mark.slow
def test_bytecode_with_no_source_is_refused_with_ways_on(tmp_path, newest):
    (tmp_path / "job.py").write_text(textwrap.dedent(SOURCELESS))
    run(tmp_path, sys.executable, "job.py")
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    refusal = run(tmp_path, newest, "job.py", status=1)
    assert 'step "odd" holds' in refusal and python in refusal and "--reset odd" in refusal
    assert python in run(tmp_path, newest, "-m", "dstream", "state", "ckpt", "odd", status=1)
    assert "('k', 2)" in run(tmp_path, sys.executable, "job.py")
    assert "('k', 3)" in run(tmp_path, newest, "-m", "dstream", "run", "job.py", "--reset", "odd")


SURVEY = """
    import argparse, dataclasses, pickle, sys, typing
    from dstream.core import saved_code, sources
    theirs, text = pickle.load(open("theirs", "rb")), open("sample.py").read()
    codes = [*sources.codes_in(compile(text, "sample.py", "exec"))][1:]
    found = {(code.co_firstlineno, sources.outline(node)) for code in codes if (node := sources.definition_of(code))}
    assert all(saved_code._is_native(code.co_code) for code in codes)
    assert not any(map(saved_code._is_native, theirs[0]))
    assert theirs[1] in (None, found), theirs[1] ^ found
    pickle.dump(([code.co_code for code in codes], found), open("theirs", "wb"))
"""


@pytest.mark.slow
def test_each_python_knows_its_own_bytecode_and_both_read_source_alike(tmp_path, newest):
    library = Path(sysconfig.get_path("stdlib"))
    text = "".join((library / f"{name}.py").read_text() for name in ("argparse", "dataclasses", "inspect", "dis"))
    (tmp_path / "sample.py").write_text(text + "\nfs = lambda: 0, lambda x: x, lambda a: lambda: a, lambda: None\n")
    (tmp_path / "theirs").write_bytes(pickle.dumps(([], None)))
    for python in (sys.executable, newest, sys.executable):
        run(tmp_path, python, "-c", textwrap.dedent(SURVEY))


@pytest.fixture
def upgrade(monkeypatch):
    """Have what was saved so far seem to be from another Python."""

    def upgrade():
        monkeypatch.setattr("importlib.util.MAGIC_NUMBER", b"next")
        saved_code.load_code.cache_clear()

    yield upgrade
    saved_code.load_code.cache_clear()
    saved_code.reduce_code.cache_clear()


def test_functions_are_compiled_again_from_their_source(upgrade):
    def make(step):
        def count(n, start=lambda: 100):
            return count(n - step) + 1 if n else start()

        class Local(collections.UserList):
            def __len__(self):
                return super().__len__() + step

        return count, Local([0]), lambda: 1, lambda: [step for _ in "ab"]

    saved = pickles.dumps(make(2))
    upgrade()
    count, local, one, steps = pickles.loads_saved(saved)
    assert (count(6), len(local), one(), steps()) == (103, 3, 1, [2, 2])
    assert count.__code__.co_filename.startswith("<saved from")


def test_source_that_was_edited_after_its_import_is_not_saved(tmp_path, upgrade):
    (file := tmp_path / "edited.py").write_text("lambda: 1")
    function = eval(compile(file.read_text(), file, "eval"), {})
    file.write_text("lambda: 22")
    assert sources.definition_of(function.__code__) is not None
    saved = pickles.dumps(function)
    upgrade()
    with raises("PYTHON_MISMATCH"):
        pickles.loads_saved(saved)


class Last:
    def zero(self, value):
        return None

    def addInPlace(self, old, new):
        return new or old


HOLDERS = {
    'step "window-1h"': lambda ssc, rows, fn: rows.map(lambda _: fn).window(3600).count(),
    'step "mapWithState"': lambda ssc, rows, fn: rows.map(lambda n: (n, n)).mapWithState(lambda *_: (0, fn)),
    'accumulator "last"': lambda ssc, rows, fn: ssc.sparkContext.accumulator(fn, Last(), name="last") and rows,
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("is_legacy", [False, True])
def test_a_refusal_names_what_holds_the_bytecode(tmp_path, monkeypatch, upgrade, holder, is_legacy):
    def step():
        with StreamingContext(checkpoint=tmp_path) as ssc:
            HOLDERS[holder](ssc, ssc.queueStream([[1]] * 3), eval("lambda: 7", {})).foreachRDD(lambda rdd: rdd.count())
            ssc.step()

    if is_legacy:
        monkeypatch.setattr(pickles, "DataPickler", cloudpickle.Pickler)
    step()
    step()
    monkeypatch.setattr(saved_code, "_is_native", lambda bytecode: False)
    upgrade()
    with raises("PYTHON_MISMATCH", f"(?s){holder} holds the function <lambda>.*afresh"):
        step()
