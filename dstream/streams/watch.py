"""A job as cards, the page and metrics see it: plain data, with every secret masked.

It is read from other threads, and takes no lock that the driver holds for longer than an append.
"""

import time
from collections.abc import Mapping
from typing import Any

from dstream.core.errors import format_failure
from dstream.core.progress import Progress
from dstream.core.secrets import scrub
from dstream.streams.job import Job
from dstream.views.explain import outline
from dstream.views.html import format_ms
from dstream.views.notebook.cells import name_cells
from dstream.views.probe import Probe
from dstream.views.recent import RecentBatches
from dstream.views.samples import RejectedSamples

_LEAST_PATIENCE_MS = 5000
"""A job is behind, or idle, after two intervals or this long. Less would flap with every hiccup."""

_MOST_FAILURE_CHARACTERS = 20_000


class Watch(RecentBatches):
    """Every context's job has one."""

    def __init__(self, job: Job, name: str) -> None:
        super().__init__()
        self._job, self._name, self._rejected = job, name, RejectedSamples()
        self._stages: Probe[list[dict[str, Any]]] = Probe(self._read_stages, [], fresh_seconds=10)
        self._samples: Probe[list[dict[str, Any]]] = Probe(self._read_samples, [], fresh_seconds=0.5)
        job.observers.append(self)

    @classmethod
    def of(cls, *jobs: Job) -> list["Watch"]:
        """The watches of some jobs. One whose context is still being made has none yet."""
        return [observer for job in jobs for observer in job.observers if isinstance(observer, cls)]

    def batch_committed(self, progress: Progress) -> None:
        if progress.rejected and self._job.driver and (commit := self._job.driver.commit):
            self._rejected.note(progress.rejected, commit.rejected_files)
        super().batch_committed(progress)

    def summary(self) -> dict[str, Any]:
        """Its status and figures."""
        job = self._job
        is_over = job.ended.is_set()  # First, so that what follows is final if this is true.
        batches, error = self.batches(), job.error
        lag_ms = 0 if is_over else self._lag_ms(batches[-1] if batches else None)
        status, detail = ("failed", "") if error else self._status(is_over, lag_ms)
        described = {
            "name": self._name,
            "status": status,
            "detail": detail,
            "failure": error and _middle_cut(format_failure(error).rstrip()),
            "checkpoint": job.storage and job.storage.url,
            "live": job.started,
            "interval_ms": job.interval_ms,
            "lag_ms": lag_ms,
            "totals": self.totals(),
            "rates": self.rates(self.committed_at if is_over and batches else time.monotonic(), job.interval_ms),
            "stage_ms": self.stage_ms(),
            "last": vars(batches[-1]) if batches else None,
        }
        return {**masked(described), "batches": [self._point(progress) for progress in batches]}

    def details(self) -> dict[str, Any]:
        """The summary, and the stages, workers and rejected rows as they were last seen."""
        executor = self._job.engine.executor
        cluster = {"workers": [worker._asdict() for worker in executor.workers()], "dashboard": executor.dashboard_link}
        probed = {"stages": self._stages.value, "rejected_samples": self._samples.value}
        return {**self.summary(), **masked(cluster), "threads": None if executor.remote else executor.threads, **probed}

    def refresh(self) -> None:
        """Have stale details fetched."""
        if self._job.driver is not None:
            self._stages.refresh()
            self._samples.refresh()

    @property
    def is_expecting(self) -> bool:
        """Whether fresh details should come in a moment."""
        return self._stages.expected or self._samples.expected

    def _status(self, is_over: bool, lag_ms: int) -> tuple[str, str]:
        job, patience_ms = self._job, max(_LEAST_PATIENCE_MS, 2 * self._job.interval_ms)
        if job.driver and job.driver.sealed:
            return "finished", "every window is closed"
        if is_over:
            return "stopped", ""
        if why := job.waiting:
            return "standby" if job.standing_by else "waiting", why
        if job.driver is None:
            return "starting", "" if job.begun or job.started else "call start(), step() or processAllAvailable()"
        if not job.started:
            return ("running", "") if self.began_at else ("idle", "run by hand")
        if lag_ms > patience_ms:
            return "behind", f"by about {format_ms(lag_ms)}"
        if (self.began_at and self.has_input) or (time.monotonic() - self.input_at) * 1000 < patience_ms:
            return "running", ""
        return "idle", "no new input"

    def _lag_ms(self, last: Progress | None) -> int:
        """The last batch's lag, unless the job has rested since; more, if this batch overruns its interval."""
        job, now, began_at = self._job, time.monotonic(), self.began_at
        has_caught_up = not job.waiting and ((began_at or now) - self.committed_at) * 1000 > 2 * job.interval_ms
        carried = 0 if last is None or has_caught_up else self._lag_of(last)
        overrun = (now - began_at) * 1000 - job.interval_ms if began_at and job.started else 0
        return round(max(carried, overrun))

    def _lag_of(self, progress: Progress) -> int:
        """The times of a job that is run by hand do not follow the clock, so only its backlog counts."""
        return progress.lag_ms - (0 if self._job.started else progress.delay_ms)

    def _point(self, progress: Progress) -> dict[str, Any]:
        """A batch as numbers alone."""
        numbers = {key: sum(v.values()) if isinstance(v, Mapping) else v for key, v in vars(progress).items()}
        return {**numbers, "lag_ms": self._lag_of(progress)}

    def _read_stages(self) -> list[dict[str, Any]]:
        job, driver = self._job, self._job.driver
        assert driver is not None
        return masked([stage._asdict() for stage in outline(driver.graph, driver.names, job.engine, job.settings)])

    def _read_samples(self) -> list[dict[str, Any]]:
        assert self._job.storage is not None
        return self._rejected.read(self._job.storage)


def masked(value: Any) -> Any:
    """JSON with every text in it made fit to show, keys included."""
    if isinstance(value, Mapping):
        return {masked(key): masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item) for item in value]
    return name_cells(scrub(value)) if isinstance(value, str) else value


def _middle_cut(text: str) -> str:
    half = _MOST_FAILURE_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n…\n{text[-half:]}"
