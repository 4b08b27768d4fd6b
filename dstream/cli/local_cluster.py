"""The cluster behind `--workers`: processes on this machine, which listen on loopback only."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

from distributed import Client, WorkerPlugin


class _OwnProcessGroup(WorkerPlugin):
    """A terminal sends Ctrl-C to the whole process group, and workers must live to finish the batch.

    They still end with the driver, even if it is killed, because each watches a pipe to it.
    """

    def setup(self, worker: Any) -> None:
        if hasattr(os, "setpgrp"):
            os.setpgrp()


@contextlib.contextmanager
def local_cluster(workers: int) -> Iterator[Client]:
    """Single-threaded workers, since Python functions hold the interpreter's lock."""
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=workers, threads_per_worker=1, silence_logs=logging.ERROR, **loopback) as client:
        client.register_plugin(_OwnProcessGroup())
        yield client
