"""A group of `TableStream`'s methods."""

from dstream.streams.table.base import TableBase


class Aggregates(TableBase):
    """A group of `TableStream`'s methods."""
