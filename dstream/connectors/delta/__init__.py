"""Delta Lake tables as a source and as a sink."""

from dstream.connectors.delta.sink import DeltaSink as DeltaSink
