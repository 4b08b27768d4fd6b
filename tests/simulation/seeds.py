"""From a seed to a job, its faults, and a verdict."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

from tests.simulation.jobs import Lottery, Windows
from tests.simulation.world import World


def simulate(seed, faults=None, batches=10, strict=True):
    """Raises `AssertionError` if a driver fails for any reason but an injected one, or if the results are wrong."""
    job = (Lottery, Windows)[seed % 2](seed, batches)
    with (
        # So that a short job often merges in the background, and pools its commits' entries.
        mock.patch("dstream.state.compaction._FAN_IN", 2),
        mock.patch("dstream.checkpoint.records._LEAST_BYTES", 1),
        # Reads that a task would make at once come in turn, so that a seed fixes their order.
        mock.patch("dstream.execution.exchange.ThreadPoolExecutor", lambda *_: nullcontext(SimpleNamespace(map=map))),
    ):
        world = World(job, seed, faults, strict).run()
    job.check(world.files)
    return world
