"""A job whose only outputs are callbacks is told from another by its script."""

import re
import sys
import types

import pytest

from tests.errors import raises

SCRIPT = """
import pyarrow as pa
from dstream import StreamingContext
with StreamingContext(checkpoint="ckpt", **options) as ssc:
    rows = ssc.tableStream([pa.table({"n": [n]}) for n in range(9)])
    if kind == "one":
        rows.foreachBatch(lambda frame, batch: seen.extend(frame.n))
    elif kind == "other":
        rows.toDStream().foreachRDD(lambda rdd: seen.append(rdd.count()))
    else:
        rows.toFiles("out")
    ssc.step()
"""
EDITED = "\n" + SCRIPT.replace("frame.n", "frame.n.tolist()")


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(kind="one", name="job.py", text=SCRIPT, **options):
        main = types.ModuleType("__main__")
        if name:
            (tmp_path / name).write_text(text)
            main.__file__ = str(tmp_path / name)
        vars(main).update(kind=kind, options=options, seen=[])
        monkeypatch.setitem(sys.modules, "__main__", main)
        exec(compile(text, str(tmp_path / (name or "cell")), "exec"), vars(main))
        return main.seen

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("other", [("other",), ("files",), ("one", "two.py", EDITED), ("files", "two.py", EDITED)])
def test_another_job_is_refused_until_confirmed(run, other):
    for n in range(2):
        assert run() == [n]
        with raises("SINK_CHANGED", "none of the checkpoint's outputs") as refusal:
            run(*other)
    run(*other, acceptSinkChangeAt=int(re.search(r"acceptSinkChangeAt=(\d+)", str(refusal.value))[1]))
    with raises("SINK_CHANGED", "keeps none"):
        run(acceptSinkChangeAt=2)


@pytest.mark.parametrize(("name", "text"), [("job.py", EDITED), ("renamed.py", SCRIPT), (None, EDITED)])
def test_an_edit_a_new_name_or_a_notebook_goes_on(run, name, text):
    assert [run(), run("one", name, text), run()] == [[0], [1], [2]]
