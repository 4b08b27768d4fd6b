"""The method of `StreamingContext` that makes a table for streams to join with."""

from dstream.streams.context_base import ContextBase


class Lookups(ContextBase):
    """Tables that are loaded again from time to time."""
