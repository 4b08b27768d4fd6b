"""The methods of `StreamingContext` that begin a `DStream`."""

from dstream.streams.context_base import ContextBase


class DStreamSources(ContextBase):
    """Sources of Python rows."""
