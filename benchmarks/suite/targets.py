"""The figures that dstream is held to, worked out from saved results. A target whose runs are missing is left out."""

import operator
from dataclasses import dataclass

import numpy as np

from benchmarks.engines.order import OURS, PACE_ROWS

WORKLOADS = ("words", "ads", "lambdas", "tick", "state")
_TIMES_SPARK = {"words": (5, 4), "ads": (5, 4), "lambdas": (4, 6), "tick": (25, 6), "state": (25, 10)}
_BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Target:
    what: str
    engine: str
    figure: float
    bound: str
    limit: float
    unit: str = "x"
    detail: str = ""

    @property
    def met(self):
        return _BOUNDS[self.bound](self.figure, self.limit)


def warm(values):
    """The second half, by when a JVM has compiled its code and caches have filled."""
    return values[len(values) // 2 :]


def batch_ms(run):
    return float(np.median(warm(run["batches_ms"])))


def targets(results):
    return [target for find in (_speed, _tail, _tenfold, _pace, _idle, _start) for target in find(results)]


def _ours(results, part):
    runs = results.of(part)
    return [(engine, runs[engine]) for engine in OURS if engine in runs]


def _speed(results):
    for name in WORKLOADS:
        runs = results.of(name)
        for engine, run in _ours(results, name):
            if "spark" in runs:
                ratio, limit = batch_ms(runs["spark"]) / batch_ms(run), _TIMES_SPARK[name][OURS.index(engine)]
                yield Target(f"`{name}`: speed over Spark's", engine, ratio, "at least", limit)
            if "duckdb" in runs and engine == "threads" and name in ("words", "ads"):
                share = 100 * batch_ms(runs["duckdb"]) / batch_ms(run)
                yield Target(f"`{name}`: share of one-shot DuckDB's speed", engine, share, "at least", 70, "%")


def _tail(results):
    for engine, run in _ours(results, "tail"):
        times = run["batches_ms"][1:]  # The first loads the keys.
        median, p99, worst = np.percentile(times, [50, 99, 100])
        what = f"`state`, {len(times)} batches: 99th percentile over median"
        yield Target(what, engine, p99 / median, "at most", 5, detail=f"{p99:.0f} / {median:.0f} ms; worst {worst:.0f}")


def _tenfold(results):
    for engine, run in _ours(results, "tenfold"):
        for name in ("words", "ads"):
            for what, field, unit, limit in (("time", "total_ms", "ms", 11), ("peak memory", "peak_mb", "MB", 1.5)):
                once, tenfold = (figures[field] for figures in run[name])
                detail = f"{tenfold:,.0f} / {once:,.0f} {unit}"
                yield Target(
                    f"`{name}`, ten times the input: {what}", engine, tenfold / once, "at most", limit, "x", detail
                )


def _pace(results):
    """The wait for the batch that had the last of a tick's rows grows if a job falls behind, or skips ticks."""
    for engine, run in _ours(results, "pace"):
        interval_ms, rows = run["interval_ms"], np.cumsum(run["rows"])
        first_ms, last_ms = run["due_ms"][0], run["due_ms"][-1]
        ticks_ms = np.arange(first_ms // interval_ms + 1, last_ms // interval_ms + 1) * interval_ms
        offered = PACE_ROWS + PACE_ROWS * (ticks_ms - first_ms) // interval_ms
        batches = np.searchsorted(rows, offered).clip(max=len(rows) - 1)
        median, p99 = np.percentile(warm(np.take(run["published_ms"], batches) - ticks_ms), [50, 99])
        detail = f"99th percentile {p99:.0f} ms; {len(rows) - 1:,} batches in {len(ticks_ms):,} ticks"
        what = f"Keeping up at {interval_ms} ms: median from a tick to its output"
        yield Target(what, engine, median, "under", interval_ms, " ms", detail)


def _idle(results):
    for engine, runs in _ours(results, "idle"):
        for run in runs["runs"]:
            detail = f"{run['share']:.1%} in all, less {run['bare']:.1%} with no job" if engine == "cluster" else ""
            what = f"Idle at {run['interval_ms']:,} ms: share of a core"
            yield Target(what, engine, 100 * (run["share"] - run["bare"]), "under", 2, "%", detail)


def _start(results):
    starts = {engine: np.median(run["starts_ms"]) for engine, run in results.of("start").items()}
    if {"threads", "spark"} <= starts.keys():
        detail = f"{starts['threads']:,.0f} / {starts['spark']:,.0f} ms"
        share = 100 * starts["threads"] / starts["spark"]
        yield Target("Time to the first commit: share of Spark's", "threads", share, "at most", 20, "%", detail)
