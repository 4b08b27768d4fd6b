"""What Dask remembers of finished batches does not grow with their number."""

import sys
from collections import deque
from types import SimpleNamespace

from dask.utils import key_split
from distributed import profile

from dstream import DaskContext
from dstream.execution.cluster import dask_cleanup
from tests.cluster.jobs import until


def sampled(kinds):
    """One second of a worker's two histories."""
    by_kind, whole = {kind: profile.create() for kind in kinds}, profile.create()
    for tree in by_kind.values():
        profile.process(sys._getframe(), None, tree)
        profile.process(sys._getframe(), None, whole)
    return (0, by_kind), (0, whole)


def test_only_old_profiles_of_dstream_are_dropped():
    seconds = [["dstream-state"], ["dstream-state", "theirs"], ["theirs"], *[["dstream-state"]] * 200]
    by_kind, whole = map(deque, zip(*map(sampled, seconds), strict=True))
    dask_cleanup.tidy_worker(SimpleNamespace(profile_keys_history=by_kind, profile_history=whole))
    kept = dask_cleanup.PROFILE_SECONDS
    assert [list(kinds) for _, kinds in by_kind] == [[], ["theirs"], ["theirs"], *[[]] * (200 - kept), *seconds[-kept:]]
    assert [tree["count"] for _, tree in whole] == [0, 2, 1, *[0] * (200 - kept), *[1] * kept]
    assert profile.merge(*(tree for _, tree in whole))["count"] == 3 + kept


def test_a_real_worker_is_tidied_by_its_tasks(client):
    def age(dask_worker):
        for _ in range(200):
            dask_worker.profile_keys["dstream-old"]["count"] = 1
            dask_worker.cycle_profile()
        for number in range(5000):
            key_split(("dstream-old", number))

    def is_tidy(dask_worker):
        old = sum("dstream-old" in kinds for _, kinds in dask_worker.profile_keys_history)
        return old <= dask_cleanup.PROFILE_SECONDS and key_split.cache_info().currsize < 5000

    client.run(age)
    assert not any(client.run(is_tidy).values())
    with DaskContext(client) as sc:
        client.run(lambda: dask_cleanup._due_at.clear())
        until(lambda: sc.range(4, numSlices=4).count() and all(client.run(is_tidy).values()))
    assert "count" in client.profile()


def test_the_scheduler_forgets_keys(client):
    with DaskContext(client) as sc:
        sc.range(20, numSlices=20).count()
    assert client.run_on_scheduler(lambda: key_split.cache_info().currsize) >= 20
    client.run_on_scheduler(dask_cleanup.tidy_scheduler)
    assert client.run_on_scheduler(lambda: key_split.cache_info().currsize) < 20
