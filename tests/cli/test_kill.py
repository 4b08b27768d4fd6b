"""Real jobs on real data equal one-shot SQL: unbroken, on worker processes, and through kill -9 at random moments."""

import collections
import random
import runpy
import signal
import time

import duckdb
import pytest

from tests.cli.support import EXAMPLES, THREADS_AND_WORKERS, await_file, dstream, finish, launch, write

KILLS = 20
FLIGHT_DELAYS = ("run", EXAMPLES / "flight_delays.py", "--checkpoint", "ckpt", "--finish")

WORD_COUNT = """
    from dstream import DaskContext, StreamingContext

    ssc = StreamingContext(DaskContext("local[2]", conf={"dstream.max-batch-size": 1000, "dstream.retain": 2}), 1)
    words = ssc.textFileStream("in").flatMap(str.split).map(lambda word: (word, 1))
    words.updateStateByKey(lambda new, old: sum(new) + (old or 0)).map("{0[0]} {0[1]}".format).saveAsTextFiles("out/n")
    words.count().saveAsTextFiles("out/size")
    ssc.start()
    ssc.awaitTermination()
"""


@pytest.fixture(scope="module")
def flights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flights")
    runpy.run_path(EXAMPLES / "flight_data.py")["write_flights"](folder)
    return folder


def assert_delays_equal_sql(flights, folder):
    database = duckdb.connect(config={"threads": 1})
    expected = database.execute(
        """SELECT epoch(time_hour), origin, count(*), count(*) - count(dep_delay), avg(dep_delay), max(dep_delay)
           FROM read_csv(?, nullstr = 'NA') GROUP BY ALL ORDER BY 1, 2""",
        [f"{flights}/*.csv"],
    ).fetchall()
    got = database.execute(
        "SELECT epoch(window_start), origin, flights, cancelled, mean_delay, worst_delay FROM read_parquet(?) "
        "ORDER BY 1, 2",
        [f"{folder}/delays/**/*.parquet"],
    ).fetchall()
    assert sum(row[2] for row in expected) == 336_776
    assert got == [(*row[:4], row[4] and pytest.approx(row[4], rel=1e-12), row[5]) for row in expected]


def run_through_kills(folder, arguments, seed):
    """Each kill comes a random time after one of the next few plans or commits appears, or during recovery."""
    rng = random.Random(seed)
    for kill in range(1, KILLS + 1):
        done = max((int(path.name) for path in folder.glob("ckpt/commits/*") if path.name.isdigit()), default=-1)
        process = launch(folder, *arguments, PYTHONHASHSEED=str(kill))
        try:
            await_file(process, folder / f"ckpt/epochs/{kill:010}")
            if kill % 5:
                await_file(process, folder / f"ckpt/{rng.choice(['plans', 'commits'])}/{done + rng.randint(1, 2):010}")
            time.sleep(rng.choice([0.002, 0.03]) * rng.random())
        finally:
            process.kill()
        finish(process, -signal.SIGKILL)
    return finish(launch(folder, *arguments, PYTHONHASHSEED="0"))


@THREADS_AND_WORKERS
def test_the_demo_equals_sql(tmp_path, flights, where):
    output, messages = dstream(tmp_path, *FLIGHT_DELAYS, *where, "--", flights, "delays")
    assert "19,486 airport-hours and 336,776 flights" in output
    assert "] 8%" in messages or "] 7%" in messages
    assert messages.endswith("336,776 rows in, 19,486 out, 0 rejected\n")
    assert_delays_equal_sql(flights, tmp_path)


@pytest.mark.slow
def test_the_demo_equals_sql_through_kills(tmp_path, flights):
    (tmp_path / "in").mkdir()
    for month in flights.iterdir():  # More batches than months, so that the job outlives every kill.
        header, *lines = month.read_text().splitlines(keepends=True)
        for part in range(10):
            (tmp_path / "in" / f"{part}-{month.name}").write_text(header + "".join(lines[part::10]))
    _, messages = run_through_kills(tmp_path, (*FLIGHT_DELAYS, "--", "in", "delays"), seed=1)
    assert "resumes after batch" in messages
    assert_delays_equal_sql(flights, tmp_path)


@pytest.mark.slow
def test_a_stateful_word_count_equals_brute_force_through_kills(tmp_path):
    rng = random.Random(0)
    words = [f"w{rng.randrange(300):03}" for _ in range(40_000)]
    write(tmp_path / "job.py", WORD_COUNT)
    for part in range(200):
        write(tmp_path / f"in/{part}.txt", " ".join(words[200 * part : 200 * part + 200]) + "\n")
    run_through_kills(tmp_path, ("run", "job.py", "--checkpoint", "ckpt", "--until-idle"), seed=2)

    def lines(batch):
        return [line for part in batch.glob("part-*") for line in part.read_text().splitlines()]

    read = 0
    for batch in sorted(tmp_path.glob("out/n-*")):
        read += int(*lines(batch.with_name(batch.name.replace("n-", "size-"))))
        assert sorted(lines(batch)) == sorted(f"{word} {n}" for word, n in collections.Counter(words[:read]).items())
    assert read == len(words)
