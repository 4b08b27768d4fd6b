"""The jobs on dstream, with default settings: every batch is committed, synced to disk, and written out as Parquet."""

import contextlib
import dataclasses
import time
from operator import add
from pathlib import Path

import psutil
import pyarrow.csv

from benchmarks.engines.order import CORES, PACE_ROWS, await_dismissal, obey, timed_ms
from dstream import DaskContext, StreamingContext, StreamingListener, tumbling


@contextlib.contextmanager
def dask_context(order):
    with contextlib.ExitStack() as stack:
        master = f"local[{CORES}]"
        if order.engine == "cluster":
            from dstream.cli.local_cluster import local_cluster

            master = stack.enter_context(local_cluster(CORES))
        yield stack.enter_context(DaskContext(master))


@contextlib.contextmanager
def context(order):
    with dask_context(order) as sc, StreamingContext(sc, order.interval_ms / 1000, checkpoint=order.checkpoint) as ssc:
        yield ssc


def words(ssc, order):
    lines = ssc.fileStream(order.input, "text", maxFilesPerBatch=order.files_per_batch)
    return lines.select("unnest(string_split(value, ' ')) AS k").groupBy("k").agg("count(*) AS n").changes()


def ads(ssc, order):
    schema = "ad_id varchar, event_type varchar, event_time bigint"
    events = ssc.fileStream(order.input, "json", schema, maxFilesPerBatch=order.files_per_batch)
    views = events.where("event_type = 'view'").select("ad_id", "epoch_ms(event_time) AS t")
    owned = views.join(pyarrow.csv.read_csv(order.campaigns), on="ad_id").withWatermark("t", "1s")
    return owned.groupBy("campaign_id", window=tumbling("10s")).agg("count(*) AS n")


def lambdas(ssc, order):
    lines = ssc.queueStream([ssc.sparkContext.textFile(",".join(files), CORES) for files in order.batched_files()])
    counts = lines.flatMap(lambda line: line.split(" ")).map(lambda word: (word, 1)).reduceByKey(add)
    return counts.updateStateByKey(lambda new, total: sum(new) + (total or 0)).toTable("k varchar, n bigint")


def sums(ssc, order):
    rows = ssc.fileStream(order.input, "parquet", maxFilesPerBatch=order.files_per_batch)
    return rows.groupBy("k").agg("sum(v) AS n").changes()


JOBS = {job.__name__: job for job in (words, ads, lambdas, sums)}


def deliver(files, folder):
    """Files that are found together hold the watermark still, which would put off all windows to the end."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in map(Path, files):
        (folder / path.name).hardlink_to(path)


def time_batches(ssc, count, arrive=lambda batch: None):
    """The time of each of a job's batches, from listing its input to publishing. Then the job is finished."""
    times = []
    for batch in range(count):
        arrive(batch)
        times.append(timed_ms(ssc.step))
    taken = _rows_in(ssc)
    ssc.processAllAvailable(finish=True)
    if left := _rows_in(ssc) - taken:
        raise AssertionError(f"the timed batches left {left} rows of input")
    return times


def batches(order):
    with context(order) as ssc:
        JOBS[order.job](ssc, order).toFiles(order.out)
        order.answer(batches_ms=time_batches(ssc, order.batches))


def batches_as_they_arrive(order):
    folder, files = Path(order.scratch, "in"), order.batched_files()
    with context(order) as ssc:
        JOBS[order.job](ssc, dataclasses.replace(order, input=str(folder))).toFiles(order.out)
        order.answer(batches_ms=time_batches(ssc, order.batches, lambda batch: deliver(files[batch], folder)))


def backlog(order):
    """All of the input, in batches whose size dstream chooses."""
    with context(order) as ssc:
        JOBS[order.job](ssc, order).toFiles(order.out)
        total_ms = timed_ms(lambda: ssc.processAllAvailable(finish=True))
        order.answer(total_ms=total_ms, batches=ssc.status()["totals"]["batches"])


def pace(order):
    """A live job that has input at every tick. It notes when each batch was due and published, and its rows."""
    noted = []

    class Notes(StreamingListener):
        def onBatchCompleted(self, event):
            batch = event.batchInfo()
            noted.append((batch.batchTime().milliseconds(), batch.processingEndTime(), batch.numRecords()))

    with context(order) as ssc:
        rows = ssc.rateStream(PACE_ROWS * 1000 / order.interval_ms).select("value % 100 AS k", "value AS v")
        rows.groupBy("k").agg("sum(v) AS n").changes().toFiles(order.out)
        ssc.addStreamingListener(Notes())
        ssc.start()
        while len(noted) < 4:
            ssc.awaitTerminationOrTimeout(0.05)
        ssc.awaitTerminationOrTimeout(order.seconds)
    due_ms, published_ms, counts = zip(*noted, strict=True)
    order.answer(interval_ms=order.interval_ms, due_ms=due_ms, published_ms=published_ms, rows=counts)


def idle(order):
    """The share of a core that a live job uses once it has read its folder, and that is used before it starts."""
    with context(order) as ssc:
        JOBS[order.job](ssc, order).toFiles(order.out)
        ssc.processAllAvailable()
        bare = _share_of_a_core(order.seconds) if order.engine == "cluster" else 0
        ssc.start()
        share = _share_of_a_core(order.seconds)
        if (status := ssc.status()["status"]) not in ("idle", "running"):
            raise AssertionError(f"the job is {status}")
        order.answer(interval_ms=order.interval_ms, share=share, bare=bare)


def relay(order):
    """Pass on the even rows of each file that arrives."""
    with context(order) as ssc:
        ssc.fileStream(order.input, "parquet", "arrival bigint, v bigint").where("v % 2 = 0").toFiles(order.out)
        ssc.start()
        await_dismissal()
        order.answer()


def _rows_in(ssc):
    return sum(ssc.status()["totals"]["rows_in"].values())


def _share_of_a_core(seconds):
    def used():
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)

    children = psutil.Process().children(recursive=True)
    time.sleep(seconds / 5)  # What the last batch set going in the background is no cost of idling.
    before, began = used(), time.monotonic()
    time.sleep(seconds)
    return (used() - before) / (time.monotonic() - began)


if __name__ == "__main__":
    obey(batches, batches_as_they_arrive, backlog, pace, idle, relay)
