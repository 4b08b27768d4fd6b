"""A job with every kind of state and sink is the same when replayed, from any batch and on any number of partitions."""

import random
import re

import dask
import pytest

from tests.history.conftest import contents

JOB = """
    class Spend:
        def process(self, key, frame, state):
            state.value = {"total": (state.value or {"total": 0})["total"] + frame["v"].sum(), "seen": set(frame["u"])}
            return pd.DataFrame({"total": [state.value["total"]]})

    ssc = StreamingContext()
    read = lambda folder: ssc.fileStream(folder, "csv", "k int, u varchar, v double, t timestamp", maxFilesPerBatch=1)
    a, b = (read(folder).withWatermark("t", "2m") for folder in "ab")
    a, b = a.where("v > -1000"), b.select("k", "v AS w", "t AS bt")
    sums = ["sum(v) AS total", "count(DISTINCT u) AS users", "median(v) AS middle", "var_pop(v) AS spread"]
    windows = {"tumbling": tumbling("3m"), "sliding": sliding("4m", "2m"), "session": session("20s")}
    for name, window in windows.items():
        a.groupBy("k", window=window).agg(*sums).named(name).toFiles(f"out/{name}", "json")
    a.groupBy("k", window=trailing("4m", every="1m")).agg(*sums[:2]).named("trailing").toMemory()
    a.groupBy("u").agg(*sums).named("running").toDatabase("out/shop.db", "running")
    a.groupBy("k", "u").agg("sum(v) AS total").top(2, "total DESC", per="k").named("top").changes().toFiles("out/top")
    a.select("k", "u").dropDuplicates().named("distinct").toFiles("out/distinct", "csv", every="1h")
    a.join(b, on="k", how="left", within="30s").named("join").toFiles("out/join", partitionBy="k")
    a.asofJoin(b, on="k", within="1m").named("asof").toMemory()
    latest = b.upsertBy("k", orderBy="bt", deleteWhen="w < -50")
    a.asofJoin(latest, on="k").named("versioned").toFiles("out/versioned")
    a.lookupJoin(latest, on="k", how="left").named("lookup").toFiles("out/lookup")
    a.groupBy("k").process(Spend(), "total double").named("process").toFiles("out/process")
    ssc.start()
    ssc.awaitTermination()
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0])
def test_only_an_edit_makes_a_difference(shell, seed):
    rng = random.Random(seed)
    shell.job(JOB)
    shell.write("out/.keep", "")
    with dask.config.set({"dstream.inline-merge-size": 1}):
        for number in range(5):
            for folder in "ab":
                seconds = rng.sample(range(max(0, 120 * number - 500), 120 * number + 120), 60)
                times = (f"2024-01-01 00:{s // 60:02}:{s % 60:02}.{number}" for s in seconds)
                rows = (f"{rng.randrange(5)},u{rng.randrange(9)},{rng.gauss(0, 99)},{time}" for time in times)
                shell.write(f"{folder}/{number}.csv", "\n".join(["k,u,v,t", *rows, ""]))
            if number % 2 == 0:
                shell.run(partitions=rng.randint(1, 3), finish=number == 4)
    before = contents("ckpt", "out")
    assert "No difference" in shell.replay("--partitions", rng.randint(1, 4), first=rng.randrange(4))
    shell.edit("v > -1000", "v > 0")
    shown = shell.replay("--to", 4, status=1)
    assert "cannot be read back" not in shown.replace(re.search(r'sink "[^\n]*running":\n.*', shown)[0], "")
    for name in ("tumbling", "sliding", "session", "trailing", "running", "top", "distinct", "join", "process"):
        assert f'state "{name}" differs' in shown
    assert contents("ckpt", "out") == before
