"""For testing your own jobs and connectors, on the real driver and a manual clock."""

from dstream.testing.contracts import checkSink, checkSource
from dstream.testing.scratch import batches, queue, rows, stream
from dstream.testing.simulation import Simulation, checkRecovery, simulate

__all__ = ["Simulation", "batches", "checkRecovery", "checkSink", "checkSource", "queue", "rows", "simulate", "stream"]
