"""The method of `StreamingContext` that reads a source of the user's own."""

from dstream.api.context_base import ContextBase
from dstream.api.tables.base import Shape
from dstream.api.tables.stream import TableStream
from dstream.connectors.adapters import CustomSource
from dstream.connectors.custom import Source
from dstream.graph.source import SourceNode


class CustomSources(ContextBase):
    """For input that no built-in source reads."""

    def sourceStream(self, source: Source) -> TableStream:
        """A stream of what a `Source` of your own reads. Each row is processed exactly once.

        >>> class Squares(Source):
        ...     name, schema = "squares", "n bigint"
        ...     def latest(self):
        ...         return 3
        ...     def read(self, start, end):
        ...         return pd.DataFrame({"n": [n * n for n in range(start, end)]})
        >>> rows(ssc.sourceStream(Squares()))
        [{'n': 0}, {'n': 1}, {'n': 4}]
        """
        adapted = CustomSource(source)
        return TableStream(self, SourceNode("sourceStream", adapted), Shape(adapted.schema))
