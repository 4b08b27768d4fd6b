"""A group of `TableStream`'s methods."""

from dstream.streams.table.base import TableBase


class KeyedSteps(TableBase):
    """A group of `TableStream`'s methods."""
