"""The driver that `test_kills.py` kills. It copies a topic, and counts its rows by key."""

import itertools
import os
import signal
import sys

import dask

from dstream import StreamingContext
from dstream.connectors.kafka.transactions import TransactionalSender
from dstream.core.errors import Superseded

SUPERSEDED = 3


def run(checkpoint, servers, given, copies, counts, pause_at=None, batch_bytes=2000):
    """With `pause_at`, the process stops itself in that transaction, when its messages have been sent.

    Batches are small, so that the driver has a backlog and is at work whenever it is killed.
    """
    commit, commits = TransactionalSender.commit, itertools.count(1)

    def pausing(sender, marker):
        if next(commits) == pause_at:
            os.kill(os.getpid(), signal.SIGSTOP)
        commit(sender, marker)

    TransactionalSender.commit = pausing
    dask.config.set({"dstream.first-batch-size": batch_bytes, "dstream.max-batch-size": batch_bytes})
    try:
        with StreamingContext(batchDuration="50ms", checkpoint=checkpoint) as ssc:
            rows = ssc.kafkaStream(servers, given, "json", "id bigint")
            rows.toKafka(servers, copies, key="id")
            rows.groupBy("id % 5 AS k").agg("count(*) AS n").toKafka(servers, counts)
            ssc.start()
            ssc.awaitTermination()
    except Superseded:
        sys.exit(SUPERSEDED)
