"""From a seed to a job, its faults, and a verdict."""

from unittest import mock

from tests.simulation.jobs import Lottery, Windows
from tests.simulation.world import World


def simulate(seed, faults=None, batches=10, strict=True):
    """Raises `AssertionError` if a driver fails for any reason but an injected one, or if the results are wrong."""
    job = (Lottery, Windows)[seed % 2](seed, batches)
    with mock.patch("dstream.state.merging._FAN_IN", 2):  # So that a short job merges in the background often.
        world = World(job, seed, faults, strict).run()
    job.check(world.files)
    return world
