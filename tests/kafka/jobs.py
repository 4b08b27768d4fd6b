"""Jobs over Kafka, as tests make and restart them."""

import contextlib

import dask
from confluent_kafka import TopicPartition

from dstream import DaskContext, StreamingContext
from dstream.testing import ManualClock, setClock
from tests.kafka.clusters import DEADLINE_S

NOW_MS = 1_700_000_000_000


@contextlib.contextmanager
def job(checkpoint, master="local[2]", *, now_ms=NOW_MS, partitions=None, **settings):
    """One run, on a manual clock unless `now_ms` is `None`. `batch_bytes` fixes the most that a batch takes."""
    if size := settings.pop("batch_bytes", None):
        settings |= {"first_batch_size": size, "max_batch_size": size}
    with dask.config.set({f"dstream.{name.replace('_', '-')}": value for name, value in settings.items()}):
        sc = DaskContext(master)
        try:
            with StreamingContext(sc, checkpoint=checkpoint, partitions=partitions) as ssc:
                if now_ms is not None:
                    setClock(ssc, ManualClock(now_ms))
                yield ssc
        finally:
            sc.stop()


def collect(stream):
    """A list that gets the rows of this run's batches."""
    rows = []
    stream.foreachBatch(lambda frame, batch: rows.extend(frame.to_dict("records")))
    return rows


def read_on(checkpoint, kafka, topics, **arguments):
    """The text values that one more run reads."""
    with job(checkpoint) as ssc:
        rows = collect(ssc.kafkaStream(kafka.servers, topics, "text", **arguments).named("in"))
        ssc.processAllAvailable()
    return [row["value"] for row in rows]


def leave_a_plan(checkpoint, kafka, topic, **arguments):
    """A run whose one batch is planned and read, and never committed. Returns the values that it read."""
    seen = []

    def fail(frame, batch):
        seen.extend(frame["value"])
        raise KeyboardInterrupt

    with job(checkpoint) as ssc, contextlib.suppress(KeyboardInterrupt):
        ssc.kafkaStream(kafka.servers, topic, "text", **arguments).named("in").foreachBatch(fail)
        ssc.step()
    return seen


def saved_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def shown_offset(kafka, topic):
    """Of partition 0, in the group that is named after the topic."""
    with kafka.consumer(group=topic) as consumer:
        return consumer.committed([TopicPartition(topic, 0)], DEADLINE_S)[0].offset
