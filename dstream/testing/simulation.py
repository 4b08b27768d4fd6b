"""For testing your own jobs: batches in, batches out, on a manual clock, with a restart or a crash at any point.

Nothing is faked but the clock and the crashes. A job runs on the real driver, with a real checkpoint, and what it
publishes is taken from a sink that is exactly-once in the way that every other is.
"""

import base64
import contextlib
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from dstream.api.context import StreamingContext
from dstream.api.dstream import DStream
from dstream.api.table import TableStream
from dstream.checkpoint.records import Json
from dstream.core import codes, pickles
from dstream.core.clock import ManualClock
from dstream.core.columns import visible
from dstream.core.durations import Duration, to_ms
from dstream.core.storage import Location, Storage
from dstream.core.task import Task
from dstream.graph.contracts import EngineSink
from dstream.graph.sink import SinkNode
from dstream.rdd.context import DaskContext
from dstream.state.cache import CACHE

Rows = list[Any]


class Simulation:
    """Runs a job a batch at a time, on a manual clock. `published` has the rows of each step; a table's are dicts.

    `points` counts the moments at which the job could have crashed: before and after each change to the checkpoint.

    Args:
        build: Builds the job in the given context, at each start. It returns the stream to watch, or `None`.
        batchDuration: The batch interval.
        start: The first batch's time, in UTC if it has no zone. The default is now.
        master: Where the job runs, as for `DaskContext`.
        partitions: As for `StreamingContext`.
        checkpoint: A checkpoint that is kept. By default it is temporary.
        crashAt: The point at which the job crashes, and is started again.

    >>> from dstream.testing import Simulation
    >>> with Simulation(lambda ssc: ssc.queueStream([[1], [2]]).window(2)) as run:
    ...     run.step(), run.restart(), run.step()
    ([1], None, [1, 2])
    """

    def __init__(
        self,
        build: Callable[[StreamingContext], Any],
        *,
        batchDuration: Duration = 1,
        start: datetime | None = None,
        master: Any = "local[2]",
        partitions: int | None = None,
        checkpoint: Location | None = None,
        crashAt: int | None = None,
    ) -> None:
        self.published: list[Rows] = []
        self.crashes = self.points = 0
        self.crashAt = crashAt
        self._build, self._master, self._partitions = build, master, partitions
        self._interval_ms = to_ms(batchDuration, "batchDuration")
        start = start or datetime.now(UTC)
        start_ms = int((start if start.tzinfo else start.replace(tzinfo=UTC)).timestamp() * 1000)
        self._time_ms = (start_ms // self._interval_ms - 1) * self._interval_ms
        self._folder = None if checkpoint else tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.checkpoint = checkpoint or Path(self._folder.name)  # type: ignore[union-attr]
        self._clock, self._lock, self._watch = ManualClock(self._time_ms), threading.Lock(), _Watch()
        self._ssc: StreamingContext | None = None

    def step(self) -> Rows:
        """Move the clock on by one interval, run that batch, and return what was published."""
        self._clock.time_ms = self._time_ms = self._time_ms + self._interval_ms
        self._surviving(self._tick)
        return self._collect()

    def finish(self) -> Rows:
        """Use up the input and close every window, as `processAllAvailable(finish=True)` does, and return the rows."""
        self._surviving(lambda ssc: ssc.processAllAvailable(finish=True))
        return self._collect()

    def restart(self, build: Callable[[StreamingContext], Any] | None = None, partitions: int | None = None) -> None:
        """Stop gracefully. The next step runs in a new context.

        Args:
            build: The edited job, if it changes.
            partitions: The new parallelism, if it changes.
        """
        if self._ssc is not None:
            self._surviving(lambda ssc: ssc.stop())
        self._ssc, self._build, self._partitions = None, build or self._build, partitions or self._partitions

    def close(self) -> None:
        """Stop the job, and delete its checkpoint unless that was given. What that publishes joins the last step."""
        try:
            self.restart()
            if self.published:
                self.published[-1] = self.published[-1] + self._watch.take()
        finally:
            if self._folder:
                self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _tick(self, ssc: StreamingContext) -> None:
        assert ssc._job.driver is not None
        timing = ssc._job.driver.timing
        if not timing.ticks:  # A table job commits nothing at an idle tick, and so does not know that it had them.
            timing.passed(self._time_ms - self._interval_ms, self._time_ms)
        while not ssc._job.driver.sealed and (timing.last_ms is None or timing.last_ms < self._time_ms):
            ssc.step()

    def _surviving(self, action: Callable[[StreamingContext], object]) -> None:
        while True:
            try:
                action(self._ssc or self._open())
                return
            except _Crash:
                self.crashes += 1
                self._abandon()
            except BaseException:
                self._abandon()
                raise

    def _abandon(self) -> None:
        ssc, self._ssc = self._ssc, None
        if ssc is not None and isinstance(storage := ssc._job.storage, _MortalStorage):
            storage.dead = True
            with contextlib.suppress(_Crash):
                ssc.stop()

    def _open(self) -> StreamingContext:
        CACHE.clear()
        sc = DaskContext(self._master)
        ssc = self._ssc = StreamingContext(sc, self._interval_ms / 1000, partitions=self._partitions)
        storage = ssc._job.storage = _MortalStorage(self.checkpoint, self._crashes_here)
        stream = self._build(ssc)
        ssc._job.storage, ssc._job.clock = storage, self._clock  # The job may have named a checkpoint of its own.
        if isinstance(stream, TableStream) and stream._plan.properties.updates:
            stream = stream.changes().select("* EXCLUDE (_batch)")
        if isinstance(stream, DStream | TableStream):
            ssc._job.add_output(SinkNode("watch", stream._node, self._watch))
        elif stream is not None:
            raise codes.INVALID_ARGUMENT(f"a simulated job returns a stream or None, not {type(stream).__name__}.")
        ssc._job.open()
        return ssc

    def _crashes_here(self) -> bool:
        with self._lock:
            self.points += 1
            return self.points - 1 == self.crashAt

    def _collect(self) -> Rows:
        self.published.append(self._watch.take())
        return self.published[-1]


def simulate(
    job: Callable[..., Any],
    *inputs: Sequence[Any],
    steps: int | None = None,
    restartAfter: Collection[int] = (),
    finish: bool = False,
    **options: Any,
) -> Simulation:
    """Run a job over given batches, and return the `Simulation`, whose `published` has the rows of each step.

    Args:
        job: Takes a stream for each input, and returns the stream to watch.
        *inputs: Each is a list of batches. Lists of rows make a `DStream`, and tables a `TableStream`.
        steps: How many intervals pass. By default, as many as the longest input has batches.
        restartAfter: The steps, counted from 0, after which the job is restarted.
        finish: Add a last step that closes every window.
        **options: Those of `Simulation`.

    >>> from dstream.testing import simulate
    >>> def total(numbers):
    ...     return numbers.map(lambda n: (0, n)).updateStateByKey(lambda new, old: sum(new) + (old or 0))
    >>> run = simulate(total, [[4], [], [1, 2]], crashAt=9)
    >>> run.crashes, run.published
    (1, [[(0, 4)], [(0, 4)], [(0, 7)]])
    """

    def build(ssc: StreamingContext) -> Any:
        are_tables = [any(hasattr(batch, "columns") for batch in given) for given in inputs]
        sources = [ssc.tableStream if is_table else ssc.queueStream for is_table in are_tables]
        return job(*(source(given) for source, given in zip(sources, inputs, strict=True)))

    if not inputs:
        raise codes.INVALID_ARGUMENT("simulate needs an input.", "For a job with sources of its own, use Simulation.")
    with Simulation(build, **options) as run:
        for number in range(max(map(len, inputs)) if steps is None else steps):
            run.step()
            if number in restartAfter:
                run.restart()
        if finish:
            run.finish()
    return run


def checkRecovery(job: Callable[..., Any], *inputs: Sequence[Any], **options: Any) -> list[Rows]:
    """Assert that no restart, and no crash at any point, changes what `simulate` publishes; and return that.

    Args:
        job: As for `simulate`. The order of its rows within a step is ignored.
        *inputs: As for `simulate`.
        **options: Those of `simulate`, except `checkpoint`.

    >>> from dstream.testing import checkRecovery
    >>> checkRecovery(lambda numbers: numbers.countByWindow(2, 1), [[7], [8]])
    [[1], [2]]
    """
    if "checkpoint" in options:
        raise codes.INVALID_ARGUMENT("checkRecovery takes no checkpoint, as each of its runs needs a new one.")
    options.setdefault("start", datetime.now(UTC))
    unbroken = simulate(job, *inputs, **options)
    faults: dict[str, dict[str, Any]] = {"a restart after every step": {"restartAfter": range(len(unbroken.published))}}
    faults |= {f"crashAt={point}": {"crashAt": point} for point in range(unbroken.points)}
    for name, fault in faults.items():
        got, wanted = simulate(job, *inputs, **options | fault).published, unbroken.published
        for number, (rows, right) in enumerate(zip(got, wanted, strict=True)):
            if sorted(map(repr, rows)) != sorted(map(repr, right)):
                raise AssertionError(f"with {name}, step {number} published {rows!r}, not {right!r}")
    return unbroken.published


class _Crash(BaseException):
    """Not an `Exception`, so that nothing retries or cleans up after it."""


class _MortalStorage(Storage):
    """A checkpoint that takes no more changes from a process that has crashed. A worker's copy is immortal."""

    def __init__(self, url: Location, crashes_here: Callable[[], bool]) -> None:
        super().__init__(url)
        self.dead, self._crashes_here = False, crashes_here

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_crashes_here": bool}

    def write(self, name: str, data: bytes | memoryview, *, durable: bool = True) -> None:
        with self._points():
            super().write(name, data, durable=False)

    def create(self, name: str, data: bytes) -> None:
        with self._points():
            super().create(name, data)

    def publish(self, moves: Iterable[tuple[str, str]]) -> None:
        for move in moves:
            with self._points():
                super().publish([move])

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with self._points():
                super().delete([name])

    @contextlib.contextmanager
    def _points(self) -> Iterator[None]:
        self._point()
        yield
        self._point()

    def _point(self) -> None:
        if self.dead or self._crashes_here():
            self.dead = True
            raise _Crash


class _Watch(EngineSink):
    """Its receipts hold the rows. It outlives every context, as a real destination does."""

    default_name = origin = "watch"

    def __init__(self) -> None:
        self._rows: Rows = []
        self._marker: int | None = None

    def __reduce__(self) -> Any:
        return _Watch, ()

    def check(self, job: str, resumed: bool) -> None:
        pass

    def open(self, job: str, next_batch: int, resumed: bool) -> None:
        if self._marker is None:  # What an earlier simulation left in the checkpoint is not this one's output.
            self._marker = next_batch - 1

    def stage(self, rows: Any, task: Task) -> Json:
        plain = rows.select(visible(rows.schema).names).to_pylist() if isinstance(rows, pa.Table) else rows
        return [task.partition, base64.b64encode(pickles.dumps(plain)).decode()]

    def publish(self, job: str, batch: int, receipts: list[Json]) -> None:
        if self._marker is not None and batch > self._marker:
            self._rows += [row for _, text in sorted(receipts) for row in pickles.loads(base64.b64decode(text))]
            self._marker = batch

    def take(self) -> Rows:
        rows, self._rows = self._rows, []
        return rows
