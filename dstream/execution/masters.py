"""From a user's `master` to an executor."""

import re
import sys
from typing import Any

from dask.system import CPU_COUNT

from dstream.core import codes
from dstream.execution.executors import Executor, Threads


def connect(master: Any) -> Executor:
    """`None` is the active Dask client, else threads; `"local[N]"` is threads; the rest name a cluster."""
    if isinstance(master, Executor):
        return master
    if master is None:
        master = _active_client() or "local[*]"
    if isinstance(master, str):
        if local := re.fullmatch(r"local(?:\[\s*(\*|[1-9]\d*)\s*(?:,\s*\d+\s*)?\])?", master):
            return Threads(CPU_COUNT if local[1] == "*" else int(local[1] or 1))
        if not re.fullmatch(r"(?:tcp|tls|inproc|ucxx?|wss?)://.+|[^/\s]+:\d+", master):
            raise codes.INVALID_ARGUMENT(
                f"master {master!r} is neither threads nor a Dask scheduler.",
                'Use "local[N]", "local[*]", an address such as "tcp://scheduler:8786", or a distributed.Client.',
            )
    from dstream.execution.cluster.executor import Cluster

    return Cluster(master)


def _active_client() -> Any:
    if "distributed" not in sys.modules:
        return None
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None
