"""A group of `TableStream`'s methods."""

from dstream.streams.table.base import TableBase


class Joins(TableBase):
    """A group of `TableStream`'s methods."""
