"""For testing your own jobs and connectors, on the real driver and a manual clock."""

from dstream.core.clock import ManualClock
from dstream.testing.contracts import checkSink, checkSource
from dstream.testing.control import driverOf, jobOf, openJob, setClock, setRunOptions
from dstream.testing.scratch import batches, queue, rows, stream
from dstream.testing.simulation import Simulation, checkRecovery, simulate

__all__ = [
    "ManualClock",
    "Simulation",
    "batches",
    "checkRecovery",
    "checkSink",
    "checkSource",
    "driverOf",
    "jobOf",
    "openJob",
    "queue",
    "rows",
    "setClock",
    "setRunOptions",
    "simulate",
    "stream",
]
