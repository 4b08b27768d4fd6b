"""Jobs' summaries as Prometheus metrics. They are in no registry, so they stay apart from Dask's and the program's."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from dstream.ui.watch import DURATION_BOUNDS_MS, STATUSES

Summary = Mapping[str, Any]

_JOB = ["app", "context"]
_COUNTERS = {
    "rows_in": ("source", "Rows read."),
    "rows_out": ("output", "Rows written, or given to a callback."),
    "rejected": ("reason", "Rows rejected (dead letters)."),
    "unmatched": ("step", "Rows for which a join found no match."),
}
_GAUGES: dict[str, tuple[str, str, Callable[[Summary], Mapping[str, float]]]] = {
    "status": ("status", "1 for the job's status now.", lambda job: {s: int(s == job["status"]) for s in STATUSES}),
    "state_bytes": ("step", "Saved state.", lambda job: job["last"]["state_bytes"] if job["last"] else {}),
    "stage_seconds": (
        "stage",
        "Task time in a mean recent batch.",
        lambda job: {stage: ms / 1000 for stage, ms in job["stage_ms"].items()},
    ),
}
_OF_LAST_BATCH = {
    "last_batch": ("batch", 1, "The number of the newest committed batch."),
    "last_batch_timestamp_seconds": ("started_ms", 1e3, "When it began."),
    "backlog_bytes": ("backlog_bytes", 1, "The input that it left waiting."),
    "watermark_timestamp_seconds": ("watermark_us", 1e6, "Its least watermark."),
}


class Metrics:
    """A collector, for `generate_latest`."""

    def __init__(self, jobs: Mapping[int, Summary]) -> None:
        self._jobs = [([job["name"], str(number)], job) for number, job in jobs.items()]

    def collect(self) -> Iterator[Any]:
        for key, (label, text) in _COUNTERS.items():
            name = key if key.startswith("rows") else f"rows_{key}"
            yield self._by(CounterMetricFamily, name, text, label, lambda job, key=key: job["totals"][key])
        for name, (key, unit, text) in _OF_LAST_BATCH.items():
            yield self._gauge(name, text, lambda job, key=key: (job["last"] or {}).get(key), unit)
        yield self._gauge("lag_seconds", "How far behind the job is.", lambda job: job["lag_ms"], 1e3)
        yield self._gauge("interval_seconds", "The batch interval.", lambda job: job["interval_ms"], 1e3)
        for name, (label, text, read) in _GAUGES.items():
            yield self._by(GaugeMetricFamily, name, text, label, read)
        yield self._durations()

    def _by(self, kind: Any, name: str, text: str, label: str, read: Any) -> Any:
        family = kind(f"dstream_{name}", text, labels=[*_JOB, label])
        for labels, job in self._jobs:
            for key, value in read(job).items():
                family.add_metric([*labels, key], value)
        return family

    def _gauge(self, name: str, text: str, read: Any, unit: float) -> Any:
        family = GaugeMetricFamily(f"dstream_{name}", text, labels=_JOB)
        for labels, job in self._jobs:
            if (value := read(job)) is not None:
                family.add_metric(labels, value / unit)
        return family

    def _durations(self) -> Any:
        family = HistogramMetricFamily("dstream_batch_duration_seconds", "From plan to commit.", labels=_JOB)
        bounds = [*(str(ms / 1000) for ms in DURATION_BOUNDS_MS), "+Inf"]
        for labels, job in self._jobs:
            buckets = list(zip(bounds, itertools.accumulate(job["totals"]["durations"]), strict=True))
            family.add_metric(labels, buckets, job["totals"]["duration_ms"] / 1000)
        return family
