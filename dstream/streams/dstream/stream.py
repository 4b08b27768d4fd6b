"""`DStream`, put together from the groups of its methods."""

from typing import Generic, TypeVar

from dstream.streams.dstream.memory import MemorySteps
from dstream.streams.dstream.outputs import Outputs
from dstream.streams.dstream.state import StateSteps
from dstream.streams.dstream.windows import WindowSteps

T_co = TypeVar("T_co", covariant=True)


class DStream(WindowSteps, StateSteps, MemorySteps, Outputs, Generic[T_co]):
    """A stream of Python rows: an RDD at each tick of its slide duration."""
