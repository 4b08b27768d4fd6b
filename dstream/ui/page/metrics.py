"""Jobs' summaries as Prometheus metrics. They are in no registry, so they stay apart from Dask's and the program's."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily

from dstream.ui.watch import DURATION_BOUNDS_MS, STATUSES

Summary = Mapping[str, Any]

_JOB = ["app", "context"]
_LABELLED: dict[str, tuple[Any, str, str, Callable[[Summary], Mapping[str, float]]]] = {
    "rows_in": (Counter, "source", "Rows read.", lambda job: job["totals"]["rows_in"]),
    "rows_out": (Counter, "output", "Rows written, or given to a callback.", lambda job: job["totals"]["rows_out"]),
    "rows_rejected": (Counter, "reason", "Rows rejected (dead letters).", lambda job: job["totals"]["rejected"]),
    "rows_unmatched": (Counter, "step", "Rows for which a join found no match.", lambda j: j["totals"]["unmatched"]),
    "status": (Gauge, "status", "1 for the job's status now.", lambda j: {s: int(s == j["status"]) for s in STATUSES}),
    "state_bytes": (Gauge, "step", "Saved state.", lambda job: job["last"]["state_bytes"] if job["last"] else {}),
    "stage_seconds": (
        Gauge,
        "stage",
        "Task time in a mean recent batch.",
        lambda job: {stage: ms / 1000 for stage, ms in job["stage_ms"].items()},
    ),
}
_GAUGES = {  # Each key is the summary's, or else its last batch's.
    "last_batch": ("batch", 1, "The number of the newest committed batch."),
    "last_batch_timestamp_seconds": ("started_ms", 1e3, "When it began."),
    "backlog_bytes": ("backlog_bytes", 1, "The input that it left waiting."),
    "watermark_timestamp_seconds": ("watermark_us", 1e6, "Its least watermark."),
    "lag_seconds": ("lag_ms", 1e3, "How far behind the job is."),
    "interval_seconds": ("interval_ms", 1e3, "The batch interval."),
}


class Metrics:
    """A collector, for `generate_latest`."""

    def __init__(self, jobs: Mapping[int, Summary]) -> None:
        self._jobs = [([job["name"], str(number)], job) for number, job in jobs.items()]

    def collect(self) -> Iterator[Any]:
        for name, (kind, label, text, read) in _LABELLED.items():
            family = kind(f"dstream_{name}", text, labels=[*_JOB, label])
            for labels, job in self._jobs:
                for key, value in read(job).items():
                    family.add_metric([*labels, key], value)
            yield family
        for name, (key, unit, text) in _GAUGES.items():
            family = Gauge(f"dstream_{name}", text, labels=_JOB)
            for labels, job in self._jobs:
                if (figure := {**(job["last"] or {}), **job}.get(key)) is not None:
                    family.add_metric(labels, figure / unit)
            yield family
        family = HistogramMetricFamily("dstream_batch_duration_seconds", "From plan to commit.", labels=_JOB)
        bounds = [*(str(ms / 1000) for ms in DURATION_BOUNDS_MS), "+Inf"]
        for labels, job in self._jobs:
            buckets = list(zip(bounds, itertools.accumulate(job["totals"]["durations"]), strict=True))
            family.add_metric(labels, buckets, job["totals"]["duration_ms"] / 1000)
        yield family
