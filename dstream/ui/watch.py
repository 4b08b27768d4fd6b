"""A job as cards, the page and metrics see it: plain data, with every secret masked.

It is read from other threads, and takes no lock that the driver holds for longer than an append.
The driver only counts and appends here, and all that is kept is bounded. Readers get copies.
"""

import bisect
import contextlib
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Commit, Plan
from dstream.checkpoint.writer import published_name
from dstream.core.errors import DStreamError, format_failure
from dstream.core.messages import log
from dstream.core.progress import Progress
from dstream.core.secrets import scrub
from dstream.core.storage import Storage
from dstream.driver.explain import described, outline
from dstream.driver.job import Job
from dstream.execution.engine import StageTimes
from dstream.execution.stages import Outline
from dstream.graph.observer import Observer
from dstream.ui.frames import format_ms, middle_cut
from dstream.ui.notebook.cells import name_cells

STATUSES = ("failed", "waiting", "behind", "running", "idle", "standby", "starting", "stopped", "finished")
"""Of several jobs, the status that comes first here speaks for all."""

UNHEALTHY = ("failed", "waiting")
ENDED = ("failed", "stopped", "finished")
KEPT_BATCHES = 300
DURATION_BOUNDS_MS = (10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 300_000)
_COUNTED = ("rows_in", "rows_out", "rejected", "unmatched")
_RATE_SECONDS = 30
_BATCHES_FOR_STAGES = 20

_ROWS = 4
_KEPT_FILES = 16
_SHOWN_CHARACTERS = 400
_SEARCHED_CHARACTERS = 10_000

Row = dict[str, Any]

_LEAST_TIMEOUT_MS = 5000
"""A job is behind, or idle, after two intervals or this long. Less would flap with every hiccup."""

_TIMEOUT_SECONDS = 1.5
T = TypeVar("T")


class RecentBatches(Observer):
    """Times are seconds on the monotonic clock, since a job's own clock may be a manual one."""

    def __init__(self) -> None:
        self.began_at: float | None = None
        """When the batch under way began, if there is one."""

        self.has_input = False
        self.committed_at = self.input_at = -float("inf")
        self._opened_at = time.monotonic()
        self._seen: deque[tuple[float, Progress]] = deque(maxlen=KEPT_BATCHES)
        self._counts: dict[str, Counter[str]] = {name: Counter() for name in _COUNTED}
        self._durations, self._duration_ms = [0] * (len(DURATION_BOUNDS_MS) + 1), 0.0
        self._lock = threading.Lock()

    def opened(self, commit: Commit | None) -> None:
        if not self._seen:
            self._opened_at = time.monotonic()

    def batch_started(self, plan: Plan) -> None:
        self.began_at, self.has_input = self.began_at or time.monotonic(), bool(plan.inputs)

    def output_ended(self, plan: Plan, index: int, label: str, error: BaseException | None) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.began_at = None

    def batch_committed(self, progress: Progress) -> None:
        with self._lock:
            self.began_at, self.committed_at = None, time.monotonic()
            if any(progress.rows_in.values()):
                self.input_at = self.committed_at
            self._seen.append((self.committed_at, progress))
            for name, counts in self._counts.items():
                counts.update(getattr(progress, name))
            self._durations[bisect.bisect_left(DURATION_BOUNDS_MS, progress.duration_ms)] += 1
            self._duration_ms += progress.duration_ms

    def batches(self) -> list[Progress]:
        """Oldest first."""
        with self._lock:
            return [progress for _, progress in self._seen]

    def totals(self) -> dict[str, Any]:
        """Counts for the whole run. `durations` counts batches by `DURATION_BOUNDS_MS`."""
        with self._lock:
            counts = {name: dict(counts) for name, counts in self._counts.items()}
            durations = {"durations": list(self._durations), "duration_ms": self._duration_ms}
            return {"batches": sum(self._durations), **counts, **durations}

    def rates(self, now: float, interval_ms: int) -> dict[str, float]:
        """Rows a second, over the half minute or the three intervals before `now`, whichever is longer.

        A batch has an interval's worth of rows, so they are never spread over less than that.
        """
        with self._lock:
            seen = list(self._seen)
        known_since = seen[0][0] if len(seen) == KEPT_BATCHES else self._opened_at
        since = max(known_since, now - max(_RATE_SECONDS, 3 * interval_ms / 1000))
        inside = [progress for at, progress in seen if at > since]
        seconds = max(now - since, interval_ms / 1000, 0.001)
        return {name: sum(sum(getattr(p, name).values()) for p in inside) / seconds for name in ("rows_in", "rows_out")}

    def stage_ms(self) -> dict[str, float]:
        """Each stage's task time, as a mean over the last few batches, slowest first."""
        batches = self.batches()[-_BATCHES_FOR_STAGES:]
        sums: Counter[str] = Counter()
        for progress in batches:
            sums.update(progress.stage_ms)
        return {stage: total / len(batches) for stage, total in sums.most_common()}


