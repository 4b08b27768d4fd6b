"""`DStream`, put together from the groups of its methods."""

from typing import Generic, TypeVar

from dstream.api.dstreams.memory import MemorySteps
from dstream.api.dstreams.outputs import Outputs
from dstream.api.dstreams.state import StateSteps
from dstream.api.dstreams.windows import WindowSteps

T_co = TypeVar("T_co", covariant=True)


class DStream(WindowSteps, StateSteps, MemorySteps, Outputs, Generic[T_co]):
    """A stream of Python rows: an RDD at each tick of its slide duration."""
