"""A job as cards, the page and metrics see it: plain data, with every secret masked.

It is read from other threads, and takes no lock that the driver holds for longer than an append.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from dstream.core.errors import DStreamError, format_failure
from dstream.core.messages import log
from dstream.core.progress import Progress
from dstream.core.secrets import scrub
from dstream.driver.explain import described, outline
from dstream.driver.job import Job
from dstream.execution.engine import StageTimes
from dstream.execution.stages import Outline
from dstream.ui.html import format_ms, middle_cut
from dstream.ui.notebook.cells import name_cells
from dstream.ui.recent import ENDED, RecentBatches, RecentStages
from dstream.ui.samples import RejectedSamples, Samples

_LEAST_TIMEOUT_MS = 5000
"""A job is behind, or idle, after two intervals or this long. Less would flap with every hiccup."""
T = TypeVar("T")

_TIMEOUT_SECONDS = 1.5


class Probe(Generic[T]):
    """A value that takes a call to storage or to the cluster, which may hang, so it is fetched in the background.

    `value` is the last answer that came. At most one call is under way, and none unless someone asks.
    """

    def __init__(self, ask: Callable[[], T], value: T, fresh_seconds: float) -> None:
        self.value, self._ask, self._fresh_seconds = value, ask, fresh_seconds
        self._asked_at = -float("inf")
        self._asking = threading.Lock()

    @property
    def expected(self) -> bool:
        """Whether an answer is on its way, and worth waiting a moment for."""
        return self._asking.locked() and time.monotonic() - self._asked_at < _TIMEOUT_SECONDS

    def refresh(self) -> None:
        """Ask again, on another thread, if the value is stale."""
        if time.monotonic() - self._asked_at >= self._fresh_seconds and self._asking.acquire(blocking=False):
            self._asked_at = time.monotonic()
            with contextlib.suppress(RuntimeError):  # Python is exiting.
                threading.Thread(target=self._run, name="dstream-probe", daemon=True).start()

    def _run(self) -> None:
        try:
            self.value = self._ask()
        except Exception:  # If it matters to the job, the driver meets it too, and reports it.
            log.debug("could not refresh a part of the page", exc_info=True)
        finally:
            self._asking.release()


class Watch(RecentBatches):
    """The status and metrics of one context's job. No call waits for the driver, storage or the cluster."""

    def __init__(self, job: Job, name: str) -> None:
        super().__init__()
        self._job, self._name, self._rejected = job, name, RejectedSamples()
        self._stages: Probe[list[Outline]] = Probe(self._read_stages, [], fresh_seconds=10)
        self._samples = Probe(self._read_samples, Samples([], []), fresh_seconds=0)
        self._stage_times = RecentStages()
        self._attempt: tuple[StageTimes, Mapping[str, Sequence[str]]] = {}, {}
        job.observers.append(self)

    @classmethod
    def of(cls, *jobs: Job) -> list["Watch"]:
        """The watches of some jobs. One whose context is still being made has none yet."""
        return [observer for job in jobs for observer in job.observers if isinstance(observer, cls)]

    def batch_ran(self, stage_times: StageTimes, rejected_files: Mapping[str, Sequence[str]]) -> None:
        self._attempt = dict(stage_times), rejected_files

    def batch_committed(self, progress: Progress) -> None:
        stage_times, staged = self._attempt
        self._stage_times.add(stage_times)
        if progress.rejected and self._job.driver and (commit := self._job.driver.commit):
            committed = set(commit.rejected_files)
            for reason in progress.rejected:  # The commit may be an older driver's, with other files.
                own = [name for name in staged.get(reason, ()) if name in committed]
                self._rejected.note(reason, own or commit.rejected_files)
        super().batch_committed(progress)

    def summary(self) -> dict[str, Any]:
        """Its status and figures, as JSON with no secret in it."""
        job = self._job
        is_over = job.ended.is_set()  # First, so that what follows is final if this is true.
        batches, error = self.batches(), job.error
        lag_ms = 0 if is_over else self._lag_ms(batches[-1] if batches else None)
        status, detail = ("failed", "") if error else self._status(is_over, lag_ms)
        rates = self.rates(time.monotonic(), job.interval_ms if job.started else 0)
        figures = {
            "name": self._name,
            "status": status,
            "detail": detail,
            "failure": error and middle_cut(format_failure(error).rstrip()),
            "error_code": error.code if isinstance(error, DStreamError) else None,
            "checkpoint": job.storage and job.storage.url,
            "live": job.started,
            "interval_ms": job.interval_ms,
            "lag_ms": lag_ms,
            "totals": self.totals(),
            "rates": dict.fromkeys(rates, 0.0) if status in ENDED else rates,
            "stage_ms": self.stage_ms(),
            "last": vars(batches[-1]) if batches else None,
        }
        return {**masked(figures), "batches": [self._point(progress) for progress in batches]}

    def details(self) -> dict[str, Any]:
        """The summary, and the stages, workers and rejected rows as they were last seen."""
        executor = self._job.engine.executor
        cluster = {"workers": [worker._asdict() for worker in executor.workers()], "dashboard": executor.dashboard_link}
        stages, samples, driver = self._stages.value, self._samples.value, self._job.driver
        labels = [node.label for node in driver.graph.nodes] if driver else []
        return {
            **self.summary(),
            **masked({**cluster, "stages": described(stages), "stage_times": self._stage_times.means(stages, labels)}),
            "threads": None if executor.remote else executor.threads,
            "rejected_samples": samples.rows,
            "rejected_unreadable": samples.unreadable,
        }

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
        job, timeout_ms = self._job, max(_LEAST_TIMEOUT_MS, 2 * self._job.interval_ms)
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
        if lag_ms > timeout_ms:
            return "behind", f"by about {format_ms(lag_ms)}"
        if (self.began_at and self.has_input) or (time.monotonic() - self.input_at) * 1000 < timeout_ms:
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

    def _read_stages(self) -> list[Outline]:
        job, driver = self._job, self._job.driver
        assert driver is not None
        return outline(driver.graph, driver.names, job.engine, job.settings)

    def _read_samples(self) -> Samples:
        assert self._job.storage is not None
        return self._rejected.read(self._job.storage)


def masked(value: Any) -> Any:
    """JSON with every text in it made fit to show, keys included."""
    if isinstance(value, Mapping):
        return {masked(key): masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item) for item in value]
    return name_cells(scrub(value)) if isinstance(value, str) else value
