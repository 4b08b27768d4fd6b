"""The plan node for `OVER` across a whole stream."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from dstream.expr.syntax import Expression
from dstream.operators.grouping import Key
from dstream.operators.over.calls import function_name, result_columns
from dstream.operators.over.ordered import Reach
from dstream.planner.frames import reach_of
from dstream.planner.nodes import PlanNode
from dstream.planner.properties import NO_KEY, Properties


@dataclass(frozen=True, eq=False)
class StreamOver(PlanNode):
    """Adds calls with `OVER`, all partitioned by the columns `keys`. If it `appends`, they have one order too.

    With a `limit`, the only call is a rank, and rows whose rank is greater are left out.
    """

    input: PlanNode
    keys: Sequence[Key]
    calls: Sequence[Expression]
    appends: bool
    limit: int | None
    label: str

    @cached_property
    def reaches(self) -> list[Reach]:
        """What each call reads, if it `appends`."""
        return [reach for call in self.calls if (reach := reach_of(call.tree, self.input.properties))]

    def derive(self, *given: Properties) -> Properties:
        [rows] = given
        schema = pa.schema([*rows.schema, *result_columns(rows.schema, self.calls)])
        if self.appends:
            return replace(rows, schema=schema, lateness_us=0)
        places = [call.alias for call in self.calls if function_name(call.tree) == "row_number"]
        places = [name for name in places if not any(call.tree["arg_orders"] for call in self.calls)]
        own = (*(key.field.name for key in self.keys), places[0]) if places else NO_KEY
        return Properties(schema, key=own if rows.key is None or None in rows.key else rows.key)
