"""Joins of streams against one-shot SQL, under random batch cuts, partitions, disorder, null keys and restarts."""

import functools
import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from dstream import Checkpoint, tumbling
from dstream.core import hashing
from tests import oracle
from tests.oracle import slow_after

KINDS = ["inner", "left", "right", "full", "semi", "anti"]
SCHEMA = pa.schema({"id": pa.int64(), "k": pa.string(), "n": pa.int32(), "t": pa.timestamp("us"), "v": pa.int64()})


class Case:
    """Two inputs. Times and durations are a few microseconds, so that ties and exact bounds are common."""

    def __init__(self, seed, checkpoint):
        self.rng = rng = random.Random(seed)
        self.checkpoint, self.batches = checkpoint, rng.randint(5, 9)
        # An empty batch applies the newest watermark, so the next one meets state that has been expired up to it.
        self.empty = rng.sample(range(self.batches), self.batches // 3)
        self.delays = [rng.choice([0, 1, 4]) for _ in "lr"]
        self.frames = [self._frames(first_id) for first_id in (0, 1000)]
        self.on = rng.choice([["k"], ["k"], ["k", "n"]])
        self.low, self.high = sorted(rng.choice([-5, -2, -1, 0, 0, 1, 2, 5]) for _ in "lh")
        self.within = f"{self.low}us", f"{self.high}us"

    def _frames(self, first_id):
        rng, ids, frames = self.rng, iter(range(first_id, first_id + 1000)), []
        pace, disorder = rng.choice([1, 2, 4]), rng.choice([3, 8, 20])
        for batch in range(self.batches):
            rows = []
            for _ in range(0 if batch in self.empty else rng.choice([0, 6, 16, 30])):
                k, n, v = rng.choice(["a", "a", "b", "c", None]), rng.choice([1, 1, 2, None]), rng.choice([1, 2, None])
                row = {"id": next(ids), "k": k, "n": n, "t": batch * pace - rng.randint(0, disorder), "v": v}
                rows += [row] * rng.choice([1, 1, 1, 2])
            frames.append(pa.Table.from_pylist(rows, SCHEMA))
        return frames

    def run(self, build, master="local[2]"):
        """The finished output. Every restart draws another number of partitions and another way of merging."""
        done = 0
        while True:
            merge = {"dstream.inline-merge-size": self.rng.choice([1, 10**6])}
            with oracle.context(self.checkpoint, master=master, partitions=self.rng.randint(1, 3), conf=merge) as ssc:
                sides = zip(self.frames, self.delays, "lr", strict=True)
                view = build(
                    *(ssc.tableStream(f, SCHEMA).named(name).withWatermark("t", f"{d}us") for f, d, name in sides)
                ).toMemory()
                if done == self.batches:
                    ssc.processAllAvailable(finish=True)
                    return view.toArrow()
                for _ in range(min(self.rng.choice([1, 3, 9]), self.batches - done)):
                    done += ssc.step() is not None

    def late(self, is_late):
        """The ids of the rows for which `is_late(side, time, watermarks)`, by a model of the two watermarks."""
        marks, ids = [float("-inf")] * 2, []
        for pair in zip(*self.frames, strict=True):
            times = [frame["t"].cast(pa.int64()).to_pylist() for frame in pair]
            for side in (0, 1):
                rows = zip(pair[side]["id"].to_pylist(), times[side], strict=True)
                ids += [number for number, time in rows if is_late(side, time, marks)]
            marks = [max([marks[side], *(time - self.delays[side] for time in times[side])]) for side in (0, 1)]
        return sorted(ids)

    @functools.cached_property
    def rejected(self):
        """The ids of the rejected rows, which must all be the first join's."""
        rows = Checkpoint(self.checkpoint).rejected()
        assert all(rows["reason"] == "late") and all(rows["origin"].str.endswith("step first"))
        return sorted(json.loads(record)["id"] for record in rows["record"])

    def sql(self, query):
        """The rows of a query over the inputs `l` and `r`, less the rejected rows."""
        accepted = ~pc.field("id").isin([-1, *self.rejected])
        left, right = (pa.concat_tables(frames).filter(accepted) for frames in self.frames)
        return counted(oracle.sql(query, l=left, r=right))

    def condition(self, left="l", right="r", bounds=None):
        low, high = bounds or (self.low, self.high)
        keys = " AND ".join(f"{left}.{key} = {right}.{key}" for key in self.on)
        return f"{keys} AND epoch_us({right}.t) - epoch_us({left}.t) BETWEEN {low} AND {high}"

    def columns(self, how, excluded=""):
        if how in ("semi", "anti"):
            return "l.*"
        merged = ", ".join(f"coalesce(l.{key}, r.{key}) AS {key}" for key in self.on)
        return f"l.* {excluded} REPLACE ({merged}), r.* EXCLUDE ({', '.join(self.on)})"

    def timed_pairs(self, how):
        """The join's ids, with the event time that later steps see."""
        time = "r.t" if how == "right" else "coalesce(l.t, r.t)"
        return f"SELECT l.id, r.id AS id_right, epoch_us({time}) AS t FROM l {how} JOIN r ON {self.condition()}"

    def unmatched(self):
        return Checkpoint(self.checkpoint).batches()["unmatched"].sum()


def counted(table):
    return Counter(zip(*(column.to_pylist() for column in table.columns), strict=True))


def check_interval(case, how, master="local[2]"):
    got = case.run(lambda left, right: left.join(right, case.on, how, case.within).named("first"), master)
    assert counted(got) == case.sql(f"SELECT {case.columns(how)} FROM l {how} JOIN r ON {case.condition()}")
    last_partner = case.high, -case.low
    assert case.rejected == case.late(lambda side, t, marks: max(t, t + last_partner[side]) < min(marks))
    alone = case.sql(f"SELECT 1 FROM l FULL JOIN r ON {case.condition()} WHERE l.id IS NULL OR r.id IS NULL")
    assert case.unmatched() == alone.total()


def check_asof(case, master="local[2]"):
    within = abs(case.low)
    got = case.run(lambda left, right: left.asofJoin(right, case.on, f"{within}us").named("first"), master)
    assert counted(got) == case.sql(
        f"SELECT {case.columns('left', 'EXCLUDE (place)')} FROM (SELECT *, row_number() OVER () AS place FROM l) l "
        f"LEFT JOIN r ON {case.condition(bounds=(-within, 0))} "
        "QUALIFY row_number() OVER (PARTITION BY place ORDER BY r.t DESC, r.id DESC) = 1"
    )
    assert case.rejected == case.late(lambda side, t, marks: t < (marks[1] if side else min(marks)))
    assert case.unmatched() == got["id_right"].null_count


@pytest.mark.parametrize("seed", slow_after(6, range(12)))
def test_an_interval_join_equals_sql(tmp_path, seed):
    check_interval(Case(seed, tmp_path), KINDS[seed % 6])


@pytest.mark.parametrize("seed", slow_after(2, range(5)))
def test_an_asof_join_equals_sql(tmp_path, seed):
    check_asof(Case(seed, tmp_path))


def test_both_equal_sql_on_a_cluster(tmp_path, client):
    check_interval(Case(100, tmp_path / "interval"), "full", client)
    check_asof(Case(100, tmp_path / "asof"), client)


@pytest.mark.slow
def test_keys_that_share_a_hash_stay_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "hash_columns", lambda columns, rows: np.zeros(rows, np.uint64))
    check_interval(Case(0, tmp_path / "interval"), "full")
    check_asof(Case(0, tmp_path / "asof"))


