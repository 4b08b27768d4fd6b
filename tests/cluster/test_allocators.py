"""A worker under a nanny reuses freed memory between dstream's tasks, and gets the nanny's setting back afterwards."""

import platform
import resource

import pytest

from dstream import DaskContext
from dstream.execution import allocators
from dstream.execution.allocators import Allocators
from tests.cluster.jobs import until

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")


def is_reused():
    """Whether a block that has just been freed can be filled again without page faults."""
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        block = b"x" * (30 << 20)
        del block
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 10


def keeps():
    return allocators.ALLOCATORS.keeps  # Through the module, or a copy of the object would be sent to the worker.


def set_idle_seconds(seconds):
    Allocators.idle_seconds, earlier = seconds, Allocators.idle_seconds
    return earlier


@pytest.mark.parametrize("ending", ["idle", "short of memory"])
def test_freed_memory_is_kept_only_while_it_is_wanted_and_there_is_room(client, ending):
    def set_limit(limit, dask_worker):
        manager = dask_worker.memory_manager
        manager.memory_limit, earlier = limit or dask_worker.monitor.get_process_memory() * 2.1, manager.memory_limit
        return earlier

    [idle_seconds] = set(client.run(set_idle_seconds, 600).values())
    [limit] = set(client.run(set_limit, 1 << 40).values())
    try:
        with DaskContext(client) as sc:
            until(lambda: sc.range(4, numSlices=4).count() and all(client.run(keeps).values()))
        assert all(client.run(is_reused).values())
        client.run(*((set_idle_seconds, 0) if ending == "idle" else (set_limit, None)))
        until(lambda: not any(client.run(keeps).values()))
    finally:
        client.run(set_idle_seconds, idle_seconds)
        client.run(set_limit, limit)
