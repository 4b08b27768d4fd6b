"""The method of `StreamingContext` that takes a whole SQL query."""

from typing import Any

from dstream.api.context_base import ContextBase
from dstream.api.tables.stream import TableStream


class Queries(ContextBase):
    """SQL over streams."""

    def sql(self, query: str, /, **streamsAndTables: Any) -> TableStream:
        """The stream that one SELECT, in DuckDB's dialect, gives over the streams and tables that are passed by name.

        Once the input ends, the result is what DuckDB gives for the same text. A query that could not be kept right is
        refused here. Windows and joins take their watermarks from the streams.

        >>> sales, prices = stream(item=["tea", "jam", "tea"]), pd.DataFrame({"item": ["tea"], "price": [3]})
        >>> rows(ssc.sql("SELECT item, count(*) * price AS total FROM s JOIN p USING (item) GROUP BY item, price",
        ...              s=sales, p=prices))
        [{'item': 'tea', 'total': 6}]
        """
        from dstream.api.tables.query_steps import planned  # Jobs without SQL start sooner.

        return planned(self, query, streamsAndTables)