def _stage_means(batches: Sequence[StageTimes], drawn: Sequence[Outline], labels: Sequence[str]) -> list[Row]:
    """The times of the stages that ran, slowest first, under the numbers of the stages that are drawn.

    The two differ: a small batch runs several drawn stages as one, and users' functions of whole RDDs add stages of
    their own. Names do not tell stages apart, so steps are matched by where they were made. What is drawn goes by the
    drawn steps, and a callback's actions by its label in `labels`.
    """
    of_site = {site: number for number, stage in enumerate(drawn, 1) for site in stage.sites if site.name}
    of_node: dict[int, set[int]] = defaultdict(set)
    for number, stage in enumerate(drawn, 1):
        for site in stage.sites:
            of_node[site.node].add(number)
    sums: dict[tuple[str, tuple[int, ...]], float] = defaultdict(float)
    for times in batches if drawn else ():
        for (name, sites), ms in times.items():
            # A step that is not drawn belongs to its node's stage, or to its last if nothing else places the stage.
            options = [{of_site[site]} if site in of_site else of_node[site.node] for site in sites]
            found = {min(each) for each in options if len(each) == 1} or {max(each) for each in options if each}
            if stages := tuple(sorted(found)):
                name = " -> ".join(drawn[number - 1].name for number in stages)
            elif sites:
                name = f"{labels[sites[-1].node]}: {name}"
            sums[name, stages] += ms
    slowest = Counter(sums).most_common()
    return [{"name": name, "stages": stages, "ms": ms / len(batches)} for (name, stages), ms in slowest]


class RejectedSamples:
    """A few of the newest rows for each reason. The driver's thread notes files, and one other thread reads a few."""

    def __init__(self) -> None:
        self._files: dict[str, deque[str]] = {}
        self._tails: dict[tuple[str, str], list[Row]] = {}

    def note(self, reason: str, files: Sequence[str]) -> None:
        """A batch has rejected rows for `reason` into `files`, the newest last."""
        self._files.setdefault(reason, deque(maxlen=_KEPT_FILES)).extend(files)

    def read(self, storage: Storage) -> tuple[list[Row], list[str]]:
        """The rows, newest first, and the reasons whose newest files are all gone or damaged.

        Each file is read once. One that cannot be is skipped, and tried again next time.
        """
        tails, samples, unreadable = {}, [], []
        for reason, files in self._files.copy().items():
            rows: list[Row] = []
            for name in reversed(files.copy()):
                if len(rows) < _ROWS:
                    tails[reason, name] = self._tails.get((reason, name)) or _tail(storage, name, reason)
                    rows += tails[reason, name]
            samples += rows[:_ROWS]
            if not rows:
                unreadable.append(reason)
        self._tails = tails
        return sorted(samples, key=lambda row: -row["batch"]), unreadable


