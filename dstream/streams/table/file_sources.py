"""The method of `StreamingContext` that reads tables from files."""

from dstream.streams.context_base import ContextBase


class FileSources(ContextBase):
    """Sources that watch a folder."""
