"""The methods of `TableStream` that match its rows with those of a table or of another stream."""

from typing import Any, Self

import pyarrow as pa

from dstream.core.columns import hidden
from dstream.core.errors import JobError
from dstream.core.frames import to_arrow
from dstream.kernel.schemas import canonical, conform
from dstream.operators.join_nodes import StaticJoin
from dstream.operators.pairing import RIGHT, On, Pairing
from dstream.streams.table.base import Shape, TableBase


class Joins(TableBase):
    """A null key matches nothing."""

    def join(self, other: Any, on: On, how: str = "inner", *, suffix: str = "_right") -> Self:
        """Match rows with those of a pandas or Arrow table.

        >>> prices = pd.DataFrame({"item": ["tea"], "price": [3]})
        >>> rows(stream(item=["tea", "jam"]).join(prices, on="item", how="left"))
        [{'item': 'tea', 'price': 3}, {'item': 'jam', 'price': None}]
        """
        self._require_appending("join")
        table = to_arrow(other, "join's other side")
        table = conform(table, canonical(table.schema))
        pairing = Pairing("join", self.schema, table.schema, on, how, suffix)
        if pairing.keeps_unmatched(RIGHT):
            raise JobError(
                f"a {pairing.how} join with a table can never say that a row of the table has no partner, "
                "since the stream may yet bring one.",
                'Use how="inner" or how="left".',
            )
        schema = pa.schema([*pairing.schema, *map(self._shape.schema.field, hidden(self._shape.schema))])
        return self._derive(StaticJoin(self._node, pairing, table), Shape(schema, self._shape.time_column))