def _tail(storage: Storage, staged: str, reason: str) -> list[Row]:
    """A file's last rows, newest first."""
    import pyarrow.parquet as pq

    rows: deque[Row] = deque(maxlen=_ROWS)
    try:
        with storage.fs.open(storage.path(published_name(staged)), "rb") as file:
            for part in pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False).iter_batches(use_threads=False):
                rows.extend(part.filter(pc.equal(part["reason"], reason))[-_ROWS:].to_pylist())
    except (OSError, pa.ArrowException):
        log.debug("could not read rejected rows", exc_info=True)
        return []
    texts = ("reason", "origin", "detail", "record")
    return [{"batch": row["batch"], **{name: _short(row[name] or "") for name in texts}} for row in reversed(rows)]


def _short(text: str) -> str:
    masked = scrub(text[:_SEARCHED_CHARACTERS])  # First, since half a URL would not be known for one.
    return masked if len(masked) <= _SHOWN_CHARACTERS else f"{masked[:_SHOWN_CHARACTERS]}…"


class Probe(Generic[T]):
    """A value that takes a call to storage or to the cluster, which may hang, so it is fetched in the background.

    `value` is the last answer that came. At most one call is under way, and none unless someone asks.
    """

    def __init__(self, value: T, fresh_seconds: float) -> None:
        self.value, self._fresh_seconds = value, fresh_seconds
        self._asked_at, self._asking = -float("inf"), threading.Lock()

    @property
    def expected(self) -> bool:
        """Whether an answer is on its way, and worth waiting a moment for."""
        return self._asking.locked() and time.monotonic() - self._asked_at < _TIMEOUT_SECONDS

    def refresh(self, ask: Callable[[], T]) -> None:
        """Ask again, on another thread, if the value is stale."""
        if time.monotonic() - self._asked_at >= self._fresh_seconds and self._asking.acquire(blocking=False):
            self._asked_at = time.monotonic()
            with contextlib.suppress(RuntimeError):  # Python is exiting.
                threading.Thread(target=self._run, args=[ask], name="dstream-probe", daemon=True).start()

    def _run(self, ask: Callable[[], T]) -> None:
        try:
            self.value = ask()
        except Exception:  # If it matters to the job, the driver meets it too, and reports it.
            log.debug("could not refresh a part of the page", exc_info=True)
        finally:
            self._asking.release()


class Watch(RecentBatches):
    """The status and metrics of one context's job. No call waits for the driver, storage or the cluster."""

    def __init__(self, job: Job, name: str) -> None:
        super().__init__()
        self._job, self._name, self._rejected = job, name, RejectedSamples()
        self._stages: Probe[list[Outline]] = Probe([], fresh_seconds=10)
        self._samples = Probe((list[Row](), list[str]()), fresh_seconds=0)
        self._stage_times: deque[StageTimes] = deque(maxlen=_BATCHES_FOR_STAGES)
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
        self._stage_times.append(stage_times)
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
        stages, (samples, unreadable), driver = self._stages.value, self._samples.value, self._job.driver
        labels = [node.label for node in driver.graph.nodes] if driver else []
        times = _stage_means(self._stage_times.copy(), stages, labels)
        return {
            **self.summary(),
            **masked({**cluster, "stages": described(stages), "stage_times": times}),
            "threads": None if executor.remote else executor.threads,
            "rejected_samples": samples,
            "rejected_unreadable": unreadable,
        }

    def refresh(self) -> None:
        """Have stale details fetched."""
        if driver := self._job.driver:
            self._stages.refresh(lambda: outline(driver.graph, driver.names, driver.engine, driver.settings))
            self._samples.refresh(lambda: self._rejected.read(driver.writer.storage))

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


def masked(value: Any) -> Any:
    """JSON with every text in it made fit to show, keys included."""
    if isinstance(value, Mapping):
        return {masked(key): masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item) for item in value]
    return name_cells(scrub(value)) if isinstance(value, str) else value
