"""`StreamingContext`: where a job's streams begin, and what runs and stops it."""

import dataclasses
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from dstream.api.dstreams.sources import DStreamSources
from dstream.api.get_or_create.recovery import Recovery, being_set_up
from dstream.api.listener import Listeners, StreamingListener
from dstream.api.tables.custom_sources import CustomSources
from dstream.api.tables.file_sources import FileSources
from dstream.api.tables.lookups import Lookups
from dstream.api.tables.queries import Queries
from dstream.api.tables.sources import TableSources
from dstream.core.durations import Duration, to_ms
from dstream.core.errors import JobError
from dstream.core.progress import Progress
from dstream.core.settings import whole
from dstream.core.storage import Location
from dstream.driver.job import Job
from dstream.driver.recent import Recent
from dstream.rdd.context import DaskContext
from dstream.ui import serving
from dstream.ui.notebook.cells import kernel_shell
from dstream.ui.notebook.context import InNotebook
from dstream.ui.page.server import Page
from dstream.ui.watch import Watch


class StreamingContext(DStreamSources, TableSources, FileSources, CustomSources, Lookups, Queries, Recovery):
    """Cuts input into batches of `batchDuration`, and runs them on Dask.

    It resumes if `checkpoint` has commits. As a context manager, it stops on exit. A job that keeps none of
    the checkpoint's sinks, or brings one back, is refused until `acceptSinkChangeAt` is the batch that the error names.

    >>> with StreamingContext(batchDuration="1s", checkpoint=folder / "ckpt") as ssc:
    ...     view = ssc.tableStream([pd.DataFrame({"n": [1, 2, 3]})]).where("n > 1").toMemory()
    ...     ssc.processAllAvailable()
    >>> view.toPandas()["n"].tolist()
    [2, 3]
    """

    def __init__(
        self,
        sparkContext: DaskContext | None = None,
        batchDuration: Duration = 1,
        *,
        checkpoint: Location | None = None,
        partitions: int | None = None,
        storageOptions: Mapping[str, Any] | None = None,
        acceptSinkChangeAt: int | None = None,
    ) -> None:
        if not isinstance(sparkContext, DaskContext | None):
            raise JobError(
                f"StreamingContext takes a DaskContext first, not {sparkContext!r}.",
                'Name the rest: batchDuration="1s".',
            )
        interval_ms = to_ms(batchDuration, "batchDuration")
        self._sc, self._owns_sc = sparkContext or DaskContext(), sparkContext is None
        settings, self._partitions = self._sc.settings, partitions
        if partitions is not None:
            settings = dataclasses.replace(settings, partitions=whole(partitions, "partitions"))
        self._job = Job(self._sc.engine, settings, interval_ms)
        self._job.set_checkpoint(*(being_set_up.get() or (checkpoint or settings.checkpoint, storageOptions)))
        if acceptSinkChangeAt is not None and self._job.accepted_at is None:
            self._job.accepted_at = whole(acceptSinkChangeAt, "acceptSinkChangeAt")
        self._listeners, self._recent = Listeners(self._job), Recent()
        self._job.observers.append(self._listeners)
        self._watch = Watch(self._job, self._sc.appName)
        self._notebook = InNotebook(self, self._job) if kernel_shell() else None

    def checkpoint(self, directory: Location, storageOptions: Mapping[str, Any] | None = None) -> None:
        """Keep the job's checkpoint at `directory`, a path or an fsspec URL. Call it before making streams.

        >>> ssc.checkpoint(folder / "ckpt")
        """
        self._job.set_checkpoint(*(being_set_up.get() or (directory, storageOptions)))

    def remember(self, duration: Duration) -> None:
        """Keep each DStream's batches in memory for `duration`, so that `slice` can return them.

        >>> ssc.remember("1m")
        """
        if self._job.driver is not None:
            raise JobError("remember() comes too late: the job has begun to run.")
        self._recent.remember(to_ms(duration, "duration"))

    def addStreamingListener(self, streamingListener: StreamingListener) -> None:
        """Tell a `StreamingListener` of what the job does from now on.

        >>> ssc.addStreamingListener(StreamingListener())
        """
        if not isinstance(streamingListener, StreamingListener):
            raise JobError(f"addStreamingListener takes a StreamingListener, not {streamingListener!r}.")
        self._listeners.added.append(streamingListener)

    def start(self, *, standby: bool = False) -> None:
        """Run a batch at every interval, on a background thread, until `stop()` or a failure.

        With `standby`, first wait in the background until no other driver is running this checkpoint.

        >>> ssc = StreamingContext(batchDuration="10ms")
        >>> ssc.queueStream([[1, 2]]).foreachRDD(lambda rdd: ssc.stop())
        >>> ssc.start()
        >>> ssc.awaitTerminationOrTimeout(60)
        True
        """
        if not standby:
            self._take_checkpoint()
        (self._notebook or self._job).start(standby)
        self._started[:] = [ssc for ssc in (*self._started, self) if not ssc._job.ended.is_set()]

    def awaitTermination(self, timeout: float | None = None) -> None:
        """Wait until the job stops, or for `timeout` seconds. Raises what made it fail."""
        self._job.wait(timeout)

    def awaitTerminationOrTimeout(self, timeout: float) -> bool:
        """Like `awaitTermination`, and says whether the job has stopped."""
        return self._job.wait(timeout)

    def stop(self, stopSparkContext: bool = True, stopGraceFully: bool = False) -> None:
        """Finish and commit the current batch, flush what is buffered, and stop. A stop is always graceful.

        With `stopGraceFully`, a job with DStreams that was started first runs one more tick, as it does in PySpark.
        """
        self._job.wants_last_tick |= stopGraceFully and not self._job.driving
        if stopSparkContext or self._owns_sc:
            self._job.on_close.append(self._sc.stop)
        self._job.stop()
        if self._job.ended.is_set() and (stopSparkContext or self._owns_sc):
            self._sc.stop()

    def step(self) -> Progress | None:
        """Run one batch now, through publishing, and advance the clock by one interval. It needs no `start()`.

        Returns the batch's progress, or `None` if a job of tables had nothing to do.

        >>> ssc.tableStream([pd.DataFrame({"n": [1, 2]})]).foreachBatch(lambda frame, batchId: None)
        >>> ssc.step().rows_in, ssc.step()
        ({'tables': 2}, None)
        """
        self._take_checkpoint()
        return self._job.step()

    def processAllAvailable(self, finish: bool = False) -> None:
        """Run batches back to back until the input that was there is used up and what is due is emitted.

        `finish=True` also closes every window and seals the checkpoint against further input.
        """
        self._take_checkpoint()
        self._job.drain(finish)

    def explain(self) -> str:
        """The job's steps, and the stages that a batch runs as.

        >>> view = ssc.tableStream([pd.DataFrame({"n": [1]})]).where("n > 0").toMemory()
        >>> ssc.explain()
        Steps
          1. tableStream  [source "tables"; parses n]
          2. where(n > 0) <- 1
          3. toMemory <- 2  [state "memory"]
        ...
        """
        return self._job.explain()

    def status(self) -> dict[str, Any]:
        """What the job's card shows, as JSON: its `status`, `totals`, `rates`, `lag_ms`, recent `batches` and more.

        >>> view = stream(n=[1, 2]).toMemory()
        >>> ssc.processAllAvailable()
        >>> ssc.status()["status"], ssc.status()["totals"]["rows_in"]
        ('idle', {'tables': 2})
        """
        return self._watch.summary()

    def serveUI(self, address: str | int = 4040) -> Page:
        """Serve the job's page at `[HOST:]PORT`, by default on loopback, until the page is closed or the program ends.

        >>> with ssc.serveUI(0) as page:
        ...     page.url
        'http://127.0.0.1:.../'
        """
        return serving.serve(self._job, address)

    def __repr__(self) -> str:
        job = self.status()
        return f"<StreamingContext {job['name']!r}, {job['status']}: {self._job.totals}>"

    def _ipython_display_(self) -> None:
        if self._notebook:
            self._notebook.show_card()
        else:
            print(repr(self))

    def _take_checkpoint(self) -> None:
        if self._notebook:
            if self._job.driver is None:  # A job that will be refused must not stop the one that is running.
                self._job.with_retries("the start", self._job.check_sinks)
            self._notebook.take_checkpoint()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.stop(stopSparkContext=False)
        if error is None and not self._job.error_seen:
            self._job.raise_error()