@pytest.mark.parametrize("seed", [0, 3])
def test_a_stream_joined_with_itself_equals_sql(tmp_path, seed):
    case, how = Case(seed, tmp_path), KINDS[seed % 4]
    within = max(abs(case.low), abs(case.high))  # With equal reach, a row is late for both sides or for neither.
    got = case.run(lambda left, right: left.join(left, case.on, how, f"{within}us").named("first"))
    condition = case.condition(bounds=(-within, within))
    assert counted(got) == case.sql(f"SELECT {case.columns(how)} FROM l {how} JOIN l AS r ON {condition}")


@pytest.mark.parametrize("seed", slow_after(1, range(4)))
def test_a_join_after_a_join_finds_no_row_late(tmp_path, seed):
    case, how, reach = Case(seed, tmp_path), KINDS[seed % 4], int(seed % 5 == 3)
    even = "coalesce(id, id_right) % 2 = 0"

    def build(left, right):
        first = left.join(right, case.on, how, case.within).named("first").select("id", "id_right", "1 AS one")
        second = first.where(even).join(first.where(f"NOT {even}"), "one", "full", f"{reach}us", suffix="2")
        return second.select("* EXCLUDE (one)")

    assert counted(case.run(build)) == case.sql(
        f"WITH j AS ({case.timed_pairs(how)}) SELECT x.id, x.id_right, y.id, y.id_right "
        f"FROM (FROM j WHERE {even}) x FULL JOIN (FROM j WHERE NOT {even}) y ON abs(x.t - y.t) <= {reach}"
    )


@pytest.mark.parametrize("seed", slow_after(1, [1, 2, 3]))
def test_a_window_after_a_join_finds_no_row_late(tmp_path, seed):
    case, how = Case(seed, tmp_path), KINDS[seed % 4]

    def build(left, right):
        windows = left.join(right, case.on, how, case.within).named("first").groupBy(window=tumbling("2us"))
        return windows.agg("count(*) AS n").select("epoch_us(window_start) AS start", "n")

    wanted = f"SELECT (2 * floor(t / 2))::bigint, count(*) FROM ({case.timed_pairs(how)}) GROUP BY 1"
    assert counted(case.run(build)) == case.sql(wanted)
